"""Maps source rows to positions by a table, for a dataset that is stored by groups.

The table lists **runs**: rows that are consecutive both in the source and in storage. A file that
keeps each query's lines together has one run for each query, and at worst every row is a run.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, chunks_of, offsets_of
from daskload.core.bijection import RowOrder
from daskload.core.row_set import RowSet
from daskload.core.rows import flat_array, numpy_view


class GroupedOrder:
    """Does the work of a `RowOrder`. Its arrays have an item for each run, in stored order.

    >>> order = GroupedOrder(np.array([1, 0, 3]), np.array([2, 1, 1]), np.array([1, 1, 0], bool), 4)
    >>> order.source_rows(np.arange(4), 4).tolist(), order.group_starts.tolist()
    ([1, 2, 0, 3], [0, 2, 4])
    """

    def __init__(
        self, first_rows: Array, run_rows: Array, starts_group: Array, n_source_rows: int
    ) -> None:
        self._dtype = row_dtype(n_source_rows)
        self._first_rows = first_rows.astype(self._dtype, copy=False)
        self._run_rows = run_rows.astype(self._dtype, copy=False)
        self._starts_group = starts_group
        self.n_source_rows = n_source_rows

    def positions(self, source_rows: Array, n_rows: int) -> Array:
        return self._forward.moved(source_rows)

    def source_rows(self, positions: Array, n_rows: int) -> Array:
        return self._backward.moved(positions)

    @cached_property
    def group_starts(self) -> Array:
        """The position at which each group starts, and that at which the last one ends."""
        return np.asarray(offsets_of(self._run_rows)[np.append(self._starts_group, True)])

    @property
    def is_ascending(self) -> bool:
        """Whether it leaves the rows in source order."""
        return bool((self._first_rows[1:] > self._first_rows[:-1]).all())

    def groups_at(self, positions: Array) -> Array:
        """Finds the number of the group at each position."""
        return self._group_ends.ranks(positions)

    def encode(self) -> bytes:
        """Encodes the table as an Arrow stream."""
        columns = {
            "first_row": flat_array(self._first_rows),
            "n_rows": flat_array(self._run_rows),
            "starts_group": flat_array(self._starts_group),
        }
        table = pa.table(columns, metadata={"n_source_rows": str(self.n_source_rows)})
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        return bytes(sink.getvalue())

    @classmethod
    def decode(cls, data: Any) -> GroupedOrder:
        """Reads what `encode` made. Raises ValueError if a run lies outside the source."""
        table = pa.ipc.open_stream(data).read_all()
        n_source_rows = int(table.schema.metadata[b"n_source_rows"])
        first_rows, run_rows = (
            numpy_view(table[name].combine_chunks(), row_dtype(n_source_rows))
            for name in ("first_row", "n_rows")
        )
        starts_group = numpy_view(table["starts_group"].combine_chunks().cast("uint8"), "uint8")
        is_outside = (first_rows < 0) | (run_rows < 1) | (run_rows > n_source_rows - first_rows)
        if is_outside.any() or run_rows.sum(dtype=np.int64) > n_source_rows:
            raise ValueError("it lists rows that the source does not have")
        return cls(first_rows, run_rows, starts_group.view(bool), n_source_rows)

    @cached_property
    def _forward(self) -> _RunMap:
        return _RunMap(self._first_rows, self._run_positions(), self._run_rows, self.n_source_rows)

    @cached_property
    def _backward(self) -> _RunMap:
        return _RunMap(self._run_positions(), self._first_rows, self._run_rows, self.n_source_rows)

    @cached_property
    def _group_ends(self) -> RowSet:
        return RowSet.of_rows(self.group_starts[1:] - 1, self.n_source_rows)

    def _run_positions(self) -> Array:
        return np.asarray(np.cumsum(self._run_rows, dtype=self._dtype) - self._run_rows)


StoredOrder = RowOrder | GroupedOrder


def row_dtype(n_source_rows: int) -> type[np.signedinteger[Any]]:
    """Chooses the narrowest type for long lists of rows."""
    return np.int32 if n_source_rows < 2**31 else np.int64


class _RunMap:
    """Moves each run of numbers to its new start. Counting bits finds a run without a search."""

    def __init__(self, starts: Array, new_starts: Array, lengths: Array, limit: int) -> None:
        def lasts(some: slice) -> Array:
            return np.asarray(starts[some].astype(np.int64) + lengths[some] - 1)

        self._lasts = RowSet.of_chunks(map(lasts, chunks_of(len(starts))), limit)
        self._shifts = np.zeros(len(starts), starts.dtype)
        for some in chunks_of(len(starts)):
            self._shifts[self._lasts.ranks(lasts(some))] = new_starts[some] - starts[some]

    def moved(self, numbers: Array) -> Array:
        numbers = np.asarray(numbers, np.int64)
        return np.asarray(numbers + self._shifts[self._lasts.ranks(numbers)])
