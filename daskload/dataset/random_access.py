"""Reads any rows of a view, in any order, fetching as little as its segment allows."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from daskload.core.arrays import Array
from daskload.core.errors import CorruptDatasetError
from daskload.core.gather import Block, Selection, take_rows, without_ids
from daskload.core.gather_kernels import ROW_BITS
from daskload.core.packed_matrix import Backing
from daskload.core.rows import Rows
from daskload.core.threads import in_parallel
from daskload.dataset.view import View

# Gives a cache's copy of the view's rows in each group of a run; None where it has no room.
Cached = Callable[[list[int]], list[Block | None]]

_MOST_HELD = 2**14  # each is mapped, and a process can map only so many areas
_UNTRIED, _MAPPED, _CACHED, _NOT_HELD = range(4)


class RandomAccess:
    """Holds the row groups that it has met, mapped from their parts or from a cache.

    Any thread may call it.
    """

    def __init__(
        self,
        view: View,
        fields: list[str],
        cached: Cached | None = None,
        *,
        maps_parts: bool = True,
    ) -> None:
        self._view = view
        self._fields = fields
        self._cached = cached
        self._maps_parts = maps_parts
        n_groups = len(view.segment.group_rows)
        empty = Block(Rows.empty(view.segment.schema.only(fields)))
        self._blocks = [empty] * max(n_groups, 1)
        self._table = empty.line[None].repeat(len(self._blocks), axis=0)
        self._backings: dict[int, list[Backing]] = {}
        self._states = np.full(n_groups, _UNTRIED, np.uint8)
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may copy a held one

    def __reduce__(self) -> tuple[Any, ...]:
        return _made_again, (self._view, self._fields, self._cached, self._maps_parts)

    def rows(self, source_rows: Array) -> Selection:
        """Selects these rows, which are all in the view and may repeat."""
        groups, places = self._view.whole.locate(source_rows)
        used = np.unique(groups)
        self._try_to_hold(used)
        states = self._states[groups]
        if self._cached and not self._view.is_whole:
            places = np.where(states == _CACHED, self._view.locate(source_rows)[1], places)
        backings = [each for group in used.tolist() for each in self._backings.get(group, ())]
        held = Selection(
            self._blocks, self._table, groups << ROW_BITS | places, backings, source_rows
        )
        is_held = states != _NOT_HELD
        if is_held.all():
            return held
        rest = read_rows(self._view, source_rows[~is_held], self._fields)
        if not is_held.any():
            return rest
        order = np.argsort(np.argsort(~is_held, kind="stable"))
        return Selection.numbering([Block(held[is_held].take()), Block(rest.take())])(order)

    def holds_every_group(self) -> bool:
        """Tries to hold each of the view's groups, and stops at the first that it cannot."""
        for group in self._view.groups:
            self._try_to_hold(np.array([group]))
            if self._states[group] == _NOT_HELD:
                return False
        return True

    def _try_to_hold(self, groups: Array) -> None:
        if (self._states[groups] == _UNTRIED).any():
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                self._hold(groups[self._states[groups] == _UNTRIED])

    def _hold(self, groups: Array) -> None:
        segment = self._view.segment
        rest = []
        for group in groups.tolist():
            may_map = self._maps_parts and len(self._backings) < _MOST_HELD
            matrices = segment.mapped(group, self._fields) if may_map else None
            if matrices is None:
                rest.append(group)
            else:
                rows = without_ids(int(segment.group_rows[group]), dict(matrices))
                self._keep(group, Block(rows), _MAPPED)
        if self._cached is None:
            self._states[rest] = _NOT_HELD
        elif rest:
            self._hold_cached(self._cached, rest)

    def _hold_cached(self, cached: Cached, groups: list[int]) -> None:
        segment = self._view.segment
        if segment.group_runs is not None:  # the rest of a run would be decoded again
            is_wanted = np.isin(segment.group_runs, segment.group_runs[groups])
            is_wanted &= (self._view.group_rows > 0) & (self._states == _UNTRIED)
            groups = np.flatnonzero(is_wanted).tolist()
        runs = segment.runs_of(groups)
        # Workers start at once. In different orders, each finds what the others have loaded.
        runs = [runs[n] for n in np.random.default_rng(os.getpid()).permutation(len(runs))]
        loaded = in_parallel(cached, runs, segment.default_threads)
        for run, blocks in zip(runs, loaded, strict=True):
            for group, block in zip(run, blocks, strict=True):
                if block is not None and len(self._backings) < _MOST_HELD:
                    self._keep(group, block, _CACHED)
                else:
                    self._states[group] = _NOT_HELD

    def _keep(self, group: int, block: Block, state: int) -> None:
        """Holds a group. Its state is set last, since other threads read that without the lock."""
        self._blocks[group] = block
        self._table[group] = block.line
        self._backings[group] = block.backings
        self._states[group] = state


def _made_again(view: View, fields: list[str], cached: Cached | None, maps: bool) -> RandomAccess:
    return RandomAccess(view, fields, cached, maps_parts=maps)


def read_rows(view: View, source_rows: Array, fields: Sequence[str]) -> Selection:
    """Copies some rows out, a row group at a time, and holds on to no group."""
    segment = view.segment
    if len(source_rows) == 0:
        return Selection.of([Rows.empty(segment.schema.only(fields))])
    distinct, numbers = np.unique(source_rows, return_inverse=True)
    groups, places = view.whole.locate(distinct)
    order = np.argsort(groups << ROW_BITS | places)
    spans = spans_of(groups[order])
    places, ids = places[order], distinct[order]

    def take_run(run: list[int]) -> dict[int, Rows]:
        read = segment.reader(fields, packed=True)
        return {group: take_rows(read(group), places[spans[group]]) for group in run}

    segment.prepare(fields)  # once, and not on every thread
    # Picking is many small steps under the GIL, so threads would slow it.
    picks = ((g, segment.pick(g, places[span], ids[span], fields)) for g, span in spans.items())
    found = {group: rows for group, rows in picks if rows is not None}
    runs = segment.runs_of([group for group in spans if group not in found])
    for more in in_parallel(take_run, runs, segment.default_threads):
        found |= more
    blocks = [found[group] for group in spans]
    if not np.array_equal(np.concatenate([block.ids for block in blocks]), ids):
        raise CorruptDatasetError(
            f"{segment.name} lacks rows that its manifest lists. Run verify()."
        )
    return Selection.numbering(list(map(Block, blocks)))(np.argsort(order)[numbers])


def spans_of(groups: Array) -> dict[int, slice]:
    """Finds the span that each distinct number takes in an ascending array."""
    used, starts = np.unique(groups, return_index=True)
    return dict(zip(used.tolist(), map(slice, starts, [*starts[1:], None]), strict=True))
