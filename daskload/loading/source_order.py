"""Reads an epoch in source order, from rows that are stored in another order.

Each window is a stretch of consecutive source rows, which lie all over their dataset. Where rows
can be had singly from memory, each bundle gathers its own. Otherwise every row group that has some
is read for each window, so windows are large. With `groups=`, a stretch is of whole groups.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

import numpy as np

from daskload.core.arrays import Array, cut_by_size, offsets_of, readable_bytes
from daskload.core.errors import InputError
from daskload.core.system import available_memory
from daskload.dataset.random_access import RandomAccess, spans_of
from daskload.dataset.view import View
from daskload.loading.items import ItemBlock, Items
from daskload.loading.mixing import members_of
from daskload.loading.plan import EpochPlan, Order, Window, shard_range
from daskload.loading.row_source import RowSource, drawn
from daskload.loading.sampling import DATASET_SHIFT
from daskload.loading.windows import PieceReads, WindowItems

_MOST_REMOTE_PASSES = 2


def largest_shuffled_bytes(views: list[View]) -> int:
    """Sizes a window that needs each row group only once or twice in an epoch."""
    shuffled = (member for member in members_of(views) if not member.segment.is_in_source_order)
    return max((int(member.group_bytes.sum()) for member in shuffled), default=0)


def refuse_fetching_repeatedly(views: list[View], window_bytes: int) -> None:
    for member in members_of(views):
        n_bytes = int(member.group_bytes.sum())
        is_remote = not all(file.is_local for file in member.segment.landmarks)
        if (
            is_remote
            and not member.segment.is_in_source_order
            and n_bytes > _MOST_REMOTE_PASSES * window_bytes
        ):
            raise InputError(
                f"shuffle=False gives source order, and {member.segment.name} is stored shuffled, "
                f"so its {readable_bytes(n_bytes)} of rows would be fetched "
                f'{-(-n_bytes // window_bytes):,} times in each epoch. Pass shuffle="stored" and '
                "match results by batch.row_ids, or pass cache= a local folder with room for them."
            )


def _stretches(view: View, group_items: Array, most_bytes: int) -> list[range]:
    """Cuts a view's items in source order into windows. Members' items may differ much in size."""
    members = [member for _, member in view.members]
    first_groups = offsets_of([len(member.group_rows) for member in members])
    counts = np.diff(offsets_of(group_items)[first_groups]).tolist()
    lengths, sizes = [], []
    for member, n_items in zip(members, counts, strict=True):
        if n_items:
            n_bytes = int(member.group_bytes.sum())
            n_cuts = min(-(-n_bytes // most_bytes), n_items)
            lengths += [len(shard_range(n_items, n_cuts, index)) for index in range(n_cuts)]
            sizes += [n_bytes // n_cuts] * n_cuts
    starts = offsets_of(lengths).tolist()
    return [range(starts[run.start], starts[run.stop]) for run in cut_by_size(sizes, most_bytes)]


class SourceWindows:
    """Reads windows in source order. The plan's pieces are stretches, and each fills a window."""

    def __init__(self, row_source: RowSource, order: Order, pool: Executor) -> None:
        self._row_source, self._order = row_source, order
        whole = row_source.whole_groups(order)
        self._reads = PieceReads(whole, order, pool)
        self._first_groups = offsets_of([len(view.group_rows) for view in row_source.views])
        n_draws = max(row_source.n_rows // max(sum(view.n_rows for view in row_source.views), 1), 1)
        group_items = np.split(whole.n_items, self._first_groups[1:-1])
        most_bytes = max(order.window.n_bytes // n_draws, 1)
        self._stretches = [
            (number, stretch)
            for number, view in enumerate(row_source.views)
            for stretch in _stretches(view, group_items[number], most_bytes)
        ]
        self._rows = np.array([len(stretch) for _, stretch in self._stretches], np.int64)
        if row_source.chances:
            sums = np.array([self._chances(piece).sum() for piece in range(len(self._rows))])
            self._rows = drawn(sums, row_source.n_rows, order, "stretches")
        self.plan = EpochPlan(self._rows, np.full_like(self._rows, order.window.n_bytes), order)
        self._singly = self._random_access()

    def start(self, window: Window) -> Callable[[], WindowItems]:
        """Begins to read a window. Calling the result waits for it."""
        [(piece, wanted)] = window.slices
        number, stretch = self._stretches[piece]
        view = self._row_source.views[number]
        places_at = partial(np.add, stretch.start + wanted.start)
        if self._row_source.chances:
            counts = drawn(self._chances(piece), int(self._rows[piece]), self._order, piece)
            repeated = np.repeat(np.arange(stretch.start, stretch.stop), counts)
            places_at = partial(np.take, repeated[wanted.start : wanted.stop])
        if self._singly is not None:
            rows = WindowItems(lambda numbers: self._gather(view.row_set.at(places_at(numbers))))
            return lambda: rows
        places = places_at(np.arange(len(wanted)))
        if self._row_source.groups:
            return self._read_items(number, *self._row_source.groups[number].locate(places))
        return self._read_items(number, *view.locate(view.row_set.at(places)))

    def _gather(self, source_rows: Array) -> Items:
        assert self._singly is not None
        self._row_source.count_single_rows(len(source_rows))
        return Items(self._singly.rows(source_rows))

    def _read_items(
        self, number: int, row_groups: Array, places: Array
    ) -> Callable[[], WindowItems]:
        """Begins to read items of one view, given each one's row group and its place there."""
        by_group = np.argsort(row_groups, kind="stable")
        futures = [
            self._reads.start(
                int(self._first_groups[number]) + group,
                partial(ItemBlock.at, which=places[by_group[span]]),
            )
            for group, span in spans_of(row_groups[by_group]).items()
        ]
        numbers_of = np.empty_like(by_group)
        numbers_of[by_group] = np.arange(len(by_group))

        def finish() -> WindowItems:
            numbered = Items.numbering([future.result() for future in futures])
            return WindowItems(lambda numbers: numbered(numbers_of[numbers]))

        return finish

    def _chances(self, piece: int) -> Array:
        assert self._row_source.chances
        number, stretch = self._stretches[piece]
        rows = self._row_source.views[number].row_set.at(np.arange(stretch.start, stretch.stop))
        return self._row_source.chances.of_rows(rows | number << DATASET_SHIFT)

    def _random_access(self) -> RandomAccess | None:
        """Reads rows singly, if the dataset is larger than a window but fits in memory."""
        view, *others = self._row_source.views
        if others or self._row_source.groups:
            return None
        if largest_shuffled_bytes([view]) <= self._order.window.n_bytes:
            return None
        if view.segment.n_file_bytes > available_memory() // 2:
            return None
        return self._row_source.random_access
