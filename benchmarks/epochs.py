"""Times a loader's epochs, or checks them by a checksum of every entry."""

import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Batch = tuple[Any, Any, Any]  # source rows, features, labels
Epoch = Callable[[], Iterable[Batch]]

BATCH_ROWS = 1024
_LEAST_SECONDS, _LONG_SECONDS = 2, 6


def time_epochs(epoch: Epoch, *, check: bool) -> dict[str, Any]:
    """Whole epochs are timed, after one that warms up. A long one needs no warm-up."""
    if check:  # a second epoch too, which is the kind that is timed
        (first_order, checksums), (order, again) = _checked(epoch), _checked(epoch)
        _require(checksums == again, "The second epoch has other rows than the first.")
        return {"checksums": checksums, "is_shuffled": first_order != order}
    counts, seconds = _run(epoch, 0)
    if seconds < _LONG_SECONDS:
        counts, seconds = _run(epoch, _LEAST_SECONDS)
    _require(len(set(counts)) == 1, f"The epochs differ in length: {counts}.")
    return {"rows_per_second": sum(counts) / seconds, "n_rows": counts[0]}


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise SystemExit(problem)


def _checked(epoch: Epoch) -> tuple[int, list[int]]:
    """A digest of the rows' order, and each matrix's checksum."""
    order, sums = 0, []
    for ids, *matrices in epoch():
        order = zlib.crc32(np.ascontiguousarray(ids).data, order)
        sums.append([checksum(ids, *_arrays(m)) for m in matrices if m is not None])
    return order, [sum(each) % 2**64 for each in zip(*sums, strict=True)]


def _run(epoch: Epoch, least_seconds: float) -> tuple[list[int], float]:
    counts, started = [], time.perf_counter()
    while True:
        counts.append(sum(len(ids) for ids, _, _ in epoch()))
        if (seconds := time.perf_counter() - started) >= least_seconds:
            return counts, seconds


def _arrays(matrix: Any) -> Any:
    if hasattr(matrix, "arrays"):
        return matrix.arrays()
    if isinstance(matrix, tuple):
        return matrix
    if hasattr(matrix, "indptr"):
        return matrix.indptr, matrix.indices, matrix.data
    return [
        np.asarray(part.cpu())
        for part in (matrix.crow_indices(), matrix.col_indices(), matrix.values())
    ]


def checksum(row_ids: Any, offsets: Any, indices: Any, values: Any = None) -> int:
    """Checksums of disjoint sets of rows add up, modulo 2**64. Values count as float32."""
    mixed = np.repeat(np.asarray(row_ids).astype(np.uint64), np.diff(offsets))
    bits = np.asarray(1 if values is None else values, np.float32).view(np.uint32)
    for term in (np.asarray(indices).astype(np.uint64), bits):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(31)
        mixed += term
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    return int((mixed ^ mixed >> np.uint64(29)).sum())


def matrix_checksum(matrix: Any, first_row: int = 0) -> int:
    rows = np.arange(first_row, first_row + matrix.shape[0])
    return checksum(rows, matrix.indptr, matrix.indices, matrix.data)
