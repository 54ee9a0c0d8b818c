"""Joins the shortlist, the networks and the blend, to give each row's candidates their logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import daskload
from daskload.torch.batch import SparseBatch
from daskload.torch.nn.thresholds import ThresholdMetrics
from daskload.torch.tagger.blend import Blend, signals_of
from daskload.torch.tagger.network import Network
from daskload.torch.tagger.plan import N_CANDIDATES, Plan
from daskload.torch.tagger.shortlist import Entries, Shortlist

GREATEST_LOGIT = 10  # that is compared with a threshold; all above it are certain alike
_N_OWN_CANDIDATES = 16  # that the network adds, if it scores all labels
_MOST_MISSED = 0.05  # of the network's best true labels, which the shortlist may lack
_LEAST_POSITIVES = 100  # of a label that gets a threshold of its own


class Scored(NamedTuple):
    """Each row's candidates and their logits, of shape (rows, width), from the best down."""

    labels: Tensor
    logits: Tensor


class Scorer(nn.Module):
    """Its networks may be on any device. The shortlist, the blend and its results are on the CPU."""

    label_logits: Tensor  # of each label's share of the training rows
    thresholds: Tensor
    scores_all_labels: Tensor  # whether the networks add their own best to the candidates

    def __init__(self, plan: Plan, shortlist: Shortlist) -> None:
        super().__init__()
        self.plan, self.shortlist = plan, shortlist
        n_features, n_labels = len(shortlist.offsets) - 1, shortlist.n_labels
        self.networks = nn.ModuleList(
            Network(plan, n_features, n_labels) for _ in range(plan.n_networks)
        )
        self.blend = Blend()
        self.register_buffer("label_logits", torch.zeros(n_labels))
        self.register_buffer("thresholds", torch.full((n_labels,), 0.5))
        self.register_buffer("scores_all_labels", torch.tensor(False))

    @property
    def width(self) -> int:
        return min(N_CANDIDATES, self.shortlist.n_labels)

    @torch.inference_mode()
    def forward(self, features: Any) -> Scored:
        """Scores a SciPy matrix of rows that have been through the steps."""
        labels, signals = self._candidates(features)
        logits, order = self.blend(signals).sort(dim=1, descending=True, stable=True)
        return Scored(labels.gather(1, order), logits)

    def calibrate(
        self, held_out: Sequence[daskload.ScipyBatch], generator: torch.Generator
    ) -> float:
        """Fits all but the networks and the shortlist, on rows that those have not seen.

        Returns the blend's loss a row.
        """
        with torch.no_grad():
            self.scores_all_labels.fill_(self._is_shortlist_poor(held_out[:2]))
            labels, signals = zip(
                *(self._candidates(batch.features) for batch in held_out), strict=True
            )
        is_true = torch.cat(list(map(_are_true, held_out, labels)))
        loss = self.blend.fit(torch.cat(signals), is_true, generator)
        if is_true.any():
            metrics = ThresholdMetrics(len(self.thresholds), assume_logits=True)
            for batch in held_out:
                count_decisions(metrics, self(batch.features), batch)
            best = metrics.best_thresholds(
                _LEAST_POSITIVES, objective="micro_f1", across_ranks=False
            )
            self.thresholds.copy_(best)
        return loss

    def _candidates(self, features: Any) -> tuple[Tensor, Tensor]:
        """Gives each row's candidates, and the signals of each."""
        networks: list[Any] = list(self.networks)
        hidden = self._embedded(features)
        own = None
        if self.scores_all_labels:
            best = networks[0].output.topk(hidden[0], _N_OWN_CANDIDATES)[1].cpu().numpy()
            own = Entries(np.arange(len(best) + 1) * best.shape[1], best.ravel())
        entries = Entries(features.indptr, features.indices, features.data)
        found = self.shortlist.propose(entries, self.width, own, keeps_given=True)
        labels, affinities = map(torch.from_numpy, found)
        there = labels.to(hidden[0].device)
        each = [
            network.output.logits(its, there) for network, its in zip(networks, hidden, strict=True)
        ]
        logits = (sum(each[1:], each[0]) / len(each)).cpu()
        return labels, signals_of(logits, affinities, self.label_logits[labels])

    def _embedded(self, features: Any) -> list[Tensor]:
        networks: list[Any] = list(self.networks)
        batch = SparseBatch.from_scipy(features).to(networks[0].hidden.weight.device)
        return [network.embed(batch) for network in networks]

    def _is_shortlist_poor(self, held_out: Sequence[daskload.ScipyBatch]) -> bool:
        """Tells whether it lacks true labels that the network ranks among its best five."""
        if self.width == self.shortlist.n_labels:
            return False
        network: Any = self.networks[0]
        n_found = n_missed = 0
        for batch in held_out:
            features = batch.features
            best = network.output.topk(self._embedded(features)[0], 5)[1].cpu()
            entries = Entries(features.indptr, features.indices, features.data)
            proposed = torch.from_numpy(self.shortlist.propose(entries, self.width).labels)
            is_true = _are_true(batch, best)
            n_found += int(is_true.sum())
            n_missed += int((is_true & (best[:, :, None] != proposed[:, None]).all(dim=2)).sum())
        return n_missed > _MOST_MISSED * n_found


def count_decisions(metrics: ThresholdMetrics, scored: Scored, batch: daskload.ScipyBatch) -> None:
    """Counts a batch, in which any positive value of a label is a yes."""
    assert batch.labels is not None
    values = batch.labels.data
    batch.labels.data = (values > 0).astype(values.dtype)  # the matrix knows its missed labels
    metrics.update(scored.logits.clamp(max=GREATEST_LOGIT), batch, candidates=scored.labels)
    batch.labels.data = values


def _are_true(batch: daskload.ScipyBatch, labels: Tensor) -> Tensor:
    truth: Any = batch.labels
    rows = np.repeat(np.arange(len(labels)), labels.shape[1])
    return torch.from_numpy(truth[rows, labels.numpy().ravel()] > 0).view(labels.shape)
