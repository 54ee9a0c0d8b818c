"""One type for a field whose type differs from place to place, and columns changed to it."""

from dataclasses import replace

import numpy as np

from daskload.support.arrays import Array
from daskload.table.rows import Column, Csr
from daskload.table.schema import CategoryType, DenseType, FieldType, MatrixType


def common_type(one: FieldType, other: FieldType) -> FieldType | None:
    """None if they do not mean the same."""
    if isinstance(one, MatrixType) and isinstance(other, MatrixType):
        checksums = {one.names_checksum, other.names_checksum} - {None}
        if len(checksums) > 1 or (checksums and one.n_columns != other.n_columns):
            return None
        return MatrixType(
            max(one.n_columns, other.n_columns),
            np.result_type(one.dtype, other.dtype).name,
            one.has_values or other.has_values,
            next(iter(checksums), None),
        )
    if isinstance(one, DenseType) and isinstance(other, DenseType):
        ours, theirs = (
            (type.width, type.timezone, type.is_time and np.dtype(type.dtype).kind)
            for type in (one, other)
        )
        if ours != theirs:
            return None
        return replace(one, dtype=np.result_type(one.dtype, other.dtype).name)
    if isinstance(one, CategoryType) and isinstance(other, CategoryType):
        return CategoryType(
            one.names_files and other.names_files, one.is_ordered and other.is_ordered
        )
    return one if one == other else None


def cast(column: Column, type: FieldType) -> Column:
    """To a type that `common_type` gave. Raises ValueError if a value would change."""
    if column.type == type:
        return column
    if isinstance(column, Csr) and isinstance(type, MatrixType):
        matrix = column.with_values() if type.has_values else column
        indices = matrix.indices.astype(type.index_dtype, copy=False)
        values = None if matrix.values is None else _exactly(matrix.values, type.dtype)
        return Csr(type, matrix.offsets, indices, values)
    assert isinstance(column.type, DenseType)
    assert isinstance(type, DenseType)
    values = _exactly(np.asarray(column.values).view(column.type.dtype), type.dtype)
    return Column(type, None, None, values.view(type.value_dtype))


def ticks_per_unit(unit: str, type: DenseType) -> int:
    """Counts the ticks of a type of time in a unit that is no finer, such as "ms"."""
    ticks = np.ones(1, f"m8[{unit}]").astype(f"m8[{np.datetime_data(type.dtype)[0]}]")
    return int(ticks.view(np.int64)[0])


def _exactly(values: Array, dtype: str) -> Array:
    result = values.astype(dtype, copy=False)
    if result is not values and values.dtype.kind != "f":  # a wider float holds any narrower one
        with np.errstate(invalid="ignore"):
            if not np.array_equal(result.astype(values.dtype), values, equal_nan=True):
                raise ValueError
    return result
