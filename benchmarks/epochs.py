"""Times a loader's epochs, or checks one."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from benchmarks.checksums import checksum

Batch = tuple[Any, Any, Any]  # source rows, features, labels
Epoch = Callable[[], Iterable[Batch]]

BATCH_ROWS = 1024
_LEAST_SECONDS, _LONG_SECONDS = 2, 6


def time_epochs(epoch: Epoch, *, check: bool) -> dict[str, Any]:
    """Whole epochs are timed, after one that warms up. A long one needs no warm-up."""
    if check:
        sums = [
            [checksum(ids, *_arrays(m)) for m in matrices if m is not None]
            for ids, *matrices in epoch()
        ]
        return {"checksums": [sum(each) % 2**64 for each in zip(*sums, strict=True)]}
    n_rows, seconds = _run(epoch, 0)
    if seconds < _LONG_SECONDS:
        n_rows, seconds = _run(epoch, _LEAST_SECONDS)
    return {"rows_per_second": n_rows / seconds}


def _run(epoch: Epoch, least_seconds: float) -> tuple[int, float]:
    n_rows, started = 0, time.perf_counter()
    while True:
        n_rows += sum(len(ids) for ids, _, _ in epoch())
        if (seconds := time.perf_counter() - started) >= least_seconds:
            return n_rows, seconds


def _arrays(matrix: Any) -> Any:
    if isinstance(matrix, tuple):
        return matrix
    if hasattr(matrix, "indptr"):
        return matrix.indptr, matrix.indices, matrix.data
    return [
        np.asarray(part.cpu())
        for part in (matrix.crow_indices(), matrix.col_indices(), matrix.values())
    ]
