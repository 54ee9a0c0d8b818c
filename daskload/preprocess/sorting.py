"""The kernels that turn one bucket's records into sorted rows without duplicates."""

from typing import Any

import numpy as np

from daskload.core.arrays import Array
from daskload.core.intrinsics import bits_to_float, float_to_bits
from daskload.core.jit import called, i64, kernel, u64
from daskload.formats.common.numbers import (
    FLOAT32_OVERFLOW,
    INEXACT,
    RULE_FLOAT32,
    RULE_INT64,
    RULE_WHOLE,
    TOO_LARGE,
)

_INSERTION_RUN = 32


@kernel
def gather_rows(
    records: Array,
    starts: Array,
    stops: Array,
    first_position: int,
    column_bits: int,
    key_mask: int,
    ends: Array,
    entries: Array,
) -> None:
    """Counting-sort records `starts[i]` up to `stops[i]` by row, keeping source order in each.

    `entries` receives (column, value) pairs, and `ends`, all zeros, where each row's end.
    """
    first_key, column_mask = first_position << column_bits, (1 << column_bits) - 1
    for span in range(len(starts)):
        own = records[starts[span] : stops[span]]
        for i in range(len(own)):
            ends[u64((i64(own[i].key) - first_key & key_mask) >> column_bits)] += 1
    total = 0
    for row in range(len(ends)):
        ends[row], total = total, total + ends[row]
    for span in range(len(starts)):
        own = records[starts[span] : stops[span]]
        for i in range(len(own)):
            key = i64(own[i].key) - first_key & key_mask
            row = u64(key >> column_bits)
            place = ends[row]
            ends[row] = place + 1
            entries[u64(2 * place)] = key & column_mask
            for word in range(len(own[i].value)):
                entries[u64(2 * place + 1)] = own[i].value[word]


@called
def _sort_by_column(entries: Array, spare: Array) -> None:
    """A stable merge sort of (column, value) pairs, so that duplicates keep their order."""
    run = 2 * _INSERTION_RUN
    for i in range(2, len(entries), 2):
        column, value, place = entries[i], entries[i + 1], i
        while place % run and entries[u64(place - 2)] > column:
            entries[u64(place)] = entries[u64(place - 2)]
            entries[u64(place + 1)] = entries[u64(place - 1)]
            place -= 2
        entries[place], entries[place + 1] = column, value
    while run < len(entries):
        for start in range(0, len(entries) - run, 2 * run):
            for i in range(run):
                spare[i] = entries[start + i]
            left, right, stop = 0, start + run, min(start + 2 * run, len(entries))
            while left < run:
                place = left + right - run
                if right < stop and entries[right] < spare[left]:
                    entries[place], entries[place + 1] = entries[right], entries[right + 1]
                    right += 2
                else:
                    entries[place], entries[place + 1] = spare[left], spare[left + 1]
                    left += 2
        run *= 2


@called
def _sum_integers(pairs: Array) -> tuple[int, Any]:
    """Halves are summed apart, so only the total can overflow."""
    high = low = 0
    for i in range(1, len(pairs), 2):
        high, low = high + (pairs[i] >> 32), low + (pairs[i] & 0xFFFFFFFF)
    high += low >> 32
    return (0 if -(2**31) <= high < 2**31 else TOO_LARGE), high << 32 | low & 0xFFFFFFFF


@called
def _sum_floats(pairs: Array, rule: int, is_labels: bool) -> tuple[int, Any]:
    total, is_finite, is_whole, is_exact, is_binary = -0.0, True, True, True, True
    for i in range(1, len(pairs), 2):
        value, before = bits_to_float(pairs[i]), total
        total += value
        is_finite &= np.isfinite(value)
        is_whole &= value == np.floor(value)
        is_exact &= total - before == value and total - value == before
        is_binary &= value == 0 or value == 1
    if is_labels and is_binary:  # a repeated label stays 1
        total = min(total, 1.0)
    if is_finite and not abs(total) < (FLOAT32_OVERFLOW if rule & RULE_FLOAT32 else np.inf):
        return TOO_LARGE, 0
    is_exact &= not rule & RULE_FLOAT32 or float(np.float32(total)) == total
    is_spoilt = rule & RULE_WHOLE and is_finite and is_whole and not is_exact
    return (INEXACT if is_spoilt else 0), float_to_bits(total)


@called
def _make_canonical(
    row: Array, spare: Array, has_values: bool, rule: int, is_labels: bool
) -> tuple[int, Any]:
    """Sort a row's pairs and merge duplicates. Returns (0, words kept) or (fault, column)."""
    _sort_by_column(row, spare)
    kept = start = 0
    while start < len(row):
        column, value, stop = row[start], row[start + 1], start + 2
        while stop < len(row) and row[stop] == column:
            stop += 2
        if stop > start + 2 and has_values:
            pairs = row[start:stop]
            fault, value = (
                _sum_integers(pairs) if rule & RULE_INT64 else _sum_floats(pairs, rule, is_labels)
            )
            if fault:
                return fault, column
        row[kept], row[kept + 1] = column, value
        kept, start = kept + 2, stop
    return 0, kept


@kernel
def emit_rows(
    entries: Array,
    ends: Array,
    spare: Array,
    has_values: bool,
    rule: int,
    is_labels: bool,
    offsets: Array,
    indices: Array,
    values: Array,
) -> tuple[int, int, int]:
    """Append gathered rows to CSR arrays, from `offsets[0]` on. An empty `values` is left so.

    Returns (fault, row, column), where a sum of duplicates does not fit the dtype.
    """
    n_written, start = offsets[0], 0
    for row in range(len(ends)):
        pairs, start = entries[2 * start : 2 * ends[row]], ends[row]
        is_canonical = True
        for i in range(2, len(pairs), 2):
            is_canonical &= pairs[u64(i - 2)] < pairs[u64(i)]
        n_words = len(pairs)
        if not is_canonical:
            fault, n_words = _make_canonical(pairs, spare, has_values, rule, is_labels)
            if fault:
                return fault, row, n_words
        for i in range(0, n_words, 2):
            word = pairs[u64(i + 1)]
            if is_labels and has_values and np.float32(bits_to_float(word)) == 0:
                continue  # an explicit zero is not a label
            indices[u64(n_written)] = pairs[u64(i)]
            if len(values) and rule & RULE_INT64:
                values[u64(n_written)] = word
            elif len(values):
                values[u64(n_written)] = bits_to_float(word)
            n_written += 1
        offsets[row + 1] = n_written
    return 0, 0, 0
