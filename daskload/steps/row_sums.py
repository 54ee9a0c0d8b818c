"""Defines the step that sums or counts each row's features, as quality control of cells does."""

from dataclasses import dataclass, field

import numpy as np

from daskload.core.arguments import flag
from daskload.core.arrays import Array
from daskload.core.builtin_fields import features_of
from daskload.core.jit import kernel, u64
from daskload.core.rows import Column, Csr, Rows
from daskload.core.schema import DenseType
from daskload.steps.base import OPTIONAL, AddsField
from daskload.steps.columns import Columns, ListsColumns, columns_of, count_in_rows
from daskload.steps.serialization import storable


@storable
@dataclass(frozen=True, eq=False, repr=False)
class RowSums(AddsField, ListsColumns):
    """Add a number field with each row's sum, in the features' dtype. The features stay.

    Args:
        name: The name of the new field.
        columns: Sum only these column numbers, feature names or ids. There must be at least one.
        share: Divide the sum of `columns` by that of the whole row. An empty row gives 0.
        nonzero: Count the values that are not zero, as int64: for a cell, its detected genes.
    """

    name: str
    columns: Columns | None = None
    share: bool = field(default=False, kw_only=True)
    nonzero: bool = field(default=False, kw_only=True, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        self._check_name()
        flag("nonzero", self.nonzero)
        if flag("share", self.share) and self.columns is None:
            raise ValueError("share=True needs the columns whose share it is. List them.")
        self._check_columns()

    @property
    def _new_type(self) -> DenseType:
        return DenseType("float64")

    def _apply(self, rows: Rows) -> Rows:
        features = chosen = features_of(rows)
        if self.columns is not None:
            chosen = columns_of(features, np.unique(self._column_numbers(features.type.n_columns)))
        sums = self._sums(chosen)
        dtype = "int64" if self.nonzero and not self.share else features.type.dtype
        if self.share:
            whole = self._sums(features)
            dtype = "float64" if dtype == "int64" else dtype
            sums = np.divide(sums, whole, out=np.zeros(len(rows)), where=whole != 0)
        return rows.with_column(self.name, Column(DenseType(dtype), None, None, sums.astype(dtype)))

    def _sums(self, matrix: Csr) -> Array:
        if self.nonzero or matrix.values is None:
            return count_in_rows(matrix, np.not_equal)
        dtype = "int64" if matrix.type.dtype == "int64" else "float64"
        sums = np.zeros(len(matrix.offsets) - 1, dtype)
        _add_rows(matrix.offsets, np.require(matrix.values, requirements="A"), sums)
        return sums


@kernel
def _add_rows(offsets: Array, values: Array, sums: Array) -> None:
    for row in range(len(sums)):
        total = sums[row]
        for i in range(offsets[row], offsets[row + 1]):
            total += values[u64(i)]
        sums[row] = total
