"""Steps that keep some features, labels or rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from daskload.segments.builtin import FEATURES, LABELS, features_of, labels_of
from daskload.segments.lineage import Lineage
from daskload.step_kinds.base import COUNTS, LABEL_COUNTS, VALUES, Step
from daskload.step_kinds.statistics import Stats, of_features
from daskload.support.arguments import optional_whole_number, whole_number
from daskload.support.arrays import Array, offsets_of
from daskload.support.errors import InputError
from daskload.table.gather import take_rows
from daskload.table.rows import Csr, Rows

_MAX_INDEXED_COLUMNS = 2**21  # SciPy selects through a table as wide as the matrix


@dataclass(frozen=True, eq=False)
class SelectFeatures(Step):
    """Keep the listed features, or the common ones.

    Args:
        columns: Column numbers or feature names, in the order wanted.
        min_count: Keep features that are nonzero in this many rows or more.
        top_k: Of those, keep this many of the commonest, in their own order.
    """

    columns: Sequence[int] | Sequence[str] | Array | None = None
    min_count: int | None = field(default=None, kw_only=True)
    top_k: int | None = field(default=None, kw_only=True)
    _numbers: Array | None = field(default=None, kw_only=True, repr=False)  # of `columns`

    _needs = COUNTS

    def __post_init__(self) -> None:
        optional_whole_number("min_count", self.min_count, minimum=0)
        optional_whole_number("top_k", self.top_k, minimum=1)
        if (self.columns is None) == (self.min_count is None and self.top_k is None):
            raise ValueError("SelectFeatures takes either columns, or min_count and top_k.")
        if self.columns is not None:
            chosen = np.asarray([self.columns] if isinstance(self.columns, str) else self.columns)
            if chosen.ndim != 1 or chosen.dtype.kind not in "iuUO":
                raise ValueError("columns must be a list of column numbers or of feature names.")
            object.__setattr__(self, "columns", chosen.tolist())

    @property
    def is_fitted(self) -> bool:
        return self.columns is not None or self.state is not None

    @property
    def _keeps(self) -> set[str]:
        return {COUNTS, VALUES, LABEL_COUNTS}

    def _fitted(self, stats: Stats) -> Self:
        counts = stats.feature_counts
        keep = np.zeros(len(counts), bool)
        keep[np.argsort(-counts, kind="stable")[: self.top_k]] = True
        return replace(self, state=keep & (counts >= (self.min_count or 0)))

    def _named(self, features: Lineage) -> Self:
        """Names are looked up anew in each dataset, whose features may be in another order."""
        if self.columns is None:
            return self
        is_by_name = any(isinstance(name, str) for name in self.columns)
        names = (features.names or features.fitting_names()) if is_by_name else None
        counts, places = Counter(names), {name: place for place, name in enumerate(names or ())}
        for name in self.columns:
            if isinstance(name, str) and counts[name] != 1:
                raise InputError(
                    f"{counts[name]} features are named {name!r}. Check the name against "
                    "feature_names, or select by column number; names are lost after hashing or a "
                    "function."
                )
        numbers = [places[name] if isinstance(name, str) else name for name in self.columns]
        return replace(self, _numbers=np.array(numbers, np.int64))

    def _carried(self, stats: Stats) -> Stats:
        return of_features(stats, self._kept(len(stats.feature_counts)))

    def _features_after(self, features: Lineage) -> Lineage:
        # A function's width is not known beforehand, so there `_apply` alone checks it.
        return features.selected(self._kept(2**63 - 1 if features.is_mixed else features.n_columns))

    def _apply(self, rows: Rows) -> Rows:
        if self._numbers is None:
            self._state_for(features_of(rows))
        return rows.with_column(
            FEATURES, _columns_of(features_of(rows), self._kept(features_of(rows).type.n_columns))
        )

    def _kept(self, n_columns: int) -> Array:
        kept = np.flatnonzero(np.asarray(self.state)) if self._numbers is None else self._numbers
        if len(outside := kept[(kept < 0) | (kept >= n_columns)]):
            raise InputError(
                f"SelectFeatures wants column {outside[0]}, and the data has {n_columns:,}. Check "
                "the list, or convert the data with a larger n_features."
            )
        return kept


@dataclass(frozen=True, eq=False)
class DropRareLabels(Step):
    """Keep the labels of `min_count` rows or more, renumbered. Rows stay, even with none left."""

    min_count: int = 1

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
        return stats if counts is None else replace(stats, label_counts=counts[self.state])

    def _labels_after(self, labels: Lineage) -> Lineage:
        assert self.state is not None
        is_usable = len(self.state) == labels.n_columns  # else `_apply` says why, if there are any
        return labels.selected(np.flatnonzero(self.state)) if is_usable else labels

    def _apply(self, rows: Rows) -> Rows:
        if (labels := labels_of(rows)) is None:  # a test set may have none
            return rows
        kept = np.flatnonzero(self._state_for(labels))
        return rows.with_column(LABELS, _columns_of(labels, kept))


@dataclass(frozen=True, eq=False)
class DropRows(Step):
    """Drop rows with too few or too many nonzero features, or too few labels."""

    min_features: int = 1
    max_features: int | None = None
    min_labels: int = 0

    def __post_init__(self) -> None:
        for name in ("min_features", "max_features", "min_labels"):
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


def _columns_of(matrix: Csr, columns: Array) -> Csr:
    if matrix.type.n_columns > _MAX_INDEXED_COLUMNS and len(columns):
        distinct, columns = np.unique(columns, return_inverse=True)
        places = np.minimum(np.searchsorted(distinct, matrix.indices), len(distinct) - 1)
        keep = distinct[places] == matrix.indices
        values = None if matrix.values is None else matrix.values[keep]
        type = replace(matrix.type, n_columns=len(distinct))
        matrix = Csr(type, offsets_of(keep)[matrix.offsets], places[keep], values)
    return Csr.from_scipy(matrix.to_scipy()[:, columns], has_values=matrix.type.has_values)
