"""Works out how many times likelier each row is to be drawn than under uniform draws.

Checkpoints hold a digest of these numbers, so every rounding here is fixed. They are worked out a
chunk at a time, and kept only for rows that differ: 4 bytes a row with weights, and none without.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from daskload.core.arguments import refuse_sorted_series
from daskload.core.arrays import Array, chunks_of, offsets_of, summed
from daskload.core.row_set import RowSet
from daskload.dataset.dataset import Dataset
from daskload.dataset.mixture import Mixture, checked_weights, near_one
from daskload.dataset.view import View

DATASET_SHIFT = 40  # within the stream, a row's id also says which dataset it is from

Weights = Callable[[slice], Array]  # of some rows, by their ranks in source order


@dataclass(frozen=True, slots=True)
class Chances:
    """The chances of a mixture's rows, with a mean of 1, and their sums by row group."""

    by_row: _RowChances
    by_group: Array
    drawn_bytes: Array  # in each group, by as many draws as it has rows
    digest: str

    @classmethod
    def of(cls, mixture: Mixture, weights: Any) -> Chances:
        views = mixture._views
        digest = hashlib.sha256()
        by_dataset = _weights_by_dataset(mixture, weights)
        mean = sum(map(summed, by_dataset, (view.n_rows for view in views))) / len(mixture)
        by_row = _RowChances.empty(views, is_by_dataset=weights is None)
        sums, sizes = [], []
        for number, (view, own) in enumerate(zip(views, by_dataset, strict=True)):
            chances = by_row.of_dataset(number)[: view.n_rows]
            for ranks in chunks_of(len(chances)):
                chances[ranks] = own(ranks) / mean
            of_rows = partial(by_row.at, number)
            for spread in view.row_set.spread(of_rows, np.float32):
                digest.update(spread.data)
            sums.append(view.group_sums(of_rows))
            sizes.append(view.group_bytes if weights is None else view.drawn_bytes(of_rows))
        return cls(by_row, np.concatenate(sums), np.concatenate(sizes), digest.hexdigest()[:16])

    def of_rows(self, ids: Array) -> Array:
        datasets, source_rows = np.divmod(ids, 1 << DATASET_SHIFT)
        return self.by_row.at(datasets, source_rows).astype(np.float64)


@dataclass(frozen=True, slots=True)
class _RowChances:
    """All datasets' chances in one array, so that a batch of many datasets takes one lookup."""

    chances: Array  # one for each of `rows`, or else one for each dataset
    starts: Array  # of each dataset's chances
    rows: RowSet | None  # in the datasets' sources, laid end to end
    source_starts: Array  # of each dataset's source, among those

    @classmethod
    def empty(cls, views: list[View], *, is_by_dataset: bool) -> _RowChances:
        starts = offsets_of([1 if is_by_dataset else view.n_rows for view in views])
        source_starts = offsets_of([view.segment.n_source_rows for view in views])
        rows = None
        if not is_by_dataset:
            sets = [view.row_set for view in views]
            rows = sets[0] if len(sets) == 1 else RowSet.joined(sets)
        return cls(np.zeros(starts[-1], np.float32), starts, rows, source_starts)

    def of_dataset(self, number: int) -> Array:
        return self.chances[self.starts[number] : self.starts[number + 1]]

    def at(self, datasets: Array | int, source_rows: Array) -> Array:
        """Looks up rows of one dataset, or each of its own."""
        if self.rows is None:
            return np.broadcast_to(self.chances[datasets], len(source_rows))
        return self.chances[self.rows.ranks(self.source_starts[datasets] + source_rows)]


def _weights_by_dataset(mixture: Mixture, weights: Any) -> list[Weights]:
    """Splits the weights by dataset, and scales each one's to sum to its share if it has one."""
    refuse_sorted_series("weights", weights, lambda: Dataset(mixture._views[0]).row_names)
    if weights is None:
        weights = np.broadcast_to(1.0, len(mixture))
    flat = checked_weights(weights, len(mixture), "row")
    by_dataset = np.split(flat, offsets_of([view.n_rows for view in mixture._views])[1:-1])
    if mixture._shares is None:
        greatest = flat.max()
        return [partial(_scaled, own, greatest, 1) for own in by_dataset]
    scaled: list[Weights] = []
    for own, share in zip(by_dataset, mixture._shares, strict=True):
        if share and not own.any():
            raise ValueError("A dataset has a share of the mixture, but no row with any weight.")
        unshared = partial(_scaled, own, own.max(initial=0))
        factor = share / summed(partial(unshared, 1), len(own)) if share else share
        scaled.append(partial(unshared, factor))
    return scaled


def _scaled(weights: Array, greatest: float, factor: float, ranks: slice) -> Array:
    return near_one(weights[ranks], greatest) * factor
