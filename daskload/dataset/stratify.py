"""Splits that give every piece its share of every label.

Labels are taken rarest first, since those have the fewest chances. Each row of a label that is
not yet placed goes to the piece furthest short of its share of that label. This is the iterative
stratification of Sechidis, Tsoumakas and Vlahavas, with pieces of exact sizes.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from daskload.core.arrays import Array
from daskload.core.bijection import Bijection
from daskload.core.gather import Selection, take_rows
from daskload.core.jit import inlined, kernel
from daskload.core.members import Members
from daskload.core.rows import Rows
from daskload.dataset.view import View

# How far a piece may run ahead of the others to get a first row of each label. Without a limit, a
# long tail of rare labels would fill a small piece before the common ones were reached.
_MOST_LEAD = 0.25


def label_blocks(view: View) -> list[Rows]:
    """All of a view's labels in memory, each block's as its only matrix."""
    if view.store.manifest.schema.labels is None:
        raise ValueError(f"{view.store.folder} has no labels. Convert it with labels=.")

    def read(group: int) -> Rows:
        rows = view.read(group)
        return take_rows(Rows(rows.ids, rows.matrices[1]), slice(None))

    with ThreadPoolExecutor(view.store.default_threads) as pool:
        return list(pool.map(read, np.flatnonzero(view.group_rows)))


def stratified(view: View, sizes: Sequence[int], seed: int) -> list[Members]:
    blocks = label_blocks(view)
    if not blocks:
        return [view.members] * len(sizes)
    # Shuffled from source order, so that the write shuffle has no say.
    order = np.argsort(np.concatenate([block.ids for block in blocks]))
    order = order[Bijection(len(order), "stratify", seed, view.members.digest).permutation()]
    rows = Selection.of(blocks)[order].take()
    by_row = rows.features.to_scipy() > 0
    by_label = by_row.tocsc()
    counts = np.diff(by_label.indptr)
    pieces, have = np.full(len(rows), -1), np.zeros((len(counts), len(sizes)), np.int64)
    arrays = (np.asarray(a, np.int64) for m in (by_row, by_label) for a in (m.indptr, m.indices))
    _place(
        np.argsort(counts, kind="stable"), np.array(sizes), np.array(sizes), have, pieces, *arrays
    )
    n_source_rows = view.store.manifest.n_source_rows
    return [Members.of_rows(rows.ids[pieces == n], n_source_rows) for n in range(len(sizes))]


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
    row_offsets: Array,
    row_labels: Array,
    label_offsets: Array,
    label_rows: Array,
) -> None:
    for label in rarest_first:
        for row in label_rows[label_offsets[label] : label_offsets[label + 1]]:
            if pieces[row] < 0:
                pieces[row] = piece = _neediest(have[label], sizes, room)
                room[piece] -= 1
                for own in row_labels[row_offsets[row] : row_offsets[row + 1]]:
                    have[own, piece] += 1
    piece = 0
    for row in range(len(pieces)):  # rows without labels fill what room is left
        if pieces[row] < 0:
            while room[piece] == 0:
                piece += 1
            pieces[row] = piece
            room[piece] -= 1
