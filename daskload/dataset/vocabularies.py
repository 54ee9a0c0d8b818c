"""Unites the vocabularies of a concatenation's members: of features, of labels and of fields.

The first member keeps its columns, and each new name follows. So a further member renumbers none.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, chunks_of
from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.categories import filled_in, is_placeholder
from daskload.core.compatibility import READ_AGAIN, Difference
from daskload.core.names import Names
from daskload.core.schema import has_vocabulary
from daskload.core.string_index import StringSet
from daskload.core.threads import in_parallel
from daskload.formats.recipe import token_difference
from daskload.storage.segment import Segment

NAMES_SUBJECTS = {FEATURES: "feature_names", LABELS: "label_names"}  # of their side files

_PARALLEL_LISTS = 8


class UnitedVocabulary(NamedTuple):
    """The columns of one matrix of several segments, as one list."""

    names: Names
    places: list[Array | None]  # of each segment's columns; None if they keep their numbers


def united_vocabularies(segments: Sequence[Segment]) -> dict[str, UnitedVocabulary]:
    """Unites the features and the labels, where they differ and were all found in the data."""
    united = {}
    for matrix in NAMES_SUBJECTS:
        vocabulary = _of_matrix(segments, matrix)
        if vocabulary is not None:
            united[matrix] = vocabulary
    return united


def united_field(segments: Sequence[Segment], field: str) -> UnitedVocabulary | None:
    """Unites the vocabularies of a field. None if it has none, or all are the same."""
    holders = [segment for segment in segments if field in segment.schema]
    if not all(has_vocabulary(segment.schema[field]) for segment in holders):
        return None
    keys = {}
    for segment in holders:
        digest = segment.categories_digest(field)
        keys[segment] = segment if digest is None else digest
    if len(set(keys.values())) == 1:
        return None
    _require_read_alike(holders, field)
    lists = _distinct_lists(keys, lambda segment: segment.categories(field))
    first, *others = lists.values()
    lists[keys[holders[0]]] = filled_in(first, others)

    found = StringSet()
    places: dict[Any, Array | None] = {}
    for key, strings in lists.items():
        if places:  # only the first keeps its placeholders, which hold its codes
            is_blank = is_placeholder(strings)
            strings = strings.take(pa.array(np.arange(len(strings)), mask=is_blank))
        places[key] = _added(found, strings)
    return UnitedVocabulary(Names(found.strings()), [places.get(keys.get(s)) for s in segments])


def were_found(recipe: Mapping[str, Any], matrix: str) -> bool:
    """Tells whether the names of the features or labels were found in the data, and not given."""
    is_text = recipe.get("vocabulary" if matrix == FEATURES else "text_labels")
    return bool(is_text) and not recipe.get(NAMES_SUBJECTS[matrix])


def _of_matrix(segments: Sequence[Segment], matrix: str) -> UnitedVocabulary | None:
    subject = NAMES_SUBJECTS[matrix]
    holders = [segment for segment in segments if matrix in segment.schema]
    keys = {segment: segment.side_digests.get(subject) for segment in holders}
    if len(set(keys.values())) < 2 or None in keys.values():
        return None
    if not all(were_found(segment.recipe, matrix) for segment in holders):
        return None
    if any(in_parallel(_has_steps, holders, _PARALLEL_LISTS)):
        return None
    if matrix == FEATURES:
        _require_read_alike(holders, matrix)
    lists = _distinct_lists(keys, lambda segment: Names.of(segment.side_file(subject)).strings)
    if any(len(lists[keys[each]]) != each.schema.matrix(matrix).n_columns for each in holders):
        return None
    first = lists[keys[holders[0]]]
    if all(map(first.equals, lists.values())):  # as when one is a view like the other
        return UnitedVocabulary(Names(first), [None] * len(segments))

    found = StringSet()
    places: dict[Any, Array | None] = {}
    for key in list(lists):
        own = places[key] = _added(found, lists.pop(key))
        if own is not None and _has_repeats(own):  # so a name does not tell its column
            return None
    return UnitedVocabulary(Names(found.strings()), [places.get(keys.get(s)) for s in segments])


def _has_steps(segment: Segment) -> bool:
    return bool(segment.side_file("steps") or segment.side_file("earlier_steps"))


def _distinct_lists(
    keys: Mapping[Segment, Any], read: Callable[[Segment], pa.Array]
) -> dict[Any, pa.Array]:
    """Reads one list for each key, in the order in which the keys first come."""
    owners = {key: segment for segment, key in keys.items()}
    return dict(zip(owners, in_parallel(read, owners.values(), _PARALLEL_LISTS), strict=True))


def _added(found: StringSet, strings: pa.Array) -> Array | None:
    """Adds a list to the union, and gives its places there; None if those are its own."""
    places = np.empty(len(strings), np.int32)
    for span in chunks_of(len(strings)):
        places[span] = found.add(strings[span])
    return None if np.array_equal(places, np.arange(len(places), dtype=np.int32)) else places


def _has_repeats(places: Array) -> bool:
    return bool((np.diff(np.sort(places)) == 0).any())


def _require_read_alike(segments: Sequence[Segment], field: str) -> None:
    """Refuses members that counted other tokens, since a 0 in one would then not mean none."""
    model, *others = segments
    for segment in others:
        text = token_difference(model.recipe, segment.recipe, field)
        lists = {tuple(each.recipe.get("list_columns", ())) for each in (model, segment)}
        if field == FEATURES and len(set(map(len, lists))) > 1:
            text = text or "only one of them has lists, or a separator, in its features' cells"
        if text:
            raise Difference(text, READ_AGAIN).error(segment.name, model.name)
