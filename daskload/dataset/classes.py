"""Sorts rows into classes by the values of one or several fields, for `by=` and `stratify=`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from daskload.core.arrays import Array
from daskload.core.rows import Rows
from daskload.core.schema import CategoryType, DenseType
from daskload.dataset.fields import field_type
from daskload.dataset.view import View
from daskload.storage.segment import Segment

_MAX_CLASSES = 10**6


@dataclass(frozen=True, slots=True)
class Classes:
    """Numbers, from 0, the combinations of values that occur in some fields.

    The fields hold categories, integers or booleans. Classes are sorted by the first field's
    value, then by the second's, and so on.
    """

    fields: tuple[str, ...]
    levels: tuple[Array, ...]  # each field's values that occur, ascending; of a category, its codes
    # Those that occur, ascending. Each is a number whose digits are places in `levels`.
    combinations: Array

    @classmethod
    def of(cls, view: View, fields: Sequence[str], keyword: str) -> Classes:
        """Reads the fields. `keyword` is the argument that named them."""
        require_classes(view.segment, fields, keyword)
        levels = tuple(_levels(view, field, keyword) for field in fields)
        classes = cls(tuple(fields), levels, np.arange(len(levels[0])))
        if len(fields) == 1:
            return classes
        if math.prod(map(len, levels)) >= 2**63:
            raise _too_many(keyword, list(fields))
        combinations = _distinct(view, fields, classes._combinations_in, keyword)
        return replace(classes, combinations=combinations)

    def __len__(self) -> int:
        return len(self.combinations)

    def numbers(self, rows: Rows) -> Array:
        """Gives each row's class."""
        combinations = self._combinations_in(rows)
        if len(self.fields) == 1:
            return combinations
        return np.searchsorted(self.combinations, combinations)

    def values(self) -> list[Array]:
        """Gives each class's value, for each field."""
        if not len(self):
            return list(self.levels)
        places = np.unravel_index(self.combinations, [len(each) for each in self.levels])
        return [level[its] for level, its in zip(self.levels, places, strict=True)]

    def keys(self, segment: Segment) -> list[tuple[Any, ...]]:
        """Lists each class's values as users know them. None stands for no category."""
        columns = []
        for field, values in zip(self.fields, self.values(), strict=True):
            if isinstance(segment.schema[field], CategoryType):
                codes = np.ma.masked_less(values, 0)
                columns.append(segment.categories(field).take(codes).to_pylist())
            else:
                columns.append(values.tolist())
        return list(zip(*columns, strict=True))

    def _combinations_in(self, rows: Rows) -> Array:
        combinations = np.zeros(len(rows), np.int64)
        for field, level in zip(self.fields, self.levels, strict=True):
            combinations *= len(level)
            combinations += np.searchsorted(level, _values(field, rows))
        return combinations


def require_classes(segment: Segment, fields: Sequence[str], keyword: str) -> None:
    for field in fields:
        type = field_type(segment, field)
        is_whole = isinstance(type, DenseType) and np.dtype(type.dtype).kind in "biu"
        if not (isinstance(type, CategoryType) or (is_whole and type.kind == "number")):
            raise ValueError(
                f"{keyword} takes a field of categories, integers or booleans, and {field!r} is a "
                f"{type}. Cut it into classes, and add those with daskload.add_fields. Integers "
                f"that some member lacks are floats: convert them as {{'category': {field!r}}}."
            )


def _levels(view: View, field: str, keyword: str) -> Array:
    type = view.segment.schema[field]
    if not isinstance(type, CategoryType):
        return _distinct(view, [field], partial(_values, field), keyword)
    is_found = np.zeros(1 + len(view.segment.categories(field)), bool)
    for codes in view.scan([field], partial(_values, field)):
        is_found[1 + codes] = True
    return np.flatnonzero(is_found) - 1


def _distinct(
    view: View, fields: Sequence[str], numbers_of: Callable[[Rows], Array], keyword: str
) -> Array:
    found = numbers_of(Rows.empty(view.segment.schema.only(fields)))
    for more in view.scan(fields, lambda rows: np.unique(numbers_of(rows))):
        found = np.union1d(found, more)
        if len(found) > _MAX_CLASSES + 1:
            raise _too_many(keyword, fields[0] if len(fields) == 1 else list(fields))
    return found


def _too_many(keyword: str, named: object) -> ValueError:
    return ValueError(
        f"{keyword} takes up to {_MAX_CLASSES:,} classes, and {named!r} has more. Choose another "
        "field."
    )


def _values(field: str, rows: Rows) -> Array:
    return np.asarray(rows.columns[field].values)
