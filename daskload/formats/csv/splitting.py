"""Cuts a range of a CSV file into rows, and the rows into cells.

Rows. A quoted cell may hold line breaks. They are hidden as other bytes, so that all later steps
can take a line for a row. A range that starts at a row and ends within a cell raises
`CutCellError`. If no range of a file does, then each started at a row; otherwise `ranges_of_rows`
cuts the file anew.

Cells. Arrow splits one column far faster than thousands, so it is shown one: each delimiter becomes
a line end, and each row is closed by a mark, whose places prove that rows are equally wide.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, pooled
from daskload.core.errors import InputError
from daskload.core.jit import called, kernel
from daskload.core.rows import flat_array, large_strings
from daskload.formats.csv.marks import Marks
from daskload.formats.text.delimited import BLANKS
from daskload.formats.text.files import (
    BARE_CARRIAGE_RETURNS,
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
HIDDEN_RETURN, HIDDEN_NEWLINE = b"\x1c\x1d"  # stand for line breaks within quotes
_ROW_END, _UNUSED, QUOTE = b'\x1e\x1f"'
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

    @property
    def rules(self) -> tuple[int, int, int, int]:
        """The dialect as kernels take it."""
        flags = int(self.starts_with_text), int(self.skips_empty_rows)
        return ord(self.delimiter), self.width, *flags


class RowChunk(NamedTuple):
    """Whole rows, each on one line."""

    text: TextChunk  # as the file has them, for messages; it may go on after them
    data: Array
    has_breaks: bool  # whether `data` hides line breaks within quotes


class CutCellError(InputError):
    """A quote is still open where a range ends."""


def row_chunks(text: TextRange, dialect: Dialect, stop: int | None = None) -> Iterator[RowChunk]:
    """Reads a range as chunks of whole rows. It ends before the row at byte `stop`, if given."""
    rest, start = b"", text.start  # a row that the last chunk left open, and where it starts
    for chunk in text.chunks():
        if not rest:
            start = chunk.start
        if stop is not None and start >= stop:
            return
        if not rest and stop is None and QUOTE not in chunk.data:
            yield RowChunk(chunk, chunk.data, has_breaks=False)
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
    rows = np.frombuffer(bytearray(unescaped(data)), np.uint8)
    end, has_breaks, fault = _hide_breaks(rows, dialect.rules)
    if fault >= 0:
        raise file.error_in(text, fault, OPEN_QUOTE)
    if has_breaks:
        place = max(data.find(HIDDEN_NEWLINE), data.find(HIDDEN_RETURN))
        if place >= 0:
            raise file.error_in(text, place, "It holds a control character. Remove that.")
    return RowChunk(text, rows[:end], has_breaks)


@dataclass(frozen=True, slots=True)
class Cells:
    """A chunk's rows. Cell `c` of row `r` is number `r * (width + 1) + c + 1` of `array`."""

    file: SourceFile
    chunk: RowChunk
    dialect: Dialect
    n_rows: int
    array: pa.Array

    @classmethod
    def split(cls, file: SourceFile, chunk: RowChunk, dialect: Dialect, n_rows: int) -> Cells:
        """Splits the chunk's first `n_rows` rows, and refuses one of another width."""
        from pyarrow import csv  # slow to import

        text = chunk.data
        flat = pooled(len(text) + 3 * n_rows + 2, np.uint8)
        n_bytes, fault = _one_column(text, dialect.rules, n_rows, flat)
        if fault >= 0:
            problem = "It holds a control character. Remove that, or check that this is text."
            raise file.error_in(
                chunk.text, fault, BARE_CARRIAGE_RETURNS if text[fault] == RETURN else problem
            )
        table = csv.read_csv(
            pa.py_buffer(flat[:n_bytes]),
            csv.ReadOptions(use_threads=False, block_size=n_bytes + 1, column_names=["cell"]),
            csv.ParseOptions(
                delimiter=chr(_UNUSED),
                newlines_in_values=True,
                ignore_empty_lines=dialect.delimiter == BLANKS,
            ),
            csv.ConvertOptions(
                column_types={"cell": pa.binary()},
                null_values=["NA"],
                strings_can_be_null=dialect.quotes_text,
                quoted_strings_can_be_null=False,
            ),
        )
        column = table["cell"]
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        cells = cls(file, chunk, dialect, n_rows, array)
        cells._require_equal_widths()
        return cells

    def as_numbers(self) -> tuple[Array, Array]:
        """Gives the cells' bytes, with decimal points and no thousands marks, and their offsets."""
        import pyarrow.compute as pc  # slow to import

        if self.dialect.marks == Marks():
            return _buffers(self.array)
        cells = pc.replace_substring(self.array, "\n", self.dialect.delimiter)
        return _buffers(self.dialect.marks.plain(cells))

    def cell(self, row: int, column: int) -> bytes:
        found = self.array[row * (self.dialect.width + 1) + column + 1].as_py()
        return b"NA" if found is None else found.replace(b"\n", self.dialect.delimiter.encode())

    def columns(self, places: Sequence[int] | Array, *, is_lenient: bool = False) -> pa.Array:
        """Takes some columns' cells as trimmed text, one column after another.

        `is_lenient` escapes bytes that are not UTF-8, instead of refusing them.
        """
        import pyarrow.compute as pc  # slow to import

        firsts = np.arange(self.n_rows) * (self.dialect.width + 1) + 1
        cells = self.array.take(flat_array(np.add.outer(places, firsts).ravel()))
        try:
            texts = cells.cast(pa.large_string())
        except pa.ArrowInvalid:
            found = cells.fill_null(b"NA").to_pylist()
            escaped = [cell.decode(errors="backslashreplace").encode() for cell in found]
            if not is_lenient:
                row = min(n % self.n_rows for n, cell in enumerate(found) if cell != escaped[n])
                raise self.error(row, "That is not UTF-8. Save the file as UTF-8.") from None
            texts = large_strings(escaped)
        texts = pc.replace_substring(texts, "\n", self.dialect.delimiter)
        if self.chunk.has_breaks:
            texts = pc.replace_substring(texts, chr(HIDDEN_NEWLINE), "\n")
            texts = pc.replace_substring(texts, chr(HIDDEN_RETURN), "\r")
        return pc.utf8_trim_whitespace(texts)

    def error(self, row: int, problem: str) -> InputError:
        start = row_start(self.chunk, self.dialect, row)
        return self.file.error_in(self.chunk.text, start, problem)

    def _require_equal_widths(self) -> None:
        text, offsets = _buffers(self.array)
        row, n_cells = _first_of_other_width(text, offsets, self.dialect.width, self.n_rows)
        if row < self.n_rows:
            raise self.error(
                row, OPEN_QUOTE if n_cells < 0 else wrong_width(n_cells, self.dialect.width)
            )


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


def _buffers(cells: pa.Array) -> tuple[Array, Array]:
    """Gives the cells' bytes and their offsets."""
    _, offsets, text = cells.buffers()
    return np.frombuffer(text, np.uint8), np.frombuffer(offsets, np.int32, len(cells) + 1)


@called
def _count_cells(text: Array, position: int, delimiter: int) -> int:
    n_cells, is_quoted, previous = 1, False, byte_at(text, position)
    for i in range(position, next_line(text, position) - 1):
        byte = byte_at(text, i)
        if delimiter != SPACE and byte == delimiter and not is_quoted:
            n_cells += 1
        if delimiter == SPACE and is_blank(previous) and byte > SPACE and not is_quoted:
            n_cells += 1
        if byte == QUOTE and (is_quoted or previous == delimiter or previous == QUOTE):
            is_quoted = not is_quoted
        previous = byte
    return n_cells


@called
def _kind_of_line(text: Array, start: int, rules: Any) -> int:
    """Tells rows from comments and blank lines. One with # may be a row, if it has that shape."""
    delimiter, width, starts_with_text, skips_empty_rows = rules
    position, byte = start, byte_at(text, start)
    if byte == HASH:
        after, n_cells = byte_at(text, start + 1), _count_cells(text, start, delimiter)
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


@called
def _is_skipped(text: Array, start: int, rules: Any) -> bool:
    return _kind_of_line(text, start, rules) == _SKIPPED


@kernel
def _find_row(text: Array, rules: Any, wanted: int) -> tuple[int, int, int]:
    """Counts rows before number `wanted`. Returns (all, those to the last filled one, the end)."""
    position = n_rows = n_kept = 0
    while position < len(text):
        kind = _kind_of_line(text, position, rules)
        if kind != _SKIPPED:
            if n_rows == wanted:
                break
            n_rows += 1
            n_kept = n_rows if kind == _FILLED else n_kept
        position = next_line(text, position)
    return n_rows, n_kept, position


@kernel
def _one_column(text: Array, rules: Any, n_rows: int, flat: Array) -> tuple[int, int]:
    """Copies rows into `flat`, with a cell on each line and a mark after each row.

    Returns the bytes written, and the position of a byte that no row may hold, or -1.
    """
    delimiter = np.uint8(rules[0])
    other = np.uint8(TAB if rules[0] == SPACE else rules[0])
    flat[0], flat[1] = _ROW_END, NEWLINE
    start, n_bytes = 0, 2
    while start < len(text):
        following = next_line(text, start)
        stop = following - 1
        while stop > start and text[stop - 1] == RETURN:
            stop -= 1
        is_row = n_rows > 0 and _kind_of_line(text, start, rules) != _SKIPPED
        line, out, is_faulty = text[start:stop], flat[n_bytes:], False
        for i in range(len(line) if is_row else 0):  # without a branch, so that it is vectorised
            byte = line[i]
            is_faulty |= (byte == RETURN) | (byte == _ROW_END) | (byte == _UNUSED)
            out[i] = np.uint8(NEWLINE) if (byte == delimiter) | (byte == other) else byte
        if is_faulty or (not is_row and byte_at(text, start) == HASH):
            for i in range(len(line)):
                if line[i] == RETURN or (is_row and (line[i] == _ROW_END or line[i] == _UNUSED)):
                    return 0, start + i
        if is_row:
            n_bytes += len(line) + 3
            flat[n_bytes - 3], flat[n_bytes - 2], flat[n_bytes - 1] = NEWLINE, _ROW_END, NEWLINE
            n_rows -= 1
        start = following
    return n_bytes, -1


@kernel
def _first_of_other_width(text: Array, offsets: Array, width: int, n_rows: int) -> tuple[int, int]:
    """Finds the first row that does not have `width` cells, or else gives `n_rows`.

    Also returns its number of cells, or -1 if a quote has swallowed its end.
    """
    row, n_cells = 0, len(offsets) - 1
    if n_cells == n_rows * (width + 1) + 1:
        while row < n_rows:
            end = (row + 1) * (width + 1)
            if offsets[end + 1] - offsets[end] != 1 or text[offsets[end]] != _ROW_END:
                break
            row += 1
        if row == n_rows:
            return n_rows, 0
    row = first = 0
    for cell in range(1, n_cells):
        has_mark = False
        for byte in text[offsets[cell] : offsets[cell + 1]]:
            has_mark |= byte == _ROW_END
        if has_mark:
            if offsets[cell + 1] - offsets[cell] > 1:
                return row, -1
            if cell - first - 1 != width:
                return row, cell - first - 1
            row, first = row + 1, cell
    return min(row, n_rows - 1), -1


@called
def _next_quote(text: Array, position: int) -> Any:
    """Finds the next quote, or else the end of the text."""
    position = skip_towards(text, position, QUOTE)
    while position < len(text) and text[position] != QUOTE:
        position += 1
    return position


@called
def _closing_quote(text: Array, opening: int) -> Any:
    position = _next_quote(text, opening + 1)
    while byte_at(text, position + 1) == QUOTE:  # a doubled one is part of the cell
        position = _next_quote(text, position + 2)
    return position


@called
def _parts_cells(byte: int, delimiter: int) -> bool:
    return byte == NEWLINE or byte == delimiter or (delimiter == SPACE and byte == TAB)


@called
def _ends_cell(text: Array, position: int, delimiter: int) -> bool:
    while delimiter != SPACE and byte_at(text, position) == SPACE:
        position += 1
    is_last = byte_at(text, skip_padding(text, position)) == NEWLINE
    return is_last or _parts_cells(byte_at(text, position), delimiter)


@kernel
def _hide_breaks(text: Array, rules: Any) -> tuple[int, bool, int]:
    """Hides line breaks within quotes, in place.

    It also moves a quote in front of the spaces before it, as in `1, "a"`, where Arrow expects it.
    Returns the end of the whole rows, whether they had breaks, and a stray quote's place or -1.
    """
    delimiter, width = rules[0], rules[1]
    has_breaks, opening = False, _next_quote(text, 0)
    while opening < len(text):
        first = opening
        while delimiter != SPACE and byte_at(text, first - 1) == SPACE:
            first -= 1
        if not _parts_cells(byte_at(text, first - 1), delimiter):  # as in 5" disk
            opening = _next_quote(text, opening + 1)
            continue
        closing = _closing_quote(text, opening)
        n_breaks = n_tabs = 0
        for byte in text[opening:closing]:
            n_breaks += byte == NEWLINE or byte == RETURN
            n_tabs += byte == TAB
        is_one_line = closing < len(text) and n_breaks == 0
        if first < opening:
            if is_one_line and _ends_cell(text, closing + 1, delimiter):
                text[first], text[opening] = QUOTE, SPACE
            else:
                closing = opening
        elif not is_one_line:
            row = opening
            while byte_at(text, row - 1) != NEWLINE:
                row -= 1
            if _is_skipped(text, row, rules):  # a comment
                closing = opening
            elif closing == len(text):
                return row, has_breaks, -1
            # Many writers of tabs quote nothing, so two stray quotes can enclose whole rows.
            elif not _ends_cell(text, closing + 1, delimiter) or (
                delimiter == TAB and n_tabs >= width - 1 > 0
            ):
                return 0, has_breaks, opening
            else:
                has_breaks = True
                for place in range(opening, closing):
                    if text[place] == NEWLINE:
                        text[place] = HIDDEN_NEWLINE
                    elif text[place] == RETURN:
                        text[place] = HIDDEN_RETURN
        opening = _next_quote(text, closing + 1)
    return len(text), has_breaks, -1
