"""A field of one row group as Parquet columns, and back."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from daskload.segments.builtin import column_names
from daskload.segments.stored.parquet.counts import decode_counts, encode_counts
from daskload.segments.stored.parquet.delta import (
    most_delta_bytes,
    read_deltas,
    read_indices,
    write_deltas,
)
from daskload.segments.stored.parquet.dictionary import decode_category, encode_category
from daskload.segments.stored.parquet.leaves import STRING, leaf_of
from daskload.segments.stored.parquet.levels import most_level_bytes, read_levels, write_levels
from daskload.segments.stored.parquet.pages import (
    DELTA_BINARY_PACKED,
    PLAIN,
    ColumnChunk,
    Page,
    StoredPage,
    data_page,
)
from daskload.segments.stored.parquet.strings import plain_strings, read_strings
from daskload.support.arrays import Array, pooled
from daskload.table.rows import NARROW, Column, Csr
from daskload.table.schema import CategoryType, DenseType, Field, FieldType, MatrixType

_NO_LEVELS = np.empty(0, np.uint8)
_LEAST_NARROW_ROW = 64  # on average. Shorter rows are quicker to copy than to widen.


def encode_field(
    name: str, column: Column, n_rows: int, categories: pa.Array | None
) -> Sequence[Page | ColumnChunk]:
    if isinstance(column, Csr):
        return _encode_matrix(name, column)
    if isinstance(column.type, DenseType):
        return [_encode_dense(name, column.type, np.asarray(column.values))]
    if isinstance(column.type, CategoryType):
        return encode_category(name, np.asarray(column.values), categories)
    return [ColumnChunk(name, STRING, False, [data_page(PLAIN, n_rows, plain_strings(column))])]


def decode_field(
    type: FieldType, pages: Iterator[StoredPage], n_rows: int, *, may_narrow: bool = False
) -> Column:
    """Raises ValueError or IndexError unless the column is safe for the kernels and for torch."""
    if isinstance(type, MatrixType):
        return _decode_matrix(type, pages, n_rows, may_narrow)
    if isinstance(type, DenseType):
        return Column(type, None, None, _decode_dense(type, next(pages), n_rows))
    if isinstance(type, CategoryType):
        return Column(type, None, None, decode_category(pages, n_rows))
    return read_strings(next(pages).inflated(PLAIN), n_rows)


def n_pages(type: FieldType) -> int:
    """Of a field in format 1, which has matrices and text."""
    return 1 + (isinstance(type, MatrixType) and type.has_values)


def encode_integers(values: Array, n_slots: int, levels: Array = _NO_LEVELS) -> Page:
    raw = pooled(len(levels) + most_delta_bytes(values), np.uint8)
    raw[: len(levels)] = levels
    raw = raw[: write_deltas(values, raw, len(levels))]
    return data_page(DELTA_BINARY_PACKED, n_slots, raw, len(levels) or None)


def decode_integers(page: StoredPage, n_rows: int) -> Array:
    read_deltas(page.inflated(DELTA_BINARY_PACKED), 0, values := pooled(n_rows, np.int64))
    return values


def _levels(offsets: Array) -> tuple[Array, int]:
    levels = pooled(most_level_bytes(len(offsets) - 1, int(offsets[-1])), np.uint8)
    n_slots, n_bytes = write_levels(offsets, levels)
    return levels[:n_bytes], n_slots


def _plain_page(values: Array, n_slots: int, levels: Array, plain_from: int | None = None) -> Page:
    raw = pooled(len(levels) + values.nbytes, np.uint8)
    np.concatenate([levels, values.view(np.uint8)], out=raw)
    return data_page(PLAIN, n_slots, raw, plain_from)


def _encode_dense(name: str, type: DenseType, values: Array) -> ColumnChunk:
    leaf, levels = leaf_of(type.dtype, is_utc=type.timezone is not None), _NO_LEVELS
    if type.width is not None:
        levels, _ = _levels(np.arange(len(values) + 1) * type.width)
    page = _plain_page(leaf.encode(name, values.ravel()), values.size, levels)
    return ColumnChunk(name, leaf.element, type.width is not None, [page])


def _decode_dense(type: DenseType, page: StoredPage, n_rows: int) -> Array:
    raw = page.inflated(PLAIN)
    for _ in range(0 if type.width is None else 2):  # each kind of level follows its length
        raw = raw[4 + int.from_bytes(raw[:4].tobytes(), "little") :]
    values = leaf_of(type.dtype).decode(raw, page.n_slots, type.value_dtype)
    return values.reshape(n_rows, *type.value_shape)


def _encode_matrix(name: str, matrix: Csr) -> list[ColumnChunk]:
    (levels, n_slots), names = _levels(matrix.offsets), column_names(Field(name, matrix.type))
    indices = encode_integers(matrix.indices, n_slots, levels)
    chunks = [ColumnChunk(names[0], leaf_of(matrix.type.index_dtype).element, True, [indices])]
    if matrix.values is not None:
        pages = encode_counts(matrix.values, n_slots, levels)
        pages = pages or [_plain_page(matrix.values, n_slots, levels, len(levels))]
        chunks.append(ColumnChunk(names[1], leaf_of(matrix.type.dtype).element, True, pages))
    return chunks


def _decode_matrix(
    type: MatrixType, pages: Iterator[StoredPage], n_rows: int, may_narrow: bool
) -> Csr:
    page, offsets = next(pages), pooled(n_rows + 1, np.int64)
    n_level_bytes = read_levels(raw := page.inflated(DELTA_BINARY_PACKED), page.n_slots, offsets)
    n_entries = int(offsets[-1])
    may_narrow &= n_entries >= _LEAST_NARROW_ROW * n_rows
    is_narrow = may_narrow and type.n_columns <= 2**16
    indices = pooled(n_entries, NARROW if is_narrow else type.index_dtype)
    read_indices(raw, n_level_bytes, indices, type.n_columns)
    if not type.has_values:
        return Csr(type, offsets, indices, None)
    # The values' levels are the same, and so equally long.
    if (page := next(pages)).is_dictionary:
        counts = decode_counts(next(pages), n_level_bytes, n_entries)
        return Csr(type, offsets, indices, counts if may_narrow else counts.astype(type.dtype))
    values = page.inflated(PLAIN)[n_level_bytes:].view(type.dtype)
    if len(values) != n_entries:
        raise ValueError("its lists differ in length")
    return Csr(type, offsets, indices, values)
