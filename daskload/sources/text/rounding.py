"""The float64 nearest to a decimal number, exactly as Python's `float` gives it.

Three routes, each taken only when the one before cannot be sure:

1. A mantissa and a power of ten that are both exact floats need one multiplication or division.
2. A 64-bit product with a truncated power of ten is a little too small. It settles the matter
   unless the value lies that close to halfway between two floats (Eisel and Lemire's idea).
3. The halfway point is written out in decimal and compared with the text, digit by digit.
"""

from typing import Any

import numpy as np

from daskload.kernels.intrinsics import (
    bits_to_float,
    leading_zeros,
    multiply_high,
    rarely_called,
    stack_bytes,
)
from daskload.kernels.jit import called, i64, inlined, u64
from daskload.sources.text.scanning import POINT, ZERO, byte_at, is_digit
from daskload.support.arrays import Array

_MIN_EXPONENT, _MAX_EXPONENT = -343, 308  # beyond these, any 19 digits give 0 or inf
_MAX_HALFWAY_DIGITS = 800  # the longest, 2**54 * 5**1075, has 768
_INFINITY_BITS = 0x7FF << 52
MAX_EXACT_EXPONENT = 22
_EXACT_EXPONENTS = range(-MAX_EXACT_EXPONENT, MAX_EXACT_EXPONENT + 1)
_FACTORS = np.array([float(10 ** max(exponent, 0)) for exponent in _EXACT_EXPONENTS])
_DIVISORS = _FACTORS[::-1].copy()


def _power_of_ten(exponent: int) -> tuple[int, int]:
    """The top 64 bits of 10**exponent, rounded down, and the power of two that scales them."""
    scaled = (10 ** max(exponent, 0) << 1280) // 10 ** max(-exponent, 0)
    excess = scaled.bit_length() - 64
    return scaled >> excess, excess - 1280


_POWERS = [_power_of_ten(exponent) for exponent in range(_MIN_EXPONENT, _MAX_EXPONENT + 1)]
_POWER_BITS = np.array([bits for bits, _ in _POWERS], np.uint64)
_POWER_SCALES = np.array([scale for _, scale in _POWERS], np.int64)


@called
def _compare_exactly(text: Array, start: int, magnitude: int, odd: int, scale: int) -> Any:
    """The sign of: the number at `start`, which is below 10**magnitude, less odd * 2**scale."""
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
    """The first route. The factor or the divisor is 1, which spares a branch."""
    place = u64(exponent + MAX_EXACT_EXPONENT)
    return float(mantissa) * _FACTORS[place] / _DIVISORS[place]


@inlined
def nearest_float(text: Array, start: int, mantissa: Any, exponent: int, is_cut: bool) -> Any:
    """Round mantissa * 10**exponent, whose digits begin at `start`.

    `is_cut` says that the text has further digits, not all zero, after the mantissa's 19.
    """
    if mantissa <= u64(2**53) and -MAX_EXACT_EXPONENT <= exponent <= MAX_EXACT_EXPONENT:
        return scale_exactly(i64(mantissa), exponent)
    return _round_product(text, start, mantissa, exponent, is_cut)
