"""Presents a view as Dask arrays. Matrices have `sparse` chunks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pyarrow as pa
import sparse
from dask.base import tokenize
from dask.task_spec import Task, TaskRef

from daskload.core.arrays import MIB
from daskload.core.builtin_fields import FEATURES, LABELS, extra_names, matrix_names
from daskload.core.display import FieldMap
from daskload.core.gather import Selection
from daskload.core.rows import Csr, Rows, column_data, flat_array
from daskload.core.schema import SequenceType
from daskload.dataset.view import View, ViewPiece
from daskload.storage.credentials import WithSecrets

_CHUNK_BYTES = 32 * MIB


@dataclass(frozen=True, slots=True, eq=False)
class DaskArrays:
    """Unpacks as `X, Y`. Rows are in stored order, and `row_ids` gives each one's source row."""

    features: da.Array
    labels: da.Array | None
    row_ids: da.Array
    fields: Mapping[str, da.Array] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.features, self.labels))


def to_dask(view: View) -> DaskArrays:
    segment = view.segment
    pieces = view.pieces(segment.schema.names, _CHUNK_BYTES, cuts_runs=True)
    heights = tuple(piece.n_rows for piece in pieces) or (0,)

    def array(name: str | None, read_with: list[str]) -> da.Array:
        """Make the array of a field, or with None of the row ids. `read_with` share a read."""
        token = tokenize(segment.id, view.id, heights, read_with, segment.version_of(read_with))
        no_rows = partial(Rows.empty, segment.schema.only(read_with))
        readers: list[Any] = [WithSecrets(_PieceReader(piece, read_with)) for piece in pieces]
        readers = readers or [no_rows]
        meta = _chunk(name, no_rows())
        key = f"field-{tokenize(token, name)}"
        graph: dict[Any, Any] = {}
        for i, reader in enumerate(readers):
            read = (f"read-{token}", i)
            place = (key, i, *(0 for _ in meta.shape[1:]))
            graph[read] = Task(read, reader)
            graph[place] = Task(place, partial(_chunk, name), TaskRef(read))
        return da.Array(graph, key, (heights, *((width,) for width in meta.shape[1:])), meta=meta)

    matrices = matrix_names(segment.schema)
    return DaskArrays(
        array(FEATURES, matrices),
        array(LABELS, matrices) if LABELS in matrices else None,
        array(None, matrices),
        FieldMap({name: array(name, [name]) for name in extra_names(segment.schema)}),
    )


@dataclass(frozen=True, slots=True)
class _PieceReader:
    piece: ViewPiece
    fields: list[str]

    def __call__(self) -> Rows:
        return Selection.of(list(self.piece.blocks(self.fields))).take()


def _chunk(name: str | None, rows: Rows) -> Any:
    if name is None:
        return rows.ids
    column = rows.columns[name]
    if isinstance(column.type, SequenceType):  # an array for each row
        arrays = map(flat_array, map(np.asarray, (column.offsets, column.values)))
        return pa.LargeListArray.from_arrays(*arrays).to_numpy(zero_copy_only=False)
    data = column_data(column)
    return sparse.COO.from_scipy_sparse(data) if isinstance(column, Csr) else data
