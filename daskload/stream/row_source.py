"""What an epoch is made of: one or more views, with each row once or drawn by weight.

The plan sees only slots, each so many rows that are read together. Without weights a slot is a
row group. With them, an epoch's draws are first shared among the groups, and only when a group
is read among its rows. Both steps space their draws evenly along the weights (systematic
sampling), so a row comes its expected number of times, give or take one or two.
"""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from daskload.dataset.mixture import Mixture
from daskload.dataset.view import View
from daskload.kernels.bijection import Bijection
from daskload.segments.concatenation import Concatenation, joined_runs
from daskload.segments.interface import Reader, Segment
from daskload.segments.row_identity import RowIdentity, identity_for_batches
from daskload.stream.caches import cache_key, open_cache
from daskload.stream.chances import DATASET_SHIFT, Chances
from daskload.stream.options import StreamOptions
from daskload.stream.plan import Order, Runs
from daskload.support.arguments import optional_whole_number
from daskload.support.arrays import MIB, Array, offsets_of
from daskload.table.gather import take_rows
from daskload.table.rows import Rows
from daskload.table.schema import Schema

_LEAST_SLOT_ROWS = 256
_OVERRUN = 2  # how many times its plan a window or a slot may take

logger = logging.getLogger("daskload")


class Slots(NamedTuple):
    rows: Array
    n_bytes: Array
    reader: Callable[[], Reader]  # each keeps its own place in a run
    members: Array | None  # whose each is, if there is a concatenation
    runs: Runs | None


class Origins(NamedTuple):
    """Where a batch's rows came from. None stands for the plain case."""

    row_ids: Array
    dataset_ids: Array | None
    weights: Array | None
    identities: tuple[RowIdentity, ...] = ()  # of each dataset, if a loader made the batch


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
        is_joined = len(counts) > len(self.views)
        self._members = np.repeat(np.arange(len(counts)), counts) if is_joined else None
        segments = [view.segment for view in self.views]
        runs = joined_runs([(len(s.group_rows), s.group_runs) for s in segments])
        self.runs = None if runs is None else Runs(runs, max(s.reader_bytes for s in segments))
        if isinstance(mixture._segment, Concatenation):
            mixture._segment.all_categories(schema.names)  # once, and not in every worker
        epoch_rows = optional_whole_number("epoch_rows", options.epoch_rows, minimum=1)
        self.n_rows = epoch_rows or len(mixture)
        self.n_bytes = int(self._group_bytes.sum()) * self.n_rows // max(len(mixture), 1)
        is_plain = (
            options.weights is None and mixture._shares is None and self.n_rows == len(mixture)
        )
        self._chances = None if is_plain else Chances.of(mixture, options.weights)
        if self._chances:  # the drawn rows may be longer or shorter than the rest
            gaps = (self._chances.drawn_bytes - self._group_bytes) / np.maximum(self._group_rows, 1)
            extra = math.fsum(gaps * self._chances.by_group) * self.n_rows / len(mixture)
            self.n_bytes = max(self.n_bytes + int(extra), 0)
        n_added = sum(int(each.sum()) for each in map(View.added_bytes, self.views, self._fields))
        self.added_bytes = n_added * self.n_rows // max(len(mixture), 1)
        cache_bytes = optional_whole_number("cache_bytes", options.cache_bytes, minimum=0)
        self._cache = open_cache(options.cache, cache_bytes, across_processes=across_processes)
        self.bytes_read = self.cache_hits = self.cache_misses = 0
        self._identities = tuple(identity_for_batches(view.segment) for view in self.views)

    @property
    def identity(self) -> dict[str, Any]:
        return {
            "dataset": "+".join(view.segment.id for view in self.views),
            "view": "+".join(view.id for view in self.views),
            "sampling": self._chances and f"{self.n_rows} rows by {self._chances.digest}",
        }

    def slots(self, order: Order) -> Slots:
        counting, chances = threading.Lock(), self._chances
        reader = partial(self.reader, counting)
        if chances is None:
            return Slots(self._group_rows, self._group_bytes, reader, self._members, self.runs)
        draws = _draws(chances.by_group, self.n_rows, order, "groups")
        # A group drawn many times over is cut up, so that its rows spread through the epoch.
        n_slots = -(-draws // np.maximum(self._group_rows, _LEAST_SLOT_ROWS))
        n_bytes = -(-chances.drawn_bytes * draws // np.maximum(self._group_rows, 1))
        most_bytes = np.concatenate([_most_slot_bytes(view.segment) for view in self.views])
        n_slots = np.maximum(n_slots, -(-n_bytes // most_bytes))
        groups = np.repeat(np.arange(len(draws)), n_slots)
        turns = np.arange(len(groups)) - offsets_of(n_slots)[groups]
        rows = -((turns - draws[groups]) // n_slots[groups])

        def read(read_group: Reader, slot: int) -> Rows:
            group = int(groups[slot])
            block = read_group(group)
            # In a fixed order, neighbours would always be drawn together or never.
            mixed = Bijection(len(block), "draws", order.seed, order.epoch, group).permutation()
            ends = np.cumsum(
                _draws(chances.of_rows(block.ids[mixed]), int(draws[group]), order, group)
            )
            taken = np.arange(turns[slot], draws[group], n_slots[group])
            return take_rows(block, mixed[np.searchsorted(ends, taken, side="right")])

        sizes = -(-chances.drawn_bytes[groups] * rows // self._group_rows[groups])
        members = None if self._members is None else self._members[groups]
        # Each turn is a pass of its own through a run.
        runs = self.runs and self.runs._replace(
            numbers=self.runs.numbers[groups] + turns * len(draws)
        )
        return Slots(rows, sizes, lambda: partial(read, reader()), members, runs)

    def reader(self, counting: threading.Lock) -> Reader:
        """Of the views' groups, numbered one after another, by way of the cache."""
        reader_of = lru_cache(1)(
            lambda number: self.views[number].reader(self._fields[number], may_narrow=True)
        )
        return partial(self._read, reader_of, counting)

    def check_window(self, blocks: list[Rows], planned_bytes: int) -> None:
        """Where rows' sizes are not recorded, a window is planned by their mean."""
        if not self._may_overrun:
            return
        held = zip(self.views, self._fields, strict=True)
        added = {name for view, names in held for name in names if view.segment.version_of([name])}
        planned = [name for name in self.schema.names if name not in added]
        if (
            n_bytes := sum(block.only(planned).n_bytes for block in blocks)
        ) > _OVERRUN * planned_bytes:
            self._may_overrun = False
            logger.warning(
                "The shuffle buffer holds %s bytes where %s were planned: the chosen rows are "
                "longer than the rest, and neither format 1 nor another program's Parquet records "
                "their sizes. Lower buffer_bytes, or write the dataset anew: "
                "daskload.transform(dataset, dest, []).",
                *(f"{n_bytes:,}", f"{planned_bytes:,}"),
            )

    def origins(self, ids: Array) -> Origins:
        weights = (1 / self._chances.of_rows(ids)).astype(np.float32) if self._chances else None
        if len(self.views) == 1:
            return Origins(ids, None, weights, self._identities)
        row_ids, dataset_ids = ids & (1 << DATASET_SHIFT) - 1, ids >> DATASET_SHIFT
        return Origins(row_ids, dataset_ids, weights, self._identities)

    def _read(
        self, reader_of: Callable[[int], Reader], counting: threading.Lock, index: int
    ) -> Rows:
        number, group = self._groups[index]
        view = self.views[number]
        key, fields = f"{self._cache_keys[number]}-{group}", self._fields[number]
        cached = self._cache.get(key, view.segment.schema.only(fields)) if self._cache else None
        rows = reader_of(number)(group) if cached is None else cached
        if self._cache and cached is None:
            self._cache.put(key, rows)
        with counting:
            self.cache_hits += cached is not None
            self.cache_misses += cached is None and self._cache is not None
            self.bytes_read += view.segment.stored_bytes(group, fields) if cached is None else 0
        if self._joined is None:
            return rows
        rows = self._joined.adapted(number, rows, self.schema.names)
        return Rows(rows.ids | number << DATASET_SHIFT, rows.columns)


def _most_slot_bytes(segment: Segment) -> Array:
    """There is no limit where sizes are unknown, which keeps the order of format 1."""
    if segment.longest_rows is None:
        return np.full(len(segment.group_rows), 2**62)
    return np.asarray(np.maximum(_OVERRUN * segment.group_bytes, MIB))


def _draws(weights: Array, n_draws: int, order: Order, purpose: int | str) -> Array:
    """How often each item is drawn. The counts sum to `n_draws`, and a weight of 0 gets none."""
    first = Bijection(2**20, "offset", order.seed, order.epoch, purpose).forward(np.zeros(1))[0]
    ends = np.cumsum(weights)
    reached = np.minimum(ends / ends[-1] * n_draws + first / 2**20, n_draws).astype(np.int64)
    return np.asarray(np.diff(reached, prepend=0))
