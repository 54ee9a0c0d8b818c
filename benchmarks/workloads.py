"""The matrices that benchmarks run on, and a checksum by which answers are compared."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from scipy.sparse import csr_array


@dataclass(frozen=True)
class Workload:
    name: str
    n_rows: int
    n_features: int
    entries_per_row: int
    n_labels: int = 3200
    labels_per_row: int = 3
    is_counts: bool = False

    def scaled(self, scale: float) -> "Workload":
        return replace(self, n_rows=round(self.n_rows * scale))

    def generate(self, seed: int = 0) -> tuple[csr_array[Any], csr_array[Any]]:
        """Rows of lognormal length, over features of skewed popularity."""
        rng = np.random.default_rng(seed)
        spread = 0.5
        lengths = rng.lognormal(np.log(self.entries_per_row) - spread**2 / 2, spread, self.n_rows)
        features = _pattern(rng, np.ceil(lengths).astype(np.int64), self.n_features)
        if self.is_counts:
            features.data = rng.geometric(0.5, features.nnz).astype(np.float32)
        else:
            features.data = rng.random(features.nnz, np.float32)
        return features, _pattern(rng, np.full(self.n_rows, self.labels_per_row), self.n_labels)


W1 = Workload("W1", n_rows=1_000_000, n_features=100_000, entries_per_row=50)


def _pattern(rng: np.random.Generator, lengths: Any, n_columns: int) -> csr_array[Any]:
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    # The square makes low ranks popular; the permutation scatters them over the columns.
    ranks = (n_columns * rng.random(offsets[-1]) ** 2).astype(np.int32)
    columns = rng.permutation(n_columns).astype(np.int32)[ranks]
    ones = np.ones(len(columns), np.float32)
    matrix = csr_array((ones, columns, offsets), shape=(len(lengths), n_columns))
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def write_mtx(path: Path, matrix: Any, *, column_major: bool = False, field: Any = None) -> None:
    ordered = matrix.tocsc() if column_major else matrix
    ordered = ordered.astype(np.int64) if field == "integer" else ordered
    scipy.io.mmwrite(path, ordered.tocoo(), field=field, symmetry="general")


def checksum(row_ids: Any, offsets: Any, indices: Any, values: Any = None) -> int:
    """Depends on every entry's row, column and float32 value, and not on their order."""
    mixed = np.repeat(np.asarray(row_ids, np.uint64), np.diff(offsets))
    bits = np.asarray(np.float32(1) if values is None else values, np.float32).view(np.uint32)
    for term in (np.asarray(indices).astype(np.uint64), bits):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(31)
        mixed += term
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    return int((mixed ^ mixed >> np.uint64(29)).sum())


def matrix_checksum(matrix: Any, row_ids: Any = None) -> int:
    rows = np.arange(matrix.shape[0]) if row_ids is None else row_ids
    return checksum(rows, matrix.indptr, matrix.indices, matrix.data)
