"""Finds single rows in a matrix's extent, so that `take` need not read all of a row group.

That is possible where its pages' entries are not compressed. The index is one page of integers:

    | where the indices start | and the values | each row's first entry | marks | checksums |

Indices are differences, so a mark has the place and the value of every 1024th. Each checksum is of
16 KiB of the extent. No epoch reads any of this.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.segments.stored.manifest import Extent
from daskload.segments.stored.parquet.delta import BLOCK, find_blocks, read_blocks
from daskload.segments.stored.parquet.fields import decode_integers, encode_integers
from daskload.segments.stored.parquet.pages import Page, StoredPage
from daskload.support.arrays import KIB, Array, chunks_of, offsets_of
from daskload.table.rows import Column, Csr
from daskload.table.schema import MatrixType

_MARK, _CHECKED_BYTES = 4 * BLOCK, 16 * KIB

Fetch = Callable[[Sequence[Extent]], pa.Buffer]


def is_seekable(pages: Sequence[Page]) -> bool:
    return all(page.n_plain_bytes for page in pages)


def encode_index(column: Column, pages: Sequence[Page]) -> Page:
    """Of no numbers, unless rows can be read singly from these pages."""
    if not isinstance(column, Csr) or not is_seekable(pages):
        return encode_integers(np.empty(0, np.int64), 0)
    extent = np.frombuffer(b"".join(p for page in pages for p in (page.header, page.body)), "u1")
    ends = offsets_of([page.n_bytes for page in pages])[1:]
    starts = ends - [page.n_plain_bytes for page in pages]
    places = np.empty(_n_marks(column.n_items) * (_MARK // BLOCK), np.int64)
    find_blocks(extent, starts[0], column.n_items, places)
    marks = places[:: _MARK // BLOCK], np.resize(column.indices[::_MARK], _n_marks(column.n_items))
    checksums = [crc32(extent[span]) for span in chunks_of(len(extent), _CHECKED_BYTES)]
    numbers = np.concatenate([starts[[0, -1]], column.offsets, *marks, checksums])
    return encode_integers(numbers, len(numbers))


class RowIndex:
    def __init__(self, page: StoredPage, n_rows: int, extent: Extent, fetch: Fetch) -> None:
        numbers, self._extent, self._fetch = decode_integers(page, page.n_slots), extent, fetch
        self._values_at, self._offsets = int(numbers[1]), numbers[2 : n_rows + 3]
        rest, n = numbers[n_rows + 3 :], _n_marks(int(self._offsets[-1]))
        self._places, self._firsts, self._checksums = rest[:n], rest[n : 2 * n], rest[2 * n :]

    def read(self, type: MatrixType, rows: Array) -> Csr:
        """A request or two for each row, so they should be few."""
        starts, stops = self._offsets[rows], self._offsets[rows + 1]
        if (starts > stops).any():
            raise ValueError("its index of rows is out of order")
        offsets, width = offsets_of(stops - starts), type.value_bytes
        indices, values = np.empty(offsets[-1], type.index_dtype), []
        for start, stop, place in zip(
            starts.tolist(), stops.tolist(), offsets.tolist(), strict=False
        ):
            if start < stop:
                indices[place : place + stop - start] = self._indices(start, stop, type.index_dtype)
            if start < stop and width:
                values.append(
                    self._bytes(self._values_at + start * width, self._values_at + stop * width)
                )
        numbers = np.frombuffer(bytearray().join(values), type.dtype) if width else None
        return Csr(type, offsets, indices, numbers).checked()

    def _indices(self, start: int, stop: int, dtype: str) -> Array:
        first, last = start // _MARK, (stop - 1) // _MARK + 1
        blocks = np.frombuffer(self._bytes(*self._places[[first, last]].tolist()), np.uint8)
        read_blocks(blocks, 0, self._firsts[first], found := np.empty(stop - first * _MARK, dtype))
        return found[start - first * _MARK :]

    def _bytes(self, start: int, stop: int) -> pa.Buffer:
        """Counted from the extent's start."""
        numbers = range((start - 1) // _CHECKED_BYTES, (stop - 1) // _CHECKED_BYTES + 1)
        edges = [self._extent.start + number * _CHECKED_BYTES for number in numbers]
        spans = [
            Extent(
                edge, min(edge + _CHECKED_BYTES, self._extent.stop), int(self._checksums[number])
            )
            for number, edge in zip(numbers, edges, strict=True)
        ]
        return self._fetch(spans).slice(start - numbers[0] * _CHECKED_BYTES, stop - start)


def _n_marks(n_entries: int) -> int:
    """The last stands for the end."""
    return (n_entries - 1) // _MARK + 2
