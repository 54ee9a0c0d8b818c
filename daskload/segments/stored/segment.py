"""A stored dataset as a segment. Its row groups are numbered across all parts, in stored order."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from daskload.segments.builtin import FEATURES
from daskload.segments.interface import Segment
from daskload.segments.lineage import Lineage
from daskload.segments.stored.files import Files
from daskload.segments.stored.manifest import MANIFEST_NAME, Manifest, Part
from daskload.segments.stored.parquet.fields import decode_field, decode_integers
from daskload.segments.stored.parquet.pages import pages_in
from daskload.storage.location import Location
from daskload.support.arrays import Array
from daskload.support.threads import in_parallel
from daskload.table.row_set import RowSet
from daskload.table.rows import Rows
from daskload.table.schema import MatrixType


class StoredSegment(Segment):
    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.manifest, self.files = manifest, Files(folder, manifest.id)
        self.id, self.folder, self.schema = manifest.id, folder, manifest.schema
        self.order, self.n_source_rows = manifest.order, manifest.n_source_rows
        self.groups = [group for part in manifest.parts for group in part.row_groups]
        self._parts = [part for part in manifest.parts for _ in part.row_groups]
        self.group_rows = np.array([group.n_rows for group in self.groups], np.int64)
        self.group_bytes = 8 * self.group_rows
        counts = zip(*(group.n_items for group in self.groups), strict=True)
        for type, n_items in zip(self.schema.types, counts, strict=False):
            self.group_bytes += type.n_bytes(self.group_rows, np.array(n_items, np.int64))

    @classmethod
    def open(cls, folder: Location) -> StoredSegment:
        return cls(folder, Manifest.read(folder))

    def read(self, group: int, fields: Sequence[str]) -> Rows:
        part, stored = self._parts[group], self.groups[group]
        with self.files.blaming(part.name):
            pages = pages_in(self.files.fetch(part.name, stored.extents))
            ids, columns = decode_integers(next(pages), stored.n_rows), {}
            for name, type in self.schema:
                if name in fields:
                    columns[name] = decode_field(type, pages, stored.n_rows)
                else:
                    for _ in range(1 + (isinstance(type, MatrixType) and type.has_values)):
                        next(pages)
            return Rows(ids, columns).only(fields)

    def stored_bytes(self, group: int, fields: Sequence[str]) -> int:
        return self.groups[group].edges[-1] - self.groups[group].edges[0]

    def narrowed(self, groups: Iterable[int]) -> StoredSegment:
        parts = [replace(self._parts[group], row_groups=[self.groups[group]]) for group in groups]
        return StoredSegment(self.folder, replace(self.manifest, parts=parts, origin={}))

    def n_items(self, field: str) -> Array:
        number = self.schema.names.index(field)
        return np.array([group.n_items[number] for group in self.groups], np.int64)

    def lineage(self, field: str) -> Lineage:
        width = self.schema.matrix(field).n_columns if field in self.schema else 0
        return Lineage.read("feature" if field == FEATURES else "label", width, self.side_file)

    def side_file(self, subject: str) -> Any:
        """Its content, or None if the dataset has none on that subject."""
        side = self.manifest.side_files.get(subject)
        return side and self.files.read_side_file(side)

    @cached_property
    def row_set(self) -> RowSet:
        if self.manifest.n_rows == self.n_source_rows:
            return RowSet.everything(self.n_source_rows)
        return RowSet.from_text(self.side_file("rows"), self.n_source_rows)

    @property
    def fingerprint(self) -> tuple[str, str]:
        matrices = [field for field in self.manifest.schema if isinstance(field.type, MatrixType)]
        types = [vars(field.type) for field in matrices]
        contents = [types, [(group.n_rows, *group.crc32s) for group in self.groups]]
        n_entries = sum(self.n_items(field.name).sum() for field in matrices)
        digest = hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:16]
        return f"{self.n_rows} rows and {n_entries} entries", digest

    @property
    def n_file_bytes(self) -> int:
        return sum(part.n_bytes for part in self.manifest.parts)

    @property
    def landmark(self) -> Location:
        return self.folder / MANIFEST_NAME

    def check_sizes(self) -> None:
        """Quick: it reads no part."""

        def check(part: Part) -> None:
            with self.files.blaming(part.name):
                if (n_bytes := (self.folder / part.name).stamp().n_bytes) != part.n_bytes:
                    raise ValueError(
                        f"it has {n_bytes:,} bytes, and was written with {part.n_bytes:,}"
                    )

        list(in_parallel(check, self.manifest.parts, self.default_threads))
