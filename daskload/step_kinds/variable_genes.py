"""Highly variable genes by Seurat's method (Satija and others, 2015), as scanpy has it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np

from daskload.step_kinds.base import OWN_PASS
from daskload.step_kinds.columns import KeepsFeatures
from daskload.step_kinds.expression import TAKE_LOGARITHMS, Expression
from daskload.support.arguments import whole_number
from daskload.support.arrays import Array
from daskload.support.errors import InputError

_N_BINS = 20


@dataclass(frozen=True, eq=False)
class HighlyVariable(KeepsFeatures):
    """Keep the `n` features that are most dispersed for their mean, in their own order.

    Put it after `Normalize` and `Log1p`: it refuses counts. It picks what scanpy's
    `highly_variable_genes` does with `flavor="seurat"`. So without `by`, features that tie for the
    last place all stay.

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

    def _fitted_on(self, samples: Iterable[Expression], names: Sequence[str] | None) -> Self:
        """`samples` has one for each value of `by`, or one in all. There may be thousands."""
        others = map(self._checked, samples)
        first = next(others)
        if self.by is None:
            return replace(self, state=_highest(_dispersions(first, slice(None)), self.n))
        width = len(first.genes)
        votes, score_sums, n_scores = np.zeros((3, width))
        for sample in chain([first], others):
            scores, genes = np.zeros(width), sample.expressed
            if len(genes):
                scores[genes] = _dispersions(sample, genes)
                votes[genes] += _highest(scores[genes], self.n)
            score_sums += np.nan_to_num(scores)
            n_scores += ~np.isnan(scores)
        with np.errstate(invalid="ignore"):
            mean = score_sums / n_scores
        names = names if names and len(names) == width else list(map(str, range(width)))
        keep = np.zeros(width, bool)
        keep[np.lexsort((np.array(names), -mean, -votes))[: self.n]] = True
        return replace(self, state=keep)

    def _checked(self, sample: Expression) -> Expression:
        if sample.holds_counts:
            where = "" if self.by is None else f" in the rows of one {self.by!r}"
            raise InputError(
                f"{self} takes logarithms, and every value{where} is a whole number, as counts "
                f"are. {TAKE_LOGARITHMS}"
            )
        return sample


@np.errstate(divide="ignore", invalid="ignore")
def _dispersions(sample: Expression, features: Array | slice) -> Array:
    """Each one's log dispersion, as a z-score among those of a like mean; NaN if it is constant."""
    means, variances = (each[features] for each in sample.means_and_variances())
    dispersions, levels = np.log(variances / means), np.log1p(means)
    edges = np.linspace(levels.min(), levels.max(), _N_BINS + 1)[1:-1]
    bins, scores = np.searchsorted(edges, levels), np.full(len(means), np.nan)
    for number in range(_N_BINS):
        is_inside = (bins == number) & np.isfinite(dispersions)
        alike = dispersions[is_inside]
        if len(alike) == 1:
            scores[is_inside] = 1
        elif len(alike) and np.ptp(alike):
            scores[is_inside] = (alike - alike.mean()) / alike.std(ddof=1)
    return scores


def _highest(scores: Array, n: int) -> Array:
    best = np.sort(scores[~np.isnan(scores)])[-n:]
    return np.asarray(scores >= best.min(initial=np.inf))
