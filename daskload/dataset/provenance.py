"""Tracks which datasets some rows came from, so that a copy is split and known as those were.

A dataset's source rows are those of its originals, in turn. Row ids count from 0 in every dataset,
so a `RowIdentity` tells whether two datasets' ids stand for the same rows. It knows an original by
three marks, each of which outlasts something that the others do not:

| Mark     | Stays the same when                                              |
|----------|------------------------------------------------------------------|
| id       | its folder is copied, or fields are added                        |
| source   | the same files are converted or opened again, with any keywords  |
| contents | those files have moved, and are read with the same keywords      |

Each kind of mark is hashed over all originals. So an identity is small however many there are, and
shows no address.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pyarrow as pa

from daskload.core.builtin_fields import LABELS
from daskload.core.categories import CategoryOrder, codes_of, order_of, without_placeholders
from daskload.core.digests import digest
from daskload.core.threads import in_parallel
from daskload.dataset.concatenation import PARALLEL_MEMBERS
from daskload.dataset.vocabularies import were_found
from daskload.storage.segment import Segment, SourceStamp

PROVENANCE = "provenance"  # a side file's subject

Marks = dict[str, str]  # digests by which an original is known, by their kind

IDENTITY_KEY = b"daskload.rows"  # in the metadata of what `ResultWriter` writes

_of_batches: WeakKeyDictionary[Segment, RowIdentity] = WeakKeyDictionary()


class Original(NamedTuple):
    """A dataset that is no copy. A copy's source rows are those of its originals, in turn."""

    id: str
    n_source_rows: int
    # The order of its own codes, for the category fields that were copied and for text labels.
    category_orders: dict[str, CategoryOrder]
    fixed_fields: Sequence[str] = ()  # whose categories the user listed for the copy
    merged_fields: Sequence[str] = ()  # those of them in which that made some values null


class RowIdentity(NamedTuple):
    """Says whose rows some row ids stand for."""

    n_source_rows: int
    marks: dict[str, str]  # of the kinds that every original has
    unordered: int  # a hash of the originals' ids, which is the same in any order

    def __hash__(self) -> int:
        return self.unordered

    @classmethod
    def from_json(cls, text: bytes) -> RowIdentity:
        recorded = json.loads(text)
        return cls(recorded["n_source_rows"], recorded["marks"], recorded["unordered"])

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    def matches(self, other: RowIdentity) -> bool:
        if self.n_source_rows != other.n_source_rows:
            return False
        if self.marks.items() & other.marks.items():
            return True
        # A copy by an earlier release did not record whose rows it has. They may be the other's.
        is_known = "source" in self.marks and "source" in other.marks
        return not is_known and not self.is_reordering_of(other)

    def is_reordering_of(self, other: RowIdentity) -> bool:
        """Whether both have the same originals, but not in the same order."""
        return self.unordered == other.unordered and self.marks["id"] != other.marks["id"]


def originals_of(member: Segment) -> list[Original]:
    """Lists the originals of a copy. Any other dataset is its own one original."""
    if PROVENANCE not in member.side_digests:
        return [Original(member.id, member.n_source_rows, {})]
    added = {name for name in member.schema.names if member.version_of([name])}
    return [
        Original(
            each["id"],
            each["n_source_rows"],
            {name: order for name, order in each["category_orders"].items() if name not in added},
            [name for name in each["fixed_fields"] if name not in added],
            [name for name in each["merged_fields"] if name not in added],
        )
        for each in member.side_file(PROVENANCE)
    ]


def category_orders(segment: Segment, field: str) -> list[CategoryOrder]:
    """Lists the order of a field's categories in each original, and any that the user gave."""
    orders = [order_of(segment.categories(field))] if segment.fixes(field) else []
    for _, member in segment.members:
        originals = originals_of(member)
        orders += _orders(member, originals, field)
        if any(field in original.fixed_fields for original in originals):
            orders.append(order_of(member.categories(field)))
    return orders


def provenance_of_copy(source: Segment, kept: Mapping[str, pa.Array]) -> list[dict[str, Any]]:
    """Makes the side file for a copy of `source`. It names no categories but those in `kept`."""
    stored = []
    fixed = {field for field in kept if source.fixes(field)}
    for _, member in source.members:
        originals = originals_of(member)
        fields = [name for name in kept if name in member.schema]
        orders = {field: _orders(member, originals, field) for field in fields}
        merged = {
            field for field in fields if field in fixed and _loses_values(source, member, field)
        }
        label_orders = _label_orders(member, originals)
        marks = [marks for _, marks in marks_of(member, with_contents=True)]
        for number, original in enumerate(originals):
            own_orders = {name: _only(orders[name][number], kept[name]) for name in fields}
            if label_orders:
                own_orders[LABELS] = label_orders[number]
            copied = original._replace(
                category_orders=own_orders,
                fixed_fields=sorted(fixed.union(original.fixed_fields)),
                merged_fields=sorted(merged.union(original.merged_fields)),
            )
            besides_id = {kind: mark for kind, mark in marks[number].items() if kind != "id"}
            stored.append(copied._asdict() | {"marks": besides_id})
    return stored


def identity_of(segment: Segment) -> RowIdentity:
    """Computes the identity that results record."""
    return growing_identities(segment, with_contents=True)[-1]


def identity_for_batches(segment: Segment) -> RowIdentity:
    """Computes it without the contents, for which a loader would read every file of a table."""
    if segment not in _of_batches:
        _of_batches[segment] = growing_identities(segment, with_contents=False)[-1]
    return _of_batches[segment]


def growing_identities(segment: Segment, *, with_contents: bool) -> list[RowIdentity]:
    """Computes the identity of the first original, of the first two, and so on up to all."""
    identities: list[RowIdentity] = []
    n_rows = unordered = 0
    for n_own_rows, own in _originals(segment, with_contents):
        before = identities[-1].marks if identities else dict.fromkeys(own, "")
        marks = {kind: digest(before[kind] + own[kind]) for kind in before if kind in own}
        n_rows += n_own_rows
        unordered = (unordered + int(digest(own["id"]), 16)) % 2**48
        identities.append(RowIdentity(n_rows, marks, unordered))
    return identities


def marks_of(member: Segment, *, with_contents: bool) -> list[tuple[int, Marks]]:
    """Gives the number of source rows and the marks of each of a member's originals."""
    if PROVENANCE in member.side_digests:
        return [
            (each["n_source_rows"], {"id": each["id"], **each.get("marks", {})})
            for each in member.side_file(PROVENANCE)
        ]
    marks = {"id": member.id}
    files = member.source_files
    if files:  # a copy by an earlier release has none
        marks["source"] = _source_mark(files, member.recipe) or member.id
        if with_contents:
            marks["contents"] = member.fingerprint[1]
    return [(member.n_source_rows, marks)]


def _source_mark(files: list[SourceStamp], recipe: Mapping[str, Any]) -> str | None:
    """Hashes the source's files. None for Dask arrays, which cannot be told from one another."""
    facts: list[Any] = [bool(recipe.get("transpose"))]  # which makes other rows of the same files
    for name, n_bytes, version in files:
        is_versioned = bool(version) and not version.startswith("unknown")
        if not is_versioned and not n_bytes:
            return None
        facts.append((name, n_bytes, version if is_versioned else ""))
    return digest(repr(facts))


def _loses_values(source: Segment, member: Segment, field: str) -> bool:
    own = without_placeholders(member.categories(field))
    return bool((codes_of(own, source.categories(field)) < 0).any())


def _orders(member: Segment, originals: list[Original], field: str) -> list[CategoryOrder]:
    recorded = [original.category_orders.get(field) for original in originals]
    own = order_of(member.categories(field)) if None in recorded else []
    return [own if order is None else order for order in recorded]


def _label_orders(member: Segment, originals: list[Original]) -> list[CategoryOrder]:
    """Gives the order of each original's text labels, which a concatenation may number anew."""
    if not were_found(member.recipe, LABELS) or "label_names" not in member.side_digests:
        return []
    recorded = [original.category_orders.get(LABELS) for original in originals]
    own = order_of(member.axis(LABELS).keys[-1]) if None in recorded else []
    return [own if order is None else order for order in recorded]


def _only(order: CategoryOrder, kept: pa.Array) -> CategoryOrder:
    """Cuts an order of categories down to those that are kept."""
    if not isinstance(order, list):
        return order
    strings = pa.array(order, pa.large_string())
    return list(strings.filter(codes_of(strings, kept) >= 0).to_pylist())


def _originals(segment: Segment, with_contents: bool) -> Iterator[tuple[int, Marks]]:
    members = [member.segment for member in segment.members]
    read = partial(marks_of, with_contents=with_contents)
    must_read = with_contents or any(PROVENANCE in member.side_digests for member in members)
    if must_read and len(members) > 1:
        found = list(in_parallel(read, members, PARALLEL_MEMBERS))
    else:
        found = [read(member) for member in members]
    for originals in found:
        yield from originals
