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
from daskload.core.intrinsics import copy_bytes, load_byte, load_uint32, prefetch, store_int32
from daskload.core.jit import called, i64, kernel, u64
from daskload.core.rows import Column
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
    used, ranks = _distinct_codes(codes, len(categories))
    # Some readers refuse an empty dictionary, and an empty run.
    n_strings = max(len(used), 1)
    strings = _plain_categories(categories, used) if len(used) else np.zeros(4, np.uint8)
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
    return [codes_page, ColumnChunk(name, STRING | _OPTIONAL, False, pages)]


def _distinct_codes(codes: Array, n_categories: int) -> tuple[Array, Array]:
    """Gives the codes that occur in ascending order, and the rank of each one that is not -1."""
    used, ranks = np.empty((2, len(codes)), np.int64)
    if n_categories <= 4 * len(codes):
        n_used, n_ranks = _rank_by_table(codes, np.zeros(n_categories + 1, np.int32), used, ranks)
        return used[:n_used], ranks[:n_ranks]
    present = codes[codes >= 0].astype(np.int64, copy=False)
    keys = np.sort(present << 32 | np.arange(len(present)))  # several times faster than argsort
    return used[: _rank_sorted(keys, used, ranks)], ranks[: len(present)]


def _plain_categories(categories: pa.Array, codes: Array) -> Array:
    """Encodes some of a list's strings as PLAIN, without going through the others."""
    _, offsets, text = categories.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(categories) + 1, 8 * categories.offset)
    offsets.flags.writeable = False  # or the kernel would be compiled for either kind of array
    starts, lengths = np.empty((2, len(codes)), np.int64)
    page = pooled(4 * len(codes) + _find_spans(offsets, codes, starts, lengths), np.uint8)
    _write_spans(text.address if text else 0, starts, lengths, page)
    return page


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


def plain_strings(text: Column) -> Array:
    assert text.offsets is not None
    page = pooled(4 * (len(text.offsets) - 1) + text.n_items, np.uint8)
    starts = np.array(text.offsets[:-1])
    _write_spans(np.asarray(text.values).ctypes.data, starts, np.diff(text.offsets), page)
    return page


def read_strings(page: Array, n_rows: int) -> Column:
    offsets, data = pooled(n_rows + 1, np.int64), pooled(len(page) - 4 * n_rows, np.uint8)
    _read(page, offsets, data)
    if offsets[-1] != len(data):
        raise ValueError("a column's length differs from the manifest's")
    return Column(TextType(), offsets, None, data)


@kernel
def _rank_by_table(codes: Array, table: Array, used: Array, ranks: Array) -> tuple[int, int]:
    """Returns how many of `used` and of `ranks` it has filled. `table` has a slot for -1 too."""
    for code in codes:
        table[u64(code + 1)] = 1
    n_used = n_ranks = 0
    for code in range(len(table) - 1):
        is_used = table[u64(code + 1)]
        if n_used < len(used):  # written in any case, as a branch on `is_used` would often miss
            used[u64(n_used)] = code
        table[u64(code + 1)] = n_used
        n_used += is_used
    for code in codes:
        ranks[u64(n_ranks)] = table[u64(code + 1)]
        n_ranks += code >= 0
    return n_used, n_ranks


@kernel
def _rank_sorted(keys: Array, used: Array, ranks: Array) -> int:
    """Each key is a code, and under it a place in `ranks`. Returns the number of distinct codes."""
    rank = previous = -1
    for key in keys:
        rank += key >> 32 != previous
        previous = key >> 32
        used[u64(rank)], ranks[u64(key & 0xFFFFFFFF)] = previous, rank
    return rank + 1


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


@kernel
def _find_spans(offsets: Array, codes: Array, starts: Array, lengths: Array) -> int:
    """Notes where the strings with these codes lie. Returns the bytes of them all."""
    n_bytes = 0
    for i in range(len(codes)):
        prefetch(i64(offsets.ctypes.data) + 8 * codes[u64(min(i + 32, len(codes) - 1))])
        starts[i] = offsets[u64(codes[i])]
        lengths[i] = offsets[u64(codes[i] + 1)] - starts[i]
        n_bytes += lengths[i]
    return n_bytes


@kernel
def _write_spans(text: int, starts: Array, lengths: Array, page: Array) -> None:
    """Copies strings from the address `text`, each after its length."""
    target = i64(page.ctypes.data)
    for i in range(len(starts)):
        prefetch(text + starts[u64(min(i + 16, len(starts) - 1))])
        store_int32(target, lengths[i])
        copy_bytes(target + 4, text + starts[i], lengths[i])
        target += 4 + lengths[i]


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
