"""Highly variable genes by Seurat's method (Satija and others, 2015), as scanpy has it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from daskload.step_kinds.base import OWN_PASS, Step, float_values, with_values
from daskload.step_kinds.columns import KeepsFeatures
from daskload.step_kinds.statistics import Stats
from daskload.support.arguments import whole_number
from daskload.support.arrays import Array
from daskload.support.errors import InputError
from daskload.table.rows import Rows

_N_BINS = 20
_GREATEST_LOGARITHM = 300  # its power's square is still finite
_TAKE_LOGARITHMS = "Put steps.Normalize(total=1e4) and steps.Log1p() before it."


@dataclass(frozen=True, eq=False)
class HighlyVariable(KeepsFeatures):
    """Keep the `n` features that are most dispersed for their mean, in their own order.

    Put it after `Normalize` and `Log1p`. It picks what scanpy's `highly_variable_genes` does with
    `flavor="seurat"`. So without `by`, features that tie for the last place all stay.

    Args:
        n: How many to keep.
        by: A field of categories, such as the sample. Each of its values picks `n`, and those
            picked most often stay. It is scanpy's `batch_key`.
    """

    n: int
    by: str | None = None

    _needs = OWN_PASS

    def __post_init__(self) -> None:
        whole_number("n", self.n, minimum=1)
        if not isinstance(self.by, str | None):
            raise TypeError(f"by is a field's name, not {self.by!r:.80}.")

    def _fitted_on(self, groups: Sequence[Stats], names: Sequence[str] | None) -> Self:
        """`groups` are measured after `Expm1`: one for each value of `by`, or one in all."""
        greatest = np.log1p(np.max([stats.feature_max for stats in groups], axis=0))
        if greatest.max() > 1 and np.allclose(greatest, np.rint(greatest), rtol=0, atol=1e-9):
            logging.getLogger("daskload").warning(
                "%s takes logarithms, and these values look like counts. %s", self, _TAKE_LOGARITHMS
            )
        if self.by is None:
            return replace(self, state=_highest(_dispersions(groups[0], slice(None)), self.n))
        width = len(greatest)
        votes, scores = np.zeros(width, int), np.zeros((len(groups), width))
        for stats, of_group in zip(groups, scores, strict=True):
            if len(seen := np.flatnonzero(stats.feature_counts)):
                of_group[seen] = _dispersions(stats, seen)
                votes[seen] += _highest(of_group[seen], self.n)
        with np.errstate(invalid="ignore"):
            mean = np.nansum(scores, axis=0) / (~np.isnan(scores)).sum(axis=0)
        names = names if names and len(names) == width else list(map(str, range(width)))
        keep = np.zeros(width, bool)
        keep[np.lexsort((np.array(names), -mean, -votes))[: self.n]] = True
        return replace(self, state=keep)


@dataclass(frozen=True, eq=False)
class Expm1(Step):
    """Undoes `Log1p`, for the pass that fits `HighlyVariable`."""

    def _apply(self, rows: Rows) -> Rows:
        values = float_values(rows)
        if len(faulty := values[~(values < _GREATEST_LOGARITHM)]):
            raise InputError(
                f"HighlyVariable takes logarithms, and the data holds {faulty[0]}. "
                + _TAKE_LOGARITHMS
            )
        return with_values(rows, np.expm1(values, dtype=np.float64))


@np.errstate(divide="ignore", invalid="ignore")
def _dispersions(stats: Stats, features: Array | slice) -> Array:
    """Each one's log dispersion, as a z-score among those of a like mean; NaN if it is constant."""
    means = stats.feature_sums[features] / stats.n_rows
    variances = stats.feature_variances[features] * stats.n_rows / max(stats.n_rows - 1, 1)
    dispersions, levels = np.log(variances / means), np.log1p(means)
    edges = np.linspace(levels.min(), levels.max(), _N_BINS + 1)[1:-1]
    bins, scores = np.searchsorted(edges, levels), np.full(len(means), np.nan)
    for number in range(_N_BINS):
        alike = dispersions[is_inside := (bins == number) & np.isfinite(dispersions)]
        if len(alike) == 1:
            scores[is_inside] = 1
        elif len(alike) and np.ptp(alike):
            scores[is_inside] = (alike - alike.mean()) / alike.std(ddof=1)
    return scores


def _highest(scores: Array, n: int) -> Array:
    best = np.sort(scores[~np.isnan(scores)])[-n:]
    return np.asarray(scores >= best.min(initial=np.inf))
