"""The datasets that a copy's rows came from, so that it is split as those were."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from daskload.segments.interface import Segment
from daskload.table.categories import codes_of
from daskload.table.category_order import CategoryOrder, order_of
from daskload.table.schema import CategoryType

PROVENANCE = "provenance"  # a side file's subject


class Original(NamedTuple):
    """A dataset that is no copy. A copy's source rows are those of its originals, in turn."""

    id: str
    n_source_rows: int
    # The order of its own codes, for the category fields that were copied.
    category_orders: dict[str, CategoryOrder]


def originals_of(member: Segment) -> list[Original]:
    if PROVENANCE not in member.side_digests:
        return [Original(member.id, member.n_source_rows, {})]
    added = {name for name in member.schema.names if member.version_of([name])}
    return [
        Original(
            each["id"],
            each["n_source_rows"],
            {name: order for name, order in each["category_orders"].items() if name not in added},
        )
        for each in member.side_file(PROVENANCE)
    ]


def category_orders(segment: Segment, field: str) -> list[CategoryOrder]:
    """The order that a field's categories had in each original."""
    members = (member for _, member in segment.members if field in member.schema)
    return [order for member in members for order in _orders(member, originals_of(member), field)]


def provenance_of_copy(source: Segment, kept: Mapping[str, pa.Array]) -> list[dict[str, Any]]:
    """The side file for a copy of `source`. It names no categories but those in `kept`."""
    stored = []
    for _, member in source.members:
        originals = originals_of(member)
        fields = [name for name, type in member.schema if isinstance(type, CategoryType)]
        orders = {field: _orders(member, originals, field) for field in fields}
        for number, original in enumerate(originals):
            own = {field: _only(orders[field][number], kept[field]) for field in fields}
            stored.append(original._replace(category_orders=own)._asdict())
    return stored


def _orders(member: Segment, originals: list[Original], field: str) -> list[CategoryOrder]:
    recorded = [original.category_orders.get(field) for original in originals]
    own = order_of(member.categories(field)) if None in recorded else []
    return [own if order is None else order for order in recorded]


def _only(order: CategoryOrder, kept: pa.Array) -> CategoryOrder:
    if not isinstance(order, list):
        return order
    strings = pa.array(order, pa.large_string())
    return list(strings.filter(codes_of(strings, kept) >= 0).to_pylist())
