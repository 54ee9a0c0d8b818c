"""A packed batch's fields as torch sees them: their types, and tensors over their memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from daskload.table.packing import Layout, lay_out, total_bytes
from daskload.table.schema import FieldType, MatrixType, Schema
from daskload.torch.matrix import CsrTensors

Tensors = CsrTensors | Tensor  # of one field


class TensorType(NamedTuple):
    """A field's type as torch needs it. It is worked out once for a loader."""

    name: str
    dtype: torch.dtype | None = None  # None for text, which is not packed
    shape: tuple[int, ...] = ()  # of a row
    index_dtype: torch.dtype | None = None  # if it is a matrix


@lru_cache
def tensor_types(schema: Schema) -> tuple[TensorType, ...]:
    return tuple(_tensor_type(*field) for field in schema)


def _tensor_type(name: str, type: FieldType) -> TensorType:
    dtype = getattr(torch, type.value_dtype)
    if isinstance(type, MatrixType):
        return TensorType(name, dtype, (type.n_columns,), getattr(torch, type.index_dtype))
    return TensorType(name) if type.is_ragged else TensorType(name, dtype, type.value_shape)


def tensors_over(memory: Tensor | pa.Buffer, n_rows: int, type: TensorType, line: list[int]) -> Any:
    """`line` is the field's, in the batch's layout."""
    n_items, longest_row, offsets_at, indices_at, values_at, _ = line
    # `frombuffer` is a third of the work, and keeps the GIL, which is slow to win back.
    over: Any = torch.frombuffer if n_items and isinstance(memory, pa.Buffer) else _view
    if type.index_dtype is None:
        count = n_rows * type.shape[0] if type.shape else n_rows
        values = over(memory, dtype=type.dtype, count=count, offset=values_at)
        return values.view(n_rows, *type.shape) if type.shape else values
    offsets = over(memory, dtype=type.index_dtype, count=n_rows + 1, offset=offsets_at)
    indices = over(memory, dtype=type.index_dtype, count=n_items, offset=indices_at)
    values = over(memory, dtype=type.dtype, count=n_items, offset=values_at)
    return CsrTensors(offsets, indices, values, type.shape[0], longest_row)


def _view(memory: Tensor | pa.Buffer, *, dtype: torch.dtype, count: int, offset: int) -> Tensor:
    if isinstance(memory, Tensor):
        return memory.view(dtype).narrow(0, offset // dtype.itemsize, count)
    if count == 0:  # which `frombuffer` refuses
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)


def arrays_of(column: Tensors) -> Sequence[Tensor]:
    return column[:3] if isinstance(column, CsrTensors) else [column]


def changed(column: Tensors | None, change: Callable[[Tensor], Tensor]) -> Tensors | None:
    """Applies `change` to each of a column's tensors, outside autograd."""
    if isinstance(column, CsrTensors):
        return column.with_arrays(lambda array: change(array.detach()))
    return None if column is None else change(column.detach())


def packed(
    columns: Mapping[str, Tensors | None], n_rows: int
) -> tuple[pa.Buffer, list[TensorType], Layout]:
    """Copies columns on the CPU into one buffer."""
    types = [_type_of(name, column) for name, column in columns.items()]
    shapes = [
        (len(column.indices), column.longest_row) if isinstance(column, CsrTensors) else (n_rows, 0)
        for column in columns.values()
    ]
    widths = np.array([_widths_of(type) for type in types])
    layout = lay_out(widths, np.array([n_rows]), np.array([shapes]))[0].tolist()
    buffer = pa.allocate_buffer(total_bytes(layout))
    for column, type, line in zip(columns.values(), types, layout, strict=True):
        if column is not None:
            targets = arrays_of(tensors_over(buffer, n_rows, type, line))
            for target, source in zip(targets, arrays_of(column), strict=True):
                target.copy_(source.detach())
    return buffer, types, layout


def _type_of(name: str, column: Tensors | None) -> TensorType:
    if column is None:
        return TensorType(name)
    if isinstance(column, Tensor):
        return TensorType(name, column.dtype, tuple(column.shape[1:]))
    return TensorType(name, column.values.dtype, (column.n_columns,), column.indices.dtype)


def _widths_of(type: TensorType) -> tuple[int, int]:
    n_bytes = type.dtype.itemsize if type.dtype else 0
    if type.index_dtype:
        return type.index_dtype.itemsize, n_bytes
    return 0, n_bytes * math.prod(type.shape)
