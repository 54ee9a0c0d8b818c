"""The datasets that a copy's rows came from, so that it is split and known as those were."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from daskload.segments.concatenation import Concatenation
from daskload.segments.interface import Segment, SourceStamp
from daskload.table.categories import codes_of
from daskload.table.category_order import CategoryOrder, order_of
from daskload.table.left_out import without_placeholders

PROVENANCE = "provenance"  # a side file's subject

Marks = dict[str, str]  # digests by which an original is known; `row_identity.py` lists the kinds


class Original(NamedTuple):
    """A dataset that is no copy. A copy's source rows are those of its originals, in turn."""

    id: str
    n_source_rows: int
    # The order of its own codes, for the category fields that were copied.
    category_orders: dict[str, CategoryOrder]
    fixed_fields: Sequence[str] = ()  # whose categories the user listed for the copy
    merged_fields: Sequence[str] = ()  # those of them in which that made some values null


def originals_of(member: Segment) -> list[Original]:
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


def category_orders(segment: Segment, field: str) -> list[CategoryOrder]:
    """The order that a field's categories had in each original, and any that the user listed."""
    orders = [order_of(segment.categories(field))] if _fixes(segment, field) else []
    for _, member in segment.members:
        originals = originals_of(member)
        orders += _orders(member, originals, field)
        if any(field in original.fixed_fields for original in originals):
            orders.append(order_of(member.categories(field)))
    return orders


def provenance_of_copy(source: Segment, kept: Mapping[str, pa.Array]) -> list[dict[str, Any]]:
    """The side file for a copy of `source`. It names no categories but those in `kept`."""
    stored = []
    fixed = {field for field in kept if _fixes(source, field)}
    for _, member in source.members:
        originals = originals_of(member)
        fields = [name for name in kept if name in member.schema]
        orders = {field: _orders(member, originals, field) for field in fields}
        merged = {
            field for field in fields if field in fixed and _loses_values(source, member, field)
        }
        marks = [marks for _, marks in marks_of(member, with_contents=True)]
        for number, original in enumerate(originals):
            copied = original._replace(
                category_orders={name: _only(orders[name][number], kept[name]) for name in fields},
                fixed_fields=sorted(fixed.union(original.fixed_fields)),
                merged_fields=sorted(merged.union(original.merged_fields)),
            )
            besides_id = {kind: mark for kind, mark in marks[number].items() if kind != "id"}
            stored.append(copied._asdict() | {"marks": besides_id})
    return stored


def _source_mark(files: list[SourceStamp], recipe: Mapping[str, Any]) -> str | None:
    """None for Dask arrays, of which too little is recorded to tell one from another."""
    facts: list[Any] = [bool(recipe.get("transpose"))]  # which makes other rows of the same files
    for name, n_bytes, version in files:
        is_versioned = bool(version) and not version.startswith("unknown")
        if not is_versioned and not n_bytes:
            return None
        facts.append((name, n_bytes, version if is_versioned else ""))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _fixes(segment: Segment, field: str) -> bool:
    return isinstance(segment, Concatenation) and segment.fixes(field)


def _loses_values(source: Segment, member: Segment, field: str) -> bool:
    own = without_placeholders(member.categories(field))
    return bool((codes_of(own, source.categories(field)) < 0).any())


def _orders(member: Segment, originals: list[Original], field: str) -> list[CategoryOrder]:
    recorded = [original.category_orders.get(field) for original in originals]
    own = order_of(member.categories(field)) if None in recorded else []
    return [own if order is None else order for order in recorded]


def _only(order: CategoryOrder, kept: pa.Array) -> CategoryOrder:
    if not isinstance(order, list):
        return order
    strings = pa.array(order, pa.large_string())
    return list(strings.filter(codes_of(strings, kept) >= 0).to_pylist())
