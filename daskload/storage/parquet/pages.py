"""Makes and reads pages: their headers, compression and checksums, whatever their values.

A page is one LZ4 block, which is sequences of some literal bytes and then a match. The last has no
match. So bytes can be appended to a finished block as they are, by stating a greater length in its
last sequence, and the gather can then read any part of them in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.core.arrays import Array, pooled
from daskload.core.jit import called, i64, kernel
from daskload.storage.parquet import thrift
from daskload.storage.parquet.thrift import Struct

_IN_TOKEN = 15  # a greater length goes on in further bytes

# Parquet's numbers for encodings, and for the fields of a page header.
PLAIN, RLE, DELTA_BINARY_PACKED, RLE_DICTIONARY = 0, 3, 5, 8
_TYPE, _SIZE, _COMPRESSED_SIZE, _CRC, _DATA_PAGE = range(1, 6)
_INDEX_PAGE, _DICTIONARY_PAGE = 6, 7
_N_SLOTS, _ENCODING = 1, 2
_CODEC = "lz4_raw"
MOST_HEADER_BYTES = 64


class Page(NamedTuple):
    header: bytes
    body: Any  # compressed
    n_raw_bytes: int
    encoding: int
    n_slots: int
    is_in_place: bool = False  # what follows its levels ends the body, and is not compressed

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
    end: int  # in the bytes that it was found in

    @property
    def n_slots(self) -> int:
        return int(self.header[_DATA_PAGE][_N_SLOTS])

    @property
    def encoding(self) -> int | None:
        """That of a data page's values."""
        return self.header.get(_DATA_PAGE, {}).get(_ENCODING)  # type: ignore[no-any-return]

    @property
    def is_dictionary(self) -> bool:
        return _DICTIONARY_PAGE in self.header

    @property
    def is_index(self) -> bool:
        return _INDEX_PAGE in self.header

    def inflated(self, encoding: int) -> Array:
        if self.encoding != encoding:
            raise NotImplementedError("has a page in an encoding that this daskload lacks")
        return np.frombuffer(pa.decompress(self.body, self.header[_SIZE], _CODEC), np.uint8)


def data_page(
    encoding: int,
    n_slots: int,
    raw: Array,
    n_level_bytes: int = 0,
    spare_bytes: int | None = None,
    leeway: float = 1.03,
) -> Page:
    """A page of version 1.

    Given `spare_bytes`, what follows the levels is left uncompressed, unless it would then take
    `leeway` times the room, and so many bytes more.
    """
    body, is_in_place = pa.compress(raw, _CODEC), False
    if spare_bytes is not None and len(raw) - n_level_bytes < leeway * len(body) + spare_bytes:
        head = np.frombuffer(pa.compress(raw[:n_level_bytes], _CODEC), np.uint8)
        body, is_in_place = with_literals(head, raw[n_level_bytes:]), True
    described = {_N_SLOTS: n_slots, _ENCODING: encoding, 3: RLE, 4: RLE}
    header = _header({_TYPE: 0, _DATA_PAGE: described}, body, len(raw))
    return Page(header, body, len(raw), encoding, n_slots, is_in_place)


def plain_page(values: Array, n_slots: int, levels: Array, spare_bytes: int | None = None) -> Page:
    raw = pooled(len(levels) + values.nbytes, np.uint8)
    np.concatenate([levels, values.view(np.uint8)], out=raw)
    return data_page(PLAIN, n_slots, raw, len(levels), spare_bytes)


def dictionary_page(n_entries: int, raw: Array) -> Page:
    body, described = pa.compress(raw, _CODEC), {_N_SLOTS: n_entries, _ENCODING: PLAIN}
    header = _header({_TYPE: 2, _DICTIONARY_PAGE: described}, body, len(raw))
    return Page(header, body, len(raw), PLAIN, n_entries)


def index_page(body: bytes) -> Page:
    """Makes a page that only daskload reads. It is never compressed."""
    return Page(_header({_TYPE: 1, _INDEX_PAGE: {}}, body, len(body)), body, len(body), PLAIN, 0)


def _header(fields: Struct, body: Any, n_raw_bytes: int) -> bytes:
    checksum = (crc32(body) ^ 2**31) - 2**31  # as a signed number
    return thrift.encode(fields | {_SIZE: n_raw_bytes, _COMPRESSED_SIZE: len(body), _CRC: checksum})


def pages_in(data: Any) -> Iterator[StoredPage]:
    view, position = memoryview(data).cast("B"), 0
    while position < len(view):
        header, start = thrift.decode(view, position)
        position = start + header[_COMPRESSED_SIZE]
        yield StoredPage(header, view[start:position], position)


def with_literals(block: Array, more: Array) -> Array:
    """Appends bytes to an LZ4 block, uncompressed."""
    token, literals = _last_sequence(block)
    n_literals = len(block) - literals + len(more)
    if n_literals < _IN_TOKEN:
        length = np.full(1, n_literals << 4, np.uint8)
    else:
        n_full, rest = divmod(n_literals - _IN_TOKEN, 255)
        length = np.full(n_full + 2, 255, np.uint8)
        length[0], length[-1] = _IN_TOKEN << 4, rest
    pieces = block[:token], length, block[literals:], more
    return np.concatenate(pieces, out=pooled(sum(map(len, pieces)), np.uint8))


@kernel
def _last_sequence(block: Array) -> tuple[int, int]:
    """Finds where a block's last sequence starts, and where its literals do."""
    token = 0
    while True:
        literals, n_literals = _read_length(block, token + 1, i64(block[token]) >> 4)
        if literals + n_literals == len(block):
            return token, literals
        token, _ = _read_length(block, literals + n_literals + 2, i64(block[token]) & _IN_TOKEN)


@called
def _read_length(block: Array, position: int, length: int) -> tuple[int, int]:
    goes_on = length == _IN_TOKEN
    while goes_on:
        byte = i64(block[position])
        position, length, goes_on = position + 1, length + byte, byte == 255
    return position, length
