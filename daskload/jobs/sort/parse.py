"""Defines the tasks that write spills: one parses a piece, and one splits a large bucket."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskload.core.arrays import Array, pooled
from daskload.core.categories import codes_of
from daskload.core.rows import text_of
from daskload.core.schema import FieldType, SequenceType, TextType
from daskload.formats.source import Awaiting, Entries, Piece, Shape, Values
from daskload.jobs.runner.progress import report
from daskload.jobs.sort.interface import Sort, require_width
from daskload.jobs.sort.plan import (
    Grid,
    RecordType,
    SpillIndex,
    SpillSlices,
    dense_records,
    text_records,
)
from daskload.jobs.sort.spill import BUCKET_DTYPE, as_words, pack, read_spills, write_spill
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
        share = 2 * budget // max(len(names), 2)
        matrices = {n: _EntryBuffer(self, n, i, share) for i, n in enumerate(names)}
        others: dict[tuple[str, ...], _ValueBuffer] = {}
        tally: Counter[str] = Counter()
        for chunk in piece.read():
            tally.update(chunk.tally)
            values = {}
            for field, found in chunk.fields.items():
                if field in self.names and len(found.rows):
                    if isinstance(found, Entries):
                        matrices[self.names[field]].add(found)
                    else:
                        values[self.names[field]] = found
            for fields in _sharing_records(values, shapes):
                if fields not in others:
                    kind = _TextBuffer if isinstance(shapes[fields[0]], TextType) else _DenseBuffer
                    others[fields] = kind(self, fields, len(matrices) + len(others))
                others[fields].add([values[field] for field in fields])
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
    fields: tuple[str, ...]
    slices: SpillSlices
    grid: Grid
    run: Run

    def __call__(self) -> SpillIndex:
        records = read_spills(self.run, self.slices)
        buckets = self.slices.type.rows(records, self.grid.start)
        buckets >>= self.grid.shift
        buckets = buckets.astype(BUCKET_DTYPE)
        return write_spill(self.run, self.name, self.fields, records, buckets, self.grid)


class _Buffer:
    """Collects the records of some fields, until they are spilled."""

    def __init__(self, task: Parse, fields: tuple[str, ...], number: int) -> None:
        self.spills: list[SpillIndex] = []
        self._task = task
        self._fields = fields
        self._number = number  # among the task's buffers; a field's name may be any text
        self._grid = task.sort.grid()
        self._types = [task.sort.record_types[field] for field in fields]
        self._type = RecordType.shared(self._types)

    def spill(self) -> None:
        raise NotImplementedError

    def _positions(self, rows: Array) -> Array:
        first_row = self._task.first_row
        return self._task.sort.target.positions(rows + first_row if first_row else rows)

    def _write(self, records: Array, buckets: Array) -> None:
        name = f"{self._task.name}-{self._number}-{len(self.spills)}"
        if len(records):
            spill = write_spill(self._task.run, name, self._fields, records, buckets, self._grid)
            self.spills.append(spill)


class _EntryBuffer(_Buffer):
    def __init__(self, task: Parse, field: str, number: int, n_bytes: int) -> None:
        super().__init__(task, (field,), number)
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
        require_width(self._task.source_name, self._fields[0], self.n_columns, column_bits)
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
    """Collects whole rows. It has no limit of its own, as such buffers share a budget."""

    def __init__(self, task: Parse, fields: tuple[str, ...], number: int) -> None:
        super().__init__(task, fields, number)
        self.n_bytes = 0
        self._records: list[Array] = []
        self._buckets: list[Array] = []

    def add(self, fields: Sequence[Values]) -> None:
        records, positions = self._records_of(self._positions(fields[0].rows), fields)
        self._records.append(as_words(records))
        self._buckets.append((positions >> self._grid.shift).astype(BUCKET_DTYPE))
        self.n_bytes += len(records) * self._type.budget_bytes

    def spill(self) -> None:
        if self._records:
            records = np.concatenate(self._records).ravel().view(self._type.dtype)
            buckets = np.concatenate(self._buckets)
            self._records, self._buckets, self.n_bytes = [], [], 0
            self._write(records, buckets)

    def _records_of(self, positions: Array, fields: Sequence[Values]) -> tuple[Array, Array]:
        """Make the rows' records, and give the position of each."""
        raise NotImplementedError


class _TextBuffer(_ValueBuffer):
    def _records_of(self, positions: Array, fields: Sequence[Values]) -> tuple[Array, Array]:
        return text_records(self._type, positions, text_of(fields[0].data))


class _DenseBuffer(_ValueBuffer):
    """Makes a record of each value: a row's number, vector or code, or an item of a sequence."""

    def _records_of(self, positions: Array, fields: Sequence[Values]) -> tuple[Array, Array]:
        arrays = []
        for name, type, values in zip(self._fields, self._types, fields, strict=True):
            categories = self._task.sort.categories.get(name)
            data = values.data if categories is None else codes_of(values.data, categories)
            arrays.append(data.astype(np.int32) if type.is_code else data)
        return dense_records(self._types, positions, arrays), positions


def _sharing_records(
    values: Mapping[str, Values], shapes: Mapping[str, Shape | FieldType]
) -> list[tuple[str, ...]]:
    """Group a chunk's fields: a ragged one stands alone, and others join those of their rows."""
    ragged = [(name,) for name in values if isinstance(shapes[name], TextType | SequenceType)]
    groups: list[list[str]] = []
    for name in (name for name in values if (name,) not in ragged):
        if groups and np.array_equal(values[name].rows, values[groups[-1][0]].rows):
            groups[-1].append(name)
        else:
            groups.append([name])
    return [*ragged, *map(tuple, groups)]


def _spill_largest(buffers: Collection[_ValueBuffer], budget: int) -> None:
    """Spill the largest buffers, until what is left fits the budget."""
    n_bytes = sum(buffer.n_bytes for buffer in buffers)
    for buffer in sorted(buffers, key=lambda buffer: buffer.n_bytes, reverse=True):
        if n_bytes <= budget:
            return
        n_bytes -= buffer.n_bytes
        buffer.spill()
