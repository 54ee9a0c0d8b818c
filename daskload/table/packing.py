"""A batch in one buffer, which crosses to another process or to a GPU in one piece.

    | feature offsets | indices | values | label offsets | indices | values |

Several batches are packed at a time: Python's share of the work is then little but allocation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

from daskload.support.arrays import Array, offsets_of
from daskload.table.gather import Selection
from daskload.kernels.intrinsics import store_int32, store_word
from daskload.kernels.jit import inlined, kernel
from daskload.table.rows import MatrixType

Buffer = TypeVar("Buffer")

_ALIGNMENT = 16  # what GPU libraries expect of an array's address


# A batch's layout has a line for each matrix: its entries; its longest row, so that padding need
# not wait for a GPU, or -1; and the bytes at which its arrays start and end. Offsets are as wide
# as indices, as torch requires, and even a pattern has its values.
Layout = list[list[int]]
_N_ENTRIES, _LONGEST_ROW, _OFFSETS_AT, _INDICES_AT, _VALUES_AT, _END = range(6)


def lay_out(types: Sequence[MatrixType], n_rows: Array, shapes: Array) -> Array:
    """Layouts, as (batches, matrices, 6), given the first two numbers of each line."""
    if shapes[..., _N_ENTRIES].max() >= 2**31:
        raise OverflowError("A batch would hold over 2^31 entries. Lower batch_size.")
    layouts = np.empty((*shapes.shape[:2], 6), np.int64)
    layouts[..., :2] = shapes
    _place(n_rows, _widths(types), layouts)
    return layouts


def total_bytes(layout: Layout) -> int:
    return layout[-1][_END]


def pack(
    rows: Selection, sizes: Sequence[int], allocate: Callable[[int], tuple[Buffer, int]]
) -> list[tuple[Array, Buffer, Layout]]:
    """Cut `rows` into batches, each as (source rows, buffer, layout).

    `allocate` returns a buffer of so many bytes, and its address.
    """
    types, located, cuts = rows.types, rows.locate(), offsets_of(sizes)
    shapes = np.empty((len(sizes), len(types), 2), np.int64)
    _measure(located.offsets, cuts, shapes)
    layouts = lay_out(types, np.diff(cuts), shapes)
    buffers, addresses = zip(*map(allocate, layouts[:, -1, _END].tolist()), strict=True)
    targets = layouts + np.array(addresses)[:, None, None]
    rows.copy_entries(located, cuts, targets[..., _INDICES_AT:_END].copy())
    ones = [0 if t.has_values else np.ones(1, t.dtype).view(f"i{_width(t)}")[0] for t in types]
    _fill_in(located.offsets, cuts, targets, _widths(types), np.array(ones, np.int64))
    ids = [located.ids[start:stop].copy() for start, stop in pairwise(cuts.tolist())]
    return list(zip(ids, buffers, layouts.tolist(), strict=True))


def _width(type: MatrixType) -> int:
    return 2 if type.dtype == "bfloat16" else np.dtype(type.dtype).itemsize


def _widths(types: Sequence[MatrixType]) -> Array:
    return np.array([(type.index_bytes, _width(type)) for type in types])


@kernel
def _measure(offsets: Array, cuts: Array, shapes: Array) -> None:
    for batch in range(len(shapes)):
        for matrix in range(len(offsets)):
            own, longest = offsets[matrix][cuts[batch] : cuts[batch + 1] + 1], 0
            for row in range(len(own) - 1):
                longest = max(longest, own[row + 1] - own[row])
            shapes[batch, matrix, _N_ENTRIES] = own[-1] - own[0]
            shapes[batch, matrix, _LONGEST_ROW] = longest


@inlined
def _aligned(n_bytes: int) -> int:
    return (n_bytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


@kernel
def _place(n_rows: Array, widths: Array, layouts: Array) -> None:
    for batch in range(len(layouts)):
        end = 0
        for matrix in range(len(widths)):
            own = layouts[batch][matrix]
            own[_OFFSETS_AT] = end
            own[_INDICES_AT] = end + _aligned((n_rows[batch] + 1) * widths[matrix, 0])
            own[_VALUES_AT] = own[_INDICES_AT] + _aligned(own[_N_ENTRIES] * widths[matrix, 0])
            own[_END] = end = own[_VALUES_AT] + _aligned(own[_N_ENTRIES] * widths[matrix, 1])


@inlined
def _store(array: int, index: int, width: int, value: int) -> None:
    if width == 4:
        store_int32(array + 4 * index, value)
    else:
        store_word(array + 8 * index, value)


@kernel
def _fill_in(offsets: Array, cuts: Array, targets: Array, widths: Array, ones: Array) -> None:
    """Write the offsets, and the values of a pattern: `ones` has the bits of its 1, else 0."""
    for batch in range(len(targets)):
        for matrix in range(len(offsets)):
            own, target = offsets[matrix][cuts[batch] : cuts[batch + 1] + 1], targets[batch][matrix]
            for row in range(len(own)):
                _store(target[_OFFSETS_AT], row, widths[matrix, 0], own[row] - own[0])
            address, width, one = target[_VALUES_AT], widths[matrix, 1], ones[matrix]
            for entry in range(own[-1] - own[0] if one else 0):
                _store(address, entry, width, one)
