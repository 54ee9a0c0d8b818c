"""F1, precision and recall at thresholds, and the thresholds that are best."""

import logging

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from daskload.stream.ranks import process_group
from daskload.support.arguments import whole_number
from daskload.support.arrays import Array, chunks_of
from daskload.torch.batch import SparseBatch
from daskload.torch.matrix import sent
from daskload.torch.nn.losses import label_matrix
from daskload.torch.nn.reducing import over_ranks

# The histogram's range of logits. Above it, float32 can hardly tell probabilities apart.
_LEAST_LOGIT, _GREATEST_LOGIT = -20, 12
_FEWEST_BINS, _MOST_BINS, _MOST_CELLS = 32, 1024, 2**23

logger = logging.getLogger("daskload")


class ThresholdMetrics:
    """Micro and macro F1, precision and recall, gathered a batch at a time.

    A label is predicted where its probability is at least its threshold. A macro score is the mean
    over all labels, in which 0 / 0 counts as 0, as in scikit-learn. Every total is an integer, so
    the result is the same however the rows are shared among batches and ranks.

    Args:
        n_labels: The number of labels.
        thresholds: A probability, or one for each label.

    Example:
        >>> metrics = daskload.torch.ThresholdMetrics(dataset.n_labels)
        >>> metrics.update(torch.tensor([[2.0, -2.0]] * 4), batch)  # always "cat"
        >>> metrics.compute()["micro_f1"]
        0.75
    """

    def __init__(self, n_labels: int, thresholds: Tensor | ArrayLike = 0.5) -> None:
        self._n_labels = whole_number("n_labels", n_labels, minimum=1)
        given = torch.as_tensor(thresholds, dtype=torch.float64, device="cpu").detach()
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
        # Both have a line for all rows, then one for the rows in which the label is positive.
        """Forget the batches that have been counted."""
        self._predicted = torch.zeros(2, self._n_labels, dtype=torch.int64, device="cpu")
        self._histogram = self._predicted.new_zeros(2, self._n_bins, self._n_labels)

    @torch.inference_mode()
    def update(self, logits: Tensor, labels: SparseBatch | Tensor) -> None:
        """Count one batch.

        Args:
            logits: A score for every label, from before the sigmoid.
            labels: The batch, or a tensor of its labels.
        """
        matrix = label_matrix(labels)
        if not logits.is_floating_point() or not (
            tuple(logits.shape) == matrix.shape == (len(logits), self._n_labels)
        ):
            raise ValueError(
                f"logits is {logits.dtype} of shape {tuple(logits.shape)}, and the labels have "
                f"{matrix.shape}. Give floats, and both the shape (rows, {self._n_labels})."
            )
        if self._histogram.device != logits.device:
            self._thresholds, self._predicted, self._histogram = (
                sent(t, logits.device) for t in (self._thresholds, self._predicted, self._histogram)
            )
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        is_predicted = logits.sigmoid() >= self._thresholds.to(logits.dtype)
        bins_a_unit = self._n_bins // (_GREATEST_LOGIT - _LEAST_LOGIT)
        bins = (logits * bins_a_unit).floor_().sub_(_LEAST_LOGIT * bins_a_unit)
        bins = bins.nan_to_num_(0).clamp_(0, self._n_bins - 1).long()
        self._predicted[0] += is_predicted.sum(0)
        self._histogram[0].scatter_add_(0, bins, bins.new_ones(1).expand_as(bins))
        rows, columns, is_positive = matrix.rows(), matrix.indices.long(), matrix.values > 0
        self._predicted[1].index_add_(
            0, columns, (is_predicted[rows, columns] & is_positive).long()
        )
        cells = bins[rows, columns] * self._n_labels + columns
        self._histogram[1].view(-1).index_add_(0, cells, is_positive.long())

    def compute(self, *, across_ranks: bool = True) -> dict[str, float]:
        """A dict with keys like "micro_f1", "macro_precision" and "macro_recall", from 0 to 1.

        Args:
            across_ranks: In a process group, give the result over all ranks' rows. Every rank must
                then call this. Pass False to evaluate on one rank alone.
        """
        self._warn_of_probabilities()
        counts = torch.cat([self._predicted, self._histogram[1].sum(0, keepdim=True)])
        by_label, results = _total(counts, "compute", across_ranks), {}
        for mean, (predicted, hits, positives) in (("micro", by_label.sum(1)), ("macro", by_label)):
            results[f"{mean}_f1"] = _f1(predicted, hits, positives).mean()
            results[f"{mean}_precision"] = (hits / np.maximum(predicted, 1)).mean()
            results[f"{mean}_recall"] = (hits / np.maximum(positives, 1)).mean()
        return {name: float(value) for name, value in results.items()}

    def best_thresholds(self, min_positives: int = 10, *, across_ranks: bool = True) -> Tensor:
        """The probability at which each label has its best F1, as float32 on the CPU.

        `across_ranks` is as in `compute`.

        Args:
            min_positives: A label with fewer positive rows gets the threshold that is best for all
                labels together, by micro F1.
        """
        least = max(whole_number("min_positives", min_positives, minimum=0), 1)
        histogram = _total(self._histogram, "best_thresholds", across_ranks)
        if not histogram[1, 1:].any():
            raise ValueError(
                f"No positive label has been seen with a logit above {_LEAST_LOGIT}. Call update "
                "with some first; if the logits are NaN, training has diverged."
            )
        self._warn_of_probabilities()
        at_the_top, positives_there = histogram[:, -1].sum(1)
        if at_the_top - positives_there > positives_there / 10:
            logger.warning(
                "Many negatives have logits above %d, where no threshold can part them from the "
                "positives. Scale the logits down.",
                _GREATEST_LOGIT,
            )
        chunks = chunks_of(self._n_labels, 2**20 // self._n_bins)
        own = np.concatenate([_best_bins(histogram[..., chunk]) for chunk in chunks])
        common = _best_bins(histogram.sum(2, keepdims=True))
        bins = np.where(histogram[1].sum(0) >= least, own, common)
        logits = _LEAST_LOGIT + bins * (_GREATEST_LOGIT - _LEAST_LOGIT) / self._n_bins
        return torch.from_numpy(logits.astype(np.float32)).sigmoid()

    def _warn_of_probabilities(self) -> None:
        bins_a_unit = self._n_bins // (_GREATEST_LOGIT - _LEAST_LOGIT)
        by_bin, zero = self._histogram[0].sum(1), -_LEAST_LOGIT * bins_a_unit
        if by_bin[zero : zero + bins_a_unit + 1].sum() == by_bin.sum() >= 100:
            logger.warning(
                "Every score given to ThresholdMetrics lies from 0 to 1. If they are "
                "probabilities, pass the logits instead, from before the sigmoid."
            )


def _total(own: Tensor, method: str, across_ranks: bool) -> Array:
    is_shared = across_ranks and process_group()
    return (over_ranks(own, f"ThresholdMetrics.{method}") if is_shared else own.cpu()).numpy()


def _f1(predicted: Array, hits: Array, positives: Array) -> Array:
    return np.asarray(2 * hits / np.maximum(predicted + positives, 1))


def _best_bins(histogram: Array) -> Array:
    """The first bin to predict, for each column. Bin 0 never is, as it holds the NaNs."""
    predicted, hits = np.cumsum(histogram[:, :0:-1], axis=1)[:, ::-1]
    first = _f1(predicted, hits, histogram[1].sum(0)).argmax(0)
    # Of the edges that predict the same rows, the middle one is furthest from a mistake.
    n_alike = (predicted == np.take_along_axis(predicted, first[None], 0)).sum(0)
    return np.asarray(1 + first + (n_alike - 1) // 2)
