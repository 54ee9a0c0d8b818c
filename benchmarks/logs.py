"""A log of 100 million ratings, from CSV to a row for each user, beside Polars and DuckDB.

The lines are in no order. A million users and 100,000 items both follow a power law, so the
heaviest user has a million lines. No user has two lines of one time, so all answers must agree.
"""

import shutil
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.contestant import enter

_N_LINES, _CHUNK_LINES, _N_ITEMS = 100_000_000, 1_000_000, 100_000
_PEERS = {"Polars, sorting all": "polars", "Polars, sorting each user": "polars_within_groups"}
_PEERS["DuckDB"] = "duckdb"


def _log(folder: Path, n_lines: int) -> Path:
    from pyarrow import csv

    path, unfinished = folder / f"ratings-{n_lines}.csv", folder / "unfinished.csv"
    if path.exists():
        return path
    rng = np.random.default_rng(0)
    names = rng.permutation(n_lines // 100 + 1)
    schema = pa.schema(dict.fromkeys(["user", "item", "rating", "time"], pa.int64()))
    with csv.CSVWriter(
        unfinished, schema, write_options=csv.WriteOptions(quoting_header="none")
    ) as out:
        for start in range(0, n_lines, _CHUNK_LINES):
            numbers = np.arange(start, min(start + _CHUNK_LINES, n_lines))
            users = names[(len(names) * rng.random(len(numbers)) ** 3).astype(np.int64)]
            items = (_N_ITEMS * rng.random(len(numbers)) ** 3).astype(np.int64)
            times = 1_600_000_000 + numbers * 2654435761 % 2**27  # odd, so they are distinct
            out.write(
                pa.table([users, items, rng.integers(1, 6, len(numbers)), times], schema=schema)
            )
    unfinished.rename(path)
    return path


def convert(source: str, dest: str) -> None:
    import daskload

    daskload.convert(
        source,
        dest,
        rows="user",
        order="time",
        columns={"indices": "item", "values": "rating"},
        fields={"item": {"sequence": "item"}, "rating": {"sequence": "rating"}},
    )


def _answer(files: list[Path], key: str) -> int:
    """Sums the lines, each weighted by its user and by its place in that user's history."""
    total = 0
    for file in files:
        for batch in pq.ParquetFile(file).iter_batches(4096, columns=[key, "item", "rating"]):
            lengths = batch["item"].value_lengths().to_numpy()
            users = np.repeat(batch[key].cast(pa.int64()).to_numpy() % 101 + 1, lengths)
            places = np.arange(len(users)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
            items, ratings = (batch[name].flatten().to_numpy() for name in ("item", "rating"))
            total += int((users * (places % 13 + 1)) @ (items + 7 * ratings))
    return total


def _contest(name: str, log: Path, args: Namespace, answers: list[Any], check: bool) -> harness.Run:
    dest = args.folder / "grouped"
    dest.mkdir()
    try:
        harness.warm([log])
        if name in _PEERS:
            python = harness.python_of("peers", args)
            run = harness.run(
                "log_scripts", _PEERS[name], log, dest / "part-0.parquet", python=python
            )
        else:
            run = harness.run("logs", "convert", log, dest)
        if check:
            key = "user" if name in _PEERS else "row_name"
            answers.append(_answer(list(dest.glob("part-*.parquet")), key))
            harness.require_equal(name, answers[-1], answers[0])
    finally:
        shutil.rmtree(dest)
    return run


def main() -> None:
    with harness.arguments(__doc__, rounds=3) as args:
        n_lines = int(_N_LINES * args.scale)
        log = _log(args.folder, n_lines)
        answers: list[Any] = []
        names = harness.chosen(["daskload", *_PEERS], args)
        contestants = {name: partial(_contest, name, log, args, answers) for name in names}
        results = harness.in_turn(contestants, args.rounds)
        title = f"{n_lines:,} lines, {log.stat().st_size / 1e9:.2f} GB"
        harness.print_table(title, results, "seconds", ".1f")


if __name__ == "__main__":
    if sys.argv[1:2] == ["convert"]:
        enter({"convert": convert})
    else:
        main()
