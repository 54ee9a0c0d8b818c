"""The step that makes a field."""

from dataclasses import dataclass, field

import numpy as np

from daskload.kernels.jit import kernel, u64
from daskload.segments.builtin import RESERVED_NAMES, features_of
from daskload.step_kinds.base import COUNTS, LABEL_COUNTS, VALUES
from daskload.step_kinds.choosing import Columns, ListsColumns, columns_of
from daskload.support.arguments import flag
from daskload.support.arrays import Array
from daskload.table.rows import Column, Csr, Rows
from daskload.table.schema import DenseType


@dataclass(frozen=True, eq=False)
class RowSums(ListsColumns):
    """Add a number field with each row's sum, in the features' dtype. The features stay.

    Args:
        name: The name of the new field.
        columns: Sum only these column numbers or feature names. There must be at least one.
        share: Divide the sum of `columns` by that of the whole row. An empty row gives 0.
    """

    name: str
    columns: Columns | None = None
    share: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name) or self.name in RESERVED_NAMES:
            raise ValueError(
                f'RowSums cannot call its field {self.name!r:.80}. Give a name such as "total".'
            )
        if flag("share", self.share) and self.columns is None:
            raise ValueError("share=True needs the columns whose share it is. List them.")
        self._check_columns()

    @property
    def _keeps(self) -> set[str]:
        return {COUNTS, VALUES, LABEL_COUNTS}

    def _apply(self, rows: Rows) -> Rows:
        features = chosen = features_of(rows)
        if self.columns is not None:
            chosen = columns_of(features, np.unique(self._column_numbers(features.type.n_columns)))
        sums, dtype = _sums(chosen), features.type.dtype
        if self.share:
            whole, dtype = _sums(features), "float64" if dtype == "int64" else dtype
            sums = np.divide(sums, whole, out=np.zeros(len(rows)), where=whole != 0)
        return rows.with_column(self.name, Column(DenseType(dtype), None, None, sums.astype(dtype)))


def _sums(matrix: Csr) -> Array:
    if matrix.values is None:
        return np.diff(matrix.offsets)
    sums = np.zeros(len(matrix.offsets) - 1, "int64" if matrix.type.dtype == "int64" else "float64")
    _add_rows(matrix.offsets, np.require(matrix.values, requirements="A"), sums)
    return sums


@kernel
def _add_rows(offsets: Array, values: Array, sums: Array) -> None:
    for row in range(len(sums)):
        total = sums[row]
        for i in range(offsets[row], offsets[row + 1]):
            total += values[u64(i)]
        sums[row] = total
