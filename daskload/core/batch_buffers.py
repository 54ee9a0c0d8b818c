"""Gathers each batch into one buffer, which crosses to another process in one piece.

    | a matrix's offsets | its indices | its values | a number's values | ... |

A sequence has offsets and values.

Text stays outside, since it never goes to a GPU. Several batches are packed at a time:
Python's share of the work is then little but allocation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from daskload.core.arrays import MIB, Array, cut_by_size, offsets_of
from daskload.core.gather import Located, Selection
from daskload.core.intrinsics import store_int32, store_word
from daskload.core.jit import inlined, kernel
from daskload.core.rows import Rows
from daskload.core.schema import MatrixType, Schema, SequenceType, TextType

Buffer = TypeVar("Buffer")
# Makes buffers of these sizes. Returns them, and their addresses.
Allocate = Callable[[Array], tuple[list[Buffer], list[int]]]

_ALIGNMENT = 16  # what GPU libraries expect of an array's address
_SHARED_BYTES = 4 * MIB  # so a batch that is kept holds no more than this of others' memory


# A batch's layout has a line for each column: its items; its longest row, so that padding need
# not wait for a GPU, or -1; and the bytes at which its arrays start and end. A matrix's
# offsets are as wide as its indices, as torch requires, and even a pattern has its values.
Layout = list[list[int]]
_N_ITEMS, _LONGEST_ROW, _OFFSETS_AT, _INDICES_AT, _VALUES_AT, _END = range(6)
_OFFSET_BYTES, _INDEX_BYTES, _VALUE_BYTES = range(3)  # a column's widths


class Packed(NamedTuple, Generic[Buffer]):
    """Some consecutive batches. All but `ids` and `cuts` have an item for each."""

    ids: Array
    cuts: list[int]  # where each batch starts among the ids, and where the last ends
    buffers: Sequence[Buffer]
    layouts: Array
    texts: Sequence[Rows | None]


def lay_out(widths: Array, n_rows: Array, shapes: Array) -> Array:
    """Layouts, as (batches, columns, 6), given the first two numbers of each line.

    `widths` has the bytes of each column's offset, index and value.
    """
    if shapes[..., _N_ITEMS].max() >= 2**31:
        raise OverflowError("A batch would hold over 2^31 entries. Lower batch_size.")
    layouts = np.empty((*shapes.shape[:2], 6), np.int64)
    layouts[..., :2] = shapes
    _place(n_rows, widths, layouts)
    return layouts


def total_bytes(layout: Layout) -> int:
    return layout[-1][_END]


def allocate_together(sizes: Array) -> tuple[list[pa.Buffer], list[int]]:
    """Small buffers are cut from one allocation, as each would let go of the GIL."""
    starts = offsets_of(sizes).tolist()
    buffers: list[pa.Buffer] = []
    addresses: list[int] = []
    for span in cut_by_size(sizes, _SHARED_BYTES):
        edges = [start - starts[span.start] for start in starts[span.start : span.stop + 1]]
        memory = pa.allocate_buffer(edges[-1])  # Arrow's pool reuses pages; torch's does not
        view, address = memoryview(memory), memory.address
        buffers += [pa.py_buffer(view[start:stop]) for start, stop in pairwise(edges)]
        addresses += [address + start for start in edges[:-1]]
    return buffers, addresses


def pack(rows: Selection, sizes: Sequence[int], allocate: Allocate[Buffer]) -> Packed[Buffer]:
    """Cut `rows` into batches."""
    return rows.gathered(partial(_pack, rows, sizes, allocate))


def _pack(
    rows: Selection,
    sizes: Sequence[int],
    allocate: Allocate[Buffer],
    located: Located,
) -> Packed[Buffer]:
    schema, cuts = rows.schema, offsets_of(sizes)
    widths, ones, text_names = _plan(schema)
    shapes = np.empty((len(sizes), len(widths), 2), np.int64)
    _measure(located.offsets, cuts, widths, shapes)
    layouts = lay_out(widths, np.diff(cuts), shapes)
    buffers, addresses = allocate(layouts[:, -1, _END])
    targets = layouts + np.array(addresses)[:, None, None]
    has_items = widths[:, _INDEX_BYTES:] > 0
    rows.copy_items(located, cuts, targets[..., _INDICES_AT:_END] * has_items, schema)
    _fill_in(located.offsets, cuts, targets, widths, ones)
    texts = rows.copy_runs(cuts, text_names, located) if text_names else [None] * len(sizes)
    return Packed(located.ids, cuts.tolist(), buffers, layouts, texts)


@lru_cache
def _plan(schema: Schema) -> tuple[Array, Array, list[str]]:
    """Each column's widths; the bits of a pattern's 1, or else 0; and the columns left outside."""
    widths, ones = np.zeros((len(schema.fields), 3), np.int64), np.zeros(len(schema.fields), int)
    for number, type in enumerate(schema.types):
        if isinstance(type, MatrixType):
            one = np.ones(1, type.dtype)
            widths[number] = type.index_bytes, type.index_bytes, one.itemsize
            ones[number] = 0 if type.has_values else one.view(f"i{one.itemsize}")[0]
        elif isinstance(type, SequenceType):
            widths[number] = 8, 0, type.value_bytes
        elif not type.is_ragged:
            widths[number] = 0, 0, type.value_bytes
    return widths, ones, [name for name, type in schema if isinstance(type, TextType)]


@kernel
def _measure(offsets: Array, cuts: Array, widths: Array, shapes: Array) -> None:
    for batch in range(len(shapes)):
        for column in range(len(offsets)):
            n_items, longest = cuts[batch + 1] - cuts[batch], 0
            if widths[column, _OFFSET_BYTES]:
                starts = offsets[column][cuts[batch] : cuts[batch + 1] + 1]
                n_items = starts[-1] - starts[0]
                for row in range(len(starts) - 1):
                    longest = max(longest, starts[row + 1] - starts[row])
            shapes[batch, column, _N_ITEMS], shapes[batch, column, _LONGEST_ROW] = n_items, longest


@inlined
def _aligned(n_bytes: int) -> int:
    return (n_bytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


@kernel
def _place(n_rows: Array, widths: Array, layouts: Array) -> None:
    for batch in range(len(layouts)):
        end = 0
        for column in range(len(widths)):
            line, own = layouts[batch][column], widths[column]
            line[_OFFSETS_AT] = end
            line[_INDICES_AT] = end + _aligned((n_rows[batch] + 1) * own[_OFFSET_BYTES])
            line[_VALUES_AT] = line[_INDICES_AT] + _aligned(line[_N_ITEMS] * own[_INDEX_BYTES])
            line[_END] = end = line[_VALUES_AT] + _aligned(line[_N_ITEMS] * own[_VALUE_BYTES])


@inlined
def _store(array: int, index: int, width: int, value: int) -> None:
    if width == 4:
        store_int32(array + 4 * index, value)
    else:
        store_word(array + 8 * index, value)


@kernel
def _fill_in(offsets: Array, cuts: Array, targets: Array, widths: Array, ones: Array) -> None:
    """Writes each column's offsets, and the values of a pattern."""
    for batch in range(len(targets)):
        for column in range(len(offsets)):
            offset_bytes = widths[column, _OFFSET_BYTES]
            if offset_bytes == 0:
                continue
            starts = offsets[column][cuts[batch] : cuts[batch + 1] + 1]
            target = targets[batch][column]
            for row in range(len(starts)):
                _store(target[_OFFSETS_AT], row, offset_bytes, starts[row] - starts[0])
            address, width, one = target[_VALUES_AT], widths[column, _VALUE_BYTES], ones[column]
            for entry in range(starts[-1] - starts[0] if one else 0):
                _store(address, entry, width, one)
