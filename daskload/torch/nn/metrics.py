"""Ranking metrics for multi-label data, gathered a batch at a time."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from daskload.stream.ranks import process_group
from daskload.support.arguments import whole_number
from daskload.support.arrays import Array
from daskload.torch.batch import SparseBatch
from daskload.torch.nn.losses import label_matrix
from daskload.torch.nn.reducing import over_ranks

_UNIT = 2**24  # inverse propensities are held in fixed point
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

    Each is a mean over all rows; a row without labels scores 0. Propensity-scored precision is
    relative to the best that any ranking could reach. Every total is an integer, so the result is
    the same to the last bit however the rows are shared among batches and ranks.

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
        self._depth, self._gains = max(self._ks), None
        if propensities is not None:
            if not (np.asarray(propensities, float) > 0).all():
                raise ValueError("propensities must all be above 0.")
            self._gains = torch.from_numpy(np.rint(_UNIT / np.asarray(propensities, float))).long()
        self.reset()

    def reset(self) -> None:
        # Line n is for rows with n labels: how many there were, then their hits at each rank.
        """Forget the batches that have been counted."""
        self._hits = torch.zeros(1, 1 + self._depth, dtype=torch.int64, device="cpu")
        self._scored = self._hits.new_zeros(2, self._depth)  # the gains won, and the best

    @torch.no_grad()
    def update(self, predictions: Tensor, labels: SparseBatch | Tensor) -> None:
        """Count one batch.

        Args:
            predictions: Floats, which are a score for every label; or integers, which are label ids
                from the best down.
            labels: The batch, or a tensor of its labels.
        """
        matrix, depth = label_matrix(labels), self._depth
        _check_form(predictions, matrix.shape)
        if predictions.is_floating_point():
            scores, predictions = predictions.topk(min(depth, matrix.n_columns))
            is_scored = ~scores.isnan()  # NaN sorts first, and a model that diverged earns nothing
        else:
            is_scored = torch.ones_like(predictions[:, :depth], dtype=torch.bool)
        if predictions.shape[1] < min(depth, matrix.n_columns):
            raise ValueError(f"Each row needs its {depth} best labels, not {predictions.shape[1]}.")
        best = predictions[:, :depth].long()
        matrix = matrix._replace(values=(matrix.values > 0).long())
        if self._gains is not None and len(self._gains) != matrix.n_columns:
            raise ValueError(
                f"There are {len(self._gains)} propensities, for {matrix.n_columns} labels."
            )
        is_repeat = (best[:, :, None] == best[:, None, :]).tril(-1).any(2)  # as in a padded list
        hits, padded = matrix.dense(best) * (is_scored & ~is_repeat), matrix.padded()
        self._hits = _lengthened(self._hits.to(hits.device), padded.mask.shape[1] + 1)
        lines = functional.pad(self._to_depth(hits), (1, 0), value=1)
        self._hits.index_add_(0, padded.values.sum(1), lines)
        if self._gains is not None:
            self._gains = gains = self._gains.to(hits.device)
            possible = (gains[padded.indices] * padded.values).sort(descending=True).values
            sums = [self._to_depth(each).sum(0) for each in (gains[best] * hits, possible)]
            self._scored = self._scored.to(hits.device) + torch.stack(sums)

    def compute(self, *, across_ranks: bool = True) -> dict[str, float]:
        """A dict with keys like "precision@1", "recall@3", "ndcg@5" and "psp@1", from 0 to 1.

        Args:
            across_ranks: In a process group, give the result over all ranks' rows. Every rank must
                then call this. Pass False to evaluate on one rank alone.
        """
        hits, scored = self._hits, self._scored
        if across_ranks and process_group():
            hits, scored = _summed_over_ranks(hits, scored)
        table, (won, possible) = hits.cpu().numpy(), scored.cpu().numpy()
        n_rows, n_labels, results = max(table[:, 0].sum(), 1), np.flatnonzero(table[1:, 0]) + 1, {}
        for k in self._ks:
            found, discounts = table[n_labels, 1 : k + 1], 1 / np.log2(np.arange(k) + 2)
            ideal = np.cumsum(discounts)[np.minimum(n_labels, k) - 1]
            results[f"precision@{k}"] = found.sum() / (k * n_rows)
            results[f"recall@{k}"] = (found.sum(1) / n_labels).sum() / n_rows
            results[f"ndcg@{k}"] = (found @ discounts / ideal).sum() / n_rows
            if self._gains is not None:
                results[f"psp@{k}"] = won[:k].sum() / max(possible[:k].sum(), 1)
        return {name: float(value) for name, value in results.items()}

    def _to_depth(self, by_rank: Tensor) -> Tensor:
        return functional.pad(
            by_rank[:, : self._depth], (0, max(self._depth - by_rank.shape[1], 0))
        )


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


def _lengthened(table: Tensor, n_lines: int) -> Tensor:
    return functional.pad(table, (0, 0, 0, max(n_lines - len(table), 0)))


def _summed_over_ranks(hits: Tensor, scored: Tensor) -> tuple[Tensor, Tensor]:
    reduce = partial(over_ranks, caller="RankingMetrics.compute")
    n_lines = reduce(torch.tensor(len(hits)), operation=torch.distributed.ReduceOp.MAX)
    return reduce(_lengthened(hits, int(n_lines))), reduce(scored)
