"""Encodes strings as PLAIN, and chooses the dictionary of a row group's categories."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, pooled
from daskload.core.intrinsics import copy_bytes, prefetch, store_int32
from daskload.core.jit import i64, kernel, u64
from daskload.core.rows import Column
from daskload.core.schema import TextType

OPTIONAL = {3: 1}


def distinct_codes(codes: Array, n_categories: int) -> tuple[Array, Array]:
    """Gives the codes that occur in ascending order, and the rank of each one that is not -1."""
    used, ranks = np.empty((2, len(codes)), np.int64)
    if n_categories <= 4 * len(codes):
        n_used, n_ranks = _rank_by_table(codes, np.zeros(n_categories + 1, np.int32), used, ranks)
        return used[:n_used], ranks[:n_ranks]
    present = codes[codes >= 0].astype(np.int64, copy=False)
    keys = np.sort(present << 32 | np.arange(len(present)))  # several times faster than argsort
    return used[: _rank_sorted(keys, used, ranks)], ranks[: len(present)]


def plain_categories(categories: pa.Array, codes: Array) -> Array:
    """Encodes some of a list's strings as PLAIN, without going through the others."""
    _, offsets, text = categories.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(categories) + 1, 8 * categories.offset)
    offsets.flags.writeable = False  # or the kernel would be compiled for either kind of array
    starts, lengths = np.empty((2, len(codes)), np.int64)
    page = pooled(4 * len(codes) + _find_spans(offsets, codes, starts, lengths), np.uint8)
    _write_spans(text.address if text else 0, starts, lengths, page)
    return page


def plain_strings(text: Column) -> Array:
    assert text.offsets is not None
    page = pooled(4 * (len(text.offsets) - 1) + text.n_items, np.uint8)
    starts = np.array(text.offsets[:-1])
    _write_spans(np.asarray(text.values).ctypes.data, starts, np.diff(text.offsets), page)
    return page


def read_strings(page: Array, n_rows: int) -> Column:
    offsets, data = pooled(n_rows + 1, np.int64), pooled(len(page) - 4 * n_rows, np.uint8)
    _read(page, offsets, data)
    if offsets[-1] != len(data):
        raise ValueError("a column's length differs from the manifest's")
    return Column(TextType(), offsets, None, data)


@kernel
def _rank_by_table(codes: Array, table: Array, used: Array, ranks: Array) -> tuple[int, int]:
    """Returns how many of `used` and of `ranks` it has filled. `table` has a slot for -1 too."""
    for code in codes:
        table[u64(code + 1)] = 1
    n_used = n_ranks = 0
    for code in range(len(table) - 1):
        is_used = table[u64(code + 1)]
        if n_used < len(used):  # written in any case, as a branch on `is_used` would often miss
            used[u64(n_used)] = code
        table[u64(code + 1)] = n_used
        n_used += is_used
    for code in codes:
        ranks[u64(n_ranks)] = table[u64(code + 1)]
        n_ranks += code >= 0
    return n_used, n_ranks


@kernel
def _rank_sorted(keys: Array, used: Array, ranks: Array) -> int:
    """Each key is a code, and under it a place in `ranks`. Returns the number of distinct codes."""
    rank = previous = -1
    for key in keys:
        rank += key >> 32 != previous
        previous = key >> 32
        used[u64(rank)], ranks[u64(key & 0xFFFFFFFF)] = previous, rank
    return rank + 1


@kernel
def _find_spans(offsets: Array, codes: Array, starts: Array, lengths: Array) -> int:
    """Notes where the strings with these codes lie. Returns the bytes of them all."""
    n_bytes = 0
    for i in range(len(codes)):
        prefetch(i64(offsets.ctypes.data) + 8 * codes[u64(min(i + 32, len(codes) - 1))])
        starts[i] = offsets[u64(codes[i])]
        lengths[i] = offsets[u64(codes[i] + 1)] - starts[i]
        n_bytes += lengths[i]
    return n_bytes


@kernel
def _write_spans(text: int, starts: Array, lengths: Array, page: Array) -> None:
    """Copies strings from the address `text`, each after its length."""
    target = i64(page.ctypes.data)
    for i in range(len(starts)):
        prefetch(text + starts[u64(min(i + 16, len(starts) - 1))])
        store_int32(target, lengths[i])
        copy_bytes(target + 4, text + starts[i], lengths[i])
        target += 4 + lengths[i]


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
