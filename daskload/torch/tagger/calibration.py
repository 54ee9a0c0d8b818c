"""Fits a scorer's blend and thresholds, on rows that its network and shortlist have not seen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import daskload
from daskload.core.arrays import Array
from daskload.torch.nn.thresholds import ThresholdMetrics
from daskload.torch.tagger.blend import fit_blend
from daskload.torch.tagger.scorer import Proposer, Scorer
from daskload.torch.tagger.shortlist import RowLists

_GREATEST_LOGIT = 10  # that a threshold may be; all above it are certain alike
_MOST_MISSED = 0.05  # of the network's best true labels, which the shortlist may lack
_LEAST_POSITIVES = 100  # of a label that gets a threshold of its own


def calibrated(
    proposer: Proposer, held_out: Sequence[daskload.ScipyBatch], generator: torch.Generator
) -> tuple[Scorer, float]:
    """Gives the scorer, and its loss a row."""
    proposer = replace(proposer, scores_all_labels=_is_shortlist_poor(proposer, held_out[:2]))
    labels, signals = zip(*(proposer.propose(batch.features) for batch in held_out), strict=True)
    is_true = np.concatenate(list(map(_are_true, held_out, labels)))
    blend, loss = fit_blend(np.concatenate(signals, axis=1), is_true, generator)

    n_labels = proposer.shortlist.n_labels
    thresholds = np.full(n_labels, 0.5, np.float32)
    if is_true.any():
        metrics = ThresholdMetrics(n_labels, assume_logits=True)
        for batch, its_labels, its_signals in zip(held_out, labels, signals, strict=True):
            logits = blend.logits(its_signals).clip(max=_GREATEST_LOGIT)
            metrics.update(logits, yes_or_no(batch), candidates=its_labels)
        best = metrics.best_thresholds(_LEAST_POSITIVES, objective="micro_f1", across_ranks=False)
        thresholds = best.float().numpy()
    return Scorer(proposer, blend, thresholds), loss


def yes_or_no(batch: daskload.ScipyBatch) -> daskload.ScipyBatch:
    """Makes any positive value of a label a 1."""
    assert batch.labels is not None
    return replace(batch, labels=(batch.labels > 0).astype(np.float32))


def _is_shortlist_poor(proposer: Proposer, held_out: Sequence[daskload.ScipyBatch]) -> bool:
    """Tells whether it lacks true labels that the network ranks among its best five."""
    shortlist, weights = proposer.shortlist, proposer.weights
    if proposer.width == shortlist.n_labels:
        return False
    n_found = n_missed = 0
    for batch in held_out:
        best = weights.best_labels(weights.embed(batch.features), 5)
        proposed = shortlist.propose(RowLists.of(batch.features), proposer.width).labels
        is_true = _are_true(batch, best)
        n_found += int(is_true.sum())
        n_missed += int((is_true & (best[:, :, None] != proposed[:, None]).all(axis=2)).sum())
    return n_missed > _MOST_MISSED * n_found


def _are_true(batch: daskload.ScipyBatch, labels: Array) -> Array:
    truth: Any = batch.labels
    rows = np.repeat(np.arange(len(labels)), labels.shape[1])
    return np.reshape(truth[rows, labels.ravel()] > 0, labels.shape)
