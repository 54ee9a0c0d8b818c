"""Long lists of categories, in many files and many members."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import daskload
from benchmarks import harness
from benchmarks.growth import Work, case

ROWS_IN_A_FILE = 2000


def _users(first: int, stop: int) -> list[str]:
    return [f"user-{number:09}" for number in range(first, stop)]


def _write_files(n_files: int, folder: Path) -> None:
    """Each row has a category of its own."""
    for number in range(n_files):
        users = _users(number * ROWS_IN_A_FILE, (number + 1) * ROWS_IN_A_FILE)
        table = pa.table({"x": np.ones(ROWS_IN_A_FILE), "user": users})
        pq.write_table(table, folder / f"{number}.parquet")


@case("open_parquet, by files of 2,000 new categories", size=40)
def opening(size: int, folder: Path) -> Work:
    _write_files(size, folder)

    def work() -> None:
        table = daskload.open_parquet(folder, columns="x", fields=["user"])
        n_categories = len(table.fields["user"].categories or ())
        harness.require_equal("categories", n_categories, size * ROWS_IN_A_FILE)

    return work


@case("an epoch in place, by files of 2,000 new categories", size=40)
def epoch(size: int, folder: Path) -> Work:
    _write_files(size, folder)
    table = daskload.open_parquet(folder, columns="x", fields=["user"])

    def work() -> None:
        batches = daskload.batches(table, 1024)
        n_right = sum(int((batch.fields["user"] == batch.row_ids).sum()) for batch in batches)
        harness.require_equal("codes", n_right, len(table))

    return work


@case("add_fields, by members of 2,000 new categories", size=20)
def adding(size: int, folder: Path) -> Work:
    rows = np.ones((ROWS_IN_A_FILE, 1))
    whole = daskload.concat([daskload.convert(rows, folder / str(n)) for n in range(size)])
    users = _users(0, len(whole))

    def work() -> dict[str, int]:
        result = daskload.add_fields(whole, {"user": users})
        harness.require_equal("last user", result.table()["user"][-1].as_py(), users[-1])
        return {"stored bytes": sum(f.stat().st_size for f in folder.glob("*/_categories-*"))}

    return work


@case("concat, by the categories that it is given", size=120_000)
def listing(size: int, folder: Path) -> Work:
    users = _users(0, size)
    day = daskload.add_fields(daskload.convert(np.ones((1, 1)), folder), {"user": users[-1:]})

    def work() -> None:
        [batch] = daskload.batches(daskload.concat([day], categories={"user": users}), 1)
        harness.require_equal("code", int(batch.fields["user"][0]), size - 1)

    return work
