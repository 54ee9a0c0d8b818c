"""Parts that hold the same fields: a dataset's first ones, or those that one `add_fields` wrote.

A row group is extents that lie end to end, each with its own checksum:

    | the size of each row | row_id | a field | another field | ... | perhaps an index |

In format 1 the sizes are absent, and the rest is one extent.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from daskload.segments.stored.files import Files
from daskload.segments.stored.manifest import Part
from daskload.segments.stored.parquet.fields import decode_field, decode_integers, n_pages
from daskload.segments.stored.parquet.pages import StoredPage, pages_in
from daskload.segments.stored.row_index import read_checked, read_rows
from daskload.support.arrays import KIB, Array
from daskload.table.rows import Csr, Rows
from daskload.table.schema import MatrixType, Schema

_SIZES, _IDS, _FIRST_FIELD = range(3)
_ROW_COST_BYTES = 256 * KIB  # what could be decoded in the time that one row takes


class Parts:
    """Row groups are numbered from 0, across all parts, in stored order."""

    def __init__(self, files: Files, schema: Schema, parts: list[Part]) -> None:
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

    def read(self, group: int, fields: Sequence[str], *, may_narrow: bool = False) -> Rows:
        with self.files.blaming(self._parts[group].name):
            pages = self._pages(group, self._requests(fields))
            return self._decode(pages, self.groups[group].n_rows, fields, may_narrow)

    def pick(self, group: int, places: Array, fields: Sequence[str]) -> dict[str, Csr]:
        """Those rows of any of the fields that have an index, if the rows are few. On a disk."""
        row_group, name = self.groups[group], self._parts[group].name
        has_index = not self.is_format_1 and len(row_group.crc32s) > _FIRST_FIELD + len(
            self._numbers
        )
        if not has_index or len(places) * _ROW_COST_BYTES > self.stored_bytes(group, fields):
            return {}
        *extents, last = row_group.extents[_FIRST_FIELD:]
        # It is opened once for many small reads. After any fault, `read` will name it.
        with (
            suppress(OSError, ValueError, LookupError),
            io.FileIO(f"{self.files.folder.path}/{name}") as file,
        ):
            pages = pages_in(
                read_checked(file, last.start, last.stop, [last.crc32], last.stop - last.start)
            )
            return {
                field: read_rows(file, extent, page, type, row_group.n_rows, places.tolist())
                for (field, type), extent, page in zip(self.schema, extents, pages, strict=True)
                if field in fields and page.n_slots and isinstance(type, MatrixType)
            }
        return {}

    def decode_whole(self, data: pa.Buffer, n_rows: int) -> tuple[Rows, Array | None]:
        """All of a row group's extents: its rows, and their sizes."""
        pages = pages_in(data)
        sizes = None if self.is_format_1 else decode_integers(next(pages), n_rows)
        return self._decode(pages, n_rows, self.schema.names), sizes

    def row_bytes(self, group: int) -> tuple[Array, Array]:
        n_rows = self.groups[group].n_rows
        with self.files.blaming(self._parts[group].name):
            sizes, ids = self._pages(group, [range(_SIZES, _IDS + 1)])
            return decode_integers(ids, n_rows), decode_integers(sizes, n_rows)

    def _decode(
        self,
        pages: Iterator[StoredPage],
        n_rows: int,
        fields: Sequence[str],
        may_narrow: bool = False,
    ) -> Rows:
        ids, columns = decode_integers(next(pages), n_rows), {}
        wanted = set(fields)
        for name, type in self.schema:
            if name in wanted:
                columns[name] = decode_field(type, pages, n_rows, may_narrow=may_narrow)
            elif self.is_format_1:
                for _ in range(n_pages(type)):
                    next(pages)
        return Rows(ids, columns)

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
