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
from daskload.loading.items import ItemBlock, Items
from daskload.loading.plan import EpochPlan, GroupSlice, Order, Window
from daskload.loading.row_source import BlockReader, EpochPieces, RowSource

_MOST_WINDOWS_OF_A_BATCH = 2  # that it may keep mapped

Choice = Callable[[ItemBlock], ItemBlock]


class WindowItems(NamedTuple):
    """The items of a window that has been read."""

    numbered: Callable[[Array], Items]  # by their numbers before any shuffle
    is_mapped: bool = False  # they take little memory, so a third window may be held for a while


class ShuffledWindow:
    """Permutes a window's items as they are asked for: a table of the order would outweigh them."""

    def __init__(self, window: Window, read: WindowItems, order: Order) -> None:
        self._numbered, self.is_mapped = read
        self._shuffle = order.permuting(len(window.places), "window", window.places.start)
        self._by_length: Callable[[Array], Array] = lambda places: places
        if order.bucket_rows:
            lengths = np.empty(len(window.places), np.int32)
            for chunk in chunks_of(len(lengths), 2**16):
                items = self.items(range(chunk.start, chunk.stop))
                sizes = items.group_sizes
                lengths[chunk] = items.rows.lengths(order.bucket_field) if sizes is None else sizes
            self._by_length = _bucketed(lengths, window, order.bucket_rows, order).take

    def items(self, places: range) -> Items:
        numbers = self._by_length(np.arange(places.start, places.stop))
        return self._numbered(self._shuffle(numbers.astype(np.int64, copy=False)))


class WindowSpan(NamedTuple):
    """Consecutive places of a window, which a rank is to deliver."""

    window: ShuffledWindow
    places: range


def shuffled_spans(
    spans: Iterable[tuple[Window, range]],
    order: Order,
    start_reading: Callable[[Window], Callable[[], WindowItems]],
) -> Iterator[WindowSpan]:
    """Reads and shuffles the spans' windows. It holds two: the current one, and the next.

    `start_reading` returns a function that waits for the window.
    """
    loading: deque[tuple[Window, list[range], Callable[[], WindowItems]]] = deque()

    def spans_of_oldest() -> Iterator[WindowSpan]:
        window, ranges, finish = loading.popleft()
        shuffled = ShuffledWindow(window, finish(), order)
        return (WindowSpan(shuffled, places) for places in ranges)

    for window, own_spans in groupby(spans, lambda span: span[0]):
        ranges = [places for _, places in own_spans]
        loading.append((window, ranges, start_reading(window)))
        if len(loading) == 2:
            yield from spans_of_oldest()
    if loading:
        yield from spans_of_oldest()


class Bundle(NamedTuple):
    """Consecutive batches. Their rows are worked out by the thread that gathers them."""

    items: Callable[[], Items]
    sizes: list[int]  # in items


def cut_into_bundles(
    spans: Iterator[WindowSpan],
    drain: Callable[[], object],
    sizes: Iterator[int],
    most: int,
    no_items: Items,
) -> Iterator[Bundle]:
    """Cut the spans' items into batches of these sizes, at `most` so many to a bundle.

    `drain` waits for the bundles that have been given, which hold their windows.
    """
    window: ShuffledWindow | None = None
    places = range(0)  # of that window, which are still to be given
    pending: list[int] = []  # the sizes of the next batches

    def move_on() -> tuple[ShuffledWindow, range]:
        """Takes the next span. That starts reading a third window, so the first must be gone."""
        nonlocal window
        if window and not window.is_mapped:
            window = None
            drain()
        return next(spans)

    while True:
        pending += islice(sizes, most - len(pending))
        if not pending:
            return
        if pending[0] and not places:
            window, places = move_on()
        ends = list(accumulate(pending))
        n_fitting = bisect_right(ends, len(places))
        if window and n_fitting:
            n_items = ends[n_fitting - 1]
            yield Bundle(partial(window.items, places[:n_items]), pending[:n_fitting])
            places = places[n_items:]
            pending = pending[n_fitting:]
            continue
        # This batch spans windows. Its rows are copied out, so that it keeps no memory alive.
        selections = [no_items]
        n_missing = pending[0]
        while n_missing:
            if not (window and places):
                window, places = move_on()
            selections.append(window.items(places[:n_missing]))
            if not window.is_mapped or len(selections) > 1 + _MOST_WINDOWS_OF_A_BATCH:
                selections[-1] = selections[-1].copied()
            places = places[n_missing:]
            n_missing -= len(selections[-1])
        yield Bundle(partial(Items.joined, selections), [pending.pop(0)])


def _bucketed(lengths: Array, window: Window, batch_size: int, order: Order) -> Array:
    """Sort by length the rows of the batches that lie wholly in the window, then shuffle those.

    Rows of the batches at either end stay random: sorted, the longest would meet the shortest.
    """
    places = np.arange(len(lengths), dtype=np.min_scalar_type(len(lengths)))
    for shard in window.shards:
        start, stop = max(shard.start, window.places.start), min(shard.stop, window.places.stop)
        head = min((shard.start - start) % batch_size, stop - start)
        n_batches = (stop - start - head) // batch_size
        first = start + head - window.places.start
        middle = slice(first, first + n_batches * batch_size)
        batches = places[middle][np.argsort(lengths[middle], kind="stable")].reshape(-1, batch_size)
        places[middle] = batches[order.permutation(n_batches, "buckets", start)].ravel()
    return places


class PieceReads:
    """Reads an epoch's pieces on a pool. Those of one run take turns on the same reader."""

    def __init__(self, pieces: EpochPieces, order: Order, pool: Executor) -> None:
        self._pieces, self._pool = pieces, pool
        self._read = pieces.reader()  # without runs it keeps no place, so all threads share it
        # For each run that is under way: its reader, and when that is free. The oldest is first.
        self._open: dict[int, tuple[BlockReader, threading.Event]] = {}
        if pieces.runs is not None:
            used, numbers = np.flatnonzero(pieces.n_items), pieces.runs.numbers
            self._last_pieces = dict(zip(numbers[used].tolist(), used.tolist(), strict=True))
            self._most_open = pieces.runs.n_lanes(order) + 2  # a shard's ends may lie in others

    def start(self, piece: int, then: Choice) -> Future[ItemBlock]:
        """Begins to read a piece. `then` chooses among its items, on the reading thread."""
        if self._pieces.runs is None:
            return self._pool.submit(_read_when, None, self._read, piece, then)
        run = int(self._pieces.runs.numbers[piece])
        is_done = threading.Event()
        read, is_free = self._open.pop(run, None) or (self._pieces.reader(), None)
        future = self._pool.submit(_read_when, is_free, read, piece, then)
        future.add_done_callback(lambda _: is_done.set())
        if piece != self._last_pieces[run]:
            self._open[run] = read, is_done
        if len(self._open) > self._most_open:  # a resumed epoch leaves some runs unfinished
            del self._open[next(iter(self._open))]
        return future


class PieceWindows:
    """Reads windows that are made of pieces, as all are but those in source order."""

    def __init__(self, row_source: RowSource, order: Order, pool: Executor) -> None:
        self._row_source, self._order = row_source, order
        self._pieces = pieces = row_source.pieces(order)
        self._reads = PieceReads(pieces, order, pool)
        n_shards = row_source.n_planned_shards(order)
        self.plan = EpochPlan(
            pieces.n_items, pieces.n_bytes, order, pieces.members, pieces.runs, n_shards
        )

    def start(self, window: Window) -> Callable[[], WindowItems]:
        """Begins to read a window. Calling the result waits for it."""
        futures = [self._reads.start(p.group, partial(self._items_of, p)) for p in window.slices]

        def finish() -> WindowItems:
            pieces = [future.result() for future in futures]
            blocks = [piece.block for piece in pieces]
            n_bytes = int(self._pieces.n_bytes[[wanted.group for wanted in window.slices]].sum())
            self._row_source.check_window(blocks, max(n_bytes, self._order.window.n_bytes))
            is_mapped = 4 * sum(block.private_bytes for block in blocks) < n_bytes
            return WindowItems(Items.numbering(pieces), is_mapped)

        return finish

    def _items_of(self, wanted: GroupSlice, piece: ItemBlock) -> ItemBlock:
        """Ranks divide a piece at random, or each would keep its items epoch after epoch."""
        if len(wanted.rows) == len(piece):
            return piece
        shuffle = self._order.permuting(len(piece), "group", wanted.group)
        return piece.at(shuffle(np.arange(wanted.rows.start, wanted.rows.stop)))


def _read_when(
    is_free: threading.Event | None, read: BlockReader, piece: int, then: Choice
) -> ItemBlock:
    """Reads once the reader is free. The pool starts work in order, so that cannot deadlock."""
    if is_free:
        is_free.wait()
    return then(read(piece))
