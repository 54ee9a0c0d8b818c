"""Converts what users hand to `ResultWriter.add` to Arrow columns."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.builtin_fields import ROW_ID, ROW_NAME
from daskload.core.errors import InputError
from daskload.core.rows import Csr, flat_array
from daskload.formats.tables.table import WIDTH_KEY

_TEXT = pa.large_string()


def row_ids_of(rows: Any) -> Array:
    ids = np.asarray(_off_torch(getattr(rows, "row_ids", rows)))
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"add takes a batch or a list of row ids first, not {ids.dtype} of shape {ids.shape}."
        )
    return ids.astype(np.int64)


def as_record_batch(
    ids: Array, arrays: Mapping[str, Any], earlier: pa.Schema | None
) -> pa.RecordBatch:
    """Copies the results, since the caller may fill its arrays again.

    A list has no dtype. Where its items leave that open, it takes the one of `earlier` results.
    """
    if not arrays:
        raise TypeError("add needs a result by name, as in out.add(batch, score=scores).")
    names = [ROW_ID]
    columns = [flat_array(ids)]
    widths = {}
    for name, given in arrays.items():
        data = _off_torch(given)
        if hasattr(data, "tocsr"):
            matrix = Csr.copy_of(data, name)
            offsets = flat_array(matrix.offsets)
            items = (flat_array(np.asarray(each)) for each in matrix.arrays[1:])
            columns += [pa.LargeListArray.from_arrays(offsets, each) for each in items]
            names += [f"{name}_indices", f"{name}_values"]
            widths[WIDTH_KEY + name] = str(matrix.type.n_columns)
        else:
            names.append(name)
            columns.append(_dense(name, data, _item_type(earlier, name)))
        if len(columns[-1]) != len(ids):
            raise InputError(
                f"{name} has {len(columns[-1]):,} rows, for {len(ids):,} row ids. Give a result "
                "for each row of the batch, along the first axis."
            )
    taken = next((n for n in names if n == ROW_NAME or names.count(n) > 1), None)
    if taken:
        raise InputError(f"The results have a column {taken!r} already. Choose another name.")
    return pa.record_batch(columns, names, metadata=widths)


def described(schema: pa.Schema) -> dict[str, str]:
    """Describe each result's type in words."""
    widths = {key.decode(): int(width) for key, width in (schema.metadata or {}).items()}
    found = {field.name: str(field.type) for field in schema}
    for key, width in widths.items():
        found[f"{key.removeprefix(WIDTH_KEY)}_indices"] += f" of {width:,} columns"
    return found


def difference(expected: Mapping[str, str], found: Mapping[str, str]) -> str | None:
    """Say how two descriptions of results differ, if they do."""
    for name in {**expected, **found}:
        if expected.get(name) != found.get(name):
            return f"{name} is {found.get(name, 'absent')}, not {expected.get(name, 'absent')}"
    return None


def _off_torch(data: Any) -> Any:
    """Convert a tensor to NumPy or SciPy. It is known by its methods, as torch may be absent."""
    if not hasattr(data, "is_sparse_csr"):
        return data
    tensor = data.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    if str(tensor.layout) == "torch.strided":
        return tensor.numpy()
    from scipy.sparse import coo_array

    cells = tensor.to_sparse_coo().coalesce()
    return coo_array((cells.values().numpy(), tuple(cells.indices().numpy())), tuple(cells.shape))


def _item_type(schema: pa.Schema | None, name: str) -> pa.DataType | None:
    if schema is None or name not in schema.names:
        return None
    type = schema.field(name).type
    return type.value_type if pa.types.is_fixed_size_list(type) else type


def _dense(name: str, data: Any, earlier: pa.DataType | None) -> pa.Array:
    if isinstance(data, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return pa.concat_arrays([data])
    try:
        if isinstance(data, list | tuple):
            array = _from_list(data, earlier)
        else:
            array = np.array(data, order="C", subok=np.ma.isMaskedArray(data))
        if array.ndim not in (1, 2) or array.shape[1:] == (0,):
            raise ValueError(f"its shape is {array.shape}")
        if array.dtype.kind == "f" and _is_integer_column(data):  # NumPy has no null for those
            return pa.concat_arrays([pa.array(data)])
        items = _items(array.ravel(), earlier)
    except (ValueError, TypeError, OverflowError, RuntimeError, pa.ArrowException) as error:
        raise InputError(
            f"{name} cannot be written: {error!s:.200}. A result is numbers or strings, of shape "
            "(rows,) or (rows, width); or, where rows differ in length, a sparse matrix. Give "
            "numbers that no one dtype holds exactly as strings, and a missing one as None."
        ) from None
    return items if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(items, array.shape[1])


def _is_integer_column(data: Any) -> bool:
    """Whether it is a column of pandas, Polars or Arrow whose type is an integer."""
    type = getattr(data, "dtype", getattr(data, "type", ""))
    return str(type).lower().startswith(("int", "uint"))


def _from_list(data: list[Any] | tuple[Any, ...], earlier: pa.DataType | None) -> Array:
    """Keeps Python's objects wherever NumPy would pad strings, spell out NaN or round integers."""
    if data and isinstance(data[0], np.ndarray) and data[0].dtype.kind in "bf":
        return np.array(data)  # rows of floats, which are too many to make objects of
    objects = np.array(data, object)
    kinds = set(map(type, objects.flat))
    if earlier == _TEXT or any(issubclass(kind, str | bytes | NoneType) for kind in kinds):
        return objects
    array = np.array(data)
    has_integers = any(issubclass(kind, Integral) for kind in kinds - {bool})
    if has_integers and (array.dtype.kind == "f" or earlier == pa.uint64()):
        return objects
    return array


def _items(flat: Array, earlier: pa.DataType | None) -> pa.Array:
    if flat.dtype.kind in "OUT":
        return _from_objects(flat.astype(object), earlier)
    if flat.dtype.name in ("float16", "bfloat16"):  # few readers of Parquet know them
        flat = flat.astype(np.float32)
    if flat.dtype.kind in "biuf" and flat.dtype.isnative and not np.ma.isMaskedArray(flat):
        return flat_array(flat)
    return pa.array(flat)


def _from_objects(objects: Array, earlier: pa.DataType | None) -> pa.Array:
    """Makes strings, or else numbers. Arrow refuses any number that it would have to round."""
    with suppress(pa.ArrowTypeError):
        strings = pa.array(objects, _TEXT, from_pandas=True)
        if strings.null_count < len(strings) or earlier in (None, _TEXT):
            return strings
    try:
        numbers = pa.array(objects)
    except OverflowError:
        return pa.array(objects, pa.uint64())
    if pa.types.is_null(numbers.type) or (numbers.type, earlier) == (pa.int64(), pa.uint64()):
        return numbers.cast(earlier)
    if not pa.types.is_primitive(numbers.type):
        raise TypeError(f"it holds {numbers.type}")
    return numbers
