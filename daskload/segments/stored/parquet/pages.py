"""Pages and column chunks: headers, compression and checksums, whatever the values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.segments.stored.parquet import thrift
from daskload.segments.stored.parquet.literals import with_literals
from daskload.segments.stored.parquet.thrift import Struct
from daskload.support.arrays import KIB, Array

# Parquet's numbers for encodings, and for the fields of a page header.
PLAIN, RLE, DELTA_BINARY_PACKED, RLE_DICTIONARY = 0, 3, 5, 8
_TYPE, _SIZE, _COMPRESSED_SIZE, _CRC, _DATA_PAGE = range(1, 6)
_DICTIONARY_PAGE = 7
_N_SLOTS, _ENCODING = 1, 2
_CODEC = "lz4_raw"
_LEAST_PLAIN_BYTES = 16 * KIB


class Page(NamedTuple):
    header: bytes
    body: Any  # compressed
    n_raw_bytes: int
    encoding: int
    n_slots: int
    n_plain_bytes: int = 0  # at the body's end, which are not compressed

    @property
    def n_bytes(self) -> int:
        return len(self.header) + len(self.body)


class ColumnChunk(NamedTuple):
    """A Parquet column within one row group."""

    name: str
    leaf: Struct  # the schema's element for its values
    is_list: bool
    pages: list[Page]


class StoredPage(NamedTuple):
    header: Struct
    body: memoryview

    @property
    def n_slots(self) -> int:
        return int(self.header[_DATA_PAGE][_N_SLOTS])

    @property
    def is_dictionary(self) -> bool:
        return _DICTIONARY_PAGE in self.header

    def inflated(self, encoding: int) -> Array:
        if self.header.get(_DATA_PAGE, {}).get(_ENCODING) != encoding:
            raise NotImplementedError("has a page in an encoding that this daskload lacks")
        return np.frombuffer(pa.decompress(self.body, self.header[_SIZE], _CODEC), np.uint8)


def data_page(
    encoding: int, n_slots: int, raw: Array, plain_from: int | None = None, leeway: float = 1.03
) -> Page:
    """Of version 1. Bytes from `plain_from` on stay as they are, unless that would take `leeway`
    times the room."""
    described = {_N_SLOTS: n_slots, _ENCODING: encoding, 3: RLE, 4: RLE}
    return _page({_TYPE: 0, _DATA_PAGE: described}, encoding, n_slots, raw, plain_from, leeway)


def dictionary_page(n_entries: int, raw: Array) -> Page:
    described = {_N_SLOTS: n_entries, _ENCODING: PLAIN}
    return _page({_TYPE: 2, _DICTIONARY_PAGE: described}, PLAIN, n_entries, raw)


def _page(
    header: Struct,
    encoding: int,
    n_slots: int,
    raw: Array,
    plain_from: int | None = None,
    leeway: float = 1,
) -> Page:
    body, n_plain = pa.compress(raw, _CODEC), 0
    if plain_from is not None and _LEAST_PLAIN_BYTES <= len(raw) - plain_from < leeway * len(body):
        head = np.frombuffer(pa.compress(raw[:plain_from], _CODEC), np.uint8)
        body, n_plain = with_literals(head, raw[plain_from:]), len(raw) - plain_from
    checksum = (crc32(body) ^ 2**31) - 2**31  # as a signed number
    header = header | {_SIZE: len(raw), _COMPRESSED_SIZE: len(body), _CRC: checksum}
    return Page(thrift.encode(header), body, len(raw), encoding, n_slots, n_plain)


def pages_in(data: Any) -> Iterator[StoredPage]:
    view, position = memoryview(data).cast("B"), 0
    while position < len(view):
        header, start = thrift.decode(view, position)
        position = start + header[_COMPRESSED_SIZE]
        yield StoredPage(header, view[start:position])
