"""Writes a dataset's files, and describes them for the manifest."""

import json
from typing import Any

from isal.isal_zlib import crc32

from daskload.support.arrays import GIB, MIB, Array, cut_by_size
from daskload.support.errors import InputError
from daskload.table.rows import Rows
from daskload.segments.stored.destination import Run
from daskload.segments.stored.manifest import Extent, Part, RowGroup, SideFile, part_name, side_file_name
from daskload.segments.stored.parquet.footer import MAGIC, EncodedGroup, encode_footer
from daskload.segments.stored.parquet.pages import encode_pages

ROW_GROUP_BYTES = 4 * MIB
MAX_ROW_GROUP_BYTES = GIB  # a page states its size in 31 bits


def write_part(
    run: Run, number: int, rows: Rows, names: Array | None, row_group_bytes: int
) -> Part:
    """`names`, where the source names its rows, are UTF-8 in NumPy's fixed-width bytes."""
    pieces: list[Any] = [MAGIC]
    encoded, groups, position = [], [], len(MAGIC)
    for own in _row_groups(rows.row_bytes(), rows.ids, row_group_bytes):
        block = rows.slice(own)
        pages = list(encode_pages(block, None if names is None else names[own.start : own.stop]))
        id_range = int(block.ids.min()), int(block.ids.max())
        encoded.append(EncodedGroup(position, len(block), id_range, pages))
        start, checksum = position, 0
        for piece in (piece for page in pages for piece in (page.header, page.body)):
            pieces.append(piece)
            position, checksum = position + len(piece), crc32(piece, checksum)
        n_labels = len(block.labels.indices) if block.labels else 0
        extent = Extent(start, position, checksum)
        groups.append(RowGroup(len(block), len(block.features.indices), n_labels, extent))
    footer, name = encode_footer(encoded), part_name(run.id, number)
    run.write(run.aside(name), *pieces, footer)
    n_bytes = position + len(footer)
    return Part(name, n_bytes, Extent(position, n_bytes, crc32(footer)), groups)


def write_side_file(run: Run, subject: str, content: Any) -> SideFile:
    name, data = side_file_name(run.id, subject), json.dumps(content).encode()
    run.write(run.aside(name), data)
    return SideFile(name, crc32(data))


def _row_groups(row_bytes: Array, ids: Array, limit: int) -> list[range]:
    """Even groups: a part that ended in a sliver would cost a request for a few rows."""
    n_bytes, largest = int(row_bytes.sum()), int(row_bytes.max())
    if largest > MAX_ROW_GROUP_BYTES:
        raise InputError(
            f"Row {ids[row_bytes.argmax()]} (counting from 0) takes {largest:,} bytes, and a row "
            "may take 1 GiB. Check whether the matrix should be transposed."
        )
    return cut_by_size(row_bytes, min(n_bytes // -(-n_bytes // limit) + largest, limit))
