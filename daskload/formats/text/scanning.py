"""Scans bytes, blanks, lines and runs of digits, for the kernels that parse text.

`byte_at` checks its bounds, and shows newlines past the end, so every loop stops there whether or
not the file ends in one. Hot paths check once, with `window_at`, that `WINDOW` bytes lie ahead,
and then read within those by address.
"""

from typing import Any

import numpy as np

from daskload.core.arrays import Array
from daskload.core.intrinsics import bytes_outside, load_byte, load_word, trailing_zeros
from daskload.core.jit import i64, inlined, u64

TAB, NEWLINE, RETURN, SPACE = b"\t\n\r "
HASH, PERCENT, PLUS, COMMA, MINUS, POINT, ZERO, COLON = b"#%+,-.0:"

WINDOW = 64
POWERS_OF_TEN = 10 ** np.arange(20, dtype=np.uint64)


@inlined
def byte_at(text: Array, position: int) -> Any:
    if u64(position) < u64(len(text)):
        return i64(load_byte(i64(text.ctypes.data) + position))
    return NEWLINE


@inlined
def window_at(text: Array, position: int) -> Any:
    """Gives the address of `position` if `WINDOW` bytes follow it, else 0."""
    return i64(text.ctypes.data) + position if 0 <= position <= len(text) - WINDOW else 0


@inlined
def is_digit(byte: int) -> Any:
    return u64(byte - ZERO) < u64(10)


@inlined
def is_blank(byte: int) -> Any:
    return byte == SPACE or byte == TAB


@inlined
def skip_blanks(text: Array, position: int) -> int:
    while is_blank(byte_at(text, position)):
        position += 1
    return position


@inlined
def skip_padding(text: Array, position: int) -> int:
    """Skips blanks, and the carriage returns of a line end."""
    position = after = skip_blanks(text, position)
    while byte_at(text, after) == RETURN or is_blank(byte_at(text, after)):
        after += 1
    return after if byte_at(text, after) == NEWLINE else position


@inlined
def skip_towards(text: Array, position: int, byte: int) -> Any:
    """Skips to the next such byte, 32 at a time. Near the end of the text it may stop short."""
    while window_at(text, position):
        n_before = trailing_zeros(~bytes_outside(window_at(text, position), byte, 1))
        if n_before < 32:
            return position + n_before
        position += 32  # not `n_before`, for which the next load would have to wait
    return position


@inlined
def next_line(text: Array, position: int) -> Any:
    position = skip_towards(text, position, NEWLINE)
    while byte_at(text, position) != NEWLINE:
        position += 1
    return position + 1


@inlined
def non_digits(address: int) -> Any:
    """Sets a bit for each of 32 bytes that is not a digit, and all the bits above those."""
    return bytes_outside(address, ZERO, 10) | u64(0xFFFFFFFF << 32)


@inlined
def short_number(address: int, n_digits: int) -> Any:
    """Converts one to eight digits, without a branch."""
    word = (u64(load_word(address)) << u64(64 - 8 * n_digits)) & u64(0x0F0F0F0F0F0F0F0F)
    # Join neighbouring digits into pairs, the pairs into fours, and the fours into one.
    word = (word * u64(10 << 8 | 1) >> u64(8)) & u64(0x00FF00FF00FF00FF)
    word = (word * u64(100 << 16 | 1) >> u64(16)) & u64(0x0000FFFF0000FFFF)
    return word * u64(10_000 << 32 | 1) >> u64(32)


@inlined
def long_number(address: int, n_digits: int) -> Any:
    """Converts 1 to 19 digits to a uint64."""
    if n_digits <= 8:
        return short_number(address, n_digits)
    last = short_number(address + n_digits - 8, 8)
    if n_digits <= 16:
        return short_number(address, n_digits - 8) * u64(10**8) + last
    middle = short_number(address + n_digits - 16, 8)
    return short_number(address, n_digits - 16) * u64(10**16) + middle * u64(10**8) + last


@inlined
def likely_digit(address: int, n_digits: int) -> Any:
    """Does as `long_number`, but quicker for one digit: before a point, or in an exponent."""
    return u64(load_byte(address) & 15) if n_digits == 1 else long_number(address, n_digits)


@inlined
def skip_digits(text: Array, position: int) -> int:
    while is_digit(byte_at(text, position)):
        position += 1
    return position
