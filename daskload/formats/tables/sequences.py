"""Reads a field of sequences from a column of lists, or from text that has a separator.

Its `Values` have a row for each item. Separated text does not show its items' type, and nor do
empty lists. Such a reader is **open**: it gives strings, until `widening.py` has seen every file.
"""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.casting import rounded
from daskload.core.errors import InputError
from daskload.core.rows import Column, flat_array, text_of
from daskload.core.schema import DenseType, SequenceType
from daskload.formats.source import Values
from daskload.formats.tables.column_choice import Cut
from daskload.formats.tables.field_readers import can_hold, dtype_of, fill_for, nulls_in, numbers_of
from daskload.formats.tables.field_specs import FieldSpec
from daskload.formats.tables.matrices import decoded, is_list, is_text
from daskload.formats.tables.tokens import Tokens
from daskload.formats.text.cells import CellKind, each_kind, kinds_of, type_of, typed

OF_CATEGORIES = SequenceType("int64", has_categories=True)


@dataclass(frozen=True, slots=True)
class SequenceReader:
    file: str
    name: str
    columns: tuple[str, ...]
    shape: SequenceType
    separator: str | None
    fill: float | None
    is_open: bool

    @classmethod
    def of(cls, spec: FieldSpec, file: str, type: pa.DataType) -> SequenceReader:
        """Makes the reader of a column of this type."""
        separator = spec.cut.separator
        item = type.value_type if is_list(type) else type
        is_blank = pa.types.is_null(item)
        is_cut = separator is not None and not pa.types.is_nested(type)
        own = _sequence_of(item) if is_list(type) or is_blank else None
        if own is None and not is_cut:
            example = json.dumps(
                {"sequence": spec.columns[0], "separator": " "}, ensure_ascii=False
            )
            raise InputError(
                f"{file}: the field {spec.name!r} cannot be made from the column "
                f"{spec.columns[0]!r}, which holds {type}. A sequence needs lists of numbers, "
                f"times or strings; or text, and the separator of its items, as in {example}."
            )
        known = spec.sequence_type or (None if spec.categories is None else OF_CATEGORIES)
        is_open = is_cut or is_blank
        reader = cls(file, spec.name, spec.columns, OF_CATEGORIES, separator, spec.fill, is_open)
        if known is None and is_open:
            return reader
        return reader.with_type(known or own or OF_CATEGORIES)

    def with_type(self, type: SequenceType) -> SequenceReader:
        """Makes a reader that gives items of this type, and refuses any that would change."""
        if self.fill is not None and not can_hold(type.value_dtype, self.fill):
            raise InputError(
                f"{self.file}: the field {self.name!r} is a {type}, which cannot hold its fill of "
                f"{self.fill}. Choose another fill."
            )
        return replace(self, shape=type, is_open=False)

    def read(self, batch: pa.RecordBatch, first_row: int) -> Values:
        cells = batch[self.columns[0]]
        tokens = Tokens.of(cells, first_row)
        if not is_list(cells.type):
            tokens = split_items(tokens.as_text(self._place), self.separator or " ")
        if self.shape.has_categories:
            return Values(tokens.rows, tokens.as_text(self._place).items)
        if not len(tokens.rows):
            return Values(tokens.rows, np.empty(0, self.shape.value_dtype))
        if is_text(tokens.items.type):
            tokens = self._parsed(tokens.as_text(self._place))
        if not is_list(cells.type):
            tokens = _without_lone_nulls(tokens)
        return Values(tokens.rows, self._numbers(tokens.rows, decoded(tokens.items)))

    def _parsed(self, tokens: Tokens) -> Tokens:
        """Reads strings as the numbers or times that they spell."""

        def type_for(strings: pa.Array) -> pa.DataType | None:
            kinds = kinds_of(strings)
            type = type_of(kinds, is_verbatim=False, is_number=True) if kinds else pa.null()
            return type if type is not None and self._takes(type) else None

        rows, strings, _ = tokens
        type = type_for(strings)
        if type is None:
            first = _first_refused(len(rows), lambda n: type_for(strings[:n]) is None)
            raise self._unfit(rows[first], strings[first])
        return Tokens(rows, pa.nulls(len(rows)) if type == pa.null() else typed(strings, type))

    def _takes(self, type: pa.DataType) -> bool:
        """Tells whether items of this type are numbers as the field's are, or times of its kind."""
        own = _sequence_of(type)
        if own is None or own.has_categories:
            return bool(type == pa.null())
        ours, theirs = (
            (each.is_time and np.dtype(each.dtype).kind, each.timezone is None)
            for each in (self.shape, own)
        )
        return ours == theirs

    def _numbers(self, rows: Array, items: pa.Array) -> Array:
        if not self._takes(items.type):
            raise self._unfit(rows[0], items[0])
        is_null = nulls_in(items)
        if is_null.all():
            values = np.zeros(len(items), self.shape.value_dtype)
        else:
            found = numbers_of(items)
            is_null = is_null | np.isnan(found) if found.dtype.kind == "f" else is_null
            found = np.where(is_null, found.dtype.type(0), found) if is_null.any() else found
            values = self._cast(rows, items, found)
        if not is_null.any():
            return values
        fill = fill_for(self.shape, self.fill)
        if fill is None:
            raise InputError(
                f"{self._place(rows[is_null.argmax()])}: an item is null, and a {self.shape} has "
                f"no null. Give the field {self.name!r} a 'fill', such as 0, to stand for one."
            )
        return np.where(is_null, np.array(fill, values.dtype), values)

    def _cast(self, rows: Array, items: pa.Array, found: Array) -> Array:
        own = DenseType(np.dtype(dtype_of(items.type)).name)
        found = found.astype(own.value_dtype, copy=False)

        def cast(n_items: int) -> Array | None:
            try:
                return rounded(Column(own, None, None, found[:n_items]), self.shape).values
            except ValueError:
                return None

        values = cast(len(found))
        if values is None:
            first = _first_refused(len(found), lambda n: cast(n) is None)
            raise self._unfit(rows[first], items[first])
        return values

    def _place(self, row: int) -> str:
        return f"{self.file}, row {row} (counting from 0), column {self.columns[0]!r}"

    def _unfit(self, row: int, item: pa.Scalar) -> InputError:
        return InputError(
            f"{self._place(row)}: found the item {item.as_py()!r:.80}, which the field "
            f"{self.name!r} cannot hold, as it is a {self.shape}. Correct the item, or save the "
            "column with one type wherever it comes from."
        )


def item_kinds(strings: pa.Array) -> CellKind:
    """Finds the kinds of text among an open reader's items. Words show themselves at once."""
    if (each_kind(strings[:64]) == CellKind.TEXT).any():
        return CellKind.TEXT
    return kinds_of(strings)


def type_of_items(kinds: CellKind) -> SequenceType:
    """Types separated items as the cells of a CSV column would be. What is in doubt stays text."""
    type = type_of(kinds, is_verbatim=False) if kinds else None
    return (None if type is None else _sequence_of(type)) or OF_CATEGORIES


def split_items(cells: Tokens, separator: str) -> Tokens:
    """Cuts large strings into items. An empty one is null, unless it only ends its row."""
    import pyarrow.compute as pc  # slow to import

    parts = cells.split(Cut(separator))
    if separator == " ":
        return parts.present()
    rows, items, _ = parts
    is_empty = np.diff(np.asarray(text_of(items).offsets)) == 0
    if not is_empty.any():
        return parts
    is_kept = ~(is_empty & _ends_row(rows))
    items = pc.if_else(flat_array(is_empty), None, items)
    return Tokens(rows[is_kept], items.filter(flat_array(is_kept)))


def _without_lone_nulls(tokens: Tokens) -> Tokens:
    """Takes a cell such as NA for a null list, and not for a list of one null."""
    rows, items, _ = tokens
    if not items.null_count:
        return tokens
    ends_row = _ends_row(rows)
    is_kept = ~(nulls_in(items) & ends_row & np.roll(ends_row, 1))
    return Tokens(rows[is_kept], items.filter(flat_array(is_kept)))


def _ends_row(rows: Array) -> Array:
    return np.append(rows[1:] != rows[:-1], True)


def _sequence_of(item: pa.DataType) -> SequenceType | None:
    """Gives the type of a sequence of such items, or None if there is none."""
    if is_text(item) or pa.types.is_null(item):
        return OF_CATEGORIES
    dtype = dtype_of(item)
    return None if dtype is None else SequenceType(dtype.name, timezone=getattr(item, "tz", None))


def _first_refused(n_items: int, refuses_first: Callable[[int], bool]) -> int:
    """Finds the first item at fault, given a test of the first so many."""
    return bisect_left(range(1, n_items), True, key=refuses_first)
