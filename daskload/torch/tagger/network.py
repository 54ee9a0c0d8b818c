"""Scores labels by the product of a row's embedding and each label's, and gives the loss.

Each true label competes in a softmax with the row's wrong ones: its candidates, which are the
hardest, and a sample that stands for all others. A logit of 0 joins those, so that a row without
labels teaches something too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from daskload.torch.batch import SparseBatch
from daskload.torch.nn.layers import SampledOutput, SparseLinear
from daskload.torch.tagger.plan import N_SAMPLED, Plan
from daskload.torch.tagger.scorer import Weights

_SPREAD = 0.05  # of the first weights
_NEVER = -1e4  # a logit that counts for nothing


class Network(nn.Module):
    def __init__(self, plan: Plan, n_features: int, n_labels: int) -> None:
        super().__init__()
        self.plan = plan
        self.hidden = SparseLinear(n_features, plan.hidden, sparse=True)
        self.output = SampledOutput(plan.hidden, n_labels, sparse=True)

    @torch.no_grad()
    def start(self, logits: Tensor, generator: torch.Generator) -> None:
        """Draws the first weights. `logits` are the labels' odds."""
        assert self.hidden.bias is not None
        self.hidden.weight.normal_(0, _SPREAD, generator=generator)
        self.output.weight.normal_(0, _SPREAD, generator=generator)
        self.hidden.bias.zero_()
        self.output.bias.copy_(logits[:, None])

    def _embed(self, features: SparseBatch) -> Tensor:
        hidden: Tensor = self.hidden(features)
        return hidden if self.plan.is_sparse else (self.plan.input_scale * hidden).relu()

    def forward(
        self, batch: SparseBatch, wrong: Tensor | None, generator: torch.Generator
    ) -> Tensor:
        """Sums the loss over the batch. `wrong` has its rows' wrong candidates, padded with -1."""
        hidden = self._embed(batch)
        is_kept = (
            torch.rand(hidden.shape, generator=generator, device=hidden.device) > self.plan.dropout
        )
        hidden = hidden * (is_kept / (1 - self.plan.dropout))

        rows, labels = _true_labels(batch)
        rivals = self._rivals(hidden, rows, labels, wrong, generator)
        own = self.output.logits(hidden[rows], labels[:, None])[:, 0]
        n_true = torch.bincount(rows, minlength=len(batch))
        # A row with many labels counts for more, but not for that many rows.
        losses = functional.softplus(rivals[rows] - own) * n_true[rows].rsqrt()
        return losses.sum() + (rivals * (n_true == 0)).sum()

    def _rivals(
        self,
        hidden: Tensor,
        rows: Tensor,
        labels: Tensor,
        wrong: Tensor | None,
        generator: torch.Generator,
    ) -> Tensor:
        """Estimates, for each row, the logsumexp of its wrong labels' logits."""
        n_labels, device = len(self.output.weight), hidden.device
        sampled = _sample(n_labels, generator, device)
        # What is true or a candidate is not to be sampled too. Labels outside the sample are sent
        # to a spare column, as choosing the others would stall a GPU.
        columns = torch.full((n_labels + 1,), len(sampled), device=device)
        columns[sampled] = torch.arange(len(sampled), device=device)
        shifts = hidden.new_full((len(hidden), len(sampled) + 1), math.log(n_labels / len(sampled)))
        shifts[rows, columns[labels]] = _NEVER
        parts = [hidden.new_zeros(len(hidden), 1)]
        if wrong is not None:
            shifts.scatter_(1, columns[wrong], _NEVER)
            parts.append(
                self.output.logits(hidden, wrong.clamp(min=0)).masked_fill(wrong < 0, _NEVER)
            )
        parts.append(self.output.logits(hidden, sampled) + shifts[:, :-1])
        logits = torch.cat(parts, dim=1)
        # The first logit is 0, so this is logsumexp, in fewer passes.
        return -logits.log_softmax(dim=1)[:, 0]


@torch.no_grad()
def weights_of(networks: Sequence[Network]) -> Weights:
    """Sets the networks side by side, so that the logits are the mean of theirs."""
    plan = networks[0].plan
    each = [
        [
            weight.detach().cpu()
            for layer in (one.hidden, one.output)
            for weight in layer.parameters()
        ]
        for one in networks
    ]
    hidden, hidden_bias, output, output_bias = each[0]  # a large network is alone, and not copied
    if len(each) > 1:
        hidden, hidden_bias, output, biases = (
            torch.cat(same, dim=-1) for same in zip(*each, strict=True)
        )
        output, output_bias = output.div_(len(each)), biases.mean(dim=1, keepdim=True)
    if not plan.is_sparse:
        hidden, hidden_bias = plan.input_scale * hidden, plan.input_scale * hidden_bias
    return Weights(
        hidden.numpy(), hidden_bias.numpy(), output.numpy(), output_bias.numpy(), not plan.is_sparse
    )


def _sample(n_labels: int, generator: torch.Generator, device: torch.device) -> Tensor:
    """Draws one label from each of some equal runs, so that none comes twice; or takes them all."""
    if n_labels <= N_SAMPLED:
        return torch.arange(n_labels, device=device)
    edges = torch.arange(N_SAMPLED + 1, device=device) * n_labels // N_SAMPLED
    places = torch.randint(2**31, (N_SAMPLED,), generator=generator, device=device)
    return edges[:-1] + places % edges.diff()


def _true_labels(batch: SparseBatch) -> tuple[Tensor, Tensor]:
    """Lists the row and the label of each positive value."""
    labels = batch.coo_labels()
    rows, columns = labels.indices()[:, labels.values() > 0]
    return rows, columns
