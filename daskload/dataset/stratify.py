"""Splits that give every piece its share of every label.

Labels are taken rarest first, since those have the fewest chances. Each row of a label that is
not yet placed goes to the piece furthest short of its share of that label. This is the iterative
stratification of Sechidis, Tsoumakas and Vlahavas, with pieces of exact sizes.

A field gives each row one class, so its rows are simply dealt in turn, class after class.
"""

from collections.abc import Sequence

import numpy as np

from daskload.dataset.labels import index_dtype, read_labels
from daskload.dataset.view import View
from daskload.kernels.bijection import Bijection
from daskload.kernels.jit import i64, inlined, kernel
from daskload.segments.builtin import LABELS
from daskload.support.arrays import Array, offsets_of
from daskload.table.row_set import RowSet

# How far a piece may run ahead of the others to get a first row of each label. Without a limit, a
# long tail of rare labels would fill a small piece before the common ones were reached.
_MOST_LEAD = 0.25


def stratified(view: View, field: str, sizes: Sequence[int], seed: int) -> list[RowSet]:
    # Shuffled from source order, so that the write shuffle has no say.
    place_of = Bijection(view.n_rows, "stratify", seed, view.row_set.digest).inverse
    starts, lengths, labels, counts = read_labels(view, field, "stratify", place_of)
    label_offsets = offsets_of(counts)
    label_rows = np.empty(label_offsets[-1], index_dtype(view.n_rows))
    _list_by_label(starts, lengths, labels, label_offsets.copy(), label_rows)
    pieces = np.full(view.n_rows, -1, np.int8 if len(sizes) < 128 else np.int64)
    room, by_label = np.array(sizes), (label_offsets, label_rows)
    if field == LABELS:
        have, order = np.zeros((len(counts), len(sizes)), np.int64), counts.argsort(kind="stable")
        _place(order, room.copy(), room, have, pieces, starts, lengths, labels, *by_label)
    else:
        order = Bijection(len(counts), "classes", seed).permutation()
        _deal_in_turn(order, room.copy(), room, pieces, *by_label)
    del starts, lengths, labels, label_rows, by_label
    return view.row_set.dealt(len(sizes), lambda ranks: pieces[place_of(ranks)])


@kernel
def _list_by_label(
    starts: Array, lengths: Array, labels: Array, cursors: Array, label_rows: Array
) -> None:
    for row in range(len(starts)):
        for label in labels[i64(starts[row]) : i64(starts[row]) + i64(lengths[row])]:
            label_rows[cursors[label]] = row
            cursors[label] += 1


@kernel
def _deal_in_turn(
    order: Array, sizes: Array, room: Array, pieces: Array, class_offsets: Array, class_rows: Array
) -> None:
    n_dealt = 0
    for number in order:
        for row in class_rows[class_offsets[number] : class_offsets[number + 1]]:
            best, most, n_dealt = -1, -np.inf, n_dealt + 1
            for piece in range(len(sizes)):
                owed = sizes[piece] * (n_dealt / len(pieces)) - (sizes[piece] - room[piece])
                if room[piece] and owed > most:
                    best, most = piece, owed
            pieces[row] = best
            room[best] -= 1


@inlined
def _neediest(have: Array, sizes: Array, room: Array) -> int:
    """A piece that has none comes first, and then the one least filled for its size."""
    best, least, done = -1, np.inf, 1 - room.sum() / sizes.sum()
    for piece in range(len(sizes)):
        fill = (have[piece] + 0.5) / sizes[piece]
        if have[piece] == 0 and 1 - room[piece] / sizes[piece] <= done + _MOST_LEAD:
            fill = -float(sizes[piece])
        if room[piece] and fill < least:
            best, least = piece, fill
    return best


@kernel
def _place(
    rarest_first: Array,
    sizes: Array,
    room: Array,
    have: Array,
    pieces: Array,
    starts: Array,
    lengths: Array,
    labels: Array,
    label_offsets: Array,
    label_rows: Array,
) -> None:
    for label in rarest_first:
        for row in label_rows[label_offsets[label] : label_offsets[label + 1]]:
            if pieces[row] < 0:
                pieces[row] = piece = _neediest(have[label], sizes, room)
                room[piece] -= 1
                for each in labels[i64(starts[row]) : i64(starts[row]) + i64(lengths[row])]:
                    have[each, piece] += 1
    piece = 0
    for row in range(len(pieces)):  # rows without labels fill what room is left
        if pieces[row] < 0:
            while room[piece] == 0:
                piece += 1
            pieces[row] = piece
            room[piece] -= 1
