"""Writes a dataset's files, and describes them for the manifest."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.core.arrays import GIB, KIB, MIB, Array, cut_by_size, offsets_of
from daskload.core.builtin_fields import ROW_ID
from daskload.core.errors import InputError
from daskload.core.grouped_order import GroupedOrder
from daskload.core.names import Names
from daskload.core.rows import Csr, Rows
from daskload.storage.destination import Run
from daskload.storage.manifest import (
    ORDER,
    Extent,
    Part,
    RowGroup,
    SideFile,
    categories_name,
    categories_subject,
    part_name,
    side_file_name,
)
from daskload.storage.parquet.encodings import encode_integers
from daskload.storage.parquet.fields import encode_field
from daskload.storage.parquet.footer import MAGIC, EncodedGroup, encode_footer, leaf_of
from daskload.storage.parquet.matrices import encode_matrix
from daskload.storage.parquet.pages import ColumnChunk, Page, index_page
from daskload.storage.parts import chunk_checksums
from daskload.storage.string_lists import encode_batches, stream_of

ROW_GROUP_BYTES = 4 * MIB
MAX_ROW_GROUP_BYTES = GIB  # a page states its size in 31 bits
_INDEX_SHARE = 0.2  # of a row group. Rows that would need more are so short that they decode fast.
_LISTS_OF_NAMES = "feature_names", "feature_ids", "label_names"  # side files

Categories = Mapping[str, pa.Array]
GroupsOf = Callable[[Array], Array]  # gives the number of each row's group, by its id
_Pieces = Sequence[Page | ColumnChunk]  # of an extent


def write_part(
    run: Run,
    number: int,
    units: Iterable[Rows],
    categories: Categories,
    row_group_bytes: int,
    groups_of: GroupsOf | None = None,
) -> Part:
    """Each unit is cut into row groups by itself, so they do not depend on where parts begin."""
    blocks = [
        unit.slice(span) for unit in units for span in _row_groups(unit, row_group_bytes, groups_of)
    ]
    return write_groups(run, part_name(run.id, number), blocks, categories, groups_of)


def write_groups(
    run: Run,
    name: str,
    blocks: Sequence[Rows],
    categories: Categories,
    groups_of: GroupsOf | None = None,
) -> Part:
    """A file with a row group for each block, laid out as `parts.py` shows."""
    file, encoded, groups = _PartFile(), [], []
    for block in blocks:
        n_rows, sizes, edges = len(block), block.row_bytes(), [file.n_bytes]
        file.chunks, checksums = [], []
        group_sizes = None if groups_of is None else np.diff(_group_edges(block, groups_of))
        for extent in _extents(block, sizes, group_sizes, categories):
            checksums.append(file.append(extent))
            edges.append(file.n_bytes)
        n_items = [column.n_items for column in block.columns.values()]
        n_groups = None if group_sizes is None else len(group_sizes)
        groups.append(
            RowGroup(n_rows, list(n_items), int(np.max(sizes)), edges, checksums, n_groups)
        )
        encoded.append(
            EncodedGroup(n_rows, (int(block.ids.min()), int(block.ids.max())), file.chunks)
        )
    footer = encode_footer(encoded)
    run.write(run.aside(name), *file.pieces, footer)
    run.aside(name).start_flushing()
    n_bytes = file.n_bytes + len(footer)
    return Part(name, n_bytes, Extent(file.n_bytes, n_bytes, crc32(footer)), groups)


def write_side_file(run: Run, subject: str, content: Any) -> SideFile:
    """Writes names as an Arrow stream, and anything else as JSON."""
    if subject in _LISTS_OF_NAMES:
        return write_string_list(run, subject, [encode_batches(Names.of(content).strings)])
    return _write(run, side_file_name(run.id, subject), [json.dumps(content).encode()])


def write_string_list(run: Run, subject: str, batches: Iterable[bytes]) -> SideFile:
    """Writes a side file of strings, from what `encode_batches` has made of them."""
    return _write(run, side_file_name(run.id, subject, "arrows"), stream_of(batches))


def write_order(run: Run, order: GroupedOrder) -> SideFile:
    return _write(run, side_file_name(run.id, ORDER, "arrows"), [order.encode()])


def write_categories(run: Run, categories: Categories) -> dict[str, SideFile]:
    """Writes a side file for each field, and lists them by subject."""
    return {
        categories_subject(field): _write(
            run, categories_name(run.id, number), stream_of([encode_batches(strings)])
        )
        for number, (field, strings) in enumerate(categories.items())
    }


def _write(run: Run, name: str, pieces: Sequence[Any]) -> SideFile:
    run.write(run.aside(name), *pieces)
    checksum = 0
    for piece in pieces:
        checksum = crc32(piece, checksum)
    return SideFile(name, checksum)


def _extents(
    block: Rows, sizes: Array, group_sizes: Array | None, categories: Categories
) -> list[_Pieces]:
    n_rows = len(block)
    sizes_page, ids_page = (encode_integers(each, n_rows)[0] for each in (sizes, block.ids))
    ids = ColumnChunk(ROW_ID, leaf_of("int64").element, False, [ids_page])
    matrices = {
        name: encode_matrix(name, column)
        for name, column in block.columns.items()
        if isinstance(column, Csr)
    }
    extents: dict[str, _Pieces] = {
        name: matrices[name].chunks
        if name in matrices
        else encode_field(name, column, n_rows, categories.get(name))
        for name, column in block.columns.items()
    }
    counts = [] if group_sizes is None else [encode_integers(group_sizes, len(group_sizes))[0]]
    first: list[_Pieces] = [[sizes_page, *counts], [ids]]
    n_bytes = sum(p.n_bytes for extent in (*first, *extents.values()) for p in _pages_of(extent))
    if sum(each.row_index.n_bytes for each in matrices.values()) > _INDEX_SHARE * n_bytes + KIB:
        return [*first, *extents.values()]
    extents |= {name: [each.row_index, *each.chunks] for name, each in matrices.items()}
    indexed = [*first, *extents.values()]
    if any(each.is_in_place for each in matrices.values()):
        pages = (page for extent in indexed for page in _pages_of(extent))
        checksums = chunk_checksums(piece for page in pages for piece in (page.header, page.body))
        indexed.append([index_page(checksums)])
    return indexed


class _PartFile:
    def __init__(self) -> None:
        self.pieces: list[Any] = [MAGIC]
        self.n_bytes = len(MAGIC)
        self.chunks: list[tuple[int, ColumnChunk]] = []

    def append(self, extent: _Pieces) -> int:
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


def _pages_of(extent: _Pieces) -> list[Page]:
    return [p for item in extent for p in (item.pages if isinstance(item, ColumnChunk) else [item])]


def _row_groups(unit: Rows, limit: int, groups_of: GroupsOf | None) -> list[range]:
    """Cuts a unit into row groups, and never within a group."""
    row_bytes = unit.row_bytes()
    if row_bytes.max() > MAX_ROW_GROUP_BYTES:
        raise InputError(
            f"Row {unit.ids[row_bytes.argmax()]} (counting from 0) takes {row_bytes.max():,} "
            "bytes, and a row may take 1 GiB. Check whether the matrix should be transposed."
        )
    if groups_of is None:
        return _even_runs(row_bytes, limit)
    edges = _group_edges(unit, groups_of)
    group_bytes = np.diff(offsets_of(row_bytes)[edges])
    if group_bytes.max() > MAX_ROW_GROUP_BYTES:
        raise InputError(
            f"The group of row {unit.ids[edges[group_bytes.argmax()]]} (counting from 0) takes "
            f"{group_bytes.max():,} bytes, and a group may take 1 GiB. Cut it into several keys."
        )
    return [range(edges[run.start], edges[run.stop]) for run in _even_runs(group_bytes, limit)]


def _group_edges(rows: Rows, groups_of: GroupsOf) -> Array:
    """Finds where each group starts among some rows, and where the last one ends."""
    return np.flatnonzero(np.diff(groups_of(rows.ids), prepend=-1, append=-1))


def _even_runs(sizes: Array, limit: int) -> list[range]:
    """Even runs: a part that ended in a sliver would cost a request for a few rows."""
    n_bytes = int(sizes.sum())
    return cut_by_size(sizes, min(n_bytes // -(-n_bytes // limit) + int(sizes.max()), limit))
