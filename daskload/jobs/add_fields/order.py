"""Refuses to match a table by position when it shows that its rows are in another order.

Two things show that: a column with the dataset's row names, and an index of row numbers that has
been sorted or shuffled along with the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.dataset.dataset import Dataset
from daskload.dataset.view import View
from daskload.jobs.add_fields.matching import BY_POSITION
from daskload.segments.builtin import ROW_NAME
from daskload.sources.fields.table import Table, pandas_metadata
from daskload.sources.formats.csv.header import holds_text
from daskload.sources.formats.csv.reader import UNNAMED
from daskload.sources.formats.csv.table import CsvTable
from daskload.sources.interface import Awaiting, Source, Values
from daskload.support.arrays import MIB, Array
from daskload.support.errors import InputError
from daskload.table.categories import as_strings, codes_of
from daskload.table.schema import TextType

_SAMPLE_ROWS = 1000  # which show whether a column holds the dataset's row names
_PIECE_BYTES = 64 * MIB
_JOIN = f'{BY_POSITION} Join it to dataset.table("row_name"), which gives each name its row_id.'
_REORDER = (
    "A matrix in a file matches by position. Save its rows in the order of dataset.row_names."
)

Keys = Iterator[pa.Array]  # a column as strings, some rows at a time


def pandas_index(table: Any) -> Any:
    """Finds the index of a data frame, or of the series in a dict. None if there is none."""
    parts = table.values() if isinstance(table, Mapping) else [table]
    return next((part.index for part in parts if hasattr(part, "reset_index")), None)


def refuse_other_order(tables: Sequence[Table], index: Any, view: View) -> None:
    """`index` is the pandas index of a table in memory, or None."""
    first = tables[0]
    if ROW_NAME in view.segment.schema:
        keys = _index_keys(tables, index)
        is_text = index is not None and index.dtype.kind not in "iu"
        if len(keys) == 1 and not is_text and _counts_rows(*_index_keys(tables, index).values()):
            keys = {}  # a default index says nothing, even where the rows are called "0", "1", ...
        keys |= {f"the column {c!r}": _column_keys(tables, c) for c in _name_columns(first)}
        if _has_names_in_order(keys, first.name, view, _JOIN):
            return
    levels = list(_index_keys(tables, index).values())
    if len(levels) == 1 and _is_shuffled(levels[0]):
        raise InputError(
            f"The index of {first.name} is out of order, as after sorting or shuffling. "
            f"{BY_POSITION} If the index holds row ids, name it row_id, as "
            'table.rename_axis("row_id") does. If the rows are in the right order, leave it out, '
            "as table.reset_index(drop=True) or index=False does."
        )


def refuse_matrix_in_other_order(sources: Sequence[Source], view: View) -> None:
    """For files that name a matrix's rows, as AnnData's do."""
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
    """Raises if a column holds the row names, and none has them in order. One that does is
    enough, as another may name each row's neighbour."""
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
    codes, n_read, is_settled = np.empty(len(names), np.int64), 0, False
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
    ascends, counts, first, last = True, True, None, np.empty(0, np.int64)
    for chunk in (chunk for chunk in chunks if len(chunk)):
        try:
            numbers = np.r_[last, chunk.cast(pa.int64()).to_numpy()]
        except pa.ArrowInvalid:  # text, or a null
            return False
        first = numbers[0] if first is None else first
        gaps, last = np.diff(numbers), numbers[-1:]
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
    """A range is in the metadata alone, which Arrow keeps even when it filters the rows."""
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
    """What cannot be written as text is no key."""
    try:
        return as_strings(keys)
    except pa.ArrowException:
        return pa.nulls(len(keys), pa.large_string())
