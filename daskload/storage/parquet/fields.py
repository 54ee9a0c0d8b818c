"""Encodes one field of a row group as Parquet columns, and decodes it.

Matrices and sequences have modules of their own.

Text is PLAIN: each string's length in four bytes, and then the string.

Other readers see a category as strings, while daskload never touches one:

    | the code of each dictionary entry | the dictionary's strings | each row's entry, or null |
     `- a page that the footer omits --'

The dictionary holds only what the row group uses. Entries are 8, 16 or 32 bits wide, in one
bit-packed run, which makes them a plain array.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, pooled
from daskload.core.intrinsics import load_byte, load_uint32
from daskload.core.jit import called, i64, kernel, u64
from daskload.core.rows import Column
from daskload.core.schema import (
    CategoryType,
    DenseType,
    FieldType,
    MatrixType,
    SequenceType,
)
from daskload.storage.parquet import thrift
from daskload.storage.parquet.encodings import NO_LEVELS, encode_levels
from daskload.storage.parquet.footer import STRING, leaf_of
from daskload.storage.parquet.matrices import decode_matrix
from daskload.storage.parquet.pages import (
    PLAIN,
    RLE_DICTIONARY,
    ColumnChunk,
    Page,
    StoredPage,
    data_page,
    dictionary_page,
    plain_page,
)
from daskload.storage.parquet.sequences import decode_sequence, encode_sequence
from daskload.storage.parquet.strings import (
    OPTIONAL,
    distinct_codes,
    plain_categories,
    plain_strings,
    read_strings,
)


def encode_field(
    name: str, column: Column, n_rows: int, categories: pa.Array | None
) -> Sequence[Page | ColumnChunk]:
    """Encodes any field but a matrix."""
    if isinstance(column.type, DenseType):
        return [_encode_dense(name, column.type, np.asarray(column.values))]
    if isinstance(column.type, SequenceType):
        return encode_sequence(name, column, categories)
    if isinstance(column.type, CategoryType):
        return encode_category(name, np.asarray(column.values), categories)
    return [ColumnChunk(name, STRING, False, [data_page(PLAIN, n_rows, plain_strings(column))])]


def decode_field(type: FieldType, pages: Iterator[StoredPage], n_rows: int) -> Column:
    """Raises ValueError or IndexError unless the column is safe for the kernels and for torch."""
    if isinstance(type, MatrixType):
        return decode_matrix(type, pages, n_rows)
    if isinstance(type, DenseType):
        return Column(type, None, None, _decode_dense(type, next(pages), n_rows))
    if isinstance(type, SequenceType):
        return decode_sequence(type, pages, n_rows)
    if isinstance(type, CategoryType):
        return Column(type, None, None, decode_category(pages, n_rows))
    return read_strings(next(pages).inflated(PLAIN), n_rows)


def n_pages(type: FieldType) -> int:
    """Counts a field's pages in format 1, which has only matrices and text."""
    return 2 if isinstance(type, MatrixType) and type.has_values else 1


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


def encode_category(name: str, codes: Array, categories: pa.Array) -> list[Page | ColumnChunk]:
    is_present = codes >= 0
    used, ranks = distinct_codes(codes, len(categories))
    # Some readers refuse an empty dictionary, and an empty run.
    n_strings = max(len(used), 1)
    strings = plain_categories(categories, used) if len(used) else np.zeros(4, np.uint8)
    width = np.min_scalar_type(n_strings - 1).itemsize
    entries = np.zeros(max(len(ranks) + -len(ranks) % 8, 8), f"<u{width}")
    entries[: len(ranks)] = ranks
    bitmap = np.packbits(is_present, bitorder="little").tobytes()
    levels = _run(len(bitmap)) + bitmap
    raw = len(levels).to_bytes(4, "little") + levels
    raw += bytes([8 * width]) + _run(len(entries) // 8) + entries.tobytes()
    pages = [
        dictionary_page(n_strings, strings),
        data_page(RLE_DICTIONARY, len(codes), np.frombuffer(raw, np.uint8)),
    ]
    codes_page = data_page(PLAIN, len(used), used.astype("<i4").view(np.uint8))
    return [codes_page, ColumnChunk(name, STRING | OPTIONAL, False, pages)]


def decode_category(pages: Iterator[StoredPage], n_rows: int) -> Array:
    used = next(pages).inflated(PLAIN).view("<i4")
    next(pages)
    raw = next(pages).inflated(RLE_DICTIONARY)
    end = 4 + int.from_bytes(raw[:4].tobytes(), "little")
    bitmap = raw[end - (n_rows + 7) // 8 : end]
    _, start = thrift.read_varint(raw.data, end + 1)
    codes = pooled(n_rows, np.int64)
    _read_codes(used, bitmap, raw[start:], int(raw[end]) // 8, codes)
    return codes


def _run(n_eights: int) -> bytes:
    """Makes the header of a bit-packed run."""
    return thrift.varint(n_eights << 1 | 1)


@kernel
def _read_codes(used: Array, bitmap: Array, entries: Array, width: int, codes: Array) -> None:
    """Gives each row the code of its entry, which has `width` bytes, or -1 if it has none."""
    if width not in (1, 2, 4):
        raise ValueError("its categories are not as daskload writes them")
    n_present = 0
    for row in range(len(codes)):
        n_present += bitmap[u64(row >> 3)] >> (row & 7) & 1
    if n_present * width > len(entries):
        raise ValueError("a column's length differs from the manifest's")
    for i in range(n_present):
        address = i64(entries.ctypes.data) + i * width
        if width == 1:
            entry = i64(load_byte(address))
        elif width == 2:
            entry = i64(load_byte(address)) | i64(load_byte(address + 1)) << 8
        else:
            entry = i64(load_uint32(address))
        codes[u64(i)] = used[u64(entry)]
    if n_present < len(codes):
        _spread(bitmap, n_present, codes)


@called
def _spread(bitmap: Array, n_present: int, codes: Array) -> None:
    """Moves the first codes to the rows that have one, without a branch that would often miss."""
    for row in range(len(codes) - 1, -1, -1):
        is_present = i64(bitmap[u64(row >> 3)]) >> (row & 7) & 1
        n_present -= is_present
        codes[u64(row)] = codes[u64(n_present)] | is_present - 1
