"""Ranks genes by the variance of their standardised counts (Stuart and others, 2019).

A first pass finds each gene's mean and variance in each sample. A curve through those gives the
variance that is usual for a mean. A second pass finds the counts that are so far above it that they
are clipped. Both add up whole numbers, which is exact: genes with the same counts tie, whatever the
order of the rows.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from daskload.core.arrays import Array
from daskload.core.builtin_fields import features_of
from daskload.core.counts import CHOOSE_COUNTS
from daskload.core.errors import InputError
from daskload.core.jit import kernel, u64
from daskload.core.libraries import library
from daskload.core.rows import Rows
from daskload.steps.base import float_values
from daskload.steps.passes import Samples
from daskload.steps.statistics import require_measurable

# The share of the genes that each point of the curve is fitted on. The first is scanpy's. In a
# small sample too many genes share a mean for that, and scanpy fails; here the next is tried.
_SPANS = 0.3, 0.5, 1.0
_FEWEST_GENES = 14  # so that the first share outnumbers a parabola's three coefficients
_SUM, _SQUARES = range(2)

logger = logging.getLogger("daskload")


def most_variable(rounds: Iterable[Samples], n: int) -> Array:
    """Marks the `n` genes whose median rank is best, over the samples that have them in their `n`.

    Of two with the same, the one that more samples have comes first.
    """
    loess = library("skmisc.loess", 'flavor="seurat_v3" works', package="scikit-misc").loess
    best, too_small, width = [], [], 0
    for samples in rounds:
        for number, scores in _scores(samples, loess):
            if scores is None:
                too_small.append(samples.name(number))
            else:
                # Not a stable sort, but scanpy's, so that genes which tie fall as they do there.
                best.append(np.argsort(-scores)[:n].copy())
                width = len(scores)
    if not best:
        raise InputError(
            f'flavor="seurat_v3" fits a curve to the genes\' means and variances, and '
            f"{too_small[0]} have too few that differ. Give it more cells and genes, or use "
            'flavor="seurat".'
        )
    if too_small:
        logger.warning(
            "%s sample(s) have too few cells to rank genes, and have no say in the choice: %.300s.",
            f"{len(too_small):,}",
            "; ".join(too_small),
        )
    medians, votes = _median_ranks(np.array(best), width)
    keep = np.zeros(width, bool)
    keep[np.lexsort((-votes, medians))[:n]] = True
    return keep


def _scores(samples: Samples, loess: Any) -> Iterator[tuple[int, Array | None]]:
    """Yields each sample's standardised variances, or None if no curve fits its genes."""
    counts = samples.add_up(_CountTotals, 16)
    _require_counts(counts, samples)
    n_rows = np.maximum(counts.n_rows, 1)[:, None]
    sums, squares = counts.genes[..., _SUM], counts.genes[..., _SQUARES]
    means = sums / n_rows
    variances = (squares / n_rows - means**2) * (n_rows / np.maximum(n_rows - 1, 1))
    usual = np.array(
        [_usual_deviations(*each, loess) for each in zip(means, variances, strict=True)]
    )
    del variances
    limits = usual * np.sqrt(n_rows) + means
    excess = samples.add_up(partial(_ExcessTotals, limits), 24).genes
    for number in np.flatnonzero(counts.n_rows).tolist():
        if np.isnan(usual[number]).any():
            yield number, None
            continue
        n, mean, limit = counts.n_rows[number], means[number], limits[number]
        their_sum, their_squares, n_clipped = excess[number].T
        clipped_sum = sums[number] - their_sum + n_clipped * limit
        clipped_squares = squares[number] - their_squares + n_clipped * limit**2
        deviations = n * mean**2 + clipped_squares - 2 * clipped_sum * mean
        yield number, (1 / ((n - 1) * usual[number] ** 2)) * deviations


def _usual_deviations(means: Array, variances: Array, loess: Any) -> Array:
    """Gives the standard deviation that is usual for each gene's mean; NaN if no curve fits."""
    varies = variances > 0
    x, y = np.log10(means[varies]), np.log10(variances[varies])
    logarithms = np.zeros(len(means))
    for span in _SPANS if len(x) >= _FEWEST_GENES else ():
        curve = loess(x, y, span=span, degree=2)
        with suppress(ValueError):
            curve.fit()
            logarithms[varies] = curve.outputs.fitted_values
            return np.asarray(np.sqrt(10**logarithms))
    return np.full(len(means), np.nan)


def _median_ranks(best: Array, n_genes: int) -> tuple[Array, Array]:
    """Finds each gene's median place in the rows of `best`, and how many rows have it."""
    genes = best.T.ravel()  # by rank, which the stable sort keeps within each gene
    ranks = np.argsort(genes, kind="stable") // len(best)
    votes = np.bincount(genes, minlength=n_genes)
    chosen = np.flatnonzero(votes)
    firsts = (np.cumsum(votes) - votes)[chosen]
    medians = np.full(n_genes, np.inf)
    lower, upper = firsts + (votes[chosen] - 1) // 2, firsts + votes[chosen] // 2
    medians[chosen] = (ranks[lower] + ranks[upper]) / 2
    return medians, votes


def _require_counts(totals: _CountTotals, samples: Samples) -> None:
    for number in np.flatnonzero(totals.faulty_rows >= 0)[:1].tolist():
        row_id = int(totals.faulty_rows[number])
        raise InputError(
            f'flavor="seurat_v3" takes counts, and {samples.name(number)} hold other values, such '
            f"as {totals.faulty_values[number]:.4g} in row {row_id}, which is of "
            f'{samples.source_of(row_id)}. {CHOOSE_COUNTS}; or use flavor="seurat" on logarithms.'
        )


class _CountTotals:
    """Each sample's rows, its genes' sums and sums of squares, and a value that is no count."""

    def __init__(self, n_samples: int, n_genes: int) -> None:
        require_measurable(n_genes)
        self.n_rows = np.zeros(n_samples, np.int64)
        self.genes = np.zeros((n_samples, n_genes, 2))
        self.faulty_rows = np.full(n_samples, -1)
        self.faulty_values = np.zeros(n_samples)

    def add(self, rows: Rows, samples: Array) -> None:
        features = features_of(rows)
        values = np.require(float_values(rows), requirements="A")
        self.n_rows += np.bincount(samples, minlength=len(self.n_rows))
        entry = _add_counts(features.offsets, features.indices, values, samples, self.genes)
        if entry >= 0:
            row = np.searchsorted(features.offsets, entry, "right") - 1
            self.faulty_rows[samples[row]] = rows.ids[row]
            self.faulty_values[samples[row]] = values[entry]

    def merge(self, other: _CountTotals) -> None:
        self.n_rows += other.n_rows
        self.genes += other.genes
        is_faulty = other.faulty_rows >= 0
        self.faulty_rows[is_faulty] = other.faulty_rows[is_faulty]
        self.faulty_values[is_faulty] = other.faulty_values[is_faulty]


class _ExcessTotals:
    """The sum, sum of squares and number of the counts above each sample's limit for a gene."""

    def __init__(self, limits: Array, n_samples: int, n_genes: int) -> None:
        self._limits = limits
        self.genes = np.zeros((n_samples, n_genes, 3))

    def add(self, rows: Rows, samples: Array) -> None:
        features = features_of(rows)
        values = np.require(float_values(rows), requirements="A")
        _add_excess(features.offsets, features.indices, values, samples, self._limits, self.genes)

    def merge(self, other: _ExcessTotals) -> None:
        self.genes += other.genes


@kernel
def _add_counts(offsets: Array, indices: Array, values: Array, samples: Array, genes: Array) -> int:
    """Returns the place of a value that is no count, or -1."""
    faulty = -1
    for row in range(len(samples)):
        of_sample = genes[samples[row]]
        for i in range(offsets[row], offsets[row + 1]):
            value, gene = np.float64(values[u64(i)]), u64(indices[u64(i)])
            if not (0 <= value < np.inf and value == np.floor(value)):
                faulty = i
            of_sample[gene, _SUM] += value
            of_sample[gene, _SQUARES] += value * value
    return faulty


@kernel
def _add_excess(
    offsets: Array, indices: Array, values: Array, samples: Array, limits: Array, genes: Array
) -> None:
    for row in range(len(samples)):
        its_limits, of_sample = limits[samples[row]], genes[samples[row]]
        for i in range(offsets[row], offsets[row + 1]):
            value, gene = np.float64(values[u64(i)]), u64(indices[u64(i)])
            if value > its_limits[gene]:
                of_sample[gene, _SUM] += value
                of_sample[gene, _SQUARES] += value * value
                of_sample[gene, 2] += 1
