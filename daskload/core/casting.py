"""Finds the common type of two fields, and casts columns to another type."""

from dataclasses import replace

import numpy as np

from daskload.core.arrays import Array
from daskload.core.rows import Column, Csr
from daskload.core.schema import CategoryType, DenseType, FieldType, MatrixType, SequenceType


def common_type(one: FieldType, other: FieldType) -> FieldType | None:
    """Finds a type that holds the values of both. None if they do not mean the same."""
    if isinstance(one, MatrixType) and isinstance(other, MatrixType):
        checksums = {one.names_checksum, other.names_checksum} - {None}
        if len(checksums) > 1 or (checksums and one.n_columns != other.n_columns):
            return None
        has_categories = one.has_categories or other.has_categories
        if one.has_categories != other.has_categories and (
            checksums or one.n_columns != other.n_columns
        ):
            return None
        return MatrixType(
            max(one.n_columns, other.n_columns),
            np.result_type(one.dtype, other.dtype).name,
            one.has_values or other.has_values,
            next(iter(checksums), None),
            has_categories,
        )
    if isinstance(one, DenseType) and isinstance(other, DenseType):
        ours, theirs = (
            (type.width, type.timezone, type.is_time and np.dtype(type.dtype).kind)
            for type in (one, other)
        )
        if ours != theirs or len({one.components, other.components} - {None}) > 1:
            return None
        dtype = np.result_type(one.dtype, other.dtype).name
        return replace(one, dtype=dtype, components=one.components or other.components)
    if isinstance(one, SequenceType) and isinstance(other, SequenceType):
        items = common_type(one.item_type, other.item_type)
        if items is None:
            return None
        return replace(
            one,
            dtype=items.dtype if isinstance(items, DenseType) else one.dtype,
            feature_role=one.feature_role if one.feature_role == other.feature_role else None,
        )
    if isinstance(one, CategoryType) and isinstance(other, CategoryType):
        names_files = one.names_files and other.names_files
        is_ordered = one.is_ordered and other.is_ordered
        return CategoryType(names_files, is_ordered, one.folder if names_files else None)
    return one if one == other else None


def cast(column: Column, type: FieldType) -> Column:
    """Casts to a type that `common_type` gave. Raises ValueError if a value would change."""
    if column.type == type:
        return column
    if isinstance(column, Csr) and isinstance(type, MatrixType):
        matrix = column.with_values() if type.has_values else column
        indices = matrix.indices.astype(type.index_dtype, copy=False)
        values = None if matrix.values is None else _exactly(matrix.values, type.dtype)
        return Csr(type, matrix.offsets, indices, values)
    assert isinstance(column.type, DenseType | SequenceType)
    assert isinstance(type, DenseType | SequenceType)
    values = _exactly(np.asarray(column.values).view(column.type.dtype), type.dtype)
    return Column(type, column.offsets, None, values.view(type.value_dtype))


def rounded(column: Column, type: FieldType) -> Column:
    """Gives the values the dtype of this type. A matrix keeps its width.

    Floats and times are rounded to it. Raises ValueError if another value would change.
    """
    if isinstance(column, Csr) and isinstance(type, MatrixType):
        values = None if column.values is None else _rounded(column.values, type.dtype)
        return Csr(replace(column.type, dtype=type.dtype), column.offsets, column.indices, values)
    assert isinstance(column.type, DenseType | SequenceType)
    assert isinstance(type, DenseType | SequenceType)
    values = _rounded(np.asarray(column.values).view(column.type.dtype), type.dtype)
    return Column(type, column.offsets, None, values.view(type.value_dtype))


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


@np.errstate(all="ignore")
def _rounded(values: Array, dtype: str) -> Array:
    result = values.astype(dtype, copy=False)
    if result is values or (values.dtype.kind in "mM" and not np.can_cast(values.dtype, dtype)):
        return result
    if values.dtype.kind == result.dtype.kind == "f":
        is_sound = np.array_equal(np.isinf(values), np.isinf(result))
    else:
        # A cast between signed and unsigned integers wraps, and so does the way back.
        is_sound = values.dtype.kind in "mM" or np.array_equal(values < 0, result < 0)
        is_sound &= np.array_equal(result.astype(values.dtype), values)
    if not is_sound:
        raise ValueError
    return result
