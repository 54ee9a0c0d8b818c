"""Dealing what is left of an epoch to ranks and steps, so that all ranks take equally many."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, repeat

from daskload.stream.plan import share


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
