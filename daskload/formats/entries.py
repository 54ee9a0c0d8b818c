"""Checks the entries of a matrix that is already in arrays, sorts each row, and sums repeats.

The numbers are held to the same rules as those that are parsed from text.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from daskload.core.arrays import Array
from daskload.core.errors import InputError
from daskload.core.intrinsics import bits_to_float, float_to_bits
from daskload.core.jit import called, inlined, kernel, u64
from daskload.formats.source import Entries, ReadOptions
from daskload.formats.text.numbers import (
    FLOAT32_OVERFLOW,
    FRACTION,
    INEXACT,
    RULE_FLOAT32,
    RULE_INT64,
    RULE_WHOLE,
    TOO_LARGE,
    explain_value_fault,
)

COMPLEX = "Complex values are not supported. Store the real part or the magnitude instead."

# Names a row of the source, and a column where one is known, for a message.
Place = Callable[[int, int | None], str]

_INSERTION_RUN = 32


def checked(entries: Entries, options: ReadOptions, place: Place) -> Entries:
    """Widens entries to 64 bits, refusing values that the dtype would spoil."""
    rows, columns = entries.rows.astype(np.int64), entries.columns.astype(np.int64)
    values = entries.values
    dtype = options.dtype
    if values is None:
        return Entries(rows, columns, None)
    for fault, is_faulty in _faults(values, dtype).items():
        if is_faulty.any():
            first = is_faulty.argmax()
            raise InputError(
                f"{place(rows[first], columns[first])}: found {values[first]}. "
                f"{explain_value_fault(fault, dtype, is_labels=options.is_labels)}"
            )
    return Entries(rows, columns, values.astype("int64" if dtype == "int64" else "float64"))


def checked_indices(rows: Array, indices: Array, options: ReadOptions, place: Place) -> Array:
    """Checks indices or label ids, and returns them as int64 that count from 0."""
    base = options.feature_base or 0
    width = options.n_features
    is_faulty = np.logical_or.reduce([indices < base, *_faults(indices, "int64").values()])
    if width is not None:
        is_faulty |= indices >= width + base
    if is_faulty.any():
        first = is_faulty.argmax()
        upto = "" if width is None else f" to {width + base - 1}"
        keywords = ["n_features"] if options.field else ["feature_base", "n_features"]
        raise InputError(
            f"{place(rows[first], None)}: found {indices[first]}. Ids are whole numbers from {base}"
            f"{upto}. Renumber them, or change {' or '.join(map(options.keyword, keywords))}. "
            "Values to keep go in a matrix of one column."
        )
    return indices.astype(np.int64) - base


def is_storable(values: Array, dtype: str) -> bool:
    return values.dtype == dtype or not any(each.any() for each in _faults(values, dtype).values())


@np.errstate(invalid="ignore", over="ignore")
def is_rounded(integers: Array, floats: Array) -> Array:
    """Marks the integers that lost something when they were cast to these floats."""
    # Casting back saturates on some processors, which would hide rounding up past the maximum.
    is_past_maximum = floats >= float(np.iinfo(integers.dtype).max + 1)
    return np.asarray(is_past_maximum | (floats.astype(integers.dtype) != integers))


def require_numbers(name: str, dtype: np.dtype) -> None:
    if dtype.kind == "c":
        raise InputError(f"{name} holds {dtype}. {COMPLEX}")
    if dtype.kind not in "biuf":
        raise InputError(f"{name} holds {dtype}, not numbers. Encode it as numbers first.")


def dense_entries(block: Array, first_row: int = 0) -> Entries:
    rows, columns = np.nonzero(block)
    return Entries(rows + first_row, columns, block[rows, columns])


@np.errstate(invalid="ignore", over="ignore")
def _faults(values: Array, dtype: str) -> dict[int, Array]:
    """Marks, for each kind of fault, the values that `dtype` cannot store."""
    if values.dtype.kind == "b":
        return {}
    if values.dtype.kind == "f" and dtype == "int64":
        wide = values.astype(np.float64)
        is_fraction = ~np.isfinite(wide) | (wide != np.trunc(wide))
        return {FRACTION: is_fraction, TOO_LARGE: (wide >= 2.0**63) | (wide < -(2.0**63))}
    if values.dtype.kind == "f":
        return {TOO_LARGE: np.isinf(values.astype(dtype)) & np.isfinite(values)}
    if dtype == "int64":
        return {TOO_LARGE: values > 2**63 - 1}
    return {INEXACT: is_rounded(values, values.astype(dtype))}


@kernel
def tidy_rows(
    ends: Array,
    keys: Array,
    words: Array,
    spare_keys: Array,
    spare_words: Array,
    has_values: bool,
    rule: int,
    is_indicator: bool,
) -> tuple[int, int]:
    """Sorts gathered rows and merges their duplicates, in place. An indicator drops zeros.

    Returns (fault, key), where a sum of duplicates does not fit the dtype.
    """
    drops_zeros, has_zeros = is_indicator and has_values, False
    for i in range(ends[-1] if drops_zeros else 0):
        has_zeros |= _is_zero(words[i])
    if _is_ascending(keys[: ends[-1]]) and not has_zeros:  # as in any file sorted either way
        return 0, 0
    n_kept = start = 0
    for row in range(len(ends)):
        end = ends[row]
        sort_pairs(keys[start:end], words[start:end], spare_keys, spare_words)
        while start < end:
            key, word, stop = keys[start], words[start], start + 1
            while stop < end and keys[stop] == key:
                stop += 1
            if stop > start + 1 and has_values:
                same = words[start:stop]
                fault, word = (
                    _sum_integers(same)
                    if rule & RULE_INT64
                    else _sum_floats(same, rule, is_indicator)
                )
                if fault:
                    return fault, key
            keys[n_kept], words[n_kept] = key, word
            n_kept, start = n_kept + (not (drops_zeros and _is_zero(word))), stop
        ends[row] = n_kept
    return 0, 0


@inlined
def _is_ascending(keys: Array) -> Any:
    is_ascending, later = True, keys[1:]
    for i in range(len(later)):
        is_ascending &= keys[i] < later[i]
    return is_ascending


@called
def sort_pairs(keys: Array, words: Array, spare_keys: Array, spare_words: Array) -> None:
    """Merge-sorts by key. It is stable, so that duplicates keep their order."""
    run = _INSERTION_RUN
    for i in range(1, len(keys)):
        key, word, place = keys[i], words[i], i
        while place % run and keys[u64(place - 1)] > key:
            keys[u64(place)], words[u64(place)] = keys[u64(place - 1)], words[u64(place - 1)]
            place -= 1
        keys[place], words[place] = key, word
    while run < len(keys):
        for start in range(0, len(keys) - run, 2 * run):
            if keys[start + run - 1] <= keys[start + run]:  # the two runs are in order already
                continue
            for i in range(run):
                spare_keys[i], spare_words[i] = keys[start + i], words[start + i]
            left, right, stop = 0, start + run, min(start + 2 * run, len(keys))
            while left < run:
                place = left + right - run
                if right < stop and keys[right] < spare_keys[left]:
                    keys[place], words[place] = keys[right], words[right]
                    right += 1
                else:
                    keys[place], words[place] = spare_keys[left], spare_words[left]
                    left += 1
        run *= 2


@called
def _sum_integers(words: Array) -> tuple[int, Any]:
    """Returns (fault, sum). Halves are summed apart, so only the total can overflow."""
    high = low = 0
    for word in words:
        high, low = high + (word >> 32), low + (word & 0xFFFFFFFF)
    high += low >> 32
    return (0 if -(2**31) <= high < 2**31 else TOO_LARGE), high << 32 | low & 0xFFFFFFFF


@called
def _sum_floats(words: Array, rule: int, is_indicator: bool) -> tuple[int, Any]:
    total, is_finite, is_whole, is_exact, is_binary = -0.0, True, True, True, True
    for word in words:
        value, before = bits_to_float(word), total
        total += value
        is_finite &= np.isfinite(value)
        is_whole &= value == np.floor(value)
        is_exact &= total - before == value and total - value == before
        is_binary &= value == 0 or value == 1
    if is_indicator and is_binary:  # a repeated 1 stays 1
        total = min(total, 1.0)
    if is_finite and not abs(total) < (FLOAT32_OVERFLOW if rule & RULE_FLOAT32 else np.inf):
        return TOO_LARGE, 0
    is_exact &= not rule & RULE_FLOAT32 or float(np.float32(total)) == total
    is_spoilt = rule & RULE_WHOLE and is_finite and is_whole and not is_exact
    return (INEXACT if is_spoilt else 0), float_to_bits(total)


@inlined
def _is_zero(word: int) -> Any:
    return np.float32(bits_to_float(word)) == 0
