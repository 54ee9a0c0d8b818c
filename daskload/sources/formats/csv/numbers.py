"""Reads some columns' cells as numbers, exactly, and keeps those that are not zero."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskload.kernels.jit import called, kernel, u64
from daskload.sources.formats.csv.marks import Marks
from daskload.sources.formats.csv.splitting import Cells
from daskload.sources.interface import Entries, ReadOptions, Values
from daskload.sources.text.files import quoted
from daskload.sources.text.numbers import (
    NOT_A_NUMBER,
    RULE_INT64,
    as_values,
    explain_value_fault,
    read_value,
    value_rule,
)
from daskload.sources.text.scanning import NEWLINE, WINDOW, ZERO, is_blank
from daskload.support.arrays import Array, pooled

_TRUE, _FALSE = tuple(b"true"), tuple(b"false")
_ONE = int(np.float64(1).view(np.int64))


@dataclass(frozen=True, slots=True)
class Matrix:
    options: ReadOptions
    places: Array  # of its columns, in the file
    names: list[str]  # of all the file's columns

    def read(self, cells: Cells, first_row: int) -> Entries:
        entries = self._entries(cells, first_row, self.options.dtype)
        return entries.transposed() if self.options.transpose else entries

    def _entries(self, cells: Cells, first_row: int, dtype: str) -> Entries:
        found = pooled(3 * cells.n_rows * len(self.places), np.int64).reshape(3, -1)
        text, offsets = cells.as_numbers()
        size = cells.n_rows, cells.dialect.width
        padded = pooled(len(text) + WINDOW, np.uint8)
        n_found, fault, row, column = _read_cells(
            text, offsets, size, self.places, value_rule(dtype), padded, found
        )
        if fault:
            place = int(self.places[column])
            cell = cells.cell(row, place)
            problem = self._explain(fault, cell, dtype, cells.dialect.marks)
            raise cells.error(row, f"Column {self.names[place]!r} holds {quoted(cell)}. {problem}")
        rows, columns, words = found[:, :n_found]
        return Entries(rows + first_row, columns, as_values(words, dtype))

    def _explain(self, fault: int, cell: bytes, dtype: str, marks: Marks) -> str:
        if fault != NOT_A_NUMBER:
            return explain_value_fault(fault, dtype, is_labels=self.options.is_labels)
        if problem := marks.explain(cell.strip()):
            return problem
        if not cell.strip() and self.options.is_labels:
            return (
                "That is an empty field. Fill it in, or remove the line. If the file has no "
                "labels, pass label_columns=[]."
            )
        if not cell.strip():
            return "That is an empty field. Fill it in, with 0 or nan, or remove the line."
        return f"{explain_value_fault(fault, dtype, is_labels=False)} {self._other_cure()}"

    def _other_cure(self) -> str:
        cure = f"Or choose other {self.options.keyword('columns')}="
        is_table = not (self.options.is_labels or self.options.field or self.options.transpose)
        cure += "; a column of text can be named in label_columns= or fields=" * is_table
        return f"{cure}. Remove a line of units or notes."


class Ids(Matrix):
    """One column of labels, whose numbers the job will make sense of."""

    def read(self, cells: Cells, first_row: int) -> Values:  # type: ignore[override]
        rows, _, values = self._entries(cells, 0, "float64")
        numbers = np.zeros(cells.n_rows)
        numbers[rows] = values
        return Values(first_row + np.arange(cells.n_rows), numbers)

    def _other_cure(self) -> str:
        return "Or, if the labels are names of which some look like numbers, pass label_names=."


@called
def _spells(cell: Array, word: tuple[int, ...]) -> bool:
    if len(cell) != len(word):
        return False
    is_same = True
    for i in range(len(word)):
        is_same &= cell[i] | 0x20 == word[i]
    return is_same


@called
def _read_cell(cell: Array, rule: int, padded: Array) -> tuple[int, int]:
    start, stop = 0, len(cell)
    while start < stop and is_blank(cell[start]):
        start += 1
    while start < stop and is_blank(cell[stop - 1]):
        stop -= 1
    cell = cell[start:stop]
    for i in range(len(cell)):  # the quick way to read a number needs room after it
        padded[i] = cell[i]
    padded[len(cell)] = NEWLINE
    end, fault, word = read_value(padded, 0, rule)
    if fault == NOT_A_NUMBER and _spells(cell, _TRUE):
        return 0, 1 if rule & RULE_INT64 else _ONE
    if fault == NOT_A_NUMBER and _spells(cell, _FALSE):
        return 0, 0
    return NOT_A_NUMBER if end != len(cell) else fault, word


@kernel
def _read_cells(
    text: Array, offsets: Array, size: Any, places: Array, rule: int, padded: Array, found: Array
) -> tuple[int, int, int, int]:
    """Returns the number of entries, and any fault with its row and column."""
    (n_rows, width), n_found = size, 0
    for row in range(n_rows):
        for column in range(len(places)):
            cell = u64(row * (width + 1) + places[column] + 1)
            start, stop = offsets[cell], offsets[cell + u64(1)]
            if stop - start == 1 and text[u64(start)] == ZERO:
                continue
            fault, word = _read_cell(text[start:stop], rule, padded)
            if fault:
                return 0, fault, row, column
            if word if rule & RULE_INT64 else word << 1:  # -0.0 is zero too
                found[0, n_found], found[1, n_found], found[2, n_found] = row, column, word
                n_found += 1
    return n_found, 0, 0, 0
