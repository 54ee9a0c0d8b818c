"""Reads a matrix from Arrow columns: index lists, dense columns, or Spark ML vectors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, offsets_of
from daskload.core.errors import InputError
from daskload.core.jit import kernel
from daskload.core.rows import Csr, numpy_view
from daskload.core.schema import MatrixType
from daskload.formats.entries import checked, checked_indices, dense_entries, is_storable
from daskload.formats.source import Entries, ReadOptions, Shape
from daskload.formats.tables.column_choice import names_in

_SPARSE_VECTOR = 0  # in the "type" field of a Spark ML vector; 1 is dense
STRINGS_AS_FEATURES = (
    "Strings can be features as {'words': column} for text, {'indices': column} for a column of "
    "each value, or {'hash': columns, 'n_columns': n}."
)


@dataclass(frozen=True, slots=True)
class TableMatrix:
    """Reads a column of indices, perhaps with one of values; or dense columns side by side."""

    file_name: str
    options: ReadOptions
    indices: str | None
    values: str | None
    dense: tuple[tuple[str, int], ...]  # names and widths

    @classmethod
    def find(
        cls, file_name: str, samples: Mapping[str, pa.Array], options: ReadOptions
    ) -> TableMatrix:
        """Checks the columns that the options name. A row of each, in `samples`, gives widths."""
        columns = options.columns
        assert columns is not None
        samples = {name: decoded(samples[name]) for name in names_in(columns)}
        types = {name: sample.type for name, sample in samples.items()}
        for name, type in types.items():
            if not _can_be_matrix(type):
                raise InputError(
                    f"{file_name}: column {name!r} holds {type}, not numbers, lists of numbers or "
                    "Spark ML vectors. Encode it as numbers, or leave it out. "
                    + STRINGS_AS_FEATURES
                )
        if isinstance(columns, Mapping) and "indices" in columns:
            return cls(file_name, options, columns["indices"], columns.get("values"), ())
        if options.is_labels and not isinstance(columns, Mapping):
            for name, type in types.items():
                if is_list(type) and pa.types.is_integer(type.value_type):
                    raise InputError(
                        f"{file_name}: the lists in {name!r} could hold label ids (pass "
                        f"label_columns={{'indices': {name!r}}}) or a 0 or 1 for every label (pass "
                        f"label_columns={{'dense': {name!r}}})."
                    )
        widths = tuple((name, _width(samples[name])) for name in names_in(columns))
        return cls(file_name, options, None, None, widths)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(names_in(self.options.columns or ()))

    @property
    def shape(self) -> Shape:
        if self.indices is None:
            return Shape(sum(width for _, width in self.dense), dtype=self.options.dtype)
        return Shape(None, has_values=self.values is not None, dtype=self.options.dtype)

    def read(self, batch: pa.RecordBatch, first_row: int) -> Entries:
        if self.indices is not None:
            return self._indexed(batch, self.indices, first_row)
        found = []
        first_column = 0
        for name, width in self.dense:
            column = _BatchColumn(self, name, first_row)
            rows, columns, values = column.dense(decoded(batch[name]), width)
            found.append(Entries(rows + first_row, columns + first_column, values))
            first_column += width
        return Entries.joined(found)

    def read_tidy(self, batch: pa.RecordBatch, first_row: int, type: MatrixType) -> Csr | None:
        """Takes the rows as they lie, which is quick.

        At any doubt it returns None. `read` then mends the rows, or names the fault.
        """
        if self.indices is not None:
            values = None if self.values is None else batch[self.values]
            base = self.options.feature_base or 0
            keeps_zeros = not self.options.is_labels
            return _csr_of_lists(batch[self.indices], values, type, base, keeps_zeros=keeps_zeros)
        columns = [batch[name] for name, _ in self.dense]
        if len(columns) == 1 and is_spark_vector(columns[0].type):
            return _csr_of_vectors(columns[0], self.dense[0][1], type)
        return _csr_of_columns(columns, type)

    def _indexed(self, batch: pa.RecordBatch, name: str, first_row: int) -> Entries:
        column = _BatchColumn(self, name, first_row)
        rows, indices = column.flattened(batch[name])
        columns = checked_indices(rows, indices, self.options, column.place)
        values = None
        if self.values is not None:
            column = _BatchColumn(self, self.values, first_row)
            value_rows, values = column.flattened(batch[self.values])
            column.require_equal_lengths(rows, value_rows, len(batch))
        entries = checked(Entries(rows, columns, values), self.options, column.place)
        return entries._replace(rows=entries.rows + first_row)


@dataclass(frozen=True, slots=True)
class FilledMatrix:
    """Reads columns as a vector field would, which fills their nulls, and keeps what is not 0."""

    file_name: str
    options: ReadOptions
    vectors: Any  # the field's reader

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.vectors.columns)

    @property
    def shape(self) -> Shape:
        return Shape(self.vectors.shape.width, dtype=self.options.dtype)

    def read(self, batch: pa.RecordBatch, first_row: int) -> Entries:
        entries = dense_entries(self.vectors.read(batch, first_row).data, first_row)
        return checked(entries, self.options, self._place)

    def _place(self, row: int, column: int | None) -> str:
        names = np.repeat(self.columns, self.vectors.widths)
        return row_place(self.file_name, row, str(names[column or 0]), self.options)


@dataclass(frozen=True, slots=True)
class NoColumns:
    """Reads the features of `columns=[]`."""

    dtype: str
    columns = ()

    @property
    def shape(self) -> Shape:
        return Shape(0, has_values=False, dtype=self.dtype)

    def read(self, batch: pa.RecordBatch, first_row: int) -> Entries:
        return Entries(np.empty(0, np.int64), np.empty(0, np.int64), None)


@dataclass(frozen=True, slots=True)
class SideBySide:
    """Reads the hashes and the numbers in a `columns=` list as one matrix.

    Its readers all take Arrow batches, or all take the cells of a CSV file.
    """

    readers: tuple[Any, ...]
    widths: tuple[int, ...]
    dtype: str

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column for reader in self.readers for column in reader.columns)

    @property
    def shape(self) -> Shape:
        return Shape(sum(self.widths), dtype=self.dtype)

    def read(self, rows: Any, first_row: int) -> Entries:
        found = []
        first_column = 0
        for reader, width in zip(self.readers, self.widths, strict=True):
            entries = reader.read(rows, first_row)
            found.append(entries._replace(columns=entries.columns + first_column))
            first_column += width
        return Entries.joined(found)


@dataclass(frozen=True, slots=True)
class _BatchColumn:
    """One column of one batch. Rows count from the batch's first, except in messages."""

    matrix: TableMatrix
    name: str
    first_row: int

    def place(self, row: int, _column: int | None = None) -> str:
        return row_place(
            self.matrix.file_name, self.first_row + row, self.name, self.matrix.options
        )

    def refuse(self, is_faulty: Array, problem: str, rows: Array | None = None) -> None:
        if is_faulty.any():
            first = int(is_faulty.argmax())
            raise InputError(f"{self.place(first if rows is None else rows[first])}: {problem}")

    def require_values(self, array: pa.Array, rows: Array | None = None) -> None:
        if array.null_count:
            is_null = array.is_null().to_numpy(zero_copy_only=False)
            cure = "In the table itself, fill it in, or remove the row."
            options = self.matrix.options
            if rows is None and not options.field:
                item = {"dense": [self.name], "fill": 0}
                keyword = options.keyword("columns")
                cure += f" Or give {keyword}= all its columns, with this one as {item}."
            self.refuse(is_null, f"found a null. {cure}", rows)

    def require_equal_lengths(self, rows: Array, other_rows: Array, n_rows: int) -> None:
        differs = np.bincount(rows, minlength=n_rows) != np.bincount(other_rows, minlength=n_rows)
        self.refuse(differs, "its indices and values differ in number. Correct the row.")

    def flattened(self, array: pa.Array) -> tuple[Array, Array]:
        """Returns each number's row, and the numbers. A null list is an empty one."""
        rows = np.arange(len(array))
        array = decoded(array)
        if pa.types.is_null(array.type):
            return rows[:0], rows[:0]
        if not is_number(array.type):
            rows, array = np.repeat(rows, list_lengths(array)), array.flatten()
        self.require_values(array, rows)
        if len(array) == 0:  # its type may be none
            return rows, rows
        numbers = as_floats(array) if pa.types.is_decimal(array.type) else array
        return rows, numbers.to_numpy(zero_copy_only=False)

    def dense(self, array: pa.Array, width: int) -> Entries:
        self.require_values(array)
        if is_spark_vector(array.type):
            rows, columns, values = self._vectors(array, width)
        else:
            rows, values = self.flattened(array)
            self._require_width(np.bincount(rows, minlength=len(array)), width)
            columns = np.arange(len(rows)) - rows * width
        entries = Entries(rows, columns, values).where(values != 0)
        return checked(entries, self.matrix.options, self.place)

    def _vectors(self, array: pa.Array, width: int) -> tuple[Array, Array, Array]:
        is_sparse = array.field("type").to_numpy(zero_copy_only=False) == _SPARSE_VECTOR
        self._require_width(_vector_widths(array), width)
        rows, values = self.flattened(array.field("values"))
        index_rows, indices = self.flattened(array.field("indices"))
        self.require_equal_lengths(rows[is_sparse[rows]], index_rows, len(array))
        is_outside = (indices < 0) | (indices >= width)
        self.refuse(is_outside, "an index lies outside the vector.", index_rows)
        columns = np.arange(len(rows)) - np.searchsorted(rows, np.arange(len(array)))[rows]
        columns[is_sparse[rows]] = indices
        return rows, columns, values

    def _require_width(self, widths: Array, width: int) -> None:
        keyword = self.matrix.options.keyword("columns")
        problem = (
            f"its length is not {width}, as in the first row. Dense rows must be equally long; "
            f"for lists of indices, pass {keyword}={{'indices': ..., 'values': ...}}."
        )
        self.refuse(widths != width, problem)


def _csr_of_lists(
    indices: pa.Array, values: pa.Array | None, type: MatrixType, base: int, *, keeps_zeros: bool
) -> Csr | None:
    """Views lists as CSR rows if they are sorted and in range, as nearly all are; else None."""
    flat_indices = _flat(indices)
    if flat_indices is None:
        return None
    offsets, columns = flat_indices
    if values is None:
        return tidy_csr(offsets, columns, None, type, base)
    flat_values = _flat(values)
    if flat_values is None:
        return None
    value_offsets, numbers = flat_values
    if not np.array_equal(offsets, value_offsets):
        return None
    matrix = tidy_csr(offsets, columns, numbers, type, base)
    return matrix if matrix and (keeps_zeros or np.all(matrix.values)) else None


def tidy_csr(
    offsets: Array, columns: Array, numbers: Array | None, type: MatrixType, base: int = 0
) -> Csr | None:
    """Takes arrays as CSR rows if those are sorted, in range and fit the type; else None."""
    if columns.dtype.kind != "i" or not _is_tidy(offsets, columns, base, type.n_columns):
        return None
    columns = (columns - base if base else columns).astype(type.index_dtype, copy=False)
    if numbers is None:
        return Csr(type, offsets, columns, None)
    if not is_storable(numbers, type.dtype):
        return None
    with np.errstate(under="ignore"):
        return Csr(type, offsets, columns, numbers.astype(type.dtype, copy=False))


def _csr_of_columns(columns: Sequence[pa.Array], type: MatrixType) -> Csr | None:
    """Makes CSR rows of columns of one plain type without nulls; else None."""
    kinds = {column.type for column in columns}
    if len(kinds) > 1 or not _is_plain(kinds.pop()) or any(c.null_count for c in columns):
        return None
    block = pa.concat_arrays(columns).to_numpy().reshape(len(columns), -1).T
    is_kept = np.ascontiguousarray(block != 0)
    rows, places = np.divmod(np.flatnonzero(is_kept), len(columns))
    values = block[rows, places]
    if not is_storable(values, type.dtype):
        return None
    with np.errstate(under="ignore"):
        values = values.astype(type.dtype, copy=False)
    offsets = offsets_of(np.count_nonzero(is_kept, axis=1))
    return Csr(type, offsets, places.astype(type.index_dtype), values) if values.all() else None


def _csr_of_vectors(vectors: pa.Array, width: int, type: MatrixType) -> Csr | None:
    """Views Spark ML vectors as CSR rows if all are sparse and tidy; else None."""
    kinds, sizes = (vectors.field(n).to_numpy(zero_copy_only=False) for n in ("type", "size"))
    if vectors.null_count or (kinds != _SPARSE_VECTOR).any() or (sizes != width).any():
        return None
    narrow = replace(type, n_columns=width)
    indices, values = vectors.field("indices"), vectors.field("values")
    matrix = _csr_of_lists(indices, values, narrow, 0, keeps_zeros=False)
    if not matrix or narrow.index_bytes != type.index_bytes:
        return None
    return replace(matrix, type=type)


def _is_plain(type: pa.DataType) -> bool:
    return pa.types.is_integer(type) or type in (pa.float32(), pa.float64())


def _flat(lists: pa.Array) -> tuple[Array, Array] | None:
    """Returns the offsets, from 0, and the items of lists of plain numbers; else None."""
    if not (pa.types.is_list(lists.type) or pa.types.is_large_list(lists.type)):
        return None
    offsets, items = lists.offsets, lists.flatten()
    if items.null_count or not _is_plain(items.type):
        return None
    offsets = numpy_view(offsets, f"int{offsets.type.bit_width}").astype(np.int64)
    offsets -= offsets[0]
    numbers = numpy_view(items, items.type.to_pandas_dtype())
    return (offsets, numbers) if offsets[-1] == len(numbers) else None


@kernel
def _is_tidy(offsets: Array, indices: Array, base: int, n_columns: int) -> bool:
    """Tells whether each row's indices ascend and are in range.

    It counts the falls in one vectorised loop, and then excuses those where a row starts.
    """
    n_falls, later = 0, indices[1:]
    for i in range(len(later)):
        n_falls += later[i] <= indices[i]
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        if start > stop:
            return False
        if start < stop:
            if indices[start] < base or indices[stop - 1] - base >= n_columns:
                return False
            n_falls -= start > 0 and indices[start] <= indices[start - 1]
    return n_falls == 0


def _can_be_matrix(type: pa.DataType) -> bool:
    item = type.value_type if is_list(type) else type
    return is_number(item) or pa.types.is_null(item) or is_spark_vector(type)


def _vector_widths(vectors: pa.Array) -> Array:
    is_sparse = vectors.field("type").to_numpy(zero_copy_only=False) == _SPARSE_VECTOR
    return np.where(
        is_sparse, vectors.field("size").fill_null(0), list_lengths(vectors.field("values"))
    )


def _width(first_row: pa.Array) -> int:
    if not pa.types.is_nested(first_row.type):
        return 1
    if is_spark_vector(first_row.type):
        return int(_vector_widths(first_row).sum())
    return int(list_lengths(first_row).sum())


def row_place(file_name: str, row: int, column: str, options: ReadOptions) -> str:
    """Names a cell, for a message."""
    place = f"{file_name}, row {row} (counting from 0), column {column!r}"
    return place + (f" of the field {options.field!r}" if options.field else "")


def decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def is_number(type: pa.DataType) -> bool:
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(is_kind(type) for is_kind in kinds)


def is_text(type: pa.DataType) -> bool:
    if pa.types.is_dictionary(type):
        return is_text(type.value_type)
    texts = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()
    return bool(type in texts)


def is_list(type: pa.DataType) -> bool:
    kinds = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(is_kind(type) for is_kind in kinds)


def is_spark_vector(type: pa.DataType) -> bool:
    fields = {"type", "size", "indices", "values"}
    return pa.types.is_struct(type) and {field.name for field in type} == fields


def as_floats(decimals: pa.Array) -> pa.Array:
    """Converts decimals by way of text, since Arrow's own cast can miss the nearest float."""
    return decimals.cast(pa.string()).cast(pa.float64())


def list_lengths(lists: pa.Array) -> Array:
    import pyarrow.compute as pc  # slow to import

    return np.asarray(pc.list_value_length(lists).fill_null(0))
