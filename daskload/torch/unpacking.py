"""A packed batch's fields as torch sees them: their types, and tensors over their memory."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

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


def as_tensor(memory: Tensor | pa.Buffer) -> Tensor:
    return memory if isinstance(memory, Tensor) else torch.frombuffer(memory, dtype=torch.uint8)


def tensors_over(memory: Tensor | pa.Buffer, n_rows: int, type: TensorType, line: list[int]) -> Any:
    """`line` is the field's, in the batch's layout."""
    n_items, longest_row, offsets_at, indices_at, values_at, _ = line
    # `frombuffer` is a third of the work, and keeps the GIL, which is slow to win back.
    over: Any = torch.frombuffer if n_items and isinstance(memory, pa.Buffer) else _narrowed
    if type.index_dtype is None:
        count = n_rows * type.shape[0] if type.shape else n_rows
        values = over(memory, dtype=type.dtype, count=count, offset=values_at)
        return values.view(n_rows, *type.shape) if type.shape else values
    offsets = over(memory, dtype=type.index_dtype, count=n_rows + 1, offset=offsets_at)
    indices = over(memory, dtype=type.index_dtype, count=n_items, offset=indices_at)
    values = over(memory, dtype=type.dtype, count=n_items, offset=values_at)
    return CsrTensors(offsets, indices, values, type.shape[0], longest_row)


def _narrowed(memory: Tensor | pa.Buffer, *, dtype: torch.dtype, count: int, offset: int) -> Tensor:
    # Views share one version counter, so autograd would take an edit of one for an edit of all.
    return as_tensor(memory).view(dtype).narrow(0, offset // dtype.itemsize, count).data


def cast_dtype(dtype: torch.dtype | None, cast_to: torch.dtype | None) -> torch.dtype | None:
    return cast_to if cast_to and dtype and dtype.is_floating_point else dtype


def arrays_of(column: Tensors) -> Sequence[Tensor]:
    return column[:3] if isinstance(column, CsrTensors) else [column]


def type_of(name: str, column: Tensors | None, cast_to: torch.dtype | None) -> TensorType:
    if column is None:
        return TensorType(name)
    if isinstance(column, Tensor):
        return TensorType(name, cast_dtype(column.dtype, cast_to), tuple(column.shape[1:]))
    index_dtype = torch.int32 if column.n_columns < 2**31 else torch.int64
    dtype = cast_dtype(column.values.dtype, cast_to)
    return TensorType(name, dtype, (column.n_columns,), index_dtype)


def widths_of(type: TensorType) -> tuple[int, int]:
    n_bytes = type.dtype.itemsize if type.dtype else 0
    if type.index_dtype:
        return type.index_dtype.itemsize, n_bytes
    return 0, n_bytes * math.prod(type.shape)
