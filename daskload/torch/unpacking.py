"""Tensors over a packed batch's memory. Nothing is copied."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from daskload.table.packing import Layout
from daskload.table.rows import MatrixType
from daskload.torch.matrix import CsrTensors


class TensorType(NamedTuple):
    index_dtype: torch.dtype
    dtype: torch.dtype
    n_columns: int


def tensor_types(types: Sequence[MatrixType]) -> list[TensorType]:
    return [
        TensorType(getattr(torch, type.index_dtype), getattr(torch, type.dtype), type.n_columns)
        for type in types
    ]


def as_tensor(memory: Tensor | pa.Buffer) -> Tensor:
    return memory if isinstance(memory, Tensor) else torch.frombuffer(memory, dtype=torch.uint8)


def matrices_over(
    memory: Tensor | pa.Buffer, n_rows: int, types: Sequence[TensorType], layout: Layout
) -> list[CsrTensors]:
    matrices = []
    for (index_dtype, dtype, n_columns), line in zip(types, layout, strict=True):
        n_entries, longest_row, offsets_at, indices_at, values_at, _ = line
        # `frombuffer` is a third of the work, and keeps the GIL, which is slow to win back.
        over: Any = torch.frombuffer if n_entries and isinstance(memory, pa.Buffer) else _narrowed
        offsets = over(memory, dtype=index_dtype, count=n_rows + 1, offset=offsets_at)
        indices = over(memory, dtype=index_dtype, count=n_entries, offset=indices_at)
        values = over(memory, dtype=dtype, count=n_entries, offset=values_at)
        matrices.append(CsrTensors(offsets, indices, values, n_columns, longest_row))
    return matrices


def _narrowed(memory: Tensor | pa.Buffer, *, dtype: torch.dtype, count: int, offset: int) -> Tensor:
    # Views share one version counter, so autograd would take an edit of one for an edit of all.
    return as_tensor(memory).view(dtype).narrow(0, offset // dtype.itemsize, count).data
