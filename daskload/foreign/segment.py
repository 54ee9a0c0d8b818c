"""A Parquet table as a segment. Its groups are slices of the table's row groups."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.foreign.layout import RowGroup
from daskload.foreign.reading import SliceReader, sample_checksum
from daskload.segments.interface import Bounds, Reader, Segment, SourceStamp
from daskload.segments.stored.manifest import checksum
from daskload.storage.location import Location
from daskload.support.arrays import Array
from daskload.support.threads import in_parallel
from daskload.table.row_set import RowSet
from daskload.table.rows import Rows
from daskload.table.schema import Schema


@dataclass(frozen=True, slots=True)
class Description:
    """What holds for the whole table."""

    name: str
    id: str
    options: Mapping[str, Any]  # which say how its columns are read
    schema: Schema
    n_rows: int
    n_file_bytes: int
    folders: list[Location]
    categories: Mapping[str, pa.Array]
    side_files: Mapping[str, Any]
    recipe: Mapping[str, Any]
    source_files: list[SourceStamp]  # with any that have no rows


class ParquetSegment(Segment):
    is_shuffled = False

    def __init__(self, table: Description, slices: Sequence[tuple[RowGroup, int]]) -> None:
        self._table, self._slices = table, slices
        self.id, self.name, self.schema = table.id, table.name, table.schema
        self.n_source_rows = table.n_rows
        self.group_rows = np.array([len(group.rows_in(n)) for group, n in slices], np.int64)
        row_bytes = np.array([group.row_bytes for group, _ in slices])
        self.group_bytes = np.ceil(self.group_rows * row_bytes).astype(np.int64)
        firsts = [group.owner.first_row + group.first_row for group, _ in slices]
        self.group_runs = np.unique(np.array(firsts, np.int64), return_inverse=True)[1]
        self.reader_bytes = max((g.reader_bytes for g, _ in slices if g.n_slices > 1), default=1)

    def read(self, group: int, fields: Sequence[str]) -> Rows:
        return self.reader(fields)(group)

    def reader(self, fields: Sequence[str], *, packed: bool = False) -> Reader:
        return SliceReader(self._slices, self.schema.only(fields), self._table.categories)

    def stored_bytes(self, group: int, fields: Sequence[str]) -> int:
        whole = self._slices[group][0]
        n_bytes = sum(whole.stored_bytes[name] for name in fields)
        return n_bytes * int(self.group_rows[group]) // whole.n_rows

    def n_items(self, field: str, groups: Sequence[int]) -> int:
        return sum(self._slices[run[0]][0].n_items[field] for run in self.runs_of(groups))

    def bounds(self, field: str) -> list[Bounds | None]:
        return [group.bounds.get(field) for group, _ in self._slices]

    def label_ranges(self, groups: Sequence[int]) -> list[tuple[Any, Any]]:
        found = [self._slices[run[0]][0].label_bounds for run in self.runs_of(groups)]
        if None in found:
            return []
        return [(each.least, each.greatest) for each in found if each and each.least is not None]

    def added_bytes(self, fields: Sequence[str]) -> Array:
        return np.zeros_like(self.group_rows)

    def version_of(self, fields: Sequence[str]) -> str:
        return ""

    def categories(self, field: str) -> pa.Array:
        return self._table.categories[field]

    def narrowed(self, groups: Iterable[int], fields: Sequence[str]) -> ParquetSegment:
        table = replace(
            self._table,
            categories=self.all_categories(fields),
            side_files={},
            recipe={},
            source_files=[],
        )
        return ParquetSegment(table, [self._slices[group] for group in groups])

    def positions(self, source_rows: Array) -> Array:
        return source_rows

    def side_file(self, subject: str) -> Any:
        content = self._table.side_files.get(subject)
        return list(content) if isinstance(content, list) else content  # the caller may change it

    @cached_property
    def side_digests(self) -> Mapping[str, int]:
        return {subject: checksum(content) for subject, content in self._table.side_files.items()}

    @property
    def recipe(self) -> Mapping[str, Any]:
        return self._table.recipe

    @property
    def source_files(self) -> list[SourceStamp]:
        return self._table.source_files

    def feature_table(self) -> None:
        return None

    @property
    def folders(self) -> list[Location]:
        return self._table.folders

    @cached_property
    def row_set(self) -> RowSet:
        return RowSet.everything(self.n_source_rows)

    @cached_property
    def fingerprint(self) -> tuple[str, str]:
        groups = [group for group, number in self._slices if number == 0]
        one_a_file = {group.owner.first_row: group for group in reversed(groups)}.values()
        samples = list(in_parallel(sample_checksum, one_a_file, self.default_threads))
        footers = [(group.checksum, group.slice_rows) for group in groups]
        facts = repr([sorted(self._table.options.items()), footers, samples]).encode()
        return f"{self.n_rows} rows of Parquet", hashlib.sha256(facts).hexdigest()[:16]

    @property
    def n_file_bytes(self) -> int:
        return self._table.n_file_bytes

    @property
    def landmarks(self) -> list[Location]:
        files = (group.owner.file.location for group, number in self._slices if number == 0)
        return list({file.url: file for file in files}.values())
