"""Starts the reads of an epoch's slots. Those of one run share a reader, and take turns on it."""

import threading
from concurrent.futures import Executor, Future

import numpy as np

from daskload.segments.interface import Reader
from daskload.stream.plan import Order
from daskload.stream.row_source import Slots
from daskload.table.rows import Rows


class SlotReads:
    def __init__(self, slots: Slots, order: Order, pool: Executor) -> None:
        self._slots, self._pool = slots, pool
        self._read = slots.reader()  # without runs it keeps no place, so all threads share it
        # For each run that is under way: its reader, and when that is free. The oldest is first.
        self._open: dict[int, tuple[Reader, threading.Event]] = {}
        if slots.runs is not None:
            used, numbers = np.flatnonzero(slots.rows), slots.runs.numbers
            self._last_slots = dict(zip(numbers[used].tolist(), used.tolist(), strict=True))
            self._most_open = slots.runs.n_lanes(order) + 2  # a share's ends may lie in others

    def start(self, slot: int) -> Future[Rows]:
        if self._slots.runs is None:
            return self._pool.submit(self._read, slot)
        run, is_done = int(self._slots.runs.numbers[slot]), threading.Event()
        read, is_free = self._open.pop(run, None) or (self._slots.reader(), None)
        future = self._pool.submit(_read_when, is_free, read, slot)
        future.add_done_callback(lambda _: is_done.set())
        if slot != self._last_slots[run]:
            self._open[run] = read, is_done
        if len(self._open) > self._most_open:  # a resumed epoch leaves some runs unfinished
            del self._open[next(iter(self._open))]
        return future


def _read_when(is_free: threading.Event | None, read: Reader, slot: int) -> Rows:
    """The pool starts work in order, so the read that this waits for is running already."""
    if is_free:
        is_free.wait()
    return read(slot)
