"""What fields cost: loading W1 with three of them, and adding one to 74 million rows.

It needs Linux, 5 GB of disk, and 6 GB of memory.
"""

import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import daskload
from benchmarks import harness, memory
from benchmarks.contestant import enter
from benchmarks.workloads import WORKLOADS, Files

_MANY_ROWS, _EPOCHS = 74_000_000, 4


def with_fields(files: Files) -> Path:
    """Two numbers and a category, each a function of the row."""
    if not (dest := files.folder / "with-fields").exists():
        rows, scratch = np.arange(files.workload.n_rows), files.folder / "added"
        sites = pa.array(rows % 1000).cast(pa.string())
        table = {"weight": np.sqrt(rows, dtype=np.float32), "time": rows * 7919, "site": sites}
        copy = daskload.transform(files.dataset(), scratch, [], overwrite=True)
        daskload.transform(daskload.add_fields(copy, table), dest, [])
    return dest


def load(url: str) -> dict[str, Any]:
    from daskload.torch import Loader

    loader, total = Loader(url, 1024), 0
    for batch in loader:  # it warms up, and checks the fields
        if batch.fields:
            total += int((batch.fields["time"] == batch.row_ids * 7919).sum())
    started, n_rows = time.perf_counter(), 0
    for _ in range(_EPOCHS):
        for batch in loader:
            n_rows += len(batch)
            _ = batch.features, batch.labels, batch.fields
    return {"rows_per_second": n_rows / (time.perf_counter() - started), "n_right": total}


def add(url: str, table: str) -> None:
    daskload.add_fields(url, table, overwrite=True)


def _loading(url: Path, n_right: int, _: bool) -> harness.Run:
    run = harness.run("fields", "load", url)
    harness.require_equal("the loader", run["n_right"], n_right)
    return run


def main() -> None:
    with harness.arguments(__doc__) as args:
        files = Files(WORKLOADS["W1"].scaled(args.scale), args.folder)
        contestants = {
            "two numbers and a category": partial(
                _loading, with_fields(files), files.workload.n_rows
            ),
            "no fields": partial(_loading, files.dataset(), 0),
        }
        results = harness.in_turn(contestants, args.rounds)
        harness.print_table("Loading W1", results, "rows_per_second", ",.0f")

        if args.only == ["loading"]:
            return
        n_rows = round(_MANY_ROWS * args.scale)
        url, table = args.folder / f"one-label-{n_rows}", args.folder / "scores.parquet"
        if not url.exists():
            memory.write(url, n_rows)
        url = Path(daskload.transform(url, args.folder / "scored", [], overwrite=True).url)
        ids = np.random.default_rng(0).permutation(n_rows)
        for name, columns in {
            "position": {"score": np.arange(n_rows) / 2},
            "row_id": {"row_id": ids, "score": ids / 2},
        }.items():
            pq.write_table(pa.table(columns), table)
            run = harness.run("fields", "add", url, table)
            found = daskload.open_dataset(url).table()["score"].to_numpy()
            harness.require_equal("add_fields", np.array_equal(found, np.arange(n_rows) / 2), True)
            print(
                f"Adding a number to {n_rows:,} rows by {name}: {run['seconds']:.0f} s, and a peak "
                f"of {run['peak_bytes'] / 1e6:,.0f} MB"
            )


if __name__ == "__main__":
    enter(globals()) if sys.argv[1:2] in (["load"], ["add"]) else main()
