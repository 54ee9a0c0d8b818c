"""Fills windows ahead of need, shuffles them, and cuts them into batches."""

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from itertools import accumulate, groupby, islice
from typing import NamedTuple

import numpy as np

from daskload.core.arrays import Array, chunks_of
from daskload.core.gather import Block, Selection
from daskload.core.rows import Rows
from daskload.loading.plan import EpochPlan, GroupSlice, Order, Window
from daskload.loading.row_source import BlockReader, RowSource, Slots

_MOST_WINDOWS_OF_A_BATCH = 2  # that it may keep mapped


class WindowRows(NamedTuple):
    numbered: Callable[[Array], Selection]  # by their numbers before any shuffle
    is_mapped: bool = False  # they take little memory, so a third window may be held for a while


class ShuffledWindow:
    """Its order is worked out as rows are asked for: a table of it would outweigh short rows."""

    def __init__(self, window: Window, rows: WindowRows, order: Order) -> None:
        self._numbered, self.is_mapped = rows
        self._shuffle = order.permuting(len(window.places), "window", window.places.start)
        self._by_length: Callable[[Array], Array] = lambda places: places
        if order.bucket_rows:
            lengths = np.empty(len(window.places), np.int32)
            for chunk in chunks_of(len(lengths), 2**16):
                lengths[chunk] = self.rows(range(chunk.start, chunk.stop)).lengths()
            self._by_length = _bucketed(lengths, window, order.bucket_rows, order).take

    def rows(self, places: range) -> Selection:
        numbers = self._by_length(np.arange(places.start, places.stop))
        return self._numbered(self._shuffle(numbers.astype(np.int64, copy=False)))


class Visit(NamedTuple):
    window: ShuffledWindow
    places: range


def shuffled_visits(
    visits: Iterable[tuple[Window, range]],
    order: Order,
    start_reading: Callable[[Window], Callable[[], WindowRows]],
) -> Iterator[Visit]:
    """Two windows are held: this one, and the next being read.

    `start_reading` returns a function that waits for the window.
    """
    stops = ((w, [places for _, places in run]) for w, run in groupby(visits, lambda v: v[0]))
    loading: deque[tuple[Window, list[range], Callable[[], WindowRows]]] = deque()

    def visits_of_oldest() -> Iterator[Visit]:
        window, runs, finish = loading.popleft()
        shuffled = ShuffledWindow(window, finish(), order)
        return (Visit(shuffled, run) for run in runs)

    for window, runs in stops:
        loading.append((window, runs, start_reading(window)))
        if len(loading) == 2:
            yield from visits_of_oldest()
    if loading:
        yield from visits_of_oldest()


class Bundle(NamedTuple):
    """Consecutive batches. Their rows are worked out by the thread that gathers them."""

    rows: Callable[[], Selection]
    sizes: list[int]


def cut(
    visits: Iterator[Visit],
    drain: Callable[[], object],
    sizes: Iterator[int],
    most: int,
    no_rows: Rows,
) -> Iterator[Bundle]:
    """Cut the visits' rows into batches of these sizes, at `most` so many to a bundle.

    `drain` waits for the bundles that have been given, which hold their windows.
    """
    window, places, pending = None, range(0), list[int]()

    def move_on() -> tuple[ShuffledWindow, range]:
        """Asking for a visit starts the read of a third window, so the first must be gone."""
        nonlocal window
        if window and not window.is_mapped:
            window = None
            drain()
        return next(visits)

    while pending := [*pending, *islice(sizes, most - len(pending))]:
        if pending[0] and not places:
            window, places = move_on()
        ends = list(accumulate(pending))
        n_fitting = bisect_right(ends, len(places))
        if window and n_fitting:
            yield Bundle(partial(window.rows, places[: ends[n_fitting - 1]]), pending[:n_fitting])
            places, pending = places[ends[n_fitting - 1] :], pending[n_fitting:]
            continue
        # This batch spans windows. Its parts are copied out, so that it keeps no memory alive.
        parts, n_missing = [Selection.of([no_rows])], pending[0]
        while n_missing:
            if not (window and places):
                window, places = move_on()
            parts.append(window.rows(places[:n_missing]))
            if not window.is_mapped or len(parts) > 1 + _MOST_WINDOWS_OF_A_BATCH:
                parts[-1] = Selection.of([parts[-1].take()])
            places, n_missing = places[n_missing:], n_missing - len(parts[-1])
        yield Bundle(partial(Selection.joined, parts), [pending.pop(0)])


def _bucketed(lengths: Array, window: Window, batch_size: int, order: Order) -> Array:
    """Sort by length the rows of the batches that lie wholly in the window, then shuffle those.

    Rows of the batches at either end stay random: sorted, the longest would meet the shortest.
    """
    places = np.arange(len(lengths), dtype=np.min_scalar_type(len(lengths)))
    for share in window.shares:
        start, stop = max(share.start, window.places.start), min(share.stop, window.places.stop)
        head = min((share.start - start) % batch_size, stop - start)
        n_batches = (stop - start - head) // batch_size
        first = start + head - window.places.start
        middle = slice(first, first + n_batches * batch_size)
        batches = places[middle][np.argsort(lengths[middle], kind="stable")].reshape(-1, batch_size)
        places[middle] = batches[order.permutation(n_batches, "buckets", start)].ravel()
    return places


# Reads an epoch's slots. Those of one run share a reader, and take turns on it.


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
