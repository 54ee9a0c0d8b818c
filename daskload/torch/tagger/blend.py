"""Turns what the network and the shortlist say of a candidate into its probability.

Both have seen the training rows' labels, and so are too sure of those. This is fitted on rows that
neither has seen.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

_N_SIGNALS, _WIDTH = 6, 16
_N_STEPS, _BATCH_ROWS, _RATE = 500, 256, 0.03
_PRIOR = 3.0  # the penalty on the squares of the hidden layer's output weights, over all rows
_LEAST_AFFINITY, _LEAST_LOG_SHARE = 1e-3, -30.0


def signals_of(logits: Tensor, affinities: Tensor, label_logits: Tensor) -> Tensor:
    """Describes each candidate by itself, and against its row's others: (rows, width, signals)."""
    strengths = (affinities + _LEAST_AFFINITY).log()
    shares = torch.stack([logits, 3 * strengths]).log_softmax(dim=2).clamp(min=_LEAST_LOG_SHARE)
    return torch.stack([logits, strengths, affinities, label_logits, *shares], dim=2)


class Blend(nn.Module):
    """A logistic regression on the signals, with a small network beside it."""

    mean: Tensor
    spread: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(_N_SIGNALS))
        self.register_buffer("spread", torch.ones(_N_SIGNALS))
        self.linear = nn.Linear(_N_SIGNALS, 1)
        self.hidden = nn.Linear(_N_SIGNALS, _WIDTH)
        self.output = nn.Linear(_WIDTH, 1, bias=False)

    def forward(self, signals: Tensor) -> Tensor:
        signals = (signals - self.mean) / self.spread
        logits: Tensor = self.linear(signals) + self.output(self.hidden(signals).relu())
        return logits[..., 0]

    def fit(self, signals: Tensor, is_true: Tensor, generator: torch.Generator) -> float:
        """Returns the loss a row."""
        with torch.no_grad():
            self.mean.copy_(signals.mean(dim=(0, 1)))
            self.spread.copy_(signals.std(dim=(0, 1), correction=0).clamp(min=1e-3))
            self.linear.weight.zero_()
            self.linear.bias.fill_(float(is_true.float().mean().logit(eps=1e-4)))
            self.hidden.weight.normal_(0, 0.4, generator=generator)
            self.hidden.bias.normal_(0, 0.4, generator=generator)
            self.output.weight.zero_()
        optimizer = torch.optim.Adam(self.parameters(), _RATE)
        for step in range(_N_STEPS):
            optimizer.param_groups[0]["lr"] = _RATE * (1 - step / _N_STEPS)
            rows = torch.randint(len(signals), (_BATCH_ROWS,), generator=generator)
            sizes = self.output.weight.square().sum() + self.hidden.weight.square().sum()
            optimizer.zero_grad()
            (self._loss(signals[rows], is_true[rows]) + _PRIOR * sizes / len(signals)).backward()
            optimizer.step()
        return float(self._loss(signals, is_true).detach())

    def _loss(self, signals: Tensor, is_true: Tensor) -> Tensor:
        losses = functional.binary_cross_entropy_with_logits(
            self(signals), is_true.float(), reduction="sum"
        )
        return losses / len(signals)
