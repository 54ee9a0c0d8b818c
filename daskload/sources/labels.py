"""A column with each row's label, or with a list of its labels' names."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from daskload.sources.column_choice import Columns, names_in
from daskload.sources.interface import Shape, Values
from daskload.sources.tables import as_floats, is_list, is_number, is_text, list_lengths
from daskload.support.errors import InputError
from daskload.table.categories import as_strings


@dataclass(frozen=True, slots=True)
class LabelReader:
    file: str
    column: str
    is_text: bool
    shape = Shape(None, has_values=False)

    @classmethod
    def of(cls, file: str, columns: Columns, type: pa.DataType) -> LabelReader | None:
        """None if the columns are a matrix as they stand. `type` is that of the first."""
        names, form = names_in(columns), list(columns) if isinstance(columns, dict) else []
        if len(names) != 1 or form == ["dense"]:
            return None
        if is_text(type.value_type if is_list(type) else type):
            return cls(file, names[0], is_text=True)
        are_ids = is_number(type) and not pa.types.is_boolean(type) and not form
        return cls(file, names[0], is_text=False) if are_ids else None

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def read(self, batch: pa.RecordBatch, first_row: int) -> Values:
        array, rows = batch[self.column], np.arange(first_row, first_row + len(batch))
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
            return Values(
                rows, as_strings(array), as_strings(array.dictionary) if is_declared else None
            )
        except pa.ArrowException as error:
            raise InputError(
                f"{self.file}: the labels in the column {self.column!r} cannot be read as text: "
                f"{error}. Save them in UTF-8."
            ) from None
