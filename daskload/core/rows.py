"""Rows in memory, a column for each field: what a row group decodes to, and is written from.

They convert to Arrow arrays and back without a copy. That goes through buffers, because `pa.array`
and `to_numpy` import pandas, which takes longer than a small conversion.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, offsets_of
from daskload.core.errors import InputError
from daskload.core.schema import FieldType, MatrixType, Schema, SequenceType, TextType

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class Column:
    """One field of some rows. Its arrays are contiguous, as kernels read them by address."""

    type: FieldType
    offsets: Array | None  # int64, one more than there are rows, from 0; if the type is ragged
    indices: Array | None
    values: Array | None

    @staticmethod
    def of(type: FieldType, *arrays: Any) -> Column:
        return Csr(type, *arrays) if isinstance(type, MatrixType) else Column(type, *arrays)

    @staticmethod
    def allocate(type: FieldType, n_rows: int, offsets: Array) -> Column:
        """Makes a column with room for its items. `offsets` counts only for a ragged type."""
        n_items = int(offsets[-1]) if type.is_ragged else n_rows
        indices = np.empty(n_items, f"i{type.index_bytes}") if type.index_bytes else None
        shape = (n_items, *type.value_shape)
        values = np.empty(shape, type.value_dtype) if type.value_bytes else None
        return Column.of(type, offsets if type.is_ragged else None, indices, values)

    @staticmethod
    def of_nulls(type: FieldType, n_rows: int) -> Column:
        """Makes empty rows, no category, or NaN. Integers, booleans and times have no null."""
        column = Column.allocate(type, n_rows, np.zeros(n_rows + 1, np.int64))
        if not type.is_ragged:
            np.asarray(column.values)[:] = -1 if type.kind == "category" else np.nan
        return column

    @property
    def arrays(self) -> tuple[Array | None, Array | None, Array | None]:
        return self.offsets, self.indices, self.values

    @property
    def n_items(self) -> int:
        return len(np.asarray(self.values if self.indices is None else self.indices))

    def slice(self, rows: range) -> Self:
        offsets, items = None, slice(rows.start, rows.stop)
        if self.offsets is not None:
            items = slice(self.offsets[rows.start], self.offsets[rows.stop])
            offsets = self.offsets[rows.start : rows.stop + 1] - items.start
        indices, values = (None if a is None else a[items] for a in (self.indices, self.values))
        return replace(self, offsets=offsets, indices=indices, values=values)


@dataclass(frozen=True)
class Csr(Column):
    """Compressed sparse rows. Within a row, indices ascend and are distinct."""

    type: MatrixType
    offsets: Array
    indices: Array

    @classmethod
    def from_scipy(cls, matrix: Any, *, has_values: bool = True) -> Csr:
        """Wraps a SciPy CSR matrix, which is sorted in place."""
        matrix.sum_duplicates()
        type = MatrixType(int(matrix.shape[1]), matrix.dtype.name, has_values)
        indices = np.ascontiguousarray(matrix.indices, type.index_dtype)
        values = np.ascontiguousarray(matrix.data) if has_values else None
        return cls(type, matrix.indptr.astype(np.int64), indices, values)

    @classmethod
    def copy_of(cls, matrix: Any, name: str) -> Csr:
        """Copies a user's sparse or dense matrix, in a dtype that a dataset can have."""
        from scipy.sparse import csr_array, issparse

        matrix = matrix if issparse(matrix) else np.asarray(matrix)
        if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
            raise InputError(
                f"{name} must be a matrix of real numbers, not {matrix.dtype} of shape "
                f"{matrix.shape}. A single row has the shape (1, columns)."
            )
        dtype = np.result_type(matrix.dtype, "int64" if matrix.dtype.kind in "iu" else "float32")
        try:
            copy = csr_array(matrix.astype(dtype if dtype.itemsize <= 8 else np.float64))
            copy.check_format(full_check=True)
        except ValueError as error:
            raise InputError(f"{name} is malformed: {error}. Check how it was built.") from None
        return cls.from_scipy(copy)

    def with_values(self) -> Csr:
        """Returns the same matrix, with a pattern's ones written out."""
        if self.values is not None:
            return self
        ones = np.ones(len(self.indices), self.type.dtype)
        return replace(self, type=replace(self.type, has_values=True), values=ones)

    def checked(self) -> Csr:
        """Raises ValueError if using this could reach outside its arrays or its matrix."""
        n_entries = len(self.indices)
        n_values = n_entries if self.values is None else len(self.values)
        if self.offsets[-1] != n_entries or n_values != n_entries:
            raise ValueError("its lists differ in length")
        unsigned = self.indices.view(f"u{self.indices.itemsize}")  # so a negative index is large
        if n_entries and unsigned.max() >= self.type.n_columns:
            raise ValueError(f"an index lies outside 0..{self.type.n_columns - 1}")
        return self

    def to_scipy(self) -> csr_array[Any]:
        from scipy.sparse import csr_array  # slow to import, and loading into torch does without

        values = np.require(self.with_values().values, requirements="A")
        # SciPy widens both index arrays if either is wide.
        offsets = self.offsets.astype(self.indices.dtype) if len(values) < 2**31 else self.offsets
        shape = (len(offsets) - 1, self.type.n_columns)
        return csr_array((values, self.indices, offsets), shape=shape)


@dataclass(frozen=True, slots=True)
class Rows:
    """Some rows: their ids, and a column for each field."""

    ids: Array  # int64 source rows, from 0
    columns: Mapping[str, Column]

    @classmethod
    def empty(cls, schema: Schema) -> Rows:
        columns = {name: Column.allocate(type, 0, np.zeros(1, np.int64)) for name, type in schema}
        return cls(np.empty(0, np.int64), columns)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def schema(self) -> Schema:
        return Schema.of((name, column.type) for name, column in self.columns.items())

    def matrix(self, name: str) -> Csr:
        column = self.columns[name]
        assert isinstance(column, Csr)
        return column

    def only(self, names: Iterable[str]) -> Rows:
        return Rows(self.ids, {name: self.columns[name] for name in names})

    def with_column(self, name: str, column: Column) -> Rows:
        return Rows(self.ids, {**self.columns, name: column})

    def slice(self, rows: range) -> Rows:
        columns = {name: column.slice(rows) for name, column in self.columns.items()}
        return Rows(self.ids[rows.start : rows.stop], columns)

    def row_bytes(self) -> Array:
        """Computes the memory that each row takes."""
        sizes = np.full(len(self), 8)
        for column in self.columns.values():
            n_items = 1 if column.offsets is None else np.diff(column.offsets)
            sizes += column.type.n_bytes(1, n_items)
        return sizes

    @property
    def n_bytes(self) -> int:
        columns = self.columns.values()
        return 8 * len(self) + sum(int(c.type.n_bytes(len(self), c.n_items)) for c in columns)


class Sequences(NamedTuple):
    """A batch's field of sequences: row `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: Any
    offsets: Any  # int64


def flat_array(values: Array) -> pa.Array:
    """Views a NumPy array as an Arrow array."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    type = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(type, len(values), [None, pa.py_buffer(data)])


def numpy_view(array: pa.Array, dtype: Any) -> Array:
    """Views an Arrow array without nulls as a NumPy array."""
    dtype = np.dtype(dtype)
    if array.type != pa.from_numpy_dtype(dtype):
        raise ValueError(f"a column holds {array.type}, not {dtype}")
    if len(array) == 0:
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def strings_of(text: Column) -> pa.Array:
    """Views a text column as Arrow's large strings."""
    assert text.offsets is not None
    buffers = [None, pa.py_buffer(text.offsets), pa.py_buffer(text.values)]
    return pa.Array.from_buffers(pa.large_string(), len(text.offsets) - 1, buffers)


def large_strings(texts: Sequence[bytes]) -> pa.Array:
    offsets = offsets_of(np.fromiter(map(len, texts), np.int64, len(texts)))
    return strings_of(Column(TextType(), offsets, None, np.frombuffer(b"".join(texts), np.uint8)))


def as_objects(text: Column) -> Array:
    """Copies text to an array of `str`. NumPy's own strings would drop trailing NULs."""
    return np.asarray(strings_of(text).to_numpy(zero_copy_only=False))


def column_data(column: Column) -> Any:
    """Converts a column to a SciPy or NumPy array, or to `Sequences` of two such."""
    if isinstance(column.type, SequenceType):
        return Sequences(column.values, column.offsets)
    if isinstance(column, Csr):
        return column.to_scipy()
    return as_objects(column) if column.type.is_ragged else column.values


def text_of(strings: pa.Array) -> Column:
    """Views Arrow's large strings, without nulls, as a text column."""
    if len(strings) == 0:
        return Column.allocate(TextType(), 0, np.zeros(1, np.int64))
    _, offsets, data = strings.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    data = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return Column(TextType(), offsets - offsets[0], None, data)
