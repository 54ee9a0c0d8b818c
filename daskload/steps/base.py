"""Defines `Step`, with the hooks that fitting and applying call, and wraps users' functions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.builtin_fields import FEATURES, RESERVED_NAMES, features_of
from daskload.core.errors import DaskloadError, InputError
from daskload.core.meaning import Axis, Meaning
from daskload.core.rows import Csr, Rows
from daskload.core.schema import DenseType, FieldType
from daskload.steps.passes import Passes
from daskload.steps.statistics import Stats

# The statistics that a step can be fitted on. Knowing which outlive a step saves passes.
COUNTS, VALUES, LABEL_COUNTS = "counts", "values", "labels"
OWN_PASS = "own"  # what no other step measures

# Marks a setting that is listed only if it is not the default. So a step that an earlier release
# stored, without that setting, is still the same step.
OPTIONAL = {"is_optional": True}


@dataclass(frozen=True, eq=False)
class Step(ABC):
    """The base of the built-in steps. Write your own as a function.

    Attributes:
        state: What fitting found, such as a factor for each input column; None before that.
    """

    state: Array | None = field(default=None, kw_only=True, repr=False)
    _names_checksum: int | None = field(default=None, kw_only=True, repr=False)  # when fitted
    _width: int | None = field(default=None, kw_only=True, repr=False)  # of its input then
    # What that input meant. Earlier releases kept only the two above.
    _input: Meaning | None = field(default=None, kw_only=True, repr=False)

    _needs: ClassVar[str | None] = None  # the kind of statistics that it is fitted on

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings.items())
        return f"{type(self).__name__}({settings})"

    @property
    def _settings(self) -> dict[str, Any]:
        """What the user has chosen, with any optional settings last."""
        usual, optional = {}, {}
        for each in fields(self):
            value = getattr(self, each.name)
            if each.repr and each.metadata != OPTIONAL:
                usual[each.name] = value
            elif each.repr and value != each.default:
                optional[each.name] = value
        return usual | optional

    @property
    def is_fitted(self) -> bool:
        """Whether it can be applied. A step that learns nothing from the data always can."""
        return self._needs is None or self.state is not None

    @property
    def _keeps(self) -> set[str]:
        """The kinds of statistics that `_carried` gets right, so that they need no new pass."""
        return {LABEL_COUNTS}

    @property
    def _changed_fields(self) -> Sequence[str]:
        """The fields that it acts on. A step that has any leaves features and labels alone."""
        return ()

    def _check_field(self, name: str, type: FieldType) -> None:
        """Raises InputError unless it can act on a field of this type."""
        raise NotImplementedError

    def _fitted(self, stats: Stats) -> Self:
        """Returns a copy with the `state` that it learns from these statistics."""
        return self

    def _fitted_in(self, passes: Passes, features: Axis) -> Self:
        """Does the same in passes of its own, if it needs OWN_PASS."""
        raise NotImplementedError

    def _measured_after(self, earlier: list[Step]) -> list[Step]:
        """Picks those of the earlier steps that the rows go through before it measures them."""
        return [step for step in earlier if not isinstance(step, AddsField)]

    def _named(self, features: Axis) -> Self:
        """Returns the step ready for these input features, with any names looked up."""
        return self

    def _labelled(self, labels: Axis) -> Self:
        """Returns the step ready for these input labels."""
        return self

    def _carried(self, stats: Stats) -> Stats:
        """Works out the statistics of its output from those of its input."""
        return stats

    def _features_after(self, features: Axis) -> Axis:
        return features

    def _labels_after(self, labels: Axis) -> Axis:
        return labels

    def _categories_after(self, name: str, categories: pa.Array) -> pa.Array:
        """Works out the categories of one of its fields."""
        return categories

    def _categories_before(self, name: str, categories: pa.Array) -> pa.Array:
        """Undoes `_categories_after`. Placeholders stand for the categories that were lost."""
        return categories

    @abstractmethod
    def _apply(self, rows: Rows) -> Rows:
        """Returns new rows, and leaves the given ones as they are."""

    def _state_for(self, n_columns: int | None) -> Array:
        """Returns the fitted state, after checking it against the width, if that is given."""
        assert self.state is not None
        if n_columns is not None and len(self.state) != n_columns:
            raise self._other_width(len(self.state), n_columns)
        return self.state

    def _other_width(self, fitted_on: int, n_columns: int) -> InputError:
        return InputError(
            f"{self!r:.200} was fitted on {fitted_on:,} columns, and this data has {n_columns:,}. "
            "Use dataset.like(other) or daskload.convert(source, dest, like=other), where other "
            "is the dataset that it was fitted on; or make a matrix that wide."
        )


Steps = Sequence[Step | Callable[[Any], Any]]  # as users give them


@dataclass(frozen=True, eq=False, repr=False)
class AddsField(Step):
    """Works out a new field from each row's features, which stay."""

    if TYPE_CHECKING:  # each subclass has it at a place of its own among the arguments

        @property
        def name(self) -> str: ...

    @property
    @abstractmethod
    def _new_type(self) -> DenseType:
        """The field's type. Its dtype may turn out to be the features'."""

    @property
    def _keeps(self) -> set[str]:
        return {COUNTS, VALUES, LABEL_COUNTS}

    def _check_name(self) -> None:
        if not (isinstance(self.name, str) and self.name) or self.name in RESERVED_NAMES:
            raise ValueError(
                f"{type(self).__name__} cannot call its field {self.name!r:.80}. Give a name such "
                'as "total".'
            )


class HoldsSteps:
    """Marks an `Encoder`, which can be called like a function but must not pass for a step."""


@dataclass(frozen=True, eq=False)
class Function(Step):
    """A user's function. Only its name can be stored."""

    name: str
    function: Callable[[Any], Any] | None = field(default=None, repr=False)

    def _named(self, features: Axis) -> Self:
        self.require_code()
        return self

    def require_code(self) -> None:
        if self.function is None:
            raise DaskloadError(
                f"One of these steps was the function {self.name}, and code is never stored. Put "
                "that function in its place in the list."
            )

    def _apply(self, rows: Rows) -> Rows:
        from scipy.sparse import csr_array, issparse

        assert self.function is not None
        returned = self.function(features_of(rows).to_scipy().copy())  # its own to edit
        result: Any = returned if issparse(returned) else np.asarray(returned)
        if result.ndim != 2 or result.shape[0] != len(rows) or result.dtype.kind not in "biuf":
            raise InputError(
                f"{self.name} was given {len(rows):,} rows and returned "
                f"{getattr(returned, 'shape', type(returned))}. It must "
                "return a real matrix of as many rows; steps.DropRows drops rows."
            )
        dtype = "int64" if result.dtype.kind in "iu" else np.result_type(result.dtype, "float32")
        matrix = csr_array(result, dtype=dtype)
        matrix.check_format(full_check=True)
        return rows.with_column(FEATURES, Csr.from_scipy(matrix))


def with_values(rows: Rows, values: Array) -> Rows:
    """Returns the rows with other values for the same entries of their features."""
    features = features_of(rows)
    type = replace(features.type, dtype=values.dtype.name, has_values=True)
    return rows.with_column(FEATURES, replace(features, type=type, values=values))


def float_values(rows: Rows) -> Array:
    """Returns the features' values as floats. Integers become float64, which holds them best."""
    values = features_of(rows).with_values().values
    assert values is not None
    return values if values.dtype.kind == "f" else values.astype(np.float64)
