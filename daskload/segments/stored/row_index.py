"""Finds single rows in a matrix's extent, so that `take` need not read all of a row group.

That is possible where its pages' entries are not compressed. The index is one page of integers:

    | where the indices start | and the values | each row's first entry | marks | checksums |

Indices are differences, so a mark has the place and the value of every 1024th. Each checksum is of
16 KiB of the extent. If the values are counts, their bit width comes last. No epoch reads this.
"""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
from isal.isal_zlib import crc32

from daskload.segments.stored.manifest import Extent
from daskload.segments.stored.parquet.counts import unpack_counts
from daskload.segments.stored.parquet.delta import BLOCK, find_blocks, read_blocks
from daskload.segments.stored.parquet.fields import decode_integers, encode_integers
from daskload.segments.stored.parquet.pages import RLE_DICTIONARY, Page, StoredPage
from daskload.support.arrays import KIB, chunks_of, offsets_of
from daskload.table.rows import NARROW, Column, Csr
from daskload.table.schema import MatrixType

_MARK, _CHECKED_BYTES = 4 * BLOCK, 16 * KIB


def is_seekable(pages: Sequence[Page]) -> bool:
    return bool(pages[0].n_plain_bytes and pages[-1].n_plain_bytes)  # a dictionary may lie between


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
    if pages[-1].encoding == RLE_DICTIONARY:
        numbers = np.append(numbers, pages[-1].n_plain_bytes // -(-column.n_items // 8))
    return encode_integers(numbers, len(numbers))


def read_rows(
    file: io.FileIO,
    extent: Extent,
    index: StoredPage,
    type: MatrixType,
    n_rows: int,
    rows: list[int],
) -> Csr:
    """A read or two for each row, so they should be few. Raises ValueError on damage."""
    numbers = decode_integers(index, index.n_slots).data.cast("B").cast("q")  # quick to index
    values_at, offsets, rest = numbers[1], numbers[2 : n_rows + 3], numbers[n_rows + 3 :]
    n, width = _n_marks(offsets[-1]), type.value_bytes
    places, firsts, checksums = rest[:n], rest[n : 2 * n], rest[2 * n :]
    n_checksums = -(-(extent.stop - extent.start) // _CHECKED_BYTES)
    count_bits = checksums[-1] if len(checksums) > n_checksums else 0

    def read(start: int, stop: int) -> memoryview:
        first, skipped = divmod(start - 1, _CHECKED_BYTES)
        begin, end = (
            extent.start + first * _CHECKED_BYTES,
            extent.start + stop + -stop % _CHECKED_BYTES,
        )
        data = read_checked(file, begin, min(end, extent.stop), checksums[first:], _CHECKED_BYTES)
        return data[skipped + 1 :]

    ends, indices, values = [0], bytearray(), bytearray()
    for start, stop in ((offsets[row], offsets[row + 1]) for row in rows):
        ends.append(ends[-1] + max(stop - start, 0))
        if start < stop:
            mark, skipped = divmod(start, _MARK)
            blocks = read(places[mark], places[(stop - 1) // _MARK + 1])
            found = np.empty(skipped + stop - start, type.index_dtype)
            read_blocks(np.frombuffer(blocks, np.uint8), 0, firsts[mark], found)
            indices += found.data[skipped:]
        if start < stop and count_bits:
            packed = read(values_at + start // 8 * count_bits, values_at - stop // -8 * count_bits)
            counts = np.empty(start % 8 + stop - start, NARROW)
            unpack_counts(np.frombuffer(packed, np.uint8), count_bits, counts)
            values += counts[start % 8 :].astype(type.dtype).data
        elif start < stop and width:
            values += read(values_at + start * width, values_at + stop * width)[
                : (stop - start) * width
            ]
    kept = np.frombuffer(values, type.dtype) if width else None
    return Csr(type, np.array(ends), np.frombuffer(indices, type.index_dtype), kept).checked()


def read_checked(
    file: io.FileIO, start: int, stop: int, checksums: Sequence[int], step: int
) -> memoryview:
    """There is a checksum for each `step` bytes."""
    file.seek(start)
    data = memoryview(file.read(stop - start))
    for number, first in enumerate(range(0, stop - start, step)):
        if crc32(data[first : first + step]) != checksums[number]:
            raise ValueError("it fails its checksum")
    return data


def _n_marks(n_entries: int) -> int:
    """The last stands for the end."""
    return (n_entries - 1) // _MARK + 2
