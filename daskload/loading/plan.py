"""An epoch as a sequence of all rows, fixed by arithmetic before any is read.

    row groups, permuted   |  7  |  2 |  5   | 0 |  3  |  6  | 1 |  4  |
    a share for each rank  |------- rank 0 -------|------- rank 1 ------|
    windows                |----------|-----------|---------|-----------|

A window is what the shuffle buffer holds at once, and its rows are permuted. A place in the
sequence is a plain integer, so progress is a list of intervals whatever the ranks and batches.

Where groups are slices of runs, which can be read only in order, the runs are permuted instead. A
share's runs are then dealt to lanes, which take turns, so that a window has slices of many runs:

    a share                a1 a2 a3 b1 b2 c1 d1 d2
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


@dataclass(frozen=True, slots=True)
class Order:
    """With the data, all that decides the sequence."""

    shuffle: bool
    seed: int
    epoch: int
    n_shares: int
    window_bytes: int
    bucket_rows: int | None = None  # if set, runs of this many rows are alike in length
    is_spread: bool = False  # every window draws on all members
    is_source_order: bool = False  # and not stored order, if there is no shuffle

    def permutation(self, size: int, *purpose: int | str) -> Array:
        return self.permuting(size, *purpose)(np.arange(size))

    def permuting(self, size: int, *purpose: int | str) -> Callable[[Array], Array]:
        if not self.shuffle:
            return lambda places: places
        return Bijection(size, "epoch", self.seed, self.epoch, *purpose).forward


class GroupSlice(NamedTuple):
    """Some rows of a group. Only a group that spans two shares is divided."""

    group: int
    rows: range


@dataclass(frozen=True, slots=True)
class Window:
    places: range  # in the sequence
    shares: tuple[range, ...]  # the ranks' shares that it has a part of
    slices: tuple[GroupSlice, ...]


class Runs(NamedTuple):
    numbers: Array  # of each group's run
    reader_bytes: int

    def n_lanes(self, order: Order) -> int:
        """Their readers may take as much memory as a window."""
        return max(order.window_bytes // self.reader_bytes, 1) if order.shuffle else 1


def share(n_rows: int, n_shares: int, index: int) -> range:
    """One of `n_shares` runs whose lengths differ by at most one, the longer ones first."""
    length, n_longer = divmod(n_rows, n_shares)
    start = index * length + min(index, n_longer)
    return range(start, start + length + (index < n_longer))


def _shares(n_rows: int, n_shares: int) -> list[range]:
    return [share(n_rows, n_shares, index) for index in range(n_shares)]


def _interleaved(members: Array, order: Order) -> Array:
    """Spreads each member's groups evenly, so that every window has its share of each."""
    counts, by_member = np.bincount(members), np.argsort(members, kind="stable")
    turns = np.empty(len(members), np.int64)
    turns[by_member] = np.arange(len(members)) - offsets_of(counts)[members[by_member]]
    return np.argsort(
        (turns + _phases(len(counts), order)[members]) / counts[members], kind="stable"
    )


def _phases(n_members: int, order: Order) -> Array:
    """Random numbers below 1. Neighbouring members, which tend to be alike, get distant ones:
    each pair has one in either half, each four one in every quarter, and so on."""
    numbers, phases = np.arange(n_members), np.zeros(n_members)
    for bit in range(n_members.bit_length() + 8):
        coins = order.permuting(2**32, "members", bit)(numbers >> bit + 1)
        phases += ((numbers >> bit ^ coins) & 1) / 2 ** (bit + 1)
    return phases


def _in_lanes(group_rows: Array, runs: Runs, order: Order, n_shares: int) -> Array:
    """The groups that have rows. Neighbouring runs tend to be alike, so they come far apart."""
    groups = np.flatnonzero(group_rows)
    distinct, numbers = np.unique(runs.numbers[groups], return_inverse=True)
    turns = np.argsort(np.argsort(_phases(len(distinct), order), kind="stable"))[numbers]
    by_turn = np.argsort(turns, kind="stable")
    groups, lanes = groups[by_turn], turns[by_turn] % runs.n_lanes(order)
    starts = offsets_of(group_rows[groups])
    for places in _shares(int(starts[-1]), n_shares):
        # A group that spans two shares stays where it is.
        inner = slice(
            np.searchsorted(starts, places.start), np.searchsorted(starts, places.stop, "right") - 1
        )
        groups[inner] = groups[inner][_interleaved(lanes[inner], order)]
    return groups


class EpochPlan:
    def __init__(
        self,
        group_rows: Array,
        group_bytes: Array,
        order: Order,
        members: Array | None = None,
        runs: Runs | None = None,
        n_shares: int | None = None,
    ) -> None:
        """`members` has each group's member, if they are those of a concatenation.

        With `n_shares=1`, windows are cut without regard to the ranks, which then share some.
        """
        self.order, n_shares = order, n_shares or order.n_shares
        groups = order.permutation(len(group_rows), "groups")
        self._groups = groups[group_rows[groups] > 0]
        if runs is not None and order.shuffle:
            self._groups = _in_lanes(group_rows, runs, order, n_shares)
        elif members is not None and order.shuffle:
            self._groups = self._groups[_interleaved(members[self._groups], order)]
        self._starts = offsets_of(group_rows[self._groups])
        self._bytes = group_bytes[self._groups]
        self._shares = _shares(int(self._starts[-1]), n_shares)
        self._ranks_shares = _shares(int(self._starts[-1]), order.n_shares)

    def visits(self, intervals: Iterable[range]) -> Iterator[tuple[Window, range]]:
        """The windows that ascending intervals pass through, and the places within each."""
        windows: list[Window] = []
        for interval in intervals:
            place = interval.start
            while place < interval.stop:
                if not windows or place >= windows[-1].places.stop:
                    index = bisect_right(self._shares, place, key=lambda share: share.stop)
                    windows = self.windows(index)
                window = windows[bisect_right(windows, place, key=lambda w: w.places.stop)]
                first, stop = window.places.start, min(interval.stop, window.places.stop)
                yield window, range(place - first, stop - first)
                place = stop

    def windows(self, share_index: int) -> list[Window]:
        """Cut a share between groups, into even windows: a small last one would mix poorly."""
        places = self._shares[share_index]
        if not places:
            return []
        first = int(np.searchsorted(self._starts, places.start, side="right")) - 1
        last = int(np.searchsorted(self._starts, places.stop))
        sizes = self._bytes[first:last]
        offsets, n_bytes = offsets_of(sizes), int(sizes.sum())
        room = (
            n_bytes if n_bytes <= self.order.window_bytes else self.order.window_bytes - sizes.max()
        )
        n_windows = -(-n_bytes // max(int(room), 1))
        numbers = offsets[:-1] // -(-n_bytes // n_windows)
        cuts = [first, *(first + 1 + np.flatnonzero(np.diff(numbers))).tolist(), last]
        return [self._window(range(*cut), places) for cut in pairwise(cuts)]

    def _window(self, slots: range, share: range) -> Window:
        starts = self._starts[slots.start : slots.stop + 1].tolist()
        places = range(max(starts[0], share.start), min(starts[-1], share.stop))
        slices = (
            GroupSlice(group, range(max(places.start - start, 0), min(places.stop, stop) - start))
            for group, (start, stop) in zip(
                self._groups[slots.start : slots.stop].tolist(), pairwise(starts), strict=True
            )
        )
        first = bisect_right(self._ranks_shares, places.start, key=lambda each: each.stop)
        last = bisect_right(self._ranks_shares, places.stop - 1, key=lambda each: each.stop)
        return Window(places, tuple(self._ranks_shares[first : last + 1]), tuple(slices))


# Dealing what is left of an epoch to ranks and steps, so that all ranks take equally many.


class RankSchedule:
    """Each rank gets an equal run of the remaining places, and cuts it into batches.

    Dealing `after(n)` again, to the same ranks and batch size, continues exactly as this schedule
    would have. That is why a checkpoint needs the intervals and nothing else.
    """

    def __init__(
        self, remaining: Sequence[range], world_size: int, batch_size: int, *, drop_last: bool
    ) -> None:
        self._remaining, self._world_size, self._batch_size = remaining, world_size, batch_size
        self._drop_last = drop_last
        self._offsets = [0, *accumulate(map(len, remaining))]
        self.n_rows = self._offsets[-1]
        full_steps, rest = divmod(self.n_rows, world_size * batch_size)
        self.n_steps = full_steps + (rest > 0 and not drop_last)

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
        first = share(self.n_rows, self._world_size, rank).start
        start, stop = (first + self._rows_before(rank, step) for step in (steps.start, steps.stop))
        return self._places(start, stop)

    def after(self, n_steps: int) -> list[range]:
        """What remains once every rank has taken `n_steps`."""
        remaining: list[range] = []
        for rank in range(self._world_size):
            run = share(self.n_rows, self._world_size, rank)
            for places in self._places(run.start + self._rows_before(rank, n_steps), run.stop):
                start = (
                    remaining.pop().start
                    if remaining and remaining[-1].stop == places.start
                    else places.start
                )
                remaining.append(range(start, places.stop))
        return remaining

    def _rows_before(self, rank: int, step: int) -> int:
        if self._drop_last or step < max(self.n_steps - 1, 1):
            return step * self._batch_size
        n_rows = len(share(self.n_rows, self._world_size, rank))
        if step == self.n_steps:
            return n_rows
        # The last two batches share the remainder, so no rank is left with a sliver or nothing.
        return n_rows - (n_rows - (step - 1) * self._batch_size) // 2

    def _places(self, start: int, stop: int) -> list[range]:
        """The places of the remaining rows number `start` up to `stop`."""
        places = []
        while start < stop:
            index = bisect_right(self._offsets, start) - 1
            first = self._offsets[index]
            places.append(self._remaining[index][start - first : stop - first])
            start += len(places[-1])
        return places
