"""Blocks of sparse rows: what a row group decodes to, and what a part is written from."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from daskload.support.arrays import Array

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True, slots=True)
class MatrixType:
    """What all the rows of a dataset's features, or of its labels, have in common."""

    n_columns: int
    dtype: str
    has_values: bool  # without them, every entry is 1

    @property
    def index_dtype(self) -> str:
        return "int32" if self.n_columns < 2**31 else "int64"

    @property
    def index_bytes(self) -> int:
        return 4 if self.n_columns < 2**31 else 8

    @property
    def value_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize if self.has_values else 0

    @property
    def entry_bytes(self) -> int:
        return self.index_bytes + self.value_bytes


@dataclass(frozen=True, slots=True)
class Csr:
    """Compressed sparse rows. Within a row, indices ascend and are distinct."""

    type: MatrixType
    offsets: Array  # int64, one more than there are rows, from 0
    indices: Array
    values: Array | None

    @classmethod
    def from_scipy(cls, matrix: Any, *, has_values: bool = True) -> Csr:
        """`matrix` is CSR, and is put in order in place."""
        matrix.sum_duplicates()
        type = MatrixType(int(matrix.shape[1]), matrix.dtype.name, has_values)
        indices = np.ascontiguousarray(matrix.indices, type.index_dtype)
        values = np.ascontiguousarray(matrix.data) if has_values else None
        return cls(type, matrix.indptr.astype(np.int64), indices, values)

    def with_values(self) -> Csr:
        """The same matrix, with a pattern's ones written out."""
        if self.values is not None:
            return self
        ones = np.ones(len(self.indices), self.type.dtype)
        return replace(self, type=replace(self.type, has_values=True), values=ones)

    def checked(self) -> Csr:
        """Raises ValueError if using this could reach outside its arrays or its matrix."""
        n_entries = len(self.indices)
        if self.offsets[-1] != n_entries or (
            self.values is not None and len(self.values) != n_entries
        ):
            raise ValueError("its lists differ in length")
        unsigned = self.indices.view(f"u{self.type.index_bytes}")  # so a negative index is large
        if n_entries and unsigned.max() >= self.type.n_columns:
            raise ValueError(f"an index lies outside 0..{self.type.n_columns - 1}")
        return self

    def slice(self, rows: range) -> Csr:
        offsets = self.offsets[rows.start : rows.stop + 1]
        entries = slice(offsets[0], offsets[-1])
        values = None if self.values is None else self.values[entries]
        return Csr(self.type, offsets - offsets[0], self.indices[entries], values)

    def to_scipy(self) -> csr_array[Any]:
        from scipy.sparse import csr_array  # slow to import, and loading into torch does without

        values = np.require(self.with_values().values, requirements="A")
        # SciPy widens both index arrays if either is wide.
        offsets = self.offsets.astype(self.indices.dtype) if len(values) < 2**31 else self.offsets
        shape = (len(offsets) - 1, self.type.n_columns)
        return csr_array((values, self.indices, offsets), shape=shape)


@dataclass(frozen=True, slots=True)
class Rows:
    ids: Array  # int64 source rows, from 0
    features: Csr
    labels: Csr | None = None

    @classmethod
    def empty(cls, types: list[MatrixType]) -> Rows:
        offsets = np.zeros(1, np.int64)
        matrices = [
            Csr(
                t,
                offsets,
                np.empty(0, t.index_dtype),
                np.empty(0, t.dtype) if t.has_values else None,
            )
            for t in types
        ]
        return cls(np.empty(0, np.int64), *matrices)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def matrices(self) -> tuple[Csr, ...]:
        return (self.features,) if self.labels is None else (self.features, self.labels)

    def slice(self, rows: range) -> Rows:
        return Rows(self.ids[rows.start : rows.stop], *(m.slice(rows) for m in self.matrices))

    def row_bytes(self) -> Array:
        """The decoded size of each row."""
        sizes = np.full(len(self), 8)
        for matrix in self.matrices:
            sizes += 8 + np.diff(matrix.offsets) * matrix.type.entry_bytes
        return sizes

    @property
    def n_bytes(self) -> int:
        types = [matrix.type for matrix in self.matrices]
        return decoded_bytes(len(self), [len(matrix.indices) for matrix in self.matrices], types)

    def to_scipy(self) -> tuple[csr_array[Any], csr_array[Any] | None]:
        return self.features.to_scipy(), self.labels.to_scipy() if self.labels else None


def decoded_bytes(n_rows: int, n_entries: list[int], types: list[MatrixType]) -> int:
    """The memory that a block takes, given the entries in each of its matrices."""
    entries = sum(n * matrix.entry_bytes for n, matrix in zip(n_entries, types, strict=False))
    return 8 * n_rows * (1 + len(types)) + entries
