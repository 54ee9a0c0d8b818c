"""Chooses the features, labels, fields and row names among a CSV file's columns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, pooled
from daskload.core.builtin_fields import FEATURES, LABELS, ROW_NAME
from daskload.core.errors import InputError
from daskload.core.jit import called, kernel, u64
from daskload.core.schema import TextType
from daskload.formats.csv.header import holds_text
from daskload.formats.csv.marks import Marks
from daskload.formats.csv.splitting import Cells
from daskload.formats.csv.survey import has_total_column
from daskload.formats.csv.table import CellReader, CsvTable, tables_of, typed_for
from daskload.formats.recipe import for_table, known_names
from daskload.formats.source import (
    ALIGN,
    Chunk,
    Entries,
    Format,
    LabelColumn,
    Reading,
    ReadOptions,
    Shape,
    Source,
    Values,
)
from daskload.formats.tables.column_choice import Hash, hashed_names, hashed_parts, names_in
from daskload.formats.tables.hashing import HashedMatrix
from daskload.formats.tables.labels import LabelReader
from daskload.formats.tables.matrices import SideBySide
from daskload.formats.tables.table import field_readers, table_source
from daskload.formats.text.cells import NUMBER, as_integers, kind_of, typed
from daskload.formats.text.files import SourceFile, quoted
from daskload.formats.text.name_lists import counts_rows, looks_like_header
from daskload.formats.text.numbers import (
    NOT_A_NUMBER,
    RULE_INT64,
    as_values,
    explain_value_fault,
    read_value,
    value_rule,
)
from daskload.formats.text.scanning import NEWLINE, WINDOW, ZERO, is_blank

# Reads some columns' cells as numbers, exactly, and keeps those that are not zero.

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


UNNAMED = ("", "Unnamed: 0")  # pandas' and R's column of row names
_AMOUNT = re.compile(rf"[-$€£ ]*({NUMBER}|[\d,.' ]+) ?[%€]?", re.IGNORECASE)


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    options = reading.options
    tables = tables_of(files, options.header, options.delimiter, options.decimal)
    tables = [_prepared(table, reading) for table in tables]
    if options.transpose:
        return _open_transposed(tables, reading)
    if reading.inherited:
        is_numbered = not tables[0].layout.has_header
        columns = {name for table in tables for name in table.layout.names}
        reading = for_table(reading, tables[0].name, columns, is_numbered=is_numbered)
        options = reading.options
    if not options.align:
        tables = [table.respelled(tables[0].layout.names) for table in tables]
        if other := next((t for t in tables if t.layout.names != tables[0].layout.names), None):
            raise InputError(
                f"{other.name} has other columns than {tables[0].name}. {ALIGN} Pass header= if "
                "they differ only in whether their first line looks like one."
            )
    for table in tables if options.align else tables[:1]:  # before the pass over all rows
        _places(table, options)
        _places(table, options.for_labels())
    hashed = hashed_names(options.columns)
    are_whole = None
    if reading.inherited:
        recipe = reading.inherited.recipe
        known = [spec for spec in reading.fields if spec.name in recipe.meaning.schema]
        textual = _textual(replace(reading, fields=known))
        are_whole = recipe.are_whole(known_names(options, known), textual)
    tables = typed_for(
        tables,
        reading.fields,
        reading.range_bytes,
        reading.count,
        hashed=hashed,
        are_whole=are_whole,
    )
    alike: dict[tuple[str, ...], list[CsvTable]] = {}
    for table in tables:
        alike.setdefault(tuple(table.layout.names), []).append(table)
    uses = {names: _Columns(some, reading) for names, some in alike.items()}
    return [uses[tuple(table.layout.names)].source(table) for table in tables]


def _textual(reading: Reading) -> set[str]:
    """The columns whose cells are hashed, or are categories."""
    specs = [spec for spec in reading.fields if spec.form in (None, "hash", "category")]
    return hashed_names(reading.options.columns).union(*(spec.columns for spec in specs))


def _layout_of(table: CsvTable, reading: Reading) -> dict[str, Any]:
    """What a file that is read like this one might not show."""
    aliases = known_names(reading.options, reading.fields)
    whole = sorted(aliases.get(c, c) for c in _textual(reading) if c in table.whole_columns)
    booleans, padded = {}, []
    texts = {name for name, type in table.types.items() if pa.types.is_large_string(type)}
    texts |= hashed_names(reading.options.columns) | _textual(reading).difference(table.types)
    for column in sorted(texts.intersection(_textual(reading), table.places)):
        cells = [cell.strip() for cell in dict.fromkeys(table.layout.column(table.places[column]))]
        if spelled := next((cell for cell in cells if kind_of(cell) == "boolean"), None):
            booleans[aliases.get(column, column)] = spelled
        if any(len(cell) > 1 and cell[0] == "0" and cell.isdecimal() for cell in cells):
            padded.append(aliases.get(column, column))
    shown = {"whole_columns": whole, "booleans": booleans, "padded_columns": padded}
    if table.layout.has_header:
        return shown | {"header": True}
    return shown | {"n_numbered": len(table.columns)}


def _prepared(table: CsvTable, reading: Reading) -> CsvTable:
    """With its columns spelled as the user has them, and its empty rows skipped if they are gaps.

    In a table of numbers alone, an empty row may be pandas' row of NaN. Where all features are
    hashed, it is a row without any.
    """
    options, layout = reading.options, table.layout
    wanted = [*names_in(options.columns or ()), *names_in(options.label_columns or ())]
    table = table.respelled([*wanted, *(c for spec in reading.fields for c in spec.columns)])
    parts = hashed_parts(options.columns)
    is_all_hashed = bool(parts) and all(isinstance(part, Hash) for part in parts)
    needs_numbers = not (options.is_labels or is_all_hashed)
    has_text = bool(layout.sample) and "text" in map(kind_of, set(layout.sample[0]))
    return table.with_dialect(layout.dialect._replace(skips_empty_rows=needs_numbers and has_text))


FORMAT = Format(
    "csv",
    (".csv", ".tsv"),
    open_files,
    frozenset({"columns", "label_columns", "label_base", "header", "transpose", "align"})
    | {"delimiter", "decimal", "fields", "hash"},
    has_parts=True,
)


class _Columns:
    """What each column is for. The files' first rows decide it, once for all."""

    def __init__(self, tables: Sequence[CsvTable], reading: Reading) -> None:
        self._tables, self._reading, self._names = tables, reading, tables[0].layout.names
        self._layout = _layout_of(tables[0], reading)
        options, first = reading.options, tables[0]
        labels = _places(first, options.for_labels())
        features = _places(first, options)
        named = {column for spec in reading.fields for column in spec.columns}
        used = {*labels, *features, *(p for p, name in enumerate(self._names) if name in named)}
        edges = [set(table.layout.empty_edges) for table in tables if table.layout.sample]
        empty = set.intersection(*edges) - used if edges else set()
        rest = [p for p in range(len(self._names)) if p not in used and p not in empty]
        self._edges, self._row_names = [] if features else sorted(empty), None
        leftmost = min(set(range(len(self._names))) - empty, default=0)
        if leftmost in rest and self._is_index(leftmost, has_others=len(rest) + len(features) > 1):
            rest.remove(leftmost)
            self._row_names = None if self._only_counts(leftmost) else leftmost
            if (
                not features
                and rest
                and {self._names[leftmost], self._names[rest[0]]} <= {*UNNAMED}
            ):
                raise InputError(
                    f"{first.name} starts with two columns that have no name, as pandas saves "
                    "several indexes. Name the features in columns=, or name those columns."
                )
        if not (features or rest):
            raise InputError(
                f"{first.name} has no column left for features. Name some in columns=."
            )
        self._matrices = {
            FEATURES: self._hashed(options) or self._reader(options, features or rest)
        }
        if labels:
            self._matrices[LABELS] = self._reader(options.for_labels(), labels)

    def source(self, table: CsvTable) -> Source:
        reading = self._reading
        fields = field_readers(table, reading.fields, reading.options.dtype)
        source = table_source(table, fields, reading.range_bytes)
        readers = self._matrices | {name: table.typed(reader) for name, reader in fields.items()}
        shapes, names, label_column = dict(source.fields), {}, None
        for name, reader in self._matrices.items():
            if isinstance(reader, Ids | _Text):
                place = reader.place if isinstance(reader, _Text) else int(reader.places[0])
                pieces = table.cell_pieces({name: reader})
                label_column = LabelColumn(self._names[place], isinstance(reader, _Text), pieces)
                shapes[name] = LabelReader.shape
            elif isinstance(reader, Matrix):
                shapes[name] = Shape(len(reader.places))
                if table.layout.has_header:
                    names[name] = [self._names[place] for place in reader.places]
            elif isinstance(reader, SideBySide):
                shapes[name] = reader.shape
        name_pieces = []
        if self._row_names is not None:
            row_names = _Text(self._row_names, is_label=False)
            name_pieces = table.cell_pieces({ROW_NAME: row_names})
            if not reading.options.is_labels:
                shapes[ROW_NAME], readers[ROW_NAME] = TextType(), row_names
        own = None if reading.options.is_labels else names.pop(FEATURES, None)
        return replace(
            source,
            fields=shapes,
            pieces=table.cell_pieces(readers, self._edges),
            side_files={"feature_names": own} if own else {},
            label_column=label_column,
            name_pieces=name_pieces,
            column_names=names,
            layout=self._layout,
        )

    def _sample(self, place: int) -> list[str]:
        return [cell for table in self._tables for cell in table.layout.column(place)]

    def _is_index(self, place: int, *, has_others: bool) -> bool:
        """It has no name; or it has a different text in each row, as no feature can."""
        if self._names[place] in UNNAMED:
            return True
        cells = self._sample(place)
        is_text = all(kind_of(cell) == "text" and not _AMOUNT.fullmatch(cell) for cell in cells)
        are_distinct = all(
            len(set(table.layout.column(place))) == len(table.layout.sample)
            for table in self._tables
        )
        # One text under a name like any other could be a faulty number.
        is_titled = self._tables[0].layout.has_header and looks_like_header([self._names[place]])
        is_shown = len(cells) > 1 or (cells and is_titled)
        return bool(is_shown) and is_text and are_distinct and has_others

    def _only_counts(self, place: int) -> bool:
        """Later files may count on from where an earlier one ended."""
        first, *others = [t.layout.column(place) for t in self._tables if t.layout.sample] or [[]]
        return counts_rows(first) and all(
            cells[0].isdecimal() and counts_rows(cells, (int(cells[0]),)) for cells in others
        )

    def _hashed(self, options: ReadOptions) -> SideBySide | None:
        table, readers, widths = self._tables[0], list[CellReader](), []
        for part in hashed_parts(options.columns):
            if isinstance(part, Hash):
                readers.append(table.typed(HashedMatrix(table.name, options, part)))
            else:
                readers.append(
                    self._reader(options, _places(table, replace(options, columns=part)))
                )
            widths.append(part.n_columns if isinstance(part, Hash) else len(part))
        return SideBySide(tuple(readers), tuple(widths), options.dtype) if readers else None

    def _reader(self, options: ReadOptions, places: list[int]) -> CellReader:
        is_dense = isinstance(options.columns, Mapping) and "dense" in options.columns
        matrix = options, np.array(places, np.int64), self._names
        if not options.is_labels or len(places) > 1 or is_dense:
            return Matrix(*matrix)
        cells = {cell for cell in self._sample(places[0]) if cell}
        kinds, known = {kind_of(cell) for cell in cells} - {"missing"}, self._reading.label_names
        if self._reading.labels_are_names:
            return _Text(places[0], is_label=True, holds_integers=True)
        if known and (cells - {"NA"} <= set(known) or "text" in kinds):
            return _Text(places[0], is_label=True)
        if known and {cell.removesuffix(".0") for cell in cells - {"NA"}} <= set(known):
            return _Text(places[0], is_label=True, holds_integers=True)
        if kinds == {"boolean"}:
            return Matrix(*matrix)
        is_text = kinds <= {"text", "boolean"} and kinds
        return _Text(places[0], is_label=True) if is_text else Ids(*matrix)


def _places(table: CsvTable, options: ReadOptions) -> list[int]:
    """Of the columns that the options name."""
    asked, counts = options.columns or (), Counter(table.layout.names)
    places = table.places
    names = [n if n in places else n.removeprefix("#").lstrip() for n in names_in(asked)]
    if missing := [name for name in names if name not in places]:
        raise table.no_column(missing[0])
    if repeated := [name for name in names if counts[name] > 1]:
        raise InputError(f"{table.name} has several columns named {repeated[0]!r}. Rename them.")
    has_indices = isinstance(asked, Mapping) and "indices" in asked
    if has_indices and (len(names) > 1 or not options.is_labels):
        raise ValueError("A CSV file's rows are dense, so its columns are a list of names.")
    return [places[name] for name in names]


def _open_transposed(tables: Sequence[CsvTable], reading: Reading) -> list[Source]:
    """Each line is a feature, and each column a row."""
    options, first = reading.options, tables[0].layout
    if options.label_columns or reading.fields or hashed_parts(options.columns):
        raise ValueError(
            "With transpose=True a file's columns are rows, so label_columns, fields and a hash "
            "cannot name them. Pass labels= apart, and give fields to daskload.add_fields."
        )
    leftmost = min(set(range(len(first.names))) - set(first.empty_edges), default=0)
    name = first.names[leftmost]
    has_names = name in UNNAMED or holds_text(first.column(leftmost))
    listed = leftmost if has_names or (len(name) > 1 and looks_like_header([name])) else None
    tables = typed_for(tables, (), reading.range_bytes, reading.count, listed=listed)
    sources = []
    for table in tables:
        if table.listed != tables[0].listed and not options.align:
            raise InputError(
                f"{table.name} does not name the same features as {tables[0].name}, in the same "
                f"order. {ALIGN}"
            )
        layout, edges = table.layout, [] if options.columns else table.layout.empty_edges
        places = _places(table, options) or [
            place for place in range(len(layout.names)) if place != listed and place not in edges
        ]
        if not options.columns and has_total_column(layout, places):
            places = places[:-1]
        matrix = Matrix(options, np.array(places, np.int64), layout.names)
        pieces = table.cell_pieces({FEATURES: matrix}, edges)
        source = Source(table.name, len(places), {FEATURES: Shape(table.n_rows)}, pieces)
        if listed is not None and not counts_rows(table.listed):
            names = list(table.listed)
            source = replace(source, side_files={"feature_names": names})
            source = replace(source, column_names={FEATURES: names} if options.is_labels else {})
        if all(each.layout.has_header for each in tables):
            header = _Header([layout.names[place] for place in places])
            fields = {**source.fields, ROW_NAME: TextType()}
            source = replace(source, fields=fields, pieces=[*pieces, header], name_pieces=[header])
        sources.append(source)
    return sources


@dataclass(frozen=True, slots=True)
class _Text:
    """A column of labels' names, where an empty cell is none; or of row names."""

    place: int
    is_label: bool
    holds_integers: bool = False  # so that 7.0 is the name 7

    def read(self, cells: Cells, first_row: int) -> Values:
        texts = cells.columns([self.place], is_lenient=not self.is_label)
        texts = as_integers(texts) if self.holds_integers else texts
        texts = typed(texts, pa.large_string()) if self.is_label else texts.fill_null("NA")
        return Values(first_row + np.arange(cells.n_rows), texts)


@dataclass(frozen=True, slots=True)
class _Header:
    names: list[str]

    @property
    def n_bytes(self) -> int:
        return sum(map(len, self.names))

    def read(self) -> Iterator[Chunk]:
        names = pa.array(self.names, pa.large_string())
        yield Chunk({ROW_NAME: Values(np.arange(len(names)), names)}, 1)
