"""Parts that hold the same fields: a dataset's first ones, or those that one `add_fields` wrote.

A row group is extents that lie end to end, each with its own checksum:

    | the size of each row | row_id | a field | another field | ... | perhaps checksums |

Those last are of each chunk of the rest, so that a few rows can be checked alone. Format 2 has an
index there instead. In format 1 the sizes are absent, and the rest is one extent.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from daskload.segments.stored import format_2
from daskload.segments.stored.files import Files
from daskload.segments.stored.group_bytes import (
    GroupBytes,
    LocalGroup,
    MappedGroup,
    UnmappedGroup,
    chunk_checksums,
)
from daskload.segments.stored.manifest import Part
from daskload.segments.stored.parquet.fields import decode_field, n_pages
from daskload.segments.stored.parquet.integers import decode_integers
from daskload.segments.stored.parquet.matrices import is_in_place, open_matrix, open_unindexed
from daskload.segments.stored.parquet.pages import MOST_HEADER_BYTES, StoredPage, pages_in
from daskload.storage.mapping import can_map
from daskload.support.arrays import KIB, Array
from daskload.table.gather import confirmed, take_rows, unpacked
from daskload.table.packed import PackedMatrix
from daskload.table.rows import Column, Rows
from daskload.table.schema import MatrixType, Schema

_SIZES, _IDS, _FIRST_FIELD = range(3)
# What could be read in the time that one row takes alone, from a mapped file and from another.
_MAPPED_ROW_BYTES, _ROW_COST_BYTES = 32 * KIB, 256 * KIB
_LEAST_MAPPED_BYTES = 256 * KIB  # fewer are quicker to copy than to map and to watch


class Parts:
    """Row groups are numbered from 0, across all parts, in stored order."""

    def __init__(self, files: Files, schema: Schema, parts: list[Part], version: int) -> None:
        """`version` is the manifest's. Parts may be older, if fields were added to them."""
        self._may_map = version >= 3  # earlier pages must all be decompressed
        self.files, self.schema, self.parts = files, schema, parts
        self.groups = [group for part in parts for group in part.row_groups]
        self._parts = [part for part in parts for _ in part.row_groups]
        self._numbers = {name: number for number, name in enumerate(schema.names)}
        self.is_format_1 = any(group.longest_row is None for group in self.groups)
        self.group_rows = np.array([group.n_rows for group in self.groups], np.int64)

    def part_with(self, group: int) -> Part:
        """The group's part, as if it held no other."""
        return replace(self._parts[group], row_groups=[self.groups[group]])

    def n_items(self, field: str) -> Array:
        number = self._numbers[field]
        return np.array([group.n_items[number] or 0 for group in self.groups], np.int64)

    def decoded_bytes(self, fields: Sequence[str]) -> Array:
        """Of each row group, without its ids and without a field whose items were not counted."""
        n_bytes = np.zeros_like(self.group_rows)
        for name in fields:
            if self.groups and self.groups[0].n_items[self._numbers[name]] is not None:
                n_bytes += self.schema[name].n_bytes(self.group_rows, self.n_items(name))
        return n_bytes

    def stored_bytes(self, group: int, fields: Sequence[str]) -> int:
        edges = self.groups[group].edges
        return sum(edges[span.stop] - edges[span.start] for span in self._requests(fields))

    def read(self, group: int, fields: Sequence[str], *, packed: bool = False) -> Rows:
        name, requests = self._parts[group].name, self._requests(fields)
        with self.files.blaming(name):
            if not packed or self.is_format_1:
                return self._decode(self._pages(group, requests), group, fields, packed=packed)
            is_large = self.stored_bytes(group, fields) >= _LEAST_MAPPED_BYTES
            mapped = self._map(group) if is_large else None
            if mapped is None:
                extents = self._fetch(group, requests)
                return self._open(extents, group, fields, GroupBytes(self.files, name))

            def open_mapped() -> Rows:
                for span in requests:
                    mapped.load_extents(span)
                extents = {number: mapped.extent(number) for span in requests for number in span}
                return self._open(extents, group, fields, mapped)

            return confirmed([mapped], open_mapped)

    def mapped(self, group: int, fields: Sequence[str]) -> dict[str, PackedMatrix]:
        """Those of the fields that can be gathered where they lie. Rows are checked when picked."""
        mapped = self._map(group) if self._has_last_extent(group) else None
        if mapped is None:
            return {}
        with self.files.blaming(self._parts[group].name):
            return confirmed([mapped], partial(self._open_lazily, mapped, group, fields))

    def pick(self, group: int, places: Array, fields: Sequence[str]) -> dict[str, Column]:
        """Those rows of the fields that can be read singly, if that is quicker. On a disk."""
        row_group, name = self.groups[group], self._parts[group].name
        n_bytes = self.stored_bytes(group, fields)
        matrices = self.mapped(group, fields) if len(places) * _MAPPED_ROW_BYTES <= n_bytes else {}
        if matrices:
            return {f: unpacked(each, row_group.n_rows, places) for f, each in matrices.items()}
        is_few = len(places) * _ROW_COST_BYTES <= n_bytes
        if not (is_few and self._has_last_extent(group)):
            return {}
        # It is opened once for many small reads. After any fault, `read` will name it.
        with (
            suppress(OSError, ValueError, LookupError),
            io.FileIO(f"{self.files.folder.path}/{name}") as file,
        ):
            local = UnmappedGroup(self.files, name, row_group, file)
            matrices = self._open_lazily(local, group, fields)
            if local.is_checked is not None:
                return {f: unpacked(each, row_group.n_rows, places) for f, each in matrices.items()}
            *extents, _ = row_group.extents[_FIRST_FIELD:]
            indexes = pages_in(local.extent(_FIRST_FIELD + len(extents)))
            return {
                field: format_2.read_rows(
                    file, extent, index, type, row_group.n_rows, places.tolist()
                )
                for (field, type), extent, index in zip(self.schema, extents, indexes, strict=True)
                if field in fields and index.n_slots and isinstance(type, MatrixType)
            }
        return {}

    def decode_whole(self, data: pa.Buffer, group: int) -> tuple[Rows, Array | None]:
        """All of a row group's extents: its rows, and their sizes."""
        pages, n_rows = pages_in(data), self.groups[group].n_rows
        sizes = None if self.is_format_1 else decode_integers(next(pages), n_rows)
        return self._decode(pages, group, self.schema.names), sizes

    def is_indexed_rightly(self, data: pa.Buffer, group: int, rows: Rows) -> bool:
        """Whether the gather finds, in all of a row group's extents, the rows decoded from them."""
        if self.is_format_1:
            return True
        edges = np.array(self.groups[group].edges)
        extents = np.split(np.frombuffer(data, np.uint8), edges[1:-1] - edges[0])
        if self._has_last_extent(group) and (last := next(pages_in(extents[-1]))).is_index:
            checksums = chunk_checksums(extent.data for extent in extents[:-1])
            if last.body != checksums:
                return False
        names = [name for name, type in self.schema if isinstance(type, MatrixType)]
        backing = GroupBytes(self.files, self._parts[group].name)
        gathered = take_rows(
            self._open(dict(enumerate(extents)), group, names, backing), slice(None)
        )
        return all(
            found is None or found.tobytes() == np.asarray(decoded).tobytes()
            for name, matrix in gathered.columns.items()
            for found, decoded in zip(matrix.arrays, rows.columns[name].arrays, strict=True)
        )

    def row_bytes(self, group: int) -> tuple[Array, Array]:
        n_rows = self.groups[group].n_rows
        with self.files.blaming(self._parts[group].name):
            sizes, ids = self._pages(group, [range(_SIZES, _IDS + 1)])
            return decode_integers(ids, n_rows), decode_integers(sizes, n_rows)

    def _has_last_extent(self, group: int) -> bool:
        n_extents = len(self.groups[group].crc32s)
        return not self.is_format_1 and n_extents > _FIRST_FIELD + len(self._numbers)

    def _map(self, group: int) -> MappedGroup | None:
        """After any fault, reading the bytes will name it."""
        folder = self.files.folder
        if self._may_map and folder.is_local and can_map(folder.path):
            with suppress(OSError):
                return MappedGroup(self.files, self._parts[group].name, self.groups[group])
        return None

    def _decode(
        self,
        pages: Iterator[StoredPage],
        group: int,
        fields: Sequence[str],
        *,
        packed: bool = False,
    ) -> Rows:
        n_rows, wanted, columns = self.groups[group].n_rows, set(fields), {}
        ids = decode_integers(next(pages), n_rows)
        for name, type in self.schema:
            if name in wanted and packed and isinstance(type, MatrixType):
                columns[name] = open_unindexed(type, pages, n_rows)
            elif name in wanted:
                columns[name] = decode_field(type, pages, n_rows)
            elif self.is_format_1:
                for _ in range(n_pages(type)):
                    next(pages)
        return Rows(ids, columns)

    def _open(
        self, extents: dict[int, Array], group: int, fields: Sequence[str], backing: GroupBytes
    ) -> Rows:
        """Leaves matrices packed, and decodes the rest."""
        n_rows, columns = self.groups[group].n_rows, {}
        for name in fields:
            type, extent = self.schema[name], extents[_FIRST_FIELD + self._numbers[name]]
            if isinstance(type, MatrixType):
                columns[name] = open_matrix(type, extent, n_rows, backing)
            else:
                columns[name] = decode_field(type, pages_in(extent), n_rows)
        return Rows(decode_integers(next(pages_in(extents[_IDS])), n_rows), columns)

    def _open_lazily(
        self, local: LocalGroup, group: int, fields: Sequence[str]
    ) -> dict[str, PackedMatrix]:
        matrices = {}
        for name in fields if local.check_lazily() else ():
            type, number = self.schema[name], _FIRST_FIELD + self._numbers[name]
            if not isinstance(type, MatrixType):
                continue
            local.load_start(number, MOST_HEADER_BYTES)
            index = next(pages_in(local.extent(number)))
            local.load_start(number, index.end)
            if is_in_place(index):
                matrix = open_matrix(type, local.extent(number), self.groups[group].n_rows, local)
                assert isinstance(matrix, PackedMatrix)
                matrices[name] = matrix
        return matrices

    def _requests(self, fields: Sequence[str]) -> list[range]:
        """The numbers of the extents to fetch, with neighbours joined."""
        if self.is_format_1:
            return [range(1)]
        spans = [range(_IDS, _IDS + 1)]
        for number in sorted(_FIRST_FIELD + self._numbers[name] for name in fields):
            start = spans.pop().start if spans[-1].stop == number else number
            spans.append(range(start, number + 1))
        return spans

    def _pages(self, group: int, requests: list[range]) -> Iterator[StoredPage]:
        extents = self.groups[group].extents
        for span in requests:
            data = self.files.fetch(self._parts[group].name, extents[span.start : span.stop])
            yield from pages_in(data)

    def _fetch(self, group: int, requests: list[range]) -> dict[int, Array]:
        """The bytes of each extent, by its number."""
        extents, found = self.groups[group].extents, dict[int, Array]()
        types = [None] * _FIRST_FIELD + self.schema.types
        for span in requests:
            some = extents[span.start : span.stop]
            data = np.frombuffer(self.files.fetch(self._parts[group].name, some), np.uint8)
            cuts = [extent.start - some[0].start for extent in some[1:]]
            found |= zip(span, np.split(data, cuts), strict=True)
            matrices = [number for number in span if isinstance(types[number], MatrixType)]
            # They are kept, and would keep with them the bytes of fields that have been decoded.
            if sum(len(found[number]) for number in matrices) < len(data) // 2:
                found |= {number: found[number].copy() for number in matrices}
        return found
