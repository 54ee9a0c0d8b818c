"""Joins the shortlist, the weights and the blend, to give each row's candidates their logits.

It runs in NumPy. A row has few entries and few candidates, so torch's calls would cost more than
their arithmetic, and a GPU would gain nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit

from daskload.core.arrays import Array, chunks_of
from daskload.torch.nn.chosen_logits import logits_of_arrays
from daskload.torch.tagger.blend import Blend, signals_of
from daskload.torch.tagger.plan import N_CANDIDATES
from daskload.torch.tagger.shortlist import RowLists, Shortlist

_N_OWN_CANDIDATES = 16  # that the network adds, if it scores all labels
_MOST_SCORES = 2**24  # that are held at once then


class Weights(NamedTuple):
    """The trained networks, side by side as one."""

    hidden: Array
    hidden_bias: Array
    output: Array
    output_bias: Array
    has_activation: bool

    def embed(self, features: Any) -> Array:
        # With wider values, SciPy would widen all the weights too.
        hidden: Array = features.astype(np.float32, copy=False) @ self.hidden
        hidden += self.hidden_bias
        return hidden.clip(min=0) if self.has_activation else hidden

    def best_labels(self, hidden: Array, k: int) -> Array:
        """Scores all labels, and gives each row's best."""
        inputs, weight, bias = map(torch.from_numpy, (hidden, self.output, self.output_bias))
        spans = chunks_of(len(hidden), max(_MOST_SCORES // len(weight), 1))
        best = [torch.addmm(bias.T, inputs[span], weight.T).topk(k).indices for span in spans]
        return torch.cat(best).numpy()


@dataclass(frozen=True)
class Proposer:
    """What the training rows have taught."""

    shortlist: Shortlist
    weights: Weights
    label_logits: Array  # of each label's share of the training rows
    scores_all_labels: bool = False  # whether the network adds its own best to the candidates

    @property
    def width(self) -> int:
        return min(N_CANDIDATES, self.shortlist.n_labels)

    def propose(self, features: Any) -> tuple[Array, Array]:
        """Gives each row's candidates, and their signals."""
        weights, hidden, own = self.weights, self.weights.embed(features), None
        if self.scores_all_labels:
            best = weights.best_labels(hidden, _N_OWN_CANDIDATES)
            own = RowLists(np.arange(len(best) + 1) * best.shape[1], best.ravel())
        labels, affinities = self.shortlist.propose(
            RowLists.of(features), self.width, own, keeps_given=True
        )
        logits = logits_of_arrays(hidden, weights.output, weights.output_bias, labels)
        return labels, signals_of(logits, affinities, self.label_logits[labels])


class Scored(NamedTuple):
    """Each row's candidates and their probabilities, of shape (rows, width), from the best down."""

    labels: Array
    probabilities: Array


@dataclass(frozen=True)
class Scorer:
    """Adds what the held-out rows have taught."""

    proposer: Proposer
    blend: Blend
    thresholds: Array
    is_exclusive: bool = False  # whether each row has exactly one label, as classes do

    def score(self, features: Any) -> Scored:
        """Scores a SciPy matrix of rows that have been through the steps."""
        labels, signals = self.proposer.propose(features)
        logits = self.blend.logits(signals)
        order = np.arange(len(labels))[:, None], np.argsort(-logits, axis=1)
        probabilities = expit(logits[order])
        if self.is_exclusive:  # what is short of 1 belongs to the labels that are no candidates
            has_all = labels.shape[1] == len(self.thresholds)
            probabilities /= probabilities.sum(axis=1, keepdims=True).clip(1e-30 if has_all else 1)
        return Scored(labels[order], probabilities)

    def are_chosen(self, scored: Scored) -> Array:
        if self.is_exclusive:
            return np.broadcast_to(np.arange(scored.labels.shape[1]) == 0, scored.labels.shape)
        is_chosen: Array = scored.probabilities >= self.thresholds[scored.labels]
        return is_chosen
