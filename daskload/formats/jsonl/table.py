"""Presents files of JSON Lines as tables, and makes the pieces that read their rows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from daskload.core.arrays import offsets_of
from daskload.core.errors import InputError
from daskload.core.threads import in_parallel
from daskload.formats.jsonl.arrays import column_of
from daskload.formats.jsonl.scanner import Scanner
from daskload.formats.jsonl.survey import Contents, RangeSurvey, Surveyor
from daskload.formats.source import Chunk, FieldReader, Format, Piece, Reading, Source
from daskload.formats.tables.column_choice import hashed_names, names_in
from daskload.formats.tables.field_specs import FieldSpec, hashed_columns, text_columns
from daskload.formats.tables.opening import KEYWORDS, open_tables
from daskload.formats.tables.table import columns_of
from daskload.formats.text.files import SourceFile, TextRange

_PARALLEL_REQUESTS = 8
# The type of a column that holds only nulls, by the form of its field.
_BLANK_TYPES = {"number": pa.float64(), "dense": pa.float64(), "time": pa.timestamp("us")}


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    return open_tables(tables_for(files, reading), reading)


FORMAT = Format(
    "jsonl",
    (".jsonl", ".ndjson"),
    open_files,
    KEYWORDS,
    recognises=lambda _, head: bool(re.match(rb'\s*\{[ \t]*["}]', head)),
    has_parts=True,
)


def tables_for(files: Sequence[SourceFile], reading: Reading) -> list[JsonTable]:
    """Surveys the files as parts of one table, and types the columns that the reading uses."""
    options = reading.options
    in_matrices = [*names_in(options.columns or ()), *names_in(options.label_columns or ())]
    specs = reading.fields
    names = list(dict.fromkeys([*in_matrices, *(c for spec in specs for c in spec.columns)]))
    times = _may_be_times(specs).difference(in_matrices)
    surveyed = _Surveyed.of(files, reading, Surveyor(names, times, options.columns is None))
    missing = [name for name in names if name not in surveyed.contents]
    if missing and not reading.inherited:  # a recipe's labels and fields may be lacking
        keys = ", ".join([*surveyed.contents, *surveyed.other_keys])[:1000]
        raise InputError(
            f"{files[0]} has no column {missing[0]!r}: no record has that key. Choose from: "
            f"{keys}. A key within an object is named with a dot, as in 'user.id'."
        )
    return surveyed.tables(_types(surveyed.contents, specs, hashed_names(options.columns)))


def tables_of_fields(files: Sequence[SourceFile], reading: Reading) -> list[JsonTable]:
    """Surveys files that hold only fields. If the reading has none, each key is one.

    A key that no field uses is still a column, which has its text or else nulls.
    """
    specs = reading.fields
    names = list(dict.fromkeys(column for spec in specs for column in spec.columns))
    surveyor = Surveyor(names, _may_be_times(specs) if specs else None, takes_all=True)
    surveyed = _Surveyed.of(files, reading, surveyor)
    used = {c: found for c, found in surveyed.contents.items() if c in names or not specs}
    unused = {
        column: pa.large_string() if found.is_text else pa.null()
        for column, found in surveyed.contents.items()
    }
    return surveyed.tables(unused | _types(used, specs, set()))


def _may_be_times(specs: Sequence[FieldSpec]) -> set[str]:
    """Finds the columns in which ISO 8601 text is a time. Any other use needs it as written."""
    asking = [spec for spec in specs if spec.form in (None, "time") and not spec.parses_text]
    others = [spec for spec in specs if spec.form not in (None, "time") or spec.parses_text]
    return {s.columns[0] for s in asking} - {column for s in others for column in s.columns}


def _types(
    contents: Mapping[str, Contents], specs: Sequence[FieldSpec], hashed: set[str]
) -> dict[str, pa.DataType]:
    verbatim = hashed | hashed_columns(specs) | text_columns(specs)
    types = {c: found.type(c, is_verbatim=c in verbatim) for c, found in contents.items()}
    for spec in specs:
        for column in spec.columns:
            if spec.form in _BLANK_TYPES and types.get(column) == pa.null():
                types[column] = pa.null() if spec.parses_text else _BLANK_TYPES[spec.form]
    return types


@dataclass(frozen=True)
class _Surveyed:
    """The surveys of all files' ranges, put together."""

    files: list[tuple[SourceFile, list[TextRange], list[RangeSurvey]]]
    contents: dict[str, Contents]
    other_keys: list[str]

    @classmethod
    def of(cls, files: Sequence[SourceFile], reading: Reading, surveyor: Surveyor) -> _Surveyed:
        def ranges_of(file: SourceFile) -> list[TextRange]:
            return file.with_any_line_ends().ranges(file.text_start(), reading.range_bytes)

        ranges = list(in_parallel(ranges_of, files, _PARALLEL_REQUESTS))
        surveys = reading.count(surveyor, [text for some in ranges for text in some])
        if not any(survey.n_rows for survey in surveys):
            raise InputError(f"{files[0]} is empty. It should have a line for each row.")
        contents: dict[str, Contents] = {}
        for survey in surveys:
            for column, found in survey.contents.items():
                contents.setdefault(column, Contents()).add(found)
        remaining = iter(surveys)
        by_file = [
            (file, some, list(islice(remaining, len(some))))
            for file, some in zip(files, ranges, strict=True)
        ]
        keys = dict.fromkeys(key for survey in surveys for key in survey.keys)
        return cls(by_file, contents, list(keys))

    def tables(self, types: Mapping[str, pa.DataType]) -> list[JsonTable]:
        """Gives every file all columns, since a key that a record lacks is null."""
        lengths = {column: found.first_length for column, found in self.contents.items()}
        return [
            JsonTable(
                str(file),
                ranges,
                offsets_of([survey.n_rows for survey in surveys]).tolist(),
                [*types, *self.other_keys],
                types,
                lengths,
            )
            for file, ranges, surveys in self.files
        ]


@dataclass(frozen=True)
class JsonTable:
    name: str
    ranges: Sequence[TextRange]
    first_rows: Sequence[int]  # of each range, and last the number of rows
    columns: list[str]
    types: Mapping[str, pa.DataType]  # of the columns that are used
    first_lengths: Mapping[str, int | None]  # of each column's lists
    metadata = None

    @property
    def n_rows(self) -> int:
        return self.first_rows[-1]

    @property
    def own_columns(self) -> list[str]:
        return list(self.types)

    def no_rows(self, column: str) -> pa.Array:
        return pa.nulls(0, self.types[column])

    def sample(self, column: str, *, as_stored: bool = False) -> pa.Array:
        type = self.types[column]
        if pa.types.is_list(type):
            return pa.array([[None] * (self.first_lengths[column] or 0)], type)
        return self.no_rows(column)

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]:
        types = {column: self.types[column] for column in columns_of(readers)}
        return [
            _JsonPiece(text, types, readers, first_row)
            for text, first_row in zip(self.ranges, self.first_rows, strict=False)
        ]


@dataclass(frozen=True, slots=True)
class _JsonPiece:
    text: TextRange
    types: Mapping[str, pa.DataType]
    readers: Mapping[str, FieldReader]
    first_row: int

    @property
    def n_bytes(self) -> int:
        return self.text.n_bytes

    def read(self) -> Iterator[Chunk]:
        scanner = Scanner(self.text.file, list(self.types))
        row = self.first_row
        for chunk in self.text.chunks():
            scanned = scanner.scan(chunk)
            if not scanned.n_rows:
                continue
            arrays = [column_of(scanned, *each) for each in enumerate(self.types.values())]
            batch = pa.record_batch(arrays, list(self.types))
            fields = {name: reader.read(batch, row) for name, reader in self.readers.items()}
            row += len(batch)
            yield Chunk(fields, chunk.done)
