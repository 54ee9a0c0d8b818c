"""The compiled parser of a MatrixMarket body."""

from typing import Any

from daskload.kernels.intrinsics import bytes_outside, load_byte, rarely_called, trailing_zeros
from daskload.kernels.jit import called, i64, inlined, kernel, u64
from daskload.sources.formats.mtx.line_layouts import find_slot, learn_layout, read_by_layout
from daskload.sources.text.numbers import (
    FIRST_FREE_FAULT,
    NOT_A_NUMBER,
    TOO_LARGE,
    read_integer,
    read_value,
)
from daskload.sources.text.scanning import (
    NEWLINE,
    PERCENT,
    RETURN,
    WINDOW,
    byte_at,
    is_blank,
    long_number,
    next_line,
    non_digits,
    skip_blanks,
    skip_padding,
    window_at,
)
from daskload.support.arrays import Array

BAD_INDEX, OUTSIDE, TOO_FEW_FIELDS, TOO_MANY_FIELDS = range(FIRST_FREE_FAULT, FIRST_FREE_FAULT + 4)
_NO_ENTRY = -1


@inlined
def _ends_entry(text: Array, position: int) -> Any:
    byte = byte_at(text, skip_padding(text, position))
    return byte == NEWLINE or byte == PERCENT


@called
def _read_index(text: Array, position: int, base: int, size: int) -> tuple[int, int, int]:
    """Read an index and the blanks after it, as (end, fault, index from 0)."""
    end, fault, index = read_integer(text, position)
    if fault:
        if _ends_entry(text, position):
            return position, TOO_FEW_FIELDS, 0
        return position, OUTSIDE if fault == TOO_LARGE else BAD_INDEX, 0
    if index < base or index - base >= size:
        return position, OUTSIDE, 0
    if is_blank(byte_at(text, end)) or _ends_entry(text, end):
        return skip_blanks(text, end), 0, index - base
    return position, BAD_INDEX, 0


@called
def _read_any_line(
    text: Array,
    position: int,
    shape: tuple[int, int],
    base: int,
    has_indices: bool,
    has_values: bool,
    rule: int,
) -> tuple[int, int, int, int, int]:
    """Returns (the next line or the fault's position, fault or _NO_ENTRY, row, column, value)."""
    rarely_called()
    row = column = value = 0
    if _ends_entry(text, position):  # a blank line or a comment
        return next_line(text, position), _NO_ENTRY, 0, 0, 0
    position = skip_blanks(text, position)
    if has_indices:
        position, fault, row = _read_index(text, position, base, shape[0])
        if not fault:
            position, fault, column = _read_index(text, position, base, shape[1])
        if fault:
            return position, fault, 0, 0, 0
    if has_values:
        start = position
        position, fault, value = read_value(text, start, rule)
        if fault:
            return start, TOO_FEW_FIELDS if _ends_entry(text, start) else fault, 0, 0, 0
    if _ends_entry(text, position):
        return next_line(text, position), 0, row, column, value
    is_stuck_to_value = has_values and not is_blank(byte_at(text, position))
    return position, NOT_A_NUMBER if is_stuck_to_value else TOO_MANY_FIELDS, 0, 0, 0


@inlined
def _read_tidy_line(
    text: Array, position: int, has_values: bool, rule: int
) -> tuple[int, Any, Any, int]:
    """Read a line as programs write them. Returns (the next line or 0, row, column, value)."""
    address = window_at(text, position)
    if not address:
        return 0, 0, 0, 0
    # Found apart from the fields, so the processor can start on the next line before they are read.
    length = trailing_zeros(~bytes_outside(address, NEWLINE, 1))
    if length == 32:
        length += trailing_zeros(~bytes_outside(address + 32, NEWLINE, 1))
    marks = non_digits(address)
    row_end, end = trailing_zeros(marks), trailing_zeros(marks & marks - u64(1))
    if not (0 < row_end < end - 1 and end < 20 and is_blank(load_byte(address + row_end))):
        return 0, 0, 0, 0
    row = i64(long_number(address, row_end))
    column = i64(long_number(address + row_end + 1, end - row_end - 1))
    fault = value = 0
    if has_values and is_blank(load_byte(address + end)):
        end, fault, value = read_value(text, position + end + 1, rule)
        end -= position
    elif has_values:
        return 0, 0, 0, 0
    is_ended = end == length or (end == length - 1 and load_byte(address + end) == RETURN)
    if fault or length == WINDOW or not is_ended:
        return 0, 0, 0, 0
    return position + length + 1, row, column, value


@inlined
def _is_inside(row: int, column: int, shape: tuple[int, int]) -> Any:
    return u64(row) < u64(shape[0]) and u64(column) < u64(shape[1])


@kernel
def parse_entries(
    text: Array,
    shape: tuple[int, int],
    base: int,
    has_indices: bool,
    has_values: bool,
    rule: int,
    layouts: Array,
    rows: Array,
    columns: Array,
    values: Array,
) -> tuple[int, int, int]:
    """Parse whole lines into the arrays. Returns (entries, fault, the fault's position).

    A line goes to the quickest of three readers that can take it. Only the last reports faults.
    """
    position = n_entries = 0
    base *= has_indices
    while position < len(text):
        length, slot = find_slot(text, position)
        while length:
            following = find_slot(text, position + length)  # early, to overlap with the rest
            is_read, row, column, value = read_by_layout(text, position, layouts[slot], rule)
            if not (is_read and _is_inside(row - base, column - base, shape)):
                break
            i = u64(n_entries)
            rows[i], columns[i], values[i] = row - base, column - base, value
            position, n_entries = position + length, n_entries + 1
            length, slot = following
        end, row, column, value = _read_tidy_line(text, position, has_values, rule)
        row, column = row - base, column - base
        if not (end and has_indices and _is_inside(row, column, shape)):
            end, fault, row, column, value = _read_any_line(
                text, position, shape, base, has_indices, has_values, rule
            )
            if fault == _NO_ENTRY:
                position = end
                continue
            if fault:
                return n_entries, fault, end
        if length and not layouts[slot].is_taken:
            learn_layout(text[position:end], layouts[slot], has_indices, has_values)
        rows[u64(n_entries)], columns[u64(n_entries)], values[u64(n_entries)] = row, column, value
        position, n_entries = end, n_entries + 1
    return n_entries, 0, 0


@kernel
def count_entries(text: Array) -> int:
    position = n_entries = 0
    while position < len(text):
        n_entries += not _ends_entry(text, position)
        position = next_line(text, position)
    return n_entries
