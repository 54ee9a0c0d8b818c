"""Defines `Segment`: rows in numbered row groups, whose fields are read a group at a time.

Views, loaders and jobs know no more than this about where their rows lie. There are four kinds:
`StoredSegment` (our own format), `ParquetSegment` (another program's table, read in place),
`Concatenation` and `Recoded`. Callers never test which one they have; they ask it.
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
from daskload.core.schema import Schema, has_codes, has_vocabulary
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
    """A segment within another."""

    first_row: int  # the id that its source row 0 has in the whole
    segment: Segment


class Segment(ABC):
    """Some rows, wherever they lie.

    A new kind sets the attributes and implements the abstract members of section 1. It overrides
    those of sections 2 to 4 only where it differs from a plain table, and leaves section 5 alone.
    """

    # 1. Required: what it holds, how to read it, what it means, and where it lies.

    id: str  # another id means other rows
    name: str  # its address, for messages
    schema: Schema
    is_shuffled: bool
    n_source_rows: int  # its rows' ids lie below this
    group_rows: Array  # the number of rows in each group
    group_bytes: Array  # decoded. An epoch's order rests on these, so they never change.

    @abstractmethod
    def reader(self, fields: Sequence[str], *, packed: bool = False) -> Reader:
        """Makes a function that reads these fields of a group, for one thread at a time.

        Its columns come in the order of `fields`, checked so that kernels can trust them. With
        `packed`, a matrix may be a `PackedMatrix`, which only the gather can read.
        """

    @abstractmethod
    def narrowed(self, groups: Iterable[int], fields: Sequence[str]) -> Segment:
        """Makes a segment of only these groups and fields, small enough to send to a task.

        The groups ascend, and are numbered from 0 in the result.
        """

    @abstractmethod
    def stored_bytes(self, group: int, fields: Sequence[str]) -> int:
        """Counts the bytes that reading these fields of a group fetches."""

    @abstractmethod
    def n_items(self, field: str, groups: Sequence[int]) -> int:
        """Gives an upper bound on the field's items in these groups, such as a matrix's entries."""

    @abstractmethod
    def categories(self, field: str) -> pa.Array:
        """Lists a field's categories as large strings, in the order of their codes.

        Those of a matrix with a vocabulary are the names of its columns.
        """

    @abstractmethod
    def side_file(self, subject: str) -> Any:
        """Reads what is known of its columns or steps, as docs/format.md lists it; or None."""

    @property
    @abstractmethod
    def side_digests(self) -> Mapping[str, int]:
        """A checksum for each subject of `side_file` that it has, known without reading any."""

    @property
    @abstractmethod
    def recipe(self) -> Mapping[str, Any]:
        """The keywords that made it from its source, as docs/format.md lists them; or none."""

    @property
    @abstractmethod
    def fingerprint(self) -> tuple[str, str]:
        """Its size in words, and a digest: the same wherever the same row groups lie."""

    @property
    @abstractmethod
    def folders(self) -> list[Location]:
        """The folders that are its own, so that nothing else may be written there."""

    @property
    @abstractmethod
    def landmarks(self) -> list[Location]:
        """Files that a worker sees if it can reach the segment."""

    @property
    @abstractmethod
    def n_file_bytes(self) -> int:
        """The size of all its files."""

    # 2. Defaults for a plain table: all of a source's rows, in order, with no field added later.

    manifest: Manifest | None = None  # if it is one stored dataset, just as it lies in its folder
    # Each group's run: neighbours that can be reached only in order, as they are slices of one
    # large row group. None if every group stands alone. A reader in a run holds `reader_bytes`.
    group_runs: Array | None = None
    reader_bytes = 0
    # If it is stored by groups: the field whose equal values made a group, and the number of groups
    # in each row group. A group's rows are consecutive, and never span a row group.
    group_field: str | None = None
    n_groups: Array | None = None

    @property
    def is_in_source_order(self) -> bool:
        """Whether its rows' ids ascend. Storing by groups may move rows, even without a shuffle."""
        return all(child.is_in_source_order for _, child in self.children)

    def group_sizes(self, row_group: int) -> Array:
        """Counts the rows of each group in a row group, in stored order. No field is read."""
        raise NotImplementedError

    def positions(self, source_rows: Array) -> Array:
        """Maps row ids to positions below `n_source_rows`. Rows are stored in their order."""
        return source_rows

    @cached_property
    def row_set(self) -> RowSet:
        """The source rows that it holds."""
        return RowSet.everything(self.n_source_rows)

    def added_bytes(self, fields: Sequence[str]) -> Array:
        """Counts each group's bytes beyond `group_bytes`, for fields that were added later."""
        return np.zeros_like(self.group_rows)

    def version_of(self, fields: Sequence[str]) -> str:
        """Gives a tag that changes when one of these fields is replaced; "" if none was added."""
        return ""

    def feature_table(self) -> pa.Table | None:
        """Reads what the source said of each feature besides its name."""
        return None

    @property
    def source_files(self) -> list[SourceStamp]:
        """What it was read from. A copy or a concatenation has none."""
        return []

    def verify(self, on_progress: Callable[[float], object]) -> None:
        """Checks all that can be checked. `on_progress` gets numbers that add up to `n_rows`."""

        def count_rows(run: list[int]) -> int:
            read = self.reader(self.schema.names)
            return sum(len(read(group)) for group in run)

        runs = self.runs_of(range(len(self.group_rows)))
        for n_rows in in_parallel(count_rows, runs, self.default_threads):
            on_progress(n_rows)

    # 3. Shortcuts that save reading whole groups. By default there are none.

    longest_rows: Array | None = None  # of each group, in decoded bytes; set with `row_bytes`

    def row_bytes(self, group: int) -> tuple[Array, Array]:
        """Gives its rows' ids, and what each adds to `group_bytes`, without reading any field."""
        raise NotImplementedError

    def mapped(self, group: int, fields: Sequence[str]) -> dict[str, PackedMatrix] | None:
        """Maps the group's columns, if all can be gathered from a file with nothing read before.

        They take next to no memory, and only the rows that are picked are read and checked.
        """
        return None

    def pick(self, group: int, places: Array, ids: Array, fields: Sequence[str]) -> Rows | None:
        """Reads single rows, given their places in the group and their ids.

        Returns None where that cannot be done, or is slower than reading the group.
        """
        return None

    def bounds(self, field: str) -> list[Bounds | None]:
        """Gives a field's bounds in each group, where they are known without reading it."""
        return [None] * len(self.group_rows)

    def categories_digest(self, field: str) -> int | None:
        """Gives a checksum of a field's categories, if that is known without reading them."""
        return None

    def label_ranges(self, groups: Sequence[int]) -> list[tuple[Any, Any]]:
        """Gives the least and the greatest label in each run of these groups, if footers tell."""
        return []

    # 4. For a segment that is made of others. By default it stands alone.

    children: Sequence[Member] = ()  # what it is made of directly, which may have children too
    fixed_categories: Mapping[str, pa.Array] = {}  # by field: a list that replaces its children's
    patterns: Sequence[Location] = ()  # the globs that found its members

    def prepare(self, fields: Sequence[str]) -> None:
        """Reads now what all readers of these fields will need, so that each need not."""
        for _, child in self.children:
            child.prepare([field for field in fields if field in child.schema])

    @property
    def unrecoded(self) -> Segment:
        """The same rows as they are before any recoding."""
        return self

    def under_recoding(self, change: Callable[[Segment], Segment]) -> Segment:
        """Applies `change` to `unrecoded`, and recodes the result as this segment is recoded."""
        return change(self)

    # 5. Worked out from the above.

    def read(self, group: int, fields: Sequence[str]) -> Rows:
        return self.reader(fields)(group)

    @property
    def members(self) -> list[Member]:
        """The segments without children that it comes down to; itself, if it has none."""
        if not self.children:
            return [Member(0, self)]
        return [
            Member(first_row + member.first_row, member.segment)
            for first_row, child in self.children
            for member in child.members
        ]

    def fixes(self, field: str) -> bool:
        """Tells whether a field's categories were fixed after storing, so other values are lost."""
        if field in self.fixed_categories:
            return True
        return any(child.fixes(field) for _, child in self.children)

    def runs_of(self, groups: Sequence[int]) -> list[list[int]]:
        """Cuts ascending groups into lists, one for each run."""
        if self.group_runs is None:
            return [[group] for group in groups]
        return [list(run) for _, run in groupby(groups, self.group_runs.__getitem__)]

    @cached_property
    def n_rows(self) -> int:
        return int(self.group_rows.sum())

    @cached_property
    def default_threads(self) -> int:
        """How many threads read it. Decoding bounds local reads, and latency remote ones."""
        return min(available_cores(), 8) if all(f.is_local for f in self.landmarks) else 16

    def all_categories(self, fields: Sequence[str]) -> dict[str, pa.Array]:
        """Lists the categories of each field of codes among these."""
        names = (name for name in fields if has_codes(self.schema[name]))
        return {name: self.categories(name) for name in names}

    def vocabularies(self, fields: Sequence[str]) -> dict[str, pa.Array]:
        """Lists the columns' names of each matrix field among these that has a vocabulary."""
        return {name: self.categories(name) for name in fields if has_vocabulary(self.schema[name])}

    def axis(self, field: str) -> Axis:
        """Describes the columns of the features or of the labels."""
        return self._axis(field, self.side_file)

    def meaning(self, fields: Sequence[str] = ()) -> Meaning:
        """Reads what its numbers stand for, with only these fields' categories, which are long."""
        side_file = cache(self.side_file)
        steps = [*(side_file("earlier_steps") or ()), *(side_file("steps") or ())]
        return Meaning(
            self.name,
            self.schema,
            self._axis(FEATURES, side_file),
            self._axis(LABELS, side_file),
            tuple(map(AppliedStep.of, steps)),
            self.all_categories(fields) | self.vocabularies(fields),
        )

    def _axis(self, field: str, side_file: Callable[[str], Any]) -> Axis:
        if field not in self.schema:
            return Axis(0)
        return Axis.read(field.removesuffix("s"), self.schema.matrix(field).n_columns, side_file)

    def groups_of(self, source_rows: Array) -> Array:
        """Finds the group that holds each of these rows."""
        return np.searchsorted(self._first_positions, self.positions(source_rows), side="right") - 1

    @cached_property
    def _first_positions(self) -> Array:
        first_rows = offsets_of(self.group_rows)[:-1]
        if self.n_rows == self.n_source_rows:
            return first_rows
        return self.row_set.mapped(self.positions).at(first_rows)
