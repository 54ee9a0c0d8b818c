"""A matrix as it is stored, and the kernels that unpack any one of its rows.

    records   | offset, first index | offset, first index | ... |      one for each row, bit-packed
    blocks    | place, widths, least | place, widths, least | ... |    one for each 256 differences
    indices   Parquet's DELTA_BINARY_PACKED: each difference less its block's least, bit-packed
    values    plain, or bit-packed if they are counts

A row's record says which entries are its own, and gives its first index. The rest are running sums
of differences, which the blocks' entries locate. The bytes may be a mapped file that changes at
any moment, so each number is read once and checked before it is used to find another.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskload.core.arrays import KIB, Array
from daskload.core.intrinsics import (
    WIDEST_IN_A_LANE,
    leading_zeros,
    load_byte,
    load_int32,
    load_word,
    store_count,
    store_int32,
    store_word,
    sum_eights,
    unpack_counts,
)
from daskload.core.jit import called, i32, i64, inlined, kernel, u64
from daskload.core.rows import Column
from daskload.core.schema import MatrixType

MINIBLOCK, MINIBLOCKS = 64, 4
BLOCK = MINIBLOCK * MINIBLOCKS
BLOCK_ENTRY_BYTES = 16  # its place in 4 bytes, each miniblock's width in 1, and its least in 8
CHUNK_BYTES = 16 * KIB  # what has a checksum of its own, so that a few rows can be checked alone

_WIDEST_IN_A_WORD = 56  # it fits one load, from the byte where it starts
_SLOPE_BITS = 16
_OVERREAD = 40  # eight at a time, the bytes that may be read past the last number


class Backing(ABC):
    """The bytes of a file that some columns lie in."""

    # Where the bytes are checked only as they are needed: their address, and a flag for each chunk.
    address = 0
    is_checked: Array | None = None

    @property
    def version(self) -> int:
        """It goes up when `confirm` has found the file touched, though still sound."""
        return 0

    def maps(self, array: Array) -> bool:
        """Whether the array lies in a mapped file, and so takes none of the process's memory."""
        return False

    def confirm(self, stamps: dict[bytes, bytes]) -> None:  # noqa: B027
        """Raises unless the bytes are still those that were checked."""

    def check_chunk(self, chunk: int) -> None:  # noqa: B027
        """Raises unless it is sound, and sets its flag."""

    @abstractmethod
    def damage(self, cause: str) -> Exception:
        """The error for bytes that make no sense, which names the file."""


class Packing(NamedTuple):
    """Row `r` starts at entry `(r * slope >> 16) + base`, plus the low bits of its record."""

    n_entries: int
    record_bits: int = 64  # the defaults describe plain offsets and indices
    offset_bits: int = _WIDEST_IN_A_WORD
    slope: int = 0
    base: int = 0
    n_blocks: int = -1  # their entries come before the records
    count_bits: int = 0  # 0 for plain values


@dataclass(frozen=True)
class PackedMatrix(Column):
    """Only the gather reads it. Its arrays are bytes, and `offsets` has the blocks and records."""

    type: MatrixType
    offsets: Array
    indices: Array
    packing: Packing
    backing: Backing | None = None

    @property
    def n_items(self) -> int:
        return self.packing.n_entries

    @property
    def has_deltas(self) -> bool:
        return self.packing.n_blocks >= 0

    def checked(self, n_rows: int) -> PackedMatrix:
        """Raises ValueError unless the arrays are as long as the gather will take them to be."""
        n_entries, record_bits, offset_bits, _, _, n_blocks, count_bits = self.packing
        value_bits = count_bits or 8 * self.type.value_bytes
        is_sound = (
            n_entries >= 0
            and 0 <= offset_bits <= _WIDEST_IN_A_WORD
            and 0 <= record_bits - offset_bits < 64
            and 0 <= count_bits <= 16
            and 8 * (len(self.offsets) - BLOCK_ENTRY_BYTES * max(n_blocks, 0))
            >= record_bits * (n_rows + 1)
            and (self.values is not None) == self.type.has_values
            and (self.values is None or 8 * len(self.values) >= value_bits * n_entries)
        )
        if self.has_deltas:
            is_sound &= n_blocks * BLOCK >= n_entries - 1
        else:
            is_sound &= len(self.indices) == n_entries * self.type.index_bytes
        if not is_sound:
            raise ValueError("its index of rows does not fit its pages")
        return self

    def can_pass_as(self, type: MatrixType) -> bool:
        """Whether the gather can give it this wider type, with no copy made before."""
        own = self.type
        return (
            own.has_values == type.has_values
            and (own.dtype == type.dtype or self.packing.count_bits > 0 or not own.has_values)
            and (own.index_bytes == type.index_bytes or self.has_deltas)
        )


def pack_records(offsets: Array, indices: Array) -> tuple[Packing, Array]:
    """Offsets stray little from a straight line, so only their distance from it is stored."""
    n_rows = len(offsets) - 1
    slope = (len(indices) << _SLOPE_BITS) // max(n_rows, 1)
    distances = offsets - (np.arange(n_rows + 1) * slope >> _SLOPE_BITS)
    base = int(distances.min())
    distances -= base
    firsts = np.zeros(n_rows + 1, np.int64)
    if len(indices):
        np.multiply(indices.take(offsets[:-1], mode="clip"), np.diff(offsets) > 0, out=firsts[:-1])
    offset_bits = int(distances.max()).bit_length()
    record_bits = offset_bits + int(firsts.max()).bit_length()
    words = np.zeros(record_bits * (n_rows + 1) // 64 + 2, np.uint64)
    _write_records(distances, firsts, offset_bits, record_bits, words)
    packing = Packing(len(indices), record_bits, offset_bits, slope, base)
    return packing, words.view(np.uint8)[: -(-record_bits * (n_rows + 1) // 8)]


@kernel
def _write_records(
    distances: Array, firsts: Array, offset_bits: int, record_bits: int, words: Array
) -> None:
    for row in range(len(distances)):
        _put_bits(words, row * record_bits, u64(distances[row]))
        _put_bits(words, row * record_bits + offset_bits, u64(firsts[row]))


@inlined
def _put_bits(words: Array, bit: int, number: Any) -> None:
    words[u64(bit >> 6)] |= number << u64(bit & 63)
    if leading_zeros(number) < bit & 63:
        words[u64((bit >> 6) + 1)] |= number >> u64(64 - (bit & 63))


# The rest take addresses. Their callers have checked that the numbers lie within `n_bytes`.


@inlined
def load_bits(address: int, n_bytes: int, bit: int, width: int) -> Any:
    if width <= _WIDEST_IN_A_WORD and (bit >> 3) + 8 <= n_bytes:
        return load_word(address + (bit >> 3)) >> (bit & 7) & (1 << width) - 1
    return _load_bit_by_bit(address, bit, width)


@called
def _load_bit_by_bit(address: int, bit: int, width: int) -> int:
    number = 0
    for i in range(width):
        number |= (i64(load_byte(address + (bit + i >> 3))) >> (bit + i & 7) & 1) << i
    return number


@inlined
def row_start(row: int, slope: int, base: int, distance: int) -> int:
    return (row * slope >> _SLOPE_BITS) + base + distance


@inlined
def find_delta(blocks: int, number: int) -> tuple[Any, Any, Any, Any]:
    """For difference `number`: its place in bits, its width, and its block's least.

    Last comes how many differences from there on are sure to have the same two.
    """
    entry = blocks + BLOCK_ENTRY_BYTES * (number >> 8)
    word, shift = load_word(entry), 8 * (number >> 6 & 3)
    widths = word >> 32 & 0xFFFFFFFF
    bits_before = (widths & (1 << shift) - 1) * 0x01010101 >> 24 & 255  # the sum of those bytes
    width = widths >> shift & 255
    bit = 8 * (word & 0xFFFFFFFF) + MINIBLOCK * bits_before + (number & MINIBLOCK - 1) * width
    run = BLOCK if widths == width * 0x01010101 else MINIBLOCK
    return bit, width, load_word(entry + 8), run - (number & run - 1)


@inlined
def sum_deltas(
    blocks: int,
    deltas: int,
    n_bytes: int,
    entries: tuple[int, int],
    index: int,
    target: int,
    end: int,
    item_bytes: int,
) -> bool:
    """Writes the indices of a row's entries, of which the first is `index`. False on damage.

    It may write past them, though not past `end`.
    """
    number, last = entries[0], entries[1] - 1  # difference n leads from entry n to the next
    store_index(target, item_bytes, index)
    target += item_bytes
    while number < last:
        bit, width, least, n_alike = find_delta(blocks, number)
        n = min(last - number, n_alike)
        n_needed = bit + n * width + 7 >> 3
        if (
            item_bytes == 4
            and width <= WIDEST_IN_A_LANE
            and n_needed + _OVERREAD <= n_bytes
            and target + 4 * n + 32 <= end
        ):
            source = deltas + (bit >> 3)
            sum_eights(source, bit & 7, width, n + 7 >> 3, i32(least), i32(index), target)
            index = load_int32(target + 4 * n - 4)
        elif width <= 64 and n_needed <= n_bytes:
            for i in range(n):
                index += load_bits(deltas, n_bytes, bit + i * width, width) + least
                store_index(target + i * item_bytes, item_bytes, index)
        else:
            return False
        number, target = number + n, target + n * item_bytes
    return True


@inlined
def store_index(target: int, item_bytes: int, index: int) -> None:
    if item_bytes == 4:
        store_int32(target, index)
    else:
        store_word(target, index)


@inlined
def widen_counts(
    counts: int,
    n_bytes: int,
    width: int,
    entries: tuple[int, int],
    target: int,
    end: int,
    item_bytes: int,
    is_float: bool,
) -> None:
    """Writes the values of a row's entries. It may write past them, though not past `end`."""
    start, stop = entries
    bit, n_eights = start * width, stop - start + 7 >> 3
    if (stop * width >> 3) + _OVERREAD > n_bytes or target + 8 * n_eights * item_bytes > end:
        n_eights = max(n_eights - (_OVERREAD // width + 2), 0)
    unpack_counts(counts + (bit >> 3), bit & 7, width, n_eights, target, item_bytes, is_float)
    for i in range(8 * n_eights, stop - start):
        count = load_bits(counts, n_bytes, bit + i * width, width)
        store_count(target + i * item_bytes, count, item_bytes, is_float)
