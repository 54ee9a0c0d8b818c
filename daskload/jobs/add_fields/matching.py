"""Matches a table's rows to a view's: by a `row_id` column, or else by position."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from daskload.dataset.view import View
from daskload.jobs.sort.interface import Placed
from daskload.jobs.stacking import place
from daskload.segments.builtin import ROW_ID
from daskload.segments.row_identity import IDENTITY_KEY, RowIdentity, identity_of
from daskload.sources.fields.table import SOURCE_ROWS_KEY, Table, pandas_metadata
from daskload.sources.interface import Awaiting, Chunk, Piece, Source, Values
from daskload.support.errors import InputError
from daskload.table.row_set import RowSet
from daskload.table.schema import DenseType

BY_POSITION = (
    "Without a row_id column, rows match by position, in the order of the dataset's row_ids."
)
_OWN_DATASET = (
    "Add them to the dataset that they were written for. If the row ids do hold here, pass the "
    "table as pandas.read_parquet gives it."
)


@dataclass(frozen=True, slots=True)
class RowIds:
    """Reads the `row_id` column. It rides the sort as a flag, which shows a repeated id."""

    file: str
    index: range | None = None  # pandas keeps such an index in the metadata alone
    shape = DenseType("bool")

    @classmethod
    def of(cls, table: Table) -> RowIds | None:
        if ROW_ID in table.columns:
            return cls(table.name)
        for index in pandas_metadata(table, "index_columns"):
            if isinstance(index, dict) and index.get("name") == ROW_ID:
                if len(ids := range(index["start"], index["stop"], index["step"])) != table.n_rows:
                    raise InputError(
                        f"{table.name} was cut after pandas noted its row_id index. Make that a "
                        "column, with reset_index(), before you save or convert the frame."
                    )
                return cls(table.name, ids)
        return None

    @property
    def columns(self) -> tuple[str, ...]:
        return (ROW_ID,) if self.index is None else ()

    def read(self, batch: pa.RecordBatch, first_row: int) -> Values:
        rows = np.arange(first_row, first_row + len(batch))
        if self.index is not None:
            return Values(rows, self.index.start + self.index.step * rows)
        ids = batch[ROW_ID]
        if ids.null_count or not pa.types.is_integer(ids.type):
            raise InputError(
                f"{self.file}: its row_id column holds {'nulls' if ids.null_count else ids.type}. "
                "Give each row its integer from the dataset's row_ids."
            )
        return Values(rows, ids.to_numpy())


def refuse_other_results(tables: Sequence[Table], view: View) -> None:
    """Row ids count from 0 in every dataset, so another's would seem to match."""
    keys = SOURCE_ROWS_KEY, IDENTITY_KEY
    distinct = {tuple(map((table.metadata or {}).get, keys)): table for table in tables}
    for table in distinct.values():
        _refuse_other_result(table, view)


def _refuse_other_result(table: Table, view: View) -> None:
    metadata, segment = table.metadata or {}, view.segment
    n_ours = segment.n_source_rows
    n_theirs = int(metadata.get(SOURCE_ROWS_KEY, n_ours))
    if n_theirs != n_ours:
        raise InputError(
            f"{table.name} holds results for a source of {n_theirs:,} rows, and {segment.name} "
            f"has one of {n_ours:,}. {_OWN_DATASET}"
        )
    if IDENTITY_KEY not in metadata:  # an earlier release recorded only the number of rows
        return
    ours, theirs = identity_of(segment), RowIdentity.from_json(metadata[IDENTITY_KEY])
    if not ours.matches(theirs):
        how = ": it had the same members in another order" if ours.is_reordering_of(theirs) else ""
        raise InputError(
            f"{table.name} holds results for another dataset than {segment.name}{how}. "
            f"{_OWN_DATASET}"
        )


def refuse_misnamed_ids(table: Table) -> None:
    if "row_ids" in table.columns:
        raise InputError(f"{table.name} has a column row_ids. {BY_POSITION} Rename it to row_id.")


def matched(sources: Sequence[Source], names: Mapping[str, str], view: View) -> list[Placed]:
    """The sources' pieces then give the dataset's rows in place of their own."""
    n_rows = sum(source.n_rows for source in sources)
    if ROW_ID not in names and n_rows != view.n_rows:
        raise InputError(
            f"{sources[0].name} has {n_rows:,} rows, and the dataset has {view.n_rows:,}. "
            f"{BY_POSITION} Give a row for each, or add that column."
        )
    placed = []
    for source, first_row, found in place(sources, names):
        assert not any(isinstance(piece, Awaiting) for piece in source.pieces)
        bounds = view.row_set, view.segment.n_source_rows
        pieces = [_Matched(piece, source.name, first_row, *bounds) for piece in source.pieces]  # type: ignore[arg-type]
        placed.append(Placed(replace(source, pieces=pieces), 0, found))
    return placed


@dataclass(frozen=True, slots=True)
class _Matched:
    piece: Piece
    file: str
    first_row: int
    row_set: RowSet
    n_source_rows: int

    @property
    def n_bytes(self) -> int:
        return self.piece.n_bytes

    def read(self) -> Iterator[Chunk]:
        for chunk in self.piece.read():
            fields = dict(chunk.fields)
            if not isinstance(ids := fields.get(ROW_ID), Values):
                for name, found in fields.items():
                    fields[name] = found._replace(rows=self.row_set.at(found.rows + self.first_row))
            elif len(ids.rows):
                source_rows = self._checked(ids)
                fields[ROW_ID] = Values(ids.rows, np.ones(len(source_rows), bool))
                for name, found in fields.items():
                    fields[name] = found._replace(rows=source_rows[found.rows - ids.rows[0]])
            yield chunk._replace(fields=fields)

    def _checked(self, ids: Values) -> np.ndarray:
        rows = ids.data.astype(np.int64)
        is_known = (rows >= 0) & (rows < self.n_source_rows)
        is_known[is_known] = self.row_set.contains(rows[is_known])
        if not is_known.all():
            first = is_known.argmin()
            raise InputError(
                f"{self.file}, row {ids.rows[first]} (counting from 0), has the row_id "
                f"{ids.data[first]}, which is not among the row_ids of this dataset or view. Drop "
                "that row, or add the fields to the dataset that it came from."
            )
        return np.asarray(rows)
