"""A segment: rows in numbered groups, of which any fields can be read a group at a time.

Views, loaders and jobs know no more than this about where their rows lie.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, offsets_of
from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.meaning import AppliedStep, Axis, Meaning
from daskload.core.packed_matrix import PackedMatrix
from daskload.core.row_set import RowSet
from daskload.core.rows import Rows
from daskload.core.schema import CategoryType, Schema
from daskload.core.system import available_cores
from daskload.core.threads import in_parallel
from daskload.storage.location import Location
from daskload.storage.manifest import Manifest

Reader = Callable[[int], Rows]  # of a group, by its number


class Bounds(NamedTuple):
    """What a field may hold in one group: anything from `least` to `greatest`, and `others`.

    A category goes by its strings, and a time by its count. None is a null, or no range at all.
    """

    least: Any
    greatest: Any
    others: tuple[Any, ...]


class SourceStamp(NamedTuple):
    """A file or an array that a segment's features were read from."""

    name: str
    n_bytes: int
    version: str


class Member(NamedTuple):
    first_row: int  # the id that its source row 0 has in the whole
    segment: Segment


class Segment(ABC):
    id: str  # another id means other rows
    name: str  # its address, for messages
    schema: Schema
    is_shuffled: bool
    n_source_rows: int  # its rows' ids lie below this
    group_rows: Array
    group_bytes: Array  # decoded. An epoch's order rests on these, so they never change.
    longest_rows: Array | None = None  # of each group, in decoded bytes, if `row_bytes` works
    # Each group's run: neighbours that can be reached only in order, as they are slices of one
    # large unit. None if every group stands alone. A reader within a run holds `reader_bytes`.
    group_runs: Array | None = None
    reader_bytes = 0
    manifest: Manifest | None = None  # if it is one stored dataset, just as it lies in its folder
    patterns: Sequence[Location] = ()  # the globs that found its members

    @abstractmethod
    def reader(self, fields: Sequence[str], *, packed: bool = False) -> Reader:
        """Makes a function that reads these fields of a group, for one thread at a time.

        Its columns come in the order of `fields`, checked so that kernels can trust them. With
        `packed`, a matrix may be a `PackedMatrix`, which only the gather can read.
        """

    @abstractmethod
    def stored_bytes(self, group: int, fields: Sequence[str]) -> int:
        """What `read` fetches."""

    @abstractmethod
    def n_items(self, field: str, groups: Sequence[int]) -> int:
        """The most items that the field has in these groups."""

    @abstractmethod
    def categories(self, field: str) -> pa.Array:
        """As large strings, in the order of their codes."""

    @abstractmethod
    def narrowed(self, groups: Iterable[int], fields: Sequence[str]) -> Segment:
        """One that can read these fields of these groups, which ascend and are then numbered from
        0. It is small enough to send to a task."""

    @abstractmethod
    def side_file(self, subject: str) -> Any:
        """What is known of its columns or steps, as docs/format.md lists it; or None."""

    @property
    @abstractmethod
    def side_digests(self) -> Mapping[str, int]:
        """A checksum for each subject that it has, known without reading any."""

    @property
    @abstractmethod
    def recipe(self) -> Mapping[str, Any]:
        """The keywords that made it from its source, as docs/format.md lists them; or none."""

    @property
    @abstractmethod
    def folders(self) -> list[Location]:
        """Those that are its own, so that nothing else may be written there."""

    @property
    @abstractmethod
    def fingerprint(self) -> tuple[str, str]:
        """Its size in words, and a digest: the same wherever the same row groups lie."""

    @property
    @abstractmethod
    def n_file_bytes(self) -> int: ...

    @property
    @abstractmethod
    def landmarks(self) -> list[Location]:
        """Files that a worker sees if it can reach the segment."""

    # The rest suit a plain table: all of a source's rows, in order, with no field added later.

    def read(self, group: int, fields: Sequence[str]) -> Rows:
        return self.reader(fields)(group)

    def positions(self, source_rows: Array) -> Array:
        """Rows lie in its groups by ascending position, which is below `n_source_rows`."""
        return source_rows

    @cached_property
    def row_set(self) -> RowSet:
        """The source rows that it holds."""
        return RowSet.everything(self.n_source_rows)

    def added_bytes(self, fields: Sequence[str]) -> Array:
        """What those of them that came later take in each group, beyond `group_bytes`."""
        return np.zeros_like(self.group_rows)

    def version_of(self, fields: Sequence[str]) -> str:
        """It changes when one of them is replaced. Empty for fields as old as the rows."""
        return ""

    def feature_table(self) -> pa.Table | None:
        """What the source said of each feature besides its name."""
        return None

    def fixes(self, field: str) -> bool:
        """Whether categories were given for it after it was stored, so other values are lost."""
        return False

    def verify(self, on_progress: Callable[[float], object]) -> None:
        """Checks all that can be checked. `on_progress` gets numbers that add up to `n_rows`."""

        def count_rows(run: list[int]) -> int:
            return sum(map(len, map(self.reader(self.schema.names), run)))

        runs = self.runs_of(range(len(self.group_rows)))
        for n_rows in in_parallel(count_rows, runs, self.default_threads):
            on_progress(n_rows)

    def mapped(self, group: int, fields: Sequence[str]) -> dict[str, PackedMatrix] | None:
        """The group's columns, if all can be gathered from a mapped file with nothing read before.

        They take next to no memory, and only the rows that are picked are read and checked.
        """
        return None

    def pick(self, group: int, places: Array, ids: Array, fields: Sequence[str]) -> Rows | None:
        """The rows at these places in the group, which have these ids, if they can be read singly
        and that is quicker than reading the group."""
        return None

    def runs_of(self, groups: Sequence[int]) -> list[list[int]]:
        """Ascending groups, cut so that each run is together."""
        if (runs := self.group_runs) is None:
            return [[group] for group in groups]
        return [list(run) for _, run in groupby(groups, runs.__getitem__)]

    def row_bytes(self, group: int) -> tuple[Array, Array]:
        """Its rows' ids, and what each adds to `group_bytes`, without reading any field."""
        raise NotImplementedError

    def bounds(self, field: str) -> list[Bounds | None]:
        """For each group, where they are known without reading it."""
        return [None] * len(self.group_rows)

    def label_ranges(self, groups: Sequence[int]) -> list[tuple[Any, Any]]:
        """The least and the greatest label in each run of these groups, if footers tell."""
        return []

    @property
    def members(self) -> list[Member]:
        """What it is made of, none of which is made of others."""
        return [Member(0, self)]

    @property
    def source_files(self) -> list[SourceStamp]:
        """None for a copy or a concatenation, which were not read from a source."""
        return []

    @cached_property
    def n_rows(self) -> int:
        return int(self.group_rows.sum())

    @cached_property
    def default_threads(self) -> int:
        """Local reads are bound by decoding, and remote ones by the requests in flight."""
        return min(available_cores(), 8) if all(f.is_local for f in self.landmarks) else 16

    def all_categories(self, fields: Sequence[str]) -> dict[str, pa.Array]:
        """Of those of `fields` that have any."""
        names = (name for name in fields if isinstance(self.schema[name], CategoryType))
        return {name: self.categories(name) for name in names}

    def axis(self, field: str) -> Axis:
        """What the columns of the features or of the labels are."""
        return self._axis(field, self.side_file)

    def meaning(self, fields: Sequence[str] = ()) -> Meaning:
        """It has the categories of these fields only, since lists of them can be long."""
        side_file = cache(self.side_file)
        steps = [*(side_file("earlier_steps") or ()), *(side_file("steps") or ())]
        return Meaning(
            self.name,
            self.schema,
            self._axis(FEATURES, side_file),
            self._axis(LABELS, side_file),
            tuple(map(AppliedStep.of, steps)),
            self.all_categories(fields),
        )

    def _axis(self, field: str, side_file: Callable[[str], Any]) -> Axis:
        if field not in self.schema:
            return Axis(0)
        return Axis.read(field.removesuffix("s"), self.schema.matrix(field).n_columns, side_file)

    def groups_of(self, source_rows: Array) -> Array:
        return np.searchsorted(self._first_positions, self.positions(source_rows), side="right") - 1

    @cached_property
    def _first_positions(self) -> Array:
        first_rows = offsets_of(self.group_rows)[:-1]
        if self.n_rows == self.n_source_rows:
            return first_rows
        return self.row_set.mapped(self.positions).at(first_rows)
