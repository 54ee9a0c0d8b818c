"""A list column's levels, which say where its rows start and which are empty.

There is a slot for each entry, and one for each empty row. Each kind of level is one bit-packed
run, which is a bitmap, after its length in four bytes and the run's header:

    rows          [a b c] [] [d e]
    repetition     0 1 1  0   0 1      0 starts a row
    definition     1 1 1  0   1 1      0 is an empty row
"""

import numpy as np

from daskload.kernels.intrinsics import load_word, trailing_zeros
from daskload.kernels.jit import called, i64, kernel, u64
from daskload.segments.stored.parquet.varints import read_varint, write_varint
from daskload.support.arrays import Array, pooled

NO_LEVELS = np.empty(0, np.uint8)


def encode_levels(offsets: Array) -> tuple[Array, int]:
    """Also returns the number of slots."""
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
