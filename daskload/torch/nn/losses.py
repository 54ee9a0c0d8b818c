"""Computes binary cross-entropy against sparse labels.

A cell's loss is (1 - target) * softplus(logit) + pos_weight * target * softplus(-logit). Both terms
are positive, so nothing cancels. Where the labels store no entry, only softplus(logit) is left.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from daskload.core.arrays import Array
from daskload.core.jit import summing_kernel
from daskload.torch.matrix import CsrTensors, sent
from daskload.torch.nn.eager import on_threads, recycled, runs_eagerly, suits_kernels
from daskload.torch.nn.inputs import Labels, label_matrix, on_one_device, require, tensor_of

_SERIES = tuple(np.float32(2 / power) for power in range(13, 0, -2))  # see `_sum_negatives`
_NOT_TARGETS = (
    "Binary cross-entropy takes labels from 0 to 1, and some here are not. If every positive value "
    "means yes, call batch.label_values.gt_(0) first, or pass `labels > 0`. To predict the values "
    "themselves, use another loss with batch.dense_labels()."
)


def sparse_bce_with_logits(
    logits: Tensor,
    labels: Labels,
    *,
    row_weights: Tensor | ArrayLike | None = None,
    pos_weight: Tensor | ArrayLike | None = None,
    reduction: Literal["mean", "batchmean", "sum", "none"] = "mean",
) -> Tensor:
    """Compute torch's `binary_cross_entropy_with_logits` without making the labels dense.

    Logits of half precision give a loss in float32.

    Args:
        logits: Of shape (rows, n_labels).
        labels: A batch, or a matrix of labels. Their values are the targets, from 0 to 1; any other
            is refused.
        row_weights: A factor for each row's loss, such as `batch.weights`. Its shape is (rows,) or
            (rows, 1).
        pos_weight: A factor for the loss of positives: one, or one for each label.
        reduction: "mean" (over rows and labels), "batchmean" (the sum over labels and the mean over
            rows), "sum" or "none".

    Example:
        >>> daskload.torch.sparse_bce_with_logits(torch.zeros(4, 2), batch)
        tensor(0.6931)
    """
    logits, matrix = on_one_device(widened(logits), label_matrix(labels))
    if tuple(logits.shape) != matrix.shape:
        raise ValueError(f"logits has shape {tuple(logits.shape)}, and the labels {matrix.shape}.")
    entries = LabelCells.of(matrix, pos_weight, logits.dtype)
    has_fixed_targets = not entries.positive.requires_grad
    if reduction != "none" and has_fixed_targets and runs_eagerly(logits, entries.positive):
        losses, _ = _RowLosses.apply(logits, entries)  # type: ignore[no-untyped-call]
    else:
        losses = cell_losses(logits, entries)
    return reduced(losses, row_weights, reduction, matrix.n_columns)


def widened(logits: Tensor) -> Tensor:
    """Casts half precision to float32, in which a large `pos_weight` does not overflow."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class LabelCells(NamedTuple):
    """The cells that the labels store, with the factors of the two terms of each one's loss."""

    rows: Tensor
    columns: Tensor
    negative: Tensor  # 1 - target
    positive: Tensor  # pos_weight * target

    @classmethod
    def of(
        cls, labels: CsrTensors, pos_weight: Tensor | ArrayLike | None, dtype: torch.dtype
    ) -> "LabelCells":
        targets = labels.values.to(dtype)
        require((targets >= 0) & (targets <= 1), _NOT_TARGETS)
        columns = labels.indices.long()
        positive = targets
        if pos_weight is not None:
            factors = sent(label_factors(pos_weight, labels.n_columns).to(dtype), targets.device)
            positive = targets * factors.expand(labels.n_columns)[columns]
        return cls(labels.rows(), columns, 1 - targets, positive)

    @property
    def cells(self) -> tuple[Tensor, Tensor]:
        return self.rows, self.columns

    def losses(self, logits: Tensor) -> Tensor:
        """Computes each entry's loss, given its logit."""
        as_negative = _times(self.negative, _softplus(logits))
        return as_negative + _times(self.positive, _softplus(-logits))


def _softplus(logits: Tensor) -> Tensor:
    return functional.softplus(logits, threshold=40)  # the default of 20 is inexact in float64


def _times(factors: Tensor, losses: Tensor) -> Tensor:
    """Multiplies, with 0 * inf as 0: an infinite logit on the right side costs nothing."""
    return factors * losses.masked_fill((factors == 0) & losses.isinf(), 0)


def cell_losses(logits: Tensor, entries: LabelCells) -> Tensor:
    """Computes the loss of every cell, in operations that a compiler can follow."""
    losses = _softplus(logits)
    losses[entries.cells] = entries.losses(logits[entries.cells])
    return losses


class _RowLosses(torch.autograd.Function):
    """Sums each row's losses into a column, with one dense array forward and one backward.

    The slopes are a result too, which lets autograd differentiate the gradient in its turn.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, entries: LabelCells) -> tuple[Tensor, Tensor]:
        sums, slopes = _unlabelled_sums_and_slopes(logits, entries)
        own = logits[entries.cells]
        sums.index_add_(0, entries.rows, entries.losses(own))
        rising = entries.negative * own.sigmoid()
        slopes[entries.cells] = rising - entries.positive * (-own).sigmoid()
        # A copy, since the labels' own values may be edited before the backward pass.
        context.entries = entries._replace(positive=entries.positive.clone())
        context.save_for_backward(slopes)
        context.set_materialize_grads(False)
        return sums[:, None].clone(), slopes

    @staticmethod
    def backward(
        context: Any, of_sums: Tensor | None, of_slopes: Tensor | None
    ) -> tuple[Tensor | None, None]:
        (slopes,) = context.saved_tensors
        gradient = None
        if of_sums is not None:
            is_plain = slopes.is_cpu and runs_eagerly(of_sums) and not torch.is_grad_enabled()
            room = recycled(slopes.shape, slopes.dtype) if is_plain else None
            gradient = torch.mul(slopes, of_sums, out=room)
        if of_slopes is not None:
            second = _curvatures(slopes, context.entries) * of_slopes
            gradient = second if gradient is None else gradient + second
        return gradient, None


def _unlabelled_sums_and_slopes(logits: Tensor, entries: LabelCells) -> tuple[Tensor, Tensor]:
    """Computes each row's loss without its entries, and the slope of every other cell."""
    if logits.dtype == torch.float32 and suits_kernels(logits):
        slopes = torch.sigmoid(logits, out=recycled(logits.shape, logits.dtype))
        slopes[entries.cells] = 0  # for the kernel to pass over
        sums = logits.new_empty(len(logits))
        arrays = logits.detach().numpy(), slopes.numpy(), sums.numpy()
        on_threads(lambda own: _sum_negatives(*(array[own] for array in arrays)), *logits.shape)
        return sums, slopes
    losses = _softplus(logits)
    losses[entries.cells] = losses.new_zeros(())  # a Python 0 would be copied from the host
    sums = losses.sum(1)
    return sums, torch.sigmoid(logits, out=losses)


def _curvatures(slopes: Tensor, entries: LabelCells) -> Tensor:
    """Computes the second derivatives from the first, which spares keeping the logits."""
    curvatures = slopes * (1 - slopes)
    own = slopes[entries.cells]
    total = entries.negative + entries.positive
    product = (own + entries.positive) * (entries.negative - own)
    curvatures[entries.cells] = product / torch.where(total == 0, 1, total)
    return curvatures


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


def label_factors(pos_weight: Tensor | ArrayLike, n_labels: int) -> Tensor:
    """Checks a `pos_weight`, and flattens it to the shape (1,) or (n_labels,)."""
    factors = tensor_of(pos_weight, "pos_weight")
    if tuple(factors.shape) not in ((), (1,), (n_labels,), (1, n_labels)):
        raise ValueError(
            f"pos_weight is one number, or one for each of the {n_labels} labels; not shape "
            f"{tuple(factors.shape)}."
        )
    return factors.flatten()


def reduced(
    losses: Tensor, row_weights: Tensor | ArrayLike | None, reduction: str, n_labels: int
) -> Tensor:
    """Weights and reduces losses that have a line for each row, and stand for `n_labels` labels."""
    if reduction not in ("mean", "batchmean", "sum", "none"):
        raise ValueError(
            f'reduction must be "mean", "batchmean", "sum" or "none"; not {reduction!r}.'
        )
    n_rows = losses.shape[0]
    if row_weights is not None:
        losses = losses * sent(_weight_column(row_weights, n_rows).to(losses.dtype), losses.device)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    count = n_rows if reduction == "batchmean" else n_rows * n_labels
    return losses.sum() / max(count, 1)


def _weight_column(row_weights: Tensor | ArrayLike, n_rows: int) -> Tensor:
    weights = tensor_of(row_weights, "row_weights")
    if tuple(weights.shape) not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"row_weights needs a number for each row, in the shape ({n_rows},) or ({n_rows}, 1); "
            f'not {tuple(weights.shape)}. For other weights, multiply a loss with reduction="none".'
        )
    return weights.reshape(n_rows, 1)
