"""Some or all of a store's rows, as the loader and the jobs see them: by row group."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from daskload.core.arrays import Array
from daskload.core.gather import take_rows
from daskload.core.rows import Rows
from daskload.dataset.members import Members
from daskload.store.reader import Store


class View:
    def __init__(self, store: Store, members: Members | None = None) -> None:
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
    def members(self) -> Members:
        return Members.everything(self.n_rows) if self._members is None else self._members

    @cached_property
    def group_rows(self) -> Array:
        """The view's rows in each row group."""
        if self._members is None:
            return np.diff(self.store.group_offsets)
        counts = np.zeros(len(self.store.groups), np.int64)
        for rows in self._members.chunks():
            counts += np.bincount(self.groups_of(rows), minlength=len(counts))
        return counts

    @cached_property
    def group_bytes(self) -> Array:
        """Their decoded size, if they are as long as the group's other rows."""
        share = self.group_rows / np.diff(self.store.group_offsets)
        return np.ceil(self.store.group_bytes * share).astype(np.int64)

    def contains(self, source_rows: Array) -> Array:
        is_inside = (source_rows >= 0) & (source_rows < self.store.manifest.n_rows)
        if self._members is not None:
            is_inside[is_inside] = self._members.contains(source_rows[is_inside])
        return is_inside

    def groups_of(self, source_rows: Array) -> Array:
        manifest = self.store.manifest
        positions = manifest.order.positions(source_rows, manifest.n_rows)
        return np.searchsorted(self.store.group_offsets, positions, side="right") - 1

    def read(self, group: int) -> Rows:
        rows = self.store.read(group)
        return rows if self._members is None else take_rows(rows, self._members.contains(rows.ids))
