"""What users hand to `ResultWriter.add`, as Arrow columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.segments.builtin import ROW_ID, ROW_NAME
from daskload.sources.fields.table import WIDTH_KEY
from daskload.support.arrays import Array
from daskload.support.errors import InputError
from daskload.table.arrow import flat_array
from daskload.table.rows import Csr


def row_ids_of(rows: Any) -> Array:
    ids = np.asarray(_off_torch(getattr(rows, "row_ids", rows)))
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"add takes a batch or a list of row ids first, not {ids.dtype} of shape {ids.shape}."
        )
    return ids.astype(np.int64)


def as_record_batch(ids: Array, arrays: Mapping[str, Any]) -> pa.RecordBatch:
    """It shares no memory with `arrays`, which the caller may fill again."""
    if not arrays:
        raise TypeError("add needs a result by name, as in out.add(batch, score=scores).")
    names, columns, widths = [ROW_ID], [flat_array(ids)], {}
    for name, given in arrays.items():
        data = _off_torch(given)
        if hasattr(data, "tocsr"):
            matrix = Csr.copy_of(data, name)
            offsets, pair = flat_array(matrix.offsets), [f"{name}_indices", f"{name}_values"]
            items = (flat_array(np.asarray(each)) for each in matrix.arrays[1:])
            columns += [pa.LargeListArray.from_arrays(offsets, each) for each in items]
            names, widths[WIDTH_KEY + name] = names + pair, str(matrix.type.n_columns)
        else:
            names, columns = [*names, name], [*columns, _dense(name, data)]
        if len(columns[-1]) != len(ids):
            raise InputError(
                f"{name} has {len(columns[-1]):,} rows, for {len(ids):,} row ids. Give a result "
                "for each row of the batch, along the first axis."
            )
    if taken := next((n for n in names if n == ROW_NAME or names.count(n) > 1), None):
        raise InputError(f"The results have a column {taken!r} already. Choose another name.")
    return pa.record_batch(columns, names, metadata=widths)


def described(schema: pa.Schema) -> dict[str, str]:
    """Each result's type, in words."""
    widths = {key.decode(): int(width) for key, width in (schema.metadata or {}).items()}
    found = {field.name: str(field.type) for field in schema}
    for key, width in widths.items():
        found[f"{key.removeprefix(WIDTH_KEY)}_indices"] += f" of {width:,} columns"
    return found


def difference(expected: Mapping[str, str], found: Mapping[str, str]) -> str | None:
    """Between two results' types."""
    for name in {**expected, **found}:
        if expected.get(name) != found.get(name):
            return f"{name} is {found.get(name, 'absent')}, not {expected.get(name, 'absent')}"
    return None


def _off_torch(data: Any) -> Any:
    """Known by its methods, since this works without torch."""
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


def _dense(name: str, data: Any) -> pa.Array:
    try:
        array = np.array(data, order="C", subok=np.ma.isMaskedArray(data))
        if array.ndim not in (1, 2) or array.shape[1:] == (0,):
            raise ValueError(f"its shape is {array.shape}")
        if array.dtype.name in ("float16", "bfloat16"):  # few readers of Parquet know them
            array = array.astype(np.float32)
        if array.dtype.kind in "biuf" and array.dtype.isnative and not np.ma.isMaskedArray(array):
            items = flat_array(array.ravel())
        else:
            is_text = array.dtype.kind in "OUT"
            flat = array.ravel().astype(object) if is_text else array.ravel()
            items = pa.array(flat, pa.large_string() if is_text else None, from_pandas=is_text)
    except (ValueError, TypeError, RuntimeError, pa.ArrowException) as error:
        raise InputError(
            f"{name} cannot be written: {error!s:.200}. A result is numbers or strings, of shape "
            "(rows,) or (rows, width); or, where rows differ in length, a sparse matrix."
        ) from None
    return items if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(items, array.shape[1])
