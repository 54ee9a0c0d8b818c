"""Splits that give every piece its share of every label.

Labels are taken rarest first, since those have the fewest chances. Each row of a label that is
not yet placed goes to the piece furthest short of its share of that label. This is the iterative
stratification of Sechidis, Tsoumakas and Vlahavas, with pieces of exact sizes.
"""

from collections.abc import Sequence

import numpy as np

from daskload.dataset.labels import index_dtype, read_labels
from daskload.dataset.view import View
from daskload.kernels.bijection import Bijection
from daskload.kernels.jit import i64, inlined, kernel
from daskload.support.arrays import Array, offsets_of
from daskload.table.row_set import RowSet

# How far a piece may run ahead of the others to get a first row of each label. Without a limit, a
# long tail of rare labels would fill a small piece before the common ones were reached.
_MOST_LEAD = 0.25


def stratified(view: View, sizes: Sequence[int], seed: int) -> list[RowSet]:
    # Shuffled from source order, so that the write shuffle has no say.
    place_of = Bijection(view.n_rows, "stratify", seed, view.row_set.digest).inverse
    starts, lengths, labels, counts = read_labels(view, place_of)
    label_offsets = offsets_of(counts)
    label_rows = np.empty(label_offsets[-1], index_dtype(view.n_rows))
    _list_by_label(starts, lengths, labels, label_offsets.copy(), label_rows)
    pieces = np.full(view.n_rows, -1, np.int8 if len(sizes) < 128 else np.int64)
    have, rarest_first = (
        np.zeros((len(counts), len(sizes)), np.int64),
        counts.argsort(kind="stable"),
    )
    room = np.array(sizes)
    _place(
        rarest_first,
        room.copy(),
        room,
        have,
        pieces,
        starts,
        lengths,
        labels,
        label_offsets,
        label_rows,
    )
    del starts, lengths, labels, label_rows
    return view.row_set.dealt(len(sizes), lambda ranks: pieces[place_of(ranks)])


@kernel
def _list_by_label(
    starts: Array, lengths: Array, labels: Array, cursors: Array, label_rows: Array
) -> None:
    for row in range(len(starts)):
        for label in labels[i64(starts[row]) : i64(starts[row]) + i64(lengths[row])]:
            label_rows[cursors[label]] = row
            cursors[label] += 1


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
