"""A stable sort of items by small integer keys, in linear time."""

import numpy as np

from daskload.core.arrays import Array
from daskload.core.jit import kernel, u64


def counting_sort(items: Array, keys: Array, n_keys: int, out: Array) -> Array:
    """Writes the items to `out` by ascending key. Returns where each key's start, and the end."""
    offsets, cursors = np.zeros((2, n_keys + 1), np.int64)
    _sort(items, keys, out, offsets, cursors)
    return offsets


@kernel
def _sort(items: Array, keys: Array, out: Array, offsets: Array, cursors: Array) -> None:
    for key in keys:
        cursors[key] += 1
    for key in range(len(offsets) - 1):
        offsets[key + 1] = offsets[key] + cursors[key]
        cursors[key] = offsets[key]
    for i in range(len(items)):
        place = cursors[keys[i]]
        cursors[keys[i]] = place + 1
        out[u64(place)] = items[i]
