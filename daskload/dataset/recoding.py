"""Turns rows of one meaning into rows of another, by their columns' ids or names.

A `Recoding` does that to rows in memory, and a `Recoded` segment as its rows are read.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core import feature_table
from daskload.core.arrays import Array
from daskload.core.builtin_fields import FEATURES, LABELS, MISSED_LABELS, extra_names, matrix_names
from daskload.core.casting import rounded
from daskload.core.categories import as_known, codes_of, is_placeholder, without_placeholders
from daskload.core.column_moves import MISSED_TYPE, cut, moved, with_labels
from daskload.core.compatibility import (
    READ_AGAIN,
    Difference,
    MismatchError,
    differences,
    is_layer,
    match,
)
from daskload.core.counts import require_same_scale
from daskload.core.digests import checksum, digest
from daskload.core.gather import unpacked
from daskload.core.meaning import Axis, Meaning, is_of_axis
from daskload.core.names import Names
from daskload.core.packed_matrix import PackedMatrix
from daskload.core.rows import Column, Csr, Rows
from daskload.core.schema import (
    CategoryType,
    DenseType,
    FieldType,
    MatrixType,
    Schema,
    SequenceType,
    has_codes,
    has_vocabulary,
)
from daskload.dataset.concatenation import Concatenation
from daskload.dataset.vocabularies import were_found
from daskload.formats.recipe import token_difference
from daskload.storage.segment import Member, Segment

logger = logging.getLogger("daskload")


class Unshared(NamedTuple):
    """How many columns of the features, or of the labels, only one side has."""

    source: str
    target: str
    matrix: str
    n_unseen: int
    n_lacking: int

    def log(self) -> None:
        is_of_features = self.matrix == FEATURES
        if self.n_unseen:
            fate = "dropped" if is_of_features else "left out, and scores count them as missed"
            logger.warning(
                "%s has %s %s(s) that %s lacks. They are %s.",
                *(self.source, f"{self.n_unseen:,}", self.matrix[:-1], self.target, fate),
            )
        if self.n_lacking:
            logger.log(
                logging.WARNING if is_of_features else logging.INFO,  # few rows have every label
                "%s lacks %s of the %s of %s. They are 0.",
                *(self.source, f"{self.n_lacking:,}", self.matrix, self.target),
            )


@dataclass(frozen=True, eq=False)
class Recoding:
    """Moves rows' columns to their places in another meaning, and casts them to its types.

    Categories only get their type here. Whoever reads the rows changes their codes.

    Attributes:
        schema: The source's fields. Those that the target has too are of its types.
        places: For a matrix, where each column goes, or -1. One that is not here keeps its numbers.
            For a vector, where each component comes from.
        missed_columns: Where each label goes if it is missed; None if that is its own number.
    """

    name: str
    schema: Schema
    places: Mapping[str, Array]
    missed_columns: Array | None = None
    unshared: tuple[Unshared, ...] = ()

    @classmethod
    def between(
        cls,
        source: Meaning,
        target: Meaning,
        by_number: Collection[str] = (),
        feature_places: Array | None = None,
    ) -> Recoding:
        """Works out the recoding that gives the source the target's meaning.

        Raises MismatchError if there is none. The matrices in `by_number` give only their columns'
        numbers, and have no stated width. `feature_places` are given if the features have been
        matched already, and nothing else differs.
        """
        if feature_places is None:
            _require_recodable(source, target, by_number)
        unshared = []
        places: dict[str, Array] = {}
        types = dict(source.schema)
        for name in matrix_names(source.schema):
            if name in target.schema:
                types[name] = _matrix_type(types[name], target.schema[name])
                is_given = name == FEATURES and feature_places is not None
                found = feature_places if is_given else _places(source, target, name)
                if found is not None:
                    places[name] = found
                unshared.append(_unshared(source, target, name, found, by_number))
        for name in extra_names(source.schema):
            own = types[name]
            wanted = target.schema.get(name, own)
            if is_layer(source, name) and FEATURES in places:
                places[name] = places[FEATURES]
                width, checksum = target.features.n_columns, target.features.names_checksum
                wanted = replace(wanted, n_columns=width, names_checksum=checksum)  # type: ignore[call-arg]
            if has_vocabulary(own) and name in source.categories and name in target.categories:
                found = _columns_among(source.categories[name], target.categories[name])
                if found is not None:
                    places[name] = found
            if isinstance(own, SequenceType) and isinstance(wanted, SequenceType):
                wanted = replace(wanted, feature_role=own.feature_role)  # a fact about these rows
            origins = _origins(own, wanted)
            if origins is not None:
                places[name] = origins
            types[name] = _matrix_type(own, wanted) if isinstance(own, MatrixType) else wanted

        missed_columns = None
        if LABELS in places and (places[LABELS] < 0).any():
            missed_columns = source.labels.missed_columns()
        is_wider = LABELS in target.schema and source.labels.n_columns > target.labels.n_columns
        if is_wider or missed_columns is not None:
            types[MISSED_LABELS] = MISSED_TYPE
        return cls(source.name, Schema.of(types.items()), places, missed_columns, tuple(unshared))

    def apply(self, rows: Rows) -> Rows:
        """Recodes whichever fields the rows have. With their labels come any missed ones."""
        columns = {
            name: column if name == LABELS else self._column(name, column)
            for name, column in rows.columns.items()
        }
        rows = Rows(rows.ids, columns)
        if LABELS not in columns:
            return rows
        labels = self._column(LABELS, columns[LABELS])
        if MISSED_LABELS not in self.schema:
            return rows.with_column(LABELS, labels)
        assert isinstance(labels, Csr)
        return with_labels(rows, labels, self.places.get(LABELS), self.missed_columns)

    def log(self) -> None:
        for each in self.unshared:
            each.log()

    def _column(self, name: str, column: Column) -> Column:
        type = self.schema[name]
        places = self.places.get(name)
        is_of_indices = isinstance(type, SequenceType) and type.feature_role == "indices"
        if is_of_indices and not getattr(type, "has_categories", False):
            column = known_items(column, self.schema.matrix(FEATURES).n_columns)
        if column.type == type and places is None:
            return column
        try:
            if isinstance(type, DenseType) and places is not None:
                values = np.asarray(column.values).take(places, axis=1)
                column = replace(column, values=values)
            if has_codes(type):
                return replace(column, type=type)
            column = rounded(column, type)
        except ValueError:
            raise MismatchError(
                f"{self.name}: {name!r} holds a value that a {type} cannot hold, and the other "
                "dataset has that type. Correct the value; or save the column with a wider type, "
                "such as floats, in the other's source, and convert that again."
            ) from None
        if not isinstance(column, Csr):
            return column
        assert isinstance(type, MatrixType)
        return cut(column, type) if places is None else moved(column, places, type)


class _Recodes(Concatenation):
    """A concatenation of one child, whose columns are moved as its categories are recoded."""

    _recoding: Recoding

    def mapped(self, group: int, fields: Sequence[str]) -> dict[str, PackedMatrix] | None:
        if any(self._has_moving_entries(name) for name in fields):
            return None
        return super().mapped(group, fields)

    def held(self, number: int, fields: Sequence[str]) -> list[str]:
        """Adds the labels where missed labels are wanted, since those come from them."""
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
        """Tells whether entries change their column or are dropped, which the gather cannot do."""
        wanted = self._recoding.schema
        if field in self._recoding.places:
            return True
        if field in (LABELS, MISSED_LABELS) and MISSED_LABELS in wanted:
            return True
        own = self.children[0].segment.schema[field]
        return isinstance(own, MatrixType) and own.n_columns > wanted.matrix(field).n_columns


class Recoded(_Recodes):
    """A segment whose rows are recoded as they are read: what `Dataset.like` gives."""

    def __init__(self, source: Segment, target: Meaning, recoding: Recoding | None = None) -> None:
        self.source = source
        self._target = target
        self._recoding = recoding or Recoding.between(_meaning_beside(source, target), target)
        schema = self._recoding.schema
        fixed = {}
        for name, strings in target.categories.items():
            if name not in source.schema or not has_codes(schema[name]):
                continue
            if source.schema[name] != schema[name] or not strings.equals(source.categories(name)):
                fixed[name] = strings
        super().__init__([Member(0, source)], schema, fixed, source.name, source.patterns)
        self._side_files = target.side_files(source.schema)
        self._vocabularies = {
            name: target.categories[name]
            for name, type in schema
            if has_vocabulary(type) and name in target.categories
        }

    @property
    def unrecoded(self) -> Segment:
        return self.source.unrecoded

    def under_recoding(self, change: Callable[[Segment], Segment]) -> Segment:
        source = self.source.under_recoding(change)
        return self if source is self.source else Recoded(source, self._target)

    def log(self) -> None:
        """Tells how many features, labels and categories the target does not share."""
        self._recoding.log()
        for name, strings in self.fixed_categories.items():
            own = without_placeholders(self._categories_of_children(name)[0])
            if n_unseen := np.count_nonzero(codes_of(own, strings) < 0):
                logger.warning(
                    "%s has %s value(s) of %r that %s lacks. They get the code -1.",
                    *(self.name, f"{n_unseen:,}", name, self._target.name),
                )
        for name in self._vocabularies.keys() & self._recoding.places.keys():
            is_unseen = (self._recoding.places[name] < 0) & ~is_placeholder(
                self.source.categories(name)
            )
            if is_unseen.any():
                logger.warning(
                    "%s has %s value(s) of %r that %s lacks. They are dropped.",
                    *(self.name, f"{np.count_nonzero(is_unseen):,}", name, self._target.name),
                )

    @cached_property
    def id(self) -> str:  # type: ignore[override]
        facts = [self.source.id, self.schema, sorted(self.side_digests.items())]
        lists = {**self.fixed_categories, **self._vocabularies}
        facts += [(name, Names(lists[name]).checksum) for name in sorted(lists)]
        return digest(repr(facts))

    @property
    def fingerprint(self) -> tuple[str, str]:
        """The rows and their order are the source's, so its checkpoints hold."""
        return self.source.fingerprint

    def n_items(self, field: str, groups: Sequence[int]) -> int:
        return sum(self.source.n_items(name, groups) for name in self.held(0, [field]))

    def categories(self, field: str) -> pa.Array:
        return (
            self._vocabularies[field] if field in self._vocabularies else super().categories(field)
        )

    def categories_digest(self, field: str) -> int | None:
        return None if field in self._vocabularies else super().categories_digest(field)

    def narrowed(self, groups: Iterable[int], fields: Sequence[str]) -> Concatenation:
        return _Narrowed(super().narrowed(groups, fields), self._recoding)

    def side_file(self, subject: str) -> Any:
        if self._is_replaced(subject):
            return self._side_files.get(subject)
        return self.source.side_file(subject)

    @cached_property
    def side_digests(self) -> Mapping[str, int]:
        kept = {s: crc for s, crc in self.source.side_digests.items() if not self._is_replaced(s)}
        return kept | {subject: checksum(content) for subject, content in self._side_files.items()}

    @property
    def recipe(self) -> Mapping[str, Any]:
        return self._target.recipe

    def feature_table(self) -> pa.Table | None:
        table = self.source.feature_table()
        places = self._recoding.places.get(FEATURES)
        if table is None or places is None:
            return table
        return feature_table.moved(table, places, self.schema.matrix(FEATURES).n_columns)

    def _categories_of_children(self, field: str) -> list[pa.Array]:
        own = self.source.categories(field)
        type = self.source.schema[field]
        wanted = self.schema[field]
        if field not in self.fixed_categories or not isinstance(type, CategoryType):
            return [own]
        assert isinstance(wanted, CategoryType)
        return [as_known(own, type.folder, wanted, self.fixed_categories[field])]

    def _is_replaced(self, subject: str) -> bool:
        """Tells whether this side file comes from the target, and not from the source."""
        matrices = (name for name in matrix_names(self.schema) if name in self._target.schema)
        return any(is_of_axis(subject, name) for name in matrices)


class Aligned(Recoded):
    """A segment whose features are moved to given places: a member of `concat(align=)`."""

    def __init__(self, source: Segment, features: Axis, places: Array) -> None:
        self._features, self._feature_places = features, places
        own = source.meaning()
        type = own.schema.matrix(FEATURES)
        type = replace(type, n_columns=features.n_columns, names_checksum=None)
        # With "align", a table that is read like this one may lack some features.
        recipe = {**source.recipe, "align": True} if source.recipe else {}
        schema = Schema.of([*own.schema, (FEATURES, type)])
        target = replace(own, schema=schema, features=features, recipe=recipe)
        super().__init__(source, target, Recoding.between(own, target, feature_places=places))

    def under_recoding(self, change: Callable[[Segment], Segment]) -> Segment:
        source = self.source.under_recoding(change)
        return (
            self if source is self.source else Aligned(source, self._features, self._feature_places)
        )


class _Narrowed(_Recodes):
    """A recoded segment as a task gets it, without the long lists of names."""

    def __init__(self, plain: Concatenation, recoding: Recoding) -> None:
        super().__init__(plain.children, plain.schema, {}, plain.name)
        self._unions = plain._unions
        self._recoding = recoding


def known_items(items: Column, n_features: int) -> Column:
    """Gives -1 to the integer items of a log that are no feature, as an unseen string has."""
    values = np.asarray(items.values)
    return replace(items, values=np.where(values < n_features, values, -1))


def require_half(source_name: str, target: Meaning, source: Axis, n_shared: int) -> None:
    """Refuses a source with under half of the features: it is likely wrong, or named otherwise."""
    n_wanted = target.features.n_columns
    if 2 * n_shared >= n_wanted:
        return
    cure = "Check that it is the right source, and whether it needs transpose=."
    if source.names and target.features.names:
        cure = (
            f"Its first is {source.names[0]!r}, and the other's is {target.features.names[0]!r}. "
            "Name them alike, as with feature_names=. If it truly lacks the rest, convert it with "
            "align= the training dataset's feature_names, and use dataset.like(other) on that."
        )
    raise MismatchError(
        f"{source_name} has only {n_shared:,} of the {n_wanted:,} features of {target.name}, and "
        f"it takes half of them to be read like it. {cure}"
    )


def _meaning_beside(source: Segment, target: Meaning) -> Meaning:
    """Reads a segment's meaning, with the vocabularies of the fields that the target has too."""
    fields = [
        name for name, type in source.schema if has_vocabulary(type) and name in target.schema
    ]
    return replace(source.meaning(fields), recipe=source.recipe)


def _require_recodable(source: Meaning, target: Meaning, by_number: Collection[str]) -> None:
    require_same_scale({source.name: source.recipe, target.name: target.recipe})
    for field in source.schema.names:
        if text := token_difference(target.recipe, source.recipe, field):
            keyword = "columns" if field == FEATURES else "fields"
            cure = f"{READ_AGAIN}. If you give {keyword}= too, keep the form of "
            cure += f"{target.recipe[keyword]!r:.400}, and change only the columns' names"
            raise Difference(text, cure).error(source.name, target.name)
    labels = source.labels.names
    are_found = were_found(source.recipe, LABELS)
    if labels and are_found and LABELS in target.schema and not target.labels.names:
        raise MismatchError(
            f"The labels of {source.name} are text, such as {labels[0]!r}, and those of "
            f"{target.name} have no names. Convert that one with label_names=, and read like it."
        )
    for matrix in by_number:
        if not target.axis(matrix).is_mixed:
            source = source.with_axis(matrix, target.axis(matrix))
    for difference in differences(target, replace(source, categories={})):
        if not difference.is_recodable:
            raise difference.error(source.name, target.name)


def _places(source: Meaning, target: Meaning, matrix: str) -> Array | None:
    """Finds where each column of a matrix goes, or -1. None if every one keeps its number."""
    ours, theirs = source.axis(matrix), target.axis(matrix)
    if ours is theirs or not (ours.names and theirs.names):
        return None
    is_vocabulary = matrix == FEATURES and were_found(source.recipe, matrix)
    if is_vocabulary and ours.names == theirs.names:
        return None
    if is_vocabulary and Names.of(ours.names).are_distinct:  # so the target's list is not walked
        return codes_of(ours.keys[-1], theirs.keys[-1]).astype(np.int32)
    places, _ = match(source.name, ours, theirs)
    if matrix == FEATURES and not is_vocabulary:  # a small file has few of the words
        require_half(source.name, target, ours, int(np.count_nonzero(places >= 0)))
    is_in_place = np.array_equal(places, np.arange(len(places))) and len(places) == theirs.n_listed
    return None if is_in_place else places


def _columns_among(own: pa.Array, wanted: pa.Array) -> Array | None:
    """Finds where each column of a field's vocabulary goes, or -1. None if all stay."""
    if own is wanted or own.equals(wanted[: len(own)]):
        return None
    return codes_of(own, wanted).astype(np.int32)


def _unshared(
    source: Meaning, target: Meaning, matrix: str, places: Array | None, by_number: Collection[str]
) -> Unshared:
    n_own, n_wanted = source.axis(matrix).n_columns, target.axis(matrix).n_columns
    n_shared = min(n_own, n_wanted) if places is None else int(np.count_nonzero(places >= 0))
    lists_all = matrix not in by_number and not (
        matrix == FEATURES and were_found(source.recipe, matrix)
    )
    n_lacking = n_wanted - n_shared if lists_all else 0
    return Unshared(source.name, target.name, matrix, n_own - n_shared, n_lacking)


def _origins(own: FieldType, wanted: FieldType) -> Array | None:
    """Finds where each of a vector's wanted components lies now; None if they are in place."""
    if not (isinstance(own, DenseType) and isinstance(wanted, DenseType)):
        return None
    if not (own.components and wanted.components) or own.components == wanted.components:
        return None
    numbers = {name: number for number, name in enumerate(own.components)}
    return np.array([numbers[name] for name in wanted.components], np.int64)


def _matrix_type(own: Any, wanted: Any) -> MatrixType:
    """Takes the wanted type, except for `has_values`, which is a matter of storage only."""
    type: MatrixType = replace(wanted, has_values=own.has_values)
    return type
