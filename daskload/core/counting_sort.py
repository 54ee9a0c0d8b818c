"""A stable sort of items by small integer keys, in linear time."""

import numpy as np

from daskload.core.arrays import Array
from daskload.core.intrinsics import copy_bytes
from daskload.core.jit import inlined, kernel, u64


def counting_sort(items: Array, keys: Array, n_keys: int, out: Array) -> Array:
    """Writes the items to `out` by ascending key. Returns where each key's start, and the end."""
    offsets, cursors = np.zeros((2, n_keys + 1), np.int64)
    _sort(items, keys, out, offsets, cursors)
    return offsets


def counting_sort_bytes(items: Array, keys: Array, n_keys: int, out: Array) -> Array:
    """As `counting_sort`, with one kernel for all dtypes.

    Each row of `items` starts with the bytes of an item of `out`. They may be parts of records.
    """
    assert len(items) == len(keys) == len(out)
    assert items.shape[1] * items.itemsize >= out.itemsize
    offsets, cursors = np.zeros((2, n_keys + 1), np.int64)
    source = items.ctypes.data, items.strides[0]
    _sort_bytes(*source, keys, out.ctypes.data, out.itemsize, offsets, cursors)
    return offsets


@inlined
def _count(keys: Array, offsets: Array, cursors: Array) -> None:
    for key in keys:
        cursors[key] += 1
    for key in range(len(offsets) - 1):
        offsets[key + 1] = offsets[key] + cursors[key]
        cursors[key] = offsets[key]


@kernel
def _sort(items: Array, keys: Array, out: Array, offsets: Array, cursors: Array) -> None:
    _count(keys, offsets, cursors)
    for i in range(len(items)):
        place = cursors[keys[i]]
        cursors[keys[i]] = place + 1
        out[u64(place)] = items[i]


@kernel
def _sort_bytes(
    source: int, stride: int, keys: Array, target: int, width: int, offsets: Array, cursors: Array
) -> None:
    """A copy whose size is a constant compiles to a single move."""
    _count(keys, offsets, cursors)
    if offsets[-1] != len(keys):
        raise IndexError("a key is out of range")
    for i in range(len(keys)):
        place = cursors[keys[i]]
        cursors[keys[i]] = place + 1
        start, item = target + place * width, source + i * stride
        if width >= 8:  # the last word may overlap the one before it
            for word in range(0, width - 8, 8):
                copy_bytes(start + word, item + word, 8)
            copy_bytes(start + width - 8, item + width - 8, 8)
        elif width == 4:
            copy_bytes(start, item, 4)
        else:
            copy_bytes(start, item, width)
