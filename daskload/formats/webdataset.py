"""Writes WebDataset: tar shards with an `.npz` for each row, named by its source row."""

import struct
import tarfile
from typing import Any

import numpy as np

from daskload.core.arrays import Array
from daskload.core.builtin_fields import extra_names
from daskload.core.schema import Schema
from daskload.formats.export import (
    PLAIN_NAME,
    Export,
    ExportedRows,
    Strings,
    checksums,
    fixed,
    join,
    lengths,
    lists,
    named_lists,
    payload,
    zeros,
)

_ZIP_POLYNOMIAL = 0xEDB88320
_STORED = struct.pack("<5H", 20, 2**11, 0, 0, 33)  # version, UTF-8, no compression, 1 January 1980
_KEY_DIGITS = 11
_TAR_BLOCK = 512
_TAR_SIZE = slice(124, 135)  # within a header
_TAR_CHECKSUM = slice(148, 154)


def encode(block: ExportedRows) -> dict[str, Any]:
    members = {f"{name}.npy".encode(): _npy(*items) for name, items in named_lists(block).items()}
    files = _zip(members, len(block.rows))
    sizes = lengths(files)
    padding = zeros(-sizes % _TAR_BLOCK)
    return {"tar": payload(join(_tar_headers(block.rows.ids, sizes), files, padding))}


def holds(schema: Schema) -> list[str]:
    return [n for n in extra_names(schema) if all(map(PLAIN_NAME.fullmatch, n.split("/")))]


EXPORTS = [
    Export("webdataset", encode, holds=holds, shard_trailer=bytes(2 * _TAR_BLOCK), row_bytes=2048)
]


def _digits(numbers: Array, n_digits: int, base: int) -> Array:
    """Prints each number as a line of ASCII digits, padded with zeros."""
    powers = base ** np.arange(n_digits)[::-1]
    return (numbers[:, None] // powers % base + ord("0")).astype(np.uint8)


def _each_line(table: Array) -> Strings:
    return lists(np.arange(len(table) + 1) * table.shape[1], table.ravel())


def _npy(offsets: Array, items: Array | Strings) -> Strings:
    """Encodes each row's items as an `.npy` file."""
    if not isinstance(items, np.ndarray):
        items = _equally_wide(items)
    start = f"{{'descr': '{items.dtype.str}', 'fortran_order': False, 'shape': (".encode()
    counts = _digits(np.diff(offsets), 10, 10)
    counts[:, :-1][np.cumsum(counts[:, :-1] > ord("0"), axis=1) == 0] = ord(" ")  # leading zeros
    end = b",), }".ljust(117 - len(start) - 10) + b"\n"  # the header takes 128 bytes in all
    return join(
        b"\x93NUMPY\x01\x00\x76\x00" + start, _each_line(counts), end, lists(offsets, items)
    )


def _equally_wide(strings: Strings) -> Array:
    """Pads strings to NumPy's bytes of one width."""
    sizes = lengths(strings)
    width = int(sizes.max(initial=1))
    return payload(join(strings, zeros(width - sizes))).view(f"S{width}")


def _zip(members: dict[bytes, Strings], n_rows: int) -> Strings:
    """Packs each row's members into a zip file, uncompressed."""
    bodies, directory = [], []
    position = np.zeros(n_rows, np.int64)
    for name, data in members.items():
        size = fixed(lengths(data), "<u4")
        crc = fixed(checksums(data, _ZIP_POLYNOMIAL), "<u4")
        facts = join(_STORED, crc, size, size, struct.pack("<2H", len(name), 0))
        directory.append(join(b"PK\1\2\x14\0", facts, bytes(10), fixed(position, "<u4"), name))
        bodies.append(join(b"PK\3\4", facts, name, data))
        position += lengths(bodies[-1])
    listing = join(*directory)
    counts = struct.pack("<4H", 0, 0, len(members), len(members))
    ending = b"PK\5\6" + counts, fixed(lengths(listing), "<u4"), fixed(position, "<u4"), bytes(2)
    return join(*bodies, listing, *ending)


def _tar_headers(row_ids: Array, sizes: Array) -> Strings:
    template = tarfile.TarInfo("0" * _KEY_DIGITS + ".npz").tobuf(tarfile.USTAR_FORMAT)
    headers = np.tile(np.frombuffer(template, np.uint8), (len(row_ids), 1))
    headers[:, :_KEY_DIGITS] = _digits(row_ids, _KEY_DIGITS, 10)
    headers[:, _TAR_SIZE] = _digits(sizes, 11, 8)
    headers[:, _TAR_CHECKSUM] = ord(" ")
    # The checksum counts its own field as eight spaces, and the seventh is stored as a NUL.
    headers[:, _TAR_CHECKSUM] = _digits(headers.sum(axis=1, dtype=np.int64) + ord(" "), 6, 8)
    return _each_line(headers)
