"""Opens CSV files: decides which columns are features, labels, fields and row names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.builtin_fields import FEATURES, LABELS, ROW_NAME
from daskload.core.errors import InputError
from daskload.core.schema import TextType
from daskload.formats.csv.cell_readers import (
    HeaderPiece,
    LabelIdReader,
    MatrixReader,
    NameReader,
)
from daskload.formats.csv.cells import Cells
from daskload.formats.csv.header import holds_text
from daskload.formats.csv.layout import Expected, Layout
from daskload.formats.csv.survey import has_total_column
from daskload.formats.csv.table import CellReader, CsvTable, tables_of, typed_for
from daskload.formats.recipe import known_names
from daskload.formats.source import (
    ALIGN,
    Format,
    LabelColumn,
    Reading,
    ReadOptions,
    Shape,
    Source,
    Values,
)
from daskload.formats.tables.column_choice import (
    ColumnPart,
    Numbers,
    Vocabulary,
    has_hash,
    hashed_names,
    names_in,
    parts_of,
)
from daskload.formats.tables.field_specs import FieldSpec, hashed_columns
from daskload.formats.tables.labels import LabelReader
from daskload.formats.tables.matrices import STRINGS_AS_FEATURES, SideBySide
from daskload.formats.tables.matrix_readers import column_names, matrix_reader, part_reader
from daskload.formats.tables.table import field_readers, ready_readers, table_source
from daskload.formats.text.cells import (
    NUMBER,
    CellKind,
    counts_rows,
    each_kind,
    kind_of,
)
from daskload.formats.text.files import SourceFile
from daskload.formats.text.name_lists import looks_like_header

UNNAMED = ("", "Unnamed: 0")  # pandas' and R's column of row names
_AMOUNT = re.compile(rf"[-$€£ ]*({NUMBER}|[\d,.' ]+) ?[%€]?", re.IGNORECASE)


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    options = reading.options
    expected = _expected(reading)
    tables = tables_of(files, options.header, options.delimiter, options.decimal, expected)
    tables = [_prepared(table, reading) for table in tables]
    if options.transpose:
        return _open_transposed(tables, reading)
    if reading.inherited:
        is_numbered = not tables[0].layout.has_names
        columns = {name for table in tables for name in table.layout.names}
        reading = reading.for_table(tables[0].name, columns, is_numbered=is_numbered)
        options = reading.options
    if not options.align:
        tables = _with_same_columns(tables)
    # A missing column is refused before the pass over all rows.
    for table in tables if options.align else tables[:1]:
        _places(table, options)
        _places(table, options.for_labels())
    tables = typed_for(
        tables,
        [*reading.fields, *_typed_parts(options), *_typed_parts(options.for_labels())],
        reading.range_bytes,
        reading.count,
        hashed=hashed_names(options.columns) | hashed_names(options.label_columns),
        words=[
            name for part in parts_of(options.columns) if _takes_words(part) for name in part.names
        ],
        are_whole=_inherited_whole_columns(reading),
    )
    for spec in _typed_parts(options):
        if spec.form == "number" and pa.types.is_large_string(tables[0].types[spec.columns[0]]):
            _refuse_first_text(tables, spec.columns[0])
    alike: dict[tuple[str, ...], list[CsvTable]] = {}
    for table in tables:
        alike.setdefault(tuple(table.layout.names), []).append(table)
    roles = {names: _ColumnRoles(some, reading) for names, some in alike.items()}
    return [roles[tuple(table.layout.names)].source(table) for table in tables]


FORMAT = Format(
    "csv",
    (".csv", ".tsv"),
    open_files,
    frozenset({"columns", "label_columns", "label_base", "header", "transpose", "align"})
    | {"delimiter", "decimal", "fields", "hash"},
    has_parts=True,
)


def _expected(reading: Reading) -> Expected:
    options, inherited = reading.options, reading.inherited
    parts = [*parts_of(options.columns), *parts_of(options.label_columns)]
    texts = [c for p in parts if not isinstance(p, Numbers) and p.cut.splits for c in p.names]
    texts += [column for spec in reading.fields if spec.cut.splits for column in spec.columns]
    if inherited is None or LABELS not in inherited.fields:
        return Expected(texts)
    # A test file may lack the labels, which `like=` only offers.
    had_tabs = bool(inherited.recipe.get("has_tabs"))
    return Expected(texts, names_in(options.label_columns or ()), had_tabs)


def _prepared(table: CsvTable, reading: Reading) -> CsvTable:
    """Spells the columns as the user does, and decides whether empty rows are gaps to skip.

    In a table of numbers alone, an empty row may be pandas' row of NaN. Where the features
    need no numbers, it is a row without any.
    """
    options = reading.options
    layout = table.layout
    wanted = [*names_in(options.columns or ()), *names_in(options.label_columns or ())]
    table = table.respelled([*wanted, *(c for spec in reading.fields for c in spec.columns)])
    parts = parts_of(options.columns)
    takes_nulls = bool(parts) and not any(isinstance(p, Numbers) and p.fill is None for p in parts)
    needs_numbers = not (options.is_labels or takes_nulls)
    has_text = bool(layout.sample) and "text" in map(kind_of, set(layout.sample[0]))
    return table.with_dialect(layout.dialect._replace(skips_empty_rows=needs_numbers and has_text))


def _typed_parts(options: ReadOptions) -> list[FieldSpec]:
    """Describes as fields those columns of a matrix whose types its readers need to know."""
    columns = options.columns
    parts = parts_of(columns)
    if _has_indices(options) and not parts:
        assert isinstance(columns, Mapping)
        ids = FieldSpec(FEATURES, "category", (columns["indices"],))  # so 007 is a name
        return [ids, *(FieldSpec(FEATURES, "number", (c,)) for c in names_in(columns)[1:])]
    numbers: list[str] = []
    for part in parts:
        if isinstance(part, Vocabulary) and part.values and not part.cut.splits:
            numbers.append(part.values)
        elif isinstance(part, Numbers) and (part.fill is not None or not has_hash(columns)):
            numbers += part.names
    return [FieldSpec(FEATURES, "number", (column,)) for column in numbers]


def _takes_words(part: ColumnPart) -> bool:
    return not isinstance(part, Numbers) and part.cut.ngrams > 0


def _has_indices(options: ReadOptions) -> bool:
    columns = options.columns
    return isinstance(columns, Mapping) and "indices" in columns and not options.is_labels


def _refuse_first_text(tables: Sequence[CsvTable], column: str) -> None:
    """Finds the line that made a column of numbers into text."""
    for table in tables:
        for piece in table.cell_pieces({column: _TextFinder(table.places[column], column)}):
            for _ in piece.read():
                pass


@dataclass(frozen=True, slots=True)
class _TextFinder:
    place: int
    column: str

    def read(self, cells: Cells, first_row: int) -> Values:
        texts = cells.columns([self.place])
        is_text = each_kind(cells.dialect.marks.plain(texts)) & CellKind.TEXT
        if is_text.any():
            row = int(is_text.argmax())
            raise cells.error(
                row,
                f"Column {self.column!r} holds {texts[row].as_py()!r:.80}, which is not a number. "
                f"Correct or empty it, or remove a line of units. {STRINGS_AS_FEATURES}",
            )
        return Values(first_row + np.arange(cells.n_rows), texts)


def _with_same_columns(tables: Sequence[CsvTable]) -> list[CsvTable]:
    """Spells each file's columns as the first file does, and refuses a file that has others."""
    respelled = [table.respelled(tables[0].layout.names) for table in tables]
    for table in respelled:
        if table.layout.names != respelled[0].layout.names:
            raise InputError(
                f"{table.name} has other columns than {tables[0].name}. {ALIGN} Pass header= if "
                "they differ only in whether their first line looks like one."
            )
    return respelled


def _inherited_whole_columns(reading: Reading) -> Mapping[str, bool] | None:
    """Asks the recipe of `like=` in which columns 7.0 is read as 7."""
    if not reading.inherited:
        return None
    recipe = reading.inherited.recipe
    known = [spec for spec in reading.fields if spec.name in recipe.meaning.schema]
    textual = _textual(replace(reading, fields=known))
    return recipe.are_whole(known_names(reading.options, known), textual)


def _textual(reading: Reading) -> set[str]:
    """Lists the columns whose cells are tokens, or may be categories."""
    specs = [*reading.fields, *_typed_parts(reading.options)]
    categories = (spec.columns for spec in specs if spec.form in (None, "category"))
    return hashed_names(reading.options.columns).union(hashed_columns(specs), *categories)


def _recipe_layout(table: CsvTable, reading: Reading) -> dict[str, Any]:
    """Records for `like=` what this file shows of its layout, which a later file may not show."""
    aliases = known_names(reading.options, reading.fields)
    textual = _textual(reading)
    whole = sorted(aliases.get(c, c) for c in textual if c in table.whole_columns)
    texts = {name for name, type in table.types.items() if pa.types.is_large_string(type)}
    texts |= hashed_names(reading.options.columns) | textual.difference(table.types)
    booleans = {}
    padded = []
    for column in sorted(texts.intersection(textual, table.places)):
        cells = [cell.strip() for cell in dict.fromkeys(table.layout.column(table.places[column]))]
        if spelled := next((cell for cell in cells if kind_of(cell) == "boolean"), None):
            booleans[aliases.get(column, column)] = spelled
        if any(len(cell) > 1 and cell[0] == "0" and cell.isdecimal() for cell in cells):
            padded.append(aliases.get(column, column))
    shown = {"whole_columns": whole, "booleans": booleans, "padded_columns": padded}
    if isinstance(reading.options.header, list):
        return shown | {"has_tabs": table.layout.dialect.delimiter == "\t"}
    if table.layout.has_header:
        return shown | {"header": True}
    return shown | {"n_numbered": len(table.columns)}


class _ColumnRoles:
    """Decides what each column is for, from the first rows of all files that have these columns."""

    def __init__(self, tables: Sequence[CsvTable], reading: Reading) -> None:
        first = tables[0]
        options = reading.options
        self._tables = tables
        self._reading = reading
        self._names = first.layout.names
        self._layout = _recipe_layout(first, reading)

        labels = _places(first, options.for_labels())
        features = _places(first, options)
        named = {column for spec in reading.fields for column in spec.columns}
        used = {*labels, *features, *(p for p, name in enumerate(self._names) if name in named)}
        edges = [set(table.layout.empty_edges) for table in tables if table.layout.sample]
        empty = set.intersection(*edges) - used if edges else set()
        are_chosen = options.columns is not None
        self._edges = [] if are_chosen else sorted(empty)
        rest = [p for p in range(len(self._names)) if p not in used and p not in empty]

        self._row_names = None  # the place of their column
        leftmost = _leftmost(self._names, empty)
        if leftmost in rest and self._is_index(leftmost, has_others=len(rest) + len(features) > 1):
            rest.remove(leftmost)
            if not self._only_counts(leftmost):
                self._row_names = leftmost
            if not are_chosen and rest:
                self._refuse_two_indexes(leftmost, rest[0])
        if not (are_chosen or rest):
            raise InputError(
                f"{first.name} has no column left for features. Name some in columns=."
            )

        self._options = {FEATURES: options}
        self._places = {FEATURES: features if are_chosen else rest}
        if labels:
            self._options[LABELS] = options.for_labels()
            self._places[LABELS] = labels
        self._matrices = {
            name: self._reader(options, self._places[name])
            for name, options in self._options.items()
            if not _needs_types(options)
        }

    def source(self, table: CsvTable) -> Source:
        reading = self._reading
        fields = field_readers(table, reading.fields, reading.options.dtype)
        matrices = dict(self._matrices)
        for name in self._options.keys() - matrices.keys():
            options = self._options[name]
            if has_hash(options.columns):
                matrices[name] = self._side_by_side(table, options)
            else:
                fields[name] = matrix_reader(table, options, are_names=False)
        source = table_source(table, fields, reading.range_bytes)
        readers = matrices | {n: table.typed(r) for n, r in ready_readers(fields).items()}
        shapes = dict(source.fields)
        names = column_names(table, {n: r for n, r in fields.items() if n in self._options})
        label_column = source.label_column
        for name, reader in matrices.items():
            if isinstance(reader, LabelIdReader | NameReader):
                place = reader.place if isinstance(reader, NameReader) else int(reader.places[0])
                pieces = table.cell_pieces({name: reader})
                label_column = LabelColumn(
                    self._names[place], isinstance(reader, NameReader), pieces
                )
                shapes[name] = LabelReader.shape
            elif isinstance(reader, MatrixReader):
                shapes[name] = Shape(len(reader.places))
                if table.layout.has_names:
                    names[name] = [self._names[place] for place in reader.places]
            elif isinstance(reader, SideBySide):
                shapes[name] = reader.shape
        name_pieces = []
        if self._row_names is not None:
            row_names = NameReader(self._row_names, is_label=False)
            name_pieces = table.cell_pieces({ROW_NAME: row_names})
            if not reading.options.is_labels:
                shapes[ROW_NAME] = TextType()
                readers[ROW_NAME] = row_names
        feature_names = None if reading.options.is_labels else names.pop(FEATURES, None)
        return replace(
            source,
            fields=shapes,
            pieces=table.cell_pieces(readers, self._edges) if readers else [],
            side_files={"feature_names": feature_names} if feature_names else {},
            label_column=label_column,
            name_pieces=name_pieces,
            column_names=names,
            layout=self._layout,
        )

    def _refuse_two_indexes(self, first: int, second: int) -> None:
        if self._names[first] in UNNAMED and self._names[second] in UNNAMED:
            raise InputError(
                f"{self._tables[0].name} starts with two columns that have no name, as pandas "
                "saves several indexes. Name the features in columns=, or name those columns."
            )

    def _sample(self, place: int) -> list[str]:
        return [cell for table in self._tables for cell in table.layout.column(place)]

    def _is_index(self, place: int, *, has_others: bool) -> bool:
        """Checks whether a column names the rows: it has no name, or another text in each row."""
        if self._names[place] in UNNAMED:
            return True
        cells = self._sample(place)
        is_text = all(kind_of(cell) == "text" and not _AMOUNT.fullmatch(cell) for cell in cells)
        are_distinct = all(
            len(set(table.layout.column(place))) == len(table.layout.sample)
            for table in self._tables
        )
        # One text under a name like any other could be a faulty number.
        is_titled = self._tables[0].layout.has_names and looks_like_header([self._names[place]])
        is_shown = len(cells) > 1 or (len(cells) == 1 and is_titled)
        return is_shown and is_text and are_distinct and has_others

    def _only_counts(self, place: int) -> bool:
        """Checks whether a column only numbers the rows. Later files may start anywhere."""
        first, *others = [t.layout.column(place) for t in self._tables if t.layout.sample] or [[]]
        return counts_rows(first) and all(
            cells[0].isdecimal() and counts_rows(cells, (int(cells[0]),)) for cells in others
        )

    def _side_by_side(self, table: CsvTable, options: ReadOptions) -> SideBySide:
        """Makes a reader of hashes and numbers. Plain numbers are parsed without a survey."""
        readers: list[CellReader] = []
        widths = []
        for part in parts_of(options.columns):
            if isinstance(part, Numbers) and part.fill is None:
                places = _places(table, replace(options, columns=list(part.names)))
                readers.append(self._reader(options, places))
                widths.append(len(places))
            else:
                reader = part_reader(table, options, part)
                readers.append(table.typed(reader))
                widths.append(reader.shape.n_columns or 0)
        return SideBySide(tuple(readers), tuple(widths), options.dtype)

    def _reader(self, options: ReadOptions, places: list[int]) -> CellReader:
        """Chooses how to read columns: as a matrix, or one column of labels as names or as ids."""
        matrix = MatrixReader(options, np.array(places, np.int64), self._names)
        is_dense = isinstance(options.columns, Mapping) and "dense" in options.columns
        if not options.is_labels or len(places) > 1 or is_dense:
            return matrix
        as_names = NameReader(places[0], is_label=True)
        as_whole_names = replace(as_names, holds_integers=True)
        if self._reading.labels_are_names:
            return as_whole_names
        cells = set(self._sample(places[0])) - {"", "NA"}
        kinds = {kind_of(cell) for cell in cells} - {"missing"}
        if known := set(self._reading.label_names or ()):
            if cells <= known or "text" in kinds:
                return as_names
            if {cell.removesuffix(".0") for cell in cells} <= known:
                return as_whole_names
        if kinds == {"boolean"}:
            return matrix
        if kinds and kinds <= {"text", "boolean"}:
            return as_names
        return LabelIdReader(options, matrix.places, self._names)


def _places(table: CsvTable, options: ReadOptions) -> list[int]:
    """Finds the places of the columns that the options name, and refuses unknown names."""
    asked = options.columns or ()
    counts = Counter(table.layout.names)
    places = table.places
    names = [n if n in places else n.removeprefix("#").lstrip() for n in names_in(asked)]
    if missing := [name for name in names if name not in places]:
        raise table.no_column(missing[0])
    if repeated := [name for name in names if counts[name] > 1]:
        raise InputError(f"{table.name} has several columns named {repeated[0]!r}. Rename them.")
    if options.is_labels and isinstance(asked, Mapping) and "values" in asked:
        raise ValueError("In a CSV file, labels with values are a list of columns, one for each.")
    return [places[name] for name in names]


def _needs_types(options: ReadOptions) -> bool:
    """Tells whether a matrix is more than plain columns, so that the table readers must read it."""
    return bool(parts_of(options.columns)) or _has_indices(options) or options.columns == []


def _leftmost(names: Sequence[str], empty: Collection[int]) -> int:
    """Finds the first column that is not an empty edge."""
    return next((place for place in range(len(names)) if place not in empty), 0)


def _open_transposed(tables: Sequence[CsvTable], reading: Reading) -> list[Source]:
    """Opens files in which each line is a feature, and each column a row."""
    options = reading.options
    if options.label_columns or reading.fields or _needs_types(options):
        raise ValueError(
            "With transpose=True a file's columns are rows, so label_columns, fields and a hash "
            "cannot name them. Pass labels= apart, and give fields to daskload.add_fields."
        )
    listed = _column_of_feature_names(tables[0].layout)
    tables = typed_for(tables, (), reading.range_bytes, reading.count, listed=listed)
    has_row_names = all(table.layout.has_names for table in tables)
    sources = []
    for table in tables:
        if table.listed != tables[0].listed and not options.align:
            raise InputError(
                f"{table.name} does not name the same features as {tables[0].name}, in the same "
                f"order. {ALIGN}"
            )
        sources.append(_transposed_source(table, options, listed, has_row_names=has_row_names))
    return sources


def _column_of_feature_names(layout: Layout) -> int | None:
    place = _leftmost(layout.names, set(layout.empty_edges))
    title = layout.names[place]
    has_names = title in UNNAMED or holds_text(layout.column(place))
    return place if has_names or (len(title) > 1 and looks_like_header([title])) else None


def _transposed_source(
    table: CsvTable, options: ReadOptions, listed: int | None, *, has_row_names: bool
) -> Source:
    """Describes one transposed file, whose column `listed` names the features."""
    layout = table.layout
    edges = [] if options.columns else layout.empty_edges
    places = _places(table, options) or [
        place for place in range(len(layout.names)) if place != listed and place not in edges
    ]
    if not options.columns and has_total_column(layout, places):
        places = places[:-1]
    matrix = MatrixReader(options, np.array(places, np.int64), layout.names)
    pieces = table.cell_pieces({FEATURES: matrix}, edges)
    source = Source(table.name, len(places), {FEATURES: Shape(table.n_rows)}, pieces)
    if listed is not None and not counts_rows(table.listed):
        names = list(table.listed)
        column_names = {FEATURES: names} if options.is_labels else {}
        source = replace(source, side_files={"feature_names": names}, column_names=column_names)
    if has_row_names:
        header = HeaderPiece([layout.names[place] for place in places])
        fields = {**source.fields, ROW_NAME: TextType()}
        source = replace(source, fields=fields, pieces=[*pieces, header], name_pieces=[header])
    return source
