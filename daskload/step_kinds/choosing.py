"""Columns that a user lists by number or name, and cutting a matrix down to some columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from daskload.kernels.jit import kernel, u64
from daskload.segments.axis import Axis
from daskload.step_kinds.base import Step
from daskload.support.arrays import Array, offsets_of
from daskload.support.errors import InputError
from daskload.table.rows import Csr

Columns = Sequence[int] | Sequence[str] | Array

_MAX_INDEXED_COLUMNS = 2**21  # selecting goes through a table as wide as the matrix


@dataclass(frozen=True, eq=False)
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
        """Names are looked up anew in each dataset, whose features may be in another order."""
        if self.columns is None:
            return self
        names = (features.names or features.fitting_names()) if self._is_by_name else None
        is_as_fitted = self._numbers is not None and self._width == features.n_columns
        if self._is_by_name and names is None and is_as_fitted and not features.is_mixed:
            return self
        counts, places = Counter(names), {name: place for place, name in enumerate(names or ())}
        for name in self._listed:
            if isinstance(name, str) and counts[name] != 1:
                raise InputError(
                    f"{counts[name]} features are named {name!r}. Check the name against "
                    "feature_names, or select by column number; names are lost after hashing or a "
                    "function."
                )
        numbers = [places[name] if isinstance(name, str) else name for name in self._listed]
        return replace(self, _numbers=np.array(numbers, np.int64))

    def _column_numbers(self, n_columns: int) -> Array:
        if self._numbers is None and self._is_by_name:
            raise InputError(
                f"{type(self).__name__} lists features by name, and a matrix has none. Look them "
                "up first: steps.fit(dataset, recipe), on a dataset that has those names."
            )
        numbers = np.array(self._listed, np.int64) if self._numbers is None else self._numbers
        if len(outside := numbers[(numbers < 0) | (numbers >= n_columns)]):
            raise InputError(
                f"{type(self).__name__} wants column {outside[0]}, and the data has {n_columns:,}. "
                "Check the list, or convert the data with a larger n_features."
            )
        return numbers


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


def columns_of(matrix: Csr, columns: Array) -> Csr:
    """These columns, in this order. They lie within the matrix, and may repeat."""
    is_ascending = (columns[1:] > columns[:-1]).all()
    distinct, order = (columns, None) if is_ascending else np.unique(columns, return_inverse=True)
    type = replace(matrix.type, n_columns=len(distinct), names_checksum=None)
    # Making the table does not pay for a few rows.
    if matrix.type.n_columns > min(_MAX_INDEXED_COLUMNS, 256 * len(matrix.indices)):
        places = np.searchsorted(distinct, matrix.indices)
        keep = np.append(distinct, -1)[places] == matrix.indices
        offsets, entries = offsets_of(keep)[matrix.offsets], np.flatnonzero(keep)
        indices = places[entries].astype(type.index_dtype)
    else:
        table = np.full(matrix.type.n_columns, -1, np.int32)
        table[distinct] = np.arange(len(distinct))
        offsets, entries = np.zeros_like(matrix.offsets), np.empty(len(matrix.indices), np.int64)
        _find_kept(matrix.offsets, matrix.indices, table, offsets, entries)
        entries = entries[: offsets[-1]]
        indices = table[matrix.indices[entries]]
    kept = Csr(type, offsets, indices, None if matrix.values is None else matrix.values[entries])
    if order is None:
        return kept
    return Csr.from_scipy(kept.to_scipy()[:, order], has_values=type.has_values)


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
