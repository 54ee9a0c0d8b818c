"""Sorts strings by their bytes, which for UTF-8 is Python's order.

It is a radix sort from the first byte on. Arrow's sort compares strings where they lie, and misses
the cache at each comparison. This one carries seven bytes of each string along, as its **key**.
A key has nine bits for each: the byte plus 1, or 0 past the string's end.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.intrinsics import load_byte, prefetch
from daskload.core.jit import called, i64, inlined, kernel, u64
from daskload.core.string_index import buffers_of

_KEY_BYTES = 7
_N_DIGITS = 257
_FEW = 24  # strings, which are sorted by insertion


def sorted_order(strings: pa.Array) -> Array:
    """Gives the places of the strings, from the least to the greatest. There must be no null."""
    n_strings = len(strings)
    order = np.arange(n_strings, dtype=np.int32)
    keys = np.empty(n_strings, np.int64)
    spares = np.empty_like(order), np.empty_like(keys)
    waiting = np.empty((n_strings // _FEW + 1, 3), np.int64)
    _sort(*buffers_of(strings), order, keys, *spares, waiting, np.empty(_N_DIGITS, np.int64))
    return order


@kernel
def _sort(
    offsets: Array,
    text: Array,
    order: Array,
    keys: Array,
    spare_order: Array,
    spare_keys: Array,
    waiting: Array,
    ends: Array,
) -> None:
    """Each row of `waiting` is the start and stop of strings that share so many first bytes."""
    waiting[0, 0], waiting[0, 1], waiting[0, 2] = 0, len(order), 0
    n_waiting = 1
    while n_waiting:
        n_waiting -= 1
        start, stop, depth = waiting[n_waiting, 0], waiting[n_waiting, 1], waiting[n_waiting, 2]
        if depth % _KEY_BYTES == 0:
            _load_keys(offsets, text, order[start:stop], depth, keys[start:stop])
        shift = 9 * (_KEY_BYTES - 1 - depth % _KEY_BYTES)
        _distribute(order[start:stop], keys[start:stop], shift, spare_order, spare_keys, ends)
        for digit in range(1, _N_DIGITS):  # those with a 0 have ended, so they are equal
            first, last = start + ends[digit - 1], start + ends[digit]
            if last - first > _FEW:
                waiting[n_waiting, 0], waiting[n_waiting, 1] = first, last
                waiting[n_waiting, 2] = depth + 1
                n_waiting += 1
            elif last - first > 1:
                _insertion_sort(offsets, text, order[first:last], keys[first:last], depth)


@called
def _load_keys(offsets: Array, text: Array, order: Array, depth: int, keys: Array) -> None:
    base = i64(text.ctypes.data)
    for i in range(len(order)):
        if i + 16 < len(order):
            prefetch(i64(offsets.ctypes.data) + 8 * i64(order[i + 16]))
            prefetch(base + offsets[u64(order[i + 8])] + depth)
        start, stop = offsets[u64(order[i])] + depth, offsets[u64(order[i] + 1)]
        key = 0
        for place in range(start, start + _KEY_BYTES):
            key = key << 9 | (i64(load_byte(base + place)) + 1 if place < stop else 0)
        keys[i] = key


@called
def _distribute(
    order: Array, keys: Array, shift: int, spare_order: Array, spare_keys: Array, ends: Array
) -> None:
    """Sorts by one digit of the keys, and notes in `ends` where each digit's strings end."""
    for digit in range(_N_DIGITS):
        ends[digit] = 0
    for i in range(len(keys)):
        ends[u64(keys[i] >> shift & 511)] += 1
        spare_order[i], spare_keys[i] = order[i], keys[i]
    total = 0
    for digit in range(_N_DIGITS):
        ends[digit], total = total, total + ends[digit]
    for i in range(len(keys)):
        own = u64(spare_keys[i] >> shift & 511)
        place = u64(ends[own])
        order[place], keys[place] = spare_order[i], spare_keys[i]
        ends[own] += 1


@called
def _insertion_sort(offsets: Array, text: Array, order: Array, keys: Array, depth: int) -> None:
    for i in range(1, len(order)):
        string, key, place = order[i], keys[i], i
        while place > 0 and keys[u64(place - 1)] >= key:
            is_tied = keys[u64(place - 1)] == key
            if is_tied and not _is_less(offsets, text, string, order[u64(place - 1)], depth):
                break
            order[u64(place)], keys[u64(place)] = order[u64(place - 1)], keys[u64(place - 1)]
            place -= 1
        order[place], keys[place] = string, key


@inlined
def _is_less(offsets: Array, text: Array, one: int, other: int, depth: int) -> Any:
    ours, theirs = offsets[u64(one)] + depth, offsets[u64(other)] + depth
    our_stop, their_stop = offsets[u64(one + 1)], offsets[u64(other + 1)]
    while ours < our_stop and theirs < their_stop and text[u64(ours)] == text[u64(theirs)]:
        ours, theirs = ours + 1, theirs + 1
    return theirs < their_stop and (ours == our_stop or text[u64(ours)] < text[u64(theirs)])
