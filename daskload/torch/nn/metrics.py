"""Computes ranking metrics for multi-label data, a batch at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from daskload.core.arguments import whole_number
from daskload.core.arrays import Array
from daskload.loading.options import process_group
from daskload.torch.matrix import CsrTensors, sent
from daskload.torch.nn.inputs import (
    Labels,
    label_matrix,
    missed_labels,
    on_one_device,
    require,
    tensor_of,
)
from daskload.torch.nn.reducing import over_ranks

# What is summed over the rows, at each k. The last two make the propensity-scored precision.
_SUMS = "rows", "hits", "recall", "ndcg", "won", "possible"
_DIGIT = 2**26  # a sum is held in fixed point, as whole units and two digits of this base
_NOT_FINITE = "Some labels are NaN or infinite. Leave out their rows."
_TWO_FORMS = (
    "predictions are either float scores of shape (rows, n_labels), or integer label ids of shape "
    "(rows, k), from the best down"
)


def label_propensities(
    label_counts: ArrayLike, n_rows: int, *, a: float = 0.55, b: float = 1.5
) -> Array:
    """For each label, the chance that it was recorded when it was true, for `RankingMetrics`.

    This is the model of Jain, Prabhu and Varma, in which rare labels are missed more often.

    Args:
        label_counts: For each label, the training rows that have it: `Stats.label_counts`.
        n_rows: The number of training rows.
        a: The model's exponent.
        b: What the model adds to each count. Use the same `a` and `b` as the work you compare with.
    """
    scale = (np.log(n_rows) - 1) * (b + 1) ** a
    return np.asarray(1 / (1 + scale * (np.asarray(label_counts, float) + b) ** -a))


class RankingMetrics:
    """Precision, recall and nDCG at each k, and propensity-scored precision if given propensities.

    Each is a mean over all rows; a row without labels scores 0. A label is right where its value is
    positive, and nDCG takes that value as its gain, as scikit-learn does. Tied scores give the mean
    over all their orders. Propensity-scored precision is relative to the best that any ranking
    could reach. Every total is an integer, so the result does not depend on how the rows are shared
    among batches and ranks.

    A batch's true labels that have no column, such as those that `DropRareLabels` took, count as
    missed. Each is taken to be as rare as the rarest label that has a propensity.

    Args:
        ks: The numbers of best labels to score.
        propensities: What `label_propensities` returned, or None.

    Example:
        >>> metrics = daskload.torch.RankingMetrics([1])
        >>> metrics.update(torch.tensor([[0.9, 0.1]] * 4), batch)  # always "cat"
        >>> metrics.compute()["precision@1"]
        0.75
    """

    def __init__(
        self, ks: Sequence[int] = (1, 3, 5), propensities: ArrayLike | None = None
    ) -> None:
        self._ks = [whole_number("k", k, minimum=1) for k in ks]
        self._depth = max(self._ks)
        self._rarities = None  # the inverse propensities
        if propensities is not None:
            given = tensor_of(propensities, "propensities").to("cpu", torch.float64)
            if not (given > 0).all():
                raise ValueError("propensities must all be above 0.")
            self._rarities = 1 / given
        self.reset()

    def reset(self) -> None:
        """Forget the batches that have been counted."""
        self._totals = torch.zeros(3, len(_SUMS), len(self._ks), dtype=torch.int64, device="cpu")

    @torch.no_grad()
    def update(self, predictions: Tensor | ArrayLike, labels: Labels) -> None:
        """Count one batch.

        Args:
            predictions: Floats, which are a score for every label; or integers, which are label ids
                from the best down. They are a tensor or a NumPy array. Pad a short list of ids by
                repeating one.
            labels: The batch, or its labels as a tensor, a NumPy array or a SciPy matrix.
        """
        predictions = tensor_of(predictions, "predictions")
        if not predictions.is_floating_point() and predictions.dtype != torch.bool:
            predictions = predictions.long()
        predictions, matrix = on_one_device(predictions, label_matrix(labels))
        if predictions.is_mps:  # Apple's GPUs have no float64
            predictions, matrix = predictions.cpu(), matrix.with_arrays(Tensor.cpu)
        _check_form(predictions, matrix.shape)
        if predictions.shape[1] < min(self._depth, matrix.n_columns):
            raise ValueError(
                f"Each row needs its {self._depth} best labels, not {predictions.shape[1]}."
            )
        if self._rarities is not None and len(self._rarities) != matrix.n_columns:
            raise ValueError(
                f"There are {len(self._rarities)} propensities, for {matrix.n_columns} labels."
            )
        require(matrix.values.isfinite(), _NOT_FINITE)
        missed = missed_labels(labels, len(predictions))
        if missed is not None:
            require(missed.values.isfinite(), _NOT_FINITE)
            _, missed = on_one_device(predictions, missed)
        by_row = self._by_row(predictions, matrix, missed)
        self._totals = sent(self._totals, by_row.device) + _in_fixed_point(by_row).sum(1)

    def compute(self, *, across_ranks: bool = True) -> dict[str, float]:
        """A dict with keys like "precision@1", "recall@3", "ndcg@5" and "psp@1", from 0 to 1.

        Args:
            across_ranks: In a process group, give the result over all ranks' rows. Every rank must
                then call this. Pass False to evaluate on one rank alone.
        """
        totals = self._totals
        if across_ranks and process_group():
            totals = over_ranks(totals, "RankingMetrics.compute")
        units, high, low = totals.cpu().numpy()
        sums = units + (high + low / _DIGIT) / _DIGIT
        results = {}
        for k, (n_rows, hits, recall, ndcg, won, possible) in zip(self._ks, sums.T, strict=True):
            n_rows = max(n_rows, 1)
            results[f"precision@{k}"] = hits / (k * n_rows)
            results[f"recall@{k}"] = recall / n_rows
            results[f"ndcg@{k}"] = ndcg / n_rows
            if self._rarities is not None:
                results[f"psp@{k}"] = won / possible if possible else 0
        return {name: float(value) for name, value in results.items()}

    def _by_row(self, predictions: Tensor, labels: CsrTensors, missed: CsrTensors | None) -> Tensor:
        """Computes each row's terms of `_SUMS`, in the shape (rows, sums, ks)."""
        depth = min(self._depth, labels.n_columns)
        ranking = _Scores if predictions.is_floating_point() else _Ids
        ranked = ranking(predictions, labels, depth).by_rank

        # The best possible ranking would have the missed labels too.
        truth = labels if missed is None else _side_by_side(labels, missed)
        ideal_depth = min(self._depth, truth.n_columns)

        def ideal(values: Tensor) -> Tensor:
            return truth._replace(values=values).top(ideal_depth, None).values

        gains, true_gains = labels.values.double().clamp(min=0), truth.values.double().clamp(min=0)
        is_right, is_true = (gains > 0).double(), (true_gains > 0).double()
        n_true = gains.new_zeros(len(predictions)).index_add_(0, truth.rows(), is_true)
        ranks = torch.arange(1, ideal_depth + 1, dtype=gains.dtype, device=gains.device)
        discounts = 1 / (ranks + 1).log2()
        hits = self._up_to_ks(ranked(is_right))
        recall = hits / n_true.clamp(min=1)[:, None]
        dcg = self._up_to_ks(ranked(gains) * discounts[:depth])
        best_dcg = self._up_to_ks(ideal(true_gains) * discounts)
        ndcg = torch.where(best_dcg > 0, dcg / best_dcg, 0)
        won = possible = torch.zeros_like(hits)
        if self._rarities is not None and labels.n_columns:
            self._rarities = rarities = sent(self._rarities, gains.device)
            won = self._up_to_ks(ranked(rarities[labels.indices] * is_right))
            if missed is not None:
                rarities = torch.cat([rarities, rarities.max().expand(len(missed.indices))])
            possible = self._up_to_ks(ideal(rarities[truth.indices] * is_true))
        return torch.stack([torch.ones_like(hits), hits, recall, ndcg, won, possible], 1)

    def _up_to_ks(self, by_rank: Tensor) -> Tensor:
        """Sums each row's first k ranks, for each k."""
        running = functional.pad(by_rank, (1, 0)).cumsum(1)
        return torch.stack([running[:, min(k, by_rank.shape[1])] for k in self._ks], 1)


class _Ids:
    """A ranking that is given as lists of label ids."""

    def __init__(self, ids: Tensor, labels: CsrTensors, depth: int) -> None:
        self._labels = labels
        self._best = ids[:, :depth]
        is_same = self._best[:, :, None] == self._best[:, None, :]
        self._is_repeat = is_same.tril(-1).any(2)  # as in a padded list

    def by_rank(self, values: Tensor) -> Tensor:
        """Puts a value of each of the labels' entries at that label's rank."""
        found = self._labels._replace(values=values).dense(self._best)
        return found.masked_fill(self._is_repeat, 0)


class _Scores:
    """A ranking that is given as scores. Labels with equal scores share their ranks.

    A group of ties is known by its first rank. Only the last group can reach past `depth`:

        best scores  .9  .5  .5  .2  .2 | .2  .1
        group         0   1   1   3   3 |  3
    """

    def __init__(self, scores: Tensor, labels: CsrTensors, depth: int) -> None:
        best = scores.topk(depth).values
        starts_group = functional.pad(best[:, 1:] != best[:, :-1], (1, 0), value=True)
        ranks = torch.arange(depth, device=scores.device)
        self._groups = torch.where(starts_group, ranks, 0).cummax(1).values
        counts = torch.zeros_like(self._groups)
        counts.scatter_add_(1, self._groups, torch.ones_like(counts))
        last = best[:, -1:]
        n_tied_with_last = (scores == last).sum(1, keepdim=True)
        self._sizes = torch.where(best == last, n_tied_with_last, counts.gather(1, self._groups))

        # An entry's group is the number of scores above its own, or `depth` if it is in none.
        # NaN sorts first and is in none, so a model that diverged earns nothing.
        rows = labels.rows()
        own = scores[rows, labels.indices.long()]
        n_above = depth - (best[rows] <= own[:, None]).sum(1)
        self._places = rows * (depth + 1) + n_above

    def by_rank(self, values: Tensor) -> Tensor:
        """Spreads a value of each of the labels' entries evenly over the ranks of its group."""
        n_rows, depth = self._groups.shape
        totals = values.new_zeros(n_rows * (depth + 1)).index_add_(0, self._places, values)
        return totals.view(n_rows, depth + 1).gather(1, self._groups) / self._sizes


def _side_by_side(labels: CsrTensors, missed: CsrTensors) -> CsrTensors:
    """Joins each row's labels and missed labels. Every missed entry gets a new column."""
    n_missed = len(missed.indices)
    new_columns = labels.n_columns + torch.arange(n_missed, device=missed.indices.device)
    order = torch.cat([labels.rows(), missed.rows()]).argsort(stable=True)
    indices = torch.cat([labels.indices.long(), new_columns])[order]
    values = torch.cat([labels.values.double(), missed.values.double()])[order]
    offsets = labels.offsets.long() + missed.offsets
    return CsrTensors(offsets, indices, values, labels.n_columns + n_missed)


def _in_fixed_point(numbers: Tensor) -> Tensor:
    """Splits floats into units and two digits: integers, whose sum is the same in any order."""
    units = numbers.floor()
    rest = (numbers - units) * _DIGIT
    high = rest.floor()
    low = ((rest - high) * _DIGIT).round()
    return torch.stack([units, high, low]).long()


def _check_form(predictions: Tensor, label_shape: tuple[int, int]) -> None:
    shape, (n_rows, n_labels) = tuple(predictions.shape), label_shape
    is_ids = not predictions.is_floating_point() and len(shape) == 2 and shape[0] == n_rows
    if shape != label_shape and not is_ids:
        raise ValueError(f"The shape is {shape}, for labels of {label_shape}: {_TWO_FORMS}.")
    # With two labels, a row of 0 and 1 is also the list of their ids.
    may_be_marks = is_ids and shape == label_shape and n_labels > 2 and n_rows > 0
    if predictions.dtype == torch.bool or (may_be_marks and predictions.max() <= 1):
        raise ValueError(
            f"This is a {predictions.dtype} matrix of 0 and 1, but {_TWO_FORMS}. Pass the model's "
            "scores, or predictions.float() to rank the 1s first."
        )
