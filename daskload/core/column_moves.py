"""Moves a matrix's entries to other columns, and puts each row in order again.

A row is sorted by ranking its entries, in one of three ways that have no branch to mispredict:

| Way                  | Costs                     | Serves               |
|----------------------|---------------------------|----------------------|
| Marking bits         | its length, and the width | full rows, as cells' |
| Counting lesser keys | the square of its length  | short rows           |
| A radix sort         | a few passes              | the rest             |

Labels that lose their column are kept apart, so that scores can count them as missed.
"""

from __future__ import annotations

import numpy as np

from daskload.core.arrays import Array, offsets_of, pooled
from daskload.core.builtin_fields import LABELS, MISSED_LABELS, N_MISSED_COLUMNS
from daskload.core.intrinsics import RANK_LANES, count_ones, store_ranks
from daskload.core.jit import called, inlined, kernel, u64
from daskload.core.rows import Csr, Rows
from daskload.core.schema import MatrixType

_MOST_COUNTED = 256  # entries of a row
_MOST_WORDS_AN_ENTRY = 2
_DIGIT_BITS = 8

MISSED_TYPE = MatrixType(N_MISSED_COLUMNS, "float32", has_values=True)


def moved(matrix: Csr, places: Array, type: MatrixType) -> Csr:
    """Sends column i to `places[i]`, or drops it if that is -1. Places are distinct and int32."""
    n_entries = len(matrix.indices)
    offsets, indices = np.zeros_like(matrix.offsets), pooled(n_entries, np.int32)
    # The kernel only copies values, so it takes them as words.
    words = indices[:0] if matrix.values is None else matrix.values.view(f"i{type.value_bytes}")
    new_words = pooled(len(words), words.dtype)
    room = _MOST_WORDS_AN_ENTRY * int(np.diff(matrix.offsets).max(initial=0)) + RANK_LANES
    scratch = pooled(4 * room, np.int32).reshape(4, room)
    counts = np.empty(max(2**_DIGIT_BITS, room), np.uint64)
    old = matrix.offsets, matrix.indices, words
    _move_rows(*old, places, type.n_columns, offsets, indices, new_words, scratch, counts)
    kept = slice(offsets[-1])
    values = None if matrix.values is None else new_words[kept].view(type.dtype)
    return Csr(type, offsets, indices[kept], values)


def cut(matrix: Csr, type: MatrixType) -> Csr:
    """Keeps the columns that lie within this type's width."""
    if matrix.type.n_columns > type.n_columns:
        matrix = only_entries(matrix, matrix.indices < type.n_columns)
    indices = matrix.indices.astype(type.index_dtype, copy=False)
    return Csr(type, matrix.offsets, indices, matrix.values)


def only_entries(matrix: Csr, is_kept: Array) -> Csr:
    """Keeps the entries that a mask chooses."""
    values = None if matrix.values is None else matrix.values[is_kept]
    return Csr(matrix.type, offsets_of(is_kept)[matrix.offsets], matrix.indices[is_kept], values)


def with_labels(rows: Rows, kept: Csr, places: Array | None, missed_columns: Array | None) -> Rows:
    """Replaces the rows' labels by those that are kept, and adds the others to the missed ones.

    A label is kept if it has a place. Without `places`, it is kept if it lies within that width.
    """
    labels = rows.matrix(LABELS)
    if places is None:
        is_missed = labels.indices >= kept.type.n_columns
    else:
        is_missed = np.append(places, -1).take(labels.indices, mode="clip") < 0
    lost = only_entries(labels, is_missed).with_values()
    columns = lost.indices if missed_columns is None else missed_columns[lost.indices]
    indices = (columns % N_MISSED_COLUMNS).astype(np.int32)
    missed = Csr(MISSED_TYPE, lost.offsets, indices, np.asarray(lost.values, np.float32))

    earlier = rows.columns.get(MISSED_LABELS)
    if len(indices) or earlier is None:
        matrix = missed.to_scipy()
        matrix.sum_duplicates()
        if isinstance(earlier, Csr):
            matrix = matrix + earlier.to_scipy()
        rows = rows.with_column(MISSED_LABELS, Csr.from_scipy(matrix))
    return rows.with_column(LABELS, kept)


@kernel
def _move_rows(
    offsets: Array,
    indices: Array,
    words: Array,
    places: Array,
    n_columns: int,
    new_offsets: Array,
    new_indices: Array,
    new_words: Array,
    scratch: Array,
    counts: Array,
) -> None:
    for row in range(len(offsets) - 1):
        start, first = offsets[row], new_offsets[row]
        columns = indices[start : offsets[row + 1]]
        keys, origins = scratch[0], scratch[1]
        n_kept = 0
        for i in range(len(columns)):
            key = places[u64(columns[i])]
            keys[u64(n_kept)], origins[u64(n_kept)] = key, i
            n_kept += key >= 0

        ranks = scratch[2]
        n_words = (n_columns >> 6) + 1
        if n_words <= _MOST_WORDS_AN_ENTRY * n_kept:
            _rank_by_bits(keys[:n_kept], ranks, counts[:n_words], scratch[3])
        elif n_kept <= _MOST_COUNTED:
            store_ranks(keys.ctypes.data, n_kept, ranks.ctypes.data)
        else:
            _rank_by_digits(keys[:n_kept], n_columns, ranks, scratch[3], counts[: 2**_DIGIT_BITS])
        _scatter(keys[:n_kept], ranks, new_indices[first : first + n_kept])
        if len(words):
            old, new = words[start : offsets[row + 1]], new_words[first : first + n_kept]
            for i in range(n_kept):
                new[u64(ranks[i])] = old[u64(origins[i])]
        new_offsets[row + 1] = first + n_kept


@inlined
def _scatter(items: Array, ranks: Array, target: Array) -> None:
    for i in range(len(items)):
        target[u64(ranks[i])] = items[i]


@inlined
def _rank_by_bits(keys: Array, ranks: Array, bits: Array, n_before: Array) -> None:
    """Marks each key's bit. Its rank is then the number of marks before it."""
    for word in range(len(bits)):
        bits[word] = 0
    for key in keys:
        bits[u64(key >> 6)] |= u64(1) << u64(key & 63)
    total = 0
    for word in range(len(bits)):
        n_before[word] = total
        total += count_ones(bits[word])
    for i in range(len(keys)):
        word, lower = u64(keys[i] >> 6), (u64(1) << u64(keys[i] & 63)) - u64(1)
        ranks[i] = n_before[word] + count_ones(bits[word] & lower)


@called
def _rank_by_digits(keys: Array, limit: int, ranks: Array, spare: Array, counts: Array) -> None:
    """A radix sort, from the lowest digit. `spare` lists the keys in their order so far."""
    for i in range(len(keys)):
        spare[i] = i
    shift, mask = 0, len(counts) - 1
    while limit >> shift:
        counts[:] = 0
        for key in keys:
            counts[u64(key >> shift & mask)] += u64(1)
        total = u64(0)
        for digit in range(len(counts)):
            counts[digit], total = total, total + counts[digit]
        for item in spare[: len(keys)]:
            place = u64(keys[u64(item)] >> shift & mask)
            ranks[u64(item)] = counts[place]
            counts[place] += u64(1)
        for i in range(len(keys)):
            spare[u64(ranks[i])] = i
        shift += _DIGIT_BITS
