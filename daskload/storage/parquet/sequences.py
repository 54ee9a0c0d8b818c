"""Encodes a row group's sequences as a Parquet list column, and decodes them.

    numbers      | each row's length | perhaps a dictionary | the items |
    categories   | each row's length | the code of each entry | the nulls | a dictionary | entries |

The footer omits the pages before the dictionary. With those, daskload reads no levels and no
strings. Integers that are not negative are stored as differences, and whole floats as counts.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, offsets_of, pooled
from daskload.core.jit import i64, kernel, u64
from daskload.core.packed_matrix import load_bits
from daskload.core.rows import Column
from daskload.core.schema import SequenceType
from daskload.storage.parquet import thrift
from daskload.storage.parquet.delta import read_deltas
from daskload.storage.parquet.encodings import (
    bit_packed_run,
    decode_integers,
    encode_counts,
    encode_integers,
    encode_levels,
)
from daskload.storage.parquet.footer import STRING, leaf_of
from daskload.storage.parquet.pages import (
    DELTA_BINARY_PACKED,
    PLAIN,
    RLE_DICTIONARY,
    ColumnChunk,
    Page,
    StoredPage,
    data_page,
    dictionary_page,
    plain_page,
)
from daskload.storage.parquet.strings import OPTIONAL, distinct_codes, plain_categories

_EMPTY_ROW, _NULL, _PRESENT = range(3)  # the definition levels of a list of optional strings
_MOST_COUNT_BITS = 16
_WIDEST_RANGE = 2**56  # wider differences, as of hashes, save no room and are slow to read


def encode_sequence(
    name: str, column: Column, categories: pa.Array | None
) -> list[Page | ColumnChunk]:
    type, offsets, items = column.type, np.asarray(column.offsets), np.asarray(column.values)
    assert isinstance(type, SequenceType)
    lengths = _integers_page(np.diff(offsets))
    if type.has_categories:
        return [lengths, *_encode_codes(name, offsets, items, categories)]
    leaf = leaf_of(type.dtype, is_utc=type.timezone is not None)
    pages = _number_pages(leaf.encode(name, items), *encode_levels(offsets))
    return [lengths, ColumnChunk(name, leaf.element, True, pages)]


def decode_sequence(type: SequenceType, pages: Iterator[StoredPage], n_rows: int) -> Column:
    """Raises ValueError or IndexError unless the column is safe for the kernels and for torch."""
    lengths = decode_integers(next(pages), n_rows)
    if n_rows and not 0 <= lengths.min() <= lengths.max() < 2**31:
        raise ValueError("a sequence has an impossible length")
    offsets = offsets_of(lengths)
    n_items = int(offsets[-1])
    items = (
        _decode_codes(pages, n_items)
        if type.has_categories
        else _decode_numbers(type, pages, n_items)
    )
    if len(items) != n_items:
        raise ValueError("its lists differ in length")
    return Column(type, offsets, None, items)


def _integers_page(integers: Array) -> Page:
    page, _ = encode_integers(integers, len(integers))
    return page


def _number_pages(stored: Array, levels: Array, n_slots: int) -> list[Page]:
    are_natural = stored.dtype.kind == "i" and len(stored) and stored.min() >= 0
    if are_natural and np.ptp(stored) < _WIDEST_RANGE:
        page, _ = encode_integers(stored, n_slots, levels)
        return [page]
    counts = encode_counts(stored, n_slots, levels)[0] if stored.dtype.kind == "f" else []
    return counts or [plain_page(stored, n_slots, levels)]


def _decode_numbers(type: SequenceType, pages: Iterator[StoredPage], n_items: int) -> Array:
    leaf, page = leaf_of(type.dtype), next(pages)
    if page.is_dictionary:
        stored = _looked_up(
            next(pages), np.arange(2**_MOST_COUNT_BITS, dtype=leaf.physical), n_items
        )
    elif page.encoding == DELTA_BINARY_PACKED:
        stored = pooled(n_items, leaf.physical)
        read_deltas(_after_levels(page, DELTA_BINARY_PACKED), 0, stored)
    else:
        stored = _after_levels(page, PLAIN).copy()  # which aligns it
    return leaf.decode(stored.view(np.uint8), n_items, type.value_dtype)


def _encode_codes(
    name: str, offsets: Array, codes: Array, categories: pa.Array
) -> list[Page | ColumnChunk]:
    used, ranks = distinct_codes(codes, len(categories))
    # Some readers refuse an empty dictionary.
    strings = plain_categories(categories, used) if len(used) else np.zeros(4, np.uint8)
    n_strings = max(len(used), 1)
    width = max((n_strings - 1).bit_length(), 1)
    levels, n_slots = _optional_levels(offsets, codes >= 0)
    raw = np.frombuffer(levels + bytes([width]) + bit_packed_run(ranks, width), np.uint8)
    pages = [dictionary_page(n_strings, strings), data_page(RLE_DICTIONARY, n_slots, raw)]
    hidden = _integers_page(used), _integers_page(np.flatnonzero(codes < 0))
    return [*hidden, ColumnChunk(name, STRING | OPTIONAL, True, pages)]


def _optional_levels(offsets: Array, is_present: Array) -> tuple[bytes, int]:
    """Encodes the levels of lists whose items may be null. Also returns the number of slots."""
    levels, n_slots = encode_levels(offsets)
    repetition = levels[: len(levels) // 2].tobytes()
    depths = np.where(is_present, np.uint8(_PRESENT), np.uint8(_NULL))
    depths = np.insert(depths, offsets[:-1][np.diff(offsets) == 0], _EMPTY_ROW)
    definition = bit_packed_run(depths, 2)
    return repetition + len(definition).to_bytes(4, "little") + definition, n_slots


def _decode_codes(pages: Iterator[StoredPage], n_items: int) -> Array:
    used, nulls = (decode_integers(page, page.n_slots) for page in (next(pages), next(pages)))
    next(pages)  # the strings
    present = _looked_up(next(pages), used, n_items - len(nulls))
    return np.insert(present, nulls - np.arange(len(nulls)), -1) if len(nulls) else present


def _after_levels(page: StoredPage, encoding: int) -> Array:
    raw = page.inflated(encoding)
    for _ in range(2):  # each kind of level follows its length
        raw = raw[4 + int.from_bytes(raw[:4].tobytes(), "little") :]
    return raw


def _looked_up(page: StoredPage, dictionary: Array, n_items: int) -> Array:
    """Decodes a page whose entries are one bit-packed run."""
    raw = _after_levels(page, RLE_DICTIONARY)
    width = int(raw[0])
    _, start = thrift.read_varint(raw.data, 1)
    if not 0 < width < 32 or n_items * width > 8 * (len(raw) - start):
        raise ValueError("its lists differ in length")
    items = pooled(n_items, dictionary.dtype)
    words = f"i{dictionary.itemsize}"
    _unpack(raw[start:], width, dictionary.view(words), items.view(words))
    return items


@kernel
def _unpack(packed: Array, width: int, dictionary: Array, items: Array) -> None:
    address, n_bytes = i64(packed.ctypes.data), len(packed)
    for i in range(len(items)):
        items[i] = dictionary[u64(load_bits(address, n_bytes, i * width, width))]
