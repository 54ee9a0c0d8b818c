"""A view's labels, or a field's classes, in memory: a few bytes for each row and label."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from daskload.dataset.classes import Classes
from daskload.dataset.view import View
from daskload.segments.builtin import LABELS
from daskload.support.arrays import Array, chunks_of, offsets_of
from daskload.table.rows import Rows
from daskload.table.schema import MatrixType


class HeldLabels(NamedTuple):
    """Row i has `labels[starts[i]:][:lengths[i]]`. Labels keep their order, not their numbers."""

    starts: Array
    lengths: Array  # its dtype also holds any label, and one more
    labels: Array
    counts: Array  # of each label
    classes: Classes | None  # which the labels number, if they were a field's


def read_labels(
    view: View, field: str, keyword: str, place_of: Callable[[Array], Array] = lambda ranks: ranks
) -> HeldLabels:
    """The positive labels, or a field's classes, which the argument `keyword` has named.

    `place_of` numbers the rows, given their ranks in source order.
    """
    segment = view.segment
    if field not in segment.schema and field == LABELS:
        raise ValueError(f"{segment.name} has no labels. Convert it with labels=.")
    classes = None if field == LABELS else Classes.of(view, field, keyword)

    def read(rows: Rows) -> tuple[Array, Array, Array]:
        places = place_of(view.row_set.ranks(rows.ids))
        if classes is not None:
            return places, np.arange(len(rows) + 1), classes.numbers(rows)
        matrix = rows.matrix(LABELS)
        offsets, labels, values = matrix.offsets, matrix.indices, matrix.values
        if values is not None:
            offsets, labels = offsets_of(values > 0)[offsets], labels[values > 0]
        return places, offsets, labels

    if classes is None:
        type, most = segment.schema.matrix(LABELS), segment.n_items(LABELS, view.groups)
    else:
        type, most = MatrixType(len(classes), "float32", has_values=False), view.n_rows
    starts = np.empty(view.n_rows, index_dtype(most))
    lengths = np.empty(view.n_rows, np.uint16 if type.n_columns < 2**16 else np.uint32)
    held = np.empty(most, np.uint16 if type.n_columns < 2**16 else type.index_dtype)
    n_held = 0
    for places, offsets, labels in view.scan([field], read):
        starts[places], lengths[places] = offsets[:-1] + n_held, np.diff(offsets)
        held[n_held : n_held + len(labels)] = labels
        n_held += len(labels)
    held, n_labels = held[:n_held], type.n_columns
    if n_labels > max(n_held, 2**16):  # most never occur
        distinct = np.unique(held)
        for chunk in chunks_of(n_held):
            held[chunk] = np.searchsorted(distinct, held[chunk])
        n_labels = len(distinct)
    np.add.at(counts := np.zeros(n_labels, np.int64), held, 1)
    return HeldLabels(starts, lengths, held, counts, classes)


def index_dtype(greatest: int) -> str:
    return "uint32" if greatest < 2**32 else "int64"
