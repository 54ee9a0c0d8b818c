"""What it costs to add a field to 74 million rows; and W1 with three, for `loading`.

It needs Linux, 5 GB of disk, and 6 GB of memory.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import daskload
from benchmarks import harness, memory
from benchmarks.contestant import enter
from benchmarks.workloads import Files

_MANY_ROWS = 74_000_000


def with_fields(files: Files) -> Path:
    """Two numbers and a category, each a function of the row."""
    if not (dest := files.folder / "with-fields").exists():
        rows, scratch = np.arange(files.workload.n_rows), files.folder / "added"
        sites = pa.array(rows % 1000).cast(pa.string())
        table = {"weight": np.sqrt(rows, dtype=np.float32), "time": rows * 7919, "site": sites}
        copy = daskload.transform(files.dataset(), scratch, [], overwrite=True)
        daskload.transform(daskload.add_fields(copy, table), dest, [])
    return dest


def add(url: str, table: str) -> None:
    daskload.add_fields(url, table, overwrite=True)


def main() -> None:
    with harness.arguments(__doc__) as args:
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
    enter(globals()) if sys.argv[1:2] == ["add"] else main()
