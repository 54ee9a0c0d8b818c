"""Reads an epoch's slots. Those of one run share a reader, and take turns on it."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial

import numpy as np

from daskload.stream.plan import EpochPlan, GroupSlice, Order, Window
from daskload.stream.row_source import BlockReader, RowSource, Slots
from daskload.stream.windows import WindowRows
from daskload.table.gather import Block, Selection


class SlotReads:
    def __init__(self, slots: Slots, order: Order, pool: Executor) -> None:
        self._slots, self._pool = slots, pool
        self._read = slots.reader()  # without runs it keeps no place, so all threads share it
        # For each run that is under way: its reader, and when that is free. The oldest is first.
        self._open: dict[int, tuple[BlockReader, threading.Event]] = {}
        if slots.runs is not None:
            used, numbers = np.flatnonzero(slots.rows), slots.runs.numbers
            self._last_slots = dict(zip(numbers[used].tolist(), used.tolist(), strict=True))
            self._most_open = slots.runs.n_lanes(order) + 2  # a share's ends may lie in others

    def start(self, slot: int, then: Callable[[Block], Block]) -> Future[Block]:
        """`then` chooses among the rows, on the reading thread."""
        if self._slots.runs is None:
            return self._pool.submit(_read_when, None, self._read, slot, then)
        run, is_done = int(self._slots.runs.numbers[slot]), threading.Event()
        read, is_free = self._open.pop(run, None) or (self._slots.reader(), None)
        future = self._pool.submit(_read_when, is_free, read, slot, then)
        future.add_done_callback(lambda _: is_done.set())
        if slot != self._last_slots[run]:
            self._open[run] = read, is_done
        if len(self._open) > self._most_open:  # a resumed epoch leaves some runs unfinished
            del self._open[next(iter(self._open))]
        return future


class SlotWindows:
    """Reads windows that are made of slots, as all are but those in source order."""

    def __init__(self, row_source: RowSource, order: Order, pool: Executor) -> None:
        self._row_source, self._order = row_source, order
        self._slots = slots = row_source.slots(order)
        self._reads = SlotReads(slots, order, pool)
        n_shares = row_source.n_planned_shares(order)
        self.plan = EpochPlan(slots.rows, slots.n_bytes, order, slots.members, slots.runs, n_shares)

    def start(self, window: Window) -> Callable[[], WindowRows]:
        """Begins to read a window. Calling the result waits for it."""
        futures = [self._reads.start(p.group, partial(self._rows_of, p)) for p in window.slices]

        def finish() -> WindowRows:
            blocks = [future.result() for future in futures]
            n_bytes = int(self._slots.n_bytes[[part.group for part in window.slices]].sum())
            self._row_source.check_window(blocks, max(n_bytes, self._order.window_bytes))
            is_mapped = 4 * sum(block.private_bytes for block in blocks) < n_bytes
            return WindowRows(Selection.numbering(blocks), is_mapped)

        return finish

    def _rows_of(self, part: GroupSlice, block: Block) -> Block:
        """Ranks divide a group at random, or each would keep its rows epoch after epoch."""
        if len(part.rows) == block.n_rows:
            return block
        shuffle = self._order.permuting(block.n_rows, "group", part.group)
        return block.at(shuffle(np.arange(part.rows.start, part.rows.stop)))


def _read_when(
    is_free: threading.Event | None, read: BlockReader, slot: int, then: Callable[[Block], Block]
) -> Block:
    """The pool starts work in order, so the read that this waits for is running already."""
    if is_free:
        is_free.wait()
    return then(read(slot))
