"""DELTA_BINARY_PACKED, for integers that are not negative.

After a header with the first value come blocks of differences. A block has its least difference,
a bit width for each of its miniblocks, and then each difference less that least, bit-packed.
"""

import numpy as np

from daskload.core.arrays import Array
from daskload.core.intrinsics import (
    WIDEST_IN_A_LANE,
    all_below,
    leading_zeros,
    load_word,
    store_word,
    sum_eights,
)
from daskload.core.jit import called, i32, i64, inlined, kernel, u64
from daskload.core.packed_matrix import BLOCK, MINIBLOCK, MINIBLOCKS
from daskload.storage.parquet.varints import read_signed, read_varint, write_signed, write_varint

_WIDEST_IN_A_WORD = 57  # it fits one load of 64 bits, from the byte where it starts
_AT_A_TIME = 8 * BLOCK  # they stay in the fastest cache until they have been checked


def most_delta_bytes(values: Array) -> int:
    return 32 + (len(values) // BLOCK + 1) * (16 + BLOCK * values.itemsize)


@inlined
def _pack(values: Array, least: int, page: Array, position: int) -> int:
    """Write the differences of up to 65 values as a miniblock, and return its bit width."""
    all_bits = 0
    for i in range(len(values) - 1):
        all_bits |= i64(values[i + 1]) - i64(values[i]) - least
    width = 64 - leading_zeros(u64(all_bits))
    if position + 8 * width + 8 > len(page):
        raise IndexError("a page has outgrown its buffer")
    address = i64(page.ctypes.data) + position
    end, word, n_bits = address + 8 * width, u64(0), 0
    for i in range(len(values) - 1):
        difference = u64(i64(values[i + 1]) - i64(values[i]) - least)
        word |= difference << u64(n_bits)
        n_bits += width
        if n_bits >= 64:
            store_word(address, i64(word))
            address, n_bits = address + 8, n_bits - 64
            word = difference >> u64(width - n_bits) if n_bits else u64(0)  # 64 is no shift
    while address < end:
        store_word(address, i64(word))
        address, word = address + 8, u64(0)
    return width  # type: ignore[no-any-return]


@kernel
def write_deltas(values: Array, page: Array, position: int) -> int:
    """Returns where the encoding ends."""
    for number in (BLOCK, MINIBLOCKS, len(values)):
        position = write_varint(page, position, number)
    position = write_signed(page, position, i64(values[0]) if len(values) else 0)
    for start in range(0, len(values) - 1, BLOCK):
        block, least = values[start : start + BLOCK + 1], 2**63 - 1
        for i in range(len(block) - 1):
            least = min(least, i64(block[i + 1]) - i64(block[i]))
        widths = write_signed(page, position, least)
        position = widths + MINIBLOCKS
        for number in range(MINIBLOCKS):
            miniblock = block[number * MINIBLOCK : (number + 1) * MINIBLOCK + 1]
            page[widths + number] = width = _pack(miniblock, least, page, position)
            position += 8 * width
    return position


@inlined
def _unpack_carefully(packed: Array, width: int, least: int, value: int, values: Array) -> int:
    """A bit at a time: for the page's last miniblock, and for the very widest."""
    for i in range(len(values)):
        value += least
        for bit in range(width):
            place = i * width + bit
            value += (i64(packed[place >> 3]) >> (place & 7) & 1) << bit
        values[i] = value
    return value


@called
def _read_header(page: Array, position: int, expected: int) -> tuple[int, int]:
    """Returns where the first block starts, and the first value."""
    position, block_size = read_varint(page, position)
    position, n_miniblocks = read_varint(page, position)
    position, n_values = read_varint(page, position)
    position, value = read_signed(page, position)
    if block_size != BLOCK or n_miniblocks != MINIBLOCKS or n_values != expected:
        raise ValueError("its integers are not as daskload writes them")
    return position, value


@kernel
def describe_blocks(page: Array, n_values: int, entries: Array) -> None:
    """For each block: where its differences start, with their widths above that; and its least."""
    position, _ = _read_header(page, 0, n_values)
    for block in range(len(entries)):
        widths, entries[block, 1] = read_signed(page, position)
        entries[block, 0] = position = widths + MINIBLOCKS
        for number in range(MINIBLOCKS):
            entries[block, 0] |= i64(page[widths + number]) << 32 + 8 * number
            position += 8 * i64(page[widths + number])


@kernel
def read_deltas(page: Array, position: int, values: Array) -> None:
    position, value = _read_header(page, position, len(values))
    read_blocks(page, position, value, values)


def read_indices(page: Array, position: int, indices: Array, n_columns: int) -> None:
    """As `read_deltas`, but it refuses any outside the columns."""
    if not _read_below(page, position, indices, n_columns):
        raise ValueError(f"an index lies outside 0..{n_columns - 1}")


@kernel
def _read_below(page: Array, position: int, values: Array, limit: int) -> bool:
    position, value = _read_header(page, position, len(values))
    for start in range(0, len(values), _AT_A_TIME):
        some = values[start : start + _AT_A_TIME + 1]
        position = read_blocks(page, position, value, some)
        if not all_below(some.ctypes.data, len(some), some.itemsize, limit):
            return False
        value = some[-1]
    return True


def index_rows(page: Array, offsets: Array, n_blocks: int, n_columns: int) -> Array:
    """Makes the index of a `PackedMatrix` of int32 indices, and refuses any outside the columns.

    Each record is an offset and a first index, in 32 bits each.
    """
    words = np.zeros(2 * n_blocks + len(offsets), np.int64)
    blocks, records = words[: 2 * n_blocks].reshape(-1, 2), words[2 * n_blocks :]
    scratch = np.empty(_AT_A_TIME + 1, np.int32)
    if not _index_rows(page, offsets, n_columns, blocks, records, scratch):
        raise ValueError(f"an index lies outside 0..{n_columns - 1}")
    return words.view(np.uint8)


@kernel
def _index_rows(
    page: Array, offsets: Array, limit: int, blocks: Array, records: Array, scratch: Array
) -> bool:
    n_values, row = offsets[-1], 0
    describe_blocks(page, n_values, blocks)
    position, value = _read_header(page, 0, n_values)
    for start in range(0, n_values, _AT_A_TIME):
        some = scratch[: n_values - start]
        position = read_blocks(page, position, value, some)
        if not all_below(some.ctypes.data, len(some), some.itemsize, limit):
            return False
        while offsets[row] < start + len(some):
            records[row] = i64(some[offsets[row] - start]) << 32 | offsets[row]
            row += 1
        value = some[-1]
    records[row:] = n_values
    return True


@kernel
def read_blocks(page: Array, position: int, value: int, values: Array) -> int:
    """From a block's start, to where it returns. `value` is the one before, and comes first."""
    values[:1] = value
    for start in range(1, len(values), BLOCK):
        widths, least = read_signed(page, position)
        position = widths + MINIBLOCKS
        for number in range(MINIBLOCKS):
            miniblock = values[start + number * MINIBLOCK : start + (number + 1) * MINIBLOCK]
            width = i64(page[widths + number])
            address = i64(page.ctypes.data) + position
            if width > _WIDEST_IN_A_WORD or position + 8 * width + 8 > len(page):
                value = _unpack_carefully(page[position:], width, least, value, miniblock)
            elif width <= WIDEST_IN_A_LANE and len(miniblock) == MINIBLOCK and values.itemsize == 4:
                target = i64(miniblock.ctypes.data)
                sum_eights(address, 0, width, MINIBLOCK // 8, i32(least), i32(value), target)
                value = miniblock[-1]
            else:
                mask = (1 << width) - 1
                for i in range(len(miniblock)):
                    bit = i * width
                    value += (load_word(address + (bit >> 3)) >> (bit & 7) & mask) + least
                    miniblock[i] = value
            position += 8 * width
    return position
