"""Splits rows so that every piece gets its share of every label.

Labels are taken rarest first, since those have the fewest chances. Each row of a label that is
not yet placed goes to the piece furthest short of its share of that label. This is the iterative
stratification of Sechidis, Tsoumakas and Vlahavas, with pieces of exact sizes.

A field gives each row one class, so its rows are simply dealt in turn, class after class.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from daskload.core.arrays import Array, chunks_of, offsets_of
from daskload.core.bijection import Bijection
from daskload.core.builtin_fields import LABELS
from daskload.core.categories import CategoryOrder, sorting
from daskload.core.jit import i64, inlined, kernel
from daskload.core.names import Names
from daskload.core.row_set import RowSet
from daskload.core.rows import Rows
from daskload.core.schema import MatrixType
from daskload.dataset.classes import Classes
from daskload.dataset.view import View

# How far a piece may run ahead of the others to get a first row of each label. Without a limit, a
# long tail of rare labels would fill a small piece before the common ones were reached.
_MOST_LEAD = 0.25


class Stratifier:
    """Splits sets of a view's rows, one original's at a time."""

    def __init__(self, view: View, fields: list[str], seed: int) -> None:
        """`fields` is [LABELS], or those whose values make the classes."""
        self._view = view
        self._fields = fields
        self._seed = seed

    def pieces(
        self, rows: RowSet, first_row: int, sizes: Sequence[int], order: CategoryOrder | None
    ) -> list[RowSet]:
        """Splits some rows, which are counted from the view's `first_row`.

        `order` is that of their original's categories or labels, if it had other codes.
        """
        n_rows = len(rows)
        # Shuffled from source order, so that the write shuffle has no say.
        place_of = Bijection(n_rows, "stratify", self._seed, rows.digest).inverse
        starts, lengths, labels, counts, classes, columns = self._labels(rows, first_row, place_of)
        label_offsets = offsets_of(counts)
        label_rows = np.empty(label_offsets[-1], _index_dtype(n_rows))
        _list_by_label(starts, lengths, labels, label_offsets.copy(), label_rows)
        pieces = np.full(n_rows, -1, np.int8 if len(sizes) < 128 else np.int64)
        room = np.array(sizes)
        by_label = label_offsets, label_rows
        if classes is None:
            have = np.zeros((len(counts), len(sizes)), np.int64)
            present = self._labels_in_order(np.flatnonzero(counts), columns, order)
            turns = present[counts[present].argsort(kind="stable")]
            _place(turns, room.copy(), room, have, pieces, starts, lengths, labels, *by_label)
        else:
            present = self._in_order(np.flatnonzero(counts), classes, order)
            turns = present[Bijection(len(present), "classes", self._seed).permutation()]
            _deal_in_turn(turns, room.copy(), room, pieces, *by_label)
        del starts, lengths, labels, label_rows, by_label
        return rows.dealt(len(sizes), lambda ranks: pieces[place_of(ranks)])

    def _labels(
        self, rows: RowSet, first_row: int, place_of: Callable[[Array], Array]
    ) -> HeldLabels:
        view = self._view
        if len(rows) == view.n_rows:
            return read_labels(view, self._fields, "stratify", place_of)
        held = self._all_labels
        starts, lengths = (np.empty(len(rows), each.dtype) for each in (held.starts, held.lengths))
        for chunk in rows.chunks():
            places = place_of(rows.ranks(chunk))
            ranks = view.row_set.ranks(first_row + chunk)
            starts[places], lengths[places] = held.starts[ranks], held.lengths[ranks]
        counts = np.zeros_like(held.counts)
        _count_labels(starts, lengths, held.labels, counts)
        return held._replace(starts=starts, lengths=lengths, counts=counts)

    @cached_property
    def _all_labels(self) -> HeldLabels:
        """Read once, as each original's rows lie in every row group of a copy."""
        return read_labels(self._view, self._fields, "stratify")

    def _labels_in_order(
        self, numbers: Array, columns: Array | None, order: CategoryOrder | None
    ) -> Array:
        """Puts some labels in the order of the columns that their original gave them."""
        if order is None or not self._label_names:
            return numbers
        names = Names.of(self._label_names).at(numbers if columns is None else columns[numbers])
        return np.asarray(numbers[sorting(names.strings, order)])

    @cached_property
    def _label_names(self) -> Sequence[str] | None:
        return self._view.segment.axis(LABELS).names

    def _in_order(self, numbers: Array, classes: Classes, order: CategoryOrder | None) -> Array:
        """Puts some classes in the order of the codes that their original gave them.

        Those of several fields go by their values, so that no codes have a say.
        """
        if len(self._fields) > 1:
            texts = np.array(list(map(repr, classes.keys(self._view.segment))))
            return np.asarray(numbers[np.argsort(texts[numbers])])
        if order is None:
            return numbers
        codes = classes.values()[0][numbers]
        strings = self._view.segment.categories(self._fields[0]).take(codes[codes >= 0])
        return np.concatenate([numbers[codes < 0], numbers[codes >= 0][sorting(strings, order)]])


class HeldLabels(NamedTuple):
    """A view's labels, or a field's classes, in a few bytes for each row and label.

    Row i has `labels[starts[i]:][:lengths[i]]`. Labels keep their order, not their numbers.
    """

    starts: Array
    lengths: Array  # its dtype also holds any label, and one more
    labels: Array
    counts: Array  # of each label
    classes: Classes | None  # which the labels number, if they were a field's
    columns: Array | None  # that the labels stand for; None if those are their numbers


def read_labels(
    view: View,
    fields: list[str],
    keyword: str,
    place_of: Callable[[Array], Array] = lambda ranks: ranks,
) -> HeldLabels:
    """Reads the positive labels, or the classes of the fields that the argument `keyword` named.

    `place_of` numbers the rows, given their ranks in source order.
    """
    segment = view.segment
    classes = classes_or_labels(view, fields, keyword)

    def read(rows: Rows) -> tuple[Array, Array, Array]:
        return place_of(view.row_set.ranks(rows.ids)), *labels_in(rows, classes)

    if classes is None:
        type = segment.schema.matrix(LABELS)
        most = segment.n_items(LABELS, view.groups)
    else:
        type = MatrixType(len(classes), "float32", has_values=False)
        most = view.n_rows
    starts = np.empty(view.n_rows, _index_dtype(most))
    lengths = np.empty(view.n_rows, np.uint16 if type.n_columns < 2**16 else np.uint32)
    held = np.empty(most, np.uint16 if type.n_columns < 2**16 else type.index_dtype)
    n_held = 0
    for places, offsets, labels in view.scan(fields, read):
        starts[places] = offsets[:-1] + n_held
        lengths[places] = np.diff(offsets)
        held[n_held : n_held + len(labels)] = labels
        n_held += len(labels)
    held = held[:n_held]
    n_labels = type.n_columns
    distinct = None
    if n_labels > max(n_held, 2**16):  # most never occur
        distinct = np.unique(held)
        for chunk in chunks_of(n_held):
            held[chunk] = np.searchsorted(distinct, held[chunk])
        n_labels = len(distinct)
    counts = np.zeros(n_labels, np.int64)
    np.add.at(counts, held, 1)
    return HeldLabels(starts, lengths, held, counts, classes, distinct)


def classes_or_labels(view: View, fields: list[str], keyword: str) -> Classes | None:
    """Finds the classes of some fields. For [LABELS], checks that there are any, and gives None."""
    if fields != [LABELS]:
        return Classes.of(view, fields, keyword)
    if LABELS not in view.segment.schema:
        raise ValueError(f"{view.segment.name} has no labels. Convert it with labels=.")
    return None


def labels_in(rows: Rows, classes: Classes | None) -> tuple[Array, Array]:
    """Gives the rows' offsets into their positive labels, or into their one class each."""
    if classes is not None:
        return np.arange(len(rows) + 1), classes.numbers(rows)
    matrix = rows.matrix(LABELS)
    if matrix.values is None:
        return matrix.offsets, matrix.indices
    is_positive = matrix.values > 0
    return offsets_of(is_positive)[matrix.offsets], matrix.indices[is_positive]


def _index_dtype(greatest: int) -> str:
    return "uint32" if greatest < 2**32 else "int64"


@kernel
def _count_labels(starts: Array, lengths: Array, labels: Array, counts: Array) -> None:
    for row in range(len(starts)):
        for label in labels[i64(starts[row]) : i64(starts[row]) + i64(lengths[row])]:
            counts[label] += 1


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
