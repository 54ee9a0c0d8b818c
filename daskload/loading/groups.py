"""Finds the groups in each row group of a loader's views, and cuts large ones into sets.

A stored group is consecutive rows within one row group, and a view keeps those of them that it
has. With `group_rows`, the number and the sizes of a group's sets follow from its size alone. So
every epoch has as many items, and only which rows share a set is drawn anew.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from daskload.core.arrays import Array, offsets_of
from daskload.core.counting_sort import counting_sort
from daskload.core.errors import InputError
from daskload.core.gather import Block
from daskload.core.jit import kernel
from daskload.core.threads import in_parallel
from daskload.dataset.view import View
from daskload.loading.items import ItemBlock
from daskload.loading.plan import Order

Result = TypeVar("Result")


class ViewGroups:
    """Makes items of a view's groups.

    Attributes:
        n_items: The groups, or their sets, in each row group.
    """

    def __init__(self, view: View, field: str, most_rows: int | None) -> None:
        _require_stored_by(view, field)
        self._view = view
        self._most_rows = most_rows
        self._sizes: dict[int, Array] = {}  # by row group, kept for later epochs
        self._in_source_order = np.empty(0, np.int64)  # the items' numbers in stored order
        n_stored = view.segment.n_groups
        if view.is_whole and most_rows is None and n_stored is not None:
            self.n_items = n_stored
        else:
            self.n_items = np.zeros_like(view.group_rows)
            self.n_items[view.groups] = self._of_each_row_group(self._count_items)

    def read_sizes(self) -> None:
        """Reads all groups' sizes now, so that no worker has to."""
        self._of_each_row_group(self._count_items)

    def items_of(self, row_group: int, block: Block, order: Order, key: int) -> ItemBlock:
        """Makes items of the view's rows in a row group. `key` seeds the cuts, with the epoch."""
        sizes = self._sizes_in(row_group)
        n_sets = self._n_sets(sizes)
        if n_sets.max(initial=0) <= 1:
            return ItemBlock(block, sizes)
        turns = order.permutation(block.n_rows, "sets", key)
        rows, set_sizes = _cut(sizes, n_sets, turns)
        return ItemBlock(block.at(rows), set_sizes)

    def sort_by_source(self) -> None:
        """Works out source order, for `locate`. A group comes where its first row does."""

        def first_rows(row_group: int) -> Array:
            sizes = self._sizes_in(row_group)
            ids = self._view.reader([])(row_group).ids
            return np.repeat(np.minimum.reduceat(ids, offsets_of(sizes)[:-1]), self._n_sets(sizes))

        firsts = np.concatenate([np.empty(0, np.int64), *self._of_each_row_group(first_rows)])
        self._in_source_order = np.argsort(firsts, kind="stable")

    def locate(self, places: Array) -> tuple[Array, Array]:
        """Finds the items at these places of source order: their row groups, and places there."""
        numbers, starts = self._in_source_order[places], offsets_of(self.n_items)
        row_groups = np.searchsorted(starts, numbers, "right") - 1
        return row_groups, numbers - starts[row_groups]

    def _of_each_row_group(self, work: Callable[[int], Result]) -> list[Result]:
        return list(in_parallel(work, self._view.groups, self._view.segment.default_threads))

    def _count_items(self, row_group: int) -> int:
        return int(self._n_sets(self._sizes_in(row_group)).sum())

    def _n_sets(self, sizes: Array) -> Array:
        if self._most_rows is None:
            return np.ones_like(sizes)
        return -(-sizes // min(self._most_rows, self._view.n_rows))

    def _sizes_in(self, row_group: int) -> Array:
        """Counts the view's rows in each group of which it has any."""
        if row_group not in self._sizes:
            view, segment = self._view, self._view.segment
            sizes = segment.group_sizes(row_group)
            if view.group_rows[row_group] < segment.group_rows[row_group]:
                is_held = view.contains(segment.read(row_group, []).ids)
                sizes = np.diff(offsets_of(is_held)[offsets_of(sizes)])
                sizes = sizes[sizes > 0]
            self._sizes[row_group] = sizes.astype(np.min_scalar_type(sizes.max(initial=0)))
        return self._sizes[row_group].astype(np.int64)


def _require_stored_by(view: View, field: str) -> None:
    segment = view.segment
    if segment.group_field == field:
        return
    if field not in segment.schema:
        cure = "Add it with fields= on convert, and pass groups= there too"
        if segment.group_field is not None:
            cure = f"It is stored by the groups of {segment.group_field!r}"
        raise InputError(f"groups={field!r} names no field of {segment.name}. {cure}.")
    members = (member.segment for member in segment.members)
    stray = next((member for member in members if member.group_field != field), segment)
    other = "" if stray.group_field is None else f", but by those of {stray.group_field!r}"
    raise InputError(
        f"{stray.name} is not stored by the groups of {field!r}{other}, so their rows lie apart. "
        f"Write it so with daskload.save(dataset, dest, groups={field!r}), or pass groups= to "
        "convert."
    )


def _cut(sizes: Array, n_sets: Array, turns: Array) -> tuple[Array, Array]:
    """Cuts each group into even sets, which its rows fill in the order of `turns`.

    Returns the rows set by set, ascending within each, and the sets' sizes.
    """
    set_of_row = np.repeat(np.arange(len(sizes)), sizes)
    _deal(turns, sizes, offsets_of(n_sets), np.zeros_like(sizes), set_of_row)
    rows = np.empty_like(turns)
    offsets = counting_sort(np.arange(len(rows)), set_of_row, int(n_sets.sum()), rows)
    return rows, np.diff(offsets)


@kernel
def _deal(turns: Array, sizes: Array, first_sets: Array, n_dealt: Array, homes: Array) -> None:
    """Changes each row's number in `homes` from that of its group to that of its set."""
    for row in turns:
        group = homes[row]
        n_sets = first_sets[group + 1] - first_sets[group]
        homes[row] = first_sets[group] + n_dealt[group] * n_sets // sizes[group]
        n_dealt[group] += 1
