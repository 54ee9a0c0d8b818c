"""Computes the logits of each row's own labels on the CPU, without gathering their weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from daskload.core.arrays import Array
from daskload.core.jit import summing_kernel, u64
from daskload.torch.nn.eager import on_threads
from daskload.torch.nn.touched_rows import summed_gradients


def chosen_logits(hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    """`labels` is of shape (rows, k). The parameters' gradients are sparse, and summed already."""
    labels = labels.long().contiguous()
    if not torch.is_grad_enabled():
        return _logits(hidden, weight, bias, labels)
    return _ChosenLogits.apply(hidden, weight, bias, labels)  # type: ignore[no-untyped-call, no-any-return]


class _ChosenLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor
    ) -> Tensor:
        context.save_for_backward(hidden, weight, labels)
        return _logits(hidden, weight, bias, labels)

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_logits: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        hidden, weight, labels = context.saved_tensors
        offsets = torch.arange(len(labels) + 1) * labels.shape[1]
        entries = offsets, labels.ravel(), of_logits.contiguous().ravel()
        of_hidden = functional.embedding_bag(
            entries[1], weight.detach(), offsets[:-1], mode="sum", per_sample_weights=entries[2]
        )
        inputs = hidden.detach(), hidden.new_ones(len(hidden), 1)
        of_weight, of_bias = summed_gradients(*entries, inputs, len(weight))
        return of_hidden, of_weight, of_bias, None


def _logits(*tensors: Tensor) -> Tensor:
    arrays = (each.detach().contiguous().numpy() for each in tensors)
    return torch.from_numpy(logits_of_arrays(*arrays))


def logits_of_arrays(inputs: Array, weights: Array, biases: Array, labels: Array) -> Array:
    if inputs.shape[1] != weights.shape[1]:
        raise ValueError(f"The layer takes {weights.shape[1]} inputs, not {inputs.shape[1]}.")
    logits = np.empty(labels.shape, weights.dtype)

    def multiply(rows: slice) -> None:
        _multiply(inputs[rows], weights, biases, labels[rows], logits[rows])

    on_threads(multiply, len(labels), labels.shape[1] * weights.shape[1] // 4)
    return logits


@summing_kernel
def _multiply(inputs: Array, weights: Array, biases: Array, labels: Array, logits: Array) -> None:
    for row in range(len(labels)):
        hidden = inputs[row]
        for place in range(labels.shape[1]):
            label = u64(labels[row, place])
            weight, total = weights[label], biases[label, 0]
            for i in range(min(len(hidden), len(weight))):
                total += hidden[i] * weight[i]
            logits[row, place] = total
