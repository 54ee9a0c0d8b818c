"""A row group as pages, one for each column, and back."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.support.arrays import Array, offsets_of, pooled
from daskload.kernels.jit import i64, kernel
from daskload.table.rows import Csr, MatrixType, Rows
from daskload.segments.stored.parquet import thrift
from daskload.segments.stored.parquet.delta import most_delta_bytes, read_deltas, write_deltas
from daskload.segments.stored.parquet.levels import most_level_bytes, read_levels, write_levels

# Parquet's numbers for encodings, and for the fields of a page header.
PLAIN, RLE, DELTA_BINARY_PACKED = 0, 3, 5
_TYPE, _SIZE, _COMPRESSED_SIZE, _CRC, _DATA_PAGE = range(1, 6)
_N_SLOTS = 1
_CODEC = "lz4_raw"
MATRIX_PREFIXES = ("feature", "label")


class Page(NamedTuple):
    column: str
    dtype: str  # of NumPy, or "string"
    is_list: bool
    encoding: int
    n_slots: int
    header: bytes
    body: Any  # compressed
    n_raw_bytes: int


def encode_pages(rows: Rows, names: Array | None) -> Iterator[Page]:
    """`names`, where the source names its rows, are UTF-8 in NumPy's fixed-width bytes."""
    yield _integer_page("row_id", rows.ids, np.empty(0, np.uint8), len(rows))
    for prefix, matrix in zip(MATRIX_PREFIXES, rows.matrices, strict=False):
        levels = pooled(most_level_bytes(len(rows), len(matrix.indices)), np.uint8)
        n_slots, n_bytes = write_levels(matrix.offsets, levels)
        yield _integer_page(f"{prefix}_indices", matrix.indices, levels[:n_bytes], n_slots)
        if matrix.values is not None:
            raw = pooled(n_bytes + matrix.values.nbytes, np.uint8)
            np.concatenate([levels[:n_bytes], matrix.values.view(np.uint8)], out=raw)
            yield _page(f"{prefix}_values", matrix.type.dtype, True, PLAIN, n_slots, raw)
    if names is not None:
        yield _page("row_name", "string", False, PLAIN, len(rows), length_prefixed(names))


def length_prefixed(strings: Array) -> Array:
    """Each string's length in four bytes, and then the string."""
    lengths, padded = np.strings.str_len(strings), np.ascontiguousarray(strings).view(np.uint8)
    starts = np.repeat(offsets_of(lengths)[:-1], 4)
    return np.insert(padded[padded != 0], starts, lengths.astype("<u4").view(np.uint8))


def decode_rows(data: Any, n_rows: int, types: list[MatrixType]) -> Rows:
    """Raises ValueError or IndexError unless the rows are safe for the gather kernels and torch."""
    pages, ids, matrices = _inflated_pages(data), pooled(n_rows, np.int64), []
    read_deltas(next(pages)[0], 0, ids)
    for type in types:
        (page, n_slots), offsets = next(pages), pooled(n_rows + 1, np.int64)
        n_level_bytes = read_levels(page, n_slots, offsets)
        indices, values = pooled(int(offsets[-1]), type.index_dtype), None
        read_deltas(page, n_level_bytes, indices)
        if type.has_values:  # its levels are the same, and so equally long
            values = next(pages)[0][n_level_bytes:].view(type.dtype)
        matrices.append(Csr(type, offsets, indices, values).checked())
    return Rows(ids, *matrices)


def decode_names(data: Any, types: list[MatrixType]) -> Array:
    n_pages_before = 1 + sum(1 + type.has_values for type in types)
    page, n_rows = next(islice(_inflated_pages(data), n_pages_before, None))
    width = _read_strings(page, np.empty((n_rows, 0), np.uint8))
    names = np.zeros((n_rows, max(width, 1)), np.uint8)
    _read_strings(page, names)
    return names.view(f"S{names.shape[1]}").ravel()


@kernel
def _read_strings(page: Array, names: Array) -> int:
    """Copy what fits of each string, which follows its length. Returns the greatest length."""
    position = longest = 0
    for row in range(len(names)):
        length = 0
        for i in range(4):
            length |= i64(page[position + i]) << 8 * i
        for i in range(min(length, names.shape[1])):
            names[row, i] = page[position + 4 + i]
        position, longest = position + 4 + length, max(longest, length)
    return longest


def _integer_page(column: str, values: Array, levels: Array, n_slots: int) -> Page:
    raw = pooled(len(levels) + most_delta_bytes(values), np.uint8)
    raw[: len(levels)] = levels
    raw = raw[: write_deltas(values, raw, len(levels))]
    return _page(column, values.dtype.name, len(levels) > 0, DELTA_BINARY_PACKED, n_slots, raw)


def _page(column: str, dtype: str, is_list: bool, encoding: int, n_slots: int, raw: Array) -> Page:
    body = pa.compress(raw, _CODEC)
    header = {
        _TYPE: 0,  # a data page, version 1
        _SIZE: len(raw),
        _COMPRESSED_SIZE: len(body),
        _CRC: (crc32(body) ^ 2**31) - 2**31,  # as a signed number
        _DATA_PAGE: {_N_SLOTS: n_slots, 2: encoding, 3: RLE, 4: RLE},
    }
    return Page(column, dtype, is_list, encoding, n_slots, thrift.encode(header), body, len(raw))


def _inflated_pages(data: Any) -> Iterator[tuple[Array, int]]:
    """Each page's bytes and its number of slots. Reading on past the last raises IndexError."""
    view, position = memoryview(data).cast("B"), 0
    while True:
        header, start = thrift.decode(view, position)
        position = start + header[_COMPRESSED_SIZE]
        raw = pa.decompress(view[start:position], header[_SIZE], _CODEC)
        yield np.frombuffer(raw, np.uint8), header[_DATA_PAGE][_N_SLOTS]
