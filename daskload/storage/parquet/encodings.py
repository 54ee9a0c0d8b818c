"""Encodes and decodes what is in a page: a list column's levels, counts, and other integers.

**Levels** say where a list column's rows start, and which are empty. There is a slot (Parquet's
word) for each entry, and one for each empty row. Each kind of level is one bit-packed run, which is
a bitmap, after its length in four bytes and the run's header:

    rows          [a b c] [] [d e]
    repetition     0 1 1  0   0 1      0 starts a row
    definition     1 1 1  0   1 1      0 is an empty row

**Counts** are a matrix's values where all are whole and below 65,536. Each takes only the bits that
it needs. Other readers look each code up; since a code is its own value, daskload does not.

    | the dictionary: 0, 1, 2, ... up to the largest | levels, a bit width, one bit-packed run |
"""

import numpy as np

from daskload.core.arrays import Array, pooled
from daskload.core.intrinsics import load_word, trailing_zeros
from daskload.core.jit import called, i64, kernel, u64
from daskload.storage.parquet import thrift
from daskload.storage.parquet.delta import most_delta_bytes, read_deltas, write_deltas
from daskload.storage.parquet.pages import (
    DELTA_BINARY_PACKED,
    RLE_DICTIONARY,
    Page,
    StoredPage,
    data_page,
    dictionary_page,
)
from daskload.storage.parquet.varints import read_varint, write_varint

NO_LEVELS = np.empty(0, np.uint8)

_LEEWAY = 2  # LZ4 is slow to read on such bits, so it has to halve them


def encode_levels(offsets: Array) -> tuple[Array, int]:
    """Encodes the levels of rows with these offsets. Also returns the number of slots."""
    levels = pooled(2 * (16 + (len(offsets) - 1 + int(offsets[-1])) // 8), np.uint8)
    n_slots, n_bytes = _write_levels(offsets, levels)
    return levels[:n_bytes], n_slots


@called
def _start_bitmap(page: Array, position: int, n_bytes: int) -> int:
    """Write a run of ones, and return where its bits start."""
    start = write_varint(page, position + 4, n_bytes << 1 | 1)
    for i in range(4):
        page[position + i] = (start + n_bytes - position - 4) >> 8 * i & 255
    page[start : start + n_bytes] = 255
    return start


@kernel
def _write_levels(offsets: Array, page: Array) -> tuple[int, int]:
    """Returns the number of slots, and of bytes written."""
    n_slots = 0
    for row in range(len(offsets) - 1):
        n_slots += max(offsets[row + 1] - offsets[row], 1)
    n_bytes = (n_slots + 7) // 8
    repetition = _start_bitmap(page, 0, n_bytes)
    definition = _start_bitmap(page, repetition + n_bytes, n_bytes)
    slot = 0
    for row in range(len(offsets) - 1):
        length, bit = offsets[row + 1] - offsets[row], 1 << (slot & 7)
        page[repetition + (slot >> 3)] ^= bit
        if length == 0:
            page[definition + (slot >> 3)] ^= bit
        slot += max(length, 1)
    return n_slots, definition + n_bytes


@kernel
def read_levels(page: Array, n_slots: int, offsets: Array) -> int:
    """Fill `offsets`, which has one more place than there are rows. Returns the bytes read."""
    n_bytes = (n_slots + 7) // 8
    repetition, header = read_varint(page, 4)
    definition, second_header = read_varint(page, repetition + n_bytes + 4)
    # The first bitmap is read a word at a time, up to 7 bytes past its end; more than that follow.
    if (
        header != n_bytes << 1 | 1
        or second_header != header
        or definition + n_bytes + 4 > len(page)
    ):
        raise ValueError("its levels are not as daskload writes them")
    n_rows = n_empty = 0
    for first in range(0, n_slots, 64):
        starts = ~u64(load_word(i64(page.ctypes.data) + repetition + (first >> 3)))
        while starts and first + trailing_zeros(starts) < n_slots:
            slot = first + trailing_zeros(starts)
            offsets[u64(n_rows)] = slot - n_empty
            n_empty += ~i64(page[u64(definition + (slot >> 3))]) >> (slot & 7) & 1
            n_rows, starts = n_rows + 1, starts & starts - u64(1)
    offsets[-1] = n_slots - n_empty
    if n_rows != len(offsets) - 1 or offsets[0] != 0:
        raise ValueError("a column's length differs from the manifest's")
    return definition + n_bytes


def encode_counts(
    values: Array, n_slots: int, levels: Array, spare_bytes: int = 0
) -> tuple[list[Page], int]:
    """Encodes values as counts. Returns the pages, and the bits of one count.

    There are no pages for other values, nor where the dictionary would take over a byte for each.
    """
    limit = min(len(values) // values.itemsize, 2**16)
    largest = _largest_count(values, values.view(f"i{values.itemsize}"), limit)
    if largest < 0:
        return [], 0
    width, n_eights = max(largest.bit_length(), 1), -(-len(values) // 8)
    head = levels.tobytes() + bytes([width]) + thrift.varint(n_eights << 1 | 1)
    raw = pooled(len(head) + n_eights * width, np.uint8)
    raw[: len(head)], raw[-width:] = np.frombuffer(head, np.uint8), 0
    _pack(values, width, raw[len(head) :])
    dictionary = np.arange(largest + 1, dtype=values.dtype).view(np.uint8)
    codes = data_page(RLE_DICTIONARY, n_slots, raw, len(head), spare_bytes, _LEEWAY)
    return [dictionary_page(largest + 1, dictionary), codes], width


def bit_packed_run(numbers: Array, width: int) -> bytes:
    """Packs numbers of up to 31 bits into one run, after its header."""
    n_eights = max(-(-len(numbers) // 8), 1)  # some readers refuse an empty run
    packed = np.zeros(n_eights * width, np.uint8)
    _pack(numbers, width, packed)
    return thrift.varint(n_eights << 1 | 1) + packed.tobytes()


def packed_counts(page: StoredPage, n_level_bytes: int) -> tuple[Array, int]:
    """Finds the counts as they are packed, and the bits of one."""
    raw = page.inflated(RLE_DICTIONARY)
    _, start = thrift.read_varint(raw.data, n_level_bytes + 1)
    width = int(raw[n_level_bytes])
    if width == 0:
        raise ValueError("its counts are not as daskload writes them")
    return raw[start:], width


@kernel
def _largest_count(values: Array, bits: Array, limit: int) -> int:
    """-1 unless all are whole, and below `limit`. The sign is read from the bits, for -0.0."""
    largest = 0
    for start in range(0, len(values), 1024):  # other values show themselves at once
        block, signs, is_count = values[start : start + 1024], bits[start : start + 1024], True
        for i in range(min(len(block), len(signs))):
            is_count &= (signs[i] >= 0) & (block[i] < limit) & (np.floor(block[i]) == block[i])
            largest = max(largest, i64(block[i]))
        if not is_count:
            return -1
    return largest if len(values) else -1


@kernel
def _pack(values: Array, width: int, packed: Array) -> None:
    word = n_bits = position = 0
    for value in values:
        word, n_bits = word | i64(value) << n_bits, n_bits + width
        if n_bits >= 32:
            for i in range(4):
                packed[u64(position + i)] = word >> 8 * i & 255
            word, n_bits, position = word >> 32, n_bits - 32, position + 4
    for i in range((n_bits + 7) // 8):
        packed[position + i] = word >> 8 * i & 255


def encode_integers(
    values: Array, n_slots: int, levels: Array = NO_LEVELS, spare_bytes: int | None = None
) -> tuple[Page, Array]:
    """Encodes integers that are not negative, as differences.

    Returns the page, and the encoded integers that end it. `spare_bytes` is as in `data_page`.
    """
    raw = pooled(len(levels) + most_delta_bytes(values), np.uint8)
    raw[: len(levels)] = levels
    raw = raw[: write_deltas(values, raw, len(levels))]
    page = data_page(DELTA_BINARY_PACKED, n_slots, raw, len(levels), spare_bytes)
    return page, raw[len(levels) :]


def decode_integers(page: StoredPage, n_values: int) -> Array:
    values = pooled(n_values, np.int64)
    read_deltas(page.inflated(DELTA_BINARY_PACKED), 0, values)
    return values
