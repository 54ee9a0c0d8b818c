"""A view as Dask arrays of `sparse` chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import sparse
from dask.task_spec import Task, TaskRef

from daskload.dataset.view import Portion, View
from daskload.segments.builtin import matrix_names
from daskload.support.arrays import MIB
from daskload.table.gather import Selection
from daskload.table.rows import Rows

_CHUNK_BYTES = 32 * MIB


@dataclass(frozen=True, slots=True, eq=False)
class DaskArrays:
    """Unpacks as `X, Y`. Rows are in stored order, and `row_ids` gives each one's source row."""

    features: da.Array
    labels: da.Array | None
    row_ids: da.Array

    def __iter__(self) -> Iterator[Any]:
        return iter((self.features, self.labels))


def to_dask(view: View) -> DaskArrays:
    schema, token = view.segment.schema, f"{view.segment.id}{view.id}"
    names, portions = matrix_names(schema), view.portions(_CHUNK_BYTES)
    readers: list[Any] = [_Read(portion, names) for portion in portions]
    readers = readers or [partial(Rows.empty, schema)]
    heights = tuple(portion.n_rows for portion in portions) or (0,)
    reads = {(key := (f"read-{token}", i)): Task(key, reader) for i, reader in enumerate(readers)}

    def array(kind: str, take: Any, widths: tuple[int, ...], meta: Any) -> da.Array:
        name, graph = f"{kind}-{token}", dict[Any, Any](reads)
        for i, read in enumerate(reads):
            place = (name, i, *(0 for _ in widths))
            graph[place] = Task(place, take, TaskRef(read))
        return da.Array(graph, name, (heights, *((width,) for width in widths)), meta=meta)

    matrices = [
        array(name, partial(_matrix, name), (type.n_columns,), sparse.zeros((0, 0), type.dtype))
        for name, type in zip(names, map(schema.matrix, names), strict=True)
    ]
    row_ids = array("rows", _ids, (), np.empty(0, np.int64))
    return DaskArrays(matrices[0], matrices[1] if len(matrices) > 1 else None, row_ids)


@dataclass(frozen=True, slots=True)
class _Read:
    portion: Portion
    fields: list[str]

    def __call__(self) -> Rows:
        return Selection.of(list(self.portion.blocks(self.fields))).take()


def _matrix(name: str, rows: Rows) -> Any:
    return sparse.COO.from_scipy_sparse(rows.matrix(name).to_scipy())


def _ids(rows: Rows) -> Any:
    return rows.ids
