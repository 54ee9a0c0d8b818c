"""Computes F1, precision and recall at thresholds, and finds the thresholds that are best."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from daskload.core.arguments import flag, whole_number
from daskload.core.arrays import Array, chunks_of
from daskload.loading.options import process_group
from daskload.torch.matrix import sent
from daskload.torch.nn.inputs import (
    Labels,
    label_matrix,
    missed_labels,
    on_one_device,
    require,
    scored_rows,
    tensor_of,
)
from daskload.torch.nn.reducing import joined_over_ranks, over_ranks

# The histogram's range of logits. Above it, float32 can hardly tell probabilities apart.
_LEAST_LOGIT, _GREATEST_LOGIT = -20, 12
_FEWEST_BINS, _MOST_BINS, _MOST_CELLS = 32, 1024, 2**23
_SOFT_LABELS = (
    "ThresholdMetrics needs labels that are yes or no, and some here lie between 0 and 1, or are "
    "NaN. Say where yes begins, as in batch.dense_labels() >= 0.5."
)

# What a threshold is worth to a label, from its rows that are predicted, hit and positive.
Worth = Callable[[Array, Array, Array], Array]


class ThresholdMetrics:
    """Micro and macro F1, precision and recall, gathered a batch at a time.

    A label is predicted where its probability is at least its threshold. A macro score is the mean
    over all labels, in which 0 / 0 counts as 0, as in scikit-learn. Every total is an integer, so
    the result is the same however the rows are shared among batches and ranks.

    A batch's true labels that have no column, such as those that `DropRareLabels` took, count as
    missed: each is a false negative, and each distinct one is a label whose scores are 0.

    Args:
        n_labels: The number of labels.
        thresholds: A probability, or one for each label.
        assume_logits: Take the scores for logits even if all of them lie from 0 to 1. By default
            those are refused, since they look like probabilities.

    Example:
        >>> metrics = daskload.torch.ThresholdMetrics(dataset.n_labels)
        >>> metrics.update(torch.tensor([[2.0, -2.0]] * 4), batch)  # always "cat"
        >>> metrics.compute()["micro_f1"]
        0.75
    """

    def __init__(
        self, n_labels: int, thresholds: Tensor | ArrayLike = 0.5, *, assume_logits: bool = False
    ) -> None:
        self._n_labels = whole_number("n_labels", n_labels, minimum=1)
        self._assumes_logits = flag("assume_logits", assume_logits)
        given = tensor_of(thresholds, "thresholds").detach().to("cpu", torch.float64)
        if given.shape not in ((), (n_labels,)) or not ((given >= 0) & (given <= 1)).all():
            raise ValueError(
                f"thresholds is a probability from 0 to 1, or one for each of the {n_labels} "
                f"labels; not {thresholds!r:.80}. sigmoid() makes one of a logit."
            )
        self._thresholds = given.expand(n_labels).clone()
        affordable = max(_MOST_CELLS // n_labels, _FEWEST_BINS)
        self._n_bins = min(1 << affordable.bit_length() - 1, _MOST_BINS)
        self.reset()

    def reset(self) -> None:
        """Forget the batches that have been counted."""
        # Both have a line for all rows, then one for the rows in which the label is positive.
        self._predicted = torch.zeros(2, self._n_labels, dtype=torch.int64, device="cpu")
        self._histogram = self._predicted.new_zeros(2, self._n_bins, self._n_labels)
        # The batches with a score above 0, and those with one that no probability could be.
        self._signs = self._predicted.new_zeros(2)
        self._missed = Counter[int]()  # the positive rows of each label that has no column

    @torch.inference_mode()
    def update(
        self,
        logits: Tensor | ArrayLike,
        labels: Labels,
        *,
        candidates: Tensor | ArrayLike | None = None,
    ) -> None:
        """Count one batch.

        Args:
            logits: A score for every label, from before the sigmoid, as a tensor or a NumPy array.
            labels: The batch, or its labels as a tensor, a NumPy array or a SciPy matrix. A value
                of 1 or more is a yes, and one between 0 and 1 is refused.
            candidates: If only some labels were scored, their ids, in the shape of `logits`. They
                are distinct in each row. No other label is ever predicted.
        """
        logits, matrix = on_one_device(tensor_of(logits, "logits"), label_matrix(labels))
        shape = matrix.shape[0], self._n_labels
        if candidates is not None:
            candidates = sent(tensor_of(candidates, "candidates").long(), logits.device)
            if (
                candidates.ndim != 2
                or not len(candidates) == shape[0]
                or candidates.shape != logits.shape
            ):
                raise ValueError(f"candidates and logits both need the shape ({shape[0]}, k).")
            require((candidates >= 0) & (candidates < self._n_labels), "A candidate is no label.")
        is_whole = candidates is not None or tuple(logits.shape) == shape
        if not (logits.is_floating_point() and is_whole and matrix.shape == shape):
            raise ValueError(
                f"logits is {logits.dtype} of shape {tuple(logits.shape)}, and the labels have "
                f"{matrix.shape}. Give floats, and both the shape (rows, {self._n_labels})."
            )
        require((matrix.values <= 0) | (matrix.values >= 1), _SOFT_LABELS)
        if self._histogram.device != logits.device:
            kept = self._thresholds, self._predicted, self._histogram, self._signs
            moved = (sent(tensor, logits.device) for tensor in kept)
            self._thresholds, self._predicted, self._histogram, self._signs = moved
        self._signs += torch.stack([(logits > 0).any(), (logits < 0).any() | (logits > 1).any()])
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        thresholds = self._thresholds if candidates is None else self._thresholds[candidates]
        is_predicted = logits.sigmoid() >= thresholds.to(logits.dtype)
        bins_a_unit = self._n_bins // (_GREATEST_LOGIT - _LEAST_LOGIT)
        bins = (logits * bins_a_unit).floor_().sub_(_LEAST_LOGIT * bins_a_unit)
        bins = bins.nan_to_num_(0).clamp_(0, self._n_bins - 1).long()
        missed = missed_labels(labels, len(logits))
        is_scored = scored_rows(missed, len(logits), logits.device)[:, None]
        rows, columns, is_positive = matrix.rows(), matrix.indices.long(), matrix.values > 0
        is_predicted &= is_scored.bool()
        if candidates is None:
            self._predicted[0] += is_predicted.sum(0)
            self._histogram[0].scatter_add_(0, bins, is_scored.expand_as(bins))
            is_hit, true_bins = is_predicted[rows, columns], bins[rows, columns]
        else:
            self._predicted[0].index_add_(0, candidates.ravel(), is_predicted.long().ravel())
            cells = (bins * self._n_labels + candidates).ravel()
            self._histogram[0].view(-1).index_add_(0, cells, is_scored.expand_as(bins).ravel())
            is_it = candidates[rows] == columns[:, None]  # a label that was not scored gets bin 0
            is_hit, true_bins = (is_predicted[rows] & is_it).any(1), (bins[rows] * is_it).sum(1)
        self._predicted[1].index_add_(0, columns, (is_hit & is_positive).long())
        cells = true_bins * self._n_labels + columns
        self._histogram[1].view(-1).index_add_(0, cells, is_positive.long())
        if missed is not None:
            self._missed.update(missed.indices[missed.values > 0].tolist())

    def compute(self, *, across_ranks: bool = True) -> dict[str, float]:
        """A dict with keys like "micro_f1", "macro_precision" and "macro_recall", from 0 to 1.

        Args:
            across_ranks: In a process group, give the result over all ranks' rows. Every rank must
                then call this. Pass False to evaluate on one rank alone.
        """
        self._refuse_probabilities("compute", across_ranks)
        counts = torch.cat([self._predicted, self._histogram[1].sum(0, keepdim=True)])
        by_label = _total(counts, "compute", across_ranks)
        missed = self._missed_positives("compute", across_ranks)
        never = np.zeros_like(missed)  # neither predicted nor hit
        by_label = np.hstack([by_label, np.stack([never, never, missed])])
        results = {}
        for mean, (predicted, hits, positives) in (("micro", by_label.sum(1)), ("macro", by_label)):
            results[f"{mean}_f1"] = _f1(predicted, hits, positives).mean()
            results[f"{mean}_precision"] = (hits / np.maximum(predicted, 1)).mean()
            results[f"{mean}_recall"] = (hits / np.maximum(positives, 1)).mean()
        return {name: float(value) for name, value in results.items()}

    def best_thresholds(
        self,
        min_positives: int = 10,
        *,
        objective: Literal["macro_f1", "micro_f1"] = "macro_f1",
        across_ranks: bool = True,
    ) -> Tensor:
        """Find the thresholds with the best score on the counted rows, as float32 on the CPU.

        `across_ranks` is as in `compute`.

        Args:
            min_positives: Labels with fewer positive rows share one threshold.
            objective: The score to make as high as it can be. "macro_f1" gives each label its own
                best F1, which favours rare labels. "micro_f1" pools the predictions of all labels.
        """
        least = max(whole_number("min_positives", min_positives, minimum=0), 1)
        if objective not in ("macro_f1", "micro_f1"):
            raise ValueError(f'objective must be "macro_f1" or "micro_f1", not {objective!r}.')
        self._refuse_probabilities("best_thresholds", across_ranks)
        histogram = _total(self._histogram, "best_thresholds", across_ranks)
        n_missed = int(self._missed_positives("best_thresholds", across_ranks).sum())
        _check_range(histogram, n_missed)
        positives = histogram[1].sum(0)
        is_rare = positives < least
        if objective == "macro_f1":
            # Without a positive row, every threshold gives the rare labels an F1 of 0.
            voters = is_rare if positives[is_rare].any() else ~is_rare
            bins = _best_bins(histogram, is_rare, voters, _f1)
        else:
            bins = _best_bins_for_micro_f1(histogram, is_rare, n_missed)
        logits = _LEAST_LOGIT + bins * (_GREATEST_LOGIT - _LEAST_LOGIT) / self._n_bins
        return torch.from_numpy(logits.astype(np.float32)).sigmoid()

    def _missed_positives(self, method: str, across_ranks: bool) -> Array:
        """Counts the positive rows of each distinct label that has no column."""
        pairs = np.array(list(self._missed.items()), np.int64).reshape(-1)
        if across_ranks and process_group():
            own = torch.from_numpy(pairs).to(self._histogram.device)
            pairs = joined_over_ranks(own, f"ThresholdMetrics.{method}").numpy()
        labels, counts = pairs.reshape(-1, 2).T
        _, places = np.unique(labels, return_inverse=True)  # several ranks may have seen one
        return np.bincount(places, counts).astype(np.int64)

    def _refuse_probabilities(self, method: str, across_ranks: bool) -> None:
        # Scores that are all 0 are the logits of a model that starts from zeros.
        n_above_zero, n_outside = _total(self._signs, method, across_ranks)
        if n_above_zero and not n_outside and not self._assumes_logits:
            raise ValueError(
                "Every score given to ThresholdMetrics lies from 0 to 1, as probabilities do, but "
                "it takes logits. Pass the scores from before the sigmoid, or torch.logit() of the "
                "probabilities. If they are logits, make it with assume_logits=True."
            )


def _total(own: Tensor, method: str, across_ranks: bool) -> Array:
    if across_ranks and process_group():
        return over_ranks(own, f"ThresholdMetrics.{method}").numpy()
    return own.cpu().numpy()


def _f1(predicted: Array, hits: Array, positives: Array) -> Array:
    return np.asarray(2 * hits / np.maximum(predicted + positives, 1))


def _check_range(histogram: Array, n_missed: int) -> None:
    """Refuses logits whose best threshold lies outside the histogram."""
    pooled = histogram.sum(2, keepdims=True)
    if not pooled[1, 1:].any():
        raise ValueError(
            f"No positive label has been seen with a logit above {_LEAST_LOGIT}. Call update "
            "with some first; if the logits are NaN, training has diverged."
        )
    predicted, hits = _from_each_bin(pooled)
    scores = _f1(predicted, hits, pooled[1].sum() + n_missed)
    n_wrong_at_the_top = predicted[-1, 0] - hits[-1, 0]
    if scores[-1, 0] == scores.max() and n_wrong_at_the_top > hits[-1, 0] / 10:
        raise ValueError(
            f"The best threshold may lie above the logit {_GREATEST_LOGIT}, where probabilities "
            "are too near 1 to tell apart. Divide the logits by a constant, such as 10, both here "
            "and where the thresholds are used."
        )


def _from_each_bin(histogram: Array) -> Array:
    """Counts the rows from each bin up, starting at bin 1. Bin 0 holds the NaNs."""
    return np.cumsum(histogram[:, :0:-1], axis=1)[:, ::-1]


def _best_bins(histogram: Array, is_rare: Array, voters: Array, worth: Worth) -> Array:
    """Chooses each label's first bin to predict, for the highest sum of `worth` over the labels.

    The rare labels share one bin, which is the best for the `voters` together.
    """
    _, n_bins, n_labels = histogram.shape
    positives = histogram[1].sum(0)
    own = np.empty(n_labels, np.int64)
    shared = np.zeros((n_bins - 1, 1))
    for chunk in chunks_of(n_labels, 2**20 // n_bins):
        predicted, hits = _from_each_bin(histogram[..., chunk])
        by_bin = worth(predicted, hits, positives[chunk])
        own[chunk] = _middle_of_the_best(by_bin)
        shared += by_bin[:, voters[chunk]].sum(1, keepdims=True)
    return 1 + np.where(is_rare, _middle_of_the_best(shared), own)


def _middle_of_the_best(by_bin: Array) -> Array:
    """Finds each column's first run of best bins. Its middle is furthest from a mistake."""
    is_best = by_bin == by_bin.max(0)
    first = is_best.argmax(0)
    is_before = np.arange(len(by_bin))[:, None] < first
    end = np.logical_and.accumulate(is_best | is_before).sum(0)
    return np.asarray((first + end - 1) // 2)


def _best_bins_for_micro_f1(histogram: Array, is_rare: Array, n_missed: int) -> Array:
    """Maximises micro F1 by Dinkelbach's method, which takes a few rounds.

    Thresholds beat a score F exactly if their 2 * hits - F * predicted exceeds F * positives. That
    is a sum over the labels, so each label can choose for itself. The result gives the next F.
    """
    score = 0.0
    while True:
        bins = _best_bins(histogram, is_rare, is_rare, partial(_surplus, score))
        is_predicted = np.arange(histogram.shape[1])[:, None] >= bins
        predicted, hits = histogram.sum((1, 2), where=is_predicted)
        reached = float(_f1(predicted, hits, histogram[1].sum() + n_missed))
        if reached <= score:
            return bins
        score = reached


def _surplus(score: float, predicted: Array, hits: Array, positives: Array) -> Array:
    return np.asarray(2 * hits - score * predicted)
