"""Ranking metrics for multi-label data, gathered a batch at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from daskload.core.arguments import whole_number
from daskload.core.arrays import Array
from daskload.stream.ranks import process_group
from daskload.torch.batch import SparseBatch
from daskload.torch.layers import label_matrix

_UNIT = 2**24  # inverse propensities are held in fixed point


def label_propensities(
    label_counts: ArrayLike, n_rows: int, *, a: float = 0.55, b: float = 1.5
) -> Array:
    """Jain, Prabhu and Varma's model of the chance that a true label was recorded.

    Give it the training set's `stats.label_counts` and `stats.n_rows`.
    """
    scale = (np.log(n_rows) - 1) * (b + 1) ** a
    return np.asarray(1 / (1 + scale * (np.asarray(label_counts, float) + b) ** -a))


class RankingMetrics:
    """Precision, recall and nDCG at each k, and propensity-scored precision if given propensities.

    Each is a mean over all rows; a row without labels scores 0. Propensity-scored precision is
    relative to the best that any ranking could reach. Every total is an integer, so the result is
    the same to the last bit however the rows are shared among batches and ranks.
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
        self._hits = torch.zeros(1, 1 + self._depth, dtype=torch.int64)
        self._scored = torch.zeros(2, self._depth, dtype=torch.int64)  # the gains won, and the best

    @torch.no_grad()
    def update(self, predictions: Tensor, labels: SparseBatch | Tensor) -> None:
        """`predictions` are scores for every label, or integer labels from the best down."""
        matrix, depth = label_matrix(labels), self._depth
        if predictions.is_floating_point():
            if tuple(predictions.shape) != matrix.shape:
                raise ValueError(
                    f"Scores of shape {tuple(predictions.shape)}, for labels of {matrix.shape}."
                )
            scores, predictions = predictions.topk(min(depth, matrix.n_columns))
            is_scored = ~scores.isnan()  # NaN sorts first, and a model that diverged earns nothing
        else:
            is_scored = torch.ones_like(predictions[:, :depth], dtype=torch.bool)
        if predictions.shape[1] < min(depth, matrix.n_columns):
            raise ValueError(f"Each row needs its {depth} best labels, not {predictions.shape[1]}.")
        best, matrix = predictions[:, :depth], matrix._replace(values=(matrix.values > 0).long())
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
        """Keys like "precision@1", "recall@3", "ndcg@5" and "psp@1", with values from 0 to 1.

        In a process group every rank must call this, unless `across_ranks` is False.
        """
        hits, scored = self._hits, self._scored
        if across_ranks and process_group():
            hits, scored = _summed_over_ranks(hits, scored)
        table, (won, possible) = hits.cpu().numpy(), scored.cpu().numpy()
        n_rows, n_labels, results = max(table[:, 0].sum(), 1), np.flatnonzero(table[1:, 0]) + 1, {}
        for k in self._ks:
            own, discounts = table[n_labels, 1 : k + 1], 1 / np.log2(np.arange(k) + 2)
            ideal = np.cumsum(discounts)[np.minimum(n_labels, k) - 1]
            results[f"precision@{k}"] = own.sum() / (k * n_rows)
            results[f"recall@{k}"] = (own.sum(1) / n_labels).sum() / n_rows
            results[f"ndcg@{k}"] = (own @ discounts / ideal).sum() / n_rows
            if self._gains is not None:
                results[f"psp@{k}"] = won[:k].sum() / max(possible[:k].sum(), 1)
        return {name: float(value) for name, value in results.items()}

    def _to_depth(self, by_rank: Tensor) -> Tensor:
        return functional.pad(
            by_rank[:, : self._depth], (0, max(self._depth - by_rank.shape[1], 0))
        )


def _lengthened(table: Tensor, n_lines: int) -> Tensor:
    return functional.pad(table, (0, 0, 0, max(n_lines - len(table), 0)))


def _summed_over_ranks(hits: Tensor, scored: Tensor) -> tuple[Tensor, Tensor]:
    device = "cuda" if torch.distributed.get_backend() == "nccl" else "cpu"
    n_lines = torch.tensor(len(hits), device=device)
    torch.distributed.all_reduce(n_lines, torch.distributed.ReduceOp.MAX)
    hits, scored = (t.to(device, copy=True) for t in (_lengthened(hits, int(n_lines)), scored))
    torch.distributed.all_reduce(hits)
    torch.distributed.all_reduce(scored)
    return hits, scored
