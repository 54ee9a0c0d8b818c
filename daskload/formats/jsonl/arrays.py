"""Makes Arrow arrays of the values that the scanner has found."""

from bisect import bisect_left
from contextlib import suppress

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, offsets_of
from daskload.core.rows import flat_array
from daskload.formats.jsonl.scanner import ITEM, KEY, KIND, NAN, NULL, ROW, VALUE, Scanned
from daskload.formats.text.cells import typed


def column_of(scanned: Scanned, column: int, type: pa.DataType) -> pa.Array:
    """Reads a column as the type that the survey gave it. A row without its key has a null."""
    n_rows = scanned.n_rows
    tokens = scanned.tokens_of(column, VALUE)
    if not pa.types.is_nested(type):
        return _scalars(scanned, tokens, tokens[:, ROW], n_rows, type)
    is_null = np.ones(n_rows, bool)
    is_null[tokens[_has_value(tokens, type), ROW]] = False
    items = scanned.tokens_of(column, ITEM)
    starts = offsets_of(np.bincount(items[:, ROW], minlength=n_rows)).astype(np.int32)
    offsets = pa.array(starts, mask=np.append(is_null, False))
    places = np.arange(len(items))
    if pa.types.is_map(type):
        keys = converted(scanned, scanned.tokens_of(column, KEY), type.key_type)
        values = _scalars(scanned, items, places, len(items), type.item_type)
        return pa.MapArray.from_arrays(offsets, keys, values)
    values = _scalars(scanned, items, places, len(items), type.value_type)
    return pa.ListArray.from_arrays(offsets, values)


def converted(scanned: Scanned, tokens: Array, type: pa.DataType) -> pa.Array:
    """Converts tokens that are not null, or names the first that is not UTF-8."""
    texts = scanned.texts(tokens)
    if not _is_utf8(texts):
        first = bisect_left(range(len(texts)), True, key=lambda n: not _is_utf8(texts[: n + 1]))
        raise scanned.error(tokens[first], "holds text that is not UTF-8. Save the file as UTF-8.")
    strings = texts.view(pa.large_string())
    return typed(strings, type) if pa.types.is_temporal(type) else strings.cast(type)


def _scalars(
    scanned: Scanned, tokens: Array, places: Array, length: int, type: pa.DataType
) -> pa.Array:
    """Makes an array that has the tokens' values at these ascending places, and otherwise nulls."""
    if pa.types.is_null(type):
        return pa.nulls(length)
    has_value = _has_value(tokens, type)
    if not has_value.all():
        tokens, places = tokens[has_value], places[has_value]
    values = converted(scanned, tokens, type)
    if len(values) == length:
        return values
    numbers = np.zeros(length, np.int64)
    numbers[places] = np.arange(len(places))
    is_valid = np.zeros(length, bool)
    is_valid[places] = True
    buffers = [flat_array(is_valid).buffers()[1], pa.py_buffer(numbers)]
    return values.take(pa.Array.from_buffers(pa.int64(), length, buffers))


def _has_value(tokens: Array, type: pa.DataType) -> Array:
    """Except among floats, NaN is a null, as it is to pandas."""
    kinds = tokens[:, KIND]
    return np.asarray((kinds != NULL) & ((kinds != NAN) | pa.types.is_floating(type)))


def _is_utf8(texts: pa.Array) -> bool:
    with suppress(pa.ArrowInvalid):
        texts.cast(pa.large_string())
        return True
    return False
