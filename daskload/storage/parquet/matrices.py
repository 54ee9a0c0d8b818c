"""A matrix of one row group as Parquet pages, and back.

    | an index of rows | the indices | for counts, a dictionary | the values |
     `- a page that the footer omits

With the index, any row can be gathered from the pages as they lie: see `core/packed_matrix.py`.
Without
it, as in formats 1 and 2, the levels and the indices are decoded first, and long rows get an index.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from daskload.core.arrays import Array, pooled
from daskload.core.builtin_fields import column_names
from daskload.core.gather import unpacked
from daskload.core.packed_matrix import BLOCK, Backing, PackedMatrix, Packing, pack_records
from daskload.core.rows import Column, Csr
from daskload.core.schema import Field, MatrixType
from daskload.storage.parquet.delta import describe_blocks, index_rows, read_indices
from daskload.storage.parquet.encodings import (
    encode_counts,
    encode_integers,
    encode_levels,
    packed_counts,
    read_levels,
)
from daskload.storage.parquet.footer import leaf_of
from daskload.storage.parquet.pages import (
    DELTA_BINARY_PACKED,
    PLAIN,
    RLE_DICTIONARY,
    ColumnChunk,
    Page,
    StoredPage,
    index_page,
    pages_in,
    plain_page,
)

_HEADER = struct.Struct("<11q")
_COMPRESSED = -1
_LONG_ROW = 16  # entries. Shorter rows are quicker to gather once they are decoded.


class _Places(NamedTuple):
    """Where the entries lie, counted from the end of the index. They end their pages."""

    indices_at: int  # or `_COMPRESSED`
    n_index_bytes: int
    values_at: int
    n_value_bytes: int


class EncodedMatrix(NamedTuple):
    row_index: Page
    chunks: list[ColumnChunk]
    is_in_place: bool  # none of its entries are compressed


def encode_matrix(name: str, matrix: Csr) -> EncodedMatrix:
    type, n_rows = matrix.type, len(matrix.offsets) - 1
    names = column_names(Field(name, type))
    levels, n_slots = encode_levels(matrix.offsets)
    # A small page may cost this much more, or it alone would keep rows from being read singly.
    spare_bytes = 256 + n_rows // 2
    indices, deltas = encode_integers(matrix.indices, n_slots, levels, spare_bytes)
    chunks = [ColumnChunk(names[0], leaf_of(type.index_dtype).element, True, [indices])]
    count_bits = n_value_bytes = 0
    if matrix.values is not None:
        pages, count_bits = encode_counts(matrix.values, n_slots, levels, spare_bytes)
        pages = pages or [plain_page(matrix.values, n_slots, levels, spare_bytes)]
        chunks.append(ColumnChunk(names[1], leaf_of(type.dtype).element, True, pages))
        n_value_bytes = count_bits * -(-matrix.n_items // 8) or matrix.values.nbytes

    last = chunks[-1].pages[-1]
    end = sum(page.n_bytes for chunk in chunks for page in chunk.pages)
    places = _Places(
        indices.n_bytes - len(deltas) if indices.is_in_place else _COMPRESSED,
        len(deltas),
        end - n_value_bytes if last.is_in_place else _COMPRESSED,
        n_value_bytes,
    )
    blocks = np.zeros((_n_blocks(matrix.n_items), 2), np.int64)
    describe_blocks(deltas, matrix.n_items, blocks)
    packing, records = pack_records(matrix.offsets, matrix.indices)
    packing = packing._replace(n_blocks=len(blocks), count_bits=count_bits)
    index = b"".join([_HEADER.pack(*packing, *places), blocks.tobytes(), records.data])
    return EncodedMatrix(index_page(index), chunks, _COMPRESSED not in places)


def _n_blocks(n_entries: int) -> int:
    return max(n_entries + BLOCK - 2, 0) // BLOCK


def open_matrix(type: MatrixType, extent: Array, n_rows: int, backing: Backing | None) -> Column:
    """For the gather, with as little decoded as may be. It may lie in `extent`."""
    first = next(pages_in(extent))
    if not first.is_index:
        return open_unindexed(type, pages_in(extent), n_rows)
    numbers = _HEADER.unpack_from(first.body)
    packing, places = Packing(*numbers[:-4]), _Places(*numbers[-4:])
    rest = extent[first.end :]
    if places.indices_at == _COMPRESSED:
        deltas = _tail(next(pages_in(rest)).inflated(DELTA_BINARY_PACKED), places.n_index_bytes)
    else:
        deltas = rest[places.indices_at :][: places.n_index_bytes]
    if not type.has_values:
        values = None
    elif places.values_at == _COMPRESSED:
        *_, page = pages_in(rest)
        raw = page.inflated(RLE_DICTIONARY if packing.count_bits else PLAIN)
        values = _tail(raw, places.n_value_bytes)
    else:
        values = rest[places.values_at :]
    index = np.frombuffer(first.body[_HEADER.size :], np.uint8)
    return PackedMatrix(type, index, deltas, values, packing, backing).checked(n_rows)


def open_unindexed(type: MatrixType, pages: Iterator[StoredPage], n_rows: int) -> Column:
    """As `open_matrix`, for pages that come without an index."""
    return _decode(type, pages, n_rows, keeps_deltas=True)


def is_in_place(index: StoredPage) -> bool:
    """Whether `open_matrix` will read no page but this one."""
    return _COMPRESSED not in _HEADER.unpack_from(index.body)[-4:]


def decode_matrix(type: MatrixType, pages: Iterator[StoredPage], n_rows: int) -> Csr:
    """By the levels, as other readers do. Raises ValueError or IndexError on damage."""
    matrix = _decode(type, (page for page in pages if not page.is_index), n_rows)
    matrix = unpacked(matrix, n_rows) if isinstance(matrix, PackedMatrix) else matrix
    assert isinstance(matrix, Csr)
    return matrix


def _decode(
    type: MatrixType, pages: Iterator[StoredPage], n_rows: int, *, keeps_deltas: bool = False
) -> Column:
    """Counts stay packed. So do indices, with `keeps_deltas`, if that halves their memory."""
    page, offsets = next(pages), pooled(n_rows + 1, np.int64)
    raw = page.inflated(DELTA_BINARY_PACKED)
    n_level_bytes = read_levels(raw, page.n_slots, offsets)
    n_entries, values, count_bits = int(offsets[-1]), None, 0
    if type.has_values:
        page = next(pages)  # whose levels are the same, and so equally long
        if page.is_dictionary:
            values, count_bits = packed_counts(next(pages), n_level_bytes)
        else:
            values = page.inflated(PLAIN)[n_level_bytes:]
            if len(values) != n_entries * type.value_bytes:
                raise ValueError("its lists differ in length")

    is_worth_keeping = n_entries >= _LONG_ROW * n_rows and len(raw) <= 2 * n_entries
    if keeps_deltas and is_worth_keeping and type.index_bytes == 4:
        deltas, n_blocks = raw[n_level_bytes:], _n_blocks(n_entries)
        index = index_rows(deltas, offsets, n_blocks, type.n_columns)
        packing = Packing(n_entries, 64, 32, n_blocks=n_blocks, count_bits=count_bits)
        return PackedMatrix(type, index, deltas, values, packing).checked(n_rows)

    indices = pooled(n_entries, type.index_dtype)
    read_indices(raw, n_level_bytes, indices, type.n_columns)
    if not count_bits:
        return Csr(type, offsets, indices, None if values is None else values.view(type.dtype))
    arrays = offsets.view(np.uint8), indices.view(np.uint8), values
    return PackedMatrix(type, *arrays, Packing(n_entries, count_bits=count_bits)).checked(n_rows)


def _tail(raw: Array, n_bytes: int) -> Array:
    return raw[max(len(raw) - n_bytes, 0) :]
