"""MatrixMarket: a file for each matrix, under their source rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from daskload.exports.interface import PLAIN_NAME, Block, Description, Export, Output
from daskload.exports.ragged import join, payload, text
from daskload.segments.builtin import extra_names
from daskload.table.schema import Schema


def encode(block: Block) -> dict[str, Any]:
    streams = {}
    for name in block.rows.columns:
        matrix = block.rows.matrix(name)
        rows = np.repeat(block.rows.ids, np.diff(matrix.offsets))
        values = () if matrix.values is None else (b" ", text(matrix.values))
        streams[name] = payload(
            join(text(rows + 1), b" ", text(matrix.indices + np.int64(1)), *values, b"\n")
        )
    return streams


def outputs(data: Description) -> Iterator[Output]:
    for name in data.schema.names:
        type, n_entries = data.schema.matrix(name), data.totals.n_items.get(name, 0)
        field = "pattern" if not type.has_values else "integer" if type.dtype == "int64" else "real"
        banner = f"%%MatrixMarket matrix coordinate {field} general\n"
        yield Output(
            f"{name}.mtx",
            f"{banner}{data.n_source_rows} {type.n_columns} {n_entries}\n".encode(),
            name,
        )


def holds(schema: Schema) -> list[str]:
    return [
        n for n in extra_names(schema) if schema[n].kind == "matrix" and PLAIN_NAME.fullmatch(n)
    ]


EXPORTS = [Export("mtx", encode, outputs, holds)]
