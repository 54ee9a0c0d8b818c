"""Supplies the rows of an epoch from one or more views: each row once, or drawn by weight.

The plan sees only pieces, each so many rows that one task reads. Without weights a piece is a
row group. With them, an epoch's draws are first divided among the groups, and only when a group
is read among its rows. Both steps space their draws evenly along the weights (systematic
sampling), so a row comes its expected number of times, give or take one or two.

With `groups=`, a piece's items are its groups of rows (`groups.py`), and nothing is drawn.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from daskload.core.arrays import MIB, Array, offsets_of
from daskload.core.bijection import Bijection
from daskload.core.gather import Block
from daskload.core.rows import Rows
from daskload.core.schema import Schema
from daskload.dataset.concatenation import joined_runs
from daskload.dataset.mixture import Mixture
from daskload.dataset.provenance import RowIdentity, identity_for_batches
from daskload.dataset.random_access import RandomAccess
from daskload.dataset.view import View
from daskload.loading.caches import CachedGroups, KeptBlocks, open_cache
from daskload.loading.groups import ViewGroups
from daskload.loading.items import ItemBlock
from daskload.loading.mixing import DrawnGroups, Mixing, largest_window_bytes, spread
from daskload.loading.options import BUFFER_BYTES, LoaderOptions
from daskload.loading.plan import Order, Runs
from daskload.loading.sampling import DATASET_SHIFT, Chances
from daskload.loading.stats import ReadCounts
from daskload.storage.segment import Segment

_LEAST_PIECE_ROWS = 256
_OVERRUN = 2  # how many times its plan a window or a piece may take

logger = logging.getLogger("daskload")


BlockReader = Callable[[int], ItemBlock]  # of a piece, by its number


class EpochPieces(NamedTuple):
    """What an epoch reads. Each array has a number for each piece."""

    n_items: Array
    n_bytes: Array
    reader: Callable[[], BlockReader]  # each keeps its own place in a run
    members: Array | None  # whose each is, if each member's are to be spread through the epoch
    runs: Runs | None


class Origins(NamedTuple):
    """Where a batch's rows came from. None stands for the plain case."""

    row_ids: Array
    dataset_ids: Array | None
    weights: Array | None
    identities: tuple[RowIdentity, ...] = ()  # of each dataset, if a loader made the batch
    group_offsets: Array | None = None  # where each group's rows start, and where the last end

    def split(self, cuts: Sequence[int]) -> Iterator[Origins]:
        """Yields the origins of the rows between each two cuts, which divide no group."""
        row_ids, dataset_ids, weights, identities, offsets = self
        firsts = cuts if offsets is None else np.searchsorted(offsets, cuts).tolist()
        for (start, stop), (first, last) in zip(pairwise(cuts), pairwise(firsts), strict=True):
            yield Origins(
                row_ids[start:stop],
                None if dataset_ids is None else dataset_ids[start:stop],
                None if weights is None else weights[start:stop],
                identities,
                None if offsets is None else offsets[first : last + 1] - start,
            )


Trace = Callable[[Array], Origins]  # from the ids within the stream


class RowSource:
    """Numbers the views' row groups one after another, and reads them by way of any cache."""

    def __init__(
        self, mixture: Mixture, schema: Schema, options: LoaderOptions, *, across_processes: bool
    ) -> None:
        self.views = mixture._views
        self.schema = schema
        self._joined = joined = mixture._joined
        # One of a mixture's datasets may lack a field that the others have.
        self._fields = [
            joined.held(number, schema.names) if joined else schema.names
            for number in range(len(self.views))
        ]
        self._may_overrun = any(view.segment.longest_rows is None for view in self.views)
        self._list_row_groups()
        if self._is_joined or joined:
            mixture._segment.prepare(schema.names)  # once, and not in every worker
        self._find_groups(mixture, options)
        self._size_the_epoch(mixture, options)
        self._open_caches(options, across_processes)
        self._identities = tuple(identity_for_batches(view.segment) for view in self.views)

    def _list_row_groups(self) -> None:
        self._row_groups = [
            (number, group)
            for number, view in enumerate(self.views)
            for group in range(len(view.group_rows))
        ]
        self._group_rows = np.concatenate([view.group_rows for view in self.views])
        self._group_bytes = np.concatenate([view.group_bytes for view in self.views])
        segments = [view.segment for view in self.views]
        members = [member.segment for segment in segments for member in segment.members]
        n_groups = [len(member.group_rows) for member in members]
        self._members = np.repeat(np.arange(len(members)), n_groups)
        self._is_shuffled = np.repeat([member.is_shuffled for member in members], n_groups)
        self._is_joined = len(members) > len(self.views)
        runs = joined_runs([(len(s.group_rows), s.group_runs) for s in segments])
        self.runs = None if runs is None else Runs(runs, max(s.reader_bytes for s in segments))

    def _find_groups(self, mixture: Mixture, options: LoaderOptions) -> None:
        self.groups: list[ViewGroups] = []  # for each view, with `groups=`
        self._group_items = self._group_rows
        self._grouping: str | None = None
        if options.groups is None:
            return
        if mixture._shares is not None:
            raise ValueError(
                "A mixture with weights draws single rows, and groups= gives each group once. "
                "Leave the weights out of mix; a dataset that is listed twice comes twice."
            )
        self.groups = [ViewGroups(view, options.groups, options.group_rows) for view in self.views]
        self._group_items = np.concatenate([groups.n_items for groups in self.groups])
        self._grouping = f"groups of {options.groups}, with group_rows={options.group_rows}"
        for groups in self.groups:  # once, and not in every worker
            if options.shuffle is False:
                groups.sort_by_source()
            elif options.cache is not None:
                groups.read_sizes()

    def _size_the_epoch(self, mixture: Mixture, options: LoaderOptions) -> None:
        self.n_rows = options.epoch_rows or len(mixture)
        self.n_bytes = int(self._group_bytes.sum()) * self.n_rows // max(len(mixture), 1)
        is_plain = (
            options.weights is None and mixture._shares is None and self.n_rows == len(mixture)
        )
        self.n_items = int(self._group_items.sum()) if self.groups else self.n_rows
        self.chances = None if is_plain else Chances.of(mixture, options.weights)
        if self.chances:  # the drawn rows may be longer or shorter than the rest
            gaps = (self.chances.drawn_bytes - self._group_bytes) / np.maximum(self._group_rows, 1)
            extra = math.fsum(gaps * self.chances.by_group) * self.n_rows / len(mixture)
            self.n_bytes = max(self.n_bytes + int(extra), 0)
        n_added = sum(int(each.sum()) for each in map(View.added_bytes, self.views, self._fields))
        self.added_bytes = n_added * self.n_rows // max(len(mixture), 1)

    def _open_caches(self, options: LoaderOptions, across_processes: bool) -> None:
        self.counts = ReadCounts()
        self.cache = open_cache(
            options.cache, options.cache_bytes, across_processes=across_processes
        )
        self._cached: list[CachedGroups] = []  # for each view, if there is a cache
        if self.cache is not None:
            for view, fields in zip(self.views, self._fields, strict=True):
                self._cached.append(CachedGroups(view, fields, self.cache, self.counts))
        n_file_bytes = sum(view.segment.n_file_bytes for view in self.views)
        is_default = self.cache is None and options.buffer_bytes is None
        stays_mapped = is_default and n_file_bytes <= largest_window_bytes()
        self._mapped = KeptBlocks(BUFFER_BYTES if stays_mapped else 0)

    @property
    def identity(self) -> dict[str, Any]:
        """Names the rows and their weights. States hold these texts, and compare them whole."""
        sampling = f"{self.n_rows} rows by {self.chances.digest}" if self.chances else None
        return {
            "dataset": "+".join(view.segment.id for view in self.views),
            "view": "+".join(view.id for view in self.views),
            "sampling": sampling or self._grouping,
        }

    @cached_property
    def mixing(self) -> Mixing:
        return Mixing(self.views, BUFFER_BYTES)

    def n_planned_shards(self, order: Order) -> int:
        """Returns 1 if ranks must have windows in common: each has too few groups to mix alone."""
        if not order.window.is_spread:
            return order.n_shards
        is_enough = self.n_bytes // order.n_shards >= min(self.mixing.n_bytes, order.window.n_bytes)
        return order.n_shards if is_enough else 1

    def is_all_cached(self) -> bool:
        """Whether a cache has room for all the rows."""
        n_bytes = int(self._group_bytes.sum()) + self.added_bytes
        return self.cache is not None and n_bytes <= self.cache.max_bytes

    def whole_groups(self, order: Order) -> EpochPieces:
        """Makes a piece of each row group."""
        members = self._members if self._is_joined else None
        reader = partial(self._reader, order)
        return EpochPieces(
            self._group_items, self._planned_bytes(order), reader, members, self.runs
        )

    def _planned_bytes(self, order: Order) -> Array:
        """Counts a row group that one large group has swollen as less than it is.

        Each window leaves room for the largest piece, so all would shrink, and mix little. This
        way only the window that has it grows.
        """
        if not (self.groups and self.n_rows):
            return self._group_bytes
        usual = int(np.median(self._group_bytes[self._group_rows > 0]))
        most_bytes = max(_OVERRUN * usual, order.window.n_bytes // 4)
        return np.asarray(np.minimum(self._group_bytes, most_bytes))

    def _divide_groups(self, order: Order, whole: EpochPieces) -> tuple[Array, Array, Array | None]:
        """Returns, for each row group, the items that it gives, its pieces and its member."""
        chances = self.chances
        n_pieces = np.ones_like(self._group_rows)
        draws, n_bytes, members = whole.n_items, whole.n_bytes, whole.members
        if chances is not None:
            draws = drawn(chances.by_group, self.n_rows, order, "groups")
            # A group drawn many times over is cut up, so that its rows spread through the epoch.
            n_pieces = -(-draws // np.maximum(self._group_rows, _LEAST_PIECE_ROWS))
            n_bytes = -(-chances.drawn_bytes * draws // np.maximum(self._group_rows, 1))
            most_bytes = np.concatenate([_most_piece_bytes(view.segment) for view in self.views])
            n_pieces = np.maximum(n_pieces, -(-n_bytes // most_bytes))
        if order.window.is_spread and self.runs is None:
            known = DrawnGroups(self._members, self._is_shuffled, draws, n_bytes, n_pieces)
            found = spread(known, self.n_planned_shards(order), order.window.n_bytes)
            if found is not None:
                members, n_pieces = found
        return draws, n_pieces, members

    def pieces(self, order: Order) -> EpochPieces:
        """Draws this epoch's rows, and divides them into pieces."""
        whole = self.whole_groups(order)
        chances = self.chances
        draws, n_pieces, members = self._divide_groups(order, whole)
        if chances is None and (n_pieces <= 1).all():
            return whole._replace(members=members)
        groups = np.repeat(np.arange(len(draws)), n_pieces)
        turns = np.arange(len(groups)) - offsets_of(n_pieces)[groups]
        n_items = -((turns - draws[groups]) // n_pieces[groups])

        def read(read_group: BlockReader, piece: int) -> ItemBlock:
            group = int(groups[piece])
            items = read_group(group)
            if chances is None and n_pieces[group] == 1:
                return items
            # In a fixed order, neighbours would always be drawn together or never.
            mixed = Bijection(len(items), "draws", order.seed, order.epoch, group).permutation()
            taken = np.arange(turns[piece], draws[group], n_pieces[group])
            if chances is not None:
                of_rows = chances.of_rows(items.block.ids()[mixed])
                counts = drawn(of_rows, int(draws[group]), order, group)
                taken = np.searchsorted(np.cumsum(counts), taken, side="right")
            return items.at(mixed[taken])

        group_bytes = whole.n_bytes if chances is None else chances.drawn_bytes
        sizes = -(-group_bytes[groups] * n_items // whole.n_items[groups])
        members = None if members is None else members[groups]
        # Each turn is a pass of its own through a run.
        runs = self.runs
        if runs is not None:
            runs = runs._replace(numbers=runs.numbers[groups] + turns * len(draws))
        return EpochPieces(n_items, sizes, lambda: partial(read, whole.reader()), members, runs)

    @cached_property
    def random_access(self) -> RandomAccess | None:
        """Reads single rows of the first view, if its parts or the cache can give all of them."""
        view, fields = self.views[0], self._fields[0]
        if self.cache is None:
            mapped = RandomAccess(view, fields)
            return mapped if mapped.holds_every_group() else None
        if not self.is_all_cached():
            return None
        return RandomAccess(view, fields, self._cached[0], maps_parts=False)

    def count_single_rows(self, n_rows: int) -> None:
        """Adds their share of the first view's files to the bytes read."""
        if self.cache is None:
            segment = self.views[0].segment
            self.counts.add(segment.n_file_bytes * n_rows // segment.n_rows)

    def _reader(self, order: Order) -> BlockReader:
        """Makes a reader of row groups, which keeps one view open at a time."""
        reader_of = lru_cache(1)(
            lambda number: self.views[number].block_reader(self._fields[number])
        )

        def read(index: int) -> ItemBlock:
            block = self._read(reader_of, index)
            if not self.groups:
                return ItemBlock(block)
            number, row_group = self._row_groups[index]
            return self.groups[number].items_of(row_group, block, order, key=index)

        return read

    def check_window(self, blocks: list[Block], planned_bytes: int) -> None:
        """Warns once if a window far outgrows its plan, as it can where row sizes are unknown."""
        if not self._may_overrun:
            return
        held = zip(self.views, self._fields, strict=True)
        added = {name for view, names in held for name in names if view.segment.version_of([name])}
        planned = [name for name in self.schema.names if name not in added]
        n_bytes = sum(b.rows.only(planned).n_bytes * b.n_rows // len(b.rows) for b in blocks)
        if n_bytes > _OVERRUN * planned_bytes:
            self._may_overrun = False
            logger.warning(
                "The shuffle buffer holds %s bytes where %s were planned: the chosen rows are "
                "longer than the rest, and neither format 1 nor another program's Parquet records "
                "their sizes. Lower buffer_bytes, or write the dataset anew: "
                "daskload.transform(dataset, dest, []).",
                f"{n_bytes:,}",
                f"{planned_bytes:,}",
            )

    def origins(self, ids: Array, group_sizes: Array | None = None) -> Origins:
        offsets = None if group_sizes is None else offsets_of(group_sizes)
        weights = (1 / self.chances.of_rows(ids)).astype(np.float32) if self.chances else None
        if len(self.views) == 1:
            return Origins(ids, None, weights, self._identities, offsets)
        row_ids = ids & ((1 << DATASET_SHIFT) - 1)
        dataset_ids = ids >> DATASET_SHIFT
        return Origins(row_ids, dataset_ids, weights, self._identities, offsets)

    def _read(self, reader_of: Callable[[int], Callable[[int], Block]], index: int) -> Block:
        number, group = self._row_groups[index]
        if self._cached:
            block = self._cached[number].get(group)
            if block is None:
                block = reader_of(number)(group)
                self._cached[number].put(group, block)
        else:
            block = self._mapped.get(index) or reader_of(number)(group)
            self._mapped.keep(index, block)
            self.counts.add(self.views[number].segment.stored_bytes(group, self._fields[number]))
        if self._joined is None:
            return block
        rows = self._joined.adapted(number, block.rows, self.schema.names)
        return replace(block, rows=Rows(rows.ids | number << DATASET_SHIFT, rows.columns))


def _most_piece_bytes(segment: Segment) -> Array:
    """Limits each group's pieces; but not where sizes are unknown, to keep format 1's order."""
    if segment.longest_rows is None:
        return np.full(len(segment.group_rows), 2**62)
    return np.asarray(np.maximum(_OVERRUN * segment.group_bytes, MIB))


def drawn(weights: Array, n_draws: int, order: Order, purpose: int | str) -> Array:
    """Counts each item's draws. The counts sum to `n_draws`, and a weight of 0 gets none."""
    first = Bijection(2**20, "offset", order.seed, order.epoch, purpose).forward(np.zeros(1))[0]
    ends = np.cumsum(weights)
    reached = np.minimum(ends / ends[-1] * n_draws + first / 2**20, n_draws).astype(np.int64)
    return np.asarray(np.diff(reached, prepend=0))
