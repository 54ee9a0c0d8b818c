"""Feeds a view to the external sort, which puts its rows in a new order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskload.dataset.view import Portion, View
from daskload.jobs.sort import job as sorting
from daskload.jobs.sort.interface import Placed, Sort, Units
from daskload.jobs.sort.plan import Sizes
from daskload.jobs.transform.parts import PartWriter, Written
from daskload.runtime.runner import Runner
from daskload.segments.stored.destination import Run
from daskload.segments.stored.writer import ROW_GROUP_BYTES, Categories
from daskload.sources.interface import Chunk, Entries, Shape, Source, Values
from daskload.support.arrays import Array, cut_by_size
from daskload.table.arrow import strings_of
from daskload.table.row_set import RowSet
from daskload.table.rows import Column, Csr, Rows
from daskload.table.schema import FieldType, MatrixType


def write_sorted(
    view: View, writer: PartWriter, sizes: Sizes, run: Run, runner: Runner
) -> list[Written | None]:
    segment, fields = view.segment, view.segment.schema.names
    shapes = {name: _shape(type) for name, type in segment.schema}
    pieces = [_Stored(portion, fields) for portion in view.portions(fields, sizes.range_bytes // 2)]
    source = Source(segment.name, view.n_rows, shapes, pieces)
    taken = None
    if view.n_rows < segment.n_source_rows:
        taken = view.row_set.mapped(lambda rows: writer.order.positions(rows, writer.n_source_rows))
    target = _NewOrder(writer, segment.all_categories(fields), taken, view.n_rows)
    sort = Sort(segment.name, shapes, target, sizes)
    parsed = sorting.parse(sort, [Placed(source, 0, {name: name for name in fields})], run, runner)
    return sorting.assemble(sort, parsed, run, runner)[1]


def _shape(type: FieldType) -> Shape | FieldType:
    if not isinstance(type, MatrixType):
        return type
    return Shape(
        type.n_columns, type.has_values, names_checksum=type.names_checksum, dtype=type.dtype
    )


@dataclass(frozen=True, slots=True)
class _Stored:
    portion: Portion
    fields: list[str]

    @property
    def n_bytes(self) -> int:
        return self.portion.n_bytes

    def read(self) -> Iterator[Chunk]:
        n_read = 0
        for rows in self.portion.blocks(self.fields):
            found = {name: _for_the_sort(rows.ids, each) for name, each in rows.columns.items()}
            yield Chunk(found, (n_read := n_read + len(rows)) / self.portion.n_rows)


def _for_the_sort(ids: Array, column: Column) -> Entries | Values:
    """A category goes as its codes."""
    if not isinstance(column, Csr):
        return Values(ids, strings_of(column) if column.type.is_ragged else column.values)
    wide = np.int64 if column.type.dtype == "int64" else np.float64
    values = None if column.values is None else column.values.astype(wide)
    return Entries(np.repeat(ids, np.diff(column.offsets)), column.indices.astype(np.int64), values)


@dataclass(frozen=True, slots=True)
class _NewOrder:
    """The sort's target. Its positions are those of the order, closed up over any absent rows."""

    writer: PartWriter
    categories: Categories
    taken: RowSet | None  # the order's positions that hold a row, unless all do
    n_positions: int
    unit_bits = 0

    def positions(self, source_rows: Array) -> Array:
        positions = self.writer.order.positions(source_rows, self.writer.n_source_rows)
        return positions if self.taken is None else self.taken.ranks(positions)

    def rows_at(self, positions: range) -> tuple[Array, None]:
        ranks = np.arange(positions.start, positions.stop)
        found = ranks if self.taken is None else self.taken.at(ranks)
        return self.writer.order.source_rows(found, self.writer.n_source_rows), None

    def write(
        self, sort: Sort, run: Run, number: int, positions: range, rows: Rows, units: Units
    ) -> Any:
        blocks = map(self._blocks_of, map(rows.slice, units()))
        return self.writer.write(run, number, blocks, len(rows), self.categories)

    def _blocks_of(self, unit: Rows) -> list[Rows]:
        if not self.writer.steps:
            return [unit]
        return list(map(unit.slice, cut_by_size(unit.row_bytes(), ROW_GROUP_BYTES)))

    from_json = staticmethod(Written.from_json)
