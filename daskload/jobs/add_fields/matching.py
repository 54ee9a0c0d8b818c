"""Matches a table's rows to a view's: by a `row_id` column, or else by position.

Matching by position is refused if the table shows that its rows are in another order. Two things
show that: a column with the dataset's row names, and an index of row numbers that has been sorted
or shuffled along with the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import MIB, Array
from daskload.core.builtin_fields import ROW_ID, ROW_NAME
from daskload.core.categories import as_strings, codes_of
from daskload.core.errors import InputError
from daskload.core.row_set import RowSet
from daskload.core.schema import DenseType, TextType
from daskload.dataset.dataset import Dataset
from daskload.dataset.provenance import IDENTITY_KEY, RowIdentity, identity_of
from daskload.dataset.view import View
from daskload.formats.csv.header import holds_text
from daskload.formats.csv.reader import UNNAMED
from daskload.formats.csv.table import CsvTable
from daskload.formats.source import Awaiting, Chunk, Source, Values
from daskload.formats.tables.table import SOURCE_ROWS_KEY, Table, pandas_metadata
from daskload.jobs.sort.interface import Placed
from daskload.jobs.stacking import map_chunks, place

_BY_POSITION = (
    "Without a row_id column, rows match by position, in the order of the dataset's row_ids."
)
_OWN_DATASET = (
    "Add them to the dataset that they were written for. If the row ids do hold here, pass the "
    "table as pandas.read_parquet gives it."
)

_SAMPLE_ROWS = 1000  # which show whether a column holds the dataset's row names
_PIECE_BYTES = 64 * MIB
_JOIN = f'{_BY_POSITION} Join it to dataset.table("row_name"), which gives each name its row_id.'
_REORDER = (
    "A matrix in a file matches by position. Save its rows in the order of dataset.row_names."
)

Keys = Iterator[pa.Array]  # a column as strings, some rows at a time


def matched(sources: Sequence[Source], names: Mapping[str, str], view: View) -> list[Placed]:
    """Make the sources give the dataset's rows in place of their own."""
    n_rows = sum(source.n_rows for source in sources)
    if ROW_ID not in names and n_rows != view.n_rows:
        raise InputError(
            f"{sources[0].name} has {n_rows:,} rows, and the dataset has {view.n_rows:,}. "
            f"{_BY_POSITION} Give a row for each, or add that column."
        )
    placed = []
    for source, first_row, found in place(sources, names):
        assert not any(isinstance(piece, Awaiting) for piece in source.pieces)
        matcher = _RowMatcher(source.name, first_row, view.row_set, view.segment.n_source_rows)
        placed.append(Placed(map_chunks(source, matcher), 0, found))
    return placed


@dataclass(frozen=True, slots=True)
class _RowMatcher:
    """Replaces the rows of a table's chunk by the dataset's."""

    file: str
    first_row: int
    row_set: RowSet
    n_source_rows: int

    def __call__(self, chunk: Chunk) -> Chunk:
        fields = dict(chunk.fields)
        ids = fields.get(ROW_ID)
        if not isinstance(ids, Values):
            for name, found in fields.items():
                fields[name] = found._replace(rows=self.row_set.at(found.rows + self.first_row))
        elif len(ids.rows):
            source_rows = self._checked(ids)
            fields[ROW_ID] = Values(ids.rows, np.ones(len(source_rows), bool))
            for name, found in fields.items():
                fields[name] = found._replace(rows=source_rows[found.rows - ids.rows[0]])
        return chunk._replace(fields=fields)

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


@dataclass(frozen=True, slots=True)
class RowIds:
    """Reads the `row_id` column. It goes through the sort as a flag, which shows a repeated id."""

    file: str
    index: range | None = None  # pandas keeps such an index in the metadata alone
    shape = DenseType("bool")

    @classmethod
    def of(cls, table: Table) -> RowIds | None:
        if ROW_ID in table.columns:
            return cls(table.name)
        for index in pandas_metadata(table, "index_columns"):
            if isinstance(index, dict) and index.get("name") == ROW_ID:
                ids = range(index["start"], index["stop"], index["step"])
                if len(ids) != table.n_rows:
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
    """Refuse results written for another dataset, whose row ids would seem to match."""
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
        raise InputError(f"{table.name} has a column row_ids. {_BY_POSITION} Rename it to row_id.")


def pandas_index(table: Any) -> Any:
    """Finds the index of a data frame, or of the series in a dict. None if there is none."""
    parts = table.values() if isinstance(table, Mapping) else [table]
    return next((part.index for part in parts if hasattr(part, "reset_index")), None)


def refuse_other_order(tables: Sequence[Table], index: Any, view: View) -> None:
    """Refuse tables whose rows are not in the view's order. `index` is a DataFrame's, or None."""
    first = tables[0]
    if ROW_NAME in view.segment.schema:
        keys = _index_keys(tables, index)
        is_text = index is not None and index.dtype.kind not in "iu"
        if len(keys) == 1 and not is_text and _counts_rows(*_index_keys(tables, index).values()):
            keys = {}  # a default index says nothing, even where the rows are called "0", "1", ...
        key = view.segment.recipe.get("rows")  # a log's, whose values name its rows
        columns = [*_name_columns(first), *([key] if key in first.columns else [])]
        keys |= {f"the column {c!r}": _column_keys(tables, c) for c in columns}
        if _has_names_in_order(keys, first.name, view, _JOIN):
            return
    levels = list(_index_keys(tables, index).values())
    if len(levels) == 1 and _is_shuffled(levels[0]):
        raise InputError(
            f"The index of {first.name} is out of order, as after sorting or shuffling. "
            f"{_BY_POSITION} If the index holds row ids, name it row_id, as "
            'table.rename_axis("row_id") does. If the rows are in the right order, leave it out, '
            "as table.reset_index(drop=True) or index=False does."
        )


def refuse_matrix_in_other_order(sources: Sequence[Source], view: View) -> None:
    """Refuse files that name a matrix's rows, as AnnData's do, in another order than the view."""
    if ROW_NAME in view.segment.schema and all(ROW_NAME in source.fields for source in sources):
        _has_names_in_order(
            {"its names": map(_row_names, sources)}, sources[0].name, view, _REORDER
        )


def _row_names(source: Source) -> pa.Array:
    pieces = (piece for piece in source.pieces if not isinstance(piece, Awaiting))
    found = (chunk.fields.get(ROW_NAME) for piece in pieces for chunk in piece.read())
    parts = [part for part in found if isinstance(part, Values)]
    if not parts:
        return pa.nulls(0, pa.large_string())
    order = np.argsort(np.concatenate([part.rows for part in parts]))
    return pa.concat_arrays([part.data for part in parts]).take(order)


def _has_names_in_order(keys: Mapping[str, Keys], table_name: str, view: View, cure: str) -> bool:
    """Tell whether a column has the row names in order. Raises if some have them, but none so.

    One that is in order is enough, as another may name each row's neighbour.
    """
    if not keys:
        return False
    names = Dataset(view).table(ROW_NAME)[ROW_NAME].combine_chunks()
    own_codes = codes_of(names, names)  # names may repeat
    fault = None
    for column, chunks in keys.items():
        codes = _codes_if_names(chunks, names, own_codes)
        if codes is None:
            continue
        misplaced = np.flatnonzero((codes >= 0) & (codes != own_codes))
        if not len(misplaced):
            return True
        row = misplaced[0]
        found, expected = names[codes[row]].as_py(), names[row].as_py()
        fault = fault or f"row {row} has {found!r:.80} in {column}, and not {expected!r:.80}"
    if fault:
        raise InputError(
            f"{table_name} has the dataset's row names in another order: {fault}. {cure}"
        )
    return False


def _codes_if_names(chunks: Keys, names: pa.Array, own_codes: Array) -> Array | None:
    """Looks up each key among the names, unless the first keys show that these are no names."""
    codes = np.empty(len(names), np.int64)
    n_read = 0
    is_settled = False
    for chunk in chunks:
        codes[n_read : n_read + len(chunk)] = codes_of(chunk, names)
        n_read += len(chunk)
        if not is_settled and n_read >= min(_SAMPLE_ROWS, len(names)):
            # Distinct ones, since clusters called "0" to "9" are names too if the rows are so.
            known = np.unique(codes[:n_read][codes[:n_read] >= 0])
            if 2 * len(known) <= len(np.unique(own_codes[:n_read])):
                return None
            is_settled = True
    return codes if is_settled else None


def _counts_rows(chunks: Keys) -> bool:
    """Whether keys are 0, 1, 2 and so on, or the same from 1."""
    expected = None
    for chunk in (chunk for chunk in chunks if len(chunk)):
        if expected is None:
            expected = 1 if chunk[0].as_py() == "1" else 0
        if not chunk.equals(_strings(pa.array(expected + np.arange(len(chunk))))):
            return False
        expected += len(chunk)
    return True


def _is_shuffled(chunks: Keys) -> bool:
    """Whether keys are integers that neither ascend, nor count the rows of stacked tables."""
    ascends = counts = True
    first = None
    last = np.empty(0, np.int64)
    for chunk in (chunk for chunk in chunks if len(chunk)):
        try:
            numbers = np.r_[last, chunk.cast(pa.int64()).to_numpy()]
        except pa.ArrowInvalid:  # text, or a null
            return False
        first = numbers[0] if first is None else first
        gaps = np.diff(numbers)
        last = numbers[-1:]
        ascends &= bool((gaps >= 0).all())
        counts &= first in (0, 1) and bool(((gaps == 1) | (numbers[1:] == first)).all())
    return not (ascends or counts)


def _name_columns(table: Table) -> list[str]:
    """Lists those that could hold row names. Numbers count only in a column called row_name."""
    if isinstance(table, CsvTable):
        layout = table.layout
        texts = {n for place, n in enumerate(layout.names) if holds_text(layout.column(place)[:20])}
    else:
        texts = {column for column in table.columns if _holds_strings(table, column)}
    return [column for column in table.columns if column in texts or column == ROW_NAME]


def _holds_strings(table: Table, column: str) -> bool:
    with suppress(InputError):  # a column that is not added may hold anything
        type = table.sample(column).type
        type = type.value_type if pa.types.is_dictionary(type) else type
        return type in (pa.string(), pa.large_string(), pa.string_view())
    return False


def _index_keys(tables: Sequence[Table], index: Any) -> dict[str, Keys]:
    """Gives each level of the index: pandas' own, or what pandas or R has saved of one."""
    first = tables[0]
    if index is not None:
        levels = map(index.get_level_values, range(index.nlevels))
        return {f"index level {n}": _level_keys(level) for n, level in enumerate(levels)}
    if isinstance(first, CsvTable):
        column = first.columns[0]
        return {"its first column": _column_keys(tables, column)} if column in UNNAMED else {}
    saved = pandas_metadata(first, "index_columns")
    if len(saved) == 1:
        return {"its index": (keys for table in tables for keys in _saved_index_keys(table))}
    return {f"the column {c!r}": _column_keys(tables, c) for c in saved if isinstance(c, str)}


def _level_keys(level: Any) -> Keys:
    with suppress(pa.ArrowException, OverflowError, TypeError):
        keys = pa.array(level)
        yield from map(_strings, getattr(keys, "chunks", [keys]))


def _saved_index_keys(table: Table) -> Keys:
    """Read a saved index. A range is in metadata, which Arrow keeps even when it filters rows."""
    index, *_ = pandas_metadata(table, "index_columns") or [None]
    if isinstance(index, str):
        yield from _column_keys([table], index)
    elif index and len(range(index["start"], index["stop"], index["step"])) == table.n_rows:
        yield _strings(pa.array(np.arange(index["start"], index["stop"], index["step"])))
    else:
        yield pa.nulls(table.n_rows, pa.large_string())


def _column_keys(tables: Sequence[Table], column: str) -> Keys:
    for table in tables:
        if column not in table.columns:
            yield pa.nulls(table.n_rows, pa.large_string())
            continue
        if isinstance(table, CsvTable):
            table = replace(table, types={column: pa.large_string()})
        for piece in table.pieces({column: _KeyReader((column,))}, _PIECE_BYTES):
            for chunk in piece.read():
                found = chunk.fields[column]
                assert isinstance(found, Values)
                yield found.data


@dataclass(frozen=True, slots=True)
class _KeyReader:
    columns: tuple[str, ...]
    shape = TextType()

    def read(self, batch: pa.RecordBatch, first_row: int) -> Values:
        rows = np.arange(first_row, first_row + len(batch))
        return Values(rows, _strings(batch[self.columns[0]]))


def _strings(keys: pa.Array) -> pa.Array:
    """Write keys as text, or as nulls if that cannot be done."""
    try:
        return as_strings(keys)
    except pa.ArrowException:
        return pa.nulls(len(keys), pa.large_string())
