"""Chooses a tagger's steps and sizes from its data, and refuses what it could not train on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import daskload
from daskload import steps
from daskload.core.arrays import readable_bytes
from daskload.core.system import available_memory
from daskload.torch.tagger.ranks import Rank, n_local_ranks

N_CANDIDATES = 64  # of a row
N_SAMPLED = 256  # labels, in each step. Up to this many are all scored.

_HIDDEN, _MOST_FEATURES = 128, 2**20
_MOST_DENSITY = 0.25  # above which the features are measurements, and not words
_MOST_PAIRS = 2**25  # in the shortlist
_PAIRS_A_ROW = 4096  # which the shortlist may have to add up
_SECOND_NETWORK_BELOW = 2_000_000, 2**25  # rows and weights. More rows need none.
_WELL_SAMPLED = 16 * N_SAMPLED  # labels, of which millions of rows meet the hard ones by chance
_FEW_ROWS = 50_000
_OTHER_BYTES = 2**30  # torch, the loader, and the held-out rows


@dataclass(frozen=True)
class Plan:
    """What was chosen. A model's file holds it."""

    hidden: int
    n_networks: int
    is_sparse: bool  # if not, the hidden layer has an activation
    input_scale: float
    dropout: float
    labels_a_feature: int  # in the shortlist
    trains_on_shortlist: bool  # or else on a sample of the labels alone
    batch_size: int  # over all ranks
    epochs: int


def require_trainable(dataset: daskload.Dataset) -> None:
    if not dataset.n_labels:
        raise daskload.InputError(
            f"{dataset.url} has no labels, so there is nothing to learn. Convert it with "
            "label_columns= or labels=, which on the command line are --label-columns and --labels."
        )
    if not dataset.n_features or not len(dataset):
        lacking = "rows" if dataset.n_features else "features"
        raise daskload.InputError(
            f"{dataset.url} has no {lacking}. Check the source, and the columns= that converted it."
        )


def require_values(dataset: daskload.Dataset, stats: daskload.Stats) -> None:
    if stats.n_non_finite:
        column = int(stats.feature_non_finite.argmax())
        name = dataset.feature_names[column] if dataset.feature_names else column
        raise daskload.InputError(
            f"{dataset.url} has {stats.n_non_finite:,} value(s) that are NaN or infinite, most of "
            f"them in the feature {name!r}. Correct them, or convert their column with a 'fill'."
        )
    if stats.n_unlabelled_rows == stats.n_rows or stats.n_empty_rows == stats.n_rows:
        lacking = "a feature" if stats.n_empty_rows == stats.n_rows else "a label"
        raise daskload.InputError(
            f"No row of {dataset.url} has {lacking}, so there is nothing to learn. Check the "
            "columns that it was converted from."
        )


def recipe_for(stats: daskload.Stats, sample: Any, max_features: int | None) -> list[steps.Step]:
    """Chooses the steps that bring the features to one scale. `sample` has some of their rows."""
    is_small = stats.feature_counts.max() < 20
    choice = steps.SelectFeatures(
        min_count=1 if is_small else 2, top_k=max_features or _MOST_FEATURES
    )
    if not _is_sparse(stats):
        return [choice, steps.VarianceScale()]
    values = sample.data
    if stats.feature_min.min() >= 0 and (values == np.floor(values)).all():
        return [choice, steps.Tfidf(sublinear_tf=True)]
    sizes = np.maximum(stats.feature_max, -stats.feature_min)[stats.feature_counts > 0]
    has_units = sizes.max() > 100 * np.median(sizes)  # as prices among flags have
    return [choice, *([steps.MaxAbsScale()] if has_units else []), steps.Normalize()]


def plan_for(
    stats: daskload.Stats, sample: Any, n_labels: int, hidden: int | None, epochs: int | None
) -> Plan:
    """`sample` has some rows' features, after the steps."""
    n_rows, n_features = stats.n_rows, sample.shape[1]
    hidden = hidden or _HIDDEN
    most_rows, most_weights = _SECOND_NETWORK_BELOW
    has_two = n_rows < most_rows and (n_features + n_labels) * hidden < most_weights
    entries_a_row = max(sample.nnz / sample.shape[0], 1)
    length = min(_PAIRS_A_ROW / entries_a_row, _MOST_PAIRS / n_features)
    mean_square = float(np.square(sample.data, dtype=np.float64).sum()) / sample.shape[0]
    return Plan(
        hidden=hidden,
        n_networks=2 if has_two else 1,
        is_sparse=_is_sparse(stats),
        input_scale=4 / np.sqrt(mean_square or 1).item(),
        dropout=0.5 if n_rows < _FEW_ROWS else 0.2,
        labels_a_feature=int(np.clip(length, 16, 384)),
        trains_on_shortlist=n_labels > (N_SAMPLED if n_rows < most_rows else _WELL_SAMPLED),
        batch_size=int(2 ** np.clip(np.round(np.log2(n_rows / 500)), 6, 12)),
        epochs=epochs or int(np.clip(round(2 * (600_000 / n_rows) ** 0.3), 1, 16)),
    )


def require_memory(plan: Plan, n_features: int, n_labels: int, rank: Rank) -> None:
    """Training holds each weight, and the optimizer's two averages of it."""
    weights = 4 * plan.n_networks * (n_features + n_labels) * plan.hidden
    others = 8 * n_features * min(plan.labels_a_feature, n_labels) + _OTHER_BYTES
    needs = {"this machine": (n_local_ranks() * (3 * weights + others), available_memory())}
    if rank.device.type == "cuda":
        copies = 3 if rank.world_size == 1 else 5  # between GPUs, gradients travel dense
        needs["the GPU"] = copies * weights + _OTHER_BYTES, torch.cuda.mem_get_info(rank.device)[0]
    for where, (needed, at_hand) in needs.items():
        if needed > at_hand:
            raise daskload.InputError(
                f"Training on {n_features:,} features and {n_labels:,} labels with {plan.hidden:,} "
                f"hidden units takes about {readable_bytes(needed)}, and {where} has "
                f"{readable_bytes(at_hand)}. Pass a smaller hidden= or max_features=; or use a "
                "machine with more."
            )


def _is_sparse(stats: daskload.Stats) -> bool:
    counts = stats.feature_counts
    return bool(counts.sum() < _MOST_DENSITY * stats.n_rows * np.count_nonzero(counts))
