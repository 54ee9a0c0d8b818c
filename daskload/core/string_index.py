"""Hashes strings, and finds their places in a list through a hash table.

Arrow's `index_in` builds its table anew in each call, so a few rows cost as much as a long list.

A slot of the table holds 32 bits of its string's hash, and under them the string's place plus 1.
An empty slot is 0. So few strings are compared in vain, and a table grows without reading any.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.intrinsics import (
    copy_bytes,
    load_byte,
    load_uint32,
    load_word,
    multiply_high,
    prefetch,
)
from daskload.core.jit import i64, inlined, kernel, u64
from daskload.core.rows import Column, strings_of
from daskload.core.schema import TextType

_NULL = 0  # the hash of a null, and of no string
_EXACT = 1  # this bit of a hash says that no other string has it, as for short integer ids
_ZERO = ord("0")
_PLACE_MASK = 2**32 - 1
# A lookup misses the cache thrice: on the slot, the offset and the text. Each is fetched this
# many strings before the next is needed.
_AHEAD = 16
# A short list gets a sparse table: a string that is not in its first slot costs a missed branch.
_CHEAP_SLOTS = 2**17


class StringIndex:
    """Keeps the list's buffers, but not its Arrow array. Any number of threads may use it."""

    def __init__(self, strings: pa.Array) -> None:
        self._offsets, self._text, hashes = _hashed(strings)
        n_slots = max(len(strings) * 8 // 5, min(8 * len(strings), _CHEAP_SLOTS))
        self._slots = np.zeros(n_slots + 8, np.uint64)
        _insert(self._slots, self._offsets, self._text, hashes)

    def places(self, strings: pa.Array) -> Array:
        """Finds where each string first occurs in the list. A null or an unknown one gives -1."""
        places = np.empty(len(strings), np.int64)
        _look_up(self._slots, self._offsets, self._text, *_hashed(strings), places)
        return places


class StringSet:
    """A growing list of distinct strings, in the order in which they were first added."""

    def __init__(self) -> None:
        self._slots = np.zeros(64, np.uint64)
        self._offsets = np.zeros(64, np.int64)
        self._text = np.empty(1024, np.uint8)
        self._n_strings = 0

    def __len__(self) -> int:
        return self._n_strings

    @property
    def n_bytes(self) -> int:
        return int(self._slots.nbytes + 8 * len(self) + self._offsets[len(self)])

    def add(self, strings: pa.Array) -> Array:
        """Adds those that are new, and gives each string's place. A null gives -1."""
        offsets, text, hashes = _hashed(strings)
        places = np.empty(len(strings), np.int64)
        _look_up(self._slots, self._offsets, self._text, offsets, text, hashes, places)
        n_done = 0
        while True:
            own = self._slots, self._offsets, self._text
            n_done, self._n_strings = _add(*own, len(self), offsets, text, hashes, n_done, places)
            if n_done == len(places):
                return places
            self._grow(int(offsets[n_done + 1] - offsets[n_done]))

    def strings(self) -> pa.Array:
        """Views the list as it stands, as large strings."""
        offsets = self._offsets[: len(self) + 1]
        return strings_of(Column(TextType(), offsets, None, self._text[: offsets[-1]]))

    def _grow(self, n_next_bytes: int) -> None:
        """Doubles whichever array has no room for one more string."""
        n_bytes = int(self._offsets[len(self)])
        if n_bytes + n_next_bytes > len(self._text):
            self._text = _extended(self._text[:n_bytes], 2 * (n_bytes + n_next_bytes))
        if len(self) + 1 == len(self._offsets):
            self._offsets = _extended(self._offsets, 2 * len(self._offsets))
        if 8 * len(self) >= 5 * len(self._slots):
            slots = np.zeros(2 * len(self._slots), np.uint64)
            _move_slots(self._slots, slots)
            self._slots = slots


def text_hashes(text: Column, key: int = 0) -> Array:
    """Gives 64 bits for each row. Splits and fitted steps store these, so they never change."""
    offsets = np.require(text.offsets, requirements="W")
    hashes = np.full(len(offsets) - 1, key, np.uint64)
    _hash_texts(offsets, np.require(text.values, requirements="W"), hashes)
    return hashes


def buffers_of(strings: pa.Array) -> tuple[Array, Array]:
    """Views any strings as their offsets and their bytes, for a kernel."""
    if strings.type != pa.large_string():
        strings = strings.cast(pa.large_string())
    _, all_offsets, all_text = strings.buffers()
    offsets = np.zeros(1, np.int64)
    if len(strings):
        offsets = np.frombuffer(all_offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    text = np.frombuffer(all_text or b"", np.uint8)[offsets[0] : offsets[-1]]
    if offsets[0]:
        offsets = offsets - offsets[0]
    # Or kernels would be compiled for either kind of array.
    offsets.flags.writeable = text.flags.writeable = False
    return offsets, text


def _hashed(strings: pa.Array) -> tuple[Array, Array, Array]:
    """Gives the strings' offsets, their bytes, and their hashes for a table."""
    offsets, text = buffers_of(strings)
    hashes = np.empty(len(strings), np.uint32)
    _hash_all(offsets, text, hashes)
    if strings.null_count:
        bits = np.frombuffer(strings.buffers()[0], np.uint8)
        bits = np.unpackbits(bits, count=strings.offset + len(strings), bitorder="little")
        hashes *= bits[strings.offset :]
    return offsets, text, hashes


def _extended(array: Array, length: int) -> Array:
    """Copies an array into a longer one, whose rest takes no memory until it is written."""
    longer = np.empty(length, array.dtype)
    longer[: len(array)] = array
    return longer


@kernel
def _insert(slots: Array, offsets: Array, text: Array, hashes: Array) -> None:
    for place in range(len(hashes)):
        _fetch_slot(slots, hashes, place + 2 * _AHEAD)
        if hashes[place] != _NULL:
            slot = _slot_for(slots, offsets, text, offsets, text, hashes, place)
            if slots[slot] == 0:
                slots[slot] = u64(hashes[place]) << u64(32) | u64(place + 1)


@kernel
def _look_up(
    slots: Array,
    list_offsets: Array,
    list_text: Array,
    offsets: Array,
    text: Array,
    hashes: Array,
    places: Array,
) -> None:
    """Takes the first entry with each string's hash, and then compares their texts."""
    for row in range(len(places)):
        _fetch_slot(slots, hashes, row + 2 * _AHEAD)
        hash = u64(hashes[row])
        slot = _first_slot(slots, hash)
        while (slots[slot] >> u64(32) != hash) & (slots[slot] != 0):
            slot = _next_slot(slots, slot)
        places[row] = _place_in(slots[slot])
    for row in range(len(places)):
        if hashes[row] & _EXACT:
            continue
        if row + 2 * _AHEAD < len(places):
            prefetch(i64(list_offsets.ctypes.data) + 8 * places[u64(row + 2 * _AHEAD)])
            start = list_offsets[u64(max(places[u64(row + _AHEAD)], 0))]
            prefetch(i64(list_text.ctypes.data) + start)
        if places[row] >= 0 and not _is_at(
            list_offsets, list_text, places[row], offsets, text, row
        ):
            slot = _slot_for(slots, list_offsets, list_text, offsets, text, hashes, row)
            places[row] = _place_in(slots[slot])


@kernel
def _add(
    slots: Array,
    list_offsets: Array,
    list_text: Array,
    n_listed: int,
    offsets: Array,
    text: Array,
    hashes: Array,
    first_row: int,
    places: Array,
) -> tuple[int, int]:
    """Adds the strings without a place, until there is no room for one.

    Returns that one's row, and the list's length.
    """
    for row in range(first_row, len(places)):
        _fetch_slot(slots, hashes, row + 2 * _AHEAD)
        if places[row] >= 0 or hashes[row] == _NULL:
            continue
        slot = _slot_for(slots, list_offsets, list_text, offsets, text, hashes, row)
        if slots[slot] == 0:
            end, n_bytes = list_offsets[n_listed], offsets[row + 1] - offsets[row]
            is_full = 8 * n_listed >= 5 * len(slots) or n_listed + 1 == len(list_offsets)
            if is_full or end + n_bytes > len(list_text):
                return row, n_listed
            source = i64(text.ctypes.data) + offsets[row]
            copy_bytes(i64(list_text.ctypes.data) + end, source, n_bytes)
            n_listed += 1
            list_offsets[n_listed] = end + n_bytes
            slots[slot] = u64(hashes[row]) << u64(32) | u64(n_listed)
        places[row] = _place_in(slots[slot])
    return len(places), n_listed


@kernel
def _move_slots(old: Array, slots: Array) -> None:
    for entry in old:
        if entry != 0:
            slot = _first_slot(slots, entry >> u64(32))
            while slots[slot] != 0:
                slot = _next_slot(slots, slot)
            slots[slot] = entry


@inlined
def _slot_for(
    slots: Array,
    list_offsets: Array,
    list_text: Array,
    offsets: Array,
    text: Array,
    hashes: Array,
    row: int,
) -> Any:
    """Finds the slot that holds a row's string, or else the empty one that it would take."""
    hash = u64(hashes[u64(row)])
    slot = _first_slot(slots, hash)
    while slots[slot] != 0:
        has_hash = slots[slot] >> u64(32) == hash
        place = _place_in(slots[slot])
        if has_hash and (
            hash & u64(_EXACT) or _is_at(list_offsets, list_text, place, offsets, text, row)
        ):
            break
        slot = _next_slot(slots, slot)
    return slot


@inlined
def _is_at(
    list_offsets: Array, list_text: Array, place: int, offsets: Array, text: Array, row: int
) -> Any:
    """Checks that a row's string is the one at this place in the list."""
    start, its_start = offsets[u64(row)], list_offsets[u64(place)]
    n_bytes = offsets[u64(row + 1)] - start
    if list_offsets[u64(place + 1)] - its_start != n_bytes:
        return False
    return _equal(i64(text.ctypes.data) + start, i64(list_text.ctypes.data) + its_start, n_bytes)


@inlined
def _fetch_slot(slots: Array, hashes: Array, row: int) -> None:
    if row < len(hashes):
        prefetch(i64(slots.ctypes.data) + 8 * i64(_first_slot(slots, hashes[u64(row)])))


@inlined
def _first_slot(slots: Array, hash: Any) -> Any:
    return u64(hash) * u64(len(slots)) >> u64(32)


@inlined
def _next_slot(slots: Array, slot: Any) -> Any:
    return slot + u64(1) if slot + u64(1) < u64(len(slots)) else u64(0)


@inlined
def _place_in(entry: Any) -> Any:
    return i64(entry & u64(_PLACE_MASK)) - 1


@kernel
def _hash_all(offsets: Array, text: Array, hashes: Array) -> None:
    for row in range(len(hashes)):
        address, n_bytes = i64(text.ctypes.data) + offsets[row], offsets[row + 1] - offsets[row]
        number = _as_number(address, n_bytes)
        if number:
            hashes[row] = _scrambled(number) << 1 | _EXACT
            continue
        state = u64(n_bytes) * u64(0x2545F4914F6CDD1D)
        for start in range(0, n_bytes - 8, 8):
            state = _mixed(state, u64(load_word(address + start)))
        state = _mixed(state, _last_word(address, n_bytes)) * u64(0xD6E8FEB86659FD93)
        hashes[row] = max(state >> u64(33), u64(1)) << u64(1)


@inlined
def _as_number(address: int, n_bytes: int) -> int:
    """Reads 1 to 8 digits with a 1 before them, so that 007 is not 7. Gives 0 for other text."""
    if not 0 < n_bytes <= 8:
        return 0
    if (
        n_bytes >= 4
    ):  # one test for most of what is no number, as a loop would often be mispredicted
        ends = _last_word(address, n_bytes)
        if ends & u64(0xF0F0F0F0F0F0F0F0) != u64(0x3030303030303030):
            return 0
    number = 1
    for place in range(n_bytes):
        digit = i64(load_byte(address + place)) - _ZERO
        if not 0 <= digit <= 9:
            return 0
        number = 10 * number + digit
    return number


@inlined
def _scrambled(number: int) -> int:
    """Permutes the numbers below 2**31."""
    number = number * 0x45D9F3B & 0x7FFFFFFF
    return (number ^ number >> 15) * 0x2C1B3C6D & 0x7FFFFFFF


@inlined
def _mixed(state: Any, word: Any) -> Any:
    word, factor = state ^ word ^ u64(0xA0761D6478BD642F), u64(0x9E3779B97F4A7C15)
    return u64(multiply_high(word, factor)) ^ word * factor


@inlined
def _last_word(address: int, n_bytes: int) -> Any:
    """Packs a string's last eight bytes, or all of a shorter one, and reads none outside it."""
    if n_bytes >= 8:
        return u64(load_word(address + n_bytes - 8))
    if n_bytes >= 4:
        return u64(load_uint32(address)) << u64(32) | u64(load_uint32(address + n_bytes - 4))
    if n_bytes == 0:
        return u64(0)
    ends = u64(load_byte(address)) << u64(8) | u64(load_byte(address + n_bytes - 1))
    return ends << u64(8) | u64(load_byte(address + n_bytes // 2))


@inlined
def _equal(one: int, other: int, n_bytes: int) -> Any:
    for start in range(0, n_bytes - 8, 8):
        if load_word(one + start) != load_word(other + start):
            return False
    return _last_word(one, n_bytes) == _last_word(other, n_bytes)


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
