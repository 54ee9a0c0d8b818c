"""Turns a request's records into Arrow columns, and names the record that does not fit.

One record shows little of a column's type, so each column is told what it must hold.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.categories import as_strings
from daskload.core.errors import InputError
from daskload.formats.tables.in_memory import MemoryTable
from daskload.formats.tables.matrices import is_list, is_number, is_spark_vector, is_text
from daskload.formats.tables.sequences import split_items
from daskload.formats.tables.tokens import Tokens, holds_tokens

NAME = "the records"
_UNFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)


class Holds(NamedTuple):
    """What a column must hold."""

    what: str  # for messages
    fits: Callable[[pa.DataType], bool]
    blank: pa.DataType  # its type if all its cells are None
    is_textual: bool = False  # so that 7 and "7" are the same
    cast: pa.DataType | None = None  # a type that it must go into without a change
    is_sequence: bool = False
    separator: str | None = None  # of a sequence that is given as text


def _item_of(type: pa.DataType) -> pa.DataType:
    type = type.value_type if is_list(type) else type
    return type.value_type if pa.types.is_dictionary(type) else type


def _is_numbers(type: pa.DataType) -> bool:
    return is_number(_item_of(type)) or pa.types.is_null(_item_of(type)) or is_spark_vector(type)


def _is_labels(type: pa.DataType) -> bool:
    return is_text(_item_of(type)) or _is_numbers(type)


def _is_flat(type: pa.DataType) -> bool:
    return not pa.types.is_nested(type)


NUMBER = Holds("a number", lambda type: _is_flat(type) and _is_numbers(type), pa.float64())
NUMBERS = Holds("a number or a list of numbers", _is_numbers, pa.list_(pa.float64()))
TOKENS = Holds(
    "a string, an integer or a list of them", holds_tokens, pa.large_string(), is_textual=True
)
# One string may be a sentence, or a list that was written out, and would be one unseen token.
TOKEN_LISTS = Holds(
    "a list of tokens, as the training data had,",
    lambda type: holds_tokens(type) and not _is_flat(type),
    pa.large_list(pa.large_string()),
    is_textual=True,
)
TEXT = Holds(
    "text, or a list of strings,",
    lambda type: holds_tokens(type) and not pa.types.is_map(type),
    pa.large_string(),
    is_textual=True,
)
PADDED = Holds(
    "text, since the training file had leading zeros (in pandas, read it with dtype=str),",
    lambda type: _is_flat(type) and is_text(_item_of(type)),
    pa.large_string(),
    is_textual=True,
)
CATEGORY = Holds("a string or an integer", _is_flat, pa.large_string(), is_textual=True)
LABEL_NAMES = Holds("a label or a list of labels", _is_labels, pa.large_string(), is_textual=True)


def values_of(type: pa.DataType, width: int | None = None) -> Holds:
    """Asks for a number of this type, or a list of `width` of them. Floats are rounded later."""
    is_whole = pa.types.is_integer(type)
    if width is None:
        if is_whole:
            return NUMBER._replace(what=f"an integer that fits {type}", blank=type, cast=type)
        return NUMBER._replace(blank=type)
    items = type if is_whole else pa.float64()
    what = f"a list of {width:,} {'integers' if is_whole else 'numbers'}"
    return NUMBERS._replace(what=what, blank=pa.list_(items, width), cast=pa.list_(items, width))


def sequences(separator: str | None) -> Holds:
    """Asks for lists; or, with a separator, for text too. Their reader checks the items."""

    def fits(type: pa.DataType) -> bool:
        return _is_flat(type.value_type) if is_list(type) else bool(separator) and _is_flat(type)

    what = f"a list, or text with {separator!r} between its items," if separator else "a list"
    blank = pa.large_list(pa.large_string())
    return Holds(what, fits, blank, is_textual=True, is_sequence=True, separator=separator)


def times(type: pa.DataType) -> Holds:
    """Asks for times of this type, which may also be written in ISO 8601."""
    zone = "with" if getattr(type, "tz", None) else "without"
    return Holds(f"a time {zone} a time zone", pa.types.is_temporal, type)


class Records:
    """A list of dicts, or a pandas or Arrow table."""

    def __init__(self, records: Any) -> None:
        self._rows: Sequence[Mapping[str, Any]] = ()
        self._table: MemoryTable | None = None
        if isinstance(records, list | tuple):
            self._rows = records
            self.n_rows = len(records)
            if not all(issubclass(kind, Mapping) for kind in set(map(type, records))):
                number = next(n for n, each in enumerate(records) if not isinstance(each, Mapping))
                raise InputError(
                    f"Record {number} (counting from 0) is {records[number]!r:.80}, which is not a "
                    "mapping. Give each record as a dict from its columns' names to their values."
                )
        else:
            self._table = records if isinstance(records, MemoryTable) else MemoryTable(records)
            self.n_rows = self._table.n_rows

    @property
    def columns(self) -> list[str]:
        """The columns that any record has."""
        if self._table is not None:
            return self._table.columns
        return list(dict.fromkeys(chain.from_iterable(self._rows)))

    @property
    def first_columns(self) -> Collection[str]:
        return self._table.columns if self._table is not None else self._rows[0].keys()

    def present(self, columns: Sequence[str]) -> set[str]:
        """Returns those of `columns` that any record has."""
        if self._table is not None:
            return set(columns).intersection(self._table.columns)
        return {column for column in columns if any(column in row for row in self._rows)}

    def strings(
        self, columns: Sequence[str], padded: Collection[str], *, only_tidy: bool
    ) -> pa.Array | None:
        """Returns these columns' cells row after row, in one call to Arrow, which is quick.

        It returns None unless all are strings or integers, and for an integer in one of the
        `padded` columns. With `only_tidy`, it does so too if a `Spelling` might change any cell.
        """
        if self._table is not None:
            return None
        try:
            cells = list(map(itemgetter(*columns), self._rows))
        except KeyError:
            return None
        cells = list(chain.from_iterable(cells)) if len(columns) > 1 else cells
        kinds = set(map(type, cells))
        if not kinds <= {str, int, type(None)}:
            return None
        if int in kinds:
            if any(type(row.get(column)) is int for column in padded for row in self._rows):
                return None
            cells = [str(cell) if type(cell) is int else cell for cell in cells]
        if only_tidy:
            text = "\0".join(["", *filter(None, cells), ""])
            if any(mark in text for mark in ("\0 ", " \0", ".0\0", ",0\0", "\\N")):
                return None
        with suppress(UnicodeError):
            return pa.array(cells, pa.large_string())
        return None

    def array(self, column: str, holds: Holds) -> pa.Array:
        """Returns a column as Arrow, or names the record that does not hold what it must."""
        if self._table is not None and column not in self._table.columns:
            raise InputError(
                f"The table lacks the column {column!r}. Add it, or rename the one that holds it. "
                f"It has: {', '.join(self._table.columns)[:1000]}."
            )
        if self._table is not None and self._table.columns.count(column) > 1:
            raise InputError(f"The table has several columns named {column!r}. Rename them.")
        with suppress(*_UNFIT):
            return _fitted(self._arrow(column), holds)
        of_cells = _of_sequence_cells if holds.is_sequence else _of_cells
        return of_cells(self._cells(column), column, holds)

    def _arrow(self, column: str) -> pa.Array:
        if self._table is not None:
            return self._table.arrow(column).combine_chunks()
        return pa.array(self._cells(column), from_pandas=True)

    def _cells(self, column: str) -> list[Any]:
        if self._table is not None:
            return self._table.cells(column)
        try:
            return list(map(itemgetter(column), self._rows))
        except KeyError:
            number = next(n for n, row in enumerate(self._rows) if column not in row)
            raise InputError(
                f"Record {number} (counting from 0) lacks the column {column!r}. Give it a value, "
                f"or None if it has none. It has: {list(self._rows[number])!r:.500}."
            ) from None


def _fitted(array: pa.Array, holds: Holds) -> pa.Array:
    """Raises ValueError, or one of Arrow's errors, if the array does not hold what it must."""
    if array.null_count == len(array):
        return pa.nulls(len(array), holds.blank)
    if pa.types.is_temporal(holds.blank) and is_text(array.type):
        return as_strings(array).cast(holds.blank)
    if holds.is_textual and is_list(array.type) and pa.types.is_null(array.type.value_type):
        return array.cast(pa.large_list(pa.large_string()))
    if not holds.fits(array.type):
        raise ValueError
    return array if holds.cast is None else array.cast(holds.cast)


def _of_cells(cells: list[Any], column: str, holds: Holds) -> pa.Array:
    """Converts cell by cell, where Arrow found no one type for the column, or the wrong one."""
    arrays = []
    for number, cell in enumerate(cells):
        try:
            arrays.append(_fitted(_of_cell(cell, holds), holds))
        except _UNFIT:
            raise _unfit(number, column, cell, holds.what) from None
    filled = [(number, array) for number, array in enumerate(arrays) if not array.null_count]
    if holds.is_textual and not any(pa.types.is_map(array.type) for _, array in filled):
        return _as_texts(arrays, column)
    first = filled[0][1].type if filled else holds.blank
    # JSON has one kind of number, so an integer, a float and a boolean may share a column.
    type = pa.float64() if is_number(first) and holds.cast is None else first
    for number, array in enumerate(arrays):
        try:
            arrays[number] = pa.nulls(1, type) if array.null_count else array.cast(type)
        except _UNFIT:
            what = f"{_in_words(first)}, as in other records,"
            raise _unfit(number, column, cells[number], what) from None
    return pa.concat_arrays(arrays)


def _of_sequence_cells(cells: list[Any], column: str, holds: Holds) -> pa.Array:
    """Converts cells of several types to lists of strings, which a reader parses as it needs to."""
    lists = []
    for number, cell in enumerate(cells):
        try:
            lists.append(_strings_in(cell, holds))
        except _UNFIT:
            raise _unfit(number, column, cell, holds.what) from None
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, lists)]), pa.concat_arrays(lists))


def _strings_in(cell: Any, holds: Holds) -> pa.Array:
    try:
        array = pa.array([cell], from_pandas=True)
    except _UNFIT:  # such as a list of integers and strings
        array = _of_cell(cell, holds)
    array = _fitted(array, holds)
    if is_list(array.type):
        return as_strings(array.flatten())
    return split_items(Tokens.of(as_strings(array), 0), holds.separator or " ").items


def _in_words(type: pa.DataType) -> str:
    if is_number(type):
        return "a number"
    return "a list" if is_list(type) else str(type)


def _of_cell(cell: Any, holds: Holds) -> pa.Array:
    if isinstance(cell, Mapping) and holds in (TOKENS, TOKEN_LISTS):
        weights = [(str(token), weight) for token, weight in cell.items()]
        return pa.array([weights], pa.map_(pa.string(), pa.float64()))
    if isinstance(cell, list | tuple) and holds.is_textual:
        cell = [str(item) if type(item) is int else item for item in cell]
    return pa.array([cell], from_pandas=True)


def _as_texts(arrays: list[pa.Array], column: str) -> pa.Array:
    """Joins cells as strings; or as lists of them, if any is a list."""
    items = [array.flatten() if is_list(array.type) else array for array in arrays]
    for number, array in enumerate(items):
        if not pa.types.is_floating(array.type):
            continue
        for value in array.to_pylist():
            if value is not None and not value.is_integer():
                raise _unfit(number, column, value, "a string or an integer")
    strings = pa.concat_arrays([as_strings(array) for array in items])
    if not any(is_list(array.type) for array in arrays):
        return strings
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, items)]), strings)


def _unfit(number: int, column: str, cell: Any, what: str) -> InputError:
    return InputError(
        f"Record {number} (counting from 0), column {column!r}: found {cell!r:.80}, which is a "
        f"{type(cell).__name__}. Give {what} there."
    )
