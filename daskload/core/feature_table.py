"""Stores, reorders and merges tables with a row for each feature, such as AnnData's `var`."""

import base64
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array


def to_text(table: pa.Table) -> str:
    """Encodes it as an Arrow stream in base64, as JSON alone would lose the columns' types."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return base64.b64encode(sink.getvalue()).decode()


def from_text(text: str) -> pa.Table:
    table = pa.ipc.open_stream(base64.b64decode(text)).read_all()
    table.validate(full=True)
    return table


def at(table: pa.Table, rows: Array) -> pa.Table:
    """Takes some rows. One that the table lacks is null."""
    return table.take(pa.array(rows, mask=(rows < 0) | (rows >= len(table))))


def moved(table: pa.Table, places: Array, n_features: int) -> pa.Table:
    """Sends row i to `places[i]`, or drops it if that is -1."""
    origins = np.full(n_features, -1)
    origins[places[places >= 0]] = np.flatnonzero(places >= 0)
    return at(table, origins)


def agreeing_columns(tables: Sequence[pa.Table]) -> pa.Table | None:
    """Merges tables of the same features, keeping the columns that agree wherever not null.

    One that differs, such as a count of cells, is about one sample and not about the features.
    """
    if len(tables) < 2:
        return tables[0] if tables else None
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table.column_names):
        found = [table[name].combine_chunks() for table in tables if name in table.column_names]
        merged = _merged(found)
        if merged is not None:
            columns[name] = merged
    return pa.table(columns) if columns else None


def _merged(columns: list[pa.Array]) -> pa.Array | None:
    merged, *others = map(_plain, columns)
    for other in others:
        if other.type != merged.type or len(other) != len(merged):
            return None
        both = np.asarray(merged.is_valid()) & np.asarray(other.is_valid())
        ours, theirs = (
            each.filter(both).to_numpy(zero_copy_only=False) for each in (merged, other)
        )
        if not np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == "f"):
            return None
        merged = merged.fill_null(other)
    return merged


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
