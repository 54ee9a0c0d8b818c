"""Any rows of a view, from row groups that a cache holds and every process maps into memory."""

from __future__ import annotations

import os
import threading
from typing import Any

import numpy as np

from daskload.dataset.taking import take
from daskload.dataset.view import View
from daskload.stream.caches import Cache, cache_key
from daskload.support.arrays import Array
from daskload.support.threads import in_parallel
from daskload.table.gather import Selection
from daskload.table.rows import Rows

_MOST_MAPPED = 2**14  # Linux lets a process map 65,530 areas in all


class RandomAccess:
    def __init__(self, view: View, fields: list[str], cache: Cache | None) -> None:
        self._view, self._fields, self._cache = view, fields, cache
        self._schema, self._key = view.segment.schema.only(fields), cache_key(view, fields)
        self._mapped = Selection.of_slots(max(len(view.group_rows), 1), self._schema)
        self._is_mapped = np.zeros(len(view.group_rows), bool)
        self._is_tried = np.full(len(view.group_rows), cache is None)
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may copy a held one
        view.locate(np.empty(0, np.int64))  # once, and not in every worker

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomAccess, (self._view, self._fields, self._cache)

    def rows(self, source_rows: Array) -> Selection:
        groups, places = self._view.locate(source_rows)
        if not self._is_tried[groups].all():
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                self._load(np.unique(groups[~self._is_tried[groups]]))
        if (is_held := self._is_mapped[groups]).all():
            return self._mapped.at(groups, places)
        rest = take(self._view, source_rows[~is_held], self._fields)
        if not is_held.any():
            return rest
        held = self._mapped.at(groups[is_held], places[is_held])
        order = np.argsort(np.argsort(~is_held, kind="stable"))
        return Selection.numbering([held.take(), rest.take()])(order)

    def _load(self, groups: Array) -> None:
        segment = self._view.segment
        if (runs := segment.group_runs) is not None:  # the rest of a run would be decoded again
            groups = np.flatnonzero(np.isin(runs, runs[groups]) & (self._view.group_rows > 0))
        wanted = segment.runs_of(groups[~self._is_tried[groups]].tolist())
        # Workers start at once. In different orders, each finds what the others have loaded.
        turns = np.random.default_rng(os.getpid()).permutation(len(wanted))
        for found in in_parallel(self._cached, (wanted[n] for n in turns), segment.default_threads):
            for group, rows in found:
                if rows is not None and np.count_nonzero(self._is_mapped) < _MOST_MAPPED:
                    self._mapped.fill(group, rows)
                    self._is_mapped[group] = True
                self._is_tried[group] = True

    def _cached(self, run: list[int]) -> list[tuple[int, Rows | None]]:
        assert self._cache is not None
        cache, read, found = self._cache, self._view.reader(self._fields, may_narrow=True), []
        for group in run:
            rows = cache.get(key := f"{self._key}-{group}", self._schema)
            if rows is None and not cache.is_full:
                cache.put(key, read(group))
                rows = cache.get(key, self._schema)
            found.append((group, rows))
        return found
