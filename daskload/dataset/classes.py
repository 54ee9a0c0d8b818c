"""A field whose values are classes: a category, an integer or a boolean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskload.dataset.fields import field_type
from daskload.dataset.view import View
from daskload.segments.interface import Segment
from daskload.support.arrays import Array
from daskload.table.categories import MAX_CATEGORIES
from daskload.table.rows import Rows
from daskload.table.schema import CategoryType, DenseType


@dataclass(frozen=True, slots=True)
class Classes:
    field: str
    values: Array  # those that occur, ascending; of a category, its codes

    @classmethod
    def of(cls, view: View, field: str, keyword: str) -> Classes:
        """Reads the field once. `keyword` is the argument that named it."""
        type = field_type(view.segment, field)
        is_whole = isinstance(type, DenseType) and np.dtype(type.dtype).kind in "biu"
        if not (isinstance(type, CategoryType) or (is_whole and type.kind == "number")):
            raise ValueError(
                f"{keyword} takes a field of categories, integers or booleans, and {field!r} is a "
                f"{type}. Cut it into classes, and add those with daskload.add_fields."
            )
        if isinstance(type, CategoryType):
            is_found = np.zeros(1 + len(view.segment.categories(field)), bool)
            for codes in view.scan([field], lambda rows: _values(rows, field)):
                is_found[1 + codes] = True
            return cls(field, np.flatnonzero(is_found) - 1)
        values = np.empty(0, type.value_dtype)
        for found in view.scan([field], lambda rows: np.unique(_values(rows, field))):
            values = np.union1d(values, found)
            if len(values) > MAX_CATEGORIES + 1:
                raise ValueError(
                    f"{keyword} takes up to {MAX_CATEGORIES:,} classes, and {field!r} has more. "
                    "Choose another field."
                )
        return cls(field, values)

    def __len__(self) -> int:
        return len(self.values)

    def numbers(self, rows: Rows) -> Array:
        """Each row's class, from 0."""
        return np.searchsorted(self.values, _values(rows, self.field))

    def keys(self, segment: Segment) -> list[Any]:
        """As users know them. None stands for the rows without a category."""
        if not isinstance(segment.schema[self.field], CategoryType):
            return list(self.values.tolist())
        names = segment.categories(self.field).take(self.values[self.values >= 0]).to_pylist()
        return [None] * (len(self) - len(names)) + list(names)


def _values(rows: Rows, field: str) -> Array:
    return np.asarray(rows.columns[field].values)
