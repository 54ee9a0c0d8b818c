"""A CSV file as a table: its rows counted, its columns typed, and the pieces that read them."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple, Protocol

import pyarrow as pa

from daskload.sources.fields.columns import FieldReader
from daskload.sources.formats.csv.layout import Layout, find_layout
from daskload.sources.formats.csv.splitting import Cells, Dialect, count_rows
from daskload.sources.hashing import HashedMatrix
from daskload.sources.interface import Chunk, CountingPass, Entries, Piece, Values
from daskload.sources.text import cells as cell_types
from daskload.sources.text.files import SourceFile, TextRange
from daskload.support.errors import InputError
from daskload.support.threads import in_parallel

_PARALLEL_REQUESTS = 8


class CellReader(Protocol):
    def read(self, cells: Cells, first_row: int) -> Entries | Values: ...


class _Span(NamedTuple):
    range: TextRange
    first_row: int
    n_rows: int


@dataclass(frozen=True)
class CsvTable:
    file: SourceFile
    layout: Layout
    # `surveyed` fills these in.
    n_rows: int = 0
    spans: Sequence[_Span] = ()
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    listed: Sequence[str] = ()  # a whole column, if one was asked for
    metadata = None

    @property
    def name(self) -> str:
        return str(self.file)

    @property
    def columns(self) -> list[str]:
        edges = self.layout.empty_edges
        return [name for place, name in enumerate(self.layout.names) if place not in edges]

    def sample(self, column: str) -> pa.Array:
        return pa.nulls(0, self.types.get(column, pa.large_string()))

    def typed(self, reader: FieldReader) -> CellReader:
        """A hash takes the cells as they are written, whatever the others in their column are."""
        names, is_hash = self.layout.names, isinstance(reader, HashedMatrix)
        if missing := [column for column in reader.columns if column not in names]:
            raise InputError(f"{self.name} has no column {missing[0]!r}. Choose from: {names}.")
        places = {column: names.index(column) for column in reader.columns}
        types = {column: pa.large_string() if is_hash else self.types[column] for column in places}
        return _Typed(reader, places, types)

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]:
        return self.cell_pieces({name: self.typed(reader) for name, reader in readers.items()})

    def cell_pieces(
        self, readers: Mapping[str, CellReader], edges: Sequence[int] = ()
    ) -> list[Piece]:
        """`edges` are columns that must be empty."""
        return [_Rows(span, self.layout.dialect, readers, edges) for span in self.spans]


def tables_of(files: Sequence[SourceFile], header: bool | None) -> list[CsvTable]:
    """Without the empty parts that Spark writes."""
    layouts = in_parallel(partial(find_layout, header=header), files, _PARALLEL_REQUESTS)
    found = list(zip(files, layouts, strict=True))
    tables = [CsvTable(file, layout) for file, layout in found if layout]
    for file, layout in found:
        if not (layout or (tables and (file.membership or file.location.name.startswith("part")))):
            raise InputError(f"{file} is empty. It should have a line for each row.")
    return tables


def warn_of_floats(table: CsvTable, verbatim: Collection[str]) -> None:
    """pandas writes 7 as 7.0 in a column that has nulls, and as text that is another id."""
    for place, name in enumerate(table.layout.names):
        cells = [cell for cell in table.layout.column(place) if cell] if name in verbatim else []
        if cells and all(re.fullmatch(r"-?\d+\.0", cell) for cell in cells):
            warnings.warn(
                f"{table.name}: the column {name!r} holds numbers like {cells[0]}, and they are "
                f"read as that text, unlike the integer {cells[0][:-2]}. If they are ids, save "
                'them as integers, as pandas does after astype("Int64").',
                stacklevel=2,
            )


def surveyed(
    tables: Sequence[CsvTable],
    columns: Collection[str],
    verbatim: Collection[str],
    range_bytes: int,
    count: CountingPass,
    listed: int | None = None,
) -> list[CsvTable]:
    """With their rows counted, and one type for each of `columns` that suits all its cells.

    Those in `verbatim` are text unless a number would be written the same. `listed` is a column
    to keep whole.
    """
    ranges = [table.file.ranges(table.layout.body_start, range_bytes) for table in tables]
    plans = {
        table.name: _Plan(
            table.layout.dialect,
            {c: table.layout.names.index(c) for c in columns if c in table.layout.names},
            listed,
        )
        for table in tables
    }
    results = count(partial(_survey, plans), [text for texts in ranges for text in texts])
    types = {}
    for column in columns:
        kinds = sum((result.kinds.get(column, Counter()) for result in results), Counter[str]())
        types[column] = cell_types.type_of(kinds, is_verbatim=column in verbatim)
        if types[column] is None:
            cause = (
                "numbers with commas" if kinds["decimal comma"] else "integers too long for int64"
            )
            raise InputError(
                f"{tables[0].name}: the column {column!r} holds {cause}. Write them as plain "
                f"numbers, or read it as {{'text': {column!r}}} or {{'category': {column!r}}}."
            )
    each = iter(results)
    return [
        _with_rows(replace(table, types=types), texts, list(islice(each, len(texts))))
        for table, texts in zip(tables, ranges, strict=True)
    ]


class _Plan(NamedTuple):
    dialect: Dialect
    places: dict[str, int]
    listed: int | None


class _Survey(NamedTuple):
    n_rows: int
    n_kept: int  # up to the last that holds anything
    kinds: dict[str, Counter[str]]
    listed: list[str]


def _survey(plans: Mapping[str, _Plan], text: TextRange) -> _Survey:
    dialect, places, listed = plans[str(text.file)]
    n_rows, n_kept, kinds, names = 0, 0, {column: Counter[str]() for column in places}, []
    for chunk in text.chunks():
        n_more, n_filled = count_rows(chunk, dialect)
        if n_filled and (places or listed is not None):
            cells = Cells.split(text.file, chunk, dialect, n_filled)
            for column, place in places.items():
                kinds[column] += cell_types.kinds_of(cells.column(place))
            if listed is not None:
                names += cells.column(listed, is_lenient=True).fill_null("NA").to_pylist()
        n_rows, n_kept = n_rows + n_more, n_rows + n_filled if n_filled else n_kept
    return _Survey(n_rows, n_kept, kinds, names)


def _with_rows(table: CsvTable, ranges: list[TextRange], surveys: list[_Survey]) -> CsvTable:
    """Spreadsheets leave rows of empty cells below a table."""
    firsts = list(accumulate((survey.n_rows for survey in surveys), initial=0))
    n_rows = max(
        (f + s.n_kept for f, s in zip(firsts, surveys, strict=False) if s.n_kept), default=0
    )
    spans = [
        _Span(text, first, max(min(survey.n_rows, n_rows - first), 0))
        for text, first, survey in zip(ranges, firsts, surveys, strict=False)
    ]
    listed = [name for survey in surveys for name in survey.listed]
    return replace(table, n_rows=n_rows, spans=spans, listed=listed)


@dataclass(frozen=True, slots=True)
class _Typed:
    reader: FieldReader
    places: Mapping[str, int]
    types: Mapping[str, pa.DataType]

    def read(self, cells: Cells, first_row: int) -> Entries | Values:
        columns = {
            column: cell_types.typed(cells.column(place), self.types[column])
            for column, place in self.places.items()
        }
        return self.reader.read(pa.record_batch(columns), first_row)


@dataclass(frozen=True, slots=True)
class _Rows:
    span: _Span
    dialect: Dialect
    readers: Mapping[str, CellReader]
    edges: Sequence[int]

    @property
    def n_bytes(self) -> int:
        return self.span.range.n_bytes

    def read(self) -> Iterator[Chunk]:
        text, row, n_left = self.span
        for chunk in text.chunks():
            n_rows = min(count_rows(chunk, self.dialect)[0], n_left)
            cells = Cells.split(text.file, chunk, self.dialect, n_rows)
            if n_rows:
                self._require_empty_edges(cells)
                fields = {name: reader.read(cells, row) for name, reader in self.readers.items()}
                yield Chunk(fields, chunk.done)
            row, n_left = row + n_rows, n_left - n_rows

    def _require_empty_edges(self, cells: Cells) -> None:
        import pyarrow.compute as pc  # slow to import

        for place in self.edges:
            is_filled = pc.not_equal(cells.column(place, is_lenient=True), "")
            if (row := is_filled.index(True).as_py()) >= 0:
                raise cells.error(
                    row,
                    f"Column {place} (counting from 0) has no name and is empty in the first rows, "
                    "but not here. Empty it, or choose columns= without it.",
                )
