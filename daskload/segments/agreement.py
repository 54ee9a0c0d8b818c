"""Whether segments mean the same, and the schema that they then have in common."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.segments.builtin import FEATURES, LABELS, RESERVED_NAMES, ROW_NAME
from daskload.segments.concatenation import PARALLEL_MEMBERS, Concatenation
from daskload.segments.interface import Member, Segment
from daskload.segments.lineage import Lineage, for_every_column
from daskload.storage.location import Location
from daskload.support.arrays import offsets_of
from daskload.support.errors import DatasetError
from daskload.support.threads import in_parallel
from daskload.table.casting import common_type
from daskload.table.categories import Union, codes_of
from daskload.table.schema import CategoryType, DenseType, FieldType, MatrixType, Schema

_CHANGE_NO_COLUMN = ("DropRows", "RowSums")
_NOT_OF_COLUMNS = ("rows", "categories", "feature_table", "provenance")  # side files
_SAME_STEPS = "Concatenate the datasets first and transform the whole, or give both one's .steps."
_SAME_NAMES = {
    FEATURES: "Convert both with the same align=[names]; or, from tables, the same columns=.",
    LABELS: "Convert both with the same label_names=.",
}


logger = logging.getLogger("daskload")


class MismatchError(DatasetError, ValueError):
    """`mix` raises a ValueError for the same causes."""


def concatenated(
    segments: Sequence[Segment],
    categories: Mapping[str, pa.Array],
    name: str | None = None,
    patterns: Sequence[Location] = (),
) -> Concatenation:
    patterns = [*patterns, *(pattern for segment in segments for pattern in segment.patterns)]
    segments = [part for segment in segments for part in _flattened(segment, categories)]
    names = [n for n in segments[0].schema.names if all(n in s.schema for s in segments)]
    if LABELS not in names and any(LABELS in segment.schema for segment in segments):
        bare = next(segment for segment in segments if LABELS not in segment.schema)
        logger.warning("%s has no labels, so the concatenation has none.", bare.name)
    _require_same_meaning(segments, [name for name in (FEATURES, LABELS) if name in names])
    if LABELS in names:
        _refuse_one_label_beside_two(segments)
    schema = Schema.of((name, _common_type(segments, name, name in categories)) for name in names)
    known = [name for name, type in schema if isinstance(type, CategoryType)]
    if unknown := [name for name in categories if name not in known]:
        raise ValueError(
            f"categories names {unknown[0]!r}, which is not a category field of every dataset. "
            f"Choose from {known}."
        )
    first_rows = offsets_of([segment.n_source_rows for segment in segments]).tolist()
    name = name or segments[0].name + f" and {len(segments) - 1:,} more" * (len(segments) > 1)
    return Concatenation(
        list(map(Member, first_rows, segments)), schema, categories, name, patterns
    )


def _flattened(segment: Segment, fixed: Mapping[str, pa.Array]) -> list[Segment]:
    """The parts that stand for `segment` in a concatenation with these fixed categories.

    Otherwise one that grows by a day at a time would nest ever deeper.
    """
    if not isinstance(segment, Concatenation) or not segment.fixed.keys() <= fixed.keys():
        return [segment]
    parts = [inner for part in segment.parts for inner in _flattened(part.segment, fixed)]
    # A value that the inner list has made -1 must stay so, where the outer list has it.
    narrower = {
        field: strings
        for field, strings in segment.fixed.items()
        if (codes_of(fixed[field], strings) < 0).any()
    }
    return [_limited(part, narrower) for part in parts] if narrower else parts


def _limited(segment: Segment, fixed: Mapping[str, pa.Array]) -> Segment:
    """The segment without the categories that are not in these lists."""
    if not isinstance(segment, Concatenation):
        return Concatenation([Member(0, segment)], segment.schema, fixed, segment.name)
    both = {**fixed}
    for field, strings in segment.fixed.items():
        both[field] = strings.filter(codes_of(strings, fixed.get(field, strings)) >= 0)
    return Concatenation(segment.parts, segment.schema, both, segment.name)


def with_every_field(segment: Segment) -> Segment:
    """The same rows, also with the fields that only some members have. Those are null elsewhere.

    A copy is made of this, so that it loses nothing.
    """
    if not isinstance(segment, Concatenation):
        return segment
    parts = [Member(first_row, with_every_field(part)) for first_row, part in segment.parts]
    types = dict(segment.schema)
    for field in dict.fromkeys(name for _, part in parts for name in part.schema.names):
        if field not in types:
            types[field] = _common_type([part for _, part in parts if field in part.schema], field)
            _require_a_null(segment, field, types[field])
    schema = Schema.of(sorted(types.items(), key=lambda field: field[0] == ROW_NAME))
    return Concatenation(parts, schema, segment.fixed, segment.name, segment.patterns)


def _require_a_null(whole: Segment, field: str, type: FieldType) -> None:
    holder = next(member for _, member in whole.members if field in member.schema)
    bare = next(member for _, member in whole.members if field not in member.schema)
    if field == LABELS:
        raise MismatchError(
            f"{bare.name} has no labels, so a copy would lose those of {holder.name}. Convert it "
            "with its labels, or write the members that have none apart."
        )
    if isinstance(type, DenseType) and np.dtype(type.value_dtype).kind != "f":
        raise MismatchError(
            f"{bare.name} lacks the field {field!r}, and a {type} has no null, so a copy would "
            f"lose that field of {holder.name}. Give it to every member with daskload.add_fields."
        )


def with_members(segment: Segment, members: Iterator[Segment]) -> Segment:
    """The same rows, from newer versions of its members."""
    if not isinstance(segment, Concatenation):
        return next(members)
    parts = [with_members(part.segment, members) for part in segment.parts]
    fixed = {
        field: strings
        for field, strings in segment.fixed.items()
        if all(isinstance(part.schema[field], CategoryType) for part in parts)
    }
    return concatenated(parts, fixed, segment.name, segment.patterns)


def _refuse_one_label_beside_two(segments: Sequence[Segment]) -> None:
    by_width = {segment.schema.matrix(LABELS).n_columns: segment for segment in segments}
    if by_width.keys() == {1, 2}:
        raise MismatchError(
            f"{by_width[1].name} has one label and {by_width[2].name} has two. If both say yes or "
            "no, label 0 is yes in the first and no in the second: convert both with n_labels=1. "
            "If they are ids, convert both with n_labels=2."
        )


def _common_type(segments: Sequence[Segment], field: str, is_fixed: bool = False) -> FieldType:
    """Categories stay ordered if the user has listed them, or if the members agree."""
    common, holder = _type_of(segments[0], field), segments[0]
    for segment in segments[1:]:
        if (found := common_type(common, _type_of(segment, field))) is None:
            raise MismatchError(
                f"The field {field!r} is a {holder.schema[field]} in {holder.name} but a "
                f"{segment.schema[field]} in {segment.name}. Convert both alike, or replace it in "
                "one with daskload.add_fields. {'category': column} reads ids and dates alike."
            )
        common, holder = found, holder if found == common else segment
    is_ordered = isinstance(common, CategoryType) and common.is_ordered
    if is_ordered and not is_fixed and not _agree_on_order(segments, field):
        return replace(common, is_ordered=False)  # type: ignore[call-arg]
    return common


def _agree_on_order(segments: Sequence[Segment], field: str) -> bool:
    """Whether their united list is one of their own, and none of them contradicts it."""
    lists = list(in_parallel(methodcaller("categories", field), segments, PARALLEL_MEMBERS))
    categories, codes = Union.of(lists)
    ascend = all((np.diff(each[:-1]) > 0).all() for each in codes)
    return ascend and max(map(len, lists)) == len(categories)


def _type_of(segment: Segment, field: str) -> FieldType:
    """The names of features and labels are compared in full, so their checksum has no say."""
    type = segment.schema[field]
    is_compared = isinstance(type, MatrixType) and field in RESERVED_NAMES
    return replace(type, names_checksum=None) if is_compared else type  # type: ignore[call-arg]


class _Meaning(NamedTuple):
    name: str
    steps: list[dict[str, Any]]
    lineages: dict[str, Lineage]


def _require_same_meaning(segments: Sequence[Segment], matrices: list[str]) -> None:
    """Side files are fetched only where their checksums, which manifests hold, differ."""

    def digests(segment: Segment) -> tuple[Any, ...]:
        sides = segment.side_digests.items()
        told = sorted(s for s in sides if s[0] not in _NOT_OF_COLUMNS)
        return *told, *(segment.schema.matrix(name).n_columns for name in matrices)

    def meaning(segment: Segment) -> _Meaning:
        steps = [step for step in all_steps(segment) if step["kind"] not in _CHANGE_NO_COLUMN]
        return _Meaning(segment.name, steps, {name: segment.lineage(name) for name in matrices})

    distinct: dict[Any, Segment] = {}
    for segment in segments:
        distinct.setdefault(digests(segment), segment)
    if len(segments) > 1 and any(
        s["settings"] == {"name": "<lambda>"} for s in all_steps(segments[0])
    ):
        logger.warning(
            "%s was transformed by a lambda, so nothing shows whether the other datasets were "
            "treated alike. A named function is compared by its name.",
            segments[0].name,
        )
    if len(distinct) == 1:
        return
    meanings = list(in_parallel(meaning, distinct.values(), PARALLEL_MEMBERS))
    for other in meanings[1:]:
        if how := _steps_difference(meanings[0].steps, other.steps):
            raise _mismatch(meanings[0], other, how, _SAME_STEPS)
    for field in matrices:
        # One without names agrees with any, so the one that says most is the measure.
        model = max(meanings, key=lambda m: (bool((of := m.lineages[field]).ids), bool(of.names)))
        for other in meanings:
            if found := _difference(model.lineages[field], other.lineages[field], field):
                raise _mismatch(model, other, *found)


def all_steps(segment: Segment) -> list[dict[str, Any]]:
    """Of every transform that led to it, as they are stored."""
    return [
        step for subject in ("earlier_steps", "steps") for step in segment.side_file(subject) or ()
    ]


def _mismatch(model: _Meaning, other: _Meaning, how: str, cure: str) -> MismatchError:
    return MismatchError(f"{other.name} does not mean the same as {model.name}: {how}. {cure}")


def _steps_difference(model: list[dict[str, Any]], other: list[dict[str, Any]]) -> str | None:
    theirs, ours = ([step["kind"] for step in steps] for steps in (model, other))
    if ours != theirs:
        return f"its steps are {ours}, not {theirs}"
    for one, step in zip(model, other, strict=True):
        if step["settings"] != one["settings"]:
            its, others = step["settings"], one["settings"]
            return f"its step {step['kind']} has {its!r:.200}, not {others!r:.200}"
        if step["state"] != one["state"]:
            return f"its step {step['kind']} was fitted on other data"
    return None


def _difference(model: Lineage, other: Lineage, field: str) -> tuple[str, str] | None:
    """What it is, and its cure."""
    kind = field.removesuffix("s")
    if model.names and other.names and (how := _other_name(model, other, kind)):
        return how, _SAME_NAMES[field]
    if model.hashing != other.hashing and not (model.is_transformed or other.is_transformed):
        ours, theirs = (" beside ".join(each.hashing or ["no hash"]) for each in (other, model))
        return f"it has {ours:.300}, not {theirs:.300}", "Read both with the same columns=."
    if len({model.mixed_names, other.mixed_names} - {None}) > 1:
        return f"its {field} had other names before they were mixed", _SAME_NAMES[field]
    is_changed = any(each.is_mixed or each.numbers is not None for each in (model, other))
    if model.n_columns != other.n_columns and (model.names or other.names or is_changed):
        how = f"it has {other.n_columns:,} {field}, not {model.n_columns:,}"
        return how, _SAME_STEPS if is_changed else _SAME_NAMES[field]
    other = replace(other, names=other.names and model.names)  # they are settled
    if is_changed and (subject := model.difference(other, kind)):
        return f"it differs in its {subject}", _SAME_STEPS
    return None


def _other_name(model: Lineage, other: Lineage, kind: str) -> str | None:
    """Where both know a column's id, that decides, since a gene's symbol may change."""
    ours, theirs = (
        zip_longest(for_every_column(each.names, each.n_columns) or (), each.ids or ())
        for each in (other, model)
    )
    for number, (its, expected) in enumerate(zip(ours, theirs, strict=False)):
        by_id = bool(its[1] and expected[1])
        if its[by_id] != expected[by_id]:
            subject = f"{kind}_{'ids' if by_id else 'names'}"
            return f"in its {subject}, {kind} {number} is {its[by_id]!r}, not {expected[by_id]!r}"
    return None
