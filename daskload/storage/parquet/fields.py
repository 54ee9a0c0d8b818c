"""Encodes one field of a row group as Parquet columns, and decodes it. See also `matrices.py`.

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
from daskload.core.jit import i64, kernel
from daskload.core.rows import Column, flat_array, large_strings, text_of
from daskload.core.schema import CategoryType, DenseType, FieldType, MatrixType, TextType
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

_OPTIONAL = {3: 1}


def encode_field(
    name: str, column: Column, n_rows: int, categories: pa.Array | None
) -> Sequence[Page | ColumnChunk]:
    """Encodes any field but a matrix."""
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
    used, entries = np.unique(codes[is_present], return_inverse=True)
    # Some readers refuse an empty dictionary, and an empty run.
    strings = categories.take(flat_array(used)) if len(used) else large_strings([b""])
    width = np.min_scalar_type(len(strings) - 1).itemsize
    entries = np.pad(entries.astype(f"<u{width}"), (0, -len(entries) % 8 if len(used) else 8))
    bitmap = np.packbits(is_present, bitorder="little").tobytes()
    levels = _run(len(bitmap)) + bitmap
    raw = len(levels).to_bytes(4, "little") + levels
    raw += bytes([8 * width]) + _run(len(entries) // 8) + entries.tobytes()
    pages = [
        dictionary_page(len(strings), plain_strings(text_of(strings))),
        data_page(RLE_DICTIONARY, len(codes), np.frombuffer(raw, np.uint8)),
    ]
    codes_page = data_page(PLAIN, len(used), used.astype("<i4").view(np.uint8))
    return [codes_page, ColumnChunk(name, STRING | _OPTIONAL, False, pages)]


def decode_category(pages: Iterator[StoredPage], n_rows: int) -> Array:
    used = next(pages).inflated(PLAIN).view("<i4").astype(np.int64)
    next(pages)
    raw = next(pages).inflated(RLE_DICTIONARY)
    end = 4 + int.from_bytes(raw[:4].tobytes(), "little")
    bitmap = raw[end - (n_rows + 7) // 8 : end]
    n_present = int(np.bitwise_count(bitmap).sum())
    _, start = thrift.read_varint(raw.data, end + 1)
    present = used.take(raw[start:].view(f"<u{raw[end] // 8}")[:n_present])
    if len(present) == n_rows:
        return present
    codes = np.full(n_rows, -1, np.int64)
    codes[np.unpackbits(bitmap, count=n_rows, bitorder="little").view(bool)] = present
    return codes


def _run(n_eights: int) -> bytes:
    """Makes the header of a bit-packed run."""
    return thrift.varint(n_eights << 1 | 1)


def plain_strings(text: Column) -> Array:
    assert text.offsets is not None
    page = pooled(4 * (len(text.offsets) - 1) + text.n_items, np.uint8)
    _write(text.offsets, np.asarray(text.values), page)
    return page


def read_strings(page: Array, n_rows: int) -> Column:
    offsets, data = pooled(n_rows + 1, np.int64), pooled(len(page) - 4 * n_rows, np.uint8)
    _read(page, offsets, data)
    if offsets[-1] != len(data):
        raise ValueError("a column's length differs from the manifest's")
    return Column(TextType(), offsets, None, data)


@kernel
def _write(offsets: Array, data: Array, page: Array) -> None:
    for row in range(len(offsets) - 1):
        for i in range(4):
            page[offsets[row] + 4 * row + i] = offsets[row + 1] - offsets[row] >> 8 * i & 255
        for i in range(offsets[row], offsets[row + 1]):
            page[i + 4 * row + 4] = data[i]


@kernel
def _read(page: Array, offsets: Array, data: Array) -> None:
    offsets[0] = 0
    for row in range(len(offsets) - 1):
        length = 0
        for i in range(4):
            length |= i64(page[offsets[row] + 4 * row + i]) << 8 * i
        offsets[row + 1] = offsets[row] + length
        for i in range(offsets[row], offsets[row + 1]):
            data[i] = page[i + 4 * row + 4]
