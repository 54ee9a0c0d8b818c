"""Holds some rows as tensors, and moves them between devices and processes: `SparseBatch`.

A loader's batch on the CPU is packed: its tensors lie in one Arrow buffer, which crosses between
processes in one piece. A batch that was moved, pinned, cast or changed holds ordinary tensors, each
with its own memory. Views of one tensor would not do, as `torch.save` refuses those of two dtypes.

True labels that have no column are packed as a last field, which `fields` does not show. Only the
metrics read them, so like the row ids they stay on the CPU, and are never cast.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from daskload.core import padding
from daskload.core.arguments import whole_number
from daskload.core.arrays import MIB
from daskload.core.batch_buffers import Layout, Packed, allocate_together, pack
from daskload.core.builtin_fields import FEATURES, LABELS, MISSED_LABELS
from daskload.core.display import batch_fields
from daskload.core.gather import Selection
from daskload.core.rows import Rows, Sequences, as_objects
from daskload.core.schema import Schema
from daskload.dataset.provenance import RowIdentity
from daskload.dataset.scipy_batch import ScipyBatch
from daskload.loading.row_source import Origins
from daskload.torch.from_scipy import group_offsets_of, rows_of_batch, rows_of_matrices
from daskload.torch.groups import BatchGroups
from daskload.torch.matrix import (
    Columns,
    CsrTensors,
    Padded,
    Tensors,
    TensorType,
    arrays_of,
    changed,
    packed,
    tensor_types,
    tensors_over,
)
from daskload.torch.sequences import SequenceTensors
from daskload.torch.sharing import Loan, borrow, is_too_large_for_a_file, lend
from daskload.torch.trainer import input_dtype

Device = torch.device | str | int
_SHARED_FROM_BYTES = MIB

# For what is the same in all of a loader's batches.
_pickled_once = lru_cache(pickle.dumps)
_unpickled_once = lru_cache(pickle.loads)


class SparseBatch:
    """A batch of sparse rows, as a loader gives it. `len()` is its number of rows.

    No other batch uses its memory. `feature_indices`, `feature_offsets` and `feature_values` are
    the input, offsets and `per_sample_weights` of `nn.EmbeddingBag(mode="sum",
    include_last_offset=True)`.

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
        "_groups",
        "_has_labels",
        "_identities",
        "_layout",
        "_memory",
        "_missed_labels",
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
        groups: BatchGroups | None = None,
    ) -> None:
        """`weights` and `groups` stand in for those of `origins`, once moved or cast."""
        self.row_ids = torch.from_numpy(origins.row_ids)
        ids = origins.dataset_ids
        self._dataset_ids = None if ids is None else torch.from_numpy(ids)
        self._identities = origins.identities
        self._memory: Tensor | pa.Buffer | None = memory  # None if the batch is not packed
        self._types = types
        self._layout = layout
        self._cast_to = cast_to
        self._weights = weights if origins.weights is None else torch.from_numpy(origins.weights)
        self._texts = texts
        offsets = origins.group_offsets
        self._groups = groups if offsets is None else BatchGroups.of(offsets)
        self._fields: Mapping[str, Any] | None = None
        # Made once, because autograd follows a tensor and not its memory.
        n_rows = len(origins.row_ids)
        self._tensors: dict[int, Any] = {0: tensors_over(memory, n_rows, types[0], layout[0])}
        self._missed_labels: CsrTensors | None = None
        self._has_labels = len(types) > 1 and types[1].name == LABELS
        if self._has_labels:
            self._tensors[1] = tensors_over(memory, n_rows, types[1], layout[1])
            if types[-1].name == MISSED_LABELS:
                self._missed_labels = tensors_over(memory, n_rows, types[-1], layout[-1])
        # `torch.compile` can follow `padded` only if these are there already.
        for index in _sequence_numbers(types):
            self._tensors[index] = tensors_over(memory, n_rows, types[index], layout[index])

    @classmethod
    def from_scipy(cls, X: Any, Y: Any = None) -> SparseBatch:
        """Make a batch on the CPU without a loader, as a server would. Everything is copied.

        Args:
            X: The features, as a SciPy or NumPy matrix, whose row ids then count from 0. Or a whole
                batch of `daskload.batches`, which keeps all that it has, such as its fields.
            Y: With a matrix, the labels as another; or None.

        Example:
            >>> len(SparseBatch.from_scipy(np.eye(3)))
            3
        """
        if not isinstance(X, ScipyBatch):
            rows = rows_of_matrices(X, Y)
            origins = Origins(rows.ids, None, None)
        elif Y is None:
            rows = rows_of_batch(X)
            by_row = rows.ids, np.array(X.dataset_ids), np.array(X.weights)
            origins = Origins(*by_row, X._identities, group_offsets_of(X))
        else:
            raise TypeError(
                "from_scipy was given a batch, which has its own labels, and Y too. Leave Y out, "
                "or pass batch.features and Y."
            )
        gathered = pack(Selection.of([rows]), [len(rows)], allocate_together)
        return next(batches_of(gathered, rows.schema, origins))

    def __len__(self) -> int:
        return self.row_ids.shape[0]

    def __repr__(self) -> str:
        features = self._matrix(0)
        return (
            f"<SparseBatch of {len(self):,} rows and {features.n_columns:,} features, with "
            f"{len(features.indices):,} entries, on {self.device}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self.device.type != "cpu":
            described = self._dataset_ids, self._weights, self._cast_to, self._texts
            hidden = self._missed_labels, self._identities, self._groups
            return assembled, (columns_of(self), self.row_ids, *described, *hidden)
        if isinstance(self._memory, pa.Buffer):
            memory, types, layout = self._memory, self._types, self._layout
        else:
            columns = columns_of(self)
            if self._missed_labels is not None:
                columns[MISSED_LABELS] = self._missed_labels
            memory, types, layout = packed(columns, len(self))
        # Between processes a tensor costs a shared-memory file, which only a large batch repays.
        # Arrow's buffer goes as plain bytes, like the ids and the weights.
        if len(memory) >= _SHARED_FROM_BYTES:
            return self._reduced(torch.frombuffer(memory, dtype=torch.uint8), types, layout)
        return self._reduced(memory, types, layout)

    def _reduce_for_process(self) -> tuple[Any, ...]:
        """Sends a worker's batch as numbers and bytes, since pickle is slow to look up classes."""
        loan = lend(self._memory)
        if loan is None:
            if is_too_large_for_a_file(self._memory):
                return self._reduced(self._memory, self._types, self._layout)
            return self.__reduce__()
        constants = _pickled_once((self._types, self._identities))
        ids = self.row_ids, self._dataset_ids, self.group_offsets
        weights = self._weights
        id_bytes = [None if each is None else each.numpy().tobytes() for each in ids]
        weight_bytes = None if weights is None else weights.numpy().tobytes()
        return _received, (loan, constants, self._layout, *id_bytes, weight_bytes, self._texts)

    def _reduced(self, memory: Any, types: Sequence[TensorType], layout: Layout) -> tuple[Any, ...]:
        dataset_ids = None if self._dataset_ids is None else self._dataset_ids.numpy()
        offsets = None if self._groups is None else self._groups.offsets.numpy()
        origins = Origins(self.row_ids.numpy(), dataset_ids, None, self._identities, offsets)
        weights = self._weights
        if weights is not None and self._cast_to is None:
            origins, weights = origins._replace(weights=weights.numpy()), None
        return _unpickled, (origins, memory, types, layout, weights, self._cast_to, self._texts)

    @property
    def device(self) -> torch.device:
        """The device that the features, labels and fields are on."""
        return self._matrix(0).values.device

    def to(
        self,
        device: Device | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        *,
        non_blocking: bool | None = None,
        copy: bool = False,
    ) -> SparseBatch:
        """Move the batch to a device, cast it to a dtype, or both.

        Args:
            device: The device. A dtype may stand here instead, as in `Tensor.to`.
            dtype: It applies only to floats: the values, fields, `weights` and `dense_labels()`.
            non_blocking: Copy asynchronously, which is the default if the batch is pinned.
            copy: Copy the batch even if nothing has to change.
        """
        if isinstance(device, torch.dtype) and dtype is None:
            device, dtype = None, device
        if not isinstance(device, Device | None) or not isinstance(dtype, torch.dtype | None):
            raise TypeError(
                "batch.to takes a device, a dtype or both, as in batch.to(tensor.device, "
                "tensor.dtype). Give non_blocking= and copy= by name."
            )
        if dtype is None and self._cast_to is None:
            dtype = input_dtype()  # Lightning moves a batch, but passes over it when it casts
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(
                f"A batch is cast to a floating-point dtype, not {dtype!r}. Cast the tensor that "
                "you need, as in batch.feature_values.long()."
            )
        target = self.device if device is None else torch.device(device)
        if dtype is None and target == self.device and not copy:
            return self
        is_asynchronous = self.is_pinned() if non_blocking is None else bool(non_blocking)
        # Once one tensor is new, all must be, or an edit would reach the other batch in part.
        is_cast = dtype is not None and any(
            tensor.is_floating_point() and tensor.dtype != dtype for tensor in self._arrays()
        )
        convert = partial(_moved_and_cast, target, dtype, is_asynchronous, copy or is_cast)
        return self._converted(convert, dtype or self._cast_to)

    def pin_memory(self) -> SparseBatch:
        """A copy in pinned memory, from which it moves to a GPU faster."""
        return self._converted(Tensor.pin_memory, self._cast_to)

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """As for a tensor: keep its GPU memory from being reused too early.

        Args:
            stream: A CUDA stream that is still using the batch.
        """
        for tensor in self._arrays():
            tensor.record_stream(stream)
        if self._weights is not None:
            self._weights.record_stream(stream)
        if self._groups is not None:
            self._groups.offsets.record_stream(stream)

    def is_pinned(self) -> bool:
        """Whether the batch lies in pinned memory."""
        return self._matrix(0).offsets.is_pinned()

    def replace(
        self, *, features: Tensor | None = None, labels: Tensor | None = None
    ) -> SparseBatch:
        """A new batch of the same rows with other matrices, for use in a transform.

        Args:
            features: A dense or sparse tensor with as many rows. None keeps the present ones.
            labels: The same for the labels. The fields always pass on untouched. True labels that
                had no column still count as missed, unless the number of columns changes.
        """
        pairs = (FEATURES, features), (LABELS, labels)
        matrices = {name: CsrTensors.of(matrix) for name, matrix in pairs if matrix is not None}
        if any(matrix.shape[0] != len(self) for matrix in matrices.values()):
            raise ValueError(f"Each matrix must have the batch's {len(self)} rows.")
        return with_matrices(self, matrices)

    @property
    def fields(self) -> Mapping[str, Any]:
        """The other fields by name, as tensors on the batch's device, or NumPy arrays for text.

        A field of sequences has two tensors, `values` and `offsets`.
        """
        if self._fields is None:
            indices = range(2 if self._has_labels else 1, len(self._shown_types))
            with _trainable():
                self._fields = batch_fields({self._types[i].name: self._field(i) for i in indices})
        return self._fields

    def padded(
        self, name: str, length: int | None = None, *, keep: Literal["last", "first"] = "last"
    ) -> tuple[Tensor, Tensor]:
        """Gives a field of sequences as `(values, mask)`, each of shape (rows, length).

        The mask is true for a row's items, and the values hold 0 elsewhere.

        Args:
            name: The field.
            length: The length to pad or cut to; by default, that of the batch's longest row.
            keep: With "last", a long row keeps its last items and a short one is padded before
                them, so `values[:, -1]` has each row's latest. With "first", a long row keeps its
                first items and a short one is padded after them.
        """
        length = padding.checked_length(length, keep)
        sequences = self._sequences(name)
        if sequences is None:
            raise padding.no_sequence(name, self.fields)
        return sequences.padded(length, keeps_last=keep == "last")

    @property
    def dataset_ids(self) -> Tensor:
        """Which of a mixture's datasets each row is from, on the CPU; else zeros."""
        ids = self._dataset_ids
        return torch.zeros_like(self.row_ids) if ids is None else ids

    @property
    def weights(self) -> Tensor:
        """A factor for each row's loss that undoes weighted sampling; else ones."""
        if self._weights is None:
            return torch.ones(len(self), dtype=self._cast_to, device=self.device)
        return self._weights

    @property
    def group_offsets(self) -> Tensor | None:
        """Where each group's rows start, from 0, and where the last end; None without `groups=`."""
        return None if self._groups is None else self._groups.offsets

    def by_group(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Lays a tensor of the batch's rows out by their groups, as `(values, mask)`.

        The values have the shape (groups, longest, ...), with zeros after each group's rows. The
        mask has the shape (groups, longest), and is true for the rows. Both are on the batch's
        device, and gradients flow back to the tensor.

        Args:
            tensor: A dense tensor of shape (rows, ...), such as a model's scores or a field.
        """
        if self._groups is None:
            raise ValueError("This batch has no groups. Pass groups= to its loader.")
        return self._groups.padded(tensor, len(self))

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
        return self._with_missed(self._matrix(1).csr()) if self._has_labels else None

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
        """The labels' values as a dense tensor.

        It is float32, unless the batch was cast. Its keyword is as in `dense_features`.
        """
        labels = self._matrix(1)
        values = labels.values.to(self._cast_to or torch.float32)
        dense = labels._replace(values=values).dense(columns)
        return self._with_missed(dense) if columns is None else dense

    def coo_labels(self) -> Tensor:
        """The labels as a coalesced sparse COO tensor."""
        return self._with_missed(self._matrix(1).coo())

    def padded_labels(self, length: int | None = None) -> Padded:
        """The labels as `(indices, values, mask)`. Its keyword is as in `padded_features`."""
        return self._matrix(1).padded(length)

    @property
    def _shown_types(self) -> Sequence[TensorType]:
        return self._types[:-1] if self._types[-1].name == MISSED_LABELS else self._types

    def _with_missed(self, labels: Tensor) -> Tensor:
        """Notes the missed labels on a new tensor, for a metric that is given only that."""
        if self._missed_labels is None or torch.compiler.is_compiling():
            return labels
        missed = self._missed_labels.with_arrays(Tensor.clone)
        setattr(labels, MISSED_LABELS, tuple(missed))  # `torch.load` refuses our own classes
        return labels

    def _arrays(self) -> list[Tensor]:
        columns = columns_of(self).values()
        return [array for column in columns if column is not None for array in arrays_of(column)]

    def _converted(
        self, convert: Callable[[Tensor], Tensor], cast_to: torch.dtype | None
    ) -> SparseBatch:
        columns = {name: changed(column, convert) for name, column in columns_of(self).items()}
        weights = None if self._weights is None else convert(self._weights)
        described = self._dataset_ids, weights, cast_to, self._texts
        groups = None if self._groups is None else self._groups.with_offsets(convert)
        hidden = self._copy_missed(), self._identities, groups
        return assembled(columns, self.row_ids, *described, *hidden)

    def _copy_missed(self) -> CsrTensors | None:
        """Copies them out of the packed memory, which their new holder must not keep in use."""
        missed = self._missed_labels
        return None if missed is None else missed.with_arrays(Tensor.clone)

    def _matrix(self, index: int) -> CsrTensors:
        if index and not self._has_labels:
            raise ValueError("This dataset has no labels. Convert it with labels=.")
        return self._tensors[index]  # type: ignore[no-any-return]

    def _field(self, index: int) -> Any:
        name = self._types[index].name
        if self._texts is not None and name in self._texts.columns:
            return as_objects(self._texts.columns[name])
        column = self._column(index)
        if isinstance(column, SequenceTensors):
            return Sequences(column.values, column.offsets)
        return column.csr() if isinstance(column, CsrTensors) else column

    def _sequences(self, name: str) -> SequenceTensors | None:
        for index, type in enumerate(self._types):
            if type.name == name and type.is_sequence:
                return self._tensors[index]  # type: ignore[no-any-return]
        return None

    def _column(self, index: int) -> Tensors:
        if index not in self._tensors and self._memory is not None:
            described = self._types[index], self._layout[index]
            self._tensors[index] = tensors_over(self._memory, len(self), *described)
        return self._tensors[index]  # type: ignore[no-any-return]


ForkingPickler.register(SparseBatch, SparseBatch._reduce_for_process)


def batches_of(packed: Packed[Any], schema: Schema, origins: Origins) -> Iterator[SparseBatch]:
    """Makes a batch of each packed buffer. `origins` covers the rows of all of them."""
    types = tensor_types(schema)
    by_batch = origins.split(packed.cuts), packed.buffers, packed.layouts, packed.texts
    for own, buffer, layout, texts in zip(*by_batch, strict=True):
        yield SparseBatch(own, buffer, types, layout.tolist(), None, None, texts)


def assembled(
    columns: Mapping[str, Tensors | None],
    row_ids: Tensor,
    dataset_ids: Tensor | None,
    weights: Tensor | None,
    cast_to: torch.dtype | None,
    texts: Rows | None,
    missed_labels: CsrTensors | None = None,
    identities: tuple[RowIdentity, ...] = (),
    groups: BatchGroups | None = None,
) -> SparseBatch:
    """Makes a batch that is not packed, of columns like those that `columns_of` gives."""
    batch = SparseBatch.__new__(SparseBatch)
    batch.row_ids = row_ids
    batch._dataset_ids = dataset_ids
    batch._weights = weights
    batch._cast_to = cast_to
    batch._texts = texts
    batch._fields = None
    batch._missed_labels = missed_labels
    batch._identities = identities
    batch._groups = groups
    batch._memory = None
    batch._layout = []
    batch._types = [
        TensorType(name, is_sequence=isinstance(column, SequenceTensors))
        for name, column in columns.items()
    ]
    batch._has_labels = list(columns)[1:2] == [LABELS]
    batch._tensors = dict(enumerate(columns.values()))
    return batch


def _received(
    loan: Loan,
    constants: bytes,
    layout: Layout,
    row_ids: bytes,
    dataset_ids: bytes | None,
    group_offsets: bytes | None,
    weights: bytes | None,
    texts: Rows | None,
) -> SparseBatch:
    types, identities = _unpickled_once(constants)
    origins = Origins(
        np.frombuffer(bytearray(row_ids), np.int64),
        None if dataset_ids is None else np.frombuffer(bytearray(dataset_ids), np.int64),
        None if weights is None else np.frombuffer(bytearray(weights), np.float32),
        identities,
        None if group_offsets is None else np.frombuffer(bytearray(group_offsets), np.int64),
    )
    return SparseBatch(origins, borrow(*loan), types, layout, None, None, texts)


def _unpickled(origins: Origins, memory: Tensor | pa.Buffer, *described: Any) -> SparseBatch:
    if not isinstance(memory, Tensor):
        return SparseBatch(origins, memory, *described)
    if memory.is_cpu:
        return SparseBatch(origins, pa.py_buffer(memory.numpy().data), *described)
    return SparseBatch(origins, memory, *described).to(copy=True)  # `map_location` has moved it


def _moved_and_cast(
    device: torch.device, dtype: torch.dtype | None, non_blocking: bool, copy: bool, tensor: Tensor
) -> Tensor:
    """Casts on the GPU's side of a copy.

    On the way there, that keeps the source pinned. On the way back, the CPU must not read what may
    still be arriving.
    """
    if dtype is None or dtype == tensor.dtype or not tensor.is_floating_point():
        return tensor.to(device, non_blocking=non_blocking, copy=copy)
    if device.type == "cpu":
        return tensor.to(dtype).to(device, non_blocking=non_blocking)
    return tensor.to(device, non_blocking=non_blocking).to(dtype)


def _sequence_numbers(types: Sequence[TensorType]) -> list[int]:
    return [index for index, type in enumerate(types) if type.is_sequence]


def _trainable() -> AbstractContextManager[Any]:
    """Leaves inference mode, for tensors that a batch keeps and that may be trained on later."""
    is_inferring = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if is_inferring else nullcontext()  # switching is slow


def columns_of(batch: SparseBatch) -> dict[str, Tensors | None]:
    """Lists the features, then any labels, then the fields, with None for text."""
    texts = () if batch._texts is None else batch._texts.columns
    with _trainable():
        return {
            type.name: None if type.name in texts else batch._column(index)
            for index, type in enumerate(batch._shown_types)
        }


def features_of(batch: SparseBatch) -> CsrTensors:
    return batch._matrix(0)


def labels_of(batch: SparseBatch) -> CsrTensors:
    return batch._matrix(1)


def groups_of(batch: SparseBatch) -> BatchGroups | None:
    return batch._groups


def with_matrices(batch: SparseBatch, matrices: Mapping[str, CsrTensors]) -> SparseBatch:
    """Copies the batch, with these matrices put in."""
    columns = columns_of(batch)
    for name, matrix in matrices.items():
        index_dtype = torch.int32 if matrix.n_columns < 2**31 else torch.int64
        columns[name] = matrix._replace(
            offsets=matrix.offsets.to(index_dtype), indices=matrix.indices.to(index_dtype)
        )
    names = sorted(columns, key=lambda name: (name != FEATURES, name != LABELS))
    copies = {
        name: changed(columns[name], lambda tensor: tensor.to(batch.device, copy=True))
        for name in names
    }
    described = batch._dataset_ids, batch._weights, batch._cast_to, batch._texts
    missed = batch._copy_missed()
    # Labels of another width are other labels, of which nothing is known to be missed.
    if missed is not None and LABELS in matrices:
        missed = missed if matrices[LABELS].n_columns == labels_of(batch).n_columns else None
    return assembled(copies, batch.row_ids, *described, missed, batch._identities, batch._groups)
