"""A checksum of a matrix that depends on every entry, and not on their order."""

from typing import Any

import numpy as np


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
