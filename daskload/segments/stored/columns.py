"""Blocks of rows as Arrow columns, and back, without copying their entries."""

from typing import Any

import numpy as np
import pyarrow as pa

from daskload.support.arrays import Array
from daskload.table.rows import Csr, MatrixType, Rows
from daskload.segments.stored.manifest import Schema
from daskload.segments.stored.parquet.pages import MATRIX_PREFIXES


def to_columns(rows: Rows) -> dict[str, pa.Array]:
    columns = {"row_id": flat_array(rows.ids)}
    for prefix, matrix in zip(MATRIX_PREFIXES, rows.matrices, strict=False):
        columns[f"{prefix}_indices"] = _list_array(matrix.offsets, matrix.indices)
        if matrix.values is not None:
            columns[f"{prefix}_values"] = _list_array(matrix.offsets, matrix.values)
    return columns


def named_lists(rows: Rows) -> dict[str, tuple[Array, Array]]:
    """Offsets and items under each column's name, with a list of one for the id and all values."""
    lists = {"row_id": (np.arange(len(rows) + 1), rows.ids)}
    for prefix, matrix in zip(MATRIX_PREFIXES, rows.matrices, strict=False):
        lists[f"{prefix}_indices"] = matrix.offsets, matrix.indices
        lists[f"{prefix}_values"] = matrix.offsets, np.asarray(matrix.with_values().values)
    return lists


def to_table(columns: dict[str, pa.Array]) -> pa.Table:
    fields = [pa.field(name, column.type, nullable=False) for name, column in columns.items()]
    return pa.Table.from_arrays(list(columns.values()), schema=pa.schema(fields))


def from_table(table: pa.Table, schema: Schema) -> Rows:
    """Raises ValueError unless the rows are safe for the gather kernels and for torch."""
    pairs = zip(MATRIX_PREFIXES, schema.matrices, strict=False)
    matrices = [_csr(table, prefix, type) for prefix, type in pairs]
    return Rows(numpy_view(_whole(table["row_id"]), "int64"), *matrices)


# `pa.array` and `to_numpy` import pandas where it is installed, which takes longer than a small
# conversion, so these two go through buffers.


def flat_array(values: Array) -> pa.Array:
    type = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(type, len(values), [None, pa.py_buffer(values)])


def numpy_view(array: pa.Array, dtype: Any) -> Array:
    dtype = np.dtype(dtype)
    if array.type != pa.from_numpy_dtype(dtype):
        raise ValueError(f"a column holds {array.type}, not {dtype}")
    if len(array) == 0:
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _list_array(offsets: Array, items: Array) -> pa.Array:
    values = flat_array(items)
    type = pa.list_(pa.field("element", values.type, nullable=False))
    return pa.ListArray.from_arrays(flat_array(offsets.astype(np.int32)), values, type)


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _csr(table: pa.Table, prefix: str, type: MatrixType) -> Csr:
    lists = _whole(table[f"{prefix}_indices"])
    offsets = numpy_view(lists.offsets, "int32").astype(np.int64)
    indices, values = numpy_view(lists.values, type.index_dtype), None
    if type.has_values:
        values = numpy_view(_whole(table[f"{prefix}_values"]).values, type.dtype)
    return Csr(type, offsets, indices, values).checked()
