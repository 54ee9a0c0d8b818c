"""Reads a CSV file's cells straight into row names, matrices and label ids."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, pooled
from daskload.core.builtin_fields import ROW_NAME
from daskload.core.jit import called, kernel, u64
from daskload.formats.csv.cells import Cells
from daskload.formats.csv.marks import Marks
from daskload.formats.source import (
    Chunk,
    Entries,
    ReadOptions,
    Values,
)
from daskload.formats.tables.matrices import STRINGS_AS_FEATURES
from daskload.formats.text.cells import (
    as_integers,
    typed,
)
from daskload.formats.text.files import quoted
from daskload.formats.text.numbers import (
    NOT_A_NUMBER,
    RULE_INT64,
    as_values,
    explain_value_fault,
    read_value,
    value_rule,
)
from daskload.formats.text.scanning import NEWLINE, WINDOW, ZERO, is_blank

_TRUE, _FALSE = tuple(b"true"), tuple(b"false")
_ONE = int(np.float64(1).view(np.int64))


@dataclass(frozen=True, slots=True)
class HeaderPiece:
    """Gives the names in a transposed file's header as row names."""

    names: list[str]

    @property
    def n_bytes(self) -> int:
        return sum(map(len, self.names))

    def read(self) -> Iterator[Chunk]:
        names = pa.array(self.names, pa.large_string())
        yield Chunk({ROW_NAME: Values(np.arange(len(names)), names)}, 1)


@dataclass(frozen=True, slots=True)
class NameReader:
    """Reads a column of row names, or of labels' names. An empty cell is no label."""

    place: int
    is_label: bool
    holds_integers: bool = False  # so that 7.0 is the name 7

    def read(self, cells: Cells, first_row: int) -> Values:
        texts = cells.columns([self.place], is_lenient=not self.is_label)
        texts = as_integers(texts) if self.holds_integers else texts
        texts = typed(texts, pa.large_string()) if self.is_label else texts.fill_null("NA")
        return Values(first_row + np.arange(cells.n_rows), texts)


@dataclass(frozen=True, slots=True)
class MatrixReader:
    """Reads some columns' cells as numbers, exactly, and keeps those that are not zero."""

    options: ReadOptions
    places: Array  # of its columns, in the file
    names: list[str]  # of all the file's columns

    def read(self, cells: Cells, first_row: int) -> Entries:
        entries = self._entries(cells, first_row, self.options.dtype)
        return entries.transposed() if self.options.transpose else entries

    def _entries(self, cells: Cells, first_row: int, dtype: str) -> Entries:
        found = pooled(3 * cells.n_rows * len(self.places), np.int64).reshape(3, -1)
        text, spans = cells.as_numbers(self.places)
        padded = pooled(len(text) + WINDOW, np.uint8)
        n_found, fault, row, column = _read_cells(
            text, spans, self.places, value_rule(dtype), padded, found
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
            return (
                "That is an empty field. Fill it in, with 0 or nan, or remove the line. Or list "
                "such columns in columns= as {'dense': [names], 'fill': 0}."
            )
        return f"{explain_value_fault(fault, dtype, is_labels=False)} {self._other_cure()}"

    def _other_cure(self) -> str:
        cure = f"Or choose other {self.options.keyword('columns')}="
        is_table = not (self.options.is_labels or self.options.field or self.options.transpose)
        if is_table:
            cure += "; a column of text can be named in label_columns= or fields="
        cure += ". Remove a line of units or notes."
        return f"{cure} {STRINGS_AS_FEATURES}" if is_table else cure


class LabelIdReader(MatrixReader):
    """Reads one column of labels as numbers. The job decides later what they stand for."""

    def read(self, cells: Cells, first_row: int) -> Values:  # type: ignore[override]
        rows, _, values = self._entries(cells, 0, "float64")
        numbers = np.zeros(cells.n_rows)
        numbers[rows] = values
        return Values(first_row + np.arange(cells.n_rows), numbers)

    def _other_cure(self) -> str:
        return "Or, if the labels are names of which some look like numbers, pass label_names=."


@kernel
def _read_cells(
    text: Array, spans: Array, places: Array, rule: int, padded: Array, found: Array
) -> tuple[int, int, int, int]:
    """Parses cells into `found`. Returns the number of entries, and any fault, row and column."""
    n_found = 0
    for row in range(len(spans)):
        for column in range(len(places)):
            start, stop = spans[row, u64(places[column]), 0], spans[row, u64(places[column]), 1]
            if stop - start == 1 and text[u64(start)] == ZERO:
                continue
            fault, word = _read_cell(text[start:stop], rule, padded)
            if fault:
                return 0, fault, row, column
            if word if rule & RULE_INT64 else word << 1:  # -0.0 is zero too
                found[0, n_found], found[1, n_found], found[2, n_found] = row, column, word
                n_found += 1
    return n_found, 0, 0, 0


@called
def _read_cell(cell: Array, rule: int, padded: Array) -> tuple[int, int]:
    """Parses a number, or true or false. Returns (fault, value)."""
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


@called
def _spells(cell: Array, word: tuple[int, ...]) -> bool:
    if len(cell) != len(word):
        return False
    is_same = True
    for i in range(len(word)):
        is_same &= cell[i] | 0x20 == word[i]
    return is_same
