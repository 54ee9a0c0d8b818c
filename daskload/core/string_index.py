"""Hashes strings, and finds their places in a list through a hash table.

Arrow's `index_in` builds its table anew in each call, so a few rows cost as much as a long list.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.intrinsics import absorbed, finished
from daskload.core.jit import inlined, kernel, u32, u64
from daskload.core.rows import Column, text_of

_EMPTY = -1


class StringIndex:
    """Keeps the list's buffers, but not its Arrow array. Any number of threads may use it."""

    def __init__(self, strings: pa.Array) -> None:
        self._offsets, self._text, is_valid = _parts_of(strings)
        n_slots = 2 << len(strings).bit_length()  # at least half stay empty
        self._slots = np.full(n_slots, _EMPTY, np.int64)
        _insert(self._slots, self._offsets, self._text, is_valid)

    def places(self, strings: pa.Array) -> Array:
        """Finds where each string first occurs in the list. A null or an unknown one gives -1."""
        places = np.empty(len(strings), np.int64)
        _look_up(self._slots, self._offsets, self._text, *_parts_of(strings), places)
        return places


def text_hashes(text: Column, key: int = 0) -> Array:
    """Gives 64 bits for each row. Splits and fitted steps store these, so they never change."""
    offsets = np.require(text.offsets, requirements="W")
    hashes = np.full(len(offsets) - 1, key, np.uint64)
    _hash_texts(offsets, np.require(text.values, requirements="W"), hashes)
    return hashes


def _parts_of(strings: pa.Array) -> tuple[Array, Array, Array]:
    """Gives the offsets, the bytes, and which strings are not null."""
    column = text_of(strings.cast(pa.large_string()))
    text = np.asarray(column.values).view()
    text.flags.writeable = False  # or the kernels would be compiled for either kind of array
    is_valid = np.ones(len(strings), bool)
    if strings.null_count:
        bits = np.frombuffer(strings.buffers()[0], np.uint8)
        bits = np.unpackbits(bits, count=strings.offset + len(strings), bitorder="little")
        is_valid = bits[strings.offset :].view(bool)
    return np.asarray(column.offsets), text, is_valid


@kernel
def _insert(slots: Array, offsets: Array, text: Array, is_valid: Array) -> None:
    for place in range(len(is_valid)):
        if is_valid[place]:
            slot = _slot_for(text[offsets[place] : offsets[place + 1]], slots, offsets, text)
            if slots[slot] == _EMPTY:
                slots[slot] = place


@kernel
def _look_up(
    slots: Array,
    list_offsets: Array,
    list_text: Array,
    offsets: Array,
    text: Array,
    is_valid: Array,
    places: Array,
) -> None:
    for row in range(len(places)):
        places[row] = _EMPTY
        if is_valid[row]:
            string = text[offsets[row] : offsets[row + 1]]
            places[row] = slots[_slot_for(string, slots, list_offsets, list_text)]


@inlined
def _slot_for(string: Array, slots: Array, offsets: Array, text: Array) -> int:
    """Finds the slot that holds the string, or else the empty one that it would take."""
    mask = len(slots) - 1
    slot = int(_hash(string)) & mask
    while slots[slot] != _EMPTY:
        place = slots[slot]
        if _equal(string, text[offsets[place] : offsets[place + 1]]):
            break
        slot = (slot + 1) & mask
    return slot


@inlined
def _hash(string: Array) -> int:
    state = word = u32(0)
    for place in range(len(string)):
        word = u32(word | u32(string[u64(place)]) << u32(8 * (place % 4)))
        if place % 4 == 3:
            state, word = absorbed(state, word), u32(0)
    return int(finished(state, word, len(string)))


@inlined
def _equal(one: Array, other: Array) -> bool:
    if len(one) != len(other):
        return False
    n_equal = 0
    while n_equal < len(one) and one[u64(n_equal)] == other[u64(n_equal)]:
        n_equal += 1
    return n_equal == len(one)


@kernel
def _hash_texts(offsets: Array, data: Array, hashes: Array) -> None:
    """FNV-1a from the key, and then the finish of SplitMix64."""
    for i in range(len(hashes)):
        state = hashes[i]
        for byte in data[offsets[i] : offsets[i + 1]]:
            state = (state ^ u64(byte)) * u64(0x100000001B3)
        state = (state ^ (state >> u64(30))) * u64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> u64(27))) * u64(0x94D049BB133111EB)
        hashes[i] = state ^ (state >> u64(31))
