"""Sorts added fields into the row groups that a dataset already has.

A row's position is its group's number, and then its place in the group in `unit_bits` bits. So
buckets, whose sizes are powers of two, never divide a group. Some positions hold no row.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from daskload.jobs.sort.interface import Sort, Units
from daskload.runtime.receipts import surviving_part
from daskload.segments.builtin import ROW_ID
from daskload.segments.order import RowOrder
from daskload.segments.stored.destination import Run
from daskload.segments.stored.manifest import Part, addition_name
from daskload.segments.stored.segment import StoredSegment
from daskload.segments.stored.writer import MAX_ROW_GROUP_BYTES, write_groups
from daskload.support.arrays import Array, offsets_of
from daskload.support.errors import InputError
from daskload.table.row_set import RowSet
from daskload.table.rows import Rows


@dataclass(frozen=True, slots=True)
class ExistingGroups:
    order: RowOrder
    n_source_rows: int
    stored: RowSet  # where the order puts the rows that were not dropped
    group_starts: Array
    n_positions: int
    unit_bits: int

    @classmethod
    def of(cls, segment: StoredSegment) -> ExistingGroups:
        stored, n_rows = segment.row_set, segment.group_rows
        stored = (
            stored if segment.n_rows == segment.n_source_rows else stored.mapped(segment.positions)
        )
        bits = (int(n_rows.max(initial=1)) - 1).bit_length()
        return cls(
            segment.order,
            segment.n_source_rows,
            stored,
            offsets_of(n_rows),
            len(n_rows) << bits,
            bits,
        )

    def positions(self, source_rows: Array) -> Array:
        ranks = self.stored.ranks(self.order.positions(source_rows, self.n_source_rows))
        groups = np.searchsorted(self.group_starts, ranks, "right") - 1
        return np.asarray(groups << self.unit_bits | ranks - self.group_starts[groups])

    def rows_at(self, positions: range) -> tuple[Array, Array]:
        groups, ranks = np.divmod(np.arange(positions.start, positions.stop), 1 << self.unit_bits)
        ranks += self.group_starts[groups]
        places = np.flatnonzero(ranks < self.group_starts[groups + 1])
        return self.order.source_rows(self.stored.at(ranks[places]), self.n_source_rows), places

    def count_rows(self, positions: range) -> int:
        return int(self._cuts(positions)[-1])

    def write(
        self, sort: Sort, run: Run, number: int, positions: range, rows: Rows, units: Units
    ) -> Part:
        cuts = self._cuts(positions)
        rows = rows.only(name for name in rows.columns if name != ROW_ID)
        blocks = [rows.slice(range(*cut)) for cut in pairwise(cuts.tolist())]
        require_room(sort.source_name, max(block.n_bytes for block in blocks))
        return write_groups(run, addition_name(run.id, number), blocks, sort.categories)

    from_json = staticmethod(surviving_part)

    def _cuts(self, positions: range) -> Array:
        """Where each group starts among the rows at these positions, and where the last ends."""
        first, stop = positions.start >> self.unit_bits, positions.stop >> self.unit_bits
        return np.asarray(self.group_starts[first : stop + 1] - self.group_starts[first])


def require_room(source_name: str, group_bytes: int) -> None:
    if group_bytes > MAX_ROW_GROUP_BYTES:
        raise InputError(
            f"The fields of {source_name} would take {group_bytes:,} bytes in one of the dataset's "
            "row groups, and the limit is 1 GiB. Add fewer at a time, or convert the dataset with "
            "these fields or with a smaller row_group_bytes."
        )
