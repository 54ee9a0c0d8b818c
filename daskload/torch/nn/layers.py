"""Layers for very many features and labels."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from daskload.stream.ranks import process_group
from daskload.torch.batch import SparseBatch, features_of
from daskload.torch.matrix import CsrTensors
from daskload.torch.nn.eager import runs_eagerly, suits_kernels
from daskload.torch.nn.losses import cell_losses, label_factors, label_matrix, reduced
from daskload.torch.nn.touched_rows import summed_gradient


class _SparseGradients(nn.Module):
    """A layer whose sparse gradients `DistributedDataParallel` knows to expect.

    It expects them only of a parameter that it first meets in a sparse `nn.Embedding`. So in a
    process group the layer lists one before itself, under its own name and with its own
    parameters. That is no submodule, so names, order and `state_dict` are the same.
    """

    sparse: bool
    _sparse_parameters: tuple[str, ...]

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        if self.sparse and remove_duplicate and self not in (memo or ()) and process_group():
            embedding = nn.Embedding(0, 0, sparse=True, device="meta").train(self.training)
            embedding._parameters = {n: self._parameters.get(n) for n in self._sparse_parameters}
            yield prefix, embedding
        yield from super().named_modules(memo, prefix, remove_duplicate)


class SparseLinear(_SparseGradients):
    """`nn.Linear` for a `SparseBatch` or a CSR tensor, at a cost that follows the entries.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Add a bias, whose gradient is always dense.
        sparse: Give `weight` a sparse gradient, for `LazyAdam` or SGD.

    Attributes:
        weight: Of shape (in_features, out_features), the transpose of `nn.Linear`'s.

    Example:
        >>> layer = daskload.torch.SparseLinear(dataset.n_features, 8)
        >>> tuple(layer(batch).shape)
        (4, 8)
    """

    _sparse_parameters = ("weight",)

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, sparse: bool = False
    ) -> None:
        super().__init__()
        self.sparse, bound = sparse, 1 / math.sqrt(max(in_features, 1))
        self.weight = nn.Parameter(torch.empty(in_features, out_features).uniform_(-bound, bound))
        self.bias = (
            nn.Parameter(torch.empty(out_features).uniform_(-bound, bound)) if bias else None
        )

    def forward(self, features: SparseBatch | Tensor) -> Tensor:
        """Compute the layer's dense output.

        Args:
            features: A `SparseBatch`, or a CSR tensor.
        """
        matrix = (
            features_of(features) if isinstance(features, SparseBatch) else CsrTensors.of(features)
        )
        if matrix.n_columns != len(self.weight):
            raise ValueError(
                f"The layer takes {len(self.weight)} features, not {matrix.n_columns}."
            )
        weight, values = self.weight, matrix.values.to(self.weight.dtype)
        arguments = weight, matrix.offsets, matrix.indices, values
        is_ours = self.sparse and runs_eagerly(weight, values) and suits_kernels(weight)
        if is_ours and not values.requires_grad:
            output: Tensor = _Product.apply(*arguments)  # type: ignore[no-untyped-call]
        else:
            output = _product(*arguments, sparse=self.sparse)
        return output if self.bias is None else output + self.bias


class _Product(torch.autograd.Function):
    """`_product`, with a sparse gradient that is summed already."""

    @staticmethod
    def forward(context: Any, weight: Tensor, *matrix: Tensor) -> Tensor:
        context.save_for_backward(*matrix)
        context.n_rows = len(weight)
        offsets, indices, values = matrix
        return _product(weight.detach(), offsets, indices, values, sparse=False)

    @staticmethod
    def backward(context: Any, of_output: Tensor) -> tuple[Tensor, None, None, None]:
        offsets, indices, values = context.saved_tensors
        if torch.is_grad_enabled():  # this gradient will be differentiated in its turn
            entries = of_output.repeat_interleave(offsets.diff().long(), 0) * values[:, None]
            shape = context.n_rows, of_output.shape[1]
            gradient = torch.sparse_coo_tensor(
                indices[None], entries, shape, check_invariants=False
            )
        else:
            gradient = summed_gradient(offsets, indices, values, of_output, context.n_rows)
        return gradient, None, None, None


def _product(
    weight: Tensor, offsets: Tensor, indices: Tensor, values: Tensor, *, sparse: bool
) -> Tensor:
    return functional.embedding_bag(
        indices,
        weight,
        offsets,
        mode="sum",
        sparse=sparse,
        per_sample_weights=values,
        include_last_offset=True,
    )


def prior_logits(label_counts: ArrayLike, n_rows: int) -> Tensor:
    """Each label's log odds, to put into an output layer's bias before training.

    Half a row is added for and against each label, so that the result is always finite.

    Args:
        label_counts: For each label, the training rows that have it: `Stats.label_counts`.
        n_rows: The number of training rows.

    Example:
        >>> stats = daskload.stats(dataset)
        >>> daskload.torch.prior_logits(stats.label_counts, stats.n_rows).sigmoid()
        tensor([0.7000, 0.3000])
    """
    counts = np.asarray(label_counts, float)
    if counts.ndim != 1 or not ((counts >= 0) & (counts <= n_rows)).all():
        raise ValueError(
            f"label_counts needs a count from 0 to n_rows = {n_rows:,} for each label. Take both "
            "from the same daskload.stats."
        )
    return torch.from_numpy(np.log((counts + 0.5) / (n_rows - counts + 0.5)).astype(np.float32))


class SampledOutput(_SparseGradients):
    """An output layer for more labels than a step can score.

    Called with a batch's labels it gives an unbiased estimate of `sparse_bce_with_logits`: every
    label that the batch holds is scored for all its rows, and a uniform sample stands in for the
    rest. Called without, it gives all the logits.

    Args:
        in_features: The width of the input.
        n_labels: The number of labels.
        n_negatives: The size of that sample.
        sparse: Give the parameters sparse gradients, for `LazyAdam` or SGD.
        pos_weight: As in `sparse_bce_with_logits`. A call may bring its own instead.

    Example:
        >>> output, hidden = daskload.torch.SampledOutput(8, dataset.n_labels), torch.ones(4, 8)
        >>> output(hidden, batch, reduction="sum").backward()
        >>> scores, labels = output.topk(hidden, 1)
        >>> tuple(labels.shape)
        (4, 1)
    """

    _sparse_parameters = ("weight", "bias")

    def __init__(
        self,
        in_features: int,
        n_labels: int,
        n_negatives: int = 1024,
        *,
        sparse: bool = False,
        pos_weight: Tensor | ArrayLike | None = None,
    ) -> None:
        super().__init__()
        self.n_negatives, self.sparse, bound = n_negatives, sparse, 1 / math.sqrt(in_features)
        self.weight = nn.Parameter(torch.empty(n_labels, in_features).uniform_(-bound, bound))
        # Starting from the odds of a label spares many steps of pushing all of them down.
        self.bias = nn.Parameter(torch.full((n_labels, 1), -math.log(n_labels)))
        factors = None if pos_weight is None else label_factors(pos_weight, n_labels, self.bias)
        self.register_buffer("pos_weight", factors, persistent=False)

    def forward(
        self,
        hidden: Tensor,
        labels: SparseBatch | Tensor | None = None,
        *,
        row_weights: Tensor | None = None,
        pos_weight: Tensor | ArrayLike | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """Give the sampled loss or, without labels, the logits of all the labels.

        The other keywords are as in `sparse_bce_with_logits`, but `reduction` cannot be "none".

        Args:
            hidden: The input, of shape (rows, in_features).
            labels: A batch, or its CSR labels.
        """
        if labels is None and self.sparse and self.training and process_group():
            # DistributedDataParallel has been told to expect sparse gradients.
            return self._logits(hidden, torch.arange(len(self.weight), device=hidden.device))
        if labels is None:
            return functional.linear(hidden, self.weight, self.bias[:, 0])
        matrix, n_labels = label_matrix(labels), len(self.weight)
        if matrix.shape != (len(hidden), n_labels) or reduction == "none":
            raise ValueError(f"The labels must have shape {len(hidden), n_labels}, and be reduced.")
        present, places = matrix.indices.long().unique(return_inverse=True)
        sampled = torch.randint(n_labels, (self.n_negatives,), device=hidden.device)
        stands_for = ~torch.isin(sampled, present) * (n_labels / self.n_negatives)
        if pos_weight is None:  # a model that an earlier release saved whole has none
            pos_weight = getattr(self, "pos_weight", None)
        logits = self._logits(hidden, torch.cat([present, sampled]))
        losses = cell_losses(logits, matrix, places, pos_weight)
        losses = losses * torch.cat([stands_for.new_ones(len(present)), stands_for])
        return reduced(losses, row_weights, reduction, len(hidden) * n_labels)

    @torch.no_grad()
    def topk(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Each row's best logits and their labels. It scores a slice of the labels at a time.

        Args:
            hidden: The input, of shape (rows, in_features).
            k: How many labels to give for each row.
        """
        step, scores, labels = max(2**24 // max(len(hidden), 1), k), [], []
        for first in range(0, len(self.weight), step):
            scored = slice(first, first + step)
            logits = functional.linear(hidden, self.weight[scored], self.bias[scored, 0])
            best = logits.topk(min(k, logits.shape[1]))
            scores.append(best.values)
            labels.append(best.indices + first)
        best = torch.cat(scores, 1).topk(min(k, len(self.weight)))
        return best.values, torch.cat(labels, 1).gather(1, best.indices)

    def _logits(self, hidden: Tensor, labels: Tensor) -> Tensor:
        weight, bias = (
            functional.embedding(labels, p, sparse=self.sparse) for p in (self.weight, self.bias)
        )
        return functional.linear(hidden, weight, bias[:, 0])
