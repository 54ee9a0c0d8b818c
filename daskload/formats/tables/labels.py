"""Reads a single column of labels, and turns its ids, names or yes and no into entries.

The job settles which of those the column holds, for all files at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from daskload.core.categories import as_strings, codes_of
from daskload.core.errors import InputError
from daskload.formats.entries import checked_indices
from daskload.formats.source import Entries, ReadOptions, Shape, Values
from daskload.formats.tables.column_choice import Columns, Cut, Numbers, names_in, parts_of
from daskload.formats.tables.matrices import as_floats, is_list, is_number, is_text, list_lengths
from daskload.formats.tables.tokens import Tokens


@dataclass(frozen=True, slots=True)
class LabelReader:
    """Reads a column with each row's label, or with a list of its labels' names."""

    file: str
    column: str
    is_text: bool
    separator: str | None = None
    shape = Shape(None, has_values=False)

    @classmethod
    def of(
        cls, file: str, columns: Columns, type: pa.DataType, *, are_names: bool = False
    ) -> LabelReader | None:
        """Returns a reader, or None if the columns are a matrix as they stand.

        `type` is that of the first column. With `are_names`, even numbers are the labels' names.
        """
        names = names_in(columns)
        form = list(columns) if isinstance(columns, dict) else []
        has_fill = any(isinstance(part, Numbers) for part in parts_of(columns))
        if len(names) != 1 or form == ["dense"] or has_fill:
            return None
        if isinstance(columns, dict) and "separator" in columns:
            return cls(file, names[0], is_text=True, separator=columns["separator"])
        item = type.value_type if is_list(type) else type
        is_blank = pa.types.is_null(item) and not form  # no row has a label, to show its type
        if are_names or is_blank or is_text(item):
            return cls(file, names[0], is_text=True)
        are_ids = is_number(type) and not pa.types.is_boolean(type) and not form
        return cls(file, names[0], is_text=False) if are_ids else None

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def read(self, batch: pa.RecordBatch, first_row: int) -> Values:
        array = batch[self.column]
        rows = np.arange(first_row, first_row + len(batch))
        if self.separator is not None:
            texts = Tokens.of(array, first_row).as_text(partial(_place, self.file, self.column))
            tokens = texts.split(Cut(self.separator)).present()
            return Values(tokens.rows, tokens.items)
        if self.is_text:
            return self._names(array, rows)
        if array.null_count:
            raise InputError(
                f"{self.file}, row {rows[array.is_null().index(True).as_py()]} (counting from 0), "
                f"column {self.column!r}: found a null. Give the row its label's id, or drop it."
            )
        numbers = as_floats(array) if pa.types.is_decimal(array.type) else array
        return Values(rows, numbers.to_numpy(zero_copy_only=False))

    def _names(self, array: pa.Array, rows: np.ndarray) -> Values:
        if is_list(array.type):
            rows, array = np.repeat(rows, list_lengths(array)), array.flatten()
        try:
            is_declared = pa.types.is_dictionary(array.type)
            names = as_strings(array)
            return Values(rows, names, as_strings(array.dictionary) if is_declared else None)
        except pa.ArrowException as error:
            raise InputError(
                f"{self.file}: the labels in the column {self.column!r} cannot be read as text: "
                f"{error}. Save them in UTF-8."
            ) from None


def by_id(options: ReadOptions, file: str, column: str | None, values: Values) -> Entries:
    """Takes each number for a label's id."""
    if values.data.dtype.kind == "f":
        _refuse_fractions(file, column, values)
    ids = checked_indices(values.rows, values.data, options, partial(_place, file, column))
    return Entries(values.rows, ids, None)


def yes_or_no(no: int, file: str, column: str | None, values: Values) -> Entries:
    """Takes the column for one label, which a row has if its number is 1."""
    is_other = (values.data != 1) & (values.data != no)
    if is_other.any():
        raise InputError(
            f"{_place(file, column, values.rows[is_other.argmax()])}: found "
            f"{values.data[is_other][0]}, where 1 means yes and {no} means no. Correct the row; or "
            f"keep the column as it is, with fields=[{column!r}] and no label_columns."
        )
    rows = values.rows[values.data == 1]
    return Entries(rows, np.zeros(len(rows), np.int64), None)


def by_name(names: pa.Array, file: str, column: str | None, values: Values) -> Entries:
    """Looks each label up among `names`. A null is no label."""
    ids = codes_of(values.data, names)
    if np.count_nonzero(ids < 0) > values.data.null_count:
        first = ((ids < 0) & values.data.is_valid().to_numpy(zero_copy_only=False)).argmax()
        raise InputError(
            f"{_place(file, column, values.rows[first])}: found {values.data[first].as_py()!r:.200}"
            ", which is not among label_names. Add it to them, or correct the row."
        )
    return Entries(values.rows, ids, None).where(ids >= 0)


def _place(file: str, column: str | None, row: int, _: int | None = None) -> str:
    return f"{file}, row {row} (counting from 0)" + (f", column {column!r}" if column else "")


def _refuse_fractions(file: str, column: str | None, values: Values) -> None:
    numbers = values.data
    is_fraction = np.abs(numbers - np.trunc(numbers)) > 0
    if not is_fraction.any():
        return
    first = is_fraction.argmax()
    cure = (
        f"Keep a target as a field: pass fields=[{column!r}] and no label_columns; or as a "
        f"label with values, by label_columns={{'dense': {column!r}}}."
        if column
        else "Give targets as a matrix of one column, as y[:, None] is."
    )
    raise InputError(
        f"{_place(file, column, values.rows[first])}: found {numbers[first]}, which is fractional, "
        f"like a regression target, and one number for each row is a label's id. {cure}"
    )
