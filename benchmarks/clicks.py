"""A click log, from CSV to a vocabulary for each column and scaled numbers, beside Polars.

The log is laid out as Criteo's: a label, 13 integers with gaps, and 26 columns of hex strings.
These have as many possible values as in MLPerf's DLRM, and follow Zipf's law. So six million rows
hold ten million distinct values.

The Polars script ends with a Parquet file of codes and scaled numbers. daskload ends with a
shuffled dataset and fitted steps, which a loader applies as it goes. The fair equivalent is thus
to convert, to fit, and then to make every batch once, so that each number has been computed. Also
shown are the time until training can start, and the time with the result stored by `transform`.
"""

import shutil
import sys
from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import daskload
from benchmarks import harness
from benchmarks.contestant import enter
from daskload import steps

_N_ROWS, _CHUNK_ROWS, _MIN_COUNT = 6_000_000, 250_000, 5
_NUMBERS = [f"I{number}" for number in range(1, 14)]
_CATEGORIES = [f"C{number}" for number in range(1, 27)]
_N_VALUES = (
    *(39_884_406, 39_043, 17_289, 7_420, 20_263, 3, 7_120, 1_543, 63, 38_532_951, 2_953_546),
    *(403_346, 10, 2_208, 11_938, 155, 4, 976, 14, 39_979_771, 25_641_295, 39_664_984, 585_935),
    *(12_972, 108, 36),
)
_NUMBER_GAPS, _CATEGORY_GAPS = (0.45, 0, 0.2, 0.05), (0, 0, 0.03, 0, 0, 0.4)  # in turn
_OURS = {"convert, fit and one pass": "pass", "convert and fit": "", "with transform": "transform"}
_PEER = "Polars script"


def _some_rows(n_rows: int, rng: np.random.Generator) -> pa.Table:
    columns = {"Label": pa.array((rng.random(n_rows) < 0.25).astype(np.int8))}
    for place, name in enumerate(_NUMBERS):
        least = -2 if name == "I2" else 0
        numbers = rng.lognormal(place % 5, 1.5, n_rows).astype(np.int64) + least
        columns[name] = pa.array(numbers, mask=rng.random(n_rows) < _NUMBER_GAPS[place % 4])
    for place, (name, n_values) in enumerate(zip(_CATEGORIES, _N_VALUES, strict=True)):
        ranks = ((n_values + 1.0) ** rng.random(n_rows)).astype(np.uint32)
        ids = ranks * np.uint32(2654435761) + np.uint32(place)  # odd, so they stay distinct
        digits = np.frombuffer(ids.tobytes().hex().encode(), "S8")
        is_gap = rng.random(n_rows) < _CATEGORY_GAPS[place % 6]
        columns[name] = pa.array(digits, mask=is_gap).cast(pa.string())
    return pa.table(columns)


def _log(folder: Path, n_rows: int) -> Path:
    from pyarrow import csv

    path, unfinished = folder / f"clicks-{n_rows}.csv", folder / "unfinished.csv"
    if not path.exists():
        rng = np.random.default_rng(0)
        options = csv.WriteOptions(quoting_style="none", quoting_header="none")
        with csv.CSVWriter(unfinished, _some_rows(0, rng).schema, write_options=options) as writer:
            for start in range(0, n_rows, _CHUNK_ROWS):
                writer.write(_some_rows(min(_CHUNK_ROWS, n_rows - start), rng))
        unfinished.rename(path)
    return path


def prepare(source: str, dest: str, ending: str, check: str) -> dict[str, Any]:
    fields = {"dense": {"dense": _NUMBERS, "fill": 0}} | {c: {"category": c} for c in _CATEGORIES}
    dataset = daskload.convert(
        source, f"{dest}/raw", columns=[], label_columns="Label", n_labels=1, fields=fields
    )
    recipe = [
        steps.DropRareCategories(_CATEGORIES, _MIN_COUNT),
        steps.Clip(low=0, field="dense"),
        steps.Log1p(field="dense"),
        steps.Standardize(field="dense"),
    ]
    fitted = steps.fit(dataset, recipe)
    result = daskload.transform(dataset, f"{dest}/ready", fitted) if ending == "transform" else None
    if ending == "pass" and not check:
        n_rows = sum(len(b.row_ids) for b in daskload.batches(dataset, 8192, steps=fitted))
        harness.require_equal("The loader", n_rows, len(dataset))
    if not check:
        return {}
    loader: Any = daskload.batches(result or dataset, 8192, steps=None if result else fitted)
    rows = (
        (b.row_ids, [b.labels.sum(1), *b.fields["dense"].T, *map(b.fields.get, _CATEGORIES)])
        for b in loader
    )
    n_distinct = sum(len(dataset.fields[name].categories or ()) for name in _CATEGORIES)
    return {"sums": _sums(rows), "n_distinct": n_distinct}


def _sums(batches: Iterable[tuple[Any, list[Any]]]) -> list[float]:
    """Sums each column's squares, weighted by row, so that a value in another row would show."""
    sums = np.zeros(1 + len(_NUMBERS) + len(_CATEGORIES))
    for row_ids, columns in batches:
        sums += np.square(np.array(columns, np.float64) + 1) @ (row_ids % 1009)
    return list(sums.tolist())


def _sums_in(path: Path) -> list[float]:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(path)
    row_ids = np.arange(file.metadata.num_rows)
    batches, start = [], 0
    for batch in file.iter_batches():
        columns = [column.to_numpy() for column in batch.columns]
        batches.append(_sums([(row_ids[start : start + len(batch)], columns)]))
        start += len(batch)
    return list(np.sum(batches, axis=0).tolist())


def _contest(name: str, log: Path, args: Namespace, answers: list[Any], check: bool) -> harness.Run:
    dest = args.folder / "prepared"
    dest.mkdir()
    try:
        harness.warm([log])
        if name == _PEER:
            python = harness.python_of("peers", args)
            run = harness.run("click_script", "prepare", log, dest, _MIN_COUNT, python=python)
            run |= {"sums": _sums_in(dest / "clicks.parquet")} if check else {}
        else:
            run = harness.run("clicks", "prepare", log, dest, _OURS[name], "yes" if check else "")
    finally:
        shutil.rmtree(dest)
    if check:
        answers.append(run)
        harness.require_equal(name, np.allclose(run["sums"], answers[0]["sums"], 1e-6, 0), True)
    return run


def main() -> None:
    with harness.arguments(__doc__, rounds=3) as args:
        n_rows = int(_N_ROWS * args.scale)
        log = _log(args.folder, n_rows)
        answers: list[harness.Run] = []
        names = harness.chosen([*_OURS, _PEER], args)
        contestants = {name: partial(_contest, name, log, args, answers) for name in names}
        results = harness.in_turn(contestants, args.rounds)
        title = f"{n_rows:,} clicks, {log.stat().st_size / 1e9:.2f} GB"
        if n_distinct := max(answer.get("n_distinct", 0) for answer in answers):
            title += f", {n_distinct:,} distinct values"
        harness.print_table(title, results, "seconds", ".2f")


if __name__ == "__main__":
    enter(globals()) if sys.argv[1:2] == ["prepare"] else main()
