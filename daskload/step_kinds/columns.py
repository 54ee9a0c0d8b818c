"""Steps that keep some features, labels or rows."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from daskload.segments.axis import Axis
from daskload.segments.builtin import (
    FEATURES,
    features_of,
    labels_of,
)
from daskload.segments.missed import with_labels
from daskload.step_kinds.base import COUNTS, LABEL_COUNTS, VALUES, Step
from daskload.step_kinds.choosing import Columns, ListsColumns, columns_of
from daskload.step_kinds.statistics import Stats, of_features
from daskload.support.arguments import optional_whole_number, whole_number
from daskload.support.arrays import Array, offsets_of
from daskload.support.errors import InputError
from daskload.table.gather import take_rows
from daskload.table.rows import Csr, Rows


@dataclass(frozen=True, eq=False)
class KeepsFeatures(Step):
    """Keeps the features that are True in `state`."""

    @property
    def _keeps(self) -> set[str]:
        return {COUNTS, VALUES, LABEL_COUNTS}

    def _carried(self, stats: Stats) -> Stats:
        return of_features(stats, self._kept(len(stats.feature_counts)))

    def _features_after(self, features: Axis) -> Axis:
        # A function's width is not known beforehand, so there `_apply` alone checks it.
        return features.selected(self._kept(None if features.is_mixed else features.n_columns))

    def _apply(self, rows: Rows) -> Rows:
        features = features_of(rows)
        return rows.with_column(FEATURES, columns_of(features, self._kept(features.type.n_columns)))

    def _kept(self, n_columns: int | None) -> Array:
        return np.flatnonzero(self._state_for(n_columns))


@dataclass(frozen=True, eq=False)
class SelectFeatures(KeepsFeatures, ListsColumns):
    """Keep the listed features, or the common ones.

    Args:
        columns: Column numbers or feature names, in the order wanted.
        min_count: Keep features that are nonzero in this many rows or more.
        top_k: Of those, keep this many of the commonest, in their own order.

    Example:
        >>> daskload.transform(dataset, "common", [steps.SelectFeatures(top_k=1)]).feature_names
        ['b']
    """

    columns: Columns | None = None
    min_count: int | None = field(default=None, kw_only=True)
    top_k: int | None = field(default=None, kw_only=True)

    _needs = COUNTS

    def __post_init__(self) -> None:
        optional_whole_number("min_count", self.min_count, minimum=0)
        optional_whole_number("top_k", self.top_k, minimum=1)
        if (self.columns is None) == (self.min_count is None and self.top_k is None):
            raise ValueError("SelectFeatures takes either columns, or min_count and top_k.")
        self._check_columns()

    @property
    def is_fitted(self) -> bool:
        """Whether it can be applied. With a list of columns, it always can."""
        return self.columns is not None or self.state is not None

    def _fitted(self, stats: Stats) -> Self:
        counts = stats.feature_counts
        keep = np.zeros(len(counts), bool)
        keep[np.argsort(-counts, kind="stable")[: self.top_k]] = True
        return replace(self, state=keep & (counts >= (self.min_count or 0)))

    def _kept(self, n_columns: int | None) -> Array:
        if self.columns is None:
            return super()._kept(n_columns)
        return self._column_numbers(2**63 - 1 if n_columns is None else n_columns)


@dataclass(frozen=True, eq=False)
class DropRareLabels(Step):
    """Keep only the common labels, and number them anew. Rows stay, even if they have none left.

    The metrics count the others as missed.

    Args:
        min_count: The number of rows that must have a label for it to be kept.
    """

    min_count: int = 1
    _missed_columns: Array | None = field(default=None, kw_only=True, repr=False)

    _needs = LABEL_COUNTS

    def __post_init__(self) -> None:
        whole_number("min_count", self.min_count, minimum=0)

    @property
    def _keeps(self) -> set[str]:
        return {COUNTS, VALUES, LABEL_COUNTS}

    def _fitted(self, stats: Stats) -> Self:
        if stats.label_counts is None:
            raise InputError("DropRareLabels needs labels. Convert the dataset with labels=.")
        return replace(self, state=stats.label_counts >= self.min_count)

    def _carried(self, stats: Stats) -> Stats:
        counts = stats.label_counts
        return (
            stats
            if counts is None
            else replace(stats, label_counts=counts[np.flatnonzero(self._state_for(None))])
        )

    def _labelled(self, labels: Axis) -> Self:
        is_numbered = not labels.names and labels.numbers is None
        return replace(self, _missed_columns=None if is_numbered else labels.missed_columns())

    def _labels_after(self, labels: Axis) -> Axis:
        if not labels.n_columns:
            return labels
        return labels.selected(np.flatnonzero(self._state_of_labels(labels.n_columns)))

    def _apply(self, rows: Rows) -> Rows:
        # A test set may have none, which in svmlight makes a matrix without columns.
        if (labels := labels_of(rows)) is None or not labels.type.n_columns:
            return rows
        is_kept = self._state_of_labels(labels.type.n_columns)
        kept = columns_of(labels, np.flatnonzero(is_kept))
        return with_labels(rows, kept, np.where(is_kept, 0, -1), self._missed_columns)

    def _state_of_labels(self, n_labels: int) -> Array:
        """Labels may go on after the fitted ones, and those are all missed."""
        state = self._state_for(None)
        return state if n_labels > len(state) else self._state_for(n_labels)


@dataclass(frozen=True, eq=False)
class DropRows(Step):
    """Drop rows with too few or too many nonzero features, or too few labels. Not for loaders.

    Args:
        min_features: The fewest features that a row may have. By default empty rows are dropped.
        max_features: The most features that a row may have, or None for no limit.
        min_labels: The fewest labels that a row may have.
    """

    min_features: int = 1
    max_features: int | None = None
    min_labels: int = 0

    def __post_init__(self) -> None:
        whole_number("min_features", self.min_features, minimum=0)
        for name in ("max_features", "min_labels"):
            optional_whole_number(name, getattr(self, name), minimum=0)

    @property
    def _keeps(self) -> set[str]:
        return set()

    def _apply(self, rows: Rows) -> Rows:
        lengths = _count_in_rows(features_of(rows), np.not_equal)
        keep = lengths >= self.min_features
        if self.max_features is not None:
            keep &= lengths <= self.max_features
        if self.min_labels:
            if (labels := labels_of(rows)) is None:
                raise InputError(f"{self} needs labels. Convert the dataset with labels=.")
            keep &= _count_in_rows(labels, np.greater) >= self.min_labels
        return take_rows(rows, keep)


def _count_in_rows(matrix: Csr, compare: np.ufunc) -> Array:
    if matrix.values is None:
        return np.diff(matrix.offsets)
    return np.diff(offsets_of(compare(matrix.values, 0))[matrix.offsets])
