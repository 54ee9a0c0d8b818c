"""Reads a stored dataset's row groups: one request each, checked before it is decoded."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.support.arrays import Array, offsets_of
from daskload.support.errors import DatasetError
from daskload.segments.lineage import Lineage, for_every_column
from daskload.table.row_set import RowSet
from daskload.table.rows import Rows, decoded_bytes
from daskload.support.system import available_cores
from daskload.support.threads import in_parallel
from daskload.storage.failures import MissingFileError, StorageError
from daskload.storage.location import Location
from daskload.segments.stored.manifest import MANIFEST_NAME, RESTORE, Extent, Manifest, Part, as_dataset_error
from daskload.segments.stored.parquet.pages import decode_names, decode_rows


class StoredSegment:
    """A dataset's files. Row groups are numbered from 0, across all parts, in stored order."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.groups = [group for part in manifest.parts for group in part.row_groups]
        self._parts = [part for part in manifest.parts for _ in part.row_groups]
        self.group_offsets = offsets_of([group.n_rows for group in self.groups])
        types = manifest.schema.matrices
        self.group_bytes = np.array(
            [
                decoded_bytes(g.n_rows, [g.n_feature_entries, g.n_label_entries], types)
                for g in self.groups
            ],
            np.int64,
        )

    @classmethod
    def open(cls, folder: Location) -> StoredSegment:
        return cls(folder, Manifest.read(folder))

    @property
    def default_threads(self) -> int:
        """Local reads are bound by decoding, and remote ones by the requests in flight."""
        return min(available_cores(), 8) if self.folder.is_local else 16

    @property
    def manifest_file(self) -> Location:
        return self.folder / MANIFEST_NAME

    @cached_property
    def members(self) -> RowSet:
        """The source rows that are stored."""
        n_source_rows = self.manifest.n_source_rows
        if self.manifest.n_rows == n_source_rows:
            return RowSet.everything(n_source_rows)
        return RowSet.from_text(self.read_side_file("rows"), n_source_rows)

    def positions(self, source_rows: Array) -> Array:
        return self.manifest.order.positions(source_rows, self.manifest.n_source_rows)

    def groups_of(self, source_rows: Array) -> Array:
        return np.searchsorted(self._first_positions, self.positions(source_rows), side="right") - 1

    @cached_property
    def _first_positions(self) -> Array:
        if self.manifest.n_rows == self.manifest.n_source_rows:
            return self.group_offsets[:-1]
        return self.members.mapped(self.positions).at(self.group_offsets[:-1])

    def narrowed(self, groups: Iterable[int]) -> StoredSegment:
        """A store that can read these row groups and no more: small enough to send to a task."""
        parts = [replace(self._parts[group], row_groups=[self.groups[group]]) for group in groups]
        return StoredSegment(self.folder, replace(self.manifest, parts=parts, origin={}))

    def part_of(self, group: int) -> Part:
        return self._parts[group]

    def read(self, group: int) -> Rows:
        """The manifest's checksum covers every byte, page headers too, so it is the one checked."""
        part, own = self.part_of(group), self.groups[group]
        with self.blaming(part.name):
            return decode_rows(
                self._fetch(part, own.extent), own.n_rows, self.manifest.schema.matrices
            )

    def read_named(self, group: int) -> tuple[Rows, Array | None]:
        """With the rows' names, if they have any, as UTF-8 in NumPy's fixed-width bytes."""
        part, own, schema = self.part_of(group), self.groups[group], self.manifest.schema
        with self.blaming(part.name):
            data = self._fetch(part, own.extent)
            names = decode_names(data, schema.matrices) if schema.has_row_names else None
            return decode_rows(data, own.n_rows, schema.matrices), names

    def read_with_arrow(self, part: Part) -> Iterator[tuple[pa.Buffer, pa.Table]]:
        """Each row group's bytes, and what other programs make of them by the part's footer."""
        import pyarrow.parquet as pq

        with self.blaming(part.name):
            footer = pq.read_metadata(pa.BufferReader(self._fetch(part, part.footer)))
            for index, group in enumerate(part.row_groups):
                data = self._fetch(part, group.extent)
                excerpt = _Excerpt(data, group.extent.start, part.n_bytes)
                file = pq.ParquetFile(
                    excerpt, metadata=footer, pre_buffer=False, page_checksum_verification=True
                )
                yield data, file.read_row_group(index, use_threads=False)

    def check_sizes(self) -> None:
        """Quick: it reads no part."""

        def check(part: Part) -> None:
            with self.blaming(part.name):
                if (n_bytes := (self.folder / part.name).stamp().n_bytes) != part.n_bytes:
                    raise ValueError(
                        f"it has {n_bytes:,} bytes, and was written with {part.n_bytes:,}"
                    )

        list(in_parallel(check, self.manifest.parts, self.default_threads))

    def read_side_file(self, subject: str) -> Any:
        """The content of a side file, or None if the dataset has none on that subject."""
        side = self.manifest.side_files.get(subject)
        if side is None:
            return None
        with self.blaming(side.name):
            data = (self.folder / side.name).read(lambda data: crc32(data) == side.crc32)
            if crc32(data) != side.crc32:
                raise ValueError("its checksum does not match")
            return json.loads(data)

    def lineage(self, kind: str) -> Lineage:
        """Of the "feature" or the "label" columns."""
        return Lineage.read(kind, self._width(kind), self.read_side_file)

    def column_texts(self, kind: str, subject: str = "names") -> list[str] | None:
        return for_every_column(self.read_side_file(f"{kind}_{subject}"), self._width(kind))

    def _width(self, kind: str) -> int:
        schema = self.manifest.schema
        type = schema.features if kind == "feature" else schema.labels
        return type.n_columns if type else 0

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Turn what goes wrong with one of the dataset's files into an error that names it."""
        try:
            yield
        except MissingFileError as error:
            raise DatasetError(f"{error} {self._cure()}") from None
        except StorageError as error:
            raise as_dataset_error(error) from None
        except (ValueError, OSError, LookupError) as error:
            raise DatasetError(f"{self.folder / name} is damaged: {error}. {RESTORE}") from None

    def _cure(self) -> str:
        try:
            is_replaced = Manifest.read(self.folder).id != self.manifest.id
        except DatasetError:
            return "Check that the dataset is still there and can be reached."
        if is_replaced:
            return "The dataset was replaced after it was opened; open it again."
        return RESTORE

    def _fetch(self, part: Part, extent: Extent) -> pa.Buffer:
        data = pa.allocate_buffer(extent.stop - extent.start)
        file = self.folder / part.name

        def fill(file: Location) -> bool:
            return file.read_into(data, extent.start, lambda read: crc32(read) == extent.crc32)

        if file.names_a_cache:  # a part never changes, so a copy will do if it is sound
            with suppress(StorageError):
                if fill(replace(file, is_cached=True)):
                    return data
        if not fill(file):
            raise ValueError(f"bytes {extent.start:,} to {extent.stop:,} fail their checksum")
        return data


class _Excerpt(io.RawIOBase):
    """Shows Arrow some fetched bytes at their offset in the file that they came from."""

    def __init__(self, data: pa.Buffer, start: int, file_bytes: int) -> None:
        self._data, self._start, self._file_bytes, self._position = data, start, file_bytes, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file_bytes)[whence]
        return self._position

    def read_buffer(self, n_bytes: int) -> pa.Buffer:
        self._position += n_bytes
        return self._data.slice(self._position - n_bytes - self._start, n_bytes)
