"""Lays tensors over a batch's memory, and reshapes its matrices without waiting for a GPU."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from daskload.core.arrays import Array
from daskload.core.batch_buffers import Layout, lay_out, total_bytes
from daskload.core.schema import FieldType, MatrixType, Schema, SequenceType
from daskload.torch.sequences import SequenceTensors

Columns = Tensor | Array | Sequence[int] | Sequence[Sequence[int]]


class Padded(NamedTuple):
    """Three tensors of shape (rows, length). Where `mask` is False, the others hold 0."""

    indices: Tensor
    values: Tensor
    mask: Tensor


class CsrTensors(NamedTuple):
    offsets: Tensor
    indices: Tensor
    values: Tensor
    n_columns: int
    longest_row: int = -1  # where it is known

    @classmethod
    def of(cls, tensor: Tensor) -> CsrTensors:
        """Converts a matrix of any layout."""
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"This takes a SparseBatch or a tensor, not a {type(tensor).__name__}. "
                "SparseBatch.from_scipy converts an encoder's batch, or a SciPy matrix."
            )
        csr = (tensor.coalesce() if tensor.is_sparse else tensor).to_sparse_csr()
        # `torch.compile` fails on a view of a sparse tensor. Detaching or cloning ends the view.
        values = csr.values().clone() if csr.requires_grad else csr.values().detach()
        return cls(csr.crow_indices().detach(), csr.col_indices().detach(), values, csr.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return self.offsets.shape[0] - 1, self.n_columns

    def with_arrays(self, change: Callable[[Tensor], Tensor]) -> CsrTensors:
        """Applies `change` to the offsets, the indices and the values."""
        offsets, indices, values = map(change, self[:3])
        return self._replace(offsets=offsets, indices=indices, values=values)

    def rows(self) -> Tensor:
        """Returns each entry's row, as int64."""
        return torch.repeat_interleave(
            self.offsets.diff().long(), output_size=self.indices.shape[0]
        )

    def csr(self) -> Tensor:
        # Rows were sorted when written and bounds-checked when read.
        offsets, indices, values, n_columns, _ = self
        shape = offsets.shape[0] - 1, n_columns
        return torch.sparse_csr_tensor(
            offsets, indices, values, shape, device=values.device, check_invariants=False
        )

    def coo(self) -> Tensor:
        cells, device = torch.stack([self.rows(), self.indices.long()]), self.values.device
        return torch.sparse_coo_tensor(
            cells, self.values, self.shape, device=device, check_invariants=False, is_coalesced=True
        )

    def dense(self, columns: Columns | None = None) -> Tensor:
        n_rows, n_columns = self.shape
        if columns is None:
            places = torch.add(self.indices, self.rows(), alpha=n_columns)
            flat = self.values.new_zeros(n_rows * n_columns)
            return flat.scatter_(0, places, self.values).view(self.shape)
        wanted = self._checked(columns)
        if len(self.indices) == 0:
            return self.values.new_zeros(wanted.shape)
        # Entries ascend by row and then column, so each wanted cell is one binary search away.
        cells = torch.add(self.indices, self.rows(), alpha=n_columns)
        wanted_cells = wanted + n_columns * torch.arange(n_rows, device=wanted.device)[:, None]
        places = torch.searchsorted(cells, wanted_cells).clamp_(max=len(cells) - 1)
        is_found = (cells[places] == wanted_cells) & (self.indices[places] == wanted)
        return torch.where(is_found, self.values[places], 0)

    def padded(self, length: int | None = None, *, truncate: bool = False) -> Padded:
        lengths = self.offsets.diff()
        longest = self.longest_row
        if longest < 0 and (length is None or not truncate):
            longest = int(lengths.max()) if len(lengths) else 0
        if length is not None and length < (0 if truncate else longest):
            raise ValueError(
                f"A row has {longest} entries, more than length={length}. Raise it; "
                "padded_features can also cut rows short, with truncate=True."
            )
        steps = torch.arange(longest if length is None else length, device=lengths.device)
        mask = steps < lengths[:, None]
        # Padding reads one zero past the entries.
        places = torch.where(mask, self.offsets[:-1, None] + steps, len(self.indices))
        indices, values = (torch.cat([t, t.new_zeros(1)]) for t in (self.indices, self.values))
        return Padded(indices[places].long(), values[places], mask)

    def top(self, k: int, scale: Tensor | ArrayLike | None) -> Padded:
        """Finds each row's k largest entries. Equal values go by their columns."""
        matrix = self
        if scale is not None:
            matrix = self._replace(values=self.values / self._divisors(scale)[self.indices])
        # Two stable sorts, as padding to the longest row first could take far more memory.
        order = matrix.values.argsort(descending=True, stable=True)
        order = order[self.rows()[order].argsort(stable=True)]
        ranked = matrix._replace(indices=matrix.indices[order], values=matrix.values[order])
        return ranked.padded(k, truncate=True)

    def _divisors(self, scale: Tensor | ArrayLike) -> Tensor:
        scale = scale if isinstance(scale, Tensor) else torch.from_numpy(np.array(scale, float))
        if scale.shape != (self.n_columns,):
            raise ValueError(
                f"scale needs a number for each of the {self.n_columns} features, not shape "
                f"{tuple(scale.shape)}."
            )
        if scale.is_cpu and not (scale > 0).all():
            raise ValueError("scale must be above 0. Give 1 for a feature that has no scale.")
        dtype = self.values.dtype if self.values.is_floating_point() else torch.float64
        return sent(scale.to(dtype), self.values.device)

    def _checked(self, columns: Columns) -> Tensor:
        wanted = columns if isinstance(columns, Tensor) else torch.as_tensor(columns, device="cpu")
        n_rows = self.shape[0]
        if wanted.numel() and (wanted.is_floating_point() or wanted.dtype == torch.bool):
            raise TypeError(f"columns must be integers, not {wanted.dtype}.")
        if wanted.ndim not in (1, 2) or (wanted.ndim == 2 and len(wanted) != n_rows):
            raise ValueError(
                f"columns must have shape (k,) or ({n_rows}, k), not {tuple(wanted.shape)}."
            )
        wanted = wanted.long()
        if wanted.is_cpu and ((wanted < 0) | (wanted >= self.n_columns)).any():
            raise IndexError(f"columns must lie from 0 to {self.n_columns - 1}.")
        return sent(wanted, self.values.device).expand(n_rows, wanted.shape[-1])


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a tensor; to a GPU by way of new pinned memory, so that the host need not wait."""
    if not tensor.is_cpu or device.type != "cuda" or torch.compiler.is_compiling():
        return tensor.to(device)
    with torch.cuda.device(device):
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(tensor).to(device, non_blocking=True)


def _spend_beta_warning() -> None:
    """Uses up torch's one warning that CSR is in beta, which our users can do nothing about."""
    with warnings.catch_warnings(), torch.device("cpu"):
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly disabled")
        CsrTensors(torch.tensor([0, 1]), torch.tensor([0]), torch.ones(1), 1).csr()


_spend_beta_warning()

Tensors = CsrTensors | SequenceTensors | Tensor  # of one field


class TensorType(NamedTuple):
    """A field's type as torch needs it. It is worked out once for a loader."""

    name: str
    dtype: torch.dtype | None = None  # None for text, which is not packed
    shape: tuple[int, ...] = ()  # of a row
    index_dtype: torch.dtype | None = None  # if it is a matrix
    is_sequence: bool = False


@lru_cache
def tensor_types(schema: Schema) -> tuple[TensorType, ...]:
    return tuple(_tensor_type(*field) for field in schema)


def _tensor_type(name: str, type: FieldType) -> TensorType:
    dtype = getattr(torch, type.value_dtype)
    if isinstance(type, MatrixType):
        return TensorType(name, dtype, (type.n_columns,), getattr(torch, type.index_dtype))
    if isinstance(type, SequenceType):
        return TensorType(name, dtype, is_sequence=True)
    return TensorType(name) if type.is_ragged else TensorType(name, dtype, type.value_shape)


def tensors_over(memory: Tensor | pa.Buffer, n_rows: int, type: TensorType, line: list[int]) -> Any:
    """Makes a field's tensors without a copy. `line` is its line in the batch's layout."""
    n_items, longest_row, offsets_at, indices_at, values_at, _ = line
    # `frombuffer` is a third of the work, and keeps the GIL, which is slow to win back.
    over: Any = torch.frombuffer if n_items and isinstance(memory, pa.Buffer) else _view
    if type.is_sequence:
        offsets = over(memory, dtype=torch.int64, count=n_rows + 1, offset=offsets_at)
        values = over(memory, dtype=type.dtype, count=n_items, offset=values_at)
        return SequenceTensors(offsets, values, longest_row)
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
    if isinstance(column, SequenceTensors):
        return column[:2]
    return column[:3] if isinstance(column, CsrTensors) else [column]


def changed(column: Tensors | None, change: Callable[[Tensor], Tensor]) -> Tensors | None:
    """Applies `change` to each of a column's tensors, outside autograd."""
    if isinstance(column, CsrTensors | SequenceTensors):
        return column.with_arrays(lambda array: change(array.detach()))
    return None if column is None else change(column.detach())


def packed(
    columns: Mapping[str, Tensors | None], n_rows: int
) -> tuple[pa.Buffer, list[TensorType], Layout]:
    """Copies columns on the CPU into one buffer."""
    types = [_type_of(name, column) for name, column in columns.items()]
    shapes = [
        (len(column.values), column.longest_row)
        if isinstance(column, CsrTensors | SequenceTensors)
        else (n_rows, 0)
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
    if isinstance(column, SequenceTensors):
        return TensorType(name, column.values.dtype, is_sequence=True)
    return TensorType(name, column.values.dtype, (column.n_columns,), column.indices.dtype)


def _widths_of(type: TensorType) -> tuple[int, int, int]:
    n_bytes = type.dtype.itemsize if type.dtype else 0
    if type.index_dtype:
        return type.index_dtype.itemsize, type.index_dtype.itemsize, n_bytes
    return 8 if type.is_sequence else 0, 0, n_bytes * math.prod(type.shape)
