"""Turns what the network and the shortlist say of a candidate into its probability.

Both have seen the training rows' labels, and so are too sure of those. This is fitted on rows that
neither has seen.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from daskload.core.arrays import Array

_N_SIGNALS, _WIDTH = 6, 16
_N_STEPS, _BATCH_ROWS, _RATE = 500, 256, 0.03
_PRIOR = 3.0  # the penalty on the squares of the small network's weights, over all rows
_LEAST_AFFINITY, _LEAST_LOG_SHARE = 1e-3, -30.0


def signals_of(logits: Array, affinities: Array, label_logits: Array) -> Array:
    """Describes each candidate by itself, and against its row's others: (signals, rows, width)."""
    strengths = np.log(affinities + _LEAST_AFFINITY)
    signals = np.array([logits, strengths, affinities, label_logits, logits, 3 * strengths])
    shares = signals[-2:]  # the logarithms of a softmax over each row
    shares -= shares.max(axis=2, keepdims=True)
    shares -= np.log(np.exp(shares).sum(axis=2, keepdims=True))
    np.maximum(shares, _LEAST_LOG_SHARE, out=shares)
    return signals


class Blend(NamedTuple):
    """A logistic regression on the signals, with a small network beside it.

    It holds tensors while it is fitted, and NumPy's arrays afterwards.
    """

    linear: Any
    bias: Any
    hidden: Any
    hidden_bias: Any
    output: Any

    def logits(self, signals: Any) -> Any:
        flat = signals.reshape(_N_SIGNALS, -1)
        hidden = (self.hidden @ flat + self.hidden_bias[:, None]).clip(min=0)
        return (self.linear @ flat + self.output @ hidden + self.bias).reshape(signals.shape[1:])


def fit_blend(signals: Array, is_true: Array, generator: torch.Generator) -> tuple[Blend, float]:
    """Gives the blend, and its loss a row."""
    inputs, truth = torch.from_numpy(signals), torch.from_numpy(is_true).float()
    spread, mean = torch.std_mean(inputs, dim=(1, 2), correction=0)
    spread = spread.clamp(min=1e-3)
    inputs = (inputs - mean[:, None, None]) / spread[:, None, None]
    blend = Blend(
        linear=torch.zeros(_N_SIGNALS),
        bias=truth.mean().logit(eps=1e-4),
        hidden=0.4 * torch.randn(_WIDTH, _N_SIGNALS, generator=generator),
        hidden_bias=0.4 * torch.randn(_WIDTH, generator=generator),
        output=torch.zeros(_WIDTH),
    )
    optimizer = torch.optim.Adam([each.requires_grad_() for each in blend], _RATE)
    for step in range(_N_STEPS):
        optimizer.param_groups[0]["lr"] = _RATE * (1 - step / _N_STEPS)
        rows = torch.randint(len(truth), (_BATCH_ROWS,), generator=generator)
        penalty = _PRIOR * (blend.output.square().sum() + blend.hidden.square().sum()) / len(truth)
        optimizer.zero_grad()
        (_loss(blend, inputs[:, rows], truth[rows]) + penalty).backward()
        optimizer.step()

    blend = Blend(*(each.detach() for each in blend))
    linear, hidden = blend.linear / spread, blend.hidden / spread  # so it takes raw signals
    raw = (
        linear,
        blend.bias - linear @ mean,
        hidden,
        blend.hidden_bias - hidden @ mean,
        blend.output,
    )
    return Blend(*(each.numpy() for each in raw)), float(_loss(blend, inputs, truth))


def _loss(blend: Blend, signals: Tensor, truth: Tensor) -> Tensor:
    logits = blend.logits(signals)
    return functional.binary_cross_entropy_with_logits(logits, truth, reduction="sum") / len(truth)
