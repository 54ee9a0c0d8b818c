"""A segment whose rows are recoded as they are read: what `Dataset.like` gives."""

from __future__ import annotations

import copy
import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.segments.axis import is_of_axis
from daskload.segments.builtin import FEATURES, LABELS, MISSED_LABELS, matrix_names
from daskload.segments.concatenation import Concatenation
from daskload.segments.interface import Member, Segment
from daskload.segments.meaning import Meaning
from daskload.segments.recoding import Recoding
from daskload.segments.stored.manifest import checksum
from daskload.table import feature_table
from daskload.table.categories import codes_of
from daskload.table.file_names import as_known
from daskload.table.gather import unpacked
from daskload.table.left_out import without_placeholders
from daskload.table.packed import PackedMatrix
from daskload.table.rows import Rows
from daskload.table.schema import CategoryType, MatrixType


class _Recodes(Concatenation):
    """A concatenation of one part, whose columns move as its categories do."""

    _recoding: Recoding

    def mapped(self, group: int, fields: Sequence[str]) -> dict[str, PackedMatrix] | None:
        if any(self._has_moving_entries(name) for name in fields):
            return None
        return super().mapped(group, fields)

    def held(self, number: int, fields: Sequence[str]) -> list[str]:
        """Missed labels come from the labels."""
        needed = [*fields, LABELS] if MISSED_LABELS in fields and LABELS not in fields else fields
        return super().held(number, needed)

    def adapted(self, number: int, rows: Rows, fields: Sequence[str]) -> Rows:
        for name, column in rows.columns.items():
            if isinstance(column, PackedMatrix):
                type = self._recoding.schema.matrix(name)
                if column.can_pass_as(type) and not self._has_moving_entries(name):
                    rows = rows.with_column(name, replace(column, type=type))
                else:
                    rows = rows.with_column(name, unpacked(column, len(rows)))
        return super().adapted(number, self._recoding.apply(rows), fields)

    def _has_moving_entries(self, field: str) -> bool:
        """Whether some go to other columns or are dropped, which the gather cannot do."""
        wanted = self._recoding.schema
        if field in self._recoding.places:
            return True
        if field in (LABELS, MISSED_LABELS) and MISSED_LABELS in wanted:
            return True
        own = self.parts[0].segment.schema[field]
        return isinstance(own, MatrixType) and own.n_columns > wanted.matrix(field).n_columns


class _Narrowed(_Recodes):
    """What a task needs of a recoded segment, which is none of the names."""

    def __init__(self, plain: Concatenation, recoding: Recoding) -> None:
        super().__init__(plain.parts, plain.schema, {}, plain.name)
        self._unions, self._recoding = plain._unions, recoding


class Recoded(_Recodes):
    def __init__(self, source: Segment, target: Meaning, recoding: Recoding | None = None) -> None:
        self.source, self._target = source, target
        self._recoding = recoding or Recoding.between(
            replace(source.meaning(), recipe=source.recipe), target
        )
        schema, fixed = self._recoding.schema, {}
        for name, strings in target.categories.items():
            if name not in source.schema:
                continue
            if source.schema[name] != schema[name] or not strings.equals(source.categories(name)):
                fixed[name] = strings
        super().__init__([Member(0, source)], schema, fixed, source.name, source.patterns)
        self._side_files = target.side_files(source.schema)

    def over(self, source: Segment) -> Recoded:
        """The same recoding of a newer version of the source, which may have more fields."""
        return self if source is self.source else Recoded(source, self._target)

    def log(self) -> None:
        """Tells how many features, labels and categories the target does not share."""
        self._recoding.log()
        for name, strings in self.fixed.items():
            own = without_placeholders(self._categories_of_parts(name)[0])
            if n_unseen := np.count_nonzero(codes_of(own, strings) < 0):
                logging.getLogger("daskload").warning(
                    "%s has %s value(s) of %r that %s lacks. They get the code -1.",
                    *(self.name, f"{n_unseen:,}", name, self._target.name),
                )

    @cached_property
    def id(self) -> str:  # type: ignore[override]
        facts = [self.source.id, self.schema, sorted(self.side_digests.items())]
        facts += [(name, strings.to_pylist()) for name, strings in sorted(self.fixed.items())]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    @property
    def fingerprint(self) -> tuple[str, str]:
        """The rows and their order are the source's, so its checkpoints hold."""
        return self.source.fingerprint

    def n_items(self, field: str, groups: Sequence[int]) -> int:
        return sum(self.source.n_items(name, groups) for name in self.held(0, [field]))

    def narrowed(self, groups: Iterable[int], fields: Sequence[str]) -> Concatenation:
        return _Narrowed(super().narrowed(groups, fields), self._recoding)

    def side_file(self, subject: str) -> Any:
        if self._is_replaced(subject):
            return copy.copy(self._side_files.get(subject))  # the caller may change it
        return self.source.side_file(subject)

    @cached_property
    def side_digests(self) -> Mapping[str, int]:
        kept = {s: crc for s, crc in self.source.side_digests.items() if not self._is_replaced(s)}
        return kept | {subject: checksum(content) for subject, content in self._side_files.items()}

    @property
    def recipe(self) -> Mapping[str, Any]:
        return self._target.recipe

    def feature_table(self) -> pa.Table | None:
        table, places = self.source.feature_table(), self._recoding.places.get(FEATURES)
        if table is None or places is None:
            return table
        return feature_table.moved(table, places, self.schema.matrix(FEATURES).n_columns)

    def _categories_of_parts(self, field: str) -> list[pa.Array]:
        own, type = self.source.categories(field), self.source.schema[field]
        wanted = self.schema[field]
        assert isinstance(type, CategoryType)
        assert isinstance(wanted, CategoryType)
        if field not in self.fixed:
            return [own]
        return [as_known(own, type.folder, wanted, self.fixed[field])]

    def _is_replaced(self, subject: str) -> bool:
        matrices = (name for name in matrix_names(self.schema) if name in self._target.schema)
        return any(is_of_axis(subject, name) for name in matrices)
