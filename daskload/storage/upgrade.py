"""Reads what earlier releases stored. Nothing stored is ever changed.

A manifest of format 1 is mapped to today's as it is read.

Format 2's index has no row's first index, so the gather cannot use it, and single rows are read
here. That index is a row group's last extent, with a page of integers for each field:

    | where the indices start | and the values | each row's first entry | marks | checksums |

Indices are differences, so a mark has the place and the value of every 1024th. Each checksum is of
16 KiB of the field's extent. If the values are counts, their bit width comes last.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from daskload.core.arrays import KIB
from daskload.core.builtin_fields import FEATURES, LABELS, ROW_NAME
from daskload.core.rows import Csr
from daskload.core.schema import MatrixType
from daskload.storage.parquet.delta import read_blocks
from daskload.storage.parquet.encodings import decode_integers
from daskload.storage.parquet.pages import StoredPage

_MARK, _CHECKED_BYTES = 1024, 16 * KIB


def as_format_2(body: dict[str, Any]) -> dict[str, Any]:
    """Turns the JSON of a manifest of format 1 into that of format 2."""
    schema = body["schema"]
    matrices = [name for name in (FEATURES, LABELS) if schema[name]]
    fields = [
        {"name": name, "type": "matrix", "names_checksum": None, **schema[name]}
        for name in matrices
    ]
    if schema["has_row_names"]:
        fields.append({"name": ROW_NAME, "type": "text"})

    def row_group(group: dict[str, Any]) -> dict[str, Any]:
        counts = {FEATURES: group["n_feature_entries"], LABELS: group["n_label_entries"]}
        return {
            "n_rows": group["n_rows"],
            "n_items": [counts.get(field["name"]) for field in fields],
            "longest_row": None,
            "edges": [group["extent"]["start"], group["extent"]["stop"]],
            "crc32s": [group["extent"]["crc32"]],
        }

    parts = [
        part | {"row_groups": list(map(row_group, part["row_groups"]))} for part in body["parts"]
    ]
    return body | {"fields": fields, "parts": parts, "additions": []}


def read_format_2_rows(
    file: io.FileIO,
    extent: range,
    index: StoredPage,
    type: MatrixType,
    n_rows: int,
    rows: list[int],
) -> Csr:
    """Reads a few rows, with a read or two for each. Raises ValueError on damage."""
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
        data = _read_checked(file, begin, min(end, extent.stop), checksums[first:])
        return data[skipped + 1 :]

    ends, indices, values = [0], bytearray(), bytearray()
    for start, stop in ((offsets[row], offsets[row + 1]) for row in rows):
        ends.append(ends[-1] + max(stop - start, 0))
        if start >= stop:
            continue
        mark, skipped = divmod(start, _MARK)
        blocks = read(places[mark], places[(stop - 1) // _MARK + 1])
        found = np.empty(skipped + stop - start, type.index_dtype)
        read_blocks(np.frombuffer(blocks, np.uint8), 0, firsts[mark], found)
        indices += found.data[skipped:]
        if count_bits:  # eight counts take `count_bits` bytes
            first_eight, last_eight = start // 8, (stop + 7) // 8
            packed = read(values_at + first_eight * count_bits, values_at + last_eight * count_bits)
            bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
            bits = bits[start % 8 * count_bits :][: (stop - start) * count_bits]
            counts = bits.reshape(-1, count_bits) @ (1 << np.arange(count_bits))
            values += counts.astype(type.dtype).data
        elif width:
            data = read(values_at + start * width, values_at + stop * width)
            values += data[: (stop - start) * width]
    kept = np.frombuffer(values, type.dtype) if width else None
    return Csr(type, np.array(ends), np.frombuffer(indices, type.index_dtype), kept).checked()


def _read_checked(file: io.FileIO, start: int, stop: int, checksums: Sequence[int]) -> memoryview:
    file.seek(start)
    data = memoryview(file.read(stop - start))
    for number, first in enumerate(range(0, stop - start, _CHECKED_BYTES)):
        if crc32(data[first : first + _CHECKED_BYTES]) != checksums[number]:
            raise ValueError("it fails its checksum")
    return data


def _n_marks(n_entries: int) -> int:
    """Counts the marks. The last stands for the end."""
    return (n_entries - 1) // _MARK + 2
