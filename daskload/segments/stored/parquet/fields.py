"""A field of one row group as Parquet columns, and back."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from daskload.segments.stored.parquet.dictionary import decode_category, encode_category
from daskload.segments.stored.parquet.leaves import STRING, leaf_of
from daskload.segments.stored.parquet.levels import NO_LEVELS, encode_levels
from daskload.segments.stored.parquet.matrices import decode_matrix
from daskload.segments.stored.parquet.pages import (
    PLAIN,
    ColumnChunk,
    Page,
    StoredPage,
    data_page,
    plain_page,
)
from daskload.segments.stored.parquet.strings import plain_strings, read_strings
from daskload.support.arrays import Array
from daskload.table.rows import Column
from daskload.table.schema import CategoryType, DenseType, FieldType, MatrixType


def encode_field(
    name: str, column: Column, n_rows: int, categories: pa.Array | None
) -> Sequence[Page | ColumnChunk]:
    """Any but a matrix."""
    if isinstance(column.type, DenseType):
        return [_encode_dense(name, column.type, np.asarray(column.values))]
    if isinstance(column.type, CategoryType):
        return encode_category(name, np.asarray(column.values), categories)
    return [ColumnChunk(name, STRING, False, [data_page(PLAIN, n_rows, plain_strings(column))])]


def decode_field(type: FieldType, pages: Iterator[StoredPage], n_rows: int) -> Column:
    """Raises ValueError or IndexError unless the column is safe for the kernels and for torch."""
    if isinstance(type, MatrixType):
        return decode_matrix(type, pages, n_rows)
    if isinstance(type, DenseType):
        return Column(type, None, None, _decode_dense(type, next(pages), n_rows))
    if isinstance(type, CategoryType):
        return Column(type, None, None, decode_category(pages, n_rows))
    return read_strings(next(pages).inflated(PLAIN), n_rows)


def n_pages(type: FieldType) -> int:
    """Of a field in format 1, which has matrices and text."""
    return 1 + (isinstance(type, MatrixType) and type.has_values)


def _encode_dense(name: str, type: DenseType, values: Array) -> ColumnChunk:
    leaf, levels = leaf_of(type.dtype, is_utc=type.timezone is not None), NO_LEVELS
    if type.width is not None:
        levels, _ = encode_levels(np.arange(len(values) + 1) * type.width)
    page = plain_page(leaf.encode(name, values.ravel()), values.size, levels)
    return ColumnChunk(name, leaf.element, type.width is not None, [page])


def _decode_dense(type: DenseType, page: StoredPage, n_rows: int) -> Array:
    raw = page.inflated(PLAIN)
    for _ in range(0 if type.width is None else 2):  # each kind of level follows its length
        raw = raw[4 + int.from_bytes(raw[:4].tobytes(), "little") :]
    values = leaf_of(type.dtype).decode(raw, page.n_slots, type.value_dtype)
    return values.reshape(n_rows, *type.value_shape)
