"""Columns as Arrow arrays, and back, without copying their items.

`pa.array` and `to_numpy` import pandas where it is installed, which takes longer than a small
conversion, so numbers go through buffers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.support.arrays import Array, offsets_of
from daskload.table.rows import Column, Csr
from daskload.table.schema import TextType


def flat_array(values: Array) -> pa.Array:
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    type = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(type, len(values), [None, pa.py_buffer(data)])


def numpy_view(array: pa.Array, dtype: Any) -> Array:
    dtype = np.dtype(dtype)
    if array.type != pa.from_numpy_dtype(dtype):
        raise ValueError(f"a column holds {array.type}, not {dtype}")
    if len(array) == 0:
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def strings_of(text: Column) -> pa.Array:
    """As large strings, whose offsets are ours."""
    assert text.offsets is not None
    buffers = [None, pa.py_buffer(text.offsets), pa.py_buffer(text.values)]
    return pa.Array.from_buffers(pa.large_string(), len(text.offsets) - 1, buffers)


def large_strings(texts: Sequence[bytes]) -> pa.Array:
    offsets = offsets_of(np.fromiter(map(len, texts), np.int64, len(texts)))
    return strings_of(Column(TextType(), offsets, None, np.frombuffer(b"".join(texts), np.uint8)))


def as_objects(text: Column) -> Array:
    """An array of `str`. NumPy's own strings would pad every row, and drop trailing NULs."""
    return np.asarray(strings_of(text).to_numpy(zero_copy_only=False))


def column_data(column: Column) -> Any:
    """As a SciPy or NumPy array."""
    if isinstance(column, Csr):
        return column.to_scipy()
    return as_objects(column) if column.type.is_ragged else column.values


def text_of(strings: pa.Array) -> Column:
    """From large strings without nulls."""
    if len(strings) == 0:
        return Column.allocate(TextType(), 0, np.zeros(1, np.int64))
    _, offsets, data = strings.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    data = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return Column(TextType(), offsets - offsets[0], None, data)
