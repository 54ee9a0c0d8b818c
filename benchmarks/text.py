"""Raw text to a stored dataset with bigrams, beside CountVectorizer on titles in memory.

Neither side's imports are timed. The larger file is ten copies of the titles, each with its letters
rotated, so that it has ten times the distinct n-grams too.
"""

import shutil
import string
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from benchmarks import harness
from benchmarks.contestant import enter, memory

_ROWS, _COPIES = 640_000, 10


def _titles(file: str | Path) -> pa.Table:
    return csv.read_csv(file, parse_options=csv.ParseOptions(delimiter="\t"))


def _answer(matrix: Any) -> list[int]:
    """Depends on each entry's row, column and count."""
    weights = np.arange(matrix.shape[1]) % 1009 + 1.0
    return [*matrix.shape, matrix.nnz, int((matrix @ weights) @ (np.arange(matrix.shape[0]) % 7))]


def vectorize(file: str, _dest: str, checks: str) -> dict[str, Any]:
    from sklearn.feature_extraction.text import CountVectorizer

    titles = _titles(file)["title"].to_pylist()
    started = time.perf_counter()
    matrix = CountVectorizer(ngram_range=(1, 2)).fit_transform(titles)
    seconds = time.perf_counter() - started
    report: dict[str, Any] = {"microseconds_a_row": 1e6 * seconds / len(titles), "seconds": seconds}
    if checks == "True":
        report["answer"] = _answer(matrix)
    return report


def convert(file: str, dest: str, checks: str) -> dict[str, Any]:
    import daskload
    import daskload.jobs.convert.job

    started = time.perf_counter()
    dataset = daskload.convert(
        file,
        dest,
        columns={"words": "title", "ngrams": 2},
        label_columns={"indices": "subjects", "separator": "|"},
    )
    seconds = time.perf_counter() - started
    report: dict[str, Any] = {
        "microseconds_a_row": 1e6 * seconds / len(dataset),
        "seconds": seconds,
    }
    report |= {"peak_bytes": memory("VmHWM"), "n_features": dataset.n_features}
    report |= {"answer": _answer(dataset.to_scipy()[0])} if checks == "True" else {}
    shutil.rmtree(dest)
    return report


def _generated(n_rows: int) -> pa.Table:
    """Draws titles of nine words, and three subjects, by Zipf's law."""
    rng = np.random.default_rng(0)
    letters = np.frombuffer(string.ascii_lowercase.encode(), "S1")
    words = pa.array(rng.choice(letters, (300_000, 7)).view("S7")[:, 0]).cast(pa.string())
    subjects = pa.array([f"p{number}" for number in range(25_000)])

    def cells(items: pa.Array, n_items: int, separator: str) -> pa.Array:
        drawn = items.take(rng.zipf(1.15, n_rows * n_items) % len(items))
        return pc.binary_join(
            pa.ListArray.from_arrays(np.arange(n_rows + 1) * n_items, drawn), separator
        )

    return pa.table({"subjects": cells(subjects, 3, "|"), "title": cells(words, 9, " ")})


def _write(table: pa.Table, file: Path, n_copies: int) -> None:
    alphabets = string.ascii_lowercase, string.ascii_uppercase
    with csv.CSVWriter(file, table.schema, write_options=csv.WriteOptions(delimiter="\t")) as out:
        for shift in range(n_copies):
            rotated = "".join(each[shift:] + each[:shift] for each in alphabets)
            rotation = str.maketrans("".join(alphabets), rotated)
            titles = [title.translate(rotation) for title in table["title"].to_pylist()]
            out.write_table(table.set_column(1, "title", pa.array(titles)))


def main() -> None:
    with harness.arguments(__doc__, rounds=3) as args:
        table = _titles(args.titles) if args.titles else _generated(int(_ROWS * args.scale))
        plain, large = args.folder / "titles.tsv", args.folder / "more-titles.tsv"
        _write(table, plain, 1)
        _write(table, large, _COPIES)
        harness.warm([plain, large])
        answers = []

        def timed(function: str, file: Path, checks: bool) -> harness.Run:
            run = harness.run(
                "text", function, file, args.folder / "text", checks and file != large
            )
            answers.extend([run["answer"]] if "answer" in run else [])
            harness.require_equal(function, answers[-1:], answers[:1])
            return run

        contestants = {"CountVectorizer": partial(timed, "vectorize", plain)}
        contestants["daskload"] = partial(timed, "convert", plain)
        if args.titles:
            contestants[f"daskload, {args.titles.name}"] = partial(timed, "convert", args.titles)
        contestants["daskload, 10 times the rows"] = partial(timed, "convert", large)
        names = harness.chosen(list(contestants), args)
        results = harness.in_turn({name: contestants[name] for name in names}, args.rounds)
        harness.print_table(f"{len(table):,} titles", results, "microseconds_a_row", ".2f")
        for name, runs in results.items():
            if runs and "n_features" in runs[0]:
                print(f"{name}: {runs[0]['n_features']:,} n-grams")


if __name__ == "__main__":
    if sys.argv[1:2] and not sys.argv[1].startswith("-"):
        enter({"vectorize": vectorize, "convert": convert})
    else:
        main()
