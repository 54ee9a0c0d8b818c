"""Measures what `HighlyVariable` ranks genes by: their mean and variance within each sample.

An atlas has hundreds of samples, so a gene takes three numbers here, and not the eight of `Stats`.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskload.kernels.jit import kernel, u64
from daskload.segments.builtin import features_of
from daskload.step_kinds.base import float_values
from daskload.step_kinds.statistics import require_measurable
from daskload.support.arrays import Array
from daskload.support.errors import InputError
from daskload.table.rows import Rows

TAKE_LOGARITHMS = "Put steps.Normalize(total=1e4) and steps.Log1p() before it."

_GREATEST_LOGARITHM = 64  # of a count, even to the base 2
# Of a gene's nonzero values, with the logarithm undone. Welford's method keeps the last two.
_COUNT, _MEAN, _DEVIATIONS = range(3)
# Of a sample's rows, and of its values as they came.
_N_ROWS, _N_FRACTIONS, _N_ABOVE_ONE = range(3)


@dataclass(frozen=True, slots=True)
class Expression:
    """The totals of one sample, or of some of its rows."""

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
        """Of each gene, with its zeros. The variance is the unbiased one."""
        n_nonzero, mean, deviations = self.genes.T
        n_zeros = self.n_rows - n_nonzero
        all_deviations = deviations + mean**2 * n_nonzero * n_zeros / self.n_rows
        return mean * n_nonzero / self.n_rows, all_deviations / max(self.n_rows - 1, 1)

    def merged(self, other: Expression) -> Expression:
        ours, theirs = self.genes.T, other.genes.T
        genes = ours + theirs
        gap = theirs[_MEAN] - ours[_MEAN]
        share = theirs[_COUNT] / np.maximum(genes[_COUNT], 1)
        genes[_MEAN] = ours[_MEAN] + gap * share
        genes[_DEVIATIONS] += gap**2 * ours[_COUNT] * share
        return Expression(self.tallies + other.tallies, genes.T)


class ExpressionTotals:
    """Adds up rows of logarithms, for several samples at once."""

    def __init__(self, n_samples: int, n_genes: int) -> None:
        require_measurable(n_genes)
        self._tallies = np.zeros((n_samples, 3), np.int64)
        self._genes = np.zeros((n_samples, n_genes, 3))

    def add(self, rows: Rows, samples: Array) -> None:
        """`samples` has each row's, from 0."""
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
            self._tallies,
            self._genes,
        )

    def by_sample(self) -> dict[int, Expression]:
        """For those that have any row."""
        samples = np.flatnonzero(self._tallies[:, _N_ROWS]).tolist()
        return {n: Expression(self._tallies[n], self._genes[n]) for n in samples}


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
