"""Defines the base of the steps that change values, which points them at the features or a field.

Such a step is written once, for features. A field is shown to it as if it were the features.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from daskload.core.arrays import Array
from daskload.core.builtin_fields import FEATURES, RESERVED_NAMES, features_of
from daskload.core.errors import InputError
from daskload.core.rows import Column, Csr, Rows
from daskload.core.schema import DenseType, FieldType, MatrixType
from daskload.steps.base import OPTIONAL, Step


@dataclass(frozen=True, eq=False, repr=False)
class ChangesValues(Step):
    """A step that changes the values of the features, or else those of `field`."""

    field: str | None = dataclasses.field(default=None, kw_only=True, metadata=OPTIONAL)

    _compares_columns: ClassVar[bool] = False  # so that it makes no sense of a single number

    def __post_init__(self) -> None:
        if not isinstance(self.field, str | None):
            raise TypeError(
                f"field is one field's name, not {self.field!r:.80}. Give each field its own step."
            )
        if self.field in RESERVED_NAMES:
            raise ValueError(
                f"field cannot be {self.field!r}. Name one of dataset.fields; or leave it out, "
                "and the step acts on the features."
            )

    @property
    def _changed_fields(self) -> Sequence[str]:
        return () if self.field is None else (self.field,)

    def _check_field(self, name: str, type: FieldType) -> None:
        is_time = isinstance(type, DenseType) and type.is_time
        if type.kind == "sequence":
            raise InputError(
                f"{self} takes a number, vector or matrix field, and {name!r} is a {type}. Change "
                "its values in a loader's transform=, or in the model."
            )
        if type.kind in ("category", "text") or is_time:
            raise InputError(
                f"{self} takes a number, vector or matrix field, and {name!r} is a {type}. Name "
                "another field, or convert this one as a number."
            )
        if self._compares_columns and type.kind == "number":
            raise InputError(
                f"{self} weighs a row's columns against each other, and {name!r} is one number. "
                "To scale it, use steps.Standardize or steps.MaxAbsScale."
            )

    def _apply(self, rows: Rows) -> Rows:
        if self.field is None:
            return self._with_new_features(rows)
        column = rows.columns.get(self.field)
        if column is None:  # a loader or an encoder may go without it
            return rows
        if isinstance(column, Csr):
            changed = self._with_new_features(Rows(rows.ids, {FEATURES: column}))
            return rows.with_column(self.field, features_of(changed))
        values = self._new_table(table_of(column), rows.ids)
        return rows.with_column(self.field, _with_table(column, values))

    @abstractmethod
    def _with_new_features(self, rows: Rows) -> Rows:
        """Returns the rows with other features, and leaves the given ones as they are."""

    def _new_table(self, table: Array, ids: Array) -> Array:
        """Changes the values of a number or vector field, as a matrix that stores every one."""
        changed = features_of(self._with_new_features(Rows(ids, {FEATURES: _as_matrix(table)})))
        return np.asarray(changed.values).reshape(table.shape)


def table_of(column: Column) -> Array:
    """Gives a number or vector field as rows of floats. Only float32 does not become float64."""
    values = np.asarray(column.values)
    table = values[:, None] if values.ndim == 1 else values
    return table if table.dtype == np.float32 else table.astype(np.float64, copy=False)


def with_float32_fields(steps: Sequence[Step], rows: Rows) -> Rows:
    """Rounds the fields whose values the steps have changed to what a model takes.

    That comes after all steps, since a large offset must be taken away before it is rounded.
    """
    names = {step.field for step in steps if isinstance(step, ChangesValues) and step.field}
    for name in names & rows.columns.keys():
        rows = rows.with_column(name, _as_float32(name, rows.columns[name]))
    return rows


def _as_float32(name: str, column: Column) -> Column:
    try:
        with np.errstate(over="raise", under="ignore"):
            values = None if column.values is None else column.values.astype("float32", copy=False)
    except FloatingPointError:
        raise InputError(
            f"After its steps, the field {name!r} holds a value that is too large for float32. "
            "End them with steps.Log1p, steps.Standardize or steps.Clip."
        ) from None
    return replace(column, type=_with_dtype(column.type, "float32"), values=values)


def _with_table(column: Column, table: Array) -> Column:
    values = table.reshape(np.asarray(column.values).shape)
    return replace(column, type=_with_dtype(column.type, values.dtype.name), values=values)


def _with_dtype(type: FieldType, dtype: str) -> FieldType:
    assert isinstance(type, DenseType | MatrixType)
    return replace(type, dtype=dtype)


def _as_matrix(table: Array) -> Csr:
    n_rows, width = table.shape
    type = MatrixType(width, table.dtype.name, has_values=True)
    indices = np.tile(np.arange(width, dtype=np.int32), n_rows)
    return Csr(type, np.arange(n_rows + 1) * width, indices, table.ravel())
