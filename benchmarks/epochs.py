"""Times a loader's epochs, or checks one."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from benchmarks.checksums import checksum

Batch = tuple[Any, Any, Any]  # source rows, features, labels
_LEAST_SECONDS, _MOST_SECONDS = 1.5, 6


def time_epochs(epoch: Callable[[], Iterable[Batch]], *, check: bool) -> dict[str, Any]:
    """A slow loader is timed for part of an epoch, from its first batch on, which favours it."""
    if check:
        sums = [
            [checksum(ids, *_arrays(m)) for m in matrices if m is not None]
            for ids, *matrices in epoch()
        ]
        return {"checksums": [sum(each) % 2**64 for each in zip(*sums, strict=True)]}
    n_rows, started = 0, 0.0
    for ids, _, _ in epoch():  # a warm-up, if it ends in time
        n_rows, started = (n_rows + len(ids), started) if started else (0, time.perf_counter())
        if (seconds := time.perf_counter() - started) > _MOST_SECONDS:
            return {"rows_per_second": n_rows / seconds}
    n_rows, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < _LEAST_SECONDS:
        n_rows += sum(len(ids) for ids, _, _ in epoch())
    return {"rows_per_second": n_rows / seconds}


def _arrays(matrix: Any) -> Any:
    if isinstance(matrix, tuple):
        return matrix
    if hasattr(matrix, "indptr"):
        return matrix.indptr, matrix.indices, matrix.data
    return [
        np.asarray(part.cpu())
        for part in (matrix.crow_indices(), matrix.col_indices(), matrix.values())
    ]
