"""PLAIN strings: each one's length in four bytes, and then the string."""

import numpy as np

from daskload.kernels.jit import i64, kernel
from daskload.support.arrays import Array, pooled
from daskload.table.rows import Column
from daskload.table.schema import TextType


def plain_strings(text: Column) -> Array:
    assert text.offsets is not None
    page = pooled(4 * (len(text.offsets) - 1) + text.n_items, np.uint8)
    _write(text.offsets, np.asarray(text.values), page)
    return page


def read_strings(page: Array, n_rows: int) -> Column:
    offsets, data = pooled(n_rows + 1, np.int64), pooled(len(page) - 4 * n_rows, np.uint8)
    _read(page, offsets, data)
    if offsets[-1] != len(data):
        raise ValueError("a column's length differs from the manifest's")
    return Column(TextType(), offsets, None, data)


@kernel
def _write(offsets: Array, data: Array, page: Array) -> None:
    for row in range(len(offsets) - 1):
        for i in range(4):
            page[offsets[row] + 4 * row + i] = offsets[row + 1] - offsets[row] >> 8 * i & 255
        for i in range(offsets[row], offsets[row + 1]):
            page[i + 4 * row + 4] = data[i]


@kernel
def _read(page: Array, offsets: Array, data: Array) -> None:
    offsets[0] = 0
    for row in range(len(offsets) - 1):
        length = 0
        for i in range(4):
            length |= i64(page[offsets[row] + 4 * row + i]) << 8 * i
        offsets[row + 1] = offsets[row] + length
        for i in range(offsets[row], offsets[row + 1]):
            data[i] = page[i + 4 * row + 4]
