"""Defines the steps that change the values of features or fields.

Each that has a namesake in scikit-learn gives what that gives.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self

import numpy as np

from daskload.core.arguments import flag
from daskload.core.arrays import Array, offsets_of, pooled
from daskload.core.builtin_fields import FEATURES, features_of
from daskload.core.errors import InputError
from daskload.core.jit import i64, kernel, u64
from daskload.core.rows import Csr, Rows
from daskload.core.schema import FieldType, MatrixType
from daskload.steps.base import COUNTS, LABEL_COUNTS, VALUES, Step, float_values, with_values
from daskload.steps.serialization import storable
from daskload.steps.statistics import Stats, means_of, of_scaled
from daskload.steps.value_step import ChangesValues

_N_LISTED_COUNTS = 4096  # whose logarithms are kept
_EPSILON = np.finfo(np.float64).eps
_AS_VECTOR = (
    "convert those columns as a vector field, with fields={name: {'dense': columns}}, and give "
    "the step field=name."
)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Normalize(ChangesValues):
    """Scale each row so that its norm is 1, or a given total. Empty rows stay empty.

    Args:
        norm: "l1" is the sum of the magnitudes, and "l2" the Euclidean length. By default it is
            "l2", or "l1" if a total is given.
        total: The norm that each row should have, such as 1e4 for counts of genes.
        field: Act on this vector or matrix field, instead of the features.

    Example:
        >>> steps.apply([steps.Normalize(total=8)], np.array([[1.0, 3.0]])).toarray().tolist()
        [[2.0, 6.0]]
    """

    norm: Literal["l1", "l2"] | None = None
    total: float | None = None

    _compares_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if _is_number(self.norm):
            raise TypeError(f'norm is "l1" or "l2". Write Normalize(total={self.norm}).')
        _check_norm(self.norm)
        if self.total is None:
            return
        if not _is_number(self.total):
            raise TypeError(
                f"total must be a number, such as 1e4; not {self.total!r:.80}. For the median of "
                'the rows\' totals, transform with steps.RowSums("total"), and pass the median of '
                "that field."
            )
        if not 0 < self.total < np.inf:
            raise ValueError(f"total must be above 0 and finite, not {self.total}.")

    @property
    def _keeps(self) -> set[str]:
        return {COUNTS, LABEL_COUNTS}

    def _with_new_features(self, rows: Rows) -> Rows:
        is_l2 = self.norm == "l2" or (self.norm is None and self.total is None)
        values = _copied_values(rows)
        _normalize(features_of(rows).offsets, values, is_l2, float(self.total or 1))
        return with_values(rows, values)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Log1p(ChangesValues):
    """Replace each value x by log(1 + x). A value of -1 or less is refused.

    Args:
        field: Act on this number, vector or matrix field, instead of the features.
    """

    @property
    def _keeps(self) -> set[str]:
        return {COUNTS, LABEL_COUNTS}

    def _with_new_features(self, rows: Rows) -> Rows:
        return with_values(rows, _log1p(_values_above(-1, self, rows)))


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Binarize(ChangesValues):
    """Replace the values above a threshold by 1, and drop the rest.

    Args:
        threshold: It must be 0 or more.
        field: Act on this number, vector or matrix field, instead of the features.
    """

    threshold: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _is_number(self.threshold):
            raise TypeError(f"threshold must be a number, such as 0.5; not {self.threshold!r:.80}.")
        if not self.threshold >= 0:
            raise ValueError(
                f"threshold must be 0 or more, or every zero would become 1; not {self.threshold}."
            )

    def _with_new_features(self, rows: Rows) -> Rows:
        features = features_of(rows)
        pattern = replace(features, type=replace(features.type, has_values=False), values=None)
        return rows.with_column(FEATURES, _only(pattern, self._is_above(float_values(rows))))

    def _new_table(self, table: Array, ids: Array) -> Array:
        return np.where(np.isnan(table), table, self._is_above(table))

    def _is_above(self, values: Array) -> Array:
        # As a plain float, which it is once stored. NumPy compares its own scalars differently.
        return values > float(self.threshold)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Clip(ChangesValues):
    """Raise the values below `low` to it, and lower those above `high` to it.

    On the features or a matrix field, 0 must lie within the bounds, so that they stay sparse.

    Args:
        low: The least value, or None for no limit.
        high: The greatest value, or None for no limit.
        field: Act on this number, vector or matrix field, instead of the features.

    Example:
        >>> steps.apply([steps.Clip(high=2)], np.array([[1.0, 3.0]])).toarray().tolist()
        [[1.0, 2.0]]
    """

    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low is None and self.high is None:
            raise ValueError("Clip needs a bound. Give low, high or both.")
        for name, bound in ("low", self.low), ("high", self.high):
            if bound is not None and not _is_number(bound):
                raise TypeError(f"{name} must be a number or None, not {bound!r:.80}.")
        low, high = self._bounds
        if not low <= high:
            raise ValueError(f"low must be at most high, and neither may be NaN; unlike in {self}.")
        if self.field is None:
            self._require_sparse("the features")

    @property
    def _bounds(self) -> tuple[float, float]:
        low = -np.inf if self.low is None else float(self.low)
        high = np.inf if self.high is None else float(self.high)
        return low, high

    def _check_field(self, name: str, type: FieldType) -> None:
        super()._check_field(name, type)
        if isinstance(type, MatrixType):
            self._require_sparse(f"the matrix field {name!r}")

    def _require_sparse(self, what: str) -> None:
        low, high = self._bounds
        if not low <= 0 <= high:
            raise InputError(
                f"{self} would change every zero, so {what} could not stay sparse. Choose bounds "
                f"that include 0. Or {_AS_VECTOR}"
            )

    def _with_new_features(self, rows: Rows) -> Rows:
        values = self._new_table(float_values(rows), rows.ids)
        rows = with_values(rows, values)
        if 0 in self._bounds:
            return rows.with_column(FEATURES, _only(features_of(rows), values != 0))
        return rows

    @np.errstate(over="ignore")  # a bound past float32 is no bound
    def _new_table(self, table: Array, ids: Array) -> Array:
        return np.clip(table, *self._bounds)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Standardize(ChangesValues):
    """Give each column of a field a mean of 0 and a variance of 1, as `StandardScaler` does.

    Fitting leaves out NaN and infinite values, which stay as they are. A constant column is
    centred, but not scaled.

    Args:
        field: A number or vector field. Centring would make the features or a matrix field dense,
            so those take `VarianceScale`.
    """

    _needs = VALUES

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.field is None:
            raise _not_sparse_if_centred("the features")

    def _check_field(self, name: str, type: FieldType) -> None:
        super()._check_field(name, type)
        if isinstance(type, MatrixType):
            raise _not_sparse_if_centred(f"the matrix field {name!r}")

    def _fitted(self, stats: Stats) -> Self:
        means, deviations = means_of(stats), np.sqrt(stats.feature_variances)
        is_constant = deviations <= 2 * _EPSILON * np.abs(means)  # but for rounding
        return replace(self, state=np.concatenate([means, np.where(is_constant, 1, deviations)]))

    def _with_new_features(self, rows: Rows) -> Rows:
        raise _not_sparse_if_centred("a matrix")

    def _new_table(self, table: Array, ids: Array) -> Array:
        means, deviations = self._state_for(None).reshape(2, -1)
        if len(means) != table.shape[1]:
            raise self._other_width(len(means), table.shape[1])
        centred = table - means
        return np.asarray(np.divide(centred, deviations, out=centred))


@dataclass(frozen=True, eq=False, repr=False)
class _ColumnScale(ChangesValues):
    """Multiplies each feature by its factor in `state`."""

    @property
    def _keeps(self) -> set[str]:
        return {COUNTS, VALUES, LABEL_COUNTS}

    def _carried(self, stats: Stats) -> Stats:
        assert self.state is not None
        return of_scaled(stats, self.state)

    def _with_new_features(self, rows: Rows) -> Rows:
        features = features_of(rows)
        values = _copied_values(rows)
        _scale(features.indices, values, self._state_for(features.type.n_columns))
        return with_values(rows, values)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class MaxAbsScale(_ColumnScale):
    """Divide each feature by its greatest magnitude. One that is 0 but for rounding stays.

    Args:
        field: Act on this number, vector or matrix field, instead of the features.
    """

    _needs = VALUES

    def _fitted(self, stats: Stats) -> Self:
        greatest = np.maximum(-stats.feature_min, stats.feature_max)
        return replace(self, state=1 / np.where(greatest < 10 * _EPSILON, 1, greatest))


@storable
@dataclass(frozen=True, eq=False, repr=False)
class VarianceScale(_ColumnScale):
    """Divide each feature by its standard deviation. Centring would make the rows dense.

    A feature that is constant but for rounding stays as it is.

    Args:
        field: Act on this number, vector or matrix field, instead of the features.
    """

    _needs = VALUES

    def _fitted(self, stats: Stats) -> Self:
        variances = stats.feature_variances
        n_values = stats.n_rows - stats.feature_non_finite
        # The most that rounding makes of a constant's variance (Chan, Golub and LeVeque, 1983).
        rounding = n_values * _EPSILON * variances + (stats.feature_sums * _EPSILON) ** 2
        return replace(self, state=np.where(variances > rounding, variances, 1) ** -0.5)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Tfidf(_ColumnScale):
    """Give less weight to features that many rows have, as scikit-learn's `TfidfTransformer` does.

    Each count is multiplied by its feature's inverse document frequency, which fitting finds.

    A stored zero does not count as an occurrence, where scikit-learn counts it.

    Args:
        norm: Then scale each row to an "l2" or "l1" norm of 1. None leaves it unscaled.
        smooth_idf: Count as if one more row had every feature, so that none is divided by zero.
        sublinear_tf: First replace each count x by 1 + log(x).
        field: Act on this vector or matrix field, instead of the features.
    """

    norm: Literal["l1", "l2"] | None = "l2"
    smooth_idf: bool = True
    sublinear_tf: bool = False

    _needs = COUNTS
    _compares_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_norm(self.norm)
        flag("smooth_idf", self.smooth_idf)
        flag("sublinear_tf", self.sublinear_tf)

    @property
    def _keeps(self) -> set[str]:
        if self.sublinear_tf:  # 1 + log(x) can be zero
            return {LABEL_COUNTS}
        return {COUNTS, LABEL_COUNTS} if self.norm else super()._keeps

    def _fitted(self, stats: Stats) -> Self:
        n_extra = 1 if self.smooth_idf else 0
        counts = np.maximum(stats.feature_counts + n_extra, 1)
        return replace(self, state=np.log((stats.n_rows + n_extra) / counts) + 1)

    def _with_new_features(self, rows: Rows) -> Rows:
        if self.sublinear_tf:
            values = _values_above(0, self, rows)
            rows = with_values(
                rows, np.log(values, out=np.full_like(values, -1), where=values != 0) + 1
            )
        rows = super()._with_new_features(rows)
        if self.norm:  # in place, as scaling has made a copy
            _normalize(features_of(rows).offsets, float_values(rows), self.norm == "l2", 1.0)
        return rows


def _not_sparse_if_centred(what: str) -> InputError:
    return InputError(
        f"Standardize would change every zero, so {what} could not stay sparse. Use "
        f"steps.VarianceScale, which scales without centring. Or {_AS_VECTOR}"
    )


def _only(matrix: Csr, is_kept: Array) -> Csr:
    """Drops the entries that are not marked."""
    values = None if matrix.values is None else matrix.values[is_kept]
    return Csr(matrix.type, offsets_of(is_kept)[matrix.offsets], matrix.indices[is_kept], values)


def _copied_values(rows: Rows) -> Array:
    values = float_values(rows)
    copy = pooled(len(values), values.dtype)
    copy[:] = values
    return copy


def _values_above(least: float, step: Step, rows: Rows) -> Array:
    """Returns the values, after checking that their logarithms will be finite."""
    values = float_values(rows)
    is_faulty = (values <= least) & (values != 0)
    if is_faulty.any():
        row = rows.ids[np.searchsorted(features_of(rows).offsets, is_faulty.argmax(), "right") - 1]
        raise InputError(
            f"Row {row} holds {values[is_faulty][0]}, and {step} needs values above {least}. "
            "Apply it before any step that makes values negative, or put steps.Clip(low=0) first."
        )
    return values


def _log1p(values: Array) -> Array:
    """Gives what `np.log1p` does. Counts are looked up, which is several times faster."""
    sample = values[:: len(values) // 64 + 1]
    if len(values) < _N_LISTED_COUNTS or np.any(sample != np.floor(sample)):
        return np.asarray(np.log1p(values))
    logs, others = pooled(len(values), values.dtype), pooled(len(values), np.int64)
    values = np.require(values, requirements="A")
    others = others[: _look_up_counts(values, _logs_of_counts(values.dtype.name), logs, others)]
    logs[others] = np.log1p(values[others])
    return logs


@cache
def _logs_of_counts(dtype: str) -> Array:
    return np.asarray(np.log1p(np.arange(_N_LISTED_COUNTS, dtype=dtype)))


def _is_number(value: object) -> bool:
    """Whether it is one real number: Python's, NumPy's or torch's."""
    if isinstance(value, bool | list | tuple):
        return False
    array = np.asarray(value)
    return array.ndim == 0 and array.dtype.kind in "iuf"


def _check_norm(norm: object) -> None:
    if not isinstance(norm, str | None) or norm not in ("l1", "l2", None):
        raise ValueError(f'norm must be "l1", "l2" or None; not {norm!r}.')


@kernel
def _look_up_counts(values: Array, table: Array, found: Array, others: Array) -> int:
    """Looks up the values that are places in the table. Lists the others, and counts them."""
    n_others = 0
    for i in range(len(values)):
        value = values[i]
        count = u64(i64(value if (value >= 0) & (value < len(table)) else 0))
        found[i] = np.copysign(table[count], value)  # for -0.0
        others[u64(n_others)] = i
        n_others += count != value
    return n_others


@kernel
def _scale(indices: Array, values: Array, factors: Array) -> None:
    for i in range(len(values)):
        values[i] *= factors[u64(indices[i])]


@kernel
def _normalize(offsets: Array, values: Array, is_l2: bool, total: float) -> None:
    for row in range(len(offsets) - 1):
        entries, norm = values[offsets[row] : offsets[row + 1]], np.float64(0)
        for value in entries:
            norm += np.float64(value) ** 2 if is_l2 else abs(value)
        factor = total / (np.sqrt(norm) if is_l2 else norm) if norm else 1
        for i in range(len(entries)):
            entries[i] *= factor
