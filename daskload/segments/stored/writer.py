"""Writes a dataset's files, and describes them for the manifest."""

import json
from typing import Any

from isal.isal_zlib import crc32

from daskload.segments.builtin import ROW_ID, ROW_NAME
from daskload.segments.stored.destination import Run
from daskload.segments.stored.manifest import (
    Extent,
    Part,
    RowGroup,
    SideFile,
    part_name,
    side_file_name,
)
from daskload.segments.stored.parquet.fields import encode_field, encode_integers
from daskload.segments.stored.parquet.footer import MAGIC, EncodedGroup, encode_footer
from daskload.segments.stored.parquet.leaves import leaf_of
from daskload.segments.stored.parquet.pages import ColumnChunk
from daskload.support.arrays import GIB, MIB, Array, cut_by_size
from daskload.support.errors import InputError
from daskload.table.rows import Rows

ROW_GROUP_BYTES = 4 * MIB
MAX_ROW_GROUP_BYTES = GIB  # a page states its size in 31 bits


def write_part(run: Run, number: int, rows: Rows, row_group_bytes: int) -> Part:
    pieces: list[Any] = [MAGIC]
    encoded, groups, position = [], [], len(MAGIC)
    counted = rows.only(name for name in rows.columns if name != ROW_NAME)
    for span in _row_groups(counted.row_bytes(), rows.ids, row_group_bytes):
        block, start, checksum, placed = rows.slice(span), position, 0, []
        chunks = [
            ColumnChunk(ROW_ID, leaf_of("int64"), False, [encode_integers(block.ids, len(span))])
        ]
        chunks += [c for item in block.columns.items() for c in encode_field(*item, len(span))]
        for chunk in chunks:
            placed.append((position, chunk))
            for piece in (piece for page in chunk.pages for piece in (page.header, page.body)):
                pieces.append(piece)
                position, checksum = position + len(piece), crc32(piece, checksum)
        encoded.append(
            EncodedGroup(len(span), (int(block.ids.min()), int(block.ids.max())), placed)
        )
        n_items = [block.columns[name].n_items for name in counted.columns]
        groups.append(RowGroup(len(span), n_items, [start, position], [checksum]))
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
