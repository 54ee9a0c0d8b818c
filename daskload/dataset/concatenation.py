"""Joins segments one after another, as one. Their row ids and their row groups run on.

A member's rows are adapted as they are read: its matrices get the common width, its numbers the
common dtype, its categories the common codes, and its words the common columns. A field that it
lacks is null. `common_schema.py` checks that members fit, and works out those common types.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, offsets_of
from daskload.core.casting import cast
from daskload.core.categories import Union, distinct_files
from daskload.core.column_moves import moved
from daskload.core.digests import digest
from daskload.core.errors import DatasetError
from daskload.core.feature_table import agreeing_columns
from daskload.core.gather import unpacked
from daskload.core.names import Names
from daskload.core.packed_matrix import PackedMatrix
from daskload.core.row_set import RowSet
from daskload.core.rows import Column, Csr, Rows
from daskload.core.schema import CategoryType, MatrixType, Schema, has_codes
from daskload.core.threads import in_parallel
from daskload.dataset.vocabularies import NAMES_SUBJECTS, UnitedVocabulary
from daskload.storage.location import Location
from daskload.storage.segment import Bounds, Member, Reader, Segment

PARALLEL_MEMBERS = 32


class Concatenation(Segment):
    """A segment made of others. A `number` in its methods is a child's place, from 0."""

    def __init__(
        self,
        children: Sequence[Member],
        schema: Schema,
        categories: Mapping[str, pa.Array],
        name: str,
        patterns: Sequence[Location] = (),
        united: Mapping[str, UnitedVocabulary] | None = None,
    ) -> None:
        """`children` may be concatenations themselves. `categories` are those the user fixed.

        `united` has the matrices whose vocabularies differ among the children.
        """
        self.united_vocabularies = united or {}
        self.children = children
        self.schema = schema
        self.fixed_categories = categories
        self.name = name
        self.patterns = patterns
        self._segments = segments = [child.segment for child in children]
        self._first_rows = np.array([child.first_row for child in children], np.int64)
        self.n_source_rows = children[-1].first_row + segments[-1].n_source_rows
        self.group_rows = np.concatenate([segment.group_rows for segment in segments])
        self.group_bytes = np.concatenate([segment.group_bytes for segment in segments])
        self._first_groups = offsets_of([len(segment.group_rows) for segment in segments]).tolist()
        longest = [s.longest_rows for s in segments if s.longest_rows is not None]
        self.longest_rows = np.concatenate(longest) if len(longest) == len(children) else None
        self.is_shuffled = all(segment.is_shuffled for segment in segments)
        self.group_runs = joined_runs([(len(s.group_rows), s.group_runs) for s in segments])
        self.reader_bytes = max(segment.reader_bytes for segment in segments)
        counts = [segment.n_groups for segment in segments if segment.n_groups is not None]
        if counts and len({segment.group_field for segment in segments}) == 1:
            self.group_field = segments[0].group_field
            self.n_groups = np.concatenate(counts)
        self._unions: dict[str, Union] = {}
        self._digests: dict[str, int | None] = {}

    @cached_property
    def id(self) -> str:  # type: ignore[override]
        fixed = sorted((name, each.to_pylist()) for name, each in self.fixed_categories.items())
        return digest(repr([[segment.id for segment in self._segments], fixed]))

    @property
    def folders(self) -> list[Location]:
        return [folder for segment in self._segments for folder in segment.folders]

    def reader(self, fields: Sequence[str], *, packed: bool = False) -> Reader:
        @lru_cache(1)
        def reader_of(number: int) -> Reader:
            return self._segments[number].reader(self.held(number, fields), packed=packed)

        def read(group: int) -> Rows:
            number, inner = self._locate(group)
            return self._as_own(number, reader_of(number)(inner), fields)

        return read

    def mapped(self, group: int, fields: Sequence[str]) -> dict[str, PackedMatrix] | None:
        number, inner = self._locate(group)
        is_held = len(self.held(number, fields)) == len(fields)
        if not is_held or any(self._places(number, field) is not None for field in fields):
            return None
        matrices = self._segments[number].mapped(inner, fields)
        if matrices is None:
            return None
        types = {name: self.schema.matrix(name) for name in fields}
        if not all(matrices[name].can_pass_as(type) for name, type in types.items()):
            return None
        return {name: replace(matrices[name], type=type) for name, type in types.items()}

    def pick(self, group: int, places: Array, ids: Array, fields: Sequence[str]) -> Rows | None:
        number, inner = self._locate(group)
        first_row, segment = self.children[number]
        rows = segment.pick(inner, places, ids - first_row, self.held(number, fields))
        return None if rows is None else self._as_own(number, rows, fields)

    def stored_bytes(self, group: int, fields: Sequence[str]) -> int:
        number, inner = self._locate(group)
        return self._segments[number].stored_bytes(inner, self.held(number, fields))

    def row_bytes(self, group: int) -> tuple[Array, Array]:
        number, inner = self._locate(group)
        ids, sizes = self._segments[number].row_bytes(inner)
        return ids + self._first_rows[number], sizes

    def group_sizes(self, row_group: int) -> Array:
        number, inner = self._locate(row_group)
        return self._segments[number].group_sizes(inner)

    def n_items(self, field: str, groups: Sequence[int]) -> int:
        return sum(
            self._segments[number].n_items(field, some)
            for number, some in self._groups_by_child(groups).items()
            if field in self._segments[number].schema
        )

    def bounds(self, field: str) -> list[Bounds | None]:
        """Passes on each member's bounds, unless its values are changed on their way."""
        found: list[Bounds | None] = []
        for segment in self._segments:
            is_same = field in segment.schema and segment.schema[field] == self.schema[field]
            is_known = is_same and field not in self.fixed_categories
            found += segment.bounds(field) if is_known else [None] * len(segment.group_rows)
        return found

    def added_bytes(self, fields: Sequence[str]) -> Array:
        numbered = enumerate(self._segments)
        return np.concatenate([each.added_bytes(self.held(n, fields)) for n, each in numbered])

    def version_of(self, fields: Sequence[str]) -> str:
        versions = [each.version_of(self.held(n, fields)) for n, each in enumerate(self._segments)]
        return f"+{digest(repr(versions))}" if any(versions) else ""

    def categories(self, field: str) -> pa.Array:
        if field in self.united_vocabularies:
            return self.united_vocabularies[field].names.strings
        if isinstance(self.schema[field], MatrixType) or self._keeps_codes(field):
            return next(each for each in self._segments if field in each.schema).categories(field)
        return self._union(field).categories

    def categories_digest(self, field: str) -> int | None:
        if field not in self._digests:
            type = self.schema[field]
            names_files = isinstance(type, CategoryType) and type.names_files
            digests = {
                s.categories_digest(field) if field in s.schema else None for s in self._segments
            }
            is_shared = len(digests) == 1 and not names_files and field not in self.fixed_categories
            self._digests[field] = digests.pop() if is_shared else None
        return self._digests[field]

    def prepare(self, fields: Sequence[str]) -> None:
        super().prepare(fields)
        for field in fields:
            if has_codes(self.schema[field]) and not self._keeps_codes(field):
                self._union(field)

    def narrowed(self, groups: Iterable[int], fields: Sequence[str]) -> Concatenation:
        inner = self._groups_by_child(groups)
        children = [
            Member(
                self.children[number].first_row,
                self._segments[number].narrowed(some, self.held(number, fields)),
            )
            for number, some in inner.items()
        ]
        united = {  # a task needs no names
            field: UnitedVocabulary(Names.of([]), [each.places[number] for number in inner])
            for field, each in self.united_vocabularies.items()
            if field in fields
        }
        narrowed = Concatenation(children, self.schema.only(fields), {}, self.name, united=united)
        for field, type in narrowed.schema:
            if has_codes(type) and not self._keeps_codes(field):
                categories, codes = self._union(field)
                narrowed._unions[field] = Union(categories, [codes[number] for number in inner])
        return narrowed

    def side_file(self, subject: str) -> Any:
        """Reads it from the child that knows most. They agree, except that some may lack names."""
        if subject in self._united_names:
            return self._united_names[subject]
        kind = "label" if "label" in subject else "feature"
        telling = max(
            self._segments,
            key=lambda s: [f"{kind}_{what}" in s.side_digests for what in ("names", "ids")],
        )
        return telling.side_file(subject)

    @cached_property
    def side_digests(self) -> Mapping[str, int]:
        digests = {s: crc for each in self._segments[::-1] for s, crc in each.side_digests.items()}
        return digests | {subject: names.checksum for subject, names in self._united_names.items()}

    @property
    def _united_names(self) -> dict[str, Names]:
        """The side files that take the place of the children's."""
        united = self.united_vocabularies
        return {subject: united[m].names for m, subject in NAMES_SUBJECTS.items() if m in united}

    @property
    def recipe(self) -> Mapping[str, Any]:
        """That of the first member that has one.

        If studies keep their counts in different places, none is taken for that of the next.
        """
        first, *others = [segment.recipe for segment in self._segments if segment.recipe] or [{}]
        if first.get("format") not in ("anndata", "10x"):
            return first
        is_shared = all(other.get("columns") == first.get("columns") for other in others)
        recipe = {key: value for key, value in first.items() if is_shared or key != "columns"}
        has_counts = any(other.get("counts") is True for other in others)
        return recipe | ({"counts": True} if has_counts else {})

    def feature_table(self) -> pa.Table | None:
        distinct = {s.side_digests.get("feature_table"): s for s in self._segments}.values()
        tables = in_parallel(methodcaller("feature_table"), distinct, PARALLEL_MEMBERS)
        return agreeing_columns([table for table in tables if table is not None])

    def positions(self, source_rows: Array) -> Array:
        positions = np.empty(len(source_rows), np.int64)
        for (first_row, segment), places in self._by_child(source_rows):
            positions[places] = first_row + segment.positions(source_rows[places] - first_row)
        return positions

    @cached_property
    def row_set(self) -> RowSet:
        if self.n_rows == self.n_source_rows:
            return RowSet.everything(self.n_source_rows)
        return RowSet.joined([segment.row_set for segment in self._segments])

    @property
    def fingerprint(self) -> tuple[str, str]:
        digests = ",".join(member.segment.fingerprint[1] for member in self.members)
        return f"{self.n_rows} rows in {len(self.members)} member(s)", digests

    @property
    def n_file_bytes(self) -> int:
        return sum(segment.n_file_bytes for segment in self._segments)

    @property
    def landmarks(self) -> list[Location]:
        return [file for segment in self._segments for file in segment.landmarks]

    def _locate(self, group: int) -> tuple[int, int]:
        """Finds a group's child, and the group's number within that child."""
        number = bisect_right(self._first_groups, group) - 1
        return number, int(group - self._first_groups[number])

    def _groups_by_child(self, groups: Iterable[int]) -> dict[int, list[int]]:
        inner: dict[int, list[int]] = {}
        for number, group in map(self._locate, groups):
            inner.setdefault(number, []).append(group)
        return inner

    def _by_child(self, source_rows: Array) -> Iterator[tuple[Member, Array]]:
        """Yields each child that holds any of these rows, with their places in the array."""
        numbers = np.searchsorted(self._first_rows, source_rows, "right") - 1
        order = np.argsort(numbers, kind="stable")
        cuts = offsets_of(np.bincount(numbers))
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            yield self.children[number], order[cuts[number] : cuts[number + 1]]

    def held(self, number: int, fields: Sequence[str]) -> list[str]:
        """Lists those of the fields that a child has."""
        schema = self._segments[number].schema
        return [field for field in fields if field in schema]

    def _as_own(self, number: int, rows: Rows, fields: Sequence[str]) -> Rows:
        """Gives a child's rows their ids, types and codes in the concatenation."""
        return Rows(
            rows.ids + self.children[number].first_row, self.adapted(number, rows, fields).columns
        )

    def adapted(self, number: int, rows: Rows, fields: Sequence[str]) -> Rows:
        """Gives a child's rows these fields, in the common types and codes. Their ids stay."""
        columns = {
            name: self._adapted_column(number, name, rows.columns[name], len(rows))
            if name in rows.columns
            else Column.of_nulls(self.schema[name], len(rows))
            for name in fields
        }
        return Rows(rows.ids, columns)

    def _adapted_column(self, number: int, field: str, column: Column, n_rows: int) -> Column:
        type = self.schema[field]
        if has_codes(type):
            if self._keeps_codes(field):
                return replace(column, type=type)
            codes = self._union(field).codes[number][column.values]
            return Column(type, column.offsets, None, codes)
        places = self._places(number, field)
        if isinstance(column, PackedMatrix) and isinstance(type, MatrixType):
            if places is None and column.can_pass_as(type):
                return replace(column, type=type)
            column = unpacked(column, n_rows)
        try:
            column = cast(column, type)
        except ValueError:
            raise DatasetError(
                f"The field {field!r} is a {column.type} in {self._segments[number].name}, and has "
                f"a value that would change in the members' common type, a {type}. Store it with "
                "one type in all of them."
            ) from None
        if places is None:
            return column
        assert isinstance(column, Csr)
        return moved(column, places, column.type)

    def _places(self, number: int, field: str) -> Array | None:
        """Gives where a child's columns of a matrix go; None if they keep their numbers."""
        united = self.united_vocabularies.get(field)
        return None if united is None else united.places[number]

    def _keeps_codes(self, field: str) -> bool:
        """Tells whether all children have the same categories, which then need not be read."""
        return field not in self._unions and self.categories_digest(field) is not None

    def _union(self, field: str) -> Union:
        """Unites the children's categories of a field, and maps each one's codes to the result."""
        if field not in self._unions:
            lists = self._categories_of_children(field)
            self._unions[field] = Union.of(lists, self.fixed_categories.get(field))
        return self._unions[field]

    def _categories_of_children(self, field: str) -> list[pa.Array]:
        def read(segment: Segment) -> pa.Array:
            is_held = field in segment.schema
            return segment.categories(field) if is_held else pa.nulls(0, pa.large_string())

        lists = list(in_parallel(read, self._segments, PARALLEL_MEMBERS))
        type = self.schema[field]
        if not (isinstance(type, CategoryType) and type.names_files):
            return lists
        types = [segment.schema.get(field, type) for segment in self._segments]
        return distinct_files(field, lists, types, [segment.id for segment in self._segments])


def joined_runs(segments: Sequence[tuple[int, Array | None]]) -> Array | None:
    """Joins the `group_runs` of several segments, each given with its number of groups."""
    if all(runs is None for _, runs in segments):
        return None
    firsts = offsets_of([n_groups for n_groups, _ in segments])
    numbers = [np.arange(n_groups) if runs is None else runs for n_groups, runs in segments]
    return np.concatenate([first + runs for first, runs in zip(firsts, numbers, strict=False)])
