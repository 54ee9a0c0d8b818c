"""Streams batches from any position in an epoch. The loaders around it keep the position."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from daskload.core.arrays import MIB
from daskload.core.bijection import Bijection
from daskload.core.gather import Selection
from daskload.core.rows import Rows
from daskload.core.system import available_cores
from daskload.core.threads import Threads, ahead, result_of
from daskload.dataset.dataset import Dataset
from daskload.dataset.mixture import Mixture, mix
from daskload.loading.batch_schema import BatchSchema
from daskload.loading.items import Items
from daskload.loading.mixing import LARGEST_WINDOW_BYTES, largest_window_bytes
from daskload.loading.options import BUFFER_BYTES, LoaderOptions, Ranks, find_ranks
from daskload.loading.plan import Order, RankSchedule, WindowPlan
from daskload.loading.row_source import RowSource, Trace
from daskload.loading.source_order import (
    SourceWindows,
    largest_shuffled_bytes,
    refuse_fetching_repeatedly,
)
from daskload.loading.windows import Bundle, PieceWindows, cut_into_bundles, shuffled_spans
from daskload.storage.location import Url

Batch = TypeVar("Batch")
# Makes batches of the given sizes out of consecutive rows. The loop's thread iterates the result.
Collate = Callable[[Selection, list[int], Trace], Iterable[Batch]]

# Batches are collated and handed over in bundles: waking a thread costs as much as a small batch.
_BUNDLE_BYTES = 16 * MIB
_MAX_BUNDLE_BATCHES = 128
_BUNDLES_AHEAD = 4

_WINDOWS_PER_SHARD = 16  # in DataLoader workers
_LEAST_WORKER_WINDOW_BYTES = 16 * MIB


@dataclass(frozen=True, slots=True)
class EpochRemainder:
    """An epoch, and the places in its sequence that no rank has been given yet."""

    order: Order
    remaining: Sequence[range]


class Stream:
    """Plans epochs, and reads, shuffles and collates their rows on threads."""

    def __init__(
        self,
        dataset: Dataset | Mixture | Url,
        options: LoaderOptions,
        *,
        across_processes: bool = False,
    ) -> None:
        self.batch_size = options.batch_size
        self.shuffle = options.shuffle
        self.drop_last = options.drop_last
        self.seed = options.seed
        self.buffer_bytes = options.buffer_bytes
        self._bucket_rows = self.batch_size if options.bucket_by_length else None
        self._rank = options.rank
        self._world_size = options.world_size
        mixture = dataset if isinstance(dataset, Mixture) else mix([dataset])
        self.batch_schema = BatchSchema(mixture, options.fields, options.steps)
        by_length = options.bucket_by_length
        self._bucket_field = (
            self.checked_sequence(by_length) if isinstance(by_length, str) else None
        )
        self.row_source = row_source = RowSource(
            mixture, self.batch_schema.stored, options, across_processes=across_processes
        )
        self.n_items, self.n_bytes = row_source.n_items, row_source.n_bytes
        self.items_are = "groups" if row_source.groups else "rows"
        self.default_threads = max(view.segment.default_threads for view in row_source.views)
        self._is_in_workers = across_processes  # each of which has windows of its own
        self._warn_of_added_fields(self.window(self._world_size or 1).n_bytes)

    def checked_sequence(self, name: str) -> str:
        """Refuses a field for `bucket_by_length` unless it is a sequence that is being read."""
        sequences = [name for name, type in self.batch_schema.stored if type.kind == "sequence"]
        if name not in sequences:
            raise ValueError(
                f"bucket_by_length={name!r} needs a field of sequences that the loader delivers. "
                f"Choose from {sequences}, or add it to fields=. True goes by the features."
            )
        return name

    def _warn_of_added_fields(self, window_bytes: int) -> None:
        added_bytes = self.row_source.added_bytes * window_bytes // max(self.n_bytes, window_bytes)
        if added_bytes > 2 * max(window_bytes, BUFFER_BYTES):
            logging.getLogger("daskload").warning(
                "Added fields will take %s bytes in the shuffle buffer, beyond buffer_bytes. Lower "
                "that, leave them out with fields=, or make them part of the dataset's row groups "
                "with daskload.transform(dataset, dest, []).",
                f"{added_bytes:,}",
            )

    def window(self, world_size: int) -> WindowPlan:
        """Sizes the windows. Raises InputError if none would give the order that was asked for."""
        views = self.row_source.views
        given = self.buffer_bytes
        # Ranks must all plan alike, so only one that is alone may go by its machine's memory.
        most = largest_window_bytes() if world_size == 1 else LARGEST_WINDOW_BYTES
        most = max(most // 2 if self._is_in_workers else most, BUFFER_BYTES)
        if self.shuffle is True and given is None:
            needed = self.row_source.mixing.n_bytes
            n_bytes = min(max(needed, BUFFER_BYTES), most)
            self.row_source.mixing.refuse_sorted_tables(n_bytes)
            return WindowPlan(n_bytes, is_spread=needed > 0)
        needed = largest_shuffled_bytes(views) if self.shuffle is False else 0
        is_as_stored = not (needed or self.row_source.chances or self.row_source.groups)
        if self.shuffle is not False or is_as_stored:
            return WindowPlan(given or BUFFER_BYTES)
        n_bytes = given or min(max(needed, BUFFER_BYTES), most)
        if not self.row_source.is_all_cached():
            refuse_fetching_repeatedly(views, n_bytes)
        return WindowPlan(n_bytes, is_source_order=True)

    @property
    def identity(self) -> dict[str, Any]:
        """The rows and settings that a loaded state must have in common with this stream."""
        return {**self.row_source.identity, "shuffle": self.shuffle, "seed": self.seed}

    @property
    def layout(self) -> dict[str, Any]:
        """The further settings that decide which rows are in a batch together."""
        return {
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "bucket_by_length": self._bucket_field or self._bucket_rows is not None,
        }

    def load_kernels(self, collate: Collate[Any]) -> None:
        """Runs each kernel once on no rows, so that forked workers find it loaded."""
        Bijection(1).permutation()
        no_rows = Selection.of([Rows.empty(self.batch_schema.delivered)])
        Selection.numbering(no_rows.blocks)(np.empty(0, np.int64))
        collate(no_rows, [0], self.row_source.origins)

    def ranks(self, inherited: Ranks | None = None) -> Ranks:
        return find_ranks(self._rank, self._world_size, inherited)

    def worker_window(self, world_size: int, window: WindowPlan | None = None) -> WindowPlan:
        """Shrinks the windows for DataLoader workers, since two read the one their shards meet in.

        The size does not depend on the number of workers, so the batches do not either.
        """
        window = window or self.window(world_size)
        if self.row_source.runs or window.is_source_order:  # only windows mix runs
            return window
        small = max(self.n_bytes // (world_size * _WINDOWS_PER_SHARD), _LEAST_WORKER_WINDOW_BYTES)
        needed = self.row_source.mixing.n_bytes if window.is_spread else 0
        return window._replace(n_bytes=min(window.n_bytes, max(small, needed)))

    def start_of(
        self, epoch: int, world_size: int, window: WindowPlan | None = None
    ) -> EpochRemainder:
        window = window or self.window(world_size)
        order = Order(
            shuffle=self.shuffle is True,
            seed=self.seed,
            epoch=epoch,
            n_shards=world_size,
            window=window,
            bucket_rows=self._bucket_rows,
            bucket_field=self._bucket_field,
        )
        position = EpochRemainder(order, [range(self.n_items)])
        if self.schedule(position, world_size).has_empty_batch:
            raise ValueError(
                f"{self.n_items:,} {self.items_are} cannot give {world_size} ranks equally many "
                f"batches of {self.batch_size} without an empty one. Pass drop_last=True, or use "
                "fewer ranks."
            )
        return position

    def n_steps(self, world_size: int) -> int:
        everything = [range(self.n_items)]
        return RankSchedule(
            everything, world_size, self.batch_size, drop_last=self.drop_last
        ).n_steps

    def schedule(self, position: EpochRemainder, world_size: int) -> RankSchedule:
        return RankSchedule(
            position.remaining, world_size, self.batch_size, drop_last=self.drop_last
        )

    def batches(
        self,
        position: EpochRemainder,
        ranks: Ranks,
        steps: range,
        collate: Collate[Batch],
        threads: int,
    ) -> Generator[Batch, None, None]:
        """Yields a rank's batches for these steps.

        `threads` threads read and decode, one shuffles, and a few collate. Closing ends them all.
        """
        order = position.order
        schedule = self.schedule(position, ranks.world_size)
        owner = Threads()
        kind = SourceWindows if order.window.is_source_order else PieceWindows
        reading = kind(self.row_source, order, owner.pool(threads, "read"))
        planned = reading.plan.spans(schedule.intervals(ranks.rank, steps))
        spans = shuffled_spans(planned, order, reading.start)
        collators = owner.pool(min(threads, available_cores(), _BUNDLES_AHEAD), "collate")
        unfinished: set[Future[Iterable[Batch]]] = set()

        def make_batches(bundle: Bundle) -> Iterable[Batch]:
            items = bundle.items()
            rows = self.batch_schema.apply_steps(items.rows)
            trace = partial(self.row_source.origins, group_sizes=items.group_sizes)
            return collate(rows, items.batch_rows(bundle.sizes), trace)

        def submit(bundle: Bundle) -> Future[Iterable[Batch]]:
            future = collators.submit(make_batches, bundle)
            unfinished.add(future)
            future.add_done_callback(unfinished.discard)
            return future

        sizes = schedule.batch_sizes(ranks.rank, steps)
        no_rows = Selection.of([Rows.empty(self.row_source.schema)])
        no_items = Items(no_rows, np.empty(0, np.int64) if self.row_source.groups else None)
        bundles = cut_into_bundles(
            spans, lambda: wait(unfinished.copy()), sizes, self._batches_a_bundle(), no_items
        )
        with owner:
            for collated in ahead(map(submit, bundles), owner, depth=_BUNDLES_AHEAD):
                for batch in result_of(collated):
                    yield batch
                    owner.refuse_after_fork()

    def _batches_a_bundle(self) -> int:
        epoch_bytes = self.n_bytes + self.row_source.added_bytes
        batch_bytes = self.batch_size * epoch_bytes // max(self.n_items, 1)
        bundle_bytes = min(_BUNDLE_BYTES, max((self.buffer_bytes or BUFFER_BYTES) // 8, 4 * MIB))
        return min(bundle_bytes // max(batch_bytes, 1) + 1, _MAX_BUNDLE_BATCHES)
