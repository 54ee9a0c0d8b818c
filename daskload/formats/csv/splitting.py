"""Cuts a range of a CSV file into rows.

A quoted cell may hold line breaks. They are hidden as other bytes, so that all later steps can take
a line for a row. A range that starts at a row and ends within a cell raises `CutCellError`. If no
range of a file does, then each started at a row; otherwise `ranges_of_rows` cuts the file anew.

Many writers of tabs quote nothing, so that a quote is text like any other. Such a file is **raw**.
It is first read as any other, and `count_quotes` tells what it is if that raises `QuoteError`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from daskload.core.arrays import Array
from daskload.core.errors import InputError
from daskload.core.jit import called, inlined, kernel
from daskload.formats.csv.marks import Marks
from daskload.formats.text.files import (
    MAX_LINE_BYTES,
    SourceFile,
    TextChunk,
    TextRange,
)
from daskload.formats.text.scanning import (
    HASH,
    NEWLINE,
    RETURN,
    SPACE,
    TAB,
    byte_at,
    is_blank,
    next_line,
    skip_padding,
    skip_towards,
)

OPEN_QUOTE = (
    "A quote opens a cell here, and none closes that cell. Close it; or, if the quote is part of "
    "the text, double it and put the cell in quotes."
)
QUOTE = ord('"')
_HIDDEN_BREAK = 0x1D
_STRAY, _ENCLOSING = 1, 2  # faults of a quote
_SKIPPED, _EMPTY, _FILLED = range(3)
# R and Spark put a backslash before a quote within quotes. Other CSV cannot have these bytes.
_ESCAPING_LINE = re.compile(rb'^.*\\"[^"\t,;|\r\n].*', re.MULTILINE)


class Dialect(NamedTuple):
    """What a task must know of a file to split its lines."""

    delimiter: str
    width: int
    quotes_text: bool  # if so, an NA without quotes is R's missing value
    starts_with_text: bool  # if so, a line that starts with "# " may be a row
    marks: Marks = Marks()
    skips_empty_rows: bool = False  # lines of delimiters alone
    is_raw: bool = False  # if so, no quote opens a cell

    @property
    def rules(self) -> tuple[int, int, int, int, int]:
        """The dialect as kernels take it."""
        flags = int(self.starts_with_text), int(self.skips_empty_rows), int(self.is_raw)
        return ord(self.delimiter), self.width, *flags


class RowChunk(NamedTuple):
    """Whole rows, each on one line."""

    text: TextChunk  # as the file has them; it may go on after them
    data: Array  # each byte in the same place, but with breaks hidden and escaped quotes doubled


class QuoteError(InputError):
    """A quote opens a cell, and none closes it."""


class EnclosedRowsError(QuoteError):
    """Two quotes enclose what could as well be rows of a raw file."""


class CutCellError(QuoteError):
    """A quote is still open where a range ends."""


def row_chunks(
    text: TextRange, dialect: Dialect, stop: int | None = None, *, scale: int = 1
) -> Iterator[RowChunk]:
    """Reads a range as chunks of whole rows. It ends before the row at byte `stop`, if given."""
    rest, start = b"", text.start  # a row that the last chunk left open, and where it starts
    for chunk in text.chunks(scale):
        if not rest:
            start = chunk.start
        if stop is not None and start >= stop:
            return
        if not rest and stop is None and (dialect.is_raw or not holds_byte(chunk.data, QUOTE)):
            yield RowChunk(chunk, chunk.data)
            continue
        data = rest + chunk.data.tobytes()
        if stop is not None:
            data = data[: stop - start]
        rows = _whole_rows(text.file, data, start, chunk.done, dialect)
        rest, start = data[len(rows.data) :], start + len(rows.data)
        if len(rest) > MAX_LINE_BYTES:
            break
        if len(rows.data):
            yield rows
    if rest:
        first_line = rest.partition(b"\n")[0]
        raise CutCellError(str(text.file.error(start, first_line, OPEN_QUOTE)))


def ranges_of_rows(dialect: Dialect, range_bytes: int, whole: TextRange) -> list[TextRange]:
    """Reads all of a file's rows, to cut them into ranges of about that size."""
    assert whole.stop is not None
    starts = [whole.start]
    for chunk in row_chunks(whole, dialect):
        if chunk.text.start - starts[-1] >= range_bytes:
            starts.append(chunk.text.start)
    stops = [*starts[1:], whole.stop]
    return [TextRange(whole.file, a, b, b - a) for a, b in zip(starts, stops, strict=True)]


def _whole_rows(
    file: SourceFile, data: bytes, start: int, done: float, dialect: Dialect
) -> RowChunk:
    """Hides the line breaks within quotes, and leaves out a last row whose quote is still open."""
    text = TextChunk(np.frombuffer(data, np.uint8), start, done)
    if dialect.is_raw:
        return RowChunk(text, text.data.copy())
    rows = np.frombuffer(bytearray(unescaped(data)), np.uint8)
    fault, place = _hide_breaks(rows, dialect.rules)
    if fault:
        error = QuoteError if fault == _STRAY else EnclosedRowsError
        raise error(str(file.error_in(text, place, OPEN_QUOTE)))
    return RowChunk(text, rows[:place])


def wrong_width(n_found: int, width: int) -> str:
    return (
        f"The line has {n_found} fields, and the first has {width}. Give each line the same "
        "fields, start a note with '# ', and give row names a header. If the line is split "
        'wrongly, pass delimiter=, or decimal="," for decimal commas.'
    )


def unescaped(text: bytes) -> bytes:
    """Rewrites quotes that R and Spark escape with a backslash as doubled quotes."""
    if b'\\"' not in text:
        return text
    return _ESCAPING_LINE.sub(lambda line: line[0].replace(b'\\"', b'""'), text)


def is_comment(line: bytes, dialect: Dialect) -> bool:
    text = np.frombuffer(bytearray(line + b"\n"), np.uint8)
    return line.startswith(b"#") and not _find_row(text, dialect.rules, -1)[0]


def count_rows(chunk: RowChunk, dialect: Dialect) -> tuple[int, int]:
    """Counts all rows, and the rows up to the last that is not empty."""
    return _find_row(chunk.data, dialect.rules, -1)[:2]


def row_start(chunk: RowChunk, dialect: Dialect, row: int) -> int:
    """Finds the position in the chunk at which a row starts."""
    return _find_row(chunk.data, dialect.rules, row)[2]


def count_quotes(text: TextRange) -> Array:
    """Counts the cells between tabs that start with a quote and are stray, open or escaped."""
    counts = np.zeros(3, np.int64)
    for chunk in text.chunks():
        _count_quotes(chunk.data, counts)
    return counts


@called
def _count_cells(text: Array, position: int, delimiter: int, is_raw: int) -> int:
    n_cells, is_quoted, previous = 1, False, byte_at(text, position)
    for i in range(position, next_line(text, position) - 1):
        byte = byte_at(text, i)
        if delimiter != SPACE and byte == delimiter and not is_quoted:
            n_cells += 1
        if delimiter == SPACE and is_blank(previous) and byte > SPACE and not is_quoted:
            n_cells += 1
        if byte == QUOTE and not is_raw and (is_quoted or previous in (delimiter, QUOTE)):
            is_quoted = not is_quoted
        previous = byte
    return n_cells


@called
def _kind_of_line(text: Array, start: int, rules: Any) -> int:
    """Tells rows from comments and blank lines. One with # may be a row, if it has that shape."""
    delimiter, width, starts_with_text, skips_empty_rows, is_raw = rules
    position, byte = start, byte_at(text, start)
    if byte == HASH:
        after, n_cells = byte_at(text, start + 1), _count_cells(text, start, delimiter, is_raw)
        is_marked = after == SPACE or after == HASH or after == RETURN or after == NEWLINE
        if is_marked:
            return _FILLED if starts_with_text and n_cells == width else _SKIPPED
        return _SKIPPED if n_cells == 1 and width > 1 else _FILLED
    has_cells = width == 1
    while byte == SPACE or byte == RETURN or byte == TAB or byte == delimiter:
        has_cells |= byte == delimiter and delimiter != SPACE
        position += 1
        byte = byte_at(text, position)
    if byte != NEWLINE:
        return _FILLED
    return _EMPTY if has_cells and not skips_empty_rows else _SKIPPED


@inlined
def _starts_filled(text: Array, start: int, rules: Any) -> Any:
    """Settles the kind of nearly every line by its first byte."""
    byte = byte_at(text, start)
    return byte > HASH and byte != rules[0]


@inlined
def is_skipped(text: Array, start: int, rules: Any) -> bool:
    return not _starts_filled(text, start, rules) and _kind_of_line(text, start, rules) == _SKIPPED


@kernel
def _find_row(text: Array, rules: Any, wanted: int) -> tuple[int, int, int]:
    """Counts rows before number `wanted`. Returns (all, those to the last filled one, the end)."""
    position = n_rows = n_kept = 0
    while position < len(text):
        is_filled = _starts_filled(text, position, rules)
        kind = _FILLED if is_filled else _kind_of_line(text, position, rules)
        if kind != _SKIPPED:
            if n_rows == wanted:
                break
            n_rows += 1
            n_kept = n_rows if kind == _FILLED else n_kept
        position = next_line(text, position)
    return n_rows, n_kept, position


@kernel
def holds_byte(text: Array, byte: int) -> bool:
    return bool(_next_byte(text, 0, byte) < len(text))


@called
def _next_quote(text: Array, position: int) -> Any:
    return _next_byte(text, position, QUOTE)


@inlined
def _next_byte(text: Array, position: int, byte: int) -> Any:
    """Finds the next such byte, or else the end of the text."""
    position = skip_towards(text, position, byte)
    while position < len(text) and text[position] != byte:
        position += 1
    return position


@called
def closing_quote(text: Array, opening: int) -> Any:
    position = _next_quote(text, opening + 1)
    while byte_at(text, position + 1) == QUOTE:  # a doubled one is part of the cell
        position = _next_quote(text, position + 2)
    return position


@called
def parts_cells(byte: int, delimiter: int) -> bool:
    return byte == NEWLINE or byte == delimiter or (delimiter == SPACE and byte == TAB)


@called
def ends_cell(text: Array, position: int, delimiter: int) -> bool:
    while delimiter != SPACE and byte_at(text, position) == SPACE:
        position += 1
    is_last = byte_at(text, skip_padding(text, position)) == NEWLINE
    return is_last or parts_cells(byte_at(text, position), delimiter)


@kernel
def _hide_breaks(text: Array, rules: Any) -> tuple[int, int]:
    """Hides line breaks within quotes, in place.

    Returns any fault, and the place of its quote; or else 0, and the end of the whole rows.
    """
    delimiter, width = rules[0], rules[1]
    opening = _next_quote(text, 0)
    while opening < len(text):
        first = opening
        while delimiter != SPACE and byte_at(text, first - 1) == SPACE:
            first -= 1
        if not parts_cells(byte_at(text, first - 1), delimiter):  # as in 5" disk
            opening = _next_quote(text, opening + 1)
            continue
        closing = closing_quote(text, opening)
        n_breaks = n_tabs = 0
        for byte in text[opening:closing]:
            n_breaks += byte == NEWLINE or byte == RETURN
            n_tabs += byte == TAB
        is_one_line = closing < len(text) and n_breaks == 0
        is_whole_cell = ends_cell(text, closing + 1, delimiter)
        if first < opening:  # as in 1, "a"
            closing = closing if is_one_line and is_whole_cell else opening
        elif not is_one_line or (delimiter == TAB and not is_whole_cell):
            row = opening
            while byte_at(text, row - 1) != NEWLINE:
                row -= 1
            if is_skipped(text, row, rules):  # a comment
                closing = opening
            elif closing == len(text):
                return 0, row
            elif not is_whole_cell:
                return _STRAY, opening
            elif delimiter == TAB and n_tabs >= width - 1 > 0:
                return _ENCLOSING, opening
            else:
                for place in range(opening, closing):
                    if text[place] == NEWLINE or text[place] == RETURN:
                        text[place] = _HIDDEN_BREAK
        opening = _next_quote(text, closing + 1)
    return 0, len(text)


@kernel
def _count_quotes(text: Array, counts: Array) -> None:
    opening = _next_quote(text, 0)
    while opening < len(text):
        stop = opening + 1
        if parts_cells(byte_at(text, opening - 1), TAB):
            while not parts_cells(byte_at(text, stop), TAB):
                stop += 1
            closing = closing_quote(text[:stop], opening)
            if closing == stop:
                counts[1] += 1
            elif not ends_cell(text, closing + 1, TAB):
                counts[0] += 1
            elif _next_quote(text, opening + 1) < closing:
                counts[2] += 1
        opening = _next_quote(text, stop)
