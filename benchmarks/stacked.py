"""Conversion's peak memory at ten times the rows: W1's files, stacked ten times. Needs 10 GB."""

import shutil
from argparse import Namespace

from benchmarks import harness
from benchmarks.checksums import matrix_checksum
from benchmarks.harness import Run
from benchmarks.workloads import WORKLOADS, Files, parquet_checksums

_TIMES = 10


def measure(args: Namespace) -> Run:
    files = Files(WORKLOADS["W1"].scaled(args.scale), args.folder)
    dest, n_rows = files.folder / "converted", files.workload.n_rows
    harness.warm(files.mtx())
    try:
        result = harness.run("converters", "daskload_stack", dest, *files.mtx() * _TIMES)
        expected = [
            sum(matrix_checksum(matrix, copy * n_rows) for copy in range(_TIMES)) % 2**64
            for matrix in files.workload.generate()
        ]
        harness.require_equal("daskload", parquet_checksums(dest), expected)
    finally:
        shutil.rmtree(dest, ignore_errors=True)
    print(f"\nTen times W1: {result['seconds']:.1f} s, peak {result['peak_bytes'] / 1e6:.0f} MB")
    return result


if __name__ == "__main__":
    with harness.arguments(__doc__) as arguments:
        measure(arguments)
