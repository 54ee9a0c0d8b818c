"""Proposes a few labels for each row, by how often each label has come with the row's features.

A label's affinity for a row is the sum, over the row's features, of the feature's value times the
pair's weight. That weight is the square root of the cosine between the feature's and the label's
columns. Each feature keeps only its strongest labels, so a row's cost does not follow their number.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from daskload.core.arrays import Array, offsets_of
from daskload.core.jit import inlined, kernel, u64
from daskload.torch.nn.eager import on_threads

# Added to a feature's total and to a label's, so that one chance meeting proves little.
_FEATURE_PRIOR, _LABEL_PRIOR = 1, 30
_N_COMMON = 128  # the commonest labels, which fill up a row whose features propose too few
_TRACE = np.float32(1e-9)  # of affinity, which makes a label a candidate if no other is
_TAKEN = np.float32(-1)


class RowLists(NamedTuple):
    """A CSR matrix's arrays. Without values, it lists some labels for each row."""

    offsets: Array
    indices: Array
    values: Array | None = None

    @classmethod
    def of(cls, matrix: Any) -> RowLists:
        return cls(matrix.indptr, matrix.indices, matrix.data)


class Candidates(NamedTuple):
    """Both are of shape (rows, width). A row with too few ends in -1, whose affinity is 0."""

    labels: Array
    affinities: Array


@dataclass(frozen=True)
class Shortlist:
    """Each feature's labels and their weights, as a CSR matrix; and the commonest labels."""

    offsets: Array
    labels: Array
    weights: Array
    common: Array
    n_labels: int

    @classmethod
    def count(
        cls, chunks: Iterable[tuple[Any, Any]], shape: tuple[int, int], length: int
    ) -> Shortlist:
        """Counts pairs in chunks of features and labels, and keeps `length` labels a feature."""
        pairs = csr_array(shape, dtype=np.float32)
        feature_totals, label_totals = np.zeros(shape[0]), np.zeros(shape[1])
        for features, labels in chunks:
            features, labels = (
                features.maximum(0).astype(np.float32),
                (labels > 0).astype(np.float32),
            )
            feature_totals += features.sum(axis=0, dtype=np.float64)
            label_totals += labels.sum(axis=0, dtype=np.float64)
            # Twice as many are kept meanwhile, as some will still overtake others.
            pairs = _strongest(pairs + features.T.tocsr() @ labels, label_totals, 2 * length)
        pairs = _strongest(pairs, label_totals, length)
        of_features = np.repeat(feature_totals + _FEATURE_PRIOR, np.diff(pairs.indptr))
        cosines = pairs.data / np.sqrt(of_features * (label_totals + _LABEL_PRIOR)[pairs.indices])
        return cls(
            pairs.indptr.astype(np.int64),
            pairs.indices.astype(np.int32),
            np.sqrt(cosines).astype(np.float32),
            np.argsort(-label_totals, kind="stable")[:_N_COMMON].astype(np.int32),
            shape[1],
        )

    def propose(
        self,
        features: RowLists,
        width: int,
        given: RowLists | None = None,
        *,
        keeps_given: bool = False,
    ) -> Candidates:
        """Finds each row's `width` labels of greatest affinity, in no order.

        The `given` labels are left out; or, with `keeps_given`, are taken whatever their affinity.
        """
        n_rows = len(features.offsets) - 1
        given = given or RowLists(np.zeros(n_rows + 1, np.int64), np.empty(0, np.int64))
        found = Candidates(
            np.empty((n_rows, width), np.int64), np.empty((n_rows, width), np.float32)
        )
        # One set of types, so that the kernel is compiled once.
        offsets, indices, given_offsets, given_labels = (
            np.asarray(each, np.int64) for each in (*features[:2], *given[:2])
        )
        values = np.asarray(features.values, np.float32)
        table = self.offsets, self.labels, self.weights, self.common

        def propose(rows: slice) -> None:
            ends = slice(rows.start, rows.stop + 1)
            scratch = np.zeros(self.n_labels, np.float32), np.empty(self.n_labels + 1, np.int32)
            marked = given_offsets[ends], given_labels, keeps_given
            out = found.labels[rows], found.affinities[rows]
            _propose(offsets[ends], indices, values, table, marked, scratch, out)

        on_threads(propose, n_rows, 64 * width)
        return found


def _strongest(pairs: Any, label_totals: Array, length: int) -> Any:
    """Keeps each feature's `length` labels of greatest cosine."""
    offsets = offsets_of(np.minimum(np.diff(pairs.indptr), length))
    strengths = pairs.data / np.sqrt(label_totals + _LABEL_PRIOR).astype(np.float32)[pairs.indices]
    kept = np.empty(offsets[-1], np.int64)
    _keep_strongest(pairs.indptr, strengths, offsets, kept, np.empty(length, np.float32))
    arrays = pairs.data[kept], pairs.indices[kept], offsets.astype(pairs.indptr.dtype)
    return csr_array(arrays, shape=pairs.shape)


@inlined
def _replace_least(scores: Array, items: Array, score: float, item: int) -> None:
    """Puts an item in the place of the least one, in a heap that has that first."""
    place, child = 0, 1
    while child < len(scores):
        if child + 1 < len(scores):
            child += scores[u64(child + 1)] < scores[u64(child)]
        if scores[u64(child)] >= score:
            break
        scores[u64(place)], items[u64(place)] = scores[u64(child)], items[u64(child)]
        place, child = child, 2 * child + 1
    scores[u64(place)], items[u64(place)] = score, item


@kernel
def _keep_strongest(
    offsets: Array, strengths: Array, kept_offsets: Array, kept: Array, room: Array
) -> None:
    for row in range(len(offsets) - 1):
        items = kept[kept_offsets[row] : kept_offsets[row + 1]]
        scores = room[: len(items)]
        scores[:] = -1
        for i in range(offsets[row], offsets[row + 1]):
            if strengths[i] > scores[0]:
                _replace_least(scores, items, strengths[i], i)


@inlined
def _add(affinities: Array, touched: Array, n_touched: int, label: int, amount: Any) -> Any:
    """Adds to a label's affinity, and lists the label if it is new. A branch would often miss."""
    before = affinities[u64(label)]
    affinities[u64(label)] = before + amount + _TRACE
    touched[u64(n_touched)] = label
    return n_touched + (before == 0)


@kernel
def _propose(
    offsets: Array, indices: Array, values: Array, table: Any, marked: Any, scratch: Any, out: Any
) -> None:
    pair_offsets, pair_labels, weights, common = table
    given_offsets, given, keeps_given = marked
    affinities, touched = scratch
    for row in range(len(offsets) - 1):
        n_touched = 0
        for entry in range(offsets[row], offsets[row + 1]):
            feature, value = indices[entry], values[entry]
            if value > 0:
                for pair in range(pair_offsets[feature], pair_offsets[feature + 1]):
                    amount = value * weights[u64(pair)]
                    n_touched = _add(affinities, touched, n_touched, pair_labels[u64(pair)], amount)
        for label in common:
            n_touched = _add(affinities, touched, n_touched, label, np.float32(0))

        labels, scores = out[0][row], out[1][row]
        labels[:], scores[:] = -1, 0
        n_kept = 0
        for label in given[given_offsets[row] : given_offsets[row + 1]]:
            n_touched = _add(affinities, touched, n_touched, label, np.float32(0))
            if keeps_given:
                labels[n_kept], scores[n_kept] = label, affinities[label]
                n_kept += 1
            affinities[label] = _TAKEN
        labels, scores = labels[n_kept:], scores[n_kept:]
        for label in touched[:n_touched]:
            affinity = affinities[u64(label)]
            affinities[u64(label)] = 0
            if len(scores) and affinity > scores[0]:
                _replace_least(scores, labels, affinity, label)
