"""Lays an epoch out as a sequence of all rows, by arithmetic, before any is read.

    row groups, permuted   |  7  |  2 |  5   | 0 |  3  |  6  | 1 |  4  |
    a shard for each rank  |------- rank 0 -------|------- rank 1 ------|
    windows                |----------|-----------|---------|-----------|

A window is what the shuffle buffer holds at once, and its rows are permuted. A place in the
sequence is a plain integer, so progress is a list of intervals whatever the ranks and batches.
`EpochPlan` cuts the sequence into windows, and `RankSchedule` deals its places to ranks and steps.

With `groups=`, the items of the sequence are whole groups of rows (`items.py`). This module does
not know that: what it calls a row is any item, and what it calls a group is always a row group.

A run is a series of groups that can be read only in order, such as the slices of a large row group
in another program's Parquet file. Where there are runs, they are permuted instead of the groups. A
shard's runs are then dealt to lanes, which take turns, so that a window has slices of many runs:

    a shard                a1 a2 a3 b1 b2 c1 d1 d2
    in two lanes           a1 b1 a2 b2 a3 d1 c1 d2
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, repeat
from typing import NamedTuple

import numpy as np

from daskload.core.arrays import Array, offsets_of
from daskload.core.bijection import Bijection


class WindowPlan(NamedTuple):
    """How an epoch's windows are made. A state records it, so it resumes on any machine."""

    n_bytes: int
    is_spread: bool = False  # every window draws on all members
    is_source_order: bool = False  # and not stored order, if there is no shuffle


@dataclass(frozen=True, slots=True)
class Order:
    """Everything besides the data that decides an epoch's sequence."""

    shuffle: bool
    seed: int
    epoch: int
    n_shards: int
    window: WindowPlan
    bucket_rows: int | None = None  # if set, runs of this many rows are alike in length
    bucket_field: str | None = None  # the sequence whose length counts, if not the features'

    def permutation(self, size: int, *purpose: int | str) -> Array:
        return self.permuting(size, *purpose)(np.arange(size))

    def permuting(self, size: int, *purpose: int | str) -> Callable[[Array], Array]:
        if not self.shuffle:
            return lambda places: places
        return Bijection(size, "epoch", self.seed, self.epoch, *purpose).forward


class GroupSlice(NamedTuple):
    """Some rows of a group. Only a group that spans two shards is divided."""

    group: int
    rows: range


@dataclass(frozen=True, slots=True)
class Window:
    places: range  # in the sequence
    shards: tuple[range, ...]  # the ranks' shards that it overlaps
    slices: tuple[GroupSlice, ...]


class Runs(NamedTuple):
    numbers: Array  # of each group's run
    reader_bytes: int

    def n_lanes(self, order: Order) -> int:
        """Counts the runs to read side by side. Their readers may take a window's memory."""
        return max(order.window.n_bytes // self.reader_bytes, 1) if order.shuffle else 1


def shard_range(n_rows: int, n_shards: int, index: int) -> range:
    """Returns one of `n_shards` ranges whose lengths differ by at most one, the longer first."""
    length, n_longer = divmod(n_rows, n_shards)
    start = index * length + min(index, n_longer)
    if index < n_longer:
        length += 1
    return range(start, start + length)


def _shards(n_rows: int, n_shards: int) -> list[range]:
    return [shard_range(n_rows, n_shards, index) for index in range(n_shards)]


def _interleaved(members: Array, order: Order) -> Array:
    """Spreads each member's groups evenly, so that every window has its share of each."""
    counts, by_member = np.bincount(members), np.argsort(members, kind="stable")
    turns = np.empty(len(members), np.int64)
    turns[by_member] = np.arange(len(members)) - offsets_of(counts)[members[by_member]]
    return np.argsort(
        (turns + _phases(len(counts), order)[members]) / counts[members], kind="stable"
    )


def _phases(n_members: int, order: Order) -> Array:
    """Draws a number below 1 for each member.

    Neighbours, which tend to be alike, get distant ones: each pair has one in either half, each
    four one in every quarter, and so on.
    """
    numbers, phases = np.arange(n_members), np.zeros(n_members)
    for bit in range(n_members.bit_length() + 8):
        coins = order.permuting(2**32, "members", bit)(numbers >> bit + 1)
        phases += ((numbers >> bit ^ coins) & 1) / 2 ** (bit + 1)
    return phases


def _in_lanes(group_rows: Array, runs: Runs, order: Order, n_shards: int) -> Array:
    """Deals the groups that have rows to lanes. Neighbouring runs, often alike, come far apart."""
    groups = np.flatnonzero(group_rows)
    distinct, numbers = np.unique(runs.numbers[groups], return_inverse=True)
    turns = np.argsort(np.argsort(_phases(len(distinct), order), kind="stable"))[numbers]
    by_turn = np.argsort(turns, kind="stable")
    groups, lanes = groups[by_turn], turns[by_turn] % runs.n_lanes(order)
    starts = offsets_of(group_rows[groups])
    for places in _shards(int(starts[-1]), n_shards):
        # A group that spans two shards stays where it is.
        inner = slice(
            np.searchsorted(starts, places.start), np.searchsorted(starts, places.stop, "right") - 1
        )
        groups[inner] = groups[inner][_interleaved(lanes[inner], order)]
    return groups


class EpochPlan:
    """Permutes an epoch's groups, and cuts each shard into windows."""

    def __init__(
        self,
        group_rows: Array,
        group_bytes: Array,
        order: Order,
        members: Array | None = None,
        runs: Runs | None = None,
        n_shards: int | None = None,
    ) -> None:
        """`members` has each group's member, if they are those of a concatenation.

        With `n_shards=1`, windows are cut without regard to the ranks, so ranks overlap in some.
        """
        self.order = order
        n_shards = n_shards or order.n_shards
        groups = order.permutation(len(group_rows), "groups")
        self._groups = groups[group_rows[groups] > 0]
        if runs is not None and order.shuffle:
            self._groups = _in_lanes(group_rows, runs, order, n_shards)
        elif members is not None and order.shuffle:
            self._groups = self._groups[_interleaved(members[self._groups], order)]
        self._starts = offsets_of(group_rows[self._groups])
        self._bytes = group_bytes[self._groups]
        self._shards = _shards(int(self._starts[-1]), n_shards)
        self._ranks_shards = _shards(int(self._starts[-1]), order.n_shards)

    def spans(self, intervals: Iterable[range]) -> Iterator[tuple[Window, range]]:
        """Yields the windows that ascending intervals pass through, and the places within each."""
        windows: list[Window] = []
        for interval in intervals:
            place = interval.start
            while place < interval.stop:
                if not windows or place >= windows[-1].places.stop:
                    index = bisect_right(self._shards, place, key=lambda shard: shard.stop)
                    windows = self.windows(index)
                window = windows[bisect_right(windows, place, key=lambda w: w.places.stop)]
                first = window.places.start
                stop = min(interval.stop, window.places.stop)
                yield window, range(place - first, stop - first)
                place = stop

    def windows(self, shard_index: int) -> list[Window]:
        """Cut a shard between groups, into even windows: a small last one would mix poorly."""
        places = self._shards[shard_index]
        if not places:
            return []
        first = int(np.searchsorted(self._starts, places.start, side="right")) - 1
        last = int(np.searchsorted(self._starts, places.stop))
        sizes = self._bytes[first:last]
        offsets = offsets_of(sizes)
        n_bytes = int(sizes.sum())
        most_bytes = self.order.window.n_bytes
        room = n_bytes if n_bytes <= most_bytes else most_bytes - sizes.max()
        n_windows = -(-n_bytes // max(int(room), 1))
        numbers = offsets[:-1] // -(-n_bytes // n_windows)
        cuts = [first, *(first + 1 + np.flatnonzero(np.diff(numbers))).tolist(), last]
        return [self._window(range(*cut), places) for cut in pairwise(cuts)]

    def _window(self, turns: range, shard: range) -> Window:
        starts = self._starts[turns.start : turns.stop + 1].tolist()
        places = range(max(starts[0], shard.start), min(starts[-1], shard.stop))
        slices = (
            GroupSlice(group, range(max(places.start - start, 0), min(places.stop, stop) - start))
            for group, (start, stop) in zip(
                self._groups[turns.start : turns.stop].tolist(), pairwise(starts), strict=True
            )
        )
        first = bisect_right(self._ranks_shards, places.start, key=lambda each: each.stop)
        last = bisect_right(self._ranks_shards, places.stop - 1, key=lambda each: each.stop)
        return Window(places, tuple(self._ranks_shards[first : last + 1]), tuple(slices))


class RankSchedule:
    """Deals what is left of an epoch to ranks and steps, so that all ranks take equally many.

    Each rank gets an equal shard of the remaining places, and cuts it into batches.

    Dealing `after(n)` again, to the same ranks and batch size, continues exactly as this schedule
    would have. That is why a checkpoint needs the intervals and nothing else.
    """

    def __init__(
        self, remaining: Sequence[range], world_size: int, batch_size: int, *, drop_last: bool
    ) -> None:
        self._remaining = remaining
        self._world_size = world_size
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._offsets = [0, *accumulate(map(len, remaining))]
        self.n_rows = self._offsets[-1]
        full_steps, rest = divmod(self.n_rows, world_size * batch_size)
        self.n_steps = full_steps + 1 if rest and not drop_last else full_steps

    @property
    def has_empty_batch(self) -> bool:
        return not self._drop_last and self.n_rows // self._world_size < self.n_steps

    def batch_sizes(self, rank: int, steps: range) -> Iterator[int]:
        full = range(steps.start, min(steps.stop, self.n_steps - 2), steps.step)
        last = steps[len(full) :]
        return chain(
            repeat(self._batch_size, len(full)),
            (self._rows_before(rank, step + 1) - self._rows_before(rank, step) for step in last),
        )

    def intervals(self, rank: int, steps: range) -> list[range]:
        if steps.step > 1:
            return [each for step in steps for each in self.intervals(rank, range(step, step + 1))]
        first = shard_range(self.n_rows, self._world_size, rank).start
        start, stop = (first + self._rows_before(rank, step) for step in (steps.start, steps.stop))
        return self._places(start, stop)

    def after(self, n_steps: int) -> list[range]:
        """Returns the places that remain once every rank has taken `n_steps`."""
        remaining: list[range] = []
        for rank in range(self._world_size):
            shard = shard_range(self.n_rows, self._world_size, rank)
            for places in self._places(shard.start + self._rows_before(rank, n_steps), shard.stop):
                if remaining and remaining[-1].stop == places.start:
                    remaining[-1] = range(remaining[-1].start, places.stop)
                else:
                    remaining.append(places)
        return remaining

    def _rows_before(self, rank: int, step: int) -> int:
        if self._drop_last or step < max(self.n_steps - 1, 1):
            return step * self._batch_size
        n_rows = len(shard_range(self.n_rows, self._world_size, rank))
        if step == self.n_steps:
            return n_rows
        # The last two batches share the remainder, so no rank is left with a sliver or nothing.
        return n_rows - (n_rows - (step - 1) * self._batch_size) // 2

    def _places(self, start: int, stop: int) -> list[range]:
        """Finds the places of the remaining rows number `start` up to `stop`."""
        places = []
        while start < stop:
            index = bisect_right(self._offsets, start) - 1
            first = self._offsets[index]
            places.append(self._remaining[index][start - first : stop - first])
            start += len(places[-1])
        return places
