"""Adds up statistics of rows in one pass, and puts them in words."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from daskload.core.arrays import Array, pooled
from daskload.core.builtin_fields import features_of, labels_of
from daskload.core.display import card
from daskload.core.errors import DaskloadError
from daskload.core.jit import kernel, u64
from daskload.core.rows import Rows

_IMBALANCE = 50  # the commonest label's rows, over the rarest's

MAX_COLUMNS = 2**26
# A feature's totals fill one cache line. The mean and the squared deviations are those of its
# finite nonzero values, kept by Welford's method: squares less the squared sum would cancel.
_FINITE, _NON_FINITE, _SUM, _SQUARES, _MIN, _MAX, _MEAN, _DEVIATIONS = range(8)


@dataclass(frozen=True, eq=False, repr=False)
class Stats:
    """Totals over a dataset's rows. Sums and extremes leave out NaN and infinite values.

    Attributes:
        n_rows: The rows counted.
        label_counts: For each label, the rows in which it is positive; None without labels.
        row_length_counts: Item `n` is the number of rows that have `n` nonzero features.
        n_unlabelled_rows: The rows without a positive label.
    """

    n_rows: int
    label_counts: Array | None
    row_length_counts: Array
    n_unlabelled_rows: int
    _totals: Array

    def __repr__(self) -> str:
        return f"<Stats of {self.n_rows:,} rows and {len(self._totals):,} features>"

    def _repr_html_(self) -> str:
        warnings = {str(number): text for number, text in enumerate(warnings_of(self), 1)}
        return card("daskload.Stats", facts_of(self), {"Warnings": warnings})

    @property
    def feature_counts(self) -> Array:
        """For each feature, the rows in which it is not zero."""
        return self._totals[:, _FINITE].astype(np.int64) + self.feature_non_finite

    @property
    def feature_non_finite(self) -> Array:
        """For each feature, how many of its values are NaN or infinite."""
        return self._totals[:, _NON_FINITE].astype(np.int64)

    @property
    def feature_sums(self) -> Array:
        """For each feature, the sum of its values."""
        return self._totals[:, _SUM].copy()

    @property
    def feature_squares(self) -> Array:
        """For each feature, the sum of its squared values."""
        return self._totals[:, _SQUARES].copy()

    @property
    def feature_min(self) -> Array:
        """For each feature, its least value. A row that lacks the feature counts as 0."""
        return self._extreme(_MIN, np.minimum)

    @property
    def feature_max(self) -> Array:
        """For each feature, its greatest value. A row that lacks the feature counts as 0."""
        return self._extreme(_MAX, np.maximum)

    @property
    def feature_variances(self) -> Array:
        """For each feature, its variance. A row that lacks the feature counts as 0."""
        n_nonzero, mean, deviations = self._totals[:, [_FINITE, _MEAN, _DEVIATIONS]].T
        n = np.maximum(self.n_rows - self.feature_non_finite, 1)
        return np.asarray((deviations + mean**2 * n_nonzero * (n - n_nonzero) / n) / n)

    @property
    def n_empty_rows(self) -> int:
        """The number of rows without a nonzero feature."""
        return int(self.row_length_counts[0])

    @property
    def n_non_finite(self) -> int:
        """The number of values that are NaN or infinite."""
        return int(self.feature_non_finite.sum())

    def row_length_quantiles(self, quantiles: ArrayLike = (0, 0.25, 0.5, 0.75, 1)) -> Array:
        """Quantiles of the number of nonzero features in a row.

        Args:
            quantiles: Shares from 0 to 1. Each gives the least length that at least that share of
                the rows do not exceed.
        """
        shares = np.asarray(quantiles)
        if shares.dtype.kind not in "iuf" or not np.all(np.abs(shares - 0.5) <= 0.5):
            raise ValueError(f"Quantiles lie from 0 to 1, unlike {quantiles!r}.")
        wanted = np.maximum(shares * self.n_rows, min(self.n_rows, 1))
        return np.asarray(np.searchsorted(np.cumsum(self.row_length_counts), wanted))

    def _extreme(self, field: int, better: Any) -> Array:
        seen = self._totals[:, field]
        has_zeros = self.feature_counts < self.n_rows
        return np.where(has_zeros | np.isinf(seen), better(seen, 0), seen)


def require_measurable(n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise DaskloadError(
            f"Statistics are kept for up to {MAX_COLUMNS:,} columns, and this data has "
            f"{n_columns:,}. Narrow it first, with steps.HashFeatures."
        )


def no_stats(n_features: int, n_labels: int | None) -> Stats:
    """Makes the statistics of no rows, to which `with_rows` adds."""
    require_measurable(max(n_features, n_labels or 0))
    totals = np.zeros((n_features, 8))
    totals[:, _MIN], totals[:, _MAX] = np.inf, -np.inf
    labels = None if n_labels is None else np.zeros(n_labels, np.int64)
    return Stats(0, labels, np.zeros(1, np.int64), 0, totals)


def with_rows(stats: Stats, rows: Rows) -> Stats:
    """Adds some rows. `stats` is used up: its arrays become the result's."""
    features = features_of(rows).with_values()
    lengths = np.empty(len(rows), np.int64)
    assert features.values is not None
    values = np.require(features.values, requirements="A")
    _add_features(features.offsets, features.indices, values, stats._totals, lengths)
    n_labelled = 0
    labels = labels_of(rows)
    if labels and stats.label_counts is not None:
        positive = labels.to_scipy() > 0
        np.add.at(stats.label_counts, positive.indices, 1)
        n_labelled = int(np.count_nonzero(np.diff(positive.indptr)))
    return replace(
        stats,
        n_rows=stats.n_rows + len(rows),
        row_length_counts=_padded_sum(stats.row_length_counts, np.bincount(lengths)),
        n_unlabelled_rows=stats.n_unlabelled_rows + len(rows) - n_labelled,
    )


@np.errstate(over="ignore", invalid="ignore")
def of_table(table: Array) -> Stats:
    """Computes the per-feature totals of a dense table."""
    n_rows, width = table.shape
    stats = no_stats(width, None)
    totals = stats._totals.T
    # A row for each column, so that NumPy sums in pairs.
    values, terms = pooled(2 * table.size, np.float64).reshape(2, width, n_rows)
    values[:] = table.T
    _count_and_bound(values, stats._totals)
    is_counted = values != 0
    totals[_SUM], totals[_SQUARES] = values.sum(axis=1), np.square(values, out=terms).sum(axis=1)
    n_counted = np.maximum(totals[_FINITE], 1)
    rough_mean = totals[_SUM] / n_counted
    _subtract(rough_mean, is_counted, values)
    error = values.sum(axis=1) / n_counted  # what rounding took from a large sum
    totals[_MEAN] = rough_mean + error
    _subtract(error, is_counted, values)
    totals[_DEVIATIONS] = np.square(values, out=terms).sum(axis=1)
    return replace(stats, n_rows=n_rows)


def means_of(stats: Stats) -> Array:
    """Computes each feature's mean. A row that lacks the feature counts as 0."""
    n_values = np.maximum(stats.n_rows - stats.feature_non_finite, 1)
    return np.asarray(stats._totals[:, _MEAN] * (stats._totals[:, _FINITE] / n_values))


def merged(left: Stats, right: Stats) -> Stats:
    """Combines the statistics of two sets of rows."""
    a, b = left._totals.T, right._totals.T
    totals = a + b
    gap = b[_MEAN] - a[_MEAN]
    share = b[_FINITE] / np.maximum(totals[_FINITE], 1)
    totals[_MIN], totals[_MAX] = np.minimum(a[_MIN], b[_MIN]), np.maximum(a[_MAX], b[_MAX])
    totals[_MEAN] = a[_MEAN] + gap * share
    totals[_DEVIATIONS] += gap**2 * a[_FINITE] * share
    return Stats(
        left.n_rows + right.n_rows,
        None if left.label_counts is None else left.label_counts + right.label_counts,
        _padded_sum(left.row_length_counts, right.row_length_counts),
        left.n_unlabelled_rows + right.n_unlabelled_rows,
        totals.T,
    )


def of_features(stats: Stats, columns: Array) -> Stats:
    """Works out the per-feature totals after keeping only these features."""
    return replace(stats, _totals=stats._totals[columns])


def of_scaled(stats: Stats, factors: Array) -> Stats:
    """Works out the per-feature totals after multiplying each feature by its positive factor."""
    powers = np.array([0, 0, 1, 2, 1, 1, 1, 2])  # of the factor, for each of a feature's totals
    return replace(stats, _totals=stats._totals * factors[:, None] ** powers)


def facts_of(stats: Stats) -> dict[str, str]:
    """Sums the statistics up in words, for the report and a notebook."""
    least, median, greatest = stats.row_length_quantiles([0, 0.5, 1])
    facts = {
        "rows": f"{stats.n_rows:,}",
        "features": f"{len(stats.feature_counts):,}",
        "nonzero values": f"{stats.feature_counts.sum():,}",
        "features a row": f"median {median:,} ({least:,} to {greatest:,})",
        "labels": "none" if stats.label_counts is None else f"{len(stats.label_counts):,}",
    }
    counts = stats.label_counts
    if counts is not None and len(counts):
        median_count = f"{np.median(counts):,.1f}".removesuffix(".0")
        facts["labels a row"] = f"mean {counts.sum() / max(stats.n_rows, 1):,.2f}"
        facts["rows a label"] = f"median {median_count} ({counts.min():,} to {counts.max():,})"
    return facts


def warnings_of(stats: Stats) -> list[str]:
    """Lists what in the data is likely to harm training."""
    labels = np.empty(0, int) if stats.label_counts is None else stats.label_counts
    counts = {
        "Values that are NaN or infinite, which will make the loss NaN": stats.n_non_finite,
        "Labels never seen, which cannot be learned": (labels == 0).sum(),
        "Labels seen once, which cannot be both trained on and tested": (labels == 1).sum(),
        "Rows without labels": 0 if stats.label_counts is None else stats.n_unlabelled_rows,
        "Rows without features": stats.n_empty_rows,
        "Features never used": (stats.feature_counts == 0).sum(),
    }
    warnings = [f"{what}: {count:,}" for what, count in counts.items() if count]
    seen = labels[labels > 0]
    if len(seen) and seen.max() >= _IMBALANCE * seen.min():
        warnings.append(
            f"Labels are imbalanced, with {seen.min():,} to {seen.max():,} rows each. Split with "
            "stratify=True; train with prior_logits, and pos_weight or balanced_weights; and "
            "choose thresholds with ThresholdMetrics"
        )
    return warnings


def _padded_sum(left: Array, right: Array) -> Array:
    length = max(len(left), len(right))
    return np.asarray(sum(np.pad(each, (0, length - len(each))) for each in (left, right)))


@kernel
def _add_features(
    offsets: Array, indices: Array, values: Array, totals: Array, lengths: Array
) -> None:
    for row in range(len(lengths)):
        length = 0
        for i in range(offsets[row], offsets[row + 1]):
            value, line = np.float64(values[u64(i)]), totals[u64(indices[u64(i)])]
            length += value != 0
            if not np.isfinite(value):
                line[_NON_FINITE] += 1
            elif value != 0:
                line[_FINITE] += 1
                line[_SUM] += value
                line[_SQUARES] += value * value
                line[_MIN], line[_MAX] = min(line[_MIN], value), max(line[_MAX], value)
                gap = value - line[_MEAN]
                line[_MEAN] += gap / line[_FINITE]
                line[_DEVIATIONS] += gap * (value - line[_MEAN])
        lengths[row] = length


@kernel
def _count_and_bound(columns: Array, totals: Array) -> None:
    """Finds each column's counts and extremes, and puts 0 for the values that are not finite."""
    for number in range(len(columns)):
        column, line = columns[number], totals[number]
        n_counted = n_non_finite = 0
        least, greatest = np.inf, -np.inf
        for i in range(len(column)):
            value = column[i]
            is_finite = abs(value) < np.inf
            is_counted = is_finite & (value != 0)
            n_counted += is_counted
            n_non_finite += not is_finite
            column[i] = value if is_counted else 0.0
        for value in column:
            if (value < least) & (value != 0):
                least = value
            if (value > greatest) & (value != 0):
                greatest = value
        line[_FINITE], line[_NON_FINITE] = n_counted, n_non_finite
        line[_MIN], line[_MAX] = least, greatest


@kernel
def _subtract(amounts: Array, is_counted: Array, columns: Array) -> None:
    """Takes each column's amount from its counted values, and leaves 0 for the others."""
    for number in range(len(columns)):
        column, marks, amount = columns[number], is_counted[number], amounts[number]
        for i in range(min(len(column), len(marks))):
            column[i] = (column[i] - amount) * marks[i]
