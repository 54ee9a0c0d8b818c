"""Binary cross-entropy against sparse labels."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from daskload.kernels.jit import summing_kernel
from daskload.support.arrays import Array
from daskload.torch.batch import SparseBatch, labels_of
from daskload.torch.matrix import CsrTensors
from daskload.torch.nn.eager import on_threads, runs_eagerly, suits_kernels
from daskload.torch.nn.recycling import recycled


def sparse_bce_with_logits(
    logits: Tensor,
    labels: SparseBatch | Tensor,
    *,
    row_weights: Tensor | None = None,
    pos_weight: Tensor | ArrayLike | None = None,
    reduction: str = "mean",
) -> Tensor:
    """torch's `binary_cross_entropy_with_logits` against `dense_labels()`, without making those.

    Args:
        logits: Of shape (rows, n_labels).
        labels: A batch, or its CSR labels.
        row_weights: A factor for each row's loss, such as `batch.weights`.
        pos_weight: A factor for the loss of positives: one, or one for each label.
        reduction: "mean" (over rows and labels), "sum" or "none".

    Example:
        >>> daskload.torch.sparse_bce_with_logits(torch.zeros(4, 2), batch)
        tensor(0.6931)
    """
    matrix = label_matrix(labels)
    if tuple(logits.shape) != matrix.shape:
        raise ValueError(f"logits has shape {tuple(logits.shape)}, and the labels {matrix.shape}.")
    factors = None if pos_weight is None else label_factors(pos_weight, matrix.n_columns, logits)
    if reduction != "none" and _may_fuse(logits, factors):
        losses, _ = _RowLosses.apply(logits, matrix, factors)  # type: ignore[no-untyped-call]
    else:
        losses = cell_losses(logits, matrix, matrix.indices.long(), factors)
    return reduced(losses, row_weights, reduction, logits.numel())


def _may_fuse(logits: Tensor, factors: Tensor | None) -> bool:
    others = [] if factors is None else [factors]
    return (
        runs_eagerly(logits, *others)
        and suits_kernels(logits)
        and logits.dtype == torch.float32
        and not any(other.requires_grad for other in others)
    )


class _RowLosses(torch.autograd.Function):
    """Each row's summed loss, as a column. One sigmoid serves both it and its gradient.

    The slopes are a result too, which lets autograd differentiate the gradient in its turn.
    """

    @staticmethod
    def forward(
        context: Any, logits: Tensor, labels: CsrTensors, factors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        is_positive = labels.values > 0
        rows, columns = labels.rows()[is_positive], labels.indices[is_positive].long()
        slopes = torch.sigmoid(logits, out=recycled(logits.shape, logits.dtype))
        sums = logits.new_empty(len(logits))
        slopes[rows, columns] = 0  # for the kernel to pass over
        arrays = logits.detach().numpy(), slopes.numpy(), sums.numpy()
        on_threads(lambda own: _sum_negatives(*(array[own] for array in arrays)), *logits.shape)
        positives, factor = logits[rows, columns], 1 if factors is None else factors[columns]
        slopes[rows, columns] = -factor * torch.sigmoid(-positives)
        sums.index_add_(0, rows, -factor * functional.logsigmoid(positives))
        context.save_for_backward(slopes, rows, columns)
        context.factor = factor
        context.set_materialize_grads(False)
        return sums[:, None].clone(), slopes

    @staticmethod
    def backward(
        context: Any, of_sums: Tensor | None, of_slopes: Tensor | None
    ) -> tuple[Tensor | None, None, None]:
        (slopes, rows, columns), factor, gradient = context.saved_tensors, context.factor, None
        if of_sums is not None:
            is_plain = runs_eagerly(of_sums) and not torch.is_grad_enabled()
            room = recycled(slopes.shape, slopes.dtype) if is_plain else None
            gradient = torch.mul(slopes, of_sums, out=room)
        if of_slopes is not None:
            curvatures, own = slopes * (1 - slopes), slopes[rows, columns]
            curvatures[rows, columns] = -own * (1 + own / (factor + (factor == 0)))
            gradient = curvatures * of_slopes + (0 if gradient is None else gradient)
        return gradient, None, None


_SERIES = tuple(np.float32(2 / power) for power in range(13, 0, -2))


@summing_kernel
def _sum_negatives(logits: Array, chances: Array, sums: Array) -> None:
    """A negative's loss is max(logit, 0) - log(1 - q), where q is the lesser of its two chances.

    -log(1 - q) is 2 (z + z^3 / 3 + z^5 / 5 + ...), with z = q / (2 - q). Seven terms are exact in
    float32, and unlike a call of log they become vector code.
    """
    zero, one, two = np.float32(0), np.float32(1), np.float32(2)
    for row in range(len(sums)):
        own_logits, own_chances, total = logits[row], chances[row], np.float64(0)
        for i in range(min(len(own_logits), len(own_chances))):
            logit, chance = own_logits[i], own_chances[i]
            lesser = one - chance if logit > zero else chance
            z, series = lesser / (two - lesser), zero
            for coefficient in _SERIES:
                series = series * (z * z) + coefficient
            total += zero if chance == zero else (logit if logit > zero else zero) + z * series
        sums[row] = total


def label_matrix(labels: SparseBatch | Tensor) -> CsrTensors:
    return labels_of(labels) if isinstance(labels, SparseBatch) else CsrTensors.of(labels)


def cell_losses(
    logits: Tensor, labels: CsrTensors, columns: Tensor, pos_weight: Tensor | ArrayLike | None
) -> Tensor:
    """A positive's loss is a negative's with the logit's sign turned, so nothing cancels."""
    cells, signed = (labels.rows(), columns), -logits
    signed[cells] = torch.where(labels.values > 0, logits[cells], -logits[cells])
    losses = -functional.logsigmoid(signed)
    if pos_weight is not None:
        factors = label_factors(pos_weight, labels.n_columns, losses)[labels.indices]
        losses[cells] = losses[cells] * torch.where(labels.values > 0, factors, 1)
    return losses


def label_factors(pos_weight: Tensor | ArrayLike, n_labels: int, like: Tensor) -> Tensor:
    factors = torch.as_tensor(pos_weight, dtype=like.dtype, device=like.device)
    if tuple(factors.shape) not in ((), (1,), (n_labels,), (1, n_labels)):
        raise ValueError(
            f"pos_weight is one number, or one for each of the {n_labels} labels; not shape "
            f"{tuple(factors.shape)}."
        )
    return factors.flatten().expand(n_labels).contiguous()


def reduced(losses: Tensor, row_weights: Tensor | None, reduction: str, n_cells: int) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none"; not {reduction!r}.')
    weighted = losses if row_weights is None else losses * row_weights[:, None]
    if reduction == "none":
        return weighted
    total = weighted.sum(dtype=torch.promote_types(weighted.dtype, torch.float32))
    return total / (max(n_cells, 1) if reduction == "mean" else 1)
