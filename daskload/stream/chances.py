"""How many times likelier each row is to be drawn than under uniform draws.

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

from daskload.dataset.mixture import Mixture, checked_weights, near_one
from daskload.support.arrays import Array, chunks_of, offsets_of, summed
from daskload.table.row_set import RowSet

DATASET_SHIFT = 40  # within the stream, a row's id also says which dataset it is from

Weights = Callable[[slice], Array]  # of some rows, by their ranks in source order


@dataclass(frozen=True, slots=True)
class Chances:
    by_dataset: list[_RowChances]
    by_group: Array
    drawn_bytes: Array  # in each group, by as many draws as it has rows
    digest: str

    @classmethod
    def of(cls, mixture: Mixture, weights: Any) -> Chances:
        views, digest = mixture._views, hashlib.sha256()
        parts = _weights_by_dataset(mixture, weights)
        mean = sum(map(summed, parts, (view.n_rows for view in views))) / len(mixture)
        by_dataset = []
        for view, part in zip(views, parts, strict=True):
            chances = np.empty(min(view.n_rows, 1) if weights is None else view.n_rows, np.float32)
            for ranks in chunks_of(len(chances)):
                chances[ranks] = part(ranks) / mean
            by_dataset.append(_RowChances(view.row_set, chances))
            for spread in view.row_set.spread(by_dataset[-1].of_rows, np.float32):
                digest.update(spread.data)
        sums = [view.group_sums(each.of_rows) for view, each in zip(views, by_dataset, strict=True)]
        pairs = zip(views, by_dataset, strict=True)
        sizes = [v.group_bytes if weights is None else v.drawn_bytes(c.of_rows) for v, c in pairs]
        return cls(by_dataset, np.concatenate(sums), np.concatenate(sizes), digest.hexdigest()[:16])

    def of_rows(self, ids: Array) -> Array:
        chances = np.empty(len(ids))
        for number, dataset in enumerate(self.by_dataset):
            is_its = ids >> DATASET_SHIFT == number
            chances[is_its] = dataset.of_rows(ids[is_its] - (number << DATASET_SHIFT))
        return chances


@dataclass(frozen=True, slots=True)
class _RowChances:
    row_set: RowSet
    chances: Array  # by rank, or one for all

    def of_rows(self, source_rows: Array) -> Array:
        if len(self.chances) == 1:
            return np.broadcast_to(self.chances, len(source_rows))
        return self.chances[self.row_set.ranks(source_rows)]


def _weights_by_dataset(mixture: Mixture, weights: Any) -> list[Weights]:
    """Each dataset's, scaled to sum to its share if it has one."""
    if weights is None:
        flat = np.broadcast_to(1.0, len(mixture))
    flat = checked_weights(flat if weights is None else weights, len(mixture), "row")
    parts = np.split(flat, offsets_of([view.n_rows for view in mixture._views])[1:-1])
    if mixture._shares is None:
        return [partial(_scaled, part, greatest, 1) for greatest in [flat.max()] for part in parts]
    scaled: list[Weights] = []
    for part, share in zip(parts, mixture._shares, strict=True):
        if share and not part.any():
            raise ValueError("A dataset has a share of the mixture, but no row with any weight.")
        unshared = partial(_scaled, part, part.max(initial=0))
        scaled.append(partial(unshared, share and share / summed(partial(unshared, 1), len(part))))
    return scaled


def _scaled(weights: Array, greatest: float, factor: float, ranks: slice) -> Array:
    return near_one(weights[ranks], greatest) * factor
