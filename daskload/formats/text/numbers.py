"""Parses numbers in text exactly, or says why it cannot.

Readers return (end, fault, value). The fault is 0 when all is well. A value is an int64 that
holds either an integer or the bits of a float64, so one compiled kernel serves every dtype.

A float is the float64 nearest to the decimal number, exactly as Python's `float` gives it. There
are three routes to it, each taken only when the one before cannot be sure:

1. A mantissa and a power of ten that are both exact floats need one multiplication or division.
2. A 64-bit product with a truncated power of ten is a little too small. It settles the matter
   unless the value lies that close to halfway between two floats (Eisel and Lemire's idea).
3. The halfway point is written out in decimal and compared with the text, digit by digit.
"""

from typing import Any

import numpy as np

from daskload.core.arrays import Array
from daskload.core.intrinsics import (
    bits_to_float,
    float_to_bits,
    leading_zeros,
    load_byte,
    multiply_high,
    rarely_called,
    stack_bytes,
    trailing_zeros,
)
from daskload.core.jit import called, i64, inlined, u64
from daskload.formats.text.scanning import (
    MINUS,
    PLUS,
    POINT,
    POWERS_OF_TEN,
    ZERO,
    byte_at,
    is_digit,
    likely_digit,
    long_number,
    non_digits,
    window_at,
)

NOT_A_NUMBER, FRACTION, TOO_LARGE, INEXACT = range(1, 5)
FIRST_FREE_FAULT = 5  # formats number their own faults from here

RULE_INT64, RULE_FLOAT32, RULE_WHOLE = 1, 2, 4  # the bits of a rule
_MAX_DIGITS = 19  # what a uint64 always holds
_LOWER_CASE = 0x20
_D, _E = b"de"
_INFINITY, _NAN = tuple(b"infinity"), tuple(b"nan")
FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least that rounds to inf
DECIMAL_COMMA = (
    "The value has a comma, which may be a decimal comma or a thousands separator. Write numbers "
    "with a decimal point and no separators, as in 1234.5."
)

# For rounding to a float64.
_MIN_EXPONENT, _MAX_EXPONENT = -343, 308  # beyond these, any 19 digits give 0 or inf
_MAX_HALFWAY_DIGITS = 800  # the longest, 2**54 * 5**1075, has 768
_INFINITY_BITS = 0x7FF << 52
MAX_EXACT_EXPONENT = 22
_EXACT_EXPONENTS = range(-MAX_EXACT_EXPONENT, MAX_EXACT_EXPONENT + 1)
_FACTORS = np.array([float(10 ** max(exponent, 0)) for exponent in _EXACT_EXPONENTS])
_DIVISORS = _FACTORS[::-1].copy()


def _power_of_ten(exponent: int) -> tuple[int, int]:
    """Computes the top 64 bits of 10**exponent, rounded down, and the power of two to scale by."""
    scaled = (10 ** max(exponent, 0) << 1280) // 10 ** max(-exponent, 0)
    excess = scaled.bit_length() - 64
    return scaled >> excess, excess - 1280


_POWERS = [_power_of_ten(exponent) for exponent in range(_MIN_EXPONENT, _MAX_EXPONENT + 1)]
_POWER_BITS = np.array([bits for bits, _ in _POWERS], np.uint64)
_POWER_SCALES = np.array([scale for _, scale in _POWERS], np.int64)


def value_rule(dtype: str, *, is_whole: bool = False) -> int:
    """Tells kernels the dtype, and whether whole numbers must stay exact in it."""
    rule = {"int64": RULE_INT64, "float32": RULE_FLOAT32, "float64": 0}[dtype]
    return rule | RULE_WHOLE if is_whole else rule


def as_values(words: Array, dtype: str) -> Array:
    """Views the readers' int64 words as the numbers that they hold."""
    return words if dtype == "int64" else words.view(np.float64)


def explain_value_fault(fault: int, dtype: str, is_labels: bool) -> str:
    if is_labels and fault in (TOO_LARGE, INEXACT):
        cure = "Rescale them" if fault == TOO_LARGE else "Store them as reals to have them rounded"
        return (
            f"The labels' values are always float32, which cannot hold this one. {cure}; or, to "
            "keep them exact, convert them as the features of a second dataset, with a wider dtype."
        )
    wider = (
        'Pass dtype="float64".' if dtype != "float64" else "No dtype holds it; rescale the data."
    )
    exact = 'dtype="float64" (exact to 2^53) or ' if dtype == "float32" else ""
    return {
        NOT_A_NUMBER: "The value is not a number. Write numbers like 3, -0.5 or 2.5e-3.",
        FRACTION: 'The value is not a whole number, as dtype="int64" needs. Pass dtype="float64".',
        TOO_LARGE: f'The value is too large for dtype="{dtype}". {wider}',
        INEXACT: f'This whole number would not stay exact in dtype="{dtype}". Pass {exact}'
        'dtype="int64" (exact below 2^63), or store the values as reals to have them rounded.',
    }[fault]


@inlined
def read_value(text: Array, position: int, rule: int) -> tuple[int, int, Any]:
    address = window_at(text, position)
    if address:
        is_negative = i64(load_byte(address) == MINUS)
        length, mantissa, exponent = _scan_usual_decimal(address + is_negative)
        start = position + is_negative
        if length and not rule & RULE_INT64:
            value = nearest_float(text, start, mantissa, exponent, False)
            if value < _plain_limit(rule):
                return start + length, 0, float_to_bits(value) | is_negative << 63
        elif length and exponent == 0 and i64(mantissa) >= 0:
            return start + length, 0, -i64(mantissa) if is_negative else i64(mantissa)
    return _read_any_value(text, position, rule)


@inlined
def read_integer(text: Array, position: int) -> tuple[int, int, Any]:
    """Reads an index. R and MATLAB write some as 1e+05 or 7.0, so any whole number will do."""
    address = window_at(text, position)
    if address:
        length = trailing_zeros(non_digits(address))
        after = load_byte(address + length)
        if 0 < length < _MAX_DIGITS and after != POINT and after < _D - _LOWER_CASE:
            return position + length, 0, i64(long_number(address, length))
    return _read_any_integer(text, position)


@called
def _compare_exactly(text: Array, start: int, magnitude: int, odd: int, scale: int) -> Any:
    """Takes the third route: compares the number at `start` with odd * 2**scale.

    That number is below 10**magnitude. The result has the sign of their difference.
    """
    rarely_called()
    digits = stack_bytes(_MAX_HALFWAY_DIGITS)  # least significant first
    n_digits, carry, remaining = 0, odd, abs(scale)
    base = 2 if scale > 0 else 5  # 2**-n has the digits of 5**n
    while True:
        while carry and n_digits < _MAX_HALFWAY_DIGITS:
            digits[n_digits], carry, n_digits = carry % 10, carry // 10, n_digits + 1
        if not remaining:
            break
        factor = 1
        for _ in range(min(remaining, 24)):  # some releases of Numba take `**` through a float
            factor, remaining = factor * base, remaining - 1
        for i in range(n_digits):
            carry += i64(digits[i]) * factor
            digits[i], carry = carry % 10, carry // 10
    if magnitude != n_digits + min(scale, 0):
        return magnitude - (n_digits + min(scale, 0))
    position = start
    while byte_at(text, position) == ZERO or byte_at(text, position) == POINT:
        position += 1
    while True:
        position += byte_at(text, position) == POINT
        has_text = is_digit(byte_at(text, position))
        if not has_text and n_digits <= 0:
            return 0
        written = byte_at(text, position) - ZERO if has_text else 0
        halfway = i64(digits[n_digits - 1]) if n_digits > 0 else 0
        if written != halfway:
            return written - halfway
        position, n_digits = position + has_text, n_digits - 1


@called
def _round_product(text: Array, start: int, mantissa: Any, exponent: int, is_cut: bool) -> Any:
    """Takes the second route, and the third where that cannot be sure."""
    if mantissa == 0 or exponent < _MIN_EXPONENT:
        return 0.0
    if exponent > _MAX_EXPONENT:
        return np.inf
    shift, power = leading_zeros(mantissa), exponent - _MIN_EXPONENT
    # The number is at least product * 2**scale, and less than (product + slack) * 2**scale.
    product = i64(multiply_high(mantissa << u64(shift), _POWER_BITS[power]) >> u64(1))
    scale = _POWER_SCALES[power] + 65 - shift
    slack = 2 + (1 << shift if is_cut else 0)
    n_dropped = max(11 - leading_zeros(u64(product)), -1074 - scale)
    if n_dropped > 63:
        return 0.0
    kept = product >> n_dropped
    past_halfway = product - (kept << n_dropped) - (1 << n_dropped - 1)
    scale += n_dropped
    if scale > 971:
        return np.inf
    if -slack < past_halfway <= 0:
        magnitude = exponent
        while mantissa:
            mantissa, magnitude = mantissa // u64(10), magnitude + 1
        past_halfway = _compare_exactly(text, start, magnitude, 2 * kept + 1, scale - 1) or kept & 1
    # The leading bit of `kept` adds one to the exponent field, which also suits subnormals.
    return bits_to_float(min(((scale + 1074) << 52) + kept + (past_halfway > 0), _INFINITY_BITS))


@inlined
def scale_exactly(mantissa: int, exponent: int) -> Any:
    """Takes the first route. The factor or the divisor is 1, which spares a branch."""
    place = u64(exponent + MAX_EXACT_EXPONENT)
    return float(mantissa) * _FACTORS[place] / _DIVISORS[place]


@inlined
def nearest_float(text: Array, start: int, mantissa: Any, exponent: int, is_cut: bool) -> Any:
    """Rounds mantissa * 10**exponent, whose digits begin at `start`.

    `is_cut` says that the text has further digits, not all zero, after the mantissa's 19.
    """
    if mantissa <= u64(2**53) and -MAX_EXACT_EXPONENT <= exponent <= MAX_EXACT_EXPONENT:
        return scale_exactly(i64(mantissa), exponent)
    return _round_product(text, start, mantissa, exponent, is_cut)


@inlined
def read_sign(text: Array, position: int) -> tuple[int, Any]:
    byte = byte_at(text, position)
    return position + ((byte == MINUS) | (byte == PLUS)), byte == MINUS


@inlined
def is_exponent_letter(byte: int) -> Any:
    return byte | _LOWER_CASE == _E or byte | _LOWER_CASE == _D


@called
def _read_decimal(text: Array, start: int) -> tuple[int, Any, int, bool]:
    """Reads an unsigned number as (end, mantissa, exponent, is_cut); end is `start` if none.

    The mantissa has the first 19 significant digits; `is_cut`, whether a later one is not zero.
    """
    end, mantissa, exponent, is_cut, is_fraction = start, u64(0), 0, False, False
    while True:
        byte = byte_at(text, end)
        if byte == POINT and not is_fraction:
            is_fraction = True
        elif not is_digit(byte):
            break
        elif mantissa < u64(10 ** (_MAX_DIGITS - 1)):
            mantissa, exponent = mantissa * u64(10) + u64(byte - ZERO), exponent - is_fraction
        else:
            exponent, is_cut = exponent + (not is_fraction), is_cut or byte != ZERO
        end += 1
    if end - start == is_fraction:
        return start, mantissa, 0, False
    if is_exponent_letter(byte_at(text, end)):
        position, is_negative = read_sign(text, end + 1)
        written = 0
        while is_digit(byte_at(text, position)):
            written = min(10 * written + byte_at(text, position) - ZERO, 10**12)
            end = position = position + 1
        exponent += -written if is_negative else written
    return end, mantissa, exponent, is_cut


@called
def _to_integer(mantissa: Any, exponent: int, is_cut: bool, is_negative: bool) -> tuple[int, Any]:
    if mantissa == 0:
        return 0, 0
    if is_cut:
        return (TOO_LARGE if exponent > 0 else FRACTION), 0
    for _ in range(-exponent):
        if mantissa % u64(10):
            return FRACTION, 0
        mantissa //= u64(10)
    limit = u64(2**63 - 1) + u64(is_negative)
    for _ in range(exponent):
        if mantissa > limit // u64(10):
            return TOO_LARGE, 0
        mantissa *= u64(10)
    if mantissa > limit:
        return TOO_LARGE, 0
    return 0, -i64(mantissa) if is_negative else i64(mantissa)


@called
def _matching_letters(text: Array, start: int, word: tuple[int, ...]) -> int:
    n_matching = 0
    for letter in word:
        if byte_at(text, start + n_matching) | _LOWER_CASE != letter:
            break
        n_matching += 1
    return n_matching


@called
def _read_word(text: Array, start: int, is_negative: bool, rule: int) -> tuple[int, int, Any]:
    """Reads nan, inf or infinity."""
    n_letters, value = _matching_letters(text, start, _INFINITY), np.inf
    if n_letters != 3 and n_letters != 8:
        n_letters, value = _matching_letters(text, start, _NAN), np.nan
        if n_letters != 3:
            return start, NOT_A_NUMBER, 0
    fault = FRACTION if rule & RULE_INT64 else 0
    return start + n_letters, fault, float_to_bits(value) | i64(is_negative) << 63


@called
def _fault_of_large(value: float, mantissa: Any, exponent: int, is_cut: bool, rule: int) -> int:
    """Checks that a large value fits its dtype, and stays exact there if it must."""
    if value >= (FLOAT32_OVERFLOW if rule & RULE_FLOAT32 else np.inf):
        return TOO_LARGE
    if rule & RULE_WHOLE:
        # As a negative number, because that side reaches 2**63.
        fault, integer = _to_integer(mantissa, exponent, is_cut, True)
        stored = float(np.float32(value)) if rule & RULE_FLOAT32 else value
        if fault == TOO_LARGE or (fault == 0 and i64(-stored) != integer):
            return INEXACT
    return 0


@called
def _read_any_value(text: Array, position: int, rule: int) -> tuple[int, int, Any]:
    rarely_called()
    start, is_negative = read_sign(text, position)
    end, mantissa, exponent, is_cut = _read_decimal(text, start)
    if end == start:
        return _read_word(text, start, is_negative, rule)
    if rule & RULE_INT64:
        fault, integer = _to_integer(mantissa, exponent, is_cut, is_negative)
        return end, fault, integer
    value = nearest_float(text, start, mantissa, exponent, is_cut)
    fault = _fault_of_large(value, mantissa, exponent, is_cut, rule) if value > 2.0**24 else 0
    return end, fault, float_to_bits(value) | i64(is_negative) << 63


@inlined
def _plain_limit(rule: int) -> float:
    """Gives the size below which a value suits every dtype."""
    return 2.0**24 if rule & RULE_WHOLE else FLOAT32_OVERFLOW


@inlined
def _scan_usual_decimal(address: int) -> tuple[int, Any, int]:
    """Reads digits[.digits][e[sign]digits] as (length, mantissa, exponent); length 0 if unusual.

    One vector comparison finds every boundary, so the runs of digits are converted side by side.
    It reads less than 48 bytes.
    """
    marks = non_digits(address)
    length = trailing_zeros(marks)
    if not 0 < length <= _MAX_DIGITS:
        return 0, u64(0), 0
    mantissa, exponent = likely_digit(address, length), 0
    if load_byte(address + length) == POINT:
        n_digits = trailing_zeros(marks >> u64(length + 1))
        if n_digits == 0 or n_digits + (length if mantissa else 0) > _MAX_DIGITS:
            return 0, u64(0), 0
        mantissa = mantissa * POWERS_OF_TEN[u64(n_digits)] + long_number(
            address + length + 1, n_digits
        )
        length, exponent = length + 1 + n_digits, -n_digits
    if is_exponent_letter(load_byte(address + length)):
        sign = load_byte(address + length + 1)
        length += 1 + ((sign == MINUS) | (sign == PLUS))
        n_digits = trailing_zeros(marks >> u64(length))
        if not 0 < n_digits <= 4:
            return 0, u64(0), 0
        written = i64(likely_digit(address + length, n_digits))
        length, exponent = length + n_digits, exponent + (-written if sign == MINUS else written)
    return (length if length < 32 else 0), mantissa, exponent


@inlined
def exact_value(mantissa: int, exponent: int, is_negative: bool, rule: int) -> tuple[Any, Any]:
    """Converts a mantissa below 2**53 by the first route. Returns (whether it could, the value)."""
    if rule & RULE_INT64:
        return exponent == 0, -mantissa if is_negative else mantissa
    if not -MAX_EXACT_EXPONENT <= exponent <= MAX_EXACT_EXPONENT:
        return False, 0
    value = scale_exactly(mantissa, exponent)
    return value < _plain_limit(rule), float_to_bits(value) | i64(is_negative) << 63


@called
def _read_any_integer(text: Array, position: int) -> tuple[int, int, Any]:
    rarely_called()
    start, is_negative = read_sign(text, position)
    end, mantissa, exponent, is_cut = _read_decimal(text, start)
    if end == start:
        return position, NOT_A_NUMBER, 0
    fault, integer = _to_integer(mantissa, exponent, is_cut, is_negative)
    return end, fault, integer
