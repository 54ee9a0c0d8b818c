"""`SparseBatch`: some rows, in one buffer, with tensors over it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from daskload.segments.builtin import FEATURES, LABELS
from daskload.stream.row_source import Origins
from daskload.support.arguments import whole_number
from daskload.support.arrays import MIB
from daskload.table.arrow import as_objects
from daskload.table.field_map import batch_fields
from daskload.table.gather import Selection
from daskload.table.packing import Layout, allocate_pooled, lay_out, pack, total_bytes
from daskload.table.rows import Csr, Rows
from daskload.torch.matrix import Columns, CsrTensors, Padded
from daskload.torch.sharing import lent
from daskload.torch.trainer import input_dtype
from daskload.torch.unpacking import (
    Tensors,
    TensorType,
    arrays_of,
    as_tensor,
    cast_dtype,
    tensor_types,
    tensors_over,
    type_of,
    widths_of,
)

Device = torch.device | str | int
_SHARED_FROM_BYTES = MIB


class SparseBatch:
    """A batch of sparse rows, as a loader gives it. `len()` is its number of rows.

    All its sparse tensors share one buffer, which no other batch uses. `feature_indices`,
    `feature_offsets` and `feature_values` are the input, offsets and `per_sample_weights` of
    `nn.EmbeddingBag(mode="sum", include_last_offset=True)`.

    Attributes:
        row_ids: The id of each row, as an int64 tensor that stays on the CPU.

    Example:
        >>> batch.dense_features().tolist()
        [[1.0, 0.0], [0.0, 3.0], [2.0, 2.0], [0.0, 4.0]]
        >>> batch.feature_offsets.tolist(), batch.feature_indices.tolist()
        ([0, 1, 2, 4, 5], [0, 1, 0, 1, 1])
    """

    __slots__ = (
        "_cast_to",
        "_dataset_ids",
        "_fields",
        "_layout",
        "_memory",
        "_tensors",
        "_texts",
        "_types",
        "_weights",
        "row_ids",
    )

    def __init__(
        self,
        origins: Origins,
        memory: Tensor | pa.Buffer,
        types: Sequence[TensorType],
        layout: Layout,
        weights: Tensor | None = None,
        cast_to: torch.dtype | None = None,
        texts: Rows | None = None,
    ) -> None:
        """`weights` stands in for those of `origins`, once they have been moved or cast."""
        self.row_ids, self._dataset_ids = torch.from_numpy(origins.row_ids), origins.dataset_ids
        self._memory, self._types, self._layout, self._cast_to = memory, types, layout, cast_to
        self._weights = weights if origins.weights is None else torch.from_numpy(origins.weights)
        self._texts = texts
        self._fields: Mapping[str, Any] | None = None
        # Made once, because autograd follows a tensor and not its memory.
        self._tensors: dict[int, Any] = {}
        for index in range(1 + self._has_labels):
            self._column(index)

    @classmethod
    def from_scipy(cls, X: Any, Y: Any = None) -> SparseBatch:
        """Make a batch on the CPU without a loader, as a server would. Its row ids count from 0.

        Args:
            X: The features, as a SciPy or NumPy matrix. They are copied.
            Y: The labels, likewise; or None.

        Example:
            >>> len(SparseBatch.from_scipy(np.eye(3)))
            3
        """
        matrices = {FEATURES: Csr.copy_of(X, "X")}
        matrices |= {} if Y is None else {LABELS: Csr.copy_of(Y, "Y")}
        n_rows, *others = (len(matrix.offsets) - 1 for matrix in matrices.values())
        if others not in ([], [n_rows]):
            raise ValueError(f"X has {n_rows:,} rows and Y has {others[0]:,}. Give both the same.")
        rows = Selection.of([Rows(np.arange(n_rows), matrices)])
        [(ids, buffer, layout, _)] = pack(rows, [n_rows], allocate_pooled)
        return cls(Origins(ids, None, None), buffer, tensor_types(rows.schema), layout)

    def __len__(self) -> int:
        return self.row_ids.shape[0]

    def __repr__(self) -> str:
        n_entries = len(self.feature_indices)
        return f"<SparseBatch of {len(self)} rows and {n_entries} features, on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Between processes a tensor costs a shared-memory file, which only a large batch repays.
        # Arrow's buffer goes as plain bytes, like the ids and the weights.
        return self._reduced(
            self._memory if len(self._memory) < _SHARED_FROM_BYTES else self._buffer
        )

    def _reduce_for_process(self) -> tuple[Any, ...]:
        return self._reduced(loan) if (loan := lent(self._memory)) else self.__reduce__()

    def _reduced(self, memory: Any) -> tuple[Any, ...]:
        origins, weights = self._origins(), self._weights
        if weights is not None and weights.is_cpu and self._cast_to is None:
            origins, weights = origins._replace(weights=weights.numpy()), None
        described = self._types, self._layout, weights, self._cast_to, self._texts
        return SparseBatch, (origins, memory, *described)

    @property
    def device(self) -> torch.device:
        """The device that the features, labels and fields are on."""
        return self._buffer.device

    def to(
        self,
        device: Device | torch.dtype | Tensor | None = None,
        non_blocking: bool | torch.dtype | None = None,
        /,
        *more: bool,
        **keywords: Any,
    ) -> SparseBatch:
        """Move or cast the batch, with the same arguments as `Tensor.to`.

        Args:
            device: A device, a dtype, or a tensor whose device and dtype to take. A dtype applies
                only to floats: the values, fields, `weights` and `dense_labels()`.
            non_blocking: Copy asynchronously, which is the default if the batch is pinned. After a
                device, a dtype may stand in this place.
            more: Then `non_blocking` and `copy`, by position.
            keywords: Any of `device`, `dtype`, `non_blocking` and `copy`, by name.
        """
        arguments = [device, non_blocking, *more]
        while arguments and arguments[-1] is None:
            arguments.pop()
        if isinstance(device, Tensor):
            arguments[:1] = device.device, device.dtype
        elif isinstance(device, torch.dtype):
            arguments.insert(0, None)
        elif not isinstance(non_blocking, torch.dtype | None):
            arguments.insert(1, None)
        return _converted(self, *arguments, **keywords)  # type: ignore[arg-type]

    def pin_memory(self) -> SparseBatch:
        """A copy in pinned memory, from which it moves to a GPU faster."""
        return self._moved(Tensor.pin_memory)

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """As for a tensor: keep its GPU memory from being reused too early.

        Args:
            stream: A CUDA stream that is still using the batch.
        """
        self._buffer.record_stream(stream)
        if self._weights is not None:
            self._weights.record_stream(stream)

    def is_pinned(self) -> bool:
        """Whether the batch lies in pinned memory."""
        return self._buffer.is_pinned()

    def replace(
        self, *, features: Tensor | None = None, labels: Tensor | None = None
    ) -> SparseBatch:
        """A new batch of the same rows with other matrices, for use in a transform.

        Args:
            features: A dense or sparse tensor with as many rows. None keeps the present ones.
            labels: The same for the labels. The fields always pass on untouched.
        """
        pairs = (FEATURES, features), (LABELS, labels)
        matrices = {name: CsrTensors.of(matrix) for name, matrix in pairs if matrix is not None}
        if any(matrix.shape[0] != len(self) for matrix in matrices.values()):
            raise ValueError(f"Each matrix must have the batch's {len(self)} rows.")
        return repacked(self, matrices)

    @property
    def fields(self) -> Mapping[str, Any]:
        """The other fields by name: tensors on the batch's device, and NumPy arrays for text."""
        if self._fields is None:
            indices = range(1 + self._has_labels, len(self._types))
            # They are kept, and may be trained on later. Switching is slow, so only if need be.
            is_inferring = torch.is_inference_mode_enabled()
            with torch.inference_mode(False) if is_inferring else nullcontext():
                self._fields = batch_fields({self._types[i].name: self._field(i) for i in indices})
        return self._fields

    @property
    def dataset_ids(self) -> Tensor:
        """Which of a mixture's datasets each row is from, on the CPU; else zeros."""
        ids = self._dataset_ids
        return torch.zeros_like(self.row_ids) if ids is None else torch.from_numpy(ids)

    @property
    def weights(self) -> Tensor:
        """A factor for each row's loss that undoes weighted sampling; else ones."""
        if self._weights is None:
            return torch.ones(len(self), dtype=self._cast_to, device=self.device)
        return self._weights

    @property
    def features(self) -> Tensor:
        """A sparse CSR tensor of shape (rows, n_features). It copies nothing."""
        return self._matrix(0).csr()

    @property
    def feature_offsets(self) -> Tensor:
        """Where each row's entries start, from 0, and where the last row's end."""
        return self._matrix(0).offsets

    @property
    def feature_indices(self) -> Tensor:
        """The column of each entry, row after row."""
        return self._matrix(0).indices

    @property
    def feature_values(self) -> Tensor:
        """The value of each entry, in the order of `feature_indices`."""
        return self._matrix(0).values

    def dense_features(self, columns: Columns | None = None) -> Tensor:
        """The features as a dense tensor.

        Args:
            columns: Give only these columns. Its shape is (k,), or (rows, k) to differ by row. One
                that is out of range is refused, unless `columns` is on a GPU. Checking would stall
                that, so there it reads as 0.
        """
        return self._matrix(0).dense(columns)

    def coo_features(self) -> Tensor:
        """The features as a coalesced sparse COO tensor."""
        return self._matrix(0).coo()

    def padded_features(self, length: int | None = None, *, truncate: bool = False) -> Padded:
        """The features as `(indices, values, mask)`, each of shape (rows, length).

        The mask is true for a row's entries, and false for the padding after them.

        Args:
            length: The length to pad to; by default, that of the longest row.
            truncate: Give the first entries of a longer row, instead of refusing it.
        """
        return self._matrix(0).padded(length, truncate=truncate)

    def top_features(self, k: int, *, scale: Tensor | ArrayLike | None = None) -> Padded:
        """Each row's largest entries, in falling order, in the form of `padded_features`.

        Equal values are ordered by their columns.

        Args:
            k: How many entries to give.
            scale: A number for each feature, by which its values are divided first.
        """
        return self._matrix(0).top(whole_number("k", k, minimum=1), scale)

    @property
    def labels(self) -> Tensor | None:
        """A sparse CSR tensor of shape (rows, n_labels); None if the dataset has no labels."""
        return self._matrix(1).csr() if self._has_labels else None

    @property
    def label_offsets(self) -> Tensor | None:
        """As `feature_offsets`, for the labels."""
        return self._matrix(1).offsets if self._has_labels else None

    @property
    def label_indices(self) -> Tensor | None:
        """The id of each label, row after row."""
        return self._matrix(1).indices if self._has_labels else None

    @property
    def label_values(self) -> Tensor | None:
        """The value of each label, which is usually 1."""
        return self._matrix(1).values if self._has_labels else None

    def dense_labels(self, columns: Columns | None = None) -> Tensor:
        """A dense tensor with 1 where a label's value is positive, and 0 elsewhere.

        It is float32, unless the batch was cast. Its keyword is as in `dense_features`.
        """
        labels, dtype = self._matrix(1), self._cast_to or torch.float32
        return labels._replace(values=(labels.values > 0).to(dtype)).dense(columns)

    def coo_labels(self) -> Tensor:
        """The labels as a coalesced sparse COO tensor."""
        return self._matrix(1).coo()

    def padded_labels(self, length: int | None = None) -> Padded:
        """The labels as `(indices, values, mask)`. Its keyword is as in `padded_features`."""
        return self._matrix(1).padded(length)

    @property
    def _buffer(self) -> Tensor:
        return as_tensor(self._memory)

    @property
    def _has_labels(self) -> bool:
        return len(self._types) > 1 and self._types[1].name == LABELS

    def _origins(self) -> Origins:
        return Origins(self.row_ids.numpy(), self._dataset_ids, None)

    def _moved(self, move: Callable[[Tensor], Tensor]) -> SparseBatch:
        weights = None if self._weights is None else move(self._weights)
        return self._with(move(self._buffer), weights, self._cast_to)

    def _with(
        self, memory: Tensor | pa.Buffer, weights: Tensor | None, cast_to: torch.dtype | None
    ) -> SparseBatch:
        described = self._types, self._layout, weights, cast_to, self._texts
        return SparseBatch(self._origins(), memory, *described)

    def _matrix(self, index: int) -> CsrTensors:
        if index and not self._has_labels:
            raise ValueError("This dataset has no labels. Convert it with labels=.")
        return self._column(index)  # type: ignore[return-value]

    def _field(self, index: int) -> Any:
        name = self._types[index].name
        if self._texts is not None and name in self._texts.columns:
            return as_objects(self._texts.columns[name])
        column = self._column(index)
        return column.csr() if isinstance(column, CsrTensors) else column

    def _column(self, index: int) -> Tensors:
        if index not in self._tensors:
            described = self._types[index], self._layout[index]
            self._tensors[index] = tensors_over(self._memory, len(self), *described)
        return self._tensors[index]  # type: ignore[no-any-return]


ForkingPickler.register(SparseBatch, SparseBatch._reduce_for_process)


def _converted(
    batch: SparseBatch,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool | None = None,
    copy: bool = False,
) -> SparseBatch:
    if dtype is None and batch._cast_to is None:
        dtype = input_dtype()  # Lightning moves a batch, but passes over it when it casts
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(
            f"A batch is cast to a floating-point dtype, not {dtype!r}. Cast the tensor that you "
            "need, as in batch.feature_values.long()."
        )
    target = batch.device if device is None else torch.device(device)
    if copy or target != batch.device:
        is_asynchronous = batch.is_pinned() if non_blocking is None else bool(non_blocking)
        batch = batch._moved(lambda t: t.to(target, non_blocking=is_asynchronous, copy=copy))
    return batch if dtype is None else _cast(batch, dtype)


def _cast(batch: SparseBatch, dtype: torch.dtype) -> SparseBatch:
    if any(cast_dtype(type.dtype, dtype) != type.dtype for type in batch._types):
        batch = repacked(batch, {}, dtype)
    return batch._with(
        batch._memory, None if batch._weights is None else batch._weights.to(dtype), dtype
    )


def features_of(batch: SparseBatch) -> CsrTensors:
    return batch._matrix(0)


def labels_of(batch: SparseBatch) -> CsrTensors:
    return batch._matrix(1)


def repacked(
    like: SparseBatch, matrices: Mapping[str, CsrTensors], cast_to: torch.dtype | None = None
) -> SparseBatch:
    """A copy of the batch with these matrices put in, and with its floats cast if that is asked."""
    columns = {t.name: like._column(i) if t.dtype else None for i, t in enumerate(like._types)}
    columns |= matrices
    names = sorted(columns, key=lambda name: (name != FEATURES, name != LABELS))
    types = [type_of(name, columns[name], cast_to) for name in names]
    shapes = [
        (len(column.indices), column.longest_row)
        if isinstance(column, CsrTensors)
        else (len(like), 0)
        for column in map(columns.get, names)
    ]
    widths = np.array(list(map(widths_of, types)))
    layout = lay_out(widths, np.array([len(like)]), np.array([shapes]))[0].tolist()
    buffer = torch.empty(total_bytes(layout), dtype=torch.uint8, device=like.device)
    batch = SparseBatch(
        like._origins(), buffer, types, layout, like._weights, like._cast_to, like._texts
    )
    for index, column in enumerate(map(columns.get, names)):
        if column is not None:
            for target, source in zip(
                arrays_of(batch._column(index)), arrays_of(column), strict=True
            ):
                target.copy_(source.detach())
    return batch
