"""74 million rows, and a tenth of that: convert, stream, and check every entry.

It needs about 40 GB of disk, and removes all that it writes.
"""

import io
import shutil
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import numpy as np
import scipy.io
from scipy.sparse import csr_array

from benchmarks import harness
from benchmarks.epochs import matrix_checksum
from benchmarks.harness import Results, Run

_ROWS, _BLOCK_ROWS = 74_000_000, 500_000
_SHAPES = {"X.mtx": (1000, 10, "real"), "Y.mtx": (3200, 2, "pattern")}  # columns, a row's entries
_DISK_BYTES_PER_ROW = 540  # the text, the scratch and the dataset


def write(path: Path, n_rows: int) -> int:
    """A block at a time. Each row has one entry in each of several bands of columns."""
    n_columns, per_row, field = _SHAPES[path.name]
    rng, total, band = np.random.default_rng(per_row), 0, n_columns // per_row
    with path.open("wb") as file:
        file.write(f"%%MatrixMarket matrix coordinate {field} general\n".encode())
        file.write(f"{n_rows} {n_columns} {n_rows * per_row}\n".encode())
        for first in range(0, n_rows, _BLOCK_ROWS):
            n_own = min(_BLOCK_ROWS, n_rows - first)
            columns = rng.integers(band, size=(n_own, per_row)) + band * np.arange(per_row)
            values = (
                rng.random(columns.size, np.float32) if field == "real" else np.ones(columns.size)
            )
            offsets = np.arange(n_own + 1) * per_row
            block: Any = csr_array((values, columns.ravel(), offsets), shape=(n_own, n_columns))
            total += matrix_checksum(block, first)
            entries, text = block.tocoo(), io.BytesIO()
            entries.resize((n_rows, n_columns))
            entries.row = entries.row + first
            scipy.io.mmwrite(text, entries, field=cast(Any, field), symmetry="general")
            file.write(text.getvalue().split(b"\n", 3)[3])
    return total % 2**64


def _convert_and_load(n_rows: int, folder: Path, rounds: int) -> list[Run]:
    paths, dest = [folder / name for name in _SHAPES], folder / "dataset"
    folder.mkdir()
    try:
        with ThreadPoolExecutor() as pool:
            expected = list(pool.map(write, paths, [n_rows] * 2))
        runs = []
        for _ in range(rounds):
            shutil.rmtree(dest, ignore_errors=True)
            runs.append(harness.run("converters", "daskload_convert", *paths, dest))
        n_text_bytes = sum(path.stat().st_size for path in paths)
        for path in paths:
            path.unlink()
        checked = harness.run("loaders", "epochs", True, "loader", dest, 8192)
        harness.require_equal("the loader", checked["checksums"], expected)
        rate = harness.run("loaders", "epochs", False, "loader", dest, 1024)["rows_per_second"]
        first = harness.run("loaders", "first_batch", dest)["first_batch_seconds"]
        resident = harness.run("loaders", "resident", dest, 20 if n_rows < _ROWS / 2 else 2)[
            "resident_bytes"
        ]
    finally:
        shutil.rmtree(folder)
    seconds, peak = harness.median(runs, "seconds"), max(run["peak_bytes"] for run in runs)
    print(
        f"\n{n_rows:,} rows, {n_text_bytes / 1e9:.1f} GB of text: checksums match\n"
        f"  convert: {seconds:.1f} s, {seconds / (12 * n_rows) * 1e9:.1f} ns an entry, "
        f"peak {peak / 1e6:.0f} MB\n"
        f"  load: {rate:,.0f} rows/s, first batch after {first:.2f} s, resident "
        f"{resident[1] / 1e6:.0f} MB in epoch 2 and "
        f"{resident[-1] / 1e6:.0f} MB in epoch {len(resident)}",
        flush=True,
    )
    return [run | {"seconds_a_row": run["seconds"] / n_rows} for run in runs]


def measure(args: Namespace) -> Results:
    n_rows, rounds = round(_ROWS * args.scale), min(args.rounds, 3)
    if (free := shutil.disk_usage(args.folder).free) < n_rows * _DISK_BYTES_PER_ROW:
        fitting = free / _DISK_BYTES_PER_ROW / _ROWS
        raise SystemExit(f"{args.folder} has too little space. Pass --scale {fitting - 0.01:.2f}.")
    sizes = {"a tenth": n_rows // 10, "all": n_rows}
    return {name: _convert_and_load(n, args.folder / "scale", rounds) for name, n in sizes.items()}


if __name__ == "__main__":
    with harness.arguments(__doc__) as arguments:
        measure(arguments)
