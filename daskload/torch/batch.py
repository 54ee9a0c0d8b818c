"""`SparseBatch`: some rows, in one buffer, with tensors built over it when they are asked for."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from daskload.core.gather import Selection
from daskload.core.packing import Section, lay_out, pack, sections_of
from daskload.core.rows import MatrixType
from daskload.torch.matrix import Columns, Matrix, Padded

Device = torch.device | str | int


class SparseBatch:
    """A batch of sparse rows. It owns its memory, which all its sparse tensors share.

    `feature_indices`, `feature_offsets` and `feature_values` are the input, offsets and
    `per_sample_weights` of `nn.EmbeddingBag(mode="sum", include_last_offset=True)`.

    Attributes:
        row_ids: The source row of each row, as an int64 tensor that stays on the CPU.
    """

    __slots__ = ("_buffer", "_sections", "row_ids")

    def __init__(self, row_ids: Tensor, buffer: Tensor, sections: tuple[Section, ...]) -> None:
        self.row_ids = row_ids
        self._buffer = buffer
        self._sections = sections

    def __len__(self) -> int:
        return self.row_ids.shape[0]

    def __repr__(self) -> str:
        n_entries = self._sections[0].n_entries
        return f"<SparseBatch of {len(self)} rows and {n_entries} features, on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Between processes each tensor costs a shared-memory file, so the ids go as plain bytes.
        return _unpickle, (self.row_ids.numpy(), self._buffer, self._sections)

    @property
    def device(self) -> torch.device:
        return self._buffer.device

    def to(self, device: Device, non_blocking: bool | None = None) -> SparseBatch:
        """Move in one copy, which by default is asynchronous if the batch is pinned."""
        if non_blocking is None:
            non_blocking = self.is_pinned()
        return self._with_buffer(self._buffer.to(torch.device(device), non_blocking=non_blocking))

    def pin_memory(self) -> SparseBatch:
        return self._with_buffer(self._buffer.pin_memory())

    def is_pinned(self) -> bool:
        return self._buffer.is_pinned()

    def replace(
        self, *, features: Tensor | None = None, labels: Tensor | None = None
    ) -> SparseBatch:
        """A new batch of the same rows with other matrices, dense or sparse: for transforms."""
        given = [features, labels][: 2 if labels is not None else len(self._sections)]
        matrices = [self._matrix(i) if m is None else _from_tensor(m) for i, m in enumerate(given)]
        if any(matrix.shape[0] != len(self) for matrix in matrices):
            raise ValueError(f"Each matrix must have the batch's {len(self)} rows.")
        return repacked(self, matrices)

    @property
    def features(self) -> Tensor:
        """A sparse CSR tensor of shape (rows, n_features)."""
        return self._matrix(0).csr()

    @property
    def feature_offsets(self) -> Tensor:
        """Where each row's entries start, from 0, and where the last row's end."""
        return self._matrix(0).offsets

    @property
    def feature_indices(self) -> Tensor:
        return self._matrix(0).indices

    @property
    def feature_values(self) -> Tensor:
        return self._matrix(0).values

    def dense_features(self, columns: Columns | None = None) -> Tensor:
        """All columns, or those chosen: `columns` has shape (k,), or (rows, k) to vary by row."""
        return self._matrix(0).dense(columns)

    def coo_features(self) -> Tensor:
        """A coalesced sparse COO tensor."""
        return self._matrix(0).coo()

    def padded_features(self, length: int | None = None) -> Padded:
        """(indices, values, mask), padded to `length` or to the longest row."""
        return self._matrix(0).padded(length)

    @property
    def labels(self) -> Tensor | None:
        """A sparse CSR tensor of shape (rows, n_labels); None if the dataset has no labels."""
        return self._matrix(1).csr() if self._has_labels else None

    @property
    def label_offsets(self) -> Tensor | None:
        return self._matrix(1).offsets if self._has_labels else None

    @property
    def label_indices(self) -> Tensor | None:
        return self._matrix(1).indices if self._has_labels else None

    @property
    def label_values(self) -> Tensor | None:
        return self._matrix(1).values if self._has_labels else None

    def dense_labels(self, columns: Columns | None = None) -> Tensor:
        """float32: 1 where a label's value is positive, else 0. `labels` has the values."""
        labels = self._matrix(1)
        return labels._replace(values=(labels.values > 0).float()).dense(columns)

    def coo_labels(self) -> Tensor:
        return self._matrix(1).coo()

    def padded_labels(self, length: int | None = None) -> Padded:
        return self._matrix(1).padded(length)

    @property
    def _has_labels(self) -> bool:
        return len(self._sections) > 1

    def _with_buffer(self, buffer: Tensor) -> SparseBatch:
        return SparseBatch(self.row_ids, buffer, self._sections)

    def _matrix(self, index: int) -> Matrix:
        if index >= len(self._sections):
            raise ValueError("This dataset has no labels. Convert it with labels=.")
        type, n_entries, longest, offsets_at, indices_at, values_at, _ = self._sections[index]
        as_indices = self._buffer.view(getattr(torch, type.index_dtype))
        as_values = self._buffer.view(getattr(torch, type.dtype))
        return Matrix(
            as_indices.narrow(0, offsets_at // as_indices.itemsize, len(self) + 1),
            as_indices.narrow(0, indices_at // as_indices.itemsize, n_entries),
            as_values.narrow(0, values_at // as_values.itemsize, n_entries),
            type.n_columns,
            longest,
        )


def collate_on_cpu(rows: Selection, sizes: list[int]) -> list[SparseBatch]:
    return [
        SparseBatch(torch.from_numpy(ids), buffer, sections)
        for ids, buffer, sections in pack(rows, sizes, _allocate)
    ]


def _allocate(n_bytes: int) -> tuple[Tensor, int]:
    buffer = pa.allocate_buffer(n_bytes)  # Arrow's pool reuses pages; torch's faults in new ones
    return torch.frombuffer(buffer, dtype=torch.uint8), buffer.address


def matrices_of(batch: SparseBatch) -> list[Matrix]:
    """The features, then the labels if there are any."""
    return [batch._matrix(index) for index in range(len(batch._sections))]


def labels_of(batch: SparseBatch) -> Matrix:
    return batch._matrix(1)


def repacked(like: SparseBatch, matrices: list[Matrix]) -> SparseBatch:
    """A batch of the same rows, with copies of these matrices."""
    types = [
        MatrixType(m.n_columns, str(m.values.dtype).removeprefix("torch."), has_values=True)
        for m in matrices
    ]
    shapes = np.array([[(len(matrix.indices), matrix.longest_row) for matrix in matrices]])
    sections = sections_of(types, lay_out(types, np.array([len(like)]), shapes)[0].tolist())
    buffer = torch.empty(sections[-1].end, dtype=torch.uint8, device=like.device)
    batch = SparseBatch(like.row_ids, buffer, sections)
    for own, given in zip(matrices_of(batch), matrices, strict=True):
        for target, source in zip(own[:3], given[:3], strict=True):
            target.copy_(source.detach())
    return batch


def _from_tensor(tensor: Tensor) -> Matrix:
    csr = (tensor.coalesce() if tensor.is_sparse else tensor).to_sparse_csr()
    return Matrix(csr.crow_indices(), csr.col_indices(), csr.values(), csr.shape[1])


def _unpickle(row_ids: Any, buffer: Tensor, sections: tuple[Section, ...]) -> SparseBatch:
    return SparseBatch(torch.from_numpy(row_ids), buffer, sections)
