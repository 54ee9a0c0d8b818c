"""A field of one row group as Parquet columns, and back."""

from collections.abc import Iterator

import numpy as np

from daskload.segments.builtin import column_names
from daskload.segments.stored.parquet.delta import most_delta_bytes, read_deltas, write_deltas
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
from daskload.table.rows import Column, Csr
from daskload.table.schema import Field, FieldType, MatrixType

_NO_LEVELS = np.empty(0, np.uint8)


def encode_field(name: str, column: Column, n_rows: int) -> list[ColumnChunk]:
    if isinstance(column, Csr):
        return _encode_matrix(name, column)
    return [ColumnChunk(name, STRING, False, [data_page(PLAIN, n_rows, plain_strings(column))])]


def decode_field(type: FieldType, pages: Iterator[StoredPage], n_rows: int) -> Column:
    """Raises ValueError or IndexError unless the column is safe for the kernels and for torch."""
    if isinstance(type, MatrixType):
        return _decode_matrix(type, pages, n_rows)
    return read_strings(next(pages).inflated(), n_rows)


def encode_integers(values: Array, n_slots: int, levels: Array = _NO_LEVELS) -> Page:
    raw = pooled(len(levels) + most_delta_bytes(values), np.uint8)
    raw[: len(levels)] = levels
    return data_page(DELTA_BINARY_PACKED, n_slots, raw[: write_deltas(values, raw, len(levels))])


def decode_integers(page: StoredPage, n_rows: int) -> Array:
    read_deltas(page.inflated(), 0, values := pooled(n_rows, np.int64))
    return values


def _levels(offsets: Array) -> tuple[Array, int]:
    levels = pooled(most_level_bytes(len(offsets) - 1, int(offsets[-1])), np.uint8)
    n_slots, n_bytes = write_levels(offsets, levels)
    return levels[:n_bytes], n_slots


def _plain_page(values: Array, n_slots: int, levels: Array = _NO_LEVELS) -> Page:
    raw = pooled(len(levels) + values.nbytes, np.uint8)
    return data_page(PLAIN, n_slots, np.concatenate([levels, values.view(np.uint8)], out=raw))


def _encode_matrix(name: str, matrix: Csr) -> list[ColumnChunk]:
    (levels, n_slots), names = _levels(matrix.offsets), column_names(Field(name, matrix.type))
    indices = encode_integers(matrix.indices, n_slots, levels)
    chunks = [ColumnChunk(names[0], leaf_of(matrix.type.index_dtype), True, [indices])]
    if matrix.values is not None:
        values = _plain_page(matrix.values, n_slots, levels)
        chunks.append(ColumnChunk(names[1], leaf_of(matrix.type.dtype), True, [values]))
    return chunks


def _decode_matrix(type: MatrixType, pages: Iterator[StoredPage], n_rows: int) -> Csr:
    page, offsets = next(pages), pooled(n_rows + 1, np.int64)
    n_level_bytes = read_levels(raw := page.inflated(), page.n_slots, offsets)
    indices, values = pooled(int(offsets[-1]), type.index_dtype), None
    read_deltas(raw, n_level_bytes, indices)
    if type.has_values:  # its levels are the same, and so equally long
        values = next(pages).inflated()[n_level_bytes:].view(type.dtype)
    return Csr(type, offsets, indices, values).checked()
