"""Matrices in the columns of an Arrow table, however a program chose to lay them out."""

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
from daskload.formats.entries import checked, checked_indices, is_storable
from daskload.formats.source import Entries, ReadOptions, Shape
from daskload.formats.tables.column_choice import names_in

# Lists that are already what a matrix's rows must be, as nearly all are, taken without a copy.
#
# Each function gives None at any doubt. The general reader then mends the rows, or names the fault.


def from_lists(
    indices: pa.Array, values: pa.Array | None, type: MatrixType, base: int, *, keeps_zeros: bool
) -> Csr | None:
    found = _flat(indices)
    if found is None or found[1].dtype.kind != "i" or not _is_tidy(*found, base, type.n_columns):
        return None
    offsets, columns = found
    columns = (columns - base if base else columns).astype(type.index_dtype, copy=False)
    if values is None:
        return Csr(type, offsets, columns, None)
    found = _flat(values)
    if (
        found is None
        or not np.array_equal(offsets, found[0])
        or not is_storable(found[1], type.dtype)
    ):
        return None
    with np.errstate(under="ignore"):
        numbers = found[1].astype(type.dtype, copy=False)
    return Csr(type, offsets, columns, numbers) if keeps_zeros or numbers.all() else None


def from_columns(columns: Sequence[pa.Array], type: MatrixType) -> Csr | None:
    """Of numbers of one type, side by side."""
    kinds = {column.type for column in columns}
    if len(kinds) > 1 or not _is_plain(kinds.pop()) or any(c.null_count for c in columns):
        return None
    block = pa.concat_arrays(columns).to_numpy().reshape(len(columns), -1).T
    is_kept = np.ascontiguousarray(block != 0)
    rows, places = np.divmod(np.flatnonzero(is_kept), len(columns))
    if not is_storable(values := block[rows, places], type.dtype):
        return None
    with np.errstate(under="ignore"):
        values = values.astype(type.dtype, copy=False)
    offsets = offsets_of(np.count_nonzero(is_kept, axis=1))
    return Csr(type, offsets, places.astype(type.index_dtype), values) if values.all() else None


def _is_plain(type: pa.DataType) -> bool:
    return pa.types.is_integer(type) or type in (pa.float32(), pa.float64())


def _flat(lists: pa.Array) -> tuple[Array, Array] | None:
    """Offsets from 0, and the numbers."""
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
    """All of it is counted at once, which is vectorised: only where a row starts may it fall."""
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


_SPARSE_VECTOR = 0  # in the "type" field of a Spark ML vector; 1 is dense


@dataclass(frozen=True, slots=True)
class TableMatrix:
    """Either an index column, with perhaps its values, or dense columns side by side."""

    file_name: str
    options: ReadOptions
    indices: str | None
    values: str | None
    dense: tuple[tuple[str, int], ...]  # names and widths

    @classmethod
    def find(
        cls, file_name: str, samples: Mapping[str, pa.Array], options: ReadOptions
    ) -> TableMatrix:
        """`samples` has a row of each column that the options name, to show how wide lists are."""
        columns = options.columns
        assert columns is not None
        samples = {name: _decoded(samples[name]) for name in names_in(columns)}
        types = {name: sample.type for name, sample in samples.items()}
        for name, type in types.items():
            is_blank = pa.types.is_null(type) or _is_list_of(type, pa.types.is_null)
            if not (
                is_number(type) or is_spark_vector(type) or _is_list_of(type, is_number) or is_blank
            ):
                raise InputError(
                    f"{file_name}: column {name!r} holds {type}, not numbers, lists of numbers or "
                    "Spark ML vectors. Encode it as numbers, or leave it out. Strings can be "
                    "features by way of {'hash': columns, 'n_columns': n}."
                )
        if isinstance(columns, Mapping) and "indices" in columns:
            return cls(file_name, options, columns["indices"], columns.get("values"), ())
        if options.is_labels and not isinstance(columns, Mapping):
            for name, type in types.items():
                if _is_list_of(type, pa.types.is_integer):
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
        parts, first_column = [], 0
        for name, width in self.dense:
            rows, columns, values = _Column(self, name, first_row).dense(
                _decoded(batch[name]), width
            )
            parts.append(Entries(rows + first_row, columns + first_column, values))
            first_column += width
        return Entries.joined(parts)

    def read_tidy(self, batch: pa.RecordBatch, first_row: int, type: MatrixType) -> Csr | None:
        """The quick way, if the rows need no mending."""
        if self.indices is not None:
            values, base = self.values and batch[self.values], self.options.feature_base or 0
            keeps_zeros = not self.options.is_labels
            return from_lists(batch[self.indices], values, type, base, keeps_zeros=keeps_zeros)
        columns = [batch[name] for name, _ in self.dense]
        if len(columns) > 1 or not is_spark_vector((vectors := columns[0]).type):
            return from_columns(columns, type)
        width = self.dense[0][1]
        kinds, sizes = (vectors.field(n).to_numpy(zero_copy_only=False) for n in ("type", "size"))
        if vectors.null_count or (kinds != _SPARSE_VECTOR).any() or (sizes != width).any():
            return None
        narrow = replace(type, n_columns=width)
        matrix = from_lists(
            vectors.field("indices"), vectors.field("values"), narrow, 0, keeps_zeros=False
        )
        return (
            replace(matrix, type=type)
            if matrix and narrow.index_bytes == type.index_bytes
            else None
        )

    def _indexed(self, batch: pa.RecordBatch, name: str, first_row: int) -> Entries:
        column = _Column(self, name, first_row)
        rows, indices = column.flattened(batch[name])
        columns, values = checked_indices(rows, indices, self.options, column.place), None
        if self.values is not None:
            column = _Column(self, self.values, first_row)
            value_rows, values = column.flattened(batch[self.values])
            column.require_equal_lengths(rows, value_rows, len(batch))
        entries = checked(Entries(rows, columns, values), self.options, column.place)
        return entries._replace(rows=entries.rows + first_row)


@dataclass(frozen=True, slots=True)
class _Column:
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
            cure = "In the table itself, fill it in (with 0 or NaN), or remove the row."
            self.refuse(is_null, f"found a null. {cure}", rows)

    def require_equal_lengths(self, rows: Array, other_rows: Array, n_rows: int) -> None:
        differs = np.bincount(rows, minlength=n_rows) != np.bincount(other_rows, minlength=n_rows)
        self.refuse(differs, "its indices and values differ in number. Correct the row.")

    def flattened(self, array: pa.Array) -> tuple[Array, Array]:
        """Each number's row, and the numbers. A null list is an empty one."""
        rows, array = np.arange(len(array)), _decoded(array)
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
        return checked(
            Entries(rows, columns, values).where(values != 0), self.matrix.options, self.place
        )

    def _vectors(self, array: pa.Array, width: int) -> tuple[Array, Array, Array]:
        is_sparse = array.field("type").to_numpy(zero_copy_only=False) == _SPARSE_VECTOR
        self._require_width(_vector_widths(array), width)
        rows, values = self.flattened(array.field("values"))
        index_rows, indices = self.flattened(array.field("indices"))
        self.require_equal_lengths(rows[is_sparse[rows]], index_rows, len(array))
        self.refuse(
            (indices < 0) | (indices >= width), "an index lies outside the vector.", index_rows
        )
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


def row_place(file_name: str, row: int, column: str, options: ReadOptions) -> str:
    place = f"{file_name}, row {row} (counting from 0), column {column!r}"
    return place + (f" of the field {options.field!r}" if options.field else "")


def _decoded(array: pa.Array) -> pa.Array:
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


def _is_list_of(type: pa.DataType, is_item: Any) -> bool:
    return is_list(type) and bool(is_item(type.value_type))


def is_spark_vector(type: pa.DataType) -> bool:
    fields = {"type", "size", "indices", "values"}
    return pa.types.is_struct(type) and {field.name for field in type} == fields


def as_floats(decimals: pa.Array) -> pa.Array:
    """By way of text, since Arrow's own cast can miss the nearest float."""
    return decimals.cast(pa.string()).cast(pa.float64())


def list_lengths(lists: pa.Array) -> Array:
    import pyarrow.compute as pc  # slow to import

    return np.asarray(pc.list_value_length(lists).fill_null(0))


def _vector_widths(vectors: pa.Array) -> Array:
    is_sparse = vectors.field("type").to_numpy(zero_copy_only=False) == _SPARSE_VECTOR
    return np.where(
        is_sparse, vectors.field("size").fill_null(0), list_lengths(vectors.field("values"))
    )


def _width(first_row: pa.Array) -> int:
    if not pa.types.is_nested(first_row.type):
        return 1
    return int(
        (_vector_widths if is_spark_vector(first_row.type) else list_lengths)(first_row).sum()
    )


# The items of a `columns=` list, as one matrix.


@dataclass(frozen=True, slots=True)
class SideBySide:
    """Hashes and columns of numbers as one matrix. Its readers all take batches, or all cells."""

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
        parts, first_column = [], 0
        for reader, width in zip(self.readers, self.widths, strict=True):
            entries = reader.read(rows, first_row)
            parts.append(entries._replace(columns=entries.columns + first_column))
            first_column += width
        return Entries.joined(parts)
