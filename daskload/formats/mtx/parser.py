"""Parses the entries of a MatrixMarket file, in kernels.

A line goes to the quickest of three readers that can take it: by its layout, as a tidy line, or as
any line. The lines of a file differ in their digits, and in little else:

    line     5117 30 -9.25E-1
    layout   #### ## -#.##E-#     a # is any digit, and every other byte must be the same

So the layout of a line that has been accepted is kept in a small hash table. For a later line, one
vector comparison then checks the whole grammar, and its runs of digits are converted side by side.
Any other line is left to the other two readers, and every fault to the last.
"""

from typing import Any

import numpy as np

from daskload.core.arrays import Array, pooled
from daskload.core.intrinsics import (
    bytes_outside,
    digit_runs,
    fits_ranges,
    load_byte,
    rarely_called,
    trailing_zeros,
)
from daskload.core.jit import called, i64, inlined, kernel, u64
from daskload.formats.text.numbers import (
    FIRST_FREE_FAULT,
    NOT_A_NUMBER,
    TOO_LARGE,
    exact_value,
    is_exponent_letter,
    read_integer,
    read_sign,
    read_value,
)
from daskload.formats.text.scanning import (
    MINUS,
    NEWLINE,
    PERCENT,
    POINT,
    POWERS_OF_TEN,
    RETURN,
    WINDOW,
    ZERO,
    byte_at,
    is_blank,
    is_digit,
    long_number,
    next_line,
    non_digits,
    skip_blanks,
    skip_padding,
    window_at,
)

BAD_INDEX, OUTSIDE, TOO_FEW_FIELDS, TOO_MANY_FIELDS = range(FIRST_FREE_FAULT, FIRST_FREE_FAULT + 4)
_NO_ENTRY = -1

_LINE_BYTES, _RUN_DIGITS, _VALUE_DIGITS = 32, 8, 15  # the most that a layout holds
_ROW, _COLUMN, _WHOLE, _FRACTION_HEAD, _FRACTION_TAIL, _EXPONENT, _N_RUNS = range(7)
_SLOT_BITS = 10

_LAYOUT = np.dtype(
    [
        # Each byte of a line may exceed `lowest` by `leeway`. All zeros fit no line.
        ("lowest", np.uint8, _LINE_BYTES),
        ("leeway", np.uint8, _LINE_BYTES),
        # For each run, where the eight bytes that end with it start, and its digits' bits in them.
        ("starts", np.int64, _N_RUNS),
        ("masks", np.uint64, _N_RUNS),
        ("whole_scale", np.uint64),
        ("n_decimals", np.int64),
        ("exponent_sign", np.int64),
        ("is_negative", np.bool_),
        ("is_taken", np.bool_),
    ],
    align=True,
)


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
    """Parses whole lines into the arrays. Returns (entries, fault, the fault's position)."""
    position = n_entries = 0
    base *= has_indices
    while position < len(text):
        length, slot = _find_slot(text, position)
        while length:
            following = _find_slot(text, position + length)  # early, to overlap with the rest
            is_read, row, column, value = _read_by_layout(text, position, layouts[slot], rule)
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
            _learn_layout(text[position:end], layouts[slot], has_indices, has_values)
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


def no_layouts() -> Array:
    """Makes an empty hash table of layouts."""
    table = pooled(2**_SLOT_BITS * _LAYOUT.itemsize, np.uint8)
    table[:] = 0
    return table.view(_LAYOUT)


@inlined
def _find_slot(text: Array, position: int) -> tuple[int, Any]:
    """Hashes a line's layout. Returns (its length with the newline or 0, its slot in the table)."""
    address = window_at(text, position)
    if not address or position < _RUN_DIGITS:
        return 0, u64(0)
    newlines = ~bytes_outside(address, NEWLINE, 1) & u64(2**_LINE_BYTES - 1)
    if not newlines:
        return 0, u64(0)
    first_line = newlines ^ newlines - u64(1)
    marks = bytes_outside(address, ZERO, 10) & first_line
    marks |= (bytes_outside(address, MINUS, 1) & first_line) << u64(_LINE_BYTES)
    return trailing_zeros(newlines) + 1, marks * u64(0x9E3779B97F4A7C15) >> u64(64 - _SLOT_BITS)


@inlined
def _read_by_layout(
    text: Array, position: int, layout: Any, rule: int
) -> tuple[Any, int, int, int]:
    """Reads a line if it fits the layout. Returns (whether it was read, row, column, value)."""
    address = i64(text.ctypes.data) + position
    if not fits_ranges(address, i64(layout.lowest.ctypes.data), i64(layout.leeway.ctypes.data)):
        return False, 0, 0, 0
    row, column, whole, head, tail, exponent = digit_runs(
        address, i64(layout.starts.ctypes.data), i64(layout.masks.ctypes.data)
    )
    mantissa = whole * i64(layout.whole_scale) + head * 10**_RUN_DIGITS + tail
    exponent = exponent * layout.exponent_sign - layout.n_decimals
    is_read, value = exact_value(mantissa, exponent, layout.is_negative, rule)
    return is_read, row, column, value


@called
def _digits_end(text: Array, position: int) -> int:
    while is_digit(byte_at(text, position)):
        position += 1
    return position


@called
def _note_run(layout: Any, run: int, start: int, stop: int) -> Any:
    """Records a run of digits in the layout. Returns whether it is short enough."""
    layout.starts[run] = stop - _RUN_DIGITS
    for i in range(start, stop):
        layout.lowest[i], layout.leeway[i] = ZERO, 9
        layout.masks[run] = layout.masks[run] >> u64(8) | u64(0x0F << 56)
    return stop - start <= _RUN_DIGITS


@called
def _note_value(line: Array, position: int, layout: Any) -> Any:
    """Records the runs of digits of a value. Returns whether all are short enough."""
    start, layout.is_negative = read_sign(line, position)
    point = _digits_end(line, start)
    fraction = point + (byte_at(line, point) == POINT)
    end = _digits_end(line, fraction)
    layout.n_decimals, tail = end - fraction, max(end - _RUN_DIGITS, fraction)
    if not 0 < point - start + layout.n_decimals <= _VALUE_DIGITS:
        return False
    layout.whole_scale = POWERS_OF_TEN[layout.n_decimals]
    fits = _note_run(layout, _WHOLE, start, point)
    fits &= _note_run(layout, _FRACTION_HEAD, fraction, tail)
    fits &= _note_run(layout, _FRACTION_TAIL, tail, end)
    if is_exponent_letter(byte_at(line, end)):
        start, is_negative = read_sign(line, end + 1)
        layout.exponent_sign = -1 if is_negative else 1
        fits &= _note_run(layout, _EXPONENT, start, _digits_end(line, start))
    return fits


@called
def _learn_layout(line: Array, layout: Any, has_indices: bool, has_values: bool) -> None:
    """Fills a free slot from a valid entry. One that is unsuitable takes the slot all the same."""
    rarely_called()
    layout.is_taken = fits = True
    for i in range(_LINE_BYTES):
        layout.lowest[i], layout.leeway[i] = (i64(line[i]), 0) if i < len(line) else (0, 255)
    position = skip_blanks(line, 0)
    for run in range(_COLUMN + 1 if has_indices else 0):
        end = _digits_end(line, position)
        after = byte_at(line, end)
        is_plain = end > position and after != POINT and not is_exponent_letter(after)
        fits &= _note_run(layout, run, position, end) and is_plain
        position = skip_blanks(line, end)
    if not (fits and (not has_values or _note_value(line, position, layout))):
        layout.lowest[:] = layout.leeway[:] = 0


@inlined
def _ends_entry(text: Array, position: int) -> Any:
    byte = byte_at(text, skip_padding(text, position))
    return byte == NEWLINE or byte == PERCENT


@called
def _read_index(text: Array, position: int, base: int, size: int) -> tuple[int, int, int]:
    """Reads an index and the blanks after it, as (end, fault, index from 0)."""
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
    """Reads a line of any form.

    Returns (the next line or the fault's position, fault or _NO_ENTRY, row, column, value).
    """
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
    """Reads a line as programs write them. Returns (the next line or 0, row, column, value)."""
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
