"""Writes MatrixMarket: a file for each matrix, in source order. A view also gets one of row ids."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from daskload.core.builtin_fields import ROW_ID, extra_names
from daskload.core.schema import Schema
from daskload.formats.export import (
    PLAIN_NAME,
    Export,
    ExportedRows,
    ExportInfo,
    Output,
    join,
    payload,
    text,
)


def encode(block: ExportedRows) -> dict[str, Any]:
    """Formats a block's entries, as a stream of text for each file."""
    streams = {}
    numbers = block.rows.ids
    if block.row_set is not None:
        numbers = block.row_set.ranks(numbers)
        # Blocks come in stored order, so each writes as many of the sorted ids as it has rows.
        ids = block.row_set.at(block.before.n_rows + np.arange(len(numbers)))
        streams[ROW_ID] = payload(join(text(ids), b"\n"))
    for name in block.rows.columns:
        matrix = block.rows.matrix(name)
        rows = np.repeat(numbers, np.diff(matrix.offsets))
        values = () if matrix.values is None else (b" ", text(matrix.values))
        streams[name] = payload(
            join(text(rows + 1), b" ", text(matrix.indices + np.int64(1)), *values, b"\n")
        )
    return streams


def outputs(data: ExportInfo) -> Iterator[Output]:
    """Names the files, each with its banner and size line."""
    for name in data.schema.names:
        type = data.schema.matrix(name)
        n_entries = data.totals.n_items.get(name, 0)
        field = "pattern"
        if type.has_values:
            field = "integer" if type.dtype == "int64" else "real"
        banner = f"%%MatrixMarket matrix coordinate {field} general\n"
        yield Output(
            f"{name}.mtx",
            f"{banner}{data.totals.n_rows} {type.n_columns} {n_entries}\n".encode(),
            name,
        )
    if data.totals.n_rows < data.n_source_rows:
        yield Output("row_ids.txt", b"", ROW_ID)


def holds(schema: Schema) -> list[str]:
    """Lists the other fields that get a file: the matrices with plain names."""
    return [
        n for n in extra_names(schema) if schema[n].kind == "matrix" and PLAIN_NAME.fullmatch(n)
    ]


EXPORTS = [Export("mtx", encode, outputs, holds, numbers_rows=True)]
