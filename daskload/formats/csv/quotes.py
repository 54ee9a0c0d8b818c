"""Reads a range of a CSV file as whole rows, though a quoted cell may hold line breaks.

Those breaks are hidden as other bytes, so that all later steps can take a line for a row. A range
that starts at a row and ends within a cell raises `CutCellError`. If no range of a file does, then
each started at a row; otherwise `ranges_of_rows` cuts the file anew.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from daskload.core.arrays import Array
from daskload.core.errors import InputError
from daskload.core.intrinsics import bytes_outside, trailing_zeros
from daskload.core.jit import called, kernel
from daskload.formats.csv.splitting import (
    HIDDEN_NEWLINE,
    HIDDEN_RETURN,
    OPEN_QUOTE,
    QUOTE,
    Dialect,
    RowChunk,
    is_skipped,
    unescaped,
)
from daskload.formats.text.files import MAX_LINE_BYTES, SourceFile, TextChunk, TextRange
from daskload.formats.text.scanning import (
    NEWLINE,
    RETURN,
    SPACE,
    TAB,
    byte_at,
    skip_padding,
    window_at,
)


class CutCellError(InputError):
    """A quote is still open where a range ends."""


def row_chunks(text: TextRange, dialect: Dialect, stop: int | None = None) -> Iterator[RowChunk]:
    """`stop` is the first byte of a row before which to end."""
    rest, start = b"", text.start  # a row that the last chunk left open, and where it starts
    for chunk in text.chunks():
        start = start if rest else chunk.start
        if stop is not None and start >= stop:
            return
        if not rest and stop is None and QUOTE not in chunk.data:
            yield RowChunk(chunk, chunk.data, has_breaks=False)
            continue
        data = rest + chunk.data.tobytes()
        data = data if stop is None else data[: stop - start]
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
    text = TextChunk(np.frombuffer(data, np.uint8), start, done)
    rows = np.frombuffer(bytearray(unescaped(data)), np.uint8)
    end, has_breaks, fault = _hide_breaks(rows, dialect.rules)
    if fault >= 0:
        raise file.error_in(text, fault, OPEN_QUOTE)
    if has_breaks and (place := max(data.find(HIDDEN_NEWLINE), data.find(HIDDEN_RETURN))) >= 0:
        raise file.error_in(text, place, "It holds a control character. Remove that.")
    return RowChunk(text, rows[:end], has_breaks)


@called
def _next_quote(text: Array, position: int) -> int:
    """Or the end of the text."""
    while window_at(text, position):
        n_before = trailing_zeros(~bytes_outside(window_at(text, position), QUOTE, 1))
        position += n_before
        if n_before < 32:
            return int(position)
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
    """Returns the end of the whole rows, whether they had breaks, and a stray quote's place or -1.

    It also moves a quote in front of the spaces before it, as in `1, "a"`, where Arrow expects it.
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
            if is_skipped(text, row, rules):  # a comment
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
