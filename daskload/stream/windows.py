"""Fills windows ahead of need, shuffles them, and cuts them into batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from itertools import groupby

import numpy as np

from daskload.core.arrays import Array, offsets_of
from daskload.core.gather import Selection
from daskload.core.rows import Rows
from daskload.stream.plan import Order, Piece, Window


def shuffled_runs(
    visits: Iterable[tuple[Window, range]],
    order: Order,
    read: Callable[[int], Rows],
    pool: Executor,
) -> Iterator[Selection]:
    """The rows at each visit's places. Two windows are held: this one, and the next being read."""
    stops = ((w, [places for _, places in own]) for w, own in groupby(visits, lambda v: v[0]))
    loading: deque[tuple[Window, list[range], list[Future[Rows]]]] = deque()

    def runs_of_oldest() -> Iterator[Selection]:
        window, runs, futures = loading.popleft()
        rows = _shuffled(window, [future.result() for future in futures], order)
        return (rows[run.start : run.stop] for run in runs)

    for window, runs in stops:
        loading.append((window, runs, [pool.submit(read, piece.group) for piece in window.pieces]))
        if len(loading) == 2:
            yield from runs_of_oldest()
    if loading:
        yield from runs_of_oldest()


def cut(
    next_run: Callable[[], Selection], sizes: Iterable[int], no_rows: Rows
) -> Iterator[Selection]:
    """Cut runs of rows anew, to these sizes."""
    nothing = run = Selection.of([no_rows])
    for size in sizes:
        if size <= len(run):
            yield run[:size]
            run = run[size:]
            continue
        # This one spans windows. Its parts are copied out, so that it keeps none of them alive.
        parts = []
        while size:
            if len(run) == 0:
                run = nothing  # lets the old window go before another is asked for
                run = next_run()
            parts.append(run[:size].take())
            run, size = run[size:], size - len(parts[-1])
        yield Selection.of(parts)


def _shuffled(window: Window, blocks: list[Rows], order: Order) -> Selection:
    rows = Selection.of(blocks)
    if len(rows) > len(window.places):
        firsts = offsets_of([len(block) for block in blocks])
        pieces = zip(firsts, window.pieces, blocks, strict=False)
        rows = rows[np.concatenate([n + _own_rows(p, len(block), order) for n, p, block in pieces])]
    if order.shuffle:
        rows = rows[order.permutation(len(rows), "window", window.places.start)]
    if order.bucket_rows:
        rows = rows[_bucketed(np.diff(rows.locate().offsets[0]), window, order.bucket_rows, order)]
    return rows


def _own_rows(piece: Piece, n_rows: int, order: Order) -> Array:
    """Ranks that divide a group do so at random, or each would keep its rows epoch after epoch."""
    if len(piece.rows) == n_rows:
        return np.arange(n_rows)
    return order.permutation(n_rows, "group", piece.group)[piece.rows.start : piece.rows.stop]


def _bucketed(lengths: Array, window: Window, batch_size: int, order: Order) -> Array:
    """Sort by length the rows of the batches that lie wholly in the window, then shuffle those.

    Rows of the batches at either end stay random: sorted, the longest would meet the shortest.
    """
    head = min((window.share_start - window.places.start) % batch_size, len(lengths))
    n_batches = (len(lengths) - head) // batch_size
    middle = slice(head, head + n_batches * batch_size)
    batches = (head + np.argsort(lengths[middle], kind="stable")).reshape(n_batches, batch_size)
    places = np.arange(len(lengths))
    places[middle] = batches[order.permutation(n_batches, "buckets", window.places.start)].ravel()
    return places
