"""Converts and checks what users give to the losses and the metrics."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.sparse import issparse, sparray, spmatrix
from torch import Tensor

from daskload.core.builtin_fields import MISSED_LABELS, UNSCORED_COLUMN
from daskload.core.rows import Csr, Sequences
from daskload.dataset.scipy_batch import ScipyBatch
from daskload.torch.batch import SparseBatch, labels_of
from daskload.torch.matrix import CsrTensors, sent

Matrix = Tensor | ArrayLike | sparray | spmatrix
Labels = SparseBatch | ScipyBatch | Matrix


def tensor_of(numbers: Tensor | ArrayLike, name: str) -> Tensor:
    """Returns a dense tensor as it is, and copies an array or a list into one on the CPU."""
    if isinstance(numbers, Tensor):
        if numbers.layout != torch.strided:
            raise TypeError(f"{name} must be dense. Pass {name}.to_dense().")
        return numbers
    if issparse(numbers):
        raise TypeError(f"{name} must be dense. Pass {name}.toarray().")
    try:
        return torch.from_numpy(np.array(numbers))
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a tensor or an array of numbers, not {numbers!r:.80}."
        ) from None


def label_matrix(labels: Labels) -> CsrTensors:
    """Converts a batch's labels, or a dense or sparse matrix, to CSR."""
    if isinstance(labels, SparseBatch):
        return labels_of(labels)
    if isinstance(labels, Tensor):
        if labels.ndim != 2:
            raise ValueError(
                f"labels must have the shape (rows, n_labels), not {tuple(labels.shape)}. For a "
                "single label, pass labels[:, None]."
            )
        return CsrTensors.of(labels)
    matrix: Any = getattr(labels, "labels", labels)  # a batch of `daskload.batches` has them there
    return _as_tensors(matrix)


def missed_labels(labels: Labels, n_rows: int) -> CsrTensors | None:
    """Finds the true labels that have no column, on the CPU; None if there are none.

    Both kinds of batch hold them in this attribute, and note them in it on the labels they give.
    """
    found = getattr(labels, MISSED_LABELS, None)
    if found is None:
        return None
    missed = CsrTensors(*found) if isinstance(found, tuple) else _as_tensors(found)
    if missed.shape[0] != n_rows:  # the labels were resized in place
        return None
    return missed.with_arrays(Tensor.cpu) if len(missed.indices) else None


def scored_rows(missed: CsrTensors | None, n_rows: int, device: torch.device) -> Tensor:
    """Gives 1 for each row that the metrics count, and 0 for one that was too short to hold out."""
    if missed is None:
        return torch.ones(n_rows, dtype=torch.int64, device=device)
    is_mark = (missed.indices == UNSCORED_COLUMN) & (missed.values == -1)
    is_scored = torch.ones(n_rows, dtype=torch.int64, device="cpu")
    is_scored[missed.rows()[is_mark]] = 0
    return sent(is_scored, device)


def excluded_matrix(exclude: Matrix, shape: tuple[int, int], device: torch.device) -> CsrTensors:
    """Converts the labels that are never ranked to CSR, on the device of the scores."""
    if isinstance(exclude, SparseBatch | ScipyBatch):
        raise TypeError(
            "exclude is a matrix, not a batch. For the items seen, pass batch.features."
        )
    if isinstance(exclude, Sequences):
        matrix = _items_as_matrix(exclude, shape[1])
    elif isinstance(exclude, Tensor) and exclude.ndim == 2:
        matrix = CsrTensors.of(exclude)
    else:
        matrix = _as_tensors(exclude, "exclude")
    if matrix.shape != shape:
        raise ValueError(
            f"exclude has the shape {matrix.shape}, and the labels have {shape}. It needs a column "
            "for each label. The features have that only if no step has selected or hashed them, "
            "or dropped labels. A sequence of items will do too, as in batch.fields[name]."
        )
    return matrix.with_arrays(lambda array: sent(array, device))


def _items_as_matrix(sequences: Sequences, n_labels: int) -> CsrTensors:
    """Marks each row's items once. One that is no label, as -1 is not, is left out."""
    items, offsets = (torch.as_tensor(array).long() for array in sequences)
    n_rows = len(offsets) - 1
    rows = torch.repeat_interleave(offsets.diff(), output_size=len(items))
    keys = (rows * n_labels + items)[(items >= 0) & (items < n_labels)].unique()
    starts = torch.searchsorted(keys, torch.arange(n_rows + 1, device=keys.device) * n_labels)
    return CsrTensors(starts, keys % n_labels, torch.ones_like(keys, dtype=torch.float32), n_labels)


def _as_tensors(matrix: Any, name: str = "labels") -> CsrTensors:
    csr = Csr.copy_of(matrix, name).with_values()
    offsets, indices, values = (
        torch.from_numpy(np.asarray(array)) for array in (csr.offsets, csr.indices, csr.values)
    )
    return CsrTensors(offsets, indices, values, csr.type.n_columns)


def on_one_device(scores: Tensor, labels: CsrTensors) -> tuple[Tensor, CsrTensors]:
    """Moves whichever is on the CPU to the other's device."""
    if scores.device == labels.values.device:
        return scores, labels
    if scores.is_cpu:
        return sent(scores, labels.values.device), labels
    return scores, labels.with_arrays(lambda array: sent(array, scores.device))


def require(condition: Tensor, message: str) -> None:
    """Refuses unless `condition` is true everywhere.

    Reading the answer would stall a GPU and break a compiled graph. There the check runs on the
    device, and raises a RuntimeError when it gets its turn, as torch's own checks do.
    """
    if torch.compiler.is_compiling() or condition.device.type in ("cuda", "meta"):
        torch.ops.aten._assert_async.msg(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)
