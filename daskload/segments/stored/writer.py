"""Writes a dataset's files, and describes them for the manifest."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.segments.builtin import ROW_ID
from daskload.segments.stored.destination import Run
from daskload.segments.stored.manifest import (
    CATEGORIES,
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
from daskload.segments.stored.parquet.pages import ColumnChunk, Page
from daskload.segments.stored.row_index import encode_index, is_seekable
from daskload.support.arrays import GIB, MIB, Array, cut_by_size
from daskload.support.errors import InputError
from daskload.table.rows import Rows

ROW_GROUP_BYTES = 4 * MIB
MAX_ROW_GROUP_BYTES = GIB  # a page states its size in 31 bits

Categories = Mapping[str, pa.Array]


def write_part(
    run: Run, number: int, rows: Rows, categories: Categories, row_group_bytes: int
) -> Part:
    spans = _even_groups(rows.row_bytes(), rows.ids, row_group_bytes)
    return write_groups(run, part_name(run.id, number), list(map(rows.slice, spans)), categories)


def write_groups(run: Run, name: str, blocks: Sequence[Rows], categories: Categories) -> Part:
    """A file with a row group for each block, laid out as `parts.py` shows."""
    file, encoded, groups = _File(), [], []
    for block in blocks:
        n_rows, sizes, edges = len(block), block.row_bytes(), [file.n_bytes]
        ids = ColumnChunk(
            ROW_ID, leaf_of("int64").element, False, [encode_integers(block.ids, n_rows)]
        )
        extents: list[Sequence[Page | ColumnChunk]] = [[encode_integers(sizes, n_rows)], [ids]]
        extents += [encode_field(f, c, n_rows, categories.get(f)) for f, c in block.columns.items()]
        fields = list(map(_pages_of, extents[2:]))
        largest = max(fields, key=lambda pages: sum(page.n_bytes for page in pages))
        if is_seekable(largest):  # or reading rows singly would save little
            extents.append(list(map(encode_index, block.columns.values(), fields)))
        file.chunks, checksums = [], []
        for extent in extents:
            checksums.append(file.append(extent))
            edges.append(file.n_bytes)
        n_items = [column.n_items for column in block.columns.values()]
        groups.append(RowGroup(n_rows, list(n_items), int(np.max(sizes)), edges, checksums))
        encoded.append(
            EncodedGroup(n_rows, (int(block.ids.min()), int(block.ids.max())), file.chunks)
        )
    footer = encode_footer(encoded)
    run.write(run.aside(name), *file.pieces, footer)
    n_bytes = file.n_bytes + len(footer)
    return Part(name, n_bytes, Extent(file.n_bytes, n_bytes, crc32(footer)), groups)


def write_side_file(run: Run, subject: str, content: Any) -> SideFile:
    name, data = side_file_name(run.id, subject), json.dumps(content).encode()
    run.write(run.aside(name), data)
    return SideFile(name, crc32(data))


def write_categories(run: Run, categories: Categories) -> dict[str, SideFile]:
    lists = {name: strings.to_pylist() for name, strings in categories.items()}
    return {CATEGORIES: write_side_file(run, CATEGORIES, lists)} if lists else {}


class _File:
    def __init__(self) -> None:
        self.pieces: list[Any] = [MAGIC]
        self.n_bytes = len(MAGIC)
        self.chunks: list[tuple[int, ColumnChunk]] = []

    def append(self, extent: Sequence[Page | ColumnChunk]) -> int:
        """Returns its checksum. A page outside a chunk is for daskload alone."""
        checksum = 0
        for item in extent:
            if isinstance(item, ColumnChunk):
                self.chunks.append((self.n_bytes, item))
            for page in _pages_of([item]):
                self.pieces += page.header, page.body
                self.n_bytes += page.n_bytes
                checksum = crc32(page.body, crc32(page.header, checksum))
        return int(checksum)


def _pages_of(extent: Sequence[Page | ColumnChunk]) -> list[Page]:
    return [p for item in extent for p in (item.pages if isinstance(item, ColumnChunk) else [item])]


def _even_groups(row_bytes: Array, ids: Array, limit: int) -> list[range]:
    """Even groups: a part that ended in a sliver would cost a request for a few rows."""
    n_bytes, largest = int(row_bytes.sum()), int(row_bytes.max())
    if largest > MAX_ROW_GROUP_BYTES:
        raise InputError(
            f"Row {ids[row_bytes.argmax()]} (counting from 0) takes {largest:,} bytes, and a row "
            "may take 1 GiB. Check whether the matrix should be transposed."
        )
    return cut_by_size(row_bytes, min(n_bytes // -(-n_bytes // limit) + largest, limit))
