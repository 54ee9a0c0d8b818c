"""Loops over a stream's epochs and keeps the position, for both `Loader` and `batches`."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, Generic, Protocol, TypeVar

from daskload.core.arguments import flag, optional_whole_number, whole_number
from daskload.loading.batch_schema import DescribesBatches
from daskload.loading.checkpoint import Checkpoints
from daskload.loading.plan import RankSchedule
from daskload.loading.stats import LoaderStats
from daskload.loading.stream import Collate, EpochRemainder, Stream


class _HasRows(Protocol):
    @property
    def row_ids(self) -> Any: ...


Batch = TypeVar("Batch", bound=_HasRows)

logger = logging.getLogger("daskload")


class Epochs(DescribesBatches, ABC, Generic[Batch]):
    _epoch: int
    _start: EpochRemainder | None  # where the running loop began; None is the start of the epoch
    _schedule: RankSchedule | None  # the running loop's
    _n_steps_done: int  # of that schedule

    def __init__(self, stream: Stream, threads: int | None, restart: bool | None) -> None:
        self._stream = stream
        self._checkpoints = Checkpoints(stream)
        self._batch_schema = stream.batch_schema
        self._repeats_epoch = restart is not None and flag("restart", restart)
        self._continues_left_loops = restart is not None and not restart
        self._threads = optional_whole_number("threads", threads, minimum=1)
        self._loaded: EpochRemainder | None = None
        self._n_rows = self._n_batches = 0
        self._seconds = self._seconds_waited = 0.0
        self._move_to(0, None)

    @abstractmethod
    def _collator(self) -> Collate[Batch]:
        """Returns the function that makes an epoch's batches, on background threads."""

    def _finished(self, batch: Batch) -> Any:
        """Turns a batch into what the loop gets, on the loop's thread."""
        return batch

    def _to_read(self, start: EpochRemainder) -> EpochRemainder:
        """Returns the position to read from, for a loop that begins at `start`."""
        return start

    def __len__(self) -> int:
        """The batches in a whole epoch: the same on every rank, and unchanged by a resume."""
        return self._stream.n_steps(self._stream.ranks().world_size)

    def __iter__(self) -> Iterator[Batch]:
        """Nothing happens until the first batch is asked for."""
        asked = time.perf_counter()
        stream = self._stream
        ranks = stream.ranks()
        self._move_to_loop_start()
        start = self._start or stream.start_of(self._epoch, ranks.world_size)
        schedule = stream.schedule(start, ranks.world_size)
        if schedule.n_steps == 0:
            if schedule.n_rows and not self._start:  # a resumed tail may well be this short
                logger.warning(
                    "Epoch %d is empty: %d %s do not fill a batch of %d on each of %d ranks. "
                    "Lower batch_size, or pass drop_last=False.",
                    self._epoch,
                    schedule.n_rows,
                    stream.items_are,
                    stream.batch_size,
                    ranks.world_size,
                )
            self._finish_epoch()
            return
        self._start, self._schedule = start, schedule
        collate = self._collator()
        threads = self._threads or stream.default_threads
        steps = range(schedule.n_steps)
        batches = stream.batches(self._to_read(start), ranks, steps, collate, threads)
        with closing(batches):
            for collated in batches:
                n_rows = collated.row_ids.shape[0]
                batch = self._finished(collated)
                self._n_steps_done += 1
                self._n_rows += n_rows
                self._n_batches += 1
                is_last = self._n_steps_done == schedule.n_steps
                if is_last:
                    batches.close()  # the caller may never come back
                    self._finish_epoch()
                delivered = time.perf_counter()
                self._seconds_waited += delivered - asked
                self._seconds += delivered - asked
                yield batch
                asked = time.perf_counter()
                self._seconds += asked - delivered
                if not is_last and self._schedule is not schedule:
                    raise RuntimeError(
                        "The loader was moved during this loop, by another loop over it, set_epoch "
                        "or load_state_dict. Start a new loop, or give each its own loader."
                    )

    @property
    def epoch(self) -> int:
        """The number of the epoch that the loader is in, from 0.

        It goes up when an epoch's last batch is delivered, or when a loop follows one that was
        left early. With `restart=True` it stays.
        """
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop a given epoch, from its start.

        If a state from the middle of that epoch has been loaded, the loop starts from there.

        Args:
            epoch: Its number, from 0.
        """
        epoch = whole_number("epoch", epoch, minimum=0)
        is_loaded = self._loaded is not None and self._loaded.order.epoch == epoch
        self._move_to(epoch, self._loaded if is_loaded else None)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as plain JSON. All ranks give the same.

        Example:
            >>> loader = Loader(dataset, 1)
            >>> first = next(iter(loader))
            >>> resumed = Loader(dataset, 1)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> len(list(resumed))
            3
        """
        return self._checkpoints.save(self._epoch, self._position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position, with any world size, batch size and buffer size.

        Args:
            state: What `state_dict` returned.

        Raises:
            ValueError: The state comes from other stored rows, or another view or seed.
        """
        epoch, self._loaded = self._checkpoints.load(state)
        self._move_to(epoch, self._loaded)

    @property
    def stats(self) -> LoaderStats:
        """Totals since the loader was made, as a `daskload.LoaderStats`. Printing sums them up."""
        read = self._stream.row_source.counts
        counts = read.bytes_read, read.cache_hits, read.cache_misses
        return LoaderStats(
            self._n_rows, self._n_batches, self._seconds, self._seconds_waited, *counts
        )

    def _move_to_loop_start(self) -> None:
        """Moves on from a loop that was left early, which kept its place so it could be saved."""
        was_left_early = self._n_steps_done > 0
        if was_left_early and not self._continues_left_loops:
            self._finish_epoch()
        else:
            self._move_to(self._epoch, self._position())
        if self._repeats_epoch:
            self._loaded = None  # it was for this loop alone

    def _position(self) -> EpochRemainder | None:
        """Returns None at the start of an epoch, which can then be laid out for any ranks."""
        if self._start is None or self._schedule is None:
            return self._start
        remaining = self._schedule.after(self._n_steps_done)
        is_untouched = sum(map(len, remaining)) == self._stream.n_items
        return None if is_untouched else EpochRemainder(self._start.order, remaining)

    def _move_to(self, epoch: int, start: EpochRemainder | None) -> None:
        self._epoch = epoch
        self._start = start
        self._schedule = None
        self._n_steps_done = 0

    def _finish_epoch(self) -> None:
        self._loaded = None
        self._move_to(self._epoch if self._repeats_epoch else self._epoch + 1, None)
