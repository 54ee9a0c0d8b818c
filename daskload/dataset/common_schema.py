"""Checks that segments can be concatenated, and merges their schemas."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import offsets_of
from daskload.core.builtin_fields import (
    LABELS,
    MISSED_LABELS,
    RESERVED_NAMES,
    ROW_NAME,
    extra_names,
    matrix_names,
)
from daskload.core.casting import common_type
from daskload.core.categories import Union, codes_of
from daskload.core.column_moves import MISSED_TYPE
from daskload.core.compatibility import (
    MismatchError,
    differences,
    steps_difference,
    type_difference,
)
from daskload.core.counts import require_same_scale
from daskload.core.meaning import Meaning
from daskload.core.schema import (
    CategoryType,
    DenseType,
    FieldType,
    MatrixType,
    Schema,
    has_codes,
    has_vocabulary,
)
from daskload.core.threads import in_parallel
from daskload.dataset.concatenation import PARALLEL_MEMBERS, Concatenation
from daskload.dataset.vocabularies import (
    NAMES_SUBJECTS,
    UnitedVocabulary,
    united_field,
    united_vocabularies,
)
from daskload.storage.location import Location
from daskload.storage.manifest import CATEGORIES
from daskload.storage.segment import Member, Segment

_NOT_OF_COLUMNS = ("rows", CATEGORIES, "feature_table", "provenance")  # side files

logger = logging.getLogger("daskload")


def concatenated(
    segments: Sequence[Segment],
    categories: Mapping[str, pa.Array],
    name: str | None = None,
    patterns: Sequence[Location] = (),
) -> Concatenation:
    """Concatenates segments, and takes apart those that are concatenations themselves."""
    patterns = [*patterns, *(pattern for segment in segments for pattern in segment.patterns)]
    segments = [flat for segment in segments for flat in _flattened(segment, categories)]
    return one_after_another(segments, categories, name, patterns)


def one_after_another(
    segments: Sequence[Segment],
    categories: Mapping[str, pa.Array],
    name: str | None = None,
    patterns: Sequence[Location] = (),
    *,
    is_mixture: bool = False,
) -> Concatenation:
    """Makes the concatenation whose children are just these, if they mean the same."""
    require_same_scale({segment.name: segment.recipe for segment in segments})
    united = united_vocabularies(segments)
    _require_same_meaning(segments, united, is_mixture=is_mixture)
    names = [n for n in segments[0].schema.names if all(n in s.schema for s in segments)]
    if LABELS not in names and any(LABELS in segment.schema for segment in segments):
        bare = next(segment for segment in segments if LABELS not in segment.schema)
        logger.warning("%s has no labels, so the concatenation has none.", bare.name)
    _refuse_numbers_among_categories(segments, names)
    types = [(name, _common_type(segments, name, name in categories)) for name in names]
    if LABELS in names and any(MISSED_LABELS in segment.schema for segment in segments):
        types.append((MISSED_LABELS, MISSED_TYPE))
    schema, united = _with_vocabularies(segments, Schema.of(types), united)

    known = [name for name, type in schema if has_codes(type)]
    if unknown := [name for name in categories if name not in known]:
        raise ValueError(
            f"categories names {unknown[0]!r}, which is not a category field of every dataset. "
            f"Choose from {known}."
        )
    first_rows = offsets_of([segment.n_source_rows for segment in segments]).tolist()
    if not name:
        name = segments[0].name
        if len(segments) > 1:
            name += f" and {len(segments) - 1:,} more"
    children = list(map(Member, first_rows, segments))
    return Concatenation(children, schema, categories, name, patterns, united)


def with_every_field(segment: Segment, *, needs_labels: bool = True) -> Segment:
    """Adds the fields that only some members have, as null elsewhere, so a copy loses nothing.

    Labels have no null. If only some have them, that is refused or, without `needs_labels`, passed.
    """

    def widened(whole: Segment) -> Segment:
        if not whole.children:
            return whole
        children = [
            Member(first, with_every_field(child, needs_labels=needs_labels))
            for first, child in whole.children
        ]
        types = dict(whole.schema)
        names = dict.fromkeys(name for _, child in children for name in child.schema.names)
        _refuse_numbers_among_categories([child for _, child in children], names)
        for field in names:
            if field not in types and (needs_labels or field not in (LABELS, MISSED_LABELS)):
                holders = [child for _, child in children if field in child.schema]
                types[field] = _with_a_null(whole, field, _common_type(holders, field))
        schema = Schema.of(sorted(types.items(), key=lambda field: field[0] == ROW_NAME))
        segments = [child for _, child in children]
        schema, united = _with_vocabularies(segments, schema, _united_in(whole))
        fixed = whole.fixed_categories
        return Concatenation(children, schema, fixed, whole.name, whole.patterns, united)

    return segment.under_recoding(widened)


def with_members(segment: Segment, members: Iterator[Segment]) -> Segment:
    """Builds the same segment again from newer versions of its members, which come in order."""

    def rebuilt(whole: Segment) -> Segment:
        if not whole.children:
            return next(members)
        children = [with_members(child, members) for _, child in whole.children]
        fixed = {
            field: strings
            for field, strings in whole.fixed_categories.items()
            if all(has_codes(child.schema[field]) for child in children)
        }
        joined = concatenated(children, fixed, whole.name, whole.patterns)
        return with_every_field(joined, needs_labels=False) if _keeps_fields(whole) else joined

    return segment.under_recoding(rebuilt)


def _with_vocabularies(
    segments: Sequence[Segment], schema: Schema, known: Mapping[str, UnitedVocabulary]
) -> tuple[Schema, dict[str, UnitedVocabulary]]:
    """Unites the fields' vocabularies, besides those `known`, and widens their matrices to fit."""
    united = {}
    types = dict(schema)
    for field in schema.names:
        vocabulary = known.get(field) or united_field(segments, field)
        if vocabulary is not None:
            united[field] = vocabulary
            types[field] = replace(schema.matrix(field), n_columns=len(vocabulary.names))
    return Schema.of(types.items()), united


def _united_in(segment: Segment) -> Mapping[str, UnitedVocabulary]:
    assert isinstance(segment, Concatenation)
    return segment.united_vocabularies


def _only_joins(segment: Segment) -> bool:
    """Tells whether its children can stand for it, which they cannot if it recodes them."""
    return bool(segment.children) and segment.unrecoded is segment


def _keeps_fields(segment: Segment) -> bool:
    """Tells whether it has a field that one of its children lacks."""
    names = extra_names(segment.schema)
    return any(name not in child.schema for _, child in segment.children for name in names)


def _flattened(segment: Segment, fixed: Mapping[str, pa.Array]) -> list[Segment]:
    """Lists the segments that stand for this one in a concatenation with these fixed categories.

    Otherwise one that grows by a day at a time would nest ever deeper.
    """
    if not _only_joins(segment) or not segment.fixed_categories.keys() <= fixed.keys():
        return [segment]
    if _keeps_fields(segment):
        return [segment]
    flat = [inner for _, child in segment.children for inner in _flattened(child, fixed)]
    # A value that the inner list has made -1 must stay so, where the outer list has it.
    narrower = {
        field: strings
        for field, strings in segment.fixed_categories.items()
        if (codes_of(fixed[field], strings) < 0).any()
    }
    return [_limited(each, narrower) for each in flat] if narrower else flat


def _limited(segment: Segment, fixed: Mapping[str, pa.Array]) -> Segment:
    """Takes from a segment the categories that are not in these lists."""
    if not _only_joins(segment):
        return Concatenation([Member(0, segment)], segment.schema, fixed, segment.name)
    both = {**fixed}
    for field, strings in segment.fixed_categories.items():
        both[field] = strings.filter(codes_of(strings, fixed.get(field, strings)) >= 0)
    united = _united_in(segment)
    return Concatenation(segment.children, segment.schema, both, segment.name, united=united)


def _with_a_null(whole: Segment, field: str, type: FieldType) -> FieldType:
    """Gives a field that some members lack a type that can be null there, or refuses it."""
    holder = next(member for _, member in whole.members if field in member.schema)
    bare = next(member for _, member in whole.members if field not in member.schema)
    if field == LABELS:
        raise MismatchError(
            f"{bare.name} has no labels, so a copy would lose those of {holder.name}. Convert it "
            "with its labels, or write the members that have none apart."
        )
    if not isinstance(type, DenseType) or np.dtype(type.dtype).kind == "f":
        return type
    if type.is_time:
        raise MismatchError(
            f"{bare.name} lacks the field {field!r}, and a time has no null, so that field of "
            f"{holder.name} cannot be kept. Give it to every member with daskload.add_fields."
        )
    return replace(type, dtype="float64")


def _refuse_numbers_among_categories(segments: Sequence[Segment], fields: Iterable[str]) -> None:
    """Tells of all such fields at once, as studies often disagree on several columns of `obs`."""
    if not any(_is_plain_number(type) for segment in segments for type in segment.schema.types):
        return
    kinds: dict[str, dict[str, Segment]] = {}
    for segment in segments:
        for name, type in segment.schema:
            if type.kind == "category" or _is_plain_number(type):
                kinds.setdefault(name, {}).setdefault(type.kind, segment)
    if not any(len(kinds.get(name, ())) > 1 for name in fields):
        return
    mixed = {name: found for name, found in kinds.items() if len(found) > 1}
    told = "; ".join(
        f"the field {name!r} is a number in {found['number'].name}, and a category in "
        f"{found['category'].name}"
        for name, found in mixed.items()
    )
    first = next(iter(mixed))
    raise MismatchError(
        f"The datasets do not mean the same: {told:.2000}. Convert those with numbers again, with "
        f"overwrite=True. In fields=, {first!r}: {{'category': {first!r}}} reads the numbers as "
        f"categories, and {first!r}: False leaves the column out."
    )


def _is_plain_number(type: FieldType) -> bool:
    return isinstance(type, DenseType) and type.kind == "number" and not type.is_time


def _common_type(segments: Sequence[Segment], field: str, is_fixed: bool = False) -> FieldType:
    """Finds the type that holds a field of all the segments.

    Categories stay ordered if the user has listed them, or if the members agree.
    """
    holder = segments[0]  # the one that a refusal names as having the common type so far
    common = _type_of(holder, field)
    for segment in segments[1:]:
        own = _type_of(segment, field)
        found = common_type(common, own)
        if found is None or has_vocabulary(own) != has_vocabulary(common):
            difference = type_difference(field, holder.schema[field], segment.schema[field])
            raise difference.error(segment.name, holder.name)
        if found != common:
            holder = segment
        common = found
    is_ordered = isinstance(common, CategoryType) and common.is_ordered
    if is_ordered and not is_fixed and not _agree_on_order(segments, field):
        return replace(common, is_ordered=False)  # type: ignore[call-arg]
    return common


def _agree_on_order(segments: Sequence[Segment], field: str) -> bool:
    """Tells whether one segment lists all the categories, and none contradicts its order."""
    lists = list(in_parallel(methodcaller("categories", field), segments, PARALLEL_MEMBERS))
    categories, codes = Union.of(lists)
    ascend = all((np.diff(each[:-1]) > 0).all() for each in codes)
    return ascend and max(map(len, lists)) == len(categories)


def _type_of(segment: Segment, field: str) -> FieldType:
    """Gives a field's type. Features and labels lose their checksum: their names are compared."""
    type = segment.schema[field]
    is_compared = isinstance(type, MatrixType) and field in RESERVED_NAMES
    return replace(type, names_checksum=None) if is_compared else type  # type: ignore[call-arg]


def _require_same_meaning(
    segments: Sequence[Segment], united: Collection[str], *, is_mixture: bool
) -> None:
    """Raises MismatchError unless the segments' columns and steps are compatible.

    Side files are fetched only where their checksums, which manifests hold, differ. The names
    of the matrices in `united` may differ.
    """
    ignored = {*_NOT_OF_COLUMNS, *(NAMES_SUBJECTS[matrix] for matrix in united)}
    distinct: dict[Any, Segment] = {}
    for segment in segments:
        digests = segment.side_digests.items()
        sides = sorted(side for side in digests if side[0].partition("/")[0] not in ignored)
        matrices = [name for name in matrix_names(segment.schema) if name not in united]
        widths = [segment.schema.matrix(name).n_columns for name in matrices]
        distinct.setdefault((*sides, *widths), segment)
    if len(segments) > 1 and "steps" in segments[0].side_digests:
        _warn_of_lambdas(segments[0].meaning())
    if len(distinct) == 1:
        return
    read = partial(_meaning_besides, united)
    meanings = list(in_parallel(read, distinct.values(), PARALLEL_MEMBERS))
    # One without names agrees with two whose names differ. To compare each with the first of every
    # kind is as good as with all.
    models: dict[tuple[bool, ...], Meaning] = {}
    for meaning in meanings:
        known = *meaning.features.what_is_known, *meaning.labels.what_is_known
        models.setdefault((*known, _has_old_steps(meaning)), meaning)
    for model, other in product(models.values(), meanings):
        if other is model:
            continue
        # Earlier releases mixed what they had put through different steps, and those runs resume.
        if is_mixture and (_has_old_steps(model) or _has_old_steps(other)):
            difference = steps_difference(model, other)
            if difference and model is meanings[0]:
                logger.warning("%s", difference.error(other.name, model.name))
            other = replace(other, steps=model.steps)
        if found := differences(model, other):
            raise found[0].error(other.name, model.name, is_joining=True)


def _meaning_besides(united: Collection[str], segment: Segment) -> Meaning:
    meaning = segment.meaning()
    for matrix in united:
        meaning = meaning.with_axis(matrix, replace(meaning.axis(matrix), n_columns=0, names=None))
    return meaning


def _has_old_steps(meaning: Meaning) -> bool:
    return not all(step.knows_input for step in meaning.steps)


def _warn_of_lambdas(meaning: Meaning) -> None:
    if any(step.settings == {"name": "<lambda>"} for step in meaning.steps):
        logger.warning(
            "%s was transformed by a lambda, so nothing shows whether the other datasets were "
            "treated alike. A named function is compared by its name.",
            meaning.name,
        )
