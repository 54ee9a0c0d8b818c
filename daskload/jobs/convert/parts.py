"""Writes the rows that a conversion has sorted, as new parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from daskload.core.arrays import Array
from daskload.core.rows import Rows
from daskload.dataset.recoding import Recoding
from daskload.jobs.groups.slots import (
    TaskOrder,
    groups_of,
)
from daskload.jobs.runner.receipts import surviving_part
from daskload.jobs.sort.interface import Sort, Units
from daskload.storage.destination import Run
from daskload.storage.manifest import Part
from daskload.storage.writer import write_part


@dataclass(frozen=True, slots=True)
class NewParts:
    """The sort's target: every position holds a row, and a task cuts its own row groups."""

    n_positions: int
    order: TaskOrder
    row_group_bytes: int
    recoding: Recoding | None = None
    finish: Callable[[Rows], Rows] | None = None  # makes the fields from what was sorted
    unit_bits = 0

    def positions(self, source_rows: Array) -> Array:
        return self.order.positions(source_rows, self.n_positions)

    def rows_at(self, positions: range) -> tuple[Array, None]:
        everywhere = np.arange(positions.start, positions.stop)
        return self.order.source_rows(everywhere, self.n_positions), None

    def write(
        self, sort: Sort, run: Run, number: int, positions: range, rows: Rows, units: Units
    ) -> Part:
        if self.finish is not None:
            rows = self.finish(rows)
        if self.recoding is not None:
            rows = self.recoding.apply(rows).only(self.recoding.schema.names)
        return write_part(
            run,
            number,
            map(rows.slice, units()),
            sort.categories,
            self.row_group_bytes,
            groups_of(self.order),
        )

    from_json = staticmethod(surviving_part)
