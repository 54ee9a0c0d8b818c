"""What an epoch is made of: one or more views, with each row once or drawn by weight.

The plan sees only slots, each so many rows that are read together. Without weights a slot is a
row group. With them, an epoch's draws are first shared among the groups, and only when a group
is read among its rows. Both steps space their draws evenly along the weights (systematic
sampling), so a row comes its expected number of times, give or take one or two.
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

from daskload.core.arguments import optional_whole_number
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
from daskload.loading.caches import CachedGroups, KeptBlocks, cache_key, open_cache
from daskload.loading.mixing import Groups, Mixing, largest_window_bytes, spread
from daskload.loading.options import BUFFER_BYTES, StreamOptions
from daskload.loading.plan import Order, Runs
from daskload.loading.sampling import DATASET_SHIFT, Chances
from daskload.loading.stats import ReadCounts
from daskload.storage.segment import Segment

_LEAST_SLOT_ROWS = 256
_OVERRUN = 2  # how many times its plan a window or a slot may take

logger = logging.getLogger("daskload")


BlockReader = Callable[[int], Block]  # of a slot, by its number


class Slots(NamedTuple):
    rows: Array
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

    def split(self, cuts: Sequence[int]) -> Iterator[Origins]:
        """Those of each run of rows between `cuts`."""
        row_ids, dataset_ids, weights, identities = self
        for start, stop in pairwise(cuts):
            yield Origins(
                row_ids[start:stop],
                None if dataset_ids is None else dataset_ids[start:stop],
                None if weights is None else weights[start:stop],
                identities,
            )


Trace = Callable[[Array], Origins]  # from the ids within the stream


class RowSource:
    def __init__(
        self, mixture: Mixture, schema: Schema, options: StreamOptions, *, across_processes: bool
    ) -> None:
        self.views, self.schema = mixture._views, schema
        self._joined = joined = mixture._joined
        # One of a mixture's datasets may lack a field that the others have.
        self._fields = [
            joined.held(number, schema.names) if joined else schema.names
            for number in range(len(self.views))
        ]
        self._cache_keys = list(map(cache_key, self.views, self._fields))
        self._may_overrun = any(view.segment.longest_rows is None for view in self.views)
        self._groups = [(n, g) for n, v in enumerate(self.views) for g in range(len(v.group_rows))]
        self._group_rows = np.concatenate([view.group_rows for view in self.views])
        self._group_bytes = np.concatenate([view.group_bytes for view in self.views])
        counts = [len(m.segment.group_rows) for view in self.views for m in view.segment.members]
        self._members = np.repeat(np.arange(len(counts)), counts)
        is_shuffled = [m.segment.is_shuffled for view in self.views for m in view.segment.members]
        self._is_shuffled = np.repeat(is_shuffled, counts)
        self._is_joined = len(counts) > len(self.views)
        segments = [view.segment for view in self.views]
        runs = joined_runs([(len(s.group_rows), s.group_runs) for s in segments])
        self.runs = None if runs is None else Runs(runs, max(s.reader_bytes for s in segments))
        if self._is_joined or joined:
            mixture._segment.all_categories(schema.names)  # once, and not in every worker
        epoch_rows = optional_whole_number("epoch_rows", options.epoch_rows, minimum=1)
        self.n_rows = epoch_rows or len(mixture)
        self.n_bytes = int(self._group_bytes.sum()) * self.n_rows // max(len(mixture), 1)
        is_plain = (
            options.weights is None and mixture._shares is None and self.n_rows == len(mixture)
        )
        self.chances = None if is_plain else Chances.of(mixture, options.weights)
        if self.chances:  # the drawn rows may be longer or shorter than the rest
            gaps = (self.chances.drawn_bytes - self._group_bytes) / np.maximum(self._group_rows, 1)
            extra = math.fsum(gaps * self.chances.by_group) * self.n_rows / len(mixture)
            self.n_bytes = max(self.n_bytes + int(extra), 0)
        n_added = sum(int(each.sum()) for each in map(View.added_bytes, self.views, self._fields))
        self.added_bytes = n_added * self.n_rows // max(len(mixture), 1)
        cache_bytes = optional_whole_number("cache_bytes", options.cache_bytes, minimum=0)
        self.cache = open_cache(options.cache, cache_bytes, across_processes=across_processes)
        n_file_bytes = sum(view.segment.n_file_bytes for view in self.views)
        is_default = self.cache is None and options.buffer_bytes is None
        stays_mapped = is_default and n_file_bytes <= largest_window_bytes()
        self._mapped = KeptBlocks(BUFFER_BYTES if stays_mapped else 0)
        self.counts = ReadCounts()
        self._identities = tuple(identity_for_batches(view.segment) for view in self.views)

    @property
    def identity(self) -> dict[str, Any]:
        return {
            "dataset": "+".join(view.segment.id for view in self.views),
            "view": "+".join(view.id for view in self.views),
            "sampling": self.chances and f"{self.n_rows} rows by {self.chances.digest}",
        }

    @cached_property
    def mixing(self) -> Mixing:
        return Mixing(self.views, BUFFER_BYTES)

    def n_planned_shares(self, order: Order) -> int:
        """1 if the ranks must share their windows, as each has too few row groups to mix alone."""
        if not order.is_spread:
            return order.n_shares
        is_enough = self.n_bytes // order.n_shares >= min(self.mixing.n_bytes, order.window_bytes)
        return order.n_shares if is_enough else 1

    def is_all_cached(self) -> bool:
        """Whether a cache has room for all the rows."""
        n_bytes = int(self._group_bytes.sum()) + self.added_bytes
        return self.cache is not None and n_bytes <= self.cache.max_bytes

    def whole_groups(self) -> Slots:
        """A slot for each row group."""
        members = self._members if self._is_joined else None
        return Slots(self._group_rows, self._group_bytes, self._reader, members, self.runs)

    def slots(self, order: Order) -> Slots:
        whole, chances = self.whole_groups(), self.chances
        n_slots, members = np.ones_like(self._group_rows), whole.members
        draws, n_bytes = self._group_rows, self._group_bytes
        if chances is not None:
            draws = drawn(chances.by_group, self.n_rows, order, "groups")
            # A group drawn many times over is cut up, so that its rows spread through the epoch.
            n_slots = -(-draws // np.maximum(self._group_rows, _LEAST_SLOT_ROWS))
            n_bytes = -(-chances.drawn_bytes * draws // np.maximum(self._group_rows, 1))
            most_bytes = np.concatenate([_most_slot_bytes(view.segment) for view in self.views])
            n_slots = np.maximum(n_slots, -(-n_bytes // most_bytes))
        if order.is_spread and self.runs is None:
            known = Groups(self._members, self._is_shuffled, draws, n_bytes, n_slots)
            found = spread(known, self.n_planned_shares(order), order.window_bytes)
            members, n_slots = found or (members, n_slots)
        if chances is None and (n_slots <= 1).all():
            return whole._replace(members=members)
        groups = np.repeat(np.arange(len(draws)), n_slots)
        turns = np.arange(len(groups)) - offsets_of(n_slots)[groups]
        rows = -((turns - draws[groups]) // n_slots[groups])

        def read(read_group: BlockReader, slot: int) -> Block:
            group = int(groups[slot])
            block = read_group(group)
            if chances is None and n_slots[group] == 1:
                return block
            # In a fixed order, neighbours would always be drawn together or never.
            mixed = Bijection(block.n_rows, "draws", order.seed, order.epoch, group).permutation()
            taken = np.arange(turns[slot], draws[group], n_slots[group])
            if chances is not None:
                counts = drawn(chances.of_rows(block.ids()[mixed]), int(draws[group]), order, group)
                taken = np.searchsorted(np.cumsum(counts), taken, side="right")
            return block.at(mixed[taken])

        group_bytes = self._group_bytes if chances is None else chances.drawn_bytes
        sizes = -(-group_bytes[groups] * rows // self._group_rows[groups])
        members = None if members is None else members[groups]
        # Each turn is a pass of its own through a run.
        runs = self.runs and self.runs._replace(
            numbers=self.runs.numbers[groups] + turns * len(draws)
        )
        return Slots(rows, sizes, lambda: partial(read, whole.reader()), members, runs)

    @cached_property
    def random_access(self) -> RandomAccess | None:
        """For the first view, if all its rows can be had singly, from its parts or the cache."""
        view, fields = self.views[0], self._fields[0]
        if self.cache is None:
            mapped = RandomAccess(view, fields)
            return mapped if mapped.holds_every_group() else None
        if not self.is_all_cached():
            return None
        cached = CachedGroups(view, fields, self.cache, self.counts)
        return RandomAccess(view, fields, cached, maps_parts=False)

    def count_single_rows(self, n_rows: int) -> None:
        """Adds their share of the first view's files to the bytes read."""
        if self.cache is None:
            segment = self.views[0].segment
            self.counts.add(segment.n_file_bytes * n_rows // segment.n_rows)

    def _reader(self) -> BlockReader:
        """Of the views' groups, numbered one after another, by way of the cache."""
        reader_of = lru_cache(1)(
            lambda number: self.views[number].block_reader(self._fields[number])
        )
        return partial(self._read, reader_of)

    def check_window(self, blocks: list[Block], planned_bytes: int) -> None:
        """Where rows' sizes are not recorded, a window is planned by their mean."""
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
                *(f"{n_bytes:,}", f"{planned_bytes:,}"),
            )

    def origins(self, ids: Array) -> Origins:
        weights = (1 / self.chances.of_rows(ids)).astype(np.float32) if self.chances else None
        if len(self.views) == 1:
            return Origins(ids, None, weights, self._identities)
        row_ids, dataset_ids = ids & (1 << DATASET_SHIFT) - 1, ids >> DATASET_SHIFT
        return Origins(row_ids, dataset_ids, weights, self._identities)

    def _read(self, reader_of: Callable[[int], BlockReader], index: int) -> Block:
        number, group = self._groups[index]
        view = self.views[number]
        key, fields = f"{self._cache_keys[number]}-{group}", self._fields[number]
        cached = self.cache.get(key, view.segment.schema.only(fields)) if self.cache else None
        block = cached or self._mapped.get(index) or reader_of(number)(group)
        self._mapped.keep(index, block)
        if self.cache and cached is None:
            self.cache.put(key, block)
        if cached is None:
            n_bytes = view.segment.stored_bytes(group, fields)
            self.counts.add(n_bytes, cache_misses=int(self.cache is not None))
        else:
            self.counts.add(cache_hits=1)
        if self._joined is None:
            return block
        rows = self._joined.adapted(number, block.rows, self.schema.names)
        return replace(block, rows=Rows(rows.ids | number << DATASET_SHIFT, rows.columns))


def _most_slot_bytes(segment: Segment) -> Array:
    """There is no limit where sizes are unknown, which keeps the order of format 1."""
    if segment.longest_rows is None:
        return np.full(len(segment.group_rows), 2**62)
    return np.asarray(np.maximum(_OVERRUN * segment.group_bytes, MIB))


def drawn(weights: Array, n_draws: int, order: Order, purpose: int | str) -> Array:
    """How often each item is drawn. The counts sum to `n_draws`, and a weight of 0 gets none."""
    first = Bijection(2**20, "offset", order.seed, order.epoch, purpose).forward(np.zeros(1))[0]
    ends = np.cumsum(weights)
    reached = np.minimum(ends / ends[-1] * n_draws + first / 2**20, n_draws).astype(np.int64)
    return np.asarray(np.diff(reached, prepend=0))
