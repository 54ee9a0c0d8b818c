"""Splits a chunk's rows into cells, and takes columns of them as text.

A cell is a **span**: its start and stop in a copy of the chunk. A quoted cell loses its quotes
where it lies. Rows without a quote, as most are, are split 32 bytes at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, pooled
from daskload.core.errors import InputError
from daskload.core.intrinsics import (
    bytes_outside,
    copy_bytes,
    load_byte,
    load_int32,
    load_word,
    prefetch,
    store_word,
    trailing_zeros,
)
from daskload.core.jit import called, i64, inlined, kernel, u64
from daskload.core.rows import large_strings, text_of
from daskload.formats.csv.marks import Marks
from daskload.formats.csv.splitting import (
    OPEN_QUOTE,
    QUOTE,
    Dialect,
    RowChunk,
    closing_quote,
    ends_cell,
    is_skipped,
    parts_cells,
    row_start,
    wrong_width,
)
from daskload.formats.text.files import BARE_CARRIAGE_RETURNS, SourceFile
from daskload.formats.text.scanning import (
    HASH,
    MINUS,
    NEWLINE,
    RETURN,
    SPACE,
    TAB,
    WINDOW,
    ZERO,
    byte_at,
    long_number,
    next_line,
    non_digits,
    skip_blanks,
    window_at,
)

_OPEN, _WRONG_WIDTH, _CONTROL = 1, 2, 3  # faults of a row
_FILE_SEPARATOR, _RECORD_SEPARATOR, _UNIT_SEPARATOR = 0x1C, 0x1E, 0x1F
_N, _A = b"NA"
_AHEAD = 16  # rows, which are fetched before they are needed
_EMPTY, _INTEGER, _OTHER = 1, 2, 4  # the cells that a column has shown
_NO_NUMBER = -(2**63)
_MOST_DIGITS = 18
_BLOCK_ROWS = 64  # whose spans stay in the cache from one column to the next
_SHORT = 16  # bytes, which are copied whatever a cell's length


@dataclass(frozen=True, slots=True)
class Cells:
    """A chunk's rows, split."""

    file: SourceFile
    chunk: RowChunk
    dialect: Dialect
    text: Array  # with `WINDOW` bytes to spare
    spans: Array  # (rows, columns, 2)
    is_ascii: bool

    @classmethod
    def split(cls, file: SourceFile, chunk: RowChunk, dialect: Dialect, n_rows: int) -> Cells:
        """Splits the chunk's first `n_rows` rows, and refuses one of another width."""
        n_bytes = len(chunk.data)
        text = pooled(n_bytes + WINDOW, np.uint8)
        text[:n_bytes], text[n_bytes:] = chunk.text.data[:n_bytes], NEWLINE
        # A row takes a byte for each cell. If more rows are claimed, an earlier one is too short.
        n_rows = min(n_rows, (n_bytes + 1) // dialect.width + 1)
        spans = pooled(n_rows * dialect.width * 2, np.int32).reshape(n_rows, dialect.width, 2)
        fault, place, n_cells = _split(chunk.data, dialect.rules, text, spans)
        if fault == _OPEN:
            problem = OPEN_QUOTE
        elif fault == _WRONG_WIDTH:
            problem = wrong_width(n_cells, dialect.width)
        elif fault and chunk.data[place] == RETURN:
            problem = BARE_CARRIAGE_RETURNS
        elif fault:
            problem = "It holds a control character. Remove that, or check that this is text."
        else:
            return cls(file, chunk, dialect, text, spans, is_ascii=bool(text.max() < 128))
        raise file.error_in(chunk.text, place, problem)

    @property
    def n_rows(self) -> int:
        return len(self.spans)

    def as_numbers(self, places: Array) -> tuple[Array, Array]:
        """Gives a text and spans in which these columns have decimal points and no other marks."""
        if self.dialect.marks == Marks():
            return self.text, self.spans
        plain = text_of(self.dialect.marks.plain(self.columns(places, is_lenient=True)))
        offsets = np.asarray(plain.offsets)
        spans = np.zeros_like(self.spans)
        spans[:, places, 0] = offsets[:-1].reshape(len(places), -1).T
        spans[:, places, 1] = offsets[1:].reshape(len(places), -1).T
        return np.append(np.asarray(plain.values), self.text[-WINDOW:]), spans

    def cell(self, row: int, column: int) -> bytes:
        start, stop = self.spans[row, column]
        return self.text[start:stop].tobytes()

    def columns(self, places: Sequence[int] | Array, *, is_lenient: bool = False) -> pa.Array:
        """Takes some columns' cells as trimmed text, one column after another.

        `is_lenient` escapes bytes that are not UTF-8, instead of refusing them.
        """
        import pyarrow.compute as pc  # slow to import

        texts = self._taken(np.asarray(places, np.int64))
        if self.is_ascii:
            return texts
        try:
            texts.validate(full=True)
        except pa.ArrowInvalid:
            found = texts.view(pa.large_binary()).fill_null(b"NA").to_pylist()
            escaped = [cell.decode(errors="backslashreplace").encode() for cell in found]
            if not is_lenient:
                row = min(n % self.n_rows for n, cell in enumerate(found) if cell != escaped[n])
                raise self.error(row, "That is not UTF-8. Save the file as UTF-8.") from None
            texts = large_strings(escaped)
        return pc.utf8_trim_whitespace(texts)

    def are_plain_integers(self, places: Array) -> tuple[Array, Array]:
        """Finds the columns with only integers as Python writes them, or empty cells; and those
        that have an integer at all. Such columns are common, and need not be copied."""
        flags = np.zeros(len(places), np.uint8)
        _scan_integers(self.text, self.spans, places, flags, np.empty((0, 0), np.int64))
        return flags & _OTHER == 0, flags & _INTEGER > 0

    def plain_integers(self, places: Sequence[int]) -> pa.Array | None:
        """Reads such columns, one after another. Gives None if they have any other cell."""
        flags = np.zeros(len(places), np.uint8)
        numbers = pooled(len(places) * self.n_rows, np.int64)
        by_column = numbers.reshape(len(places), self.n_rows)
        _scan_integers(self.text, self.spans, np.asarray(places, np.int64), flags, by_column)
        if (flags & _OTHER).any():
            return None
        bitmap = None
        if (flags & _EMPTY).any():
            is_valid = numbers != _NO_NUMBER
            numbers *= is_valid
            bitmap = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
        return pa.Array.from_buffers(pa.int64(), len(numbers), [bitmap, pa.py_buffer(numbers)])

    def error(self, row: int, problem: str) -> InputError:
        start = row_start(self.chunk, self.dialect, row)
        return self.file.error_in(self.chunk.text, start, problem)

    def _taken(self, places: Array) -> pa.Array:
        """Copies the cells, without the ASCII white space around them. R's NA becomes a null."""
        n_cells = len(places) * self.n_rows
        offsets, starts = pooled(n_cells + 1, np.int64), pooled(n_cells, np.int32)
        is_valid = np.ones(n_cells if self.dialect.quotes_text else 0, bool)
        n_bytes = _measure(self.text, self.spans, places, offsets, starts, is_valid)
        data = pooled(n_bytes + WINDOW, np.uint8)
        _copy(self.text, starts, offsets, data)
        bitmap = pa.py_buffer(np.packbits(is_valid, bitorder="little")) if len(is_valid) else None
        buffers = [bitmap, pa.py_buffer(offsets), pa.py_buffer(data[:n_bytes])]
        return pa.Array.from_buffers(pa.large_string(), n_cells, buffers)


@kernel
def _split(data: Array, rules: Any, text: Array, spans: Array) -> tuple[int, int, int]:
    """Fills `spans`. Returns any fault, its place, and the number of cells in its row."""
    start = row = 0
    while start < len(data):
        if row == len(spans) or is_skipped(data, start, rules):
            stop = _line_stop(data, start)
            for place in range(start, stop if data[start] == HASH else start):
                if data[place] == RETURN:  # which may end the comment, and hide rows
                    return _CONTROL, place, 0
            start = next_line(data, stop)
            continue
        address = i64(spans.ctypes.data) + 8 * row * spans.shape[1]
        following = _split_plain_row(data, start, rules[0], spans.shape[1], address)
        if not following:
            stop = _line_stop(data, start)
            fault, place, n_cells = _split_any_row(data[:stop], start, rules, text, spans[row])
            if fault:
                return fault, place, n_cells
            following = next_line(data, stop)
        start, row = following, row + 1
    return 0, 0, 0


@inlined
def _split_plain_row(data: Array, start: int, delimiter: int, width: int, spans: int) -> Any:
    """Writes spans at that address. Returns the next line's start, or 0 if the row is unusual."""
    last_span, block = spans + 8 * (width - 1), start
    while window_at(data, block):
        address = window_at(data, block)
        is_plain = bytes_outside(address, delimiter, 1) & bytes_outside(address, QUOTE, 1)
        marks = u64(is_plain & bytes_outside(address, 0, SPACE)) ^ u64(0xFFFFFFFF)
        while marks:
            step = i64(trailing_zeros(marks))
            stop, byte = block + step, i64(load_byte(address + step))
            if delimiter == SPACE and stop == start:
                return 0
            store_word(spans, start | stop << 32)
            if spans == last_span:
                if byte == RETURN and load_byte(address + step + 1) == NEWLINE:
                    return stop + 2
                return stop + 1 if byte == NEWLINE else 0
            if byte != delimiter:
                return 0
            start, spans, marks = stop + 1, spans + 8, marks & (marks - u64(1))
        block += 32
    return 0


@called
def _split_any_row(
    data: Array, start: int, rules: Any, text: Array, spans: Array
) -> tuple[int, int, int]:
    """Splits the row that ends `data`, and returns as `_split` does."""
    delimiter, is_raw = rules[0], rules[4]
    for place in range(start, len(data)):
        byte = byte_at(data, place)
        if byte in (RETURN, _RECORD_SEPARATOR, _UNIT_SEPARATOR) and byte != delimiter:
            return _CONTROL, place, 0
    position, n_cells = start, 0
    while position <= len(data):
        if delimiter == SPACE:
            position = skip_blanks(data, position)
            if position == len(data):
                break
        first = opening = position
        while byte_at(data, opening) == SPACE:
            opening += 1
        stop = -1
        if byte_at(data, opening) == QUOTE and not is_raw:
            closing = closing_quote(data, opening)
            if closing < len(data) and ends_cell(data, closing + 1, delimiter):
                first, stop, position = opening + 1, _unquote(data, opening, closing, text), closing
            elif opening == first and closing == len(data):
                return _OPEN, start, 0
            elif opening == first:  # text follows the quotes, so they are text too
                position = closing
        while not parts_cells(byte_at(data, position), delimiter):
            position += 1
        if n_cells < len(spans):
            spans[n_cells, 0], spans[n_cells, 1] = first, position if stop < 0 else stop
        position, n_cells = position + 1, n_cells + 1
    return 0 if n_cells == len(spans) else _WRONG_WIDTH, start, n_cells


@called
def _unquote(data: Array, opening: int, closing: int, text: Array) -> int:
    """Undoubles a cell's quotes in `text`, and returns where the cell then stops."""
    source = stop = opening + 1
    while source < closing:
        is_quote = byte_at(data, source) == QUOTE
        text[u64(stop)] = QUOTE if is_quote else text[u64(source)]
        source, stop = source + 1 + is_quote, stop + 1
    return stop


@called
def _line_stop(data: Array, start: int) -> Any:
    stop = next_line(data, start) - 1
    while stop > start and data[stop - 1] == RETURN:
        stop -= 1
    return stop


@kernel
def _measure(
    text: Array, spans: Array, places: Array, offsets: Array, starts: Array, is_valid: Array
) -> int:
    """Notes where each trimmed cell starts, and where it will. Returns the bytes of them all."""
    base, n_bytes, cell = i64(text.ctypes.data), 0, u64(0)
    offsets[0] = 0
    for place in places:
        column = spans[:, place]
        first, step = i64(spans.ctypes.data) + 8 * place, spans.strides[0]
        for row in range(len(column)):
            # A column's spans and cells lie a row apart, so each has its own cache line.
            prefetch(first + (row + 2 * _AHEAD) * step)
            prefetch(base + load_int32(first + min(row + _AHEAD, len(column) - 1) * step))
            start, stop = i64(column[row, 0]), i64(column[row, 1])
            if len(is_valid) and stop - start == 2 and _is_bare_na(text, start):
                is_valid[cell], stop = False, start
            if (stop > start) & (min(load_byte(base + start), byte_at(text, stop - 1)) <= SPACE):
                while start < stop and _is_white(load_byte(base + start)):
                    start += 1
                while start < stop and _is_white(load_byte(base + stop - 1)):
                    stop -= 1
            n_bytes += stop - start
            starts[cell] = start
            cell += u64(1)
            offsets[cell] = n_bytes
    return n_bytes


@inlined
def _is_bare_na(text: Array, start: int) -> Any:
    is_na = byte_at(text, start) == _N and byte_at(text, start + 1) == _A
    return is_na and byte_at(text, start - 1) != QUOTE


@inlined
def _is_white(byte: int) -> Any:
    return TAB <= byte <= RETURN or _FILE_SEPARATOR <= byte <= SPACE


@kernel
def _copy(text: Array, starts: Array, offsets: Array, data: Array) -> None:
    """Both texts must have `_SHORT` bytes to spare."""
    for cell in range(len(starts)):
        prefetch(i64(text.ctypes.data) + starts[u64(min(cell + _AHEAD, len(starts) - 1))])
        source = i64(text.ctypes.data) + starts[u64(cell)]
        target = i64(data.ctypes.data) + offsets[u64(cell)]
        n_bytes = offsets[u64(cell + 1)] - offsets[u64(cell)]
        if n_bytes <= _SHORT:
            store_word(target, load_word(source))
            store_word(target + 8, load_word(source + 8))
        else:
            copy_bytes(target, source, n_bytes)


@kernel
def _scan_integers(text: Array, spans: Array, places: Array, flags: Array, numbers: Array) -> None:
    """Sets each column's flags, and fills its row of `numbers` unless there are none."""
    for first in range(0, len(spans), _BLOCK_ROWS):
        n_rows = min(_BLOCK_ROWS, len(spans) - first)
        for column in range(len(places)):
            if not flags[column] & _OTHER:
                own = i64(spans[first, places[column]].ctypes.data), spans.strides[0]
                out = i64(numbers[column, first:].ctypes.data) if len(numbers) else 0
                flags[column] |= _scan_column(i64(text.ctypes.data), own[0], own[1], n_rows, out)


@inlined
def _scan_column(text: int, spans: int, step: int, n_rows: int, out: int) -> int:
    """Takes addresses, of which `out` may be 0. Returns the flags of these cells."""
    flags = 0
    for row in range(n_rows):
        start, stop = load_int32(spans + row * step), load_int32(spans + row * step + 4)
        number = _NO_NUMBER
        if start == stop:
            flags |= _EMPTY
        else:
            is_negative = load_byte(text + start) == MINUS
            address, n_digits = text + start + is_negative, stop - start - is_negative
            n_found = min(i64(trailing_zeros(non_digits(address))), _MOST_DIGITS)
            is_padded = (load_byte(address) == ZERO) & (stop - start > 1)
            if (n_digits == 0) | (n_digits > n_found) | is_padded:
                return _OTHER
            flags |= _INTEGER
            if out:
                number = i64(long_number(address, n_digits))
                number = -number if is_negative else number
        if out:
            store_word(out + 8 * row, number)
    return flags
