"""The batch stream: settings in, batches out. It keeps no position; its shells do."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from daskload.core.arguments import flag, optional_whole_number, whole_number
from daskload.core.arrays import MIB
from daskload.core.bijection import Bijection
from daskload.core.gather import Selection
from daskload.core.rows import Rows
from daskload.core.system import available_cores
from daskload.core.threads import Threads, ahead, result_of
from daskload.dataset.dataset import Dataset
from daskload.dataset.mixture import Mixture, mix
from daskload.loading.batch_schema import Delivery
from daskload.loading.mixing import LARGEST_WINDOW_BYTES, largest_window_bytes
from daskload.loading.options import BUFFER_BYTES, Ranks, StreamOptions, find_ranks
from daskload.loading.plan import Order, RankSchedule
from daskload.loading.row_source import RowSource, Trace
from daskload.loading.source_order import (
    SourceWindows,
    largest_shuffled_bytes,
    refuse_fetching_repeatedly,
)
from daskload.loading.windows import Bundle, SlotWindows, cut, shuffled_visits
from daskload.storage.location import Url

Batch = TypeVar("Batch")
# Makes batches of the given sizes out of consecutive rows. The loop's thread iterates the result.
Collate = Callable[[Selection, list[int], Trace], Iterable[Batch]]

# Batches are collated and handed over in bundles: waking a thread costs as much as a small batch.
_BUNDLE_BYTES, _MAX_BUNDLE_BATCHES, _BUNDLES_AHEAD = 16 * MIB, 128, 4
_WINDOWS_PER_SHARE, _LEAST_WORKER_WINDOW_BYTES = 16, 16 * MIB


@dataclass(frozen=True, slots=True)
class Position:
    """An epoch, and the places in its sequence that no rank has been given yet."""

    order: Order
    remaining: Sequence[range]


class WindowPlan(NamedTuple):
    """How an epoch's windows are made. A state records it, so it resumes on any machine."""

    n_bytes: int
    is_spread: bool = False
    is_source_order: bool = False


class Stream:
    def __init__(
        self,
        dataset: Dataset | Mixture | Url,
        options: StreamOptions,
        *,
        across_processes: bool = False,
    ) -> None:
        self.batch_size = whole_number("batch_size", options.batch_size, minimum=1)
        self.shuffle = _checked_shuffle(options.shuffle)
        self.drop_last = flag("drop_last", options.drop_last)
        self.seed = whole_number("seed", options.seed, minimum=0)
        self.buffer_bytes = optional_whole_number("buffer_bytes", options.buffer_bytes, minimum=1)
        self._bucket_rows = self.batch_size if options.bucket_by_length else None
        self._rank = optional_whole_number("rank", options.rank, minimum=0)
        self._world_size = optional_whole_number("world_size", options.world_size, minimum=1)
        if self._rank is not None and self._world_size is not None:
            self.ranks()
        mixture = dataset if isinstance(dataset, Mixture) else mix([dataset])
        self.delivery = Delivery(mixture, options.fields, options.steps)
        self.row_source = row_source = RowSource(
            mixture, self.delivery.stored, options, across_processes=across_processes
        )
        self.n_rows, self.n_bytes = row_source.n_rows, row_source.n_bytes
        self.default_threads = max(view.segment.default_threads for view in row_source.views)
        self._is_in_workers = across_processes  # each of which has windows of its own
        window_bytes = self.window(self._world_size or 1).n_bytes
        added_bytes = row_source.added_bytes * window_bytes // max(self.n_bytes, window_bytes)
        if added_bytes > 2 * max(window_bytes, BUFFER_BYTES):
            logging.getLogger("daskload").warning(
                "Added fields will take %s bytes in the shuffle buffer, beyond buffer_bytes. Lower "
                "that, leave them out with fields=, or make them part of the dataset's row groups "
                "with daskload.transform(dataset, dest, []).",
                f"{added_bytes:,}",
            )

    def window(self, world_size: int) -> WindowPlan:
        """Raises InputError if no window would give the order that was asked for."""
        views, given = self.row_source.views, self.buffer_bytes
        # Ranks must all plan alike, so only one that is alone may go by its machine's memory.
        most = largest_window_bytes() if world_size == 1 else LARGEST_WINDOW_BYTES
        most = max(most // 2 if self._is_in_workers else most, BUFFER_BYTES)
        if self.shuffle is True and given is None:
            needed = self.row_source.mixing.n_bytes
            n_bytes = min(max(needed, BUFFER_BYTES), most)
            self.row_source.mixing.refuse_sorted_tables(n_bytes)
            return WindowPlan(n_bytes, is_spread=needed > 0)
        needed = largest_shuffled_bytes(views) if self.shuffle is False else 0
        if self.shuffle is not False or not (needed or self.row_source.chances):
            return WindowPlan(given or BUFFER_BYTES)
        n_bytes = given or min(max(needed, BUFFER_BYTES), most)
        if not self.row_source.is_all_cached():
            refuse_fetching_repeatedly(views, n_bytes)
        return WindowPlan(n_bytes, is_source_order=True)

    @property
    def identity(self) -> dict[str, Any]:
        """What a saved position must have been saved from."""
        return {**self.row_source.identity, "shuffle": self.shuffle, "seed": self.seed}

    @property
    def layout(self) -> dict[str, Any]:
        """The settings that decide, besides, which rows share a batch."""
        return {
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "bucket_by_length": self._bucket_rows is not None,
        }

    def load_kernels(self, collate: Collate[Any]) -> None:
        Bijection(1).permutation()
        no_rows = Selection.of([Rows.empty(self.delivery.schema)])
        Selection.numbering(no_rows.blocks)(np.empty(0, np.int64))
        collate(no_rows, [0], self.row_source.origins)

    def ranks(self, inherited: Ranks | None = None) -> Ranks:
        return find_ranks(self._rank, self._world_size, inherited)

    def worker_window(self, world_size: int, earlier_buffer: int | None = None) -> WindowPlan:
        """Workers take consecutive runs of a share, and both read a window that two runs meet in.

        Small windows keep that cheap. Their size ignores the workers, so that the batches do too.
        `earlier_buffer` is the `buffer_bytes` of a state from before windows were recorded.
        """
        window = self.window(world_size) if earlier_buffer is None else WindowPlan(earlier_buffer)
        if self.row_source.runs or window.is_source_order:  # only windows mix runs
            return window
        small = max(self.n_bytes // (world_size * _WINDOWS_PER_SHARE), _LEAST_WORKER_WINDOW_BYTES)
        needed = self.row_source.mixing.n_bytes if window.is_spread else 0
        return window._replace(n_bytes=min(window.n_bytes, max(small, needed)))

    def start_of(self, epoch: int, world_size: int, window: WindowPlan | None = None) -> Position:
        window = window or self.window(world_size)
        order = Order(
            shuffle=self.shuffle is True,
            seed=self.seed,
            epoch=epoch,
            n_shares=world_size,
            window_bytes=window.n_bytes,
            bucket_rows=self._bucket_rows,
            is_spread=window.is_spread,
            is_source_order=window.is_source_order,
        )
        position = Position(order, [range(self.n_rows)])
        if self.schedule(position, world_size).has_empty_batch:
            raise ValueError(
                f"{self.n_rows:,} rows cannot give {world_size} ranks equally many batches of "
                f"{self.batch_size} without an empty one. Pass drop_last=True, or use fewer ranks."
            )
        return position

    def n_steps(self, world_size: int) -> int:
        everything = [range(self.n_rows)]
        return RankSchedule(
            everything, world_size, self.batch_size, drop_last=self.drop_last
        ).n_steps

    def schedule(self, position: Position, world_size: int) -> RankSchedule:
        return RankSchedule(
            position.remaining, world_size, self.batch_size, drop_last=self.drop_last
        )

    def batches(
        self,
        position: Position,
        ranks: Ranks,
        steps: range,
        collate: Collate[Batch],
        threads: int,
    ) -> Generator[Batch, None, None]:
        """`threads` read and decode, one shuffles, and a few collate. Closing ends them all."""
        order, schedule, owner = (
            position.order,
            self.schedule(position, ranks.world_size),
            Threads(),
        )
        kind = SourceWindows if order.is_source_order else SlotWindows
        reading = kind(self.row_source, order, owner.pool(threads, "read"))
        planned = reading.plan.visits(schedule.intervals(ranks.rank, steps))
        visits = shuffled_visits(planned, order, reading.start)
        batch_bytes = (
            self.batch_size * (self.n_bytes + self.row_source.added_bytes) // max(self.n_rows, 1)
        )
        bundle_bytes = min(_BUNDLE_BYTES, max((self.buffer_bytes or BUFFER_BYTES) // 8, 4 * MIB))
        stride = min(bundle_bytes // max(batch_bytes, 1) + 1, _MAX_BUNDLE_BATCHES)
        collators = owner.pool(min(threads, available_cores(), _BUNDLES_AHEAD), "collate")
        unfinished: set[Future[Iterable[Batch]]] = set()

        def make_batches(bundle: Bundle) -> Iterable[Batch]:
            rows = self.delivery.prepared(bundle.rows())
            return collate(rows, bundle.sizes, self.row_source.origins)

        def submit(bundle: Bundle) -> Future[Iterable[Batch]]:
            unfinished.add(future := collators.submit(make_batches, bundle))
            future.add_done_callback(unfinished.discard)
            return future

        sizes = schedule.batch_sizes(ranks.rank, steps)
        no_rows = Rows.empty(self.row_source.schema)
        bundles = cut(visits, lambda: wait(unfinished.copy()), sizes, stride, no_rows)
        with owner:
            for collated in ahead(map(submit, bundles), owner, depth=_BUNDLES_AHEAD):
                for batch in result_of(collated):
                    yield batch
                    owner.refuse_after_fork()


def _checked_shuffle(shuffle: Any) -> bool | Literal["stored"]:
    if not isinstance(shuffle, str):
        return flag("shuffle", shuffle)
    if shuffle != "stored":
        raise TypeError(f'shuffle must be True, False or "stored", not {shuffle!r}.')
    return "stored"
