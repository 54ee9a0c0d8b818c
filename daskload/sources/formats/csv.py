"""CSV of dense numeric rows. Arrow splits the fields, and our own exact reader converts them."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.kernels.jit import kernel
from daskload.segments.builtin import FEATURES, LABELS
from daskload.sources.interface import (
    Chunk,
    Entries,
    Format,
    Reading,
    ReadOptions,
    Shape,
    Source,
    Tally,
)
from daskload.sources.tables import names_in
from daskload.sources.text.files import (
    BARE_CARRIAGE_RETURNS,
    SourceFile,
    TextChunk,
    TextRange,
    quoted,
)
from daskload.sources.text.numbers import (
    DECIMAL_COMMA,
    NOT_A_NUMBER,
    as_values,
    explain_value_fault,
    read_value,
    value_rule,
)
from daskload.sources.text.scanning import NEWLINE, RETURN, SPACE, byte_at, next_line, skip_blanks
from daskload.sources.values import checked_indices, dense_entries
from daskload.support.arrays import Array, offsets_of
from daskload.support.errors import InputError

_DELIMITERS = ("\t", ";", ",", " ")  # the first that the first line holds
_MISSING = ("na", "n/a", "#n/a", "null", "none", "?")
_BLANK_LINE = re.compile(rb"^[ \r]*\n", re.MULTILINE)
_BARE_RETURN = re.compile(rb"\r[^\r\n]")
_OPEN_QUOTE = re.compile(rb'^(?:[^"\n]*"[^"\n]*")*[^"\n]*"[^"\n]*$', re.MULTILINE)


class _Table(NamedTuple):
    delimiter: str
    names: list[str]  # without a header, the columns' numbers from 0
    has_header: bool
    body_start: int


class _Matrix(NamedTuple):
    options: ReadOptions
    columns: list[int]
    holds_ids: bool  # one column of labels


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    tables = [_read_first_line(file, reading.options) for file in files]
    ranges = [
        f.ranges(t.body_start, reading.range_bytes) for f, t in zip(files, tables, strict=True)
    ]
    tallies = iter(reading.count(_count_rows, [text for texts in ranges for text in texts]))
    sources = []
    for file, table, texts in zip(files, tables, ranges, strict=True):
        if table.names != tables[0].names:
            raise InputError(f"{file} has other columns than {files[0]}. Give all the same ones.")
        matrices = _choose_columns(file, table, reading.options)
        *firsts, n_rows = offsets_of([t["rows"] for t in islice(tallies, len(texts))]).tolist()
        pieces = [_Rows(text, table, matrices, n) for text, n in zip(texts, firsts, strict=True)]
        shapes = {
            role: Shape(None, has_values=False) if matrix.holds_ids else Shape(len(matrix.columns))
            for role, matrix in matrices.items()
        }
        names = {"feature_names": [table.names[i] for i in matrices[FEATURES].columns]}
        sources.append(
            Source(str(file), n_rows, shapes, pieces, None, names if table.has_header else {})
        )
    return sources


FORMAT = Format(
    "csv",
    (".csv", ".tsv"),
    open_files,
    frozenset({"columns", "label_columns", "label_base", "header"}),
)


def _read_first_line(file: SourceFile, options: ReadOptions) -> _Table:
    line = next((line for line in file.lines() if line.text.strip()), None)
    if line is None:
        raise InputError(f"{file} is empty. It should have a line of numbers for each row.")
    if b"\r" in line.text:
        raise file.error(line.start, line.text, BARE_CARRIAGE_RETURNS)
    text = line.text.decode(errors="backslashreplace")
    unquoted = "".join(text.split('"')[::2]).strip(" ")
    delimiter = next((d for d in _DELIMITERS if d in unquoted), ",")
    fields = [field.strip() for field in next(csv.reader([text], delimiter=delimiter))]
    numbers = [str(number) for number in range(len(fields))]
    has_header = options.header
    if has_header is None:
        # A field that starts like a number is one, or a faulty one; it must not pass for a name.
        is_numeric = [_starts_like_a_number(field) for field in fields if field]
        has_header = not any(is_numeric)
        is_pandas = fields in (numbers, ["", *numbers[:-1]])
        is_missing = any(field.lower() in _MISSING for field in fields)
        if is_pandas or is_missing or (any(is_numeric) and not all(is_numeric)):
            problem = "That could be a header or a row. Pass header=True or header=False."
            raise file.error(line.start, line.text, problem)
    start = line.stop if has_header else line.start or file.text_start()
    return _Table(delimiter, fields if has_header else numbers, has_header, start)


def _starts_like_a_number(field: str) -> bool:
    bare = field.lstrip("+-.").lower()
    return bare[:1].isdigit() or bare in ("nan", "inf", "infinity")


def _choose_columns(file: SourceFile, table: _Table, options: ReadOptions) -> dict[str, _Matrix]:
    places = {name: place for place, name in enumerate(table.names)}

    def named(asked: ReadOptions) -> _Matrix:
        names = names_in(asked.columns or ())
        if missing := [name for name in names if name not in places]:
            listed = ", ".join(table.names)[:1000]
            raise InputError(f"{file} has no column {missing[0]!r}. Its columns are: {listed}.")
        if repeated := [name for name in names if table.names.count(name) > 1]:
            raise InputError(f"{file} has several columns named {repeated[0]!r}. Rename them.")
        is_dense = isinstance(asked.columns, Mapping) and "dense" in asked.columns
        if (
            isinstance(asked.columns, Mapping)
            and not is_dense
            and (len(names) > 1 or not asked.is_labels)
        ):
            raise ValueError("A CSV file's rows are dense, so its columns are a list of names.")
        return _Matrix(
            asked, [places[n] for n in names], asked.is_labels and len(names) == 1 and not is_dense
        )

    labels = {LABELS: named(options.for_labels())} if options.label_columns else {}
    # pandas and R write their row numbers as a first column without a name.
    unused = {c for matrix in labels.values() for c in matrix.columns} | (
        {0} if table.names[0] in ("", "Unnamed: 0") else set()
    )
    rest = [place for place in range(len(table.names)) if place not in unused]
    return {
        FEATURES: named(options)
        if options.columns
        else _Matrix(options, rest, options.is_labels and len(rest) == 1)
    } | labels


def _count_rows(text: TextRange) -> Tally:
    return Counter(rows=sum(_find_row(chunk.data, -1)[0] for chunk in text.chunks()))


@dataclass(frozen=True, slots=True)
class _Rows:
    range: TextRange
    table: _Table
    matrices: Mapping[str, _Matrix]
    first_row: int

    @property
    def n_bytes(self) -> int:
        return self.range.n_bytes

    def read(self) -> Iterator[Chunk]:
        row = self.first_row
        for chunk in self.range.chunks():
            if bare := _BARE_RETURN.search(chunk.data.tobytes()):
                raise self.range.file.error_in(chunk, bare.start(), BARE_CARRIAGE_RETURNS)
            if len(self.table.names) == 1 and (gap := _BLANK_LINE.search(chunk.data.tobytes())):
                problem = (
                    "In a single column, that is an empty field. Fill it in, or remove the line."
                )
                raise self.range.file.error_in(chunk, gap.start(), problem)
            if n_rows := _find_row(chunk.data, -1)[0]:
                fields = self._split(chunk, n_rows)
                entries = {
                    r: self._entries(chunk, fields, m, row) for r, m in self.matrices.items()
                }
                yield Chunk(entries, chunk.done)
                row += n_rows

    def _split(self, chunk: TextChunk, n_rows: int) -> pa.Table:
        from pyarrow import csv as arrow_csv  # slow to import

        names, faulty = [str(number) for number in range(len(self.table.names))], []

        def note(row: Any) -> str:
            faulty.append(row)
            return "error" if row.text.strip(" ") else "skip"

        text = chunk.data.tobytes().decode(errors="replace").encode()  # `note` needs valid UTF-8
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(text),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(text) + 1, column_names=names
                ),
                arrow_csv.ParseOptions(delimiter=self.table.delimiter, invalid_row_handler=note),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary())),
            )
        except pa.ArrowInvalid as error:
            if not (faulty and faulty[-1].text.strip(" ")):
                raise self._error(
                    chunk, 0, f"The lines from here on are not CSV: {error}."
                ) from None
            problem = (
                f"The line has {faulty[-1].actual_columns} fields, and the first has {len(names)}. "
                "Give each line the same fields, with no titles or notes, and no decimal commas."
            )
            raise self._error(chunk, faulty[-1].number - len(faulty), problem) from None
        if len(table) != n_rows:
            fault = _OPEN_QUOTE.search(chunk.data.tobytes())
            problem = "A field holds a line break. Close its quotes."
            raise self.range.file.error_in(chunk, fault.start() if fault else 0, problem)
        return table

    def _entries(
        self, chunk: TextChunk, table: pa.Table, matrix: _Matrix, first_row: int
    ) -> Entries:
        dtype = "float64" if matrix.holds_ids else matrix.options.dtype
        pieces = [piece for column in matrix.columns for piece in table.column(column).chunks]
        fields = pa.chunked_array(pieces, pa.binary()).combine_chunks()
        offsets, text = (
            np.frombuffer(b, t) for b, t in zip(fields.buffers()[1:], ("i4", "u1"), strict=True)
        )
        words = np.empty(len(fields), np.int64)
        place, fault = _read_fields(text, offsets[fields.offset :], value_rule(dtype), words)
        if fault:
            field, name = (
                fields[place].as_py(),
                self.table.names[matrix.columns[place // len(table)]],
            )
            problem = explain_value_fault(fault, dtype, is_labels=matrix.options.is_labels)
            problem = DECIMAL_COMMA if b"," in field else problem
            advice = f" Or choose other {matrix.options.keyword('columns')}=." * (
                fault == NOT_A_NUMBER
            )
            raise self._error(
                chunk,
                place % len(table),
                f"Column {name!r} holds {quoted(field)}. {problem}{advice}",
            )
        values = as_values(words, dtype)
        if not matrix.holds_ids:
            rows, columns, nonzero = dense_entries(values.reshape(-1, len(table)).T, first_row)
            return Entries(rows, np.ascontiguousarray(columns), nonzero)
        rows = np.arange(first_row, first_row + len(table))
        ids = checked_indices(rows, values, matrix.options, self._place)
        return Entries(rows, ids, None)

    def _place(self, row: int, _column: int | None) -> str:
        return f"{self.range.file}, row {row} (counting from 0)"

    def _error(self, chunk: TextChunk, row: int, problem: str) -> InputError:
        return self.range.file.error_in(chunk, _find_row(chunk.data, row)[1], problem)


@kernel
def _find_row(text: Array, wanted: int) -> tuple[int, int]:
    """Count lines that are not blank, up to number `wanted`. Returns the count and the position."""
    position = n_rows = 0
    while position < len(text):
        first = position
        while byte_at(text, first) == RETURN or byte_at(text, first) == SPACE:
            first += 1
        if byte_at(text, first) != NEWLINE:
            if n_rows == wanted:
                break
            n_rows += 1
        position = next_line(text, position)
    return n_rows, position


@kernel
def _read_fields(text: Array, offsets: Array, rule: int, words: Array) -> tuple[int, int]:
    """Returns (field, fault) for the first that is not a number, else (0, 0)."""
    for i in range(len(words)):
        field = text[offsets[i] : offsets[i + 1]]
        end, fault, words[i] = read_value(field, skip_blanks(field, 0), rule)
        if fault or skip_blanks(field, end) != len(field):
            return i, fault or NOT_A_NUMBER
    return 0, 0
