"""Lists that are already what a matrix's rows must be, as nearly all are, taken without a copy.

Each function gives None at any doubt. The general reader then mends the rows, or names the fault.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from daskload.kernels.jit import kernel
from daskload.sources.values import is_storable
from daskload.support.arrays import Array, offsets_of
from daskload.table.arrow import numpy_view
from daskload.table.rows import Csr
from daskload.table.schema import MatrixType


def from_lists(
    indices: pa.Array, values: pa.Array | None, type: MatrixType, base: int, *, keeps_zeros: bool
) -> Csr | None:
    found = _flat(indices)
    if found is None or found[1].dtype.kind != "i" or not _is_tidy(*found, base, type.n_columns):
        return None
    offsets, columns = found
    columns = (columns - base if base else columns).astype(type.index_dtype, copy=False)
    if values is None:
        return Csr(type, offsets, columns, None)
    found = _flat(values)
    if (
        found is None
        or not np.array_equal(offsets, found[0])
        or not is_storable(found[1], type.dtype)
    ):
        return None
    with np.errstate(under="ignore"):
        numbers = found[1].astype(type.dtype, copy=False)
    return Csr(type, offsets, columns, numbers) if keeps_zeros or numbers.all() else None


def from_columns(columns: Sequence[pa.Array], type: MatrixType) -> Csr | None:
    """Of numbers of one type, side by side."""
    kinds = {column.type for column in columns}
    if len(kinds) > 1 or not _is_plain(kinds.pop()) or any(c.null_count for c in columns):
        return None
    block = pa.concat_arrays(columns).to_numpy().reshape(len(columns), -1).T
    is_kept = np.ascontiguousarray(block != 0)
    rows, places = np.divmod(np.flatnonzero(is_kept), len(columns))
    if not is_storable(values := block[rows, places], type.dtype):
        return None
    with np.errstate(under="ignore"):
        values = values.astype(type.dtype, copy=False)
    offsets = offsets_of(np.count_nonzero(is_kept, axis=1))
    return Csr(type, offsets, places.astype(type.index_dtype), values) if values.all() else None


def _is_plain(type: pa.DataType) -> bool:
    return pa.types.is_integer(type) or type in (pa.float32(), pa.float64())


def _flat(lists: pa.Array) -> tuple[Array, Array] | None:
    """Offsets from 0, and the numbers."""
    if not (pa.types.is_list(lists.type) or pa.types.is_large_list(lists.type)):
        return None
    offsets, items = lists.offsets, lists.flatten()
    if items.null_count or not _is_plain(items.type):
        return None
    offsets = numpy_view(offsets, f"int{offsets.type.bit_width}").astype(np.int64)
    offsets -= offsets[0]
    numbers = numpy_view(items, items.type.to_pandas_dtype())
    return (offsets, numbers) if offsets[-1] == len(numbers) else None


@kernel
def _is_tidy(offsets: Array, indices: Array, base: int, n_columns: int) -> bool:
    """All of it is counted at once, which is vectorised: only where a row starts may it fall."""
    n_falls, later = 0, indices[1:]
    for i in range(len(later)):
        n_falls += later[i] <= indices[i]
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        if start > stop:
            return False
        if start < stop:
            if indices[start] < base or indices[stop - 1] - base >= n_columns:
                return False
            n_falls -= start > 0 and indices[start] <= indices[start - 1]
    return n_falls == 0
