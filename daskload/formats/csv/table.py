"""Presents a CSV file as a table: types its columns, and makes the pieces that read its rows."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.errors import InputError
from daskload.core.rows import flat_array, numpy_view
from daskload.core.schema import CategoryType, DenseType
from daskload.core.threads import in_parallel
from daskload.formats.csv.cells import Cells
from daskload.formats.csv.layout import Expected, Layout, find_layout, is_one_column, named_layout
from daskload.formats.csv.marks import CHOOSE_DECIMAL, Marks, shown_marks
from daskload.formats.csv.splitting import Dialect, count_rows, row_chunks
from daskload.formats.csv.survey import Question, Span, survey
from daskload.formats.source import Chunk, CountingPass, Entries, FieldReader, Piece, Values
from daskload.formats.tables.field_specs import (
    FieldSpec,
    hashed_columns,
    number_columns,
    text_columns,
    typed_columns,
)
from daskload.formats.tables.hashing import HashedMatrix
from daskload.formats.tables.labels import LabelReader
from daskload.formats.tables.named_matrix import NamedMatrix, TokenReader
from daskload.formats.text.cells import (
    WHOLE,
    CellKind,
    as_integers,
    kind_of,
    plain_kinds,
    type_of,
    typed,
)
from daskload.formats.text.files import SourceFile

_PARALLEL_REQUESTS = 8
# Each reader makes some calls for each chunk, so many of them need larger chunks.
_READERS_IN_A_SCALE, _MOST_SCALE = 6, 4
_WHOLE_NUMBER = re.compile(r"-?\d+([.,]0)?")


class CellReader(Protocol):
    """Reads one field from a chunk's cells."""

    def read(self, cells: Cells, first_row: int) -> Entries | Values: ...


@dataclass(frozen=True)
class CsvTable:
    file: SourceFile
    layout: Layout
    # `typed_for` fills these in.
    n_rows: int = 0
    spans: Sequence[Span] = ()
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    integer_columns: Collection[str] = ()  # where the text 7.0 is read as 7
    whole_columns: Collection[str] = ()  # those, and others that hold only whole numbers
    listed: Sequence[str] = ()  # a whole column, if one was asked for
    metadata = None

    @property
    def name(self) -> str:
        return str(self.file)

    @property
    def columns(self) -> list[str]:
        return self.layout.names

    @cached_property
    def places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.layout.names)}

    def respelled(self, wanted: Iterable[str]) -> CsvTable:
        """Renames each column that is the only one to match a wanted name, in any case."""
        asked = dict.fromkeys(wanted)
        alike = defaultdict(list)
        for place, name in enumerate(self.layout.names):
            alike[_folded(name)].append(place)
        names = list(self.layout.names)
        for name in asked:
            found = alike[_folded(name)]
            if len(found) == 1 and names[found[0]] not in asked:
                names[found[0]] = name
        return replace(self, layout=self.layout._replace(names=names))

    def with_dialect(self, dialect: Dialect) -> CsvTable:
        return replace(self, layout=self.layout._replace(dialect=dialect))

    def no_column(self, name: str) -> InputError:
        listed = ", ".join(self.layout.names)[:1000]
        problem = f"{self.name} has no column {name!r}. Its columns are: {listed}."
        if name.isdecimal() and self.layout.has_header:
            problem += " If that line is a row, pass header=False."
        elif len(self.layout.names) == 1:
            problem += " If that is several, pass delimiter=."
        return InputError(problem)

    def sample(self, column: str, *, as_stored: bool = False) -> pa.Array:
        return self.no_rows(column)

    def no_rows(self, column: str) -> pa.Array:
        return pa.nulls(0, self.types.get(column, pa.large_string()))

    def typed(self, reader: FieldReader) -> CellReader:
        """Adapts a reader of Arrow columns to cells. Tokens and labels are always text."""
        groups = defaultdict(list)
        texts = _text_columns(reader)
        for column in dict.fromkeys(reader.columns):
            if column not in self.places:
                raise self.no_column(column)
            type = pa.large_string() if column in texts else self.types[column]
            groups[type, column in self.integer_columns].append(column)
        alike = [
            _ColumnGroup(names, [self.places[name] for name in names], type, holds_integers)
            for (type, holds_integers), names in groups.items()
        ]
        if isinstance(reader.shape, CategoryType) and getattr(reader, "booleans", None) is None:
            [group] = alike
            are_plain_integers = group.type == pa.int64() and self.layout.dialect.marks == Marks()
            if are_plain_integers or group.type == pa.large_string():
                return _CategoryReader(group)
        return _TypedReader(reader, alike)

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]:
        return self.cell_pieces({name: self.typed(reader) for name, reader in readers.items()})

    def cell_pieces(
        self, readers: Mapping[str, CellReader], edges: Sequence[int] = ()
    ) -> list[Piece]:
        """Makes a piece for each range. `edges` are columns that must be empty."""
        return [_CsvPiece(span, self.layout.dialect, readers, edges) for span in self.spans]


def _text_columns(reader: Any) -> set[str]:
    """Lists the columns that a reader takes as they are written, whatever type they would have."""
    if isinstance(reader, NamedMatrix):
        return set[str]().union(*map(_text_columns, reader.parts))
    if isinstance(reader, TokenReader) and not reader.vocabulary.cut.splits:
        return set(reader.vocabulary.names)
    are_texts = isinstance(reader, TokenReader | HashedMatrix | LabelReader)
    return set(reader.columns) if are_texts else set()


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def tables_of(
    files: Sequence[SourceFile],
    header: bool | Sequence[str] | None,
    delimiter: str | None = None,
    decimal: str | None = None,
    expected: Expected | None = None,
) -> list[CsvTable]:
    """Finds each file's layout, and leaves out the empty files that Spark writes beside others."""
    expected = expected or Expected()

    def table_of(file: SourceFile) -> CsvTable | None:
        file = file.with_any_line_ends()
        if isinstance(header, Sequence):
            layout = named_layout(file, header, expected, delimiter, decimal)
        elif delimiter is None and is_one_column(file, expected.texts):
            layout = find_layout(file, True, "\t", decimal)
        else:
            layout = find_layout(file, header, delimiter, decimal)
        return CsvTable(file, layout) if layout else None

    found = list(in_parallel(table_of, files, _PARALLEL_REQUESTS))
    tables = [table for table in found if table]
    for file, table in zip(files, found, strict=True):
        is_one_of_many = tables and (file.membership or file.location.name.startswith("part"))
        if not table and not is_one_of_many:
            raise InputError(f"{file} is empty. It should have a line for each row.")
    return [
        table.with_dialect(table.layout.dialect._replace(marks=marks))
        for table, marks in zip(tables, _marks_of(tables, decimal), strict=True)
    ]


def _marks_of(tables: Sequence[CsvTable], decimal: str | None) -> list[Marks]:
    """Finds each file's marks. One that shows none takes those of the others, if they agree."""
    if decimal is not None:
        return [Marks(decimal, has_groups=True)] * len(tables)
    shown = [shown_marks(t.layout.sample, t.layout.dialect.delimiter) for t in tables]
    known = {marks for marks in shown if marks}
    usual = max(known) if len({marks.decimal for marks in known}) == 1 else Marks()
    return [marks or usual for marks in shown]


def typed_for(
    tables: Sequence[CsvTable],
    specs: Sequence[FieldSpec],
    range_bytes: int,
    count: CountingPass,
    *,
    hashed: Collection[str] = (),
    words: Collection[str] = (),
    listed: int | None = None,
    are_whole: Mapping[str, bool] | None = None,
) -> list[CsvTable]:
    """Counts the rows, and gives each column of these fields one type that suits all its cells.

    `hashed` are further columns that are hashed. `listed` is a column to keep whole. `are_whole`
    tells whether 7.0 is 7, for the columns in which an earlier file has settled that.
    """
    tables = [table.respelled(c for spec in specs for c in spec.columns) for table in tables]
    hashed_ids = {c for c in {*hashed, *hashed_columns(specs)} if _may_hold_integers(tables, c)}
    columns = sorted(typed_columns(specs) | hashed_ids)
    asked = [[column for column in columns if column in table.places] for table in tables]
    verbatim = (text_columns(specs) | hashed_ids) - number_columns(specs)
    words = {*words, *(column for spec in specs if spec.cut.ngrams for column in spec.columns)}
    questions = [
        Question(
            table.file,
            table.layout,
            [table.places[name] for name in names],
            listed,
            [table.places[name] for name in names if name in verbatim],
            [table.places[name] for name in words if name in table.places],
        )
        for table, names in zip(tables, asked, strict=True)
    ]
    surveys = survey(questions, range_bytes, count)
    kinds: dict[str, set[int]] = {column: set() for column in columns}  # as each file has them
    for names, found in zip(asked, surveys, strict=True):
        for name, kind in zip(names, found.kinds.tolist(), strict=True):
            kinds[name].add(kind)
    integer_columns, whole_columns = _integer_and_whole_columns(kinds, are_whole or {})
    integer_columns -= _listed_as_floats(specs)
    types = dict.fromkeys({*hashed, *hashed_columns(specs)}, pa.large_string())
    types |= _types(tables[0].name, specs, kinds, integer_columns)
    return [
        replace(
            table,
            layout=table.layout._replace(
                dialect=table.layout.dialect._replace(is_raw=found.is_raw),
                sample=table.layout.sample[: found.n_rows],  # a line of totals leaves it too
            ),
            n_rows=found.n_rows,
            spans=found.spans,
            types=types,
            integer_columns=integer_columns,
            whole_columns=whole_columns,
            listed=found.listed,
        )
        for table, found in zip(tables, surveys, strict=True)
    ]


def _integer_and_whole_columns(
    kinds: Mapping[str, set[int]], are_whole: Mapping[str, bool]
) -> tuple[set[str], set[str]]:
    """Finds those two sets of `CsvTable`. What an earlier file has settled holds for both."""
    integer_columns = {column for column, is_whole in are_whole.items() if is_whole}
    whole_columns = set(integer_columns)
    for column in kinds.keys() - are_whole.keys():
        if _are_integers(kinds[column]):
            integer_columns.add(column)
            whole_columns.add(column)
        elif any(kinds[column]) and all(CellKind(kind) in WHOLE for kind in kinds[column]):
            whole_columns.add(column)
    return integer_columns, whole_columns


def _may_hold_integers(tables: Sequence[CsvTable], column: str) -> bool:
    """Checks whether any file's first rows are whole numbers. If not, no survey is needed."""
    samples = (t.layout.column(t.places[column]) for t in tables if column in t.places)
    return any(
        all(_WHOLE_NUMBER.fullmatch(cell) or kind_of(cell) == "missing" for cell in cells[:-1])
        for cells in samples  # whose last may be the title of totals
    )


def _are_integers(kinds: set[int]) -> bool:
    """Checks that some file writes 7 as 7.0, and none has 7.0 beside other text, like a version."""
    with_floats = [CellKind(kind) for kind in kinds if kind & CellKind.WHOLE_FLOAT]
    return bool(with_floats) and all(kind in WHOLE for kind in with_floats)


def _listed_as_floats(specs: Sequence[FieldSpec]) -> set[str]:
    """Finds the columns whose given categories are spelled like 7.0."""
    return {
        spec.columns[0]
        for spec in specs
        if spec.categories is not None and not as_integers(spec.categories).equals(spec.categories)
    }


def _types(
    file: str, specs: Sequence[FieldSpec], kinds: Mapping[str, set[int]], integers: Collection[str]
) -> dict[str, pa.DataType]:
    """Chooses each column's type from the kinds of cell that all files have in it."""
    verbatim, numbers = text_columns(specs), number_columns(specs)
    types = {}
    for column in sorted(typed_columns(specs)):
        kind = CellKind(0)
        for each in kinds[column]:
            kind |= each
        if column in verbatim and column in integers:
            kind = (kind & ~CellKind.WHOLE_FLOAT) | CellKind.INTEGER
        types[column] = type_of(kind, is_verbatim=column in verbatim, is_number=column in numbers)
        if types[column] is None:
            problem = "integers too long for int64. Write them as floats"
            if CellKind.WITH_COMMA in kind:
                problem = (
                    f"numbers whose commas or points are in doubt. {CHOOSE_DECIMAL} Or write them "
                    "as plain numbers"
                )
            raise InputError(
                f"{file}: the column {column!r} holds {problem}, or read it as "
                f"{{'text': {column!r}}} or {{'category': {column!r}}}."
            )
    return types


class _ColumnGroup(NamedTuple):
    """Columns that are converted alike, and so at once."""

    names: list[str]
    places: list[int]
    type: pa.DataType
    holds_integers: bool

    def read(self, cells: Cells) -> pa.Array:
        """Converts the columns, and gives one's values after another's."""
        integers = cells.plain_integers(self.places) if self.type == pa.int64() else None
        if integers is not None:
            return integers
        texts = cells.columns(self.places)
        if not pa.types.is_large_string(self.type):
            texts = cells.dialect.marks.plain(texts)
        elif self.holds_integers:
            texts = as_integers(texts)
        return typed(texts, self.type)


@dataclass(frozen=True, slots=True)
class _CategoryReader:
    """Reads strings or integers as categories. The cells are their text already."""

    column: _ColumnGroup

    def read(self, cells: Cells, first_row: int) -> Values:
        import pyarrow.compute as pc  # slow to import

        rows = np.arange(first_row, first_row + cells.n_rows)
        if self.column.type == pa.large_string():
            return Values(rows, self.column.read(cells))
        texts = cells.columns(self.column.places)
        texts = as_integers(texts) if self.column.holds_integers else texts
        is_there = plain_kinds(texts) > 0
        texts = texts if is_there.all() else pc.if_else(flat_array(is_there), texts, None)
        return Values(rows, texts, is_numeric=True)


@dataclass(frozen=True, slots=True)
class _TypedReader:
    """Converts cells to Arrow columns, and hands those to a field's reader."""

    reader: FieldReader
    groups: Sequence[_ColumnGroup]

    def read(self, cells: Cells, first_row: int) -> Entries | Values:
        n_rows = cells.n_rows
        arrays = [group.read(cells) for group in self.groups]
        vectors = self._plain_vectors(arrays, n_rows)
        if vectors is not None:
            return Values(first_row + np.arange(n_rows), vectors)
        columns = {
            name: array.slice(number * n_rows, n_rows)
            for group, array in zip(self.groups, arrays, strict=True)
            for number, name in enumerate(group.names)
        }
        return self.reader.read(pa.record_batch(columns), first_row)

    def _plain_vectors(self, arrays: list[pa.Array], n_rows: int) -> Array | None:
        """Builds a vector field directly; None if it could round, or needs a fill other than 0."""
        shape = self.reader.shape
        if not isinstance(shape, DenseType) or shape.width is None:
            return None
        if any(array.null_count for array in arrays) and getattr(self.reader, "fill", None) != 0:
            return None
        by_column = np.concatenate(list(map(_as_numpy, arrays)), dtype=shape.dtype)
        if shape.dtype == "float64" and not (np.abs(by_column) < 2**53).all():
            return None
        names = [name for group in self.groups for name in group.names]
        places = {name: place for place, name in enumerate(names)}
        order = [places[name] for name in self.reader.columns]
        return np.ascontiguousarray(by_column.reshape(-1, n_rows)[order].T)


def _as_numpy(array: pa.Array) -> Array:
    """Converts what `typed` has made of numbers or booleans. A null gives 0."""
    if array.type == pa.bool_():
        return np.asarray(array.fill_null(False))
    return numpy_view(array, "int64" if array.type == pa.int64() else "float64")


@dataclass(frozen=True, slots=True)
class _CsvPiece:
    """A range of a file, which a task reads."""

    span: Span
    dialect: Dialect
    readers: Mapping[str, CellReader]
    edges: Sequence[int]

    @property
    def n_bytes(self) -> int:
        return self.span.range.n_bytes

    def read(self) -> Iterator[Chunk]:
        text, row, n_left = self.span
        scale = min(1 + len(self.readers) // _READERS_IN_A_SCALE, _MOST_SCALE)
        for chunk in row_chunks(text, self.dialect, scale=scale):
            n_rows = min(count_rows(chunk, self.dialect)[0], n_left)
            cells = Cells.split(text.file, chunk, self.dialect, n_rows)
            if n_rows:
                self._require_empty_edges(cells)
                fields = {name: reader.read(cells, row) for name, reader in self.readers.items()}
                yield Chunk(fields, chunk.text.done)
            row += n_rows
            n_left -= n_rows

    def _require_empty_edges(self, cells: Cells) -> None:
        import pyarrow.compute as pc  # slow to import

        for place in self.edges:
            is_filled = pc.not_equal(cells.columns([place], is_lenient=True), "")
            row = is_filled.index(True).as_py()
            if row >= 0:
                raise cells.error(
                    row,
                    f"Column {place} (counting from 0) has no name and is empty in the first rows, "
                    "but not here. Empty it, or choose columns= without it.",
                )
