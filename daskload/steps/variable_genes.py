"""Picks highly variable genes as scanpy does.

The first method of Seurat (Satija and others, 2015) is here, and its third in `seurat_v3.py`. Both
rank genes by their mean and variance within each sample. An atlas has hundreds of samples, so a
gene's totals take three numbers here, and not the eight of `Stats`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal, Self

import numpy as np

from daskload.core.arguments import field_names, whole_number
from daskload.core.arrays import Array
from daskload.core.builtin_fields import features_of
from daskload.core.errors import InputError
from daskload.core.jit import kernel, u64
from daskload.core.meaning import Axis
from daskload.core.rows import Rows
from daskload.steps.base import OPTIONAL, OWN_PASS, Step, float_values
from daskload.steps.columns import KeepsFeatures
from daskload.steps.passes import Passes, Samples
from daskload.steps.serialization import storable
from daskload.steps.seurat_v3 import most_variable
from daskload.steps.statistics import require_measurable
from daskload.steps.value_step import ChangesValues

TAKE_LOGARITHMS = "Put steps.Normalize(total=1e4) and steps.Log1p() before it."

_GREATEST_LOGARITHM = 64  # of a count, even to the base 2
# Of a gene's nonzero values, with the logarithm undone. Welford's method keeps the last two.
_COUNT, _MEAN, _DEVIATIONS = range(3)
# Of a sample's rows, and of its values as they came.
_N_ROWS, _N_FRACTIONS, _N_ABOVE_ONE = range(3)

_N_BINS = 20


@storable
@dataclass(frozen=True, eq=False, repr=False)
class HighlyVariable(KeepsFeatures):
    """Keep the `n` features that vary most for their mean, in their own order.

    It picks what scanpy's `highly_variable_genes` does with the same `flavor`.

    Args:
        n: How many to keep.
        by: A field of categories, such as the sample, or a list of fields. Each sample ranks the
            features by itself, and the ranks are then combined. It is scanpy's `batch_key`.
        flavor: "seurat" takes logarithms, so put it after `Normalize` and `Log1p`. Without `by`,
            features that tie for the last place all stay. "seurat_v3" ranks the stored counts,
            even if steps such as `Log1p` come before it, and needs scikit-misc. Each refuses
            the other kind of values. Where scanpy cannot fit its curve to a small sample,
            "seurat_v3" widens the span to 0.5, and then to 1.
    """

    n: int
    by: str | Sequence[str] | None = None
    flavor: Literal["seurat", "seurat_v3"] = field(
        default="seurat", kw_only=True, metadata=OPTIONAL
    )

    _needs = OWN_PASS

    def __post_init__(self) -> None:
        whole_number("n", self.n, minimum=1)
        if self.flavor not in ("seurat", "seurat_v3"):
            raise ValueError(f'flavor is "seurat" or "seurat_v3", not {self.flavor!r:.80}.')
        if not isinstance(self.by, str | None):
            object.__setattr__(self, "by", self._by)

    @property
    def _by(self) -> list[str]:
        return [] if self.by is None else field_names("by", self.by)

    def _measured_after(self, earlier: list[Step]) -> list[Step]:
        earlier = super()._measured_after(earlier)
        if self.flavor == "seurat":
            return earlier
        # Cells are normalised over all genes, so that comes first even where counts are ranked.
        return [step for step in earlier if not isinstance(step, ChangesValues)]

    def _fitted_in(self, passes: Passes, features: Axis) -> Self:
        if self.flavor == "seurat_v3":
            return replace(self, state=most_variable(passes(self._by), self.n))
        names = features.names
        others = chain.from_iterable(map(self._expression, passes(self._by)))
        first = next(others)
        if self.by is None:
            return replace(self, state=_highest(_dispersions(first, slice(None)), self.n))
        width = len(first.genes)
        votes, score_sums, n_scores = np.zeros((3, width))
        for sample in chain([first], others):
            scores = np.zeros(width)
            genes = sample.expressed
            if len(genes):
                scores[genes] = _dispersions(sample, genes)
                votes[genes] += _highest(scores[genes], self.n)
            score_sums += np.nan_to_num(scores)
            n_scores += ~np.isnan(scores)
        with np.errstate(invalid="ignore"):
            mean = score_sums / n_scores
        names = names if names and len(names) == width else list(map(str, range(width)))
        keep = np.zeros(width, bool)
        keep[np.lexsort((np.array(list(names)), -mean, -votes))[: self.n]] = True
        return replace(self, state=keep)

    def _expression(self, samples: Samples) -> Iterator[Expression]:
        totals = samples.add_up(ExpressionTotals, 24)
        for number in np.flatnonzero(totals.tallies[:, _N_ROWS]).tolist():
            # Copies, or the one that the caller still holds would keep all of this round's totals.
            sample = Expression(totals.tallies[number].copy(), totals.genes[number].copy())
            if sample.holds_counts:
                raise InputError(
                    f"{self} takes logarithms, and every value in {samples.name(number)} is a "
                    f'whole number, as counts are. {TAKE_LOGARITHMS} Or pass flavor="seurat_v3".'
                )
            yield sample


@np.errstate(divide="ignore", invalid="ignore")
def _dispersions(sample: Expression, features: Array | slice) -> Array:
    """Scores each gene's log dispersion against genes of a like mean; NaN if it is constant."""
    means, variances = (each[features] for each in sample.means_and_variances())
    dispersions = np.log(variances / means)
    levels = np.log1p(means)
    edges = np.linspace(levels.min(), levels.max(), _N_BINS + 1)[1:-1]
    bins = np.searchsorted(edges, levels)
    scores = np.full(len(means), np.nan)
    for number in range(_N_BINS):
        is_inside = (bins == number) & np.isfinite(dispersions)
        alike = dispersions[is_inside]
        if len(alike) == 1:
            scores[is_inside] = 1
        elif len(alike) and np.ptp(alike):
            scores[is_inside] = (alike - alike.mean()) / alike.std(ddof=1)
    return scores


def _highest(scores: Array, n: int) -> Array:
    """Marks the `n` highest scores, and any that tie with the last."""
    best = np.sort(scores[~np.isnan(scores)])[-n:]
    return np.asarray(scores >= best.min(initial=np.inf))


@dataclass(frozen=True, slots=True)
class Expression:
    """The totals of one sample."""

    tallies: Array
    genes: Array  # (genes, 3)

    @property
    def n_rows(self) -> int:
        return int(self.tallies[_N_ROWS])

    @property
    def holds_counts(self) -> bool:
        """Whether every value is a whole number. Ones alone rank the same in either form."""
        return bool(self.tallies[_N_ABOVE_ONE] and not self.tallies[_N_FRACTIONS])

    @property
    def expressed(self) -> Array:
        """The genes that are nonzero in any row."""
        return np.flatnonzero(self.genes[:, _COUNT])

    def means_and_variances(self) -> tuple[Array, Array]:
        """Computes each gene's mean and unbiased variance, counting its zeros."""
        n_nonzero, mean, deviations = self.genes.T
        n_zeros = self.n_rows - n_nonzero
        all_deviations = deviations + mean**2 * n_nonzero * n_zeros / self.n_rows
        return mean * n_nonzero / self.n_rows, all_deviations / max(self.n_rows - 1, 1)


class ExpressionTotals:
    """Adds up rows of logarithms, for several samples at once."""

    def __init__(self, n_samples: int, n_genes: int) -> None:
        require_measurable(n_genes)
        self.tallies = np.zeros((n_samples, 3), np.int64)
        self.genes = np.zeros((n_samples, n_genes, 3))

    def add(self, rows: Rows, samples: Array) -> None:
        """Adds some rows. `samples` has the number of each row's sample, from 0."""
        features = features_of(rows)
        logarithms = np.require(float_values(rows), requirements="A")
        faulty = logarithms[~(logarithms < _GREATEST_LOGARITHM)]
        if len(faulty):
            raise InputError(
                f"HighlyVariable takes logarithms, and the data holds {faulty[0]}. "
                + TAKE_LOGARITHMS
            )
        values = np.expm1(logarithms, dtype=np.float64)
        _add_rows(
            features.offsets,
            features.indices,
            logarithms,
            values,
            samples,
            self.tallies,
            self.genes,
        )

    def merge(self, other: ExpressionTotals) -> None:
        self.tallies += other.tallies
        for ours, theirs in zip(self.genes.swapaxes(1, 2), other.genes.swapaxes(1, 2), strict=True):
            gap = theirs[_MEAN] - ours[_MEAN]
            share = theirs[_COUNT] / np.maximum(ours[_COUNT] + theirs[_COUNT], 1)
            ours[_DEVIATIONS] += theirs[_DEVIATIONS] + gap**2 * ours[_COUNT] * share
            ours[_MEAN] += gap * share
            ours[_COUNT] += theirs[_COUNT]


@kernel
def _add_rows(
    offsets: Array,
    indices: Array,
    logarithms: Array,
    values: Array,
    samples: Array,
    tallies: Array,
    genes: Array,
) -> None:
    for row in range(len(samples)):
        tally, of_sample = tallies[samples[row]], genes[samples[row]]
        tally[_N_ROWS] += 1
        for i in range(offsets[row], offsets[row + 1]):
            logarithm, value = logarithms[u64(i)], values[u64(i)]
            tally[_N_FRACTIONS] += logarithm != np.floor(logarithm)
            tally[_N_ABOVE_ONE] += logarithm > 1
            if value != 0:
                gene = of_sample[u64(indices[u64(i)])]
                gene[_COUNT] += 1
                gap = value - gene[_MEAN]
                gene[_MEAN] += gap / gene[_COUNT]
                gene[_DEVIATIONS] += gap * (value - gene[_MEAN])
