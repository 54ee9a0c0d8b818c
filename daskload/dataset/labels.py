"""A view's labels in memory, in a few bytes for each row and each label that it has."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from daskload.dataset.view import View
from daskload.segments.builtin import LABELS, label_type
from daskload.support.arrays import Array, chunks_of, offsets_of
from daskload.support.threads import in_parallel


class HeldLabels(NamedTuple):
    """Row i has `labels[starts[i]:][:lengths[i]]`. Labels keep their order, not their numbers."""

    starts: Array
    lengths: Array  # its dtype also holds any label, and one more
    labels: Array
    counts: Array  # of each label


def read_labels(view: View, place_of: Callable[[Array], Array] = lambda ranks: ranks) -> HeldLabels:
    """The positive labels. `place_of` numbers the rows, given their ranks in source order."""
    segment, type = view.segment, label_type(view.segment.schema)
    if type is None:
        raise ValueError(f"{segment.folder} has no labels. Convert it with labels=.")

    def read(group: int) -> tuple[Array, Array, Array]:
        rows = view.read(group, [LABELS])
        matrix = rows.matrix(LABELS)
        offsets, labels, values = matrix.offsets, matrix.indices, matrix.values
        if values is not None:
            offsets, labels = offsets_of(values > 0)[offsets], labels[values > 0]
        return place_of(view.row_set.ranks(rows.ids)), offsets, labels

    groups = view.groups
    most = int(segment.n_items(LABELS)[groups].sum())
    starts = np.empty(view.n_rows, index_dtype(most))
    lengths = np.empty(view.n_rows, np.uint16 if type.n_columns < 2**16 else np.uint32)
    held = np.empty(most, np.uint16 if type.n_columns < 2**16 else type.index_dtype)
    n_held = 0
    for places, offsets, labels in in_parallel(read, groups, segment.default_threads):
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
    return HeldLabels(starts, lengths, held, counts)


def index_dtype(greatest: int) -> str:
    return "uint32" if greatest < 2**32 else "int64"
