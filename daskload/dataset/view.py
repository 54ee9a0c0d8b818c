"""Presents some or all of a segment's rows to loaders and jobs, row group by row group."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TypeVar

import numpy as np

from daskload.core.arrays import Array, cut_by_size, offsets_of
from daskload.core.gather import Block, take_rows
from daskload.core.row_set import RowSet
from daskload.core.rows import Rows
from daskload.core.threads import in_parallel
from daskload.storage.location import Location
from daskload.storage.segment import Reader, Segment

Result = TypeVar("Result")

# How far the rows in use may exceed their share of a row group before their sizes are read.
_LEEWAY = 1.5


class View:
    """A segment, and the set of its rows that are in use."""

    def __init__(self, segment: Segment, row_set: RowSet | None = None) -> None:
        self.segment = segment
        self.n_rows = segment.n_rows if row_set is None else len(row_set)
        self._chosen = None if self.n_rows == segment.n_rows else row_set

    @property
    def is_whole(self) -> bool:
        return self._chosen is None

    @property
    def name(self) -> str:
        """What titles call these rows."""
        if self.is_whole:
            return self.segment.name
        return f"a view of {self.segment.name} ({self.n_rows:,} of {self.segment.n_rows:,} rows)"

    @property
    def id(self) -> str:
        return "all" if self._chosen is None else self._chosen.digest

    @property
    def row_set(self) -> RowSet:
        return self.segment.row_set if self._chosen is None else self._chosen

    @cached_property
    def members(self) -> list[tuple[int, View]]:
        """Its rows in each of the segment's members, after the id of that member's first row."""
        members = []
        for first_row, member in self.segment.members:
            rows = None
            if self._chosen is not None:
                rows = self._chosen.within(first_row, member.n_source_rows)
            members.append((first_row, View(member, rows)))
        return members

    @property
    def landmarks(self) -> list[tuple[str, Location]]:
        """What a job's workers must be able to see: a file for each folder of members in use."""
        files = (file for _, view in self.members if view.n_rows for file in view.segment.landmarks)
        by_folder = {file.parent.parent.place: file for file in files}
        return [("the dataset", file) for file in by_folder.values()]

    @cached_property
    def group_rows(self) -> Array:
        """The view's rows in each row group."""
        return self.segment.group_rows if self.is_whole else self.group_sums(None).astype(np.int64)

    @property
    def groups(self) -> list[int]:
        """The numbers of the row groups that hold any of its rows."""
        return list(np.flatnonzero(self.group_rows).tolist())

    def group_sums(self, weights_of: Callable[[Array], Array] | None) -> Array:
        """Sum a number for each source row, or else 1, over the view's rows in each row group."""
        sums = np.zeros(len(self.segment.group_rows))
        for rows in self.row_set.chunks():
            weights = weights_of(rows) if weights_of else None
            sums += np.bincount(self.segment.groups_of(rows), weights, len(sums))
        return sums

    @cached_property
    def group_bytes(self) -> Array:
        """The decoded size of the view's rows in each row group."""
        segment = self.segment
        share = self.group_rows / segment.group_rows
        sizes = np.ceil(segment.group_bytes * share).astype(np.int64)
        if segment.longest_rows is None:
            return sizes
        most = np.minimum(segment.group_bytes, self.group_rows * segment.longest_rows)
        return self._measured(sizes, most, np.ones_like)

    def added_bytes(self, fields: Sequence[str]) -> Array:
        """Estimates what added fields take in each group, taking these rows to be typical."""
        share = self.group_rows / self.segment.group_rows
        return np.ceil(self.segment.added_bytes(fields) * share).astype(np.int64)

    def drawn_bytes(self, weights_of: Callable[[Array], Array]) -> Array:
        """Estimates each group's size when as many rows again are drawn from it by weight."""
        if self.segment.longest_rows is None:
            return self.group_bytes
        return self._measured(
            self.group_bytes, self.group_rows * self.segment.longest_rows, weights_of
        )

    def _measured(self, guesses: Array, most: Array, weights_of: Callable[[Array], Array]) -> Array:
        """Reads the rows' sizes in the groups where the most possible is far above the guess."""

        def measure(group: int) -> int:
            ids, sizes = self.segment.row_bytes(group)
            is_held = self.row_set.contains(ids)
            weights = weights_of(ids[is_held]).astype(np.float64)
            # In integers, since an epoch's order must not depend on how floats are summed.
            shares = np.ceil(weights * (2**16 / (weights.max() or 1))).astype(np.int64)
            n_bytes = int(shares @ sizes[is_held]) * len(shares)
            return -(-n_bytes // int(shares.sum())) if shares.any() else int(guesses[group])

        doubtful = np.flatnonzero(most > _LEEWAY * guesses)
        found = guesses.copy()
        found[doubtful] = list(
            in_parallel(measure, doubtful.tolist(), self.segment.default_threads)
        )
        return found

    def contains(self, source_rows: Array) -> Array:
        is_inside = (source_rows >= 0) & (source_rows < self.segment.n_source_rows)
        if self.n_rows < self.segment.n_source_rows:
            is_inside[is_inside] = self.row_set.contains(source_rows[is_inside])
        return is_inside

    def locate(self, source_rows: Array) -> tuple[Array, Array]:
        """Finds each row's group, and its place among the view's rows there."""
        numbers = self.segment.positions(source_rows)
        numbers = numbers if self._positions is None else self._positions.ranks(numbers)
        groups = np.searchsorted(self._group_starts, numbers, "right") - 1
        return groups, numbers - self._group_starts[groups]

    @cached_property
    def _positions(self) -> RowSet | None:
        is_all = self.n_rows == self.segment.n_source_rows
        return None if is_all else self.row_set.mapped(self.segment.positions)

    @cached_property
    def _group_starts(self) -> Array:
        return offsets_of(self.group_rows)

    @cached_property
    def whole(self) -> View:
        return self if self.is_whole else View(self.segment)

    def block_reader(self, fields: Sequence[str]) -> Callable[[int], Block]:
        """Makes a reader of row groups whose rows are only to be gathered, and so stay packed."""
        read = self.segment.reader(fields, packed=True)
        chosen = self._chosen

        def read_chosen(group: int) -> Block:
            block = Block(read(group))
            if chosen is None:
                return block
            return block.at(np.flatnonzero(chosen.contains(block.rows.ids)))

        return read_chosen

    def reader(self, fields: Sequence[str]) -> Reader:
        """Makes a function that reads the view's rows in a row group."""
        read = self.segment.reader(fields)
        chosen = self._chosen

        def read_chosen(group: int) -> Rows:
            rows = read(group)
            return rows if chosen is None else take_rows(rows, chosen.contains(rows.ids))

        return read_chosen

    def scan(
        self, fields: Sequence[str], work: Callable[[Rows], Result], groups: list[int] | None = None
    ) -> Iterator[Result]:
        """Yields what `work` makes of each row group's rows, on this machine's threads."""
        segment = self.segment
        segment.prepare(fields)  # once, and not on every thread

        def scan_run(run: list[int]) -> list[Result]:
            read = self.reader(fields)
            return [work(read(group)) for group in run]

        runs = segment.runs_of(self.groups if groups is None else groups)
        return chain.from_iterable(in_parallel(scan_run, runs, segment.default_threads))

    def pieces(
        self, fields: Sequence[str], n_bytes: int, row_bytes: int = 0, *, cuts_runs: bool = False
    ) -> list[ViewPiece]:
        """Cuts the view into pieces of about `n_bytes`: decoded, plus `row_bytes` for each row.

        A larger run stays whole unless `cuts_runs`, since each task would decode it from its start.
        """
        segment = self.segment
        is_kept = self._masks_by_group()
        runs = [[group] for group in self.groups] if cuts_runs else segment.runs_of(self.groups)
        group_bytes = self.group_bytes + self.added_bytes(segment.schema.names)
        costs = group_bytes + row_bytes * self.group_rows
        pieces = []
        for span in cut_by_size([costs[run].sum() for run in runs], n_bytes):
            groups = list(chain.from_iterable(runs[span.start : span.stop]))
            keep = None if is_kept is None else [np.packbits(is_kept[group]) for group in groups]
            n_rows = int(self.group_rows[groups].sum())
            size = int(group_bytes[groups].sum())
            pieces.append(ViewPiece(segment.narrowed(groups, fields), keep, n_rows, size))
        return pieces

    def _masks_by_group(self) -> list[Array] | None:
        """Marks which of each group's stored rows are in the view; None if all are."""
        if self._chosen is None:
            return None
        segment = self.segment
        stored = segment.row_set.mapped(segment.positions).mask()
        cuts = offsets_of(segment.group_rows)[1:-1]
        return np.split(self._chosen.mapped(segment.positions).mask()[stored], cuts)


@dataclass(frozen=True, slots=True)
class ViewPiece:
    """The row groups of a view that one task reads. It carries nothing about the rest."""

    segment: Segment
    keep: list[Array] | None  # a bit for each row of each group
    n_rows: int
    n_bytes: int

    def blocks(self, fields: Sequence[str]) -> Iterator[Rows]:
        """Yields the view's rows in each row group."""
        read = self.segment.reader(fields)
        for group in range(len(self.segment.group_rows)):
            rows = read(group)
            if self.keep:
                rows = take_rows(rows, np.unpackbits(self.keep[group], count=len(rows)).view(bool))
            yield rows
