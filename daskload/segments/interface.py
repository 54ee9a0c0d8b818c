"""A segment: rows in numbered groups, of which any fields can be read a group at a time.

Views, loaders and jobs know no more than this about where their rows lie.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from daskload.segments.lineage import Lineage
from daskload.segments.order import RowOrder
from daskload.storage.location import Location
from daskload.support.arrays import Array, offsets_of
from daskload.support.system import available_cores
from daskload.table.row_set import RowSet
from daskload.table.rows import Rows
from daskload.table.schema import CategoryType, Schema


class Segment(ABC):
    id: str  # another id means other rows
    folder: Location
    schema: Schema
    order: RowOrder
    n_source_rows: int  # its rows' ids lie below this
    group_rows: Array
    group_bytes: Array  # decoded. An epoch's order rests on these, so they never change.
    longest_rows: Array | None = None  # of each group, in decoded bytes, if `row_bytes` works

    @abstractmethod
    def read(self, group: int, fields: Sequence[str]) -> Rows:
        """Its columns come in the order of `fields`, checked so that kernels can trust them."""

    @abstractmethod
    def stored_bytes(self, group: int, fields: Sequence[str]) -> int:
        """What `read` fetches."""

    @abstractmethod
    def n_items(self, field: str) -> Array:
        """For each row group, the most items that the field has in it."""

    @abstractmethod
    def row_bytes(self, group: int) -> tuple[Array, Array]:
        """Its rows' ids, and what each adds to `group_bytes`, without reading any field."""

    @abstractmethod
    def added_bytes(self, fields: Sequence[str]) -> Array:
        """What those of them that came later take in each group, beyond `group_bytes`."""

    @abstractmethod
    def version_of(self, fields: Sequence[str]) -> str:
        """It changes when one of them is replaced. Empty for fields as old as the rows."""

    @abstractmethod
    def categories(self, field: str) -> pa.Array:
        """As large strings, in the order of their codes."""

    @abstractmethod
    def narrowed(self, groups: Iterable[int]) -> Segment:
        """One that can read these groups, numbered from 0, and small enough to send to a task."""

    @abstractmethod
    def lineage(self, field: str) -> Lineage:
        """What the columns of a matrix are."""

    @property
    @abstractmethod
    def row_set(self) -> RowSet:
        """The source rows that it holds."""

    @property
    @abstractmethod
    def fingerprint(self) -> tuple[str, str]:
        """Its size in words, and a digest: the same wherever the same row groups lie."""

    @property
    @abstractmethod
    def n_file_bytes(self) -> int: ...

    @property
    @abstractmethod
    def landmark(self) -> Location:
        """A file that a worker sees if it can reach the segment."""

    @cached_property
    def n_rows(self) -> int:
        return int(self.group_rows.sum())

    @property
    def default_threads(self) -> int:
        """Local reads are bound by decoding, and remote ones by the requests in flight."""
        return min(available_cores(), 8) if self.folder.is_local else 16

    def all_categories(self) -> dict[str, pa.Array]:
        names = (name for name, type in self.schema if isinstance(type, CategoryType))
        return {name: self.categories(name) for name in names}

    def positions(self, source_rows: Array) -> Array:
        return self.order.positions(source_rows, self.n_source_rows)

    def groups_of(self, source_rows: Array) -> Array:
        return np.searchsorted(self._first_positions, self.positions(source_rows), side="right") - 1

    @cached_property
    def _first_positions(self) -> Array:
        first_rows = offsets_of(self.group_rows)[:-1]
        if self.n_rows == self.n_source_rows:
            return first_rows
        return self.row_set.mapped(self.positions).at(first_rows)
