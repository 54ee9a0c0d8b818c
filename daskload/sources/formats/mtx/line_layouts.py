"""Reads a MatrixMarket line by its likeness to an earlier one.

The lines of a file differ in their digits, and in little else:

    line     5117 30 -9.25E-1
    layout   #### ## -#.##E-#     a # is any digit, and every other byte must be the same

So the layout of a line that the general parser has accepted is kept in a small hash table. For a
later line, one vector comparison then checks the whole grammar, and its runs of digits are
converted side by side. Any other line is left to the general parser, as is every fault.
"""

from typing import Any

import numpy as np

from daskload.kernels.intrinsics import (
    bytes_outside,
    digit_runs,
    fits_ranges,
    rarely_called,
    trailing_zeros,
)
from daskload.kernels.jit import called, i64, inlined, u64
from daskload.sources.text.numbers import exact_value, is_exponent_letter, read_sign
from daskload.sources.text.scanning import (
    MINUS,
    NEWLINE,
    POINT,
    POWERS_OF_TEN,
    ZERO,
    byte_at,
    is_digit,
    skip_blanks,
    window_at,
)
from daskload.support.arrays import Array, pooled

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


def no_layouts() -> Array:
    table = pooled(2**_SLOT_BITS * _LAYOUT.itemsize, np.uint8)
    table[:] = 0
    return table.view(_LAYOUT)


@inlined
def find_slot(text: Array, position: int) -> tuple[int, Any]:
    """The line's length with its newline, or 0 if it can have no layout; and its slot."""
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
def read_by_layout(text: Array, position: int, layout: Any, rule: int) -> tuple[Any, int, int, int]:
    """For a line that has a slot. Returns (whether it was read, row, column, value)."""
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
    """Returns whether it is short enough."""
    layout.starts[run] = stop - _RUN_DIGITS
    for i in range(start, stop):
        layout.lowest[i], layout.leeway[i] = ZERO, 9
        layout.masks[run] = layout.masks[run] >> u64(8) | u64(0x0F << 56)
    return stop - start <= _RUN_DIGITS


@called
def _note_value(line: Array, position: int, layout: Any) -> Any:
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
def learn_layout(line: Array, layout: Any, has_indices: bool, has_values: bool) -> None:
    """Fill a free slot from a valid entry. One that is unsuitable takes the slot all the same."""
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
