"""Defines the tasks that write spills: one parses a piece, and one splits a large bucket."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, pooled
from daskload.core.categories import codes_of
from daskload.core.rows import text_of
from daskload.core.schema import TextType
from daskload.formats.source import Awaiting, Entries, Piece, Shape, Values
from daskload.jobs.runner.progress import report
from daskload.jobs.sort.interface import Sort, require_width
from daskload.jobs.sort.plan import Grid, SpillIndex, SpillSlices, dense_records, text_records
from daskload.jobs.sort.spill import BUCKET_DTYPE, pack, read_spills, write_spill
from daskload.storage.destination import Run


class Parsed(NamedTuple):
    spills: list[SpillIndex]
    tally: dict[str, int]  # the format's own totals
    n_columns: dict[str, int]  # of each matrix, as far as this piece shows
    weighted: list[str]  # the indicator matrices that have a value other than 0 and 1

    @classmethod
    def from_json(cls, fields: list[Any]) -> Parsed:
        return cls([SpillIndex(*spill) for spill in fields[0]], *fields[1:])


@dataclass(frozen=True, slots=True)
class Parse:
    """Reads one piece of a source, and spills each field's records."""

    name: str
    source_name: str
    piece: Piece | Awaiting
    first_row: int
    names: Mapping[str, str]
    sort: Sort
    run: Run

    def __call__(self, *block: Any) -> Parsed:
        piece = self.piece.make_piece(*block) if isinstance(self.piece, Awaiting) else self.piece
        budget = self.sort.sizes.spill_bytes
        shapes = self.sort.shapes
        names = [name for name in self.names.values() if isinstance(shapes[name], Shape)]
        matrices = {n: _EntryBuffer(self, n, 2 * budget // max(len(names), 2)) for n in names}
        others = {n: _ValueBuffer(self, n) for n in self.names.values() if n not in matrices}
        tally: Counter[str] = Counter()
        for chunk in piece.read():
            tally.update(chunk.tally)
            for field, found in chunk.fields.items():
                if field in self.names and len(found.rows):
                    if isinstance(found, Entries):
                        matrices[self.names[field]].add(found)
                    else:
                        others[self.names[field]].add(found)
            _spill_largest(others.values(), budget // 2)
            report(chunk.done)
        buffers: list[_Buffer] = [*matrices.values(), *others.values()]
        for buffer in buffers:
            buffer.spill()
        return Parsed(
            [spill for buffer in buffers for spill in buffer.spills],
            dict(tally),
            {name: buffer.n_columns for name, buffer in matrices.items()},
            [name for name, buffer in matrices.items() if buffer.is_weighted],
        )


@dataclass(frozen=True, slots=True)
class Partition:
    """Groups some records of one bucket again, on a finer grid."""

    name: str
    field: str
    slices: SpillSlices
    grid: Grid
    run: Run

    def __call__(self) -> SpillIndex:
        records = read_spills(self.run, self.slices)
        buckets = self.slices.type.rows(records, self.grid.start)
        buckets >>= self.grid.shift
        buckets = buckets.astype(BUCKET_DTYPE)
        return write_spill(self.run, self.name, self.field, records, buckets, self.grid)


class _Buffer:
    """Collects one field's records, until they are spilled."""

    def __init__(self, task: Parse, field: str) -> None:
        self.spills: list[SpillIndex] = []
        self._task = task
        self._field = field
        self._grid = task.sort.grid()
        self._type = task.sort.record_types[field]

    def spill(self) -> None:
        raise NotImplementedError

    def _positions(self, rows: Array) -> Array:
        first_row = self._task.first_row
        return self._task.sort.target.positions(rows + first_row if first_row else rows)

    def _write(self, records: Array, buckets: Array) -> None:
        number = self._task.sort.field_numbers[self._field]  # its name may be any text
        name = f"{self._task.name}-{number}-{len(self.spills)}"
        if len(records):
            spill = write_spill(self._task.run, name, self._field, records, buckets, self._grid)
            self.spills.append(spill)


class _EntryBuffer(_Buffer):
    def __init__(self, task: Parse, field: str, n_bytes: int) -> None:
        super().__init__(task, field)
        shape = task.sort.shapes[field]
        assert isinstance(shape, Shape)
        self._shape = shape
        self.n_columns = 0
        self.is_weighted = False
        self._capacity = max(n_bytes // self._type.budget_bytes, 1)
        self._records = pooled(self._capacity, self._type.dtype)
        self._buckets = pooled(self._capacity, BUCKET_DTYPE)
        self._n_held = 0

    def add(self, entries: Entries) -> None:
        rows, columns, values = entries
        column_bits = self._type.column_bits
        self.n_columns = max(self.n_columns, int(columns.max()) + 1)
        require_width(self._task.source_name, self._field, self.n_columns, column_bits)
        if values is not None and self._shape.is_indicator:
            self.is_weighted |= bool(((values != 1) & (values != 0)).any())
        words = columns  # which `pack` ignores, if records have no values
        if self._type.has_values:
            wide = np.int64 if self._shape.dtype == "int64" else np.float64
            if values is None:  # a pattern, stacked with files of values
                values = np.ones(len(rows), wide)
            words = values.astype(wide, casting="safe", copy=False).view(np.int64)
        positions = self._positions(rows)
        while len(positions):
            n = min(len(positions), self._capacity - self._n_held)
            free = self._records[self._n_held :], self._buckets[self._n_held :]
            pack(positions[:n], columns[:n], words[:n], column_bits, self._grid.shift, *free)
            positions, columns, words = positions[n:], columns[n:], words[n:]
            self._n_held += n
            if self._n_held == self._capacity:
                self.spill()

    def spill(self) -> None:
        self._write(self._records[: self._n_held], self._buckets[: self._n_held])
        self._n_held = 0


class _ValueBuffer(_Buffer):
    """Records are made only at a spill, since each lookup of categories first indexes them all."""

    def __init__(self, task: Parse, field: str) -> None:
        super().__init__(task, field)
        self.n_bytes = 0
        self._held: list[Values] = []

    def add(self, values: Values) -> None:
        self._held.append(Values(values.rows, values.data))
        is_dense = isinstance(values.data, np.ndarray)
        self.n_bytes += len(values.rows) * self._type.budget_bytes
        self.n_bytes += 0 if is_dense else values.data.nbytes

    def spill(self) -> None:
        if not self._held:
            return
        sort = self._task.sort
        positions = self._positions(np.concatenate([values.rows for values in self._held]))
        data = [values.data for values in self._held]
        self._held = []
        self.n_bytes = 0
        if isinstance(sort.shapes[self._field], TextType):
            text = text_of(pa.concat_arrays(data))
            records, positions = text_records(self._type, positions, text)
        elif self._field in sort.categories:
            codes = codes_of(pa.concat_arrays(data), sort.categories[self._field])
            records = dense_records(self._type, positions, codes)
        else:
            records = dense_records(self._type, positions, np.concatenate(data))
        self._write(records, (positions >> self._grid.shift).astype(BUCKET_DTYPE))


def _spill_largest(buffers: Collection[_ValueBuffer], budget: int) -> None:
    """Spill the largest buffers, until what is left fits the budget."""
    n_bytes = sum(buffer.n_bytes for buffer in buffers)
    for buffer in sorted(buffers, key=lambda buffer: buffer.n_bytes, reverse=True):
        if n_bytes <= budget:
            return
        n_bytes -= buffer.n_bytes
        buffer.spill()
