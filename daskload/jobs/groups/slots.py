"""Sorts rows by groups, so that no task, and hence no part, gets only some of a group.

The sort cuts its positions in halves, again and again. So each group gets a **slot** there: as many
positions as the next power of two, starting at a multiple of that number. Halving then never cuts a
slot before it has set it apart. The positions that are left over hold no row.

    groups of 3, 1 and 2 rows      | a a a . | b | . | c c |

A large group thus makes only its own task large.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from daskload.core.arrays import Array
from daskload.core.bijection import RowOrder
from daskload.core.errors import InputError
from daskload.core.grouped_order import GroupedOrder
from daskload.core.jit import kernel
from daskload.core.rows import Rows
from daskload.core.schema import Schema
from daskload.jobs.groups.keys import SMALLER_GROUPS, FoundGroups
from daskload.jobs.runner.runner import Runner
from daskload.jobs.runner.shared import Shared
from daskload.jobs.sort import job as sorting
from daskload.jobs.sort.interface import Sort, Target, Units
from daskload.jobs.sort.parse import Parsed
from daskload.jobs.sort.plan import Buckets
from daskload.storage.destination import Run
from daskload.storage.manifest import ORDER, Manifest
from daskload.storage.stored_segment import StoredSegment
from daskload.storage.writer import MAX_ROW_GROUP_BYTES, GroupsOf, write_order


class SharedOrder:
    """An order by groups, which each process loads once. It does the work of a `RowOrder`."""

    def __init__(self, order: GroupedOrder, field: str, seed: int | None, run: Run) -> None:
        self.field = field
        self.seed = seed
        self._shared = Shared(_Slots(order), run, _Slots.encode, _Slots.decode)

    @property
    def slots(self) -> _Slots:
        return self._shared.get()

    def positions(self, source_rows: Array, n_rows: int) -> Array:
        return self.slots.order.positions(source_rows, n_rows)

    def source_rows(self, positions: Array, n_rows: int) -> Array:
        return self.slots.order.source_rows(positions, n_rows)

    def groups_of(self, source_rows: Array) -> Array:
        """Find the number of each row's group."""
        order = self.slots.order
        return order.groups_at(order.positions(source_rows, order.n_source_rows))


TaskOrder = RowOrder | SharedOrder


def order_of(groups: FoundGroups | None, plain: RowOrder, run: Run) -> TaskOrder:
    """Give the order of a new dataset: that of its groups, if it has any."""
    return plain if groups is None else SharedOrder(groups.order, groups.field, groups.seed, run)


def order_for_tasks(segment: StoredSegment, run: Run) -> TaskOrder:
    """Give a stored dataset's order in a form that is cheap to send along with every task."""
    order, manifest = segment.order, segment.manifest
    if isinstance(order, RowOrder):
        return order
    assert manifest.group_field is not None
    return SharedOrder(order, manifest.group_field, manifest.order.seed, run)


def groups_of(order: TaskOrder) -> GroupsOf | None:
    return order.groups_of if isinstance(order, SharedOrder) else None


def with_order(manifest: Manifest, order: TaskOrder, run: Run) -> Manifest:
    """Record the order in a new manifest, and write its table if it has one."""
    if isinstance(order, RowOrder):
        return replace(manifest, order=order)
    is_unmoved = order.seed is None and order.slots.order.is_ascending
    return replace(
        manifest,
        order=RowOrder("identity" if is_unmoved else "groups", order.seed),
        group_field=order.field,
        side_files=manifest.side_files | {ORDER: write_order(run, order.slots.order)},
    )


def in_slots(sort: Sort, order: TaskOrder) -> Sort:
    """Make a sort keep groups whole, if the order has any. Its own target still writes the rows."""
    if isinstance(order, RowOrder):
        return sort
    target = _SlotTarget(sort.target, order)
    return replace(sort, target=target, unit_bits_in=target.unit_bits_in)


def assemble(
    sort: Sort, parsed: list[Parsed], groups: FoundGroups | None, run: Run, runner: Runner
) -> tuple[Schema, list[Any]]:
    """Run the sort's last stage, unless one of any groups is too large for a row group."""
    if groups is None:
        return sorting.assemble(sort, parsed, run, runner)
    assert isinstance(sort.target, _SlotTarget)
    slots = sort.target.order.slots

    def require_room(part: Buckets) -> None:
        first, stop = slots.groups_in(part.positions)
        n_empty = len(part.positions) - slots.count_rows(part.positions)
        n_bytes = part.n_bytes - n_empty * part.row_bytes
        if stop - first == 1 and n_bytes > MAX_ROW_GROUP_BYTES:
            raise InputError(
                f"The rows with the value {groups.keys[first].as_py()!r:.200} of {groups.field!r} "
                f"take {n_bytes:,} bytes to sort, and a group may take 1 GiB. {SMALLER_GROUPS}"
            )

    return sorting.assemble(sort, parsed, run, runner, slots.count_rows, require_room)


class _Slots:
    """Where each group lies among the sort's positions."""

    def __init__(self, order: GroupedOrder) -> None:
        self.order = order

    def encode(self) -> bytes:
        return self.order.encode()

    @classmethod
    def decode(cls, data: bytes) -> _Slots:
        return cls(GroupedOrder.decode(data))

    @cached_property
    def starts(self) -> Array:
        """Where each slot starts, and where the last one ends."""
        starts = np.empty_like(self.order.group_starts)
        _place_slots(self.order.group_starts, starts)
        return starts

    @cached_property
    def most_bits(self) -> int:
        return self.bits_in(range(self.starts[-1]))

    def bits_in(self, positions: range) -> int:
        """Count the bits of the largest slot that starts at one of these positions."""
        first, stop = self.groups_in(positions)
        sizes = np.diff(self.order.group_starts[first : stop + 1])
        return (int(sizes.max(initial=1)) - 1).bit_length()

    def groups_in(self, positions: range) -> tuple[int, int]:
        """Find the first group that starts at one of these positions, and one past the last."""
        first, stop = np.searchsorted(self.starts, [positions.start, positions.stop]).tolist()
        return first, stop

    def count_rows(self, positions: range) -> int:
        first, stop = self.groups_in(positions)
        return int(self.order.group_starts[stop] - self.order.group_starts[first])

    def of_positions(self, stored: Array) -> Array:
        """Map positions in the dataset to those in the sort."""
        groups = self.order.groups_at(stored)
        return np.asarray(stored + (self.starts[groups] - self.order.group_starts[groups]))


@kernel
def _place_slots(group_starts: Array, starts: Array) -> None:
    end = 0
    for group in range(len(group_starts) - 1):
        width = 1
        while width < group_starts[group + 1] - group_starts[group]:
            width *= 2
        starts[group] = (end + width - 1) // width * width
        end = starts[group] + width
    starts[-1] = end


@dataclass(frozen=True, slots=True)
class _SlotTarget:
    """The sort's target: it gives rows their places in slots, and has another target write them."""

    writing: Target
    order: SharedOrder

    @property
    def n_positions(self) -> int:
        return int(self.order.slots.starts[-1])

    @property
    def unit_bits(self) -> int:
        return self.order.slots.most_bits

    def unit_bits_in(self, positions: range) -> int:
        return self.order.slots.bits_in(positions)

    def positions(self, source_rows: Array) -> Array:
        # A row's entries mostly come together, so it is looked up once for them all.
        is_first = np.ones(len(source_rows), bool)
        np.not_equal(source_rows[1:], source_rows[:-1], out=is_first[1:])
        firsts = np.flatnonzero(is_first)
        slots = self.order.slots
        stored = slots.order.positions(source_rows[firsts], slots.order.n_source_rows)
        return np.repeat(slots.of_positions(stored), np.diff(firsts, append=len(source_rows)))

    def rows_at(self, positions: range) -> tuple[Array, Array]:
        slots = self.order.slots
        # The first position may lie within a slot, when an error asks for a single row.
        first = np.searchsorted(slots.starts, positions.start, "right") - 1
        _, stop = slots.groups_in(positions)
        stored = np.arange(slots.order.group_starts[first], slots.order.group_starts[stop])
        places = slots.of_positions(stored) - positions.start
        is_inside = (places >= 0) & (places < len(positions))
        rows = slots.order.source_rows(stored[is_inside], slots.order.n_source_rows)
        return rows, places[is_inside]

    def write(
        self, sort: Sort, run: Run, number: int, positions: range, rows: Rows, units: Units
    ) -> Any:
        def of_whole_groups() -> list[range]:
            slots = self.order.slots
            edges = [positions.start, *(positions.start + unit.stop for unit in units())]
            cuts = np.unique(slots.order.group_starts[np.searchsorted(slots.starts, edges)])
            return [range(*cut) for cut in pairwise((cuts - cuts[0]).tolist())]

        return self.writing.write(sort, run, number, positions, rows, of_whole_groups)

    def from_json(self, run: Run, fields: Any) -> Any:
        return self.writing.from_json(run, fields)
