"""Defines the steps that select or hash features, and those that drop labels or rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from daskload.core.arguments import flag, optional_whole_number, whole_number
from daskload.core.arrays import Array, offsets_of
from daskload.core.builtin_fields import FEATURES, features_of, labels_of
from daskload.core.categories import codes_of
from daskload.core.column_moves import with_labels
from daskload.core.errors import InputError
from daskload.core.gather import take_rows
from daskload.core.intrinsics import absorbed, finished
from daskload.core.jit import kernel, u32, u64
from daskload.core.meaning import Axis
from daskload.core.names import Names
from daskload.core.rows import Csr, Rows
from daskload.steps.base import COUNTS, LABEL_COUNTS, VALUES, Step
from daskload.steps.serialization import storable
from daskload.steps.statistics import Stats, of_features

Columns = Sequence[int] | Sequence[str] | Array

_MAX_INDEXED_COLUMNS = 2**21  # selecting goes through a table as wide as the matrix


@dataclass(frozen=True, eq=False, repr=False)
class ListsColumns(Step):
    """A step with a setting `columns`. Fitting records their numbers, for data without names."""

    _numbers: Array | None = field(default=None, kw_only=True, repr=False)

    if TYPE_CHECKING:  # each subclass has it at a place of its own among the arguments

        @property
        def columns(self) -> Columns | None: ...

    def _check_columns(self) -> None:
        """Checks the setting, and makes it a plain list."""
        if self.columns is None:
            return
        columns = _as_list(self.columns)
        # An earlier release fitted and stored steps that list none. Those come with their numbers.
        if not columns and self._numbers is None:
            raise ValueError(
                f"{type(self).__name__} was given an empty list of columns. If a search made the "
                "list, see how the dataset's feature_names spell what you look for; if it has no "
                "such features, leave the step out."
            )
        object.__setattr__(self, "columns", columns)

    @property
    def _is_by_name(self) -> bool:
        return any(isinstance(name, str) for name in self._listed)

    @property
    def _listed(self) -> list[Any]:
        return [] if self.columns is None else list(self.columns)

    def _named(self, features: Axis) -> Self:
        """Looks names up anew in each dataset, whose features may be in another order."""
        if self.columns is None:
            return self
        names = (features.names or features.fitting_names()) if self._is_by_name else None
        is_as_fitted = self._numbers is not None and self._width == features.n_columns
        if self._is_by_name and names is None and is_as_fitted and not features.is_mixed:
            return self
        if self._is_by_name and features.ids and set(self._listed) <= set(features.ids):
            names = features.ids
        numbers = _columns_named(self._listed, names or ()) if self._is_by_name else self._listed
        return replace(self, _numbers=np.array(numbers, np.int64))

    def _column_numbers(self, n_columns: int) -> Array:
        if self._numbers is None and self._is_by_name:
            raise InputError(
                f"{type(self).__name__} lists features by name, and a matrix has none. Look them "
                "up first: steps.fit(dataset, recipe), on a dataset that has those names."
            )
        numbers = np.array(self._listed, np.int64) if self._numbers is None else self._numbers
        outside = numbers[(numbers < 0) | (numbers >= n_columns)]
        if len(outside):
            raise InputError(
                f"{type(self).__name__} wants column {outside[0]}, and the data has {n_columns:,}. "
                "Check the list, or convert the data with a larger n_features."
            )
        return numbers


@dataclass(frozen=True, eq=False, repr=False)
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
        n_columns = features.type.n_columns
        choice = _CHOICES.get(self)
        if choice is None or choice.n_columns != n_columns:
            choice = _CHOICES[self] = _ColumnChoice.of(self._kept(n_columns), n_columns)
        return rows.with_column(FEATURES, choice.apply(features))

    def _kept(self, n_columns: int | None) -> Array:
        return np.flatnonzero(self._state_for(n_columns))


@storable
@dataclass(frozen=True, eq=False)
class SelectFeatures(KeepsFeatures, ListsColumns):
    """Keep the listed features, or the common ones.

    Args:
        columns: Column numbers, feature names or ids, in the order wanted.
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


@storable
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
        if stats.label_counts is None:
            return stats
        kept = np.flatnonzero(self._state_for(None))
        return replace(stats, label_counts=stats.label_counts[kept])

    def _labelled(self, labels: Axis) -> Self:
        is_numbered = not labels.names and labels.numbers is None
        return replace(self, _missed_columns=None if is_numbered else labels.missed_columns())

    def _labels_after(self, labels: Axis) -> Axis:
        if not labels.n_columns:
            return labels
        return labels.selected(np.flatnonzero(self._state_of_labels(labels.n_columns)))

    def _apply(self, rows: Rows) -> Rows:
        # A test set may have none, which in svmlight makes a matrix without columns.
        labels = labels_of(rows)
        if labels is None or not labels.type.n_columns:
            return rows
        is_kept = self._state_of_labels(labels.type.n_columns)
        kept = columns_of(labels, np.flatnonzero(is_kept))
        return with_labels(rows, kept, np.where(is_kept, 0, -1), self._missed_columns)

    def _state_of_labels(self, n_labels: int) -> Array:
        """Returns which labels are kept. Data may have more than were fitted; those are missed."""
        state = self._state_for(None)
        return state if n_labels > len(state) else self._state_for(n_labels)


@storable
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
        lengths = count_in_rows(features_of(rows), np.not_equal)
        keep = lengths >= self.min_features
        if self.max_features is not None:
            keep &= lengths <= self.max_features
        if self.min_labels:
            labels = labels_of(rows)
            if labels is None:
                raise InputError(f"{self} needs labels. Convert the dataset with labels=.")
            keep &= count_in_rows(labels, np.greater) >= self.min_labels
        return take_rows(rows, keep)


@storable
@dataclass(frozen=True, eq=False)
class HashFeatures(Step):
    """Fold any number of features into `n_features`, summing those that collide.

    Column 17 goes where scikit-learn's `FeatureHasher` puts the feature named "17".

    Args:
        n_features: The number of columns of the result.
        alternate_sign: Negate about half of the features, so that collisions tend to cancel.
    """

    n_features: int = 2**20
    alternate_sign: bool = True

    def __post_init__(self) -> None:
        if whole_number("n_features", self.n_features, minimum=1) >= 2**63:
            raise ValueError(f"n_features must be under 2**63, not {self.n_features}.")
        flag("alternate_sign", self.alternate_sign)

    def _features_after(self, features: Axis) -> Axis:
        signs = "signed" if self.alternate_sign else "unsigned"
        return features.mixed(self.n_features, f"hash {self.n_features} {signs}")

    def _apply(self, rows: Rows) -> Rows:
        from scipy.sparse import csr_array

        features = features_of(rows).with_values()
        hashes = np.empty(len(features.indices), np.int32)
        _hash_numbers(features.indices, np.empty(20, np.uint32), hashes)
        values = np.array(features.values)
        values *= np.where((hashes < 0) & self.alternate_sign, -1, 1)
        columns = np.abs(hashes, dtype=np.int64) % self.n_features
        matrix = csr_array(
            (values, columns, features.offsets.copy()), shape=(len(rows), self.n_features)
        )
        return rows.with_column(FEATURES, Csr.from_scipy(matrix))


def columns_of(matrix: Csr, columns: Array) -> Csr:
    """Selects these columns, in this order. They lie within the matrix, and may repeat."""
    n_columns = matrix.type.n_columns
    is_few = n_columns > 256 * len(matrix.indices)  # so that making the table does not pay
    return _ColumnChoice.of(columns, n_columns, may_index=not is_few).apply(matrix)


class _ColumnChoice(NamedTuple):
    """Some of a matrix's columns, prepared so that selecting them does not follow its width."""

    n_columns: int
    distinct: Array  # in order, and then `n_columns`, so that every search finds something
    order: Array | None  # of the distinct ones, unless they ascend
    table: Array | None  # each column's place among those, or -1

    @classmethod
    def of(cls, columns: Array, n_columns: int, *, may_index: bool = True) -> Self:
        is_ascending = (columns[1:] > columns[:-1]).all()
        distinct, order = (
            (columns, None) if is_ascending else np.unique(columns, return_inverse=True)
        )
        table = None
        if may_index and n_columns <= _MAX_INDEXED_COLUMNS:
            table = np.full(n_columns, -1, np.int32)
            table[distinct] = np.arange(len(distinct))
        return cls(n_columns, np.append(distinct, n_columns), order, table)

    def apply(self, matrix: Csr) -> Csr:
        type = replace(matrix.type, n_columns=len(self.distinct) - 1, names_checksum=None)
        if self.table is None:
            places = np.searchsorted(self.distinct, matrix.indices)
            keep = self.distinct[places] == matrix.indices
            offsets = offsets_of(keep)[matrix.offsets]
            entries = np.flatnonzero(keep)
            indices = places[entries].astype(type.index_dtype)
        else:
            offsets = np.zeros_like(matrix.offsets)
            entries = np.empty(len(matrix.indices), np.int64)
            _find_kept(matrix.offsets, matrix.indices, self.table, offsets, entries)
            entries = entries[: offsets[-1]]
            indices = self.table[matrix.indices[entries]]
        values = None if matrix.values is None else matrix.values[entries]
        kept = Csr(type, offsets, indices, values)
        if self.order is None:
            return kept
        return Csr.from_scipy(kept.to_scipy()[:, self.order], has_values=type.has_values)


# Kept beside each step and not in it, so that a step stays small when it is sent to a worker.
_CHOICES: WeakKeyDictionary[KeepsFeatures, _ColumnChoice] = WeakKeyDictionary()


def _columns_named(wanted: list[str], names: Sequence[str]) -> Array:
    """Finds each wanted name's column. The wanted are indexed, since the names may be millions."""
    strings = Names.of(wanted).strings
    codes = codes_of(Names.of(names).strings, strings)
    columns = np.flatnonzero(codes >= 0)
    firsts = codes_of(strings, strings)  # a name may be wanted twice
    counts = np.bincount(codes[columns], minlength=len(wanted))[firsts]
    if (counts != 1).any():
        place = int(np.argmax(counts != 1))
        raise InputError(
            f"{counts[place]} features are named {wanted[place]!r}. Check the name against "
            "feature_names, or select by id or column number; names are lost after hashing or a "
            "function."
        )
    numbers = np.empty(len(wanted), np.int64)
    numbers[codes[columns]] = columns
    return np.asarray(numbers[firsts])


def _as_list(columns: Columns | str) -> list[Any]:
    given = np.asarray([columns] if isinstance(columns, str) else columns, dtype=object)
    if given.ndim != 1:
        raise ValueError(
            f"columns must be a list of column numbers or of feature names, not {columns!r:.80}."
        )
    listed = [item.item() if isinstance(item, np.generic) else item for item in given.tolist()]
    for item in listed:
        is_number = type(item) is int and abs(item) < 2**63
        if not (is_number or isinstance(item, str)):
            raise ValueError(
                f"columns must be a list of column numbers or of feature names, and it holds "
                f"{item!r:.80}. numpy.flatnonzero turns a mask into numbers."
            )
    if len({isinstance(item, str) for item in listed}) > 1:
        raise ValueError("columns holds both numbers and names. Give all in one way.")
    return listed


def count_in_rows(matrix: Csr, compare: np.ufunc) -> Array:
    """Counts each row's entries for which `compare(value, 0)` holds."""
    if matrix.values is None:
        return np.diff(matrix.offsets)
    is_counted = compare(matrix.values, 0)
    return np.diff(matrix.offsets if is_counted.all() else offsets_of(is_counted)[matrix.offsets])


@kernel
def _find_kept(
    offsets: Array, indices: Array, table: Array, new_offsets: Array, entries: Array
) -> None:
    n_kept = 0
    for row in range(len(offsets) - 1):
        for i in range(offsets[row], offsets[row + 1]):
            entries[u64(n_kept)] = i  # with no branch, which the processor could not foresee
            n_kept += table[u64(indices[u64(i)])] >= 0
        new_offsets[row + 1] = n_kept


@kernel
def _hash_numbers(numbers: Array, digits: Array, hashes: Array) -> None:
    """MurmurHash3 (32 bits, seed 0) of each number's decimal text."""
    for i in range(len(numbers)):
        rest, first = numbers[i], len(digits)
        while rest or first == len(digits):
            first -= 1
            digits[first], rest = 48 + rest % 10, rest // 10
        state = word = u32(0)
        for place in range(len(digits) - first):
            word = u32(word | digits[first + place] << u32(8 * (place % 4)))
            if place % 4 == 3:
                state, word = absorbed(state, word), u32(0)
        hashes[i] = finished(state, word, len(digits) - first)
