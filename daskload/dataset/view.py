"""Some or all of a store's rows, as the loader and the jobs see them: by row group."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskload.support.arrays import Array, cut_by_size
from daskload.table.gather import take_rows
from daskload.table.row_set import RowSet
from daskload.table.rows import Rows
from daskload.segments.stored.segment import StoredSegment


class View:
    def __init__(self, store: StoredSegment, members: RowSet | None = None) -> None:
        self.store = store
        self.n_rows = store.manifest.n_rows if members is None else len(members)
        self._members = None if self.n_rows == store.manifest.n_rows else members

    @property
    def is_whole(self) -> bool:
        return self._members is None

    @property
    def id(self) -> str:
        return "all" if self._members is None else self._members.digest

    @property
    def members(self) -> RowSet:
        return self.store.members if self._members is None else self._members

    @cached_property
    def group_rows(self) -> Array:
        """The view's rows in each row group."""
        if self._members is None:
            return np.diff(self.store.group_offsets)
        return self.group_sums(None).astype(np.int64)

    def group_sums(self, weights_of: Callable[[Array], Array] | None) -> Array:
        """Sum a number for each source row, or else 1, over the view's rows in each row group."""
        sums = np.zeros(len(self.store.groups))
        for rows in self.members.chunks():
            weights = weights_of(rows) if weights_of else None
            sums += np.bincount(self.store.groups_of(rows), weights, len(sums))
        return sums

    @cached_property
    def group_bytes(self) -> Array:
        """Their decoded size, if they are as long as the group's other rows."""
        share = self.group_rows / np.diff(self.store.group_offsets)
        return np.ceil(self.store.group_bytes * share).astype(np.int64)

    def contains(self, source_rows: Array) -> Array:
        is_inside = (source_rows >= 0) & (source_rows < self.store.manifest.n_source_rows)
        is_inside[is_inside] = self.members.contains(source_rows[is_inside])
        return is_inside

    def read(self, group: int) -> Rows:
        rows = self.store.read(group)
        return rows if self._members is None else take_rows(rows, self._members.contains(rows.ids))

    def portions(self, n_bytes: int, row_bytes: int = 0) -> list[Portion]:
        """Runs in stored order, of about `n_bytes` each: decoded, plus `row_bytes` a row."""
        store, is_kept = self.store, None
        if self._members is not None:
            stored = store.members.mapped(store.positions).mask()
            is_kept = np.split(
                self._members.mapped(store.positions).mask()[stored], store.group_offsets[1:-1]
            )
        used, portions = np.flatnonzero(self.group_rows), []
        for run in cut_by_size((self.group_bytes + row_bytes * self.group_rows)[used], n_bytes):
            groups = used[run.start : run.stop]
            keep = is_kept and [np.packbits(is_kept[group]) for group in groups]
            sizes = (int(each[groups].sum()) for each in (self.group_rows, self.group_bytes))
            portions.append(Portion(store.narrowed(groups), keep, *sizes))
        return portions


@dataclass(frozen=True, slots=True)
class Portion:
    """One task's share of a view. It carries nothing about the rest."""

    store: StoredSegment
    keep: list[Array] | None  # a bit for each row of each group
    n_rows: int
    n_bytes: int

    def blocks(self) -> Iterator[tuple[Rows, Array | None]]:
        """Each row group's rows, and their names."""
        for group in range(len(self.store.groups)):
            rows, names = self.store.read_named(group)
            if self.keep:
                keep = np.unpackbits(self.keep[group], count=len(rows)).view(bool)
                rows, names = take_rows(rows, keep), None if names is None else names[keep]
            yield rows, names
