"""The tasks that write spills: parsing a piece of a source, and splitting a large bucket."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskload.support.arrays import Array, pooled
from daskload.sources.interface import FEATURES, LABELS, Awaiting, Entries, Piece
from daskload.jobs.sort.plan import Grid, Slices, SpillIndex
from daskload.runtime.progress import report
from daskload.jobs.sort.spill import BUCKET_DTYPE, Spiller, pack
from daskload.jobs.convert.stack import too_wide
from daskload.segments.stored.manifest import RowOrder


class Parsed(NamedTuple):
    spills: list[SpillIndex]
    tally: dict[str, int]  # the format's own totals
    n_columns: dict[str, int]  # of each matrix, as far as this piece shows
    has_label_weights: bool

    @classmethod
    def from_json(cls, fields: list[Any]) -> Parsed:
        return cls([SpillIndex(*spill) for spill in fields[0]], *fields[1:])


@dataclass(frozen=True, slots=True)
class Parse:
    name: str
    source_name: str
    piece: Piece | Awaiting
    first_row: int
    roles: Mapping[str, str]
    dtype: str
    order: RowOrder
    grid: Grid
    spiller: Spiller

    def __call__(self, *block: Any) -> Parsed:
        piece = self.piece.make_piece(*block) if isinstance(self.piece, Awaiting) else self.piece
        buffers = {role: _Buffer(self, role) for role in self.roles.values()}
        tally: Counter[str] = Counter()
        has_label_weights = False
        for chunk in piece.read():
            tally.update(chunk.tally)
            for matrix, role in self.roles.items():
                entries = chunk.matrices.get(matrix)
                if entries and len(entries.rows):
                    buffers[role].add(entries)
                    has_label_weights |= role == LABELS and _has_weights(entries.values)
            report(chunk.done)
        spills = [spill for buffer in buffers.values() for spill in buffer.finish()]
        n_columns = {role: buffer.n_columns for role, buffer in buffers.items()}
        return Parsed(spills, dict(tally), n_columns, has_label_weights)


@dataclass(frozen=True, slots=True)
class Partition:
    """Groups some records of one bucket again, on a finer grid."""

    name: str
    role: str
    slices: Slices
    grid: Grid
    spiller: Spiller

    def __call__(self) -> SpillIndex:
        records = self.spiller.read(self.slices)
        buckets = self.slices.type.rows(records, self.grid.start)
        buckets >>= self.grid.shift
        return self.spiller.write(
            self.name, self.role, records, buckets.astype(BUCKET_DTYPE), self.grid
        )


def _has_weights(values: Array | None) -> bool:
    return values is not None and bool(((values != 1) & (values != 0)).any())


class _Buffer:
    """Collects one matrix's records, and spills them whenever it is full."""

    def __init__(self, task: Parse, role: str) -> None:
        self.n_columns = 0
        self._task, self._role, self._type = task, role, task.spiller.types[role]
        self._capacity = task.spiller.sizes.spill_bytes // self._type.budget_bytes
        self._records = pooled(self._capacity, self._type.dtype)
        self._buckets = pooled(self._capacity, BUCKET_DTYPE)
        self._n_held = 0
        self._spills: list[SpillIndex] = []

    def add(self, entries: Entries) -> None:
        task, column_bits = self._task, self._type.column_bits
        rows, columns, values = entries
        self.n_columns = max(self.n_columns, int(columns.max()) + 1)
        if self.n_columns > 2**column_bits:
            raise too_wide(task.source_name, self._role, self.n_columns, column_bits)
        if values is None and self._type.has_values:  # a pattern, stacked with files of values
            is_integer = self._role == FEATURES and task.dtype == "int64"
            values = np.ones(len(rows), np.int64 if is_integer else np.float64)
        words = columns if values is None else values.view(np.int64)
        rows = rows + task.first_row if task.first_row else rows
        positions = task.order.positions(rows, task.grid.stop)
        while len(positions):
            n = min(len(positions), self._capacity - self._n_held)
            free = self._records[self._n_held :], self._buckets[self._n_held :]
            pack(positions[:n], columns[:n], words[:n], column_bits, task.grid.shift, *free)
            positions, columns, words = positions[n:], columns[n:], words[n:]
            self._n_held += n
            if self._n_held == self._capacity:
                self._spill()

    def finish(self) -> list[SpillIndex]:
        if self._n_held:
            self._spill()
        return self._spills

    def _spill(self) -> None:
        task, held = self._task, (self._records[: self._n_held], self._buckets[: self._n_held])
        name = f"{task.name}-{self._role}-{len(self._spills)}"
        self._spills.append(task.spiller.write(name, self._role, *held, task.grid))
        self._n_held = 0
