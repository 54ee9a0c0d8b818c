"""Finds the ranks of the true labels, given scores or lists of ids, for the ranking metrics."""

import math
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from daskload.torch.matrix import CsrTensors
from daskload.torch.nn.inputs import require


class Ranking(Protocol):
    """The first ranks of some rows. Its methods take a number for each of the labels' entries."""

    def by_rank(self, values: Tensor) -> Tensor:
        """Puts each value at the rank of its label, in the shape (rows, depth)."""

    def first_hits(self, is_right: Tensor) -> Tensor:
        """Gives each rank's chance of having a right label, if no earlier rank has one."""


class Ids:
    """A ranking that is given as lists of label ids. A repeat, or -1, leaves its rank empty."""

    def __init__(
        self, ids: Tensor, labels: CsrTensors, depth: int, excluded: CsrTensors | None
    ) -> None:
        if excluded is not None:
            ids = _closed_up(ids, excluded, depth)
        self._labels = labels
        best = ids[:, :depth]
        is_same = best[:, :, None] == best[:, None, :]
        self._is_empty = is_same.tril(-1).any(2) | (best == -1)
        self._best = best.masked_fill(best == -1, 0)

    def by_rank(self, values: Tensor) -> Tensor:
        found = self._labels._replace(values=values).dense(self._best)
        return found.masked_fill(self._is_empty, 0)

    def first_hits(self, is_right: Tensor) -> Tensor:
        return self.by_rank(is_right)


class Scores:
    """A ranking that is given as scores. Labels with equal scores share their ranks.

    A tie is known by its first rank. Only the last one can reach past the depth:

        best scores  .9  .5  .5  .2  .2 | .2  .1
        tie           0   1   1   3   3 |  3

    Args:
        best: Each row's best scores, and then minus infinity if it has too few labels.
        n_tied_with_last: How many of a row's labels have the last of those scores.
        rows: The row of each of the labels' entries.
        own: Its score, or NaN if it is not to be ranked.
    """

    def __init__(self, best: Tensor, n_tied_with_last: Tensor, rows: Tensor, own: Tensor) -> None:
        depth = best.shape[1]
        starts_tie = functional.pad(best[:, 1:] != best[:, :-1], (1, 0), value=True)
        ranks = torch.arange(depth, device=best.device)
        self._ties = torch.where(starts_tie, ranks, 0).cummax(1).values
        counts = torch.zeros_like(self._ties)
        counts.scatter_add_(1, self._ties, torch.ones_like(counts))
        is_last = best == best[:, -1:]
        self._sizes = torch.where(is_last, n_tied_with_last[:, None], counts.gather(1, self._ties))
        self._n_left = self._sizes - (ranks - self._ties)  # of the tie's labels, at each rank

        # An entry's tie is the number of scores above its own, or `depth` if it is in none.
        # NaN sorts first and is in none, so a model that diverged earns nothing.
        n_above = depth - (best[rows] <= own[:, None]).sum(1)
        self._places = rows * (depth + 1) + n_above

    @classmethod
    def of_labels(
        cls, scores: Tensor, labels: CsrTensors, depth: int, excluded: CsrTensors | None
    ) -> Self:
        """Ranks each row's labels, by a matrix of scores."""
        rows, columns = labels.rows(), labels.indices.long()
        own = scores[rows, columns]
        if excluded is None:
            best = scores.topk(depth).values
            return cls(best, (scores == best[:, -1:]).sum(1), rows, own)
        is_excluded = _marks(excluded).dense()
        best = scores.masked_fill(is_excluded, -math.inf).topk(depth).values
        n_tied_with_last = ((scores == best[:, -1:]) & ~is_excluded).sum(1)
        own = own.masked_fill(is_excluded[rows, columns], math.nan)
        return cls(best, n_tied_with_last, rows, own)

    @classmethod
    def of_queries(cls, scores: Tensor, grades: CsrTensors, depth: int) -> Self:
        """Ranks each query's rows, by a score for each entry of `grades`. Nothing is padded."""
        queries = grades.rows()
        top = grades._replace(values=scores).top(depth, None)
        best = top.values.masked_fill(~top.mask, -math.inf)
        is_tied = (scores == best[:, -1][queries]).long()
        return cls(
            best, is_tied.new_zeros(len(best)).index_add_(0, queries, is_tied), queries, scores
        )

    def by_rank(self, values: Tensor) -> Tensor:
        return torch.where(self._n_left > 0, self._totals(values) / self._sizes, 0)

    def first_hits(self, is_right: Tensor) -> Tensor:
        # With no hit so far, all of a tie's right labels are among those that are left.
        chances = self._totals(is_right) / self._n_left
        return torch.where(self._n_left > 0, chances.clamp(max=1), 0)

    def _totals(self, values: Tensor) -> Tensor:
        """Gives each rank the sum of the values in its tie."""
        n_rows, depth = self._ties.shape
        totals = values.new_zeros(n_rows * (depth + 1)).index_add_(0, self._places, values)
        return totals.view(n_rows, depth + 1).gather(1, self._ties)


def _marks(matrix: CsrTensors) -> CsrTensors:
    """Makes every entry True, even one that stores 0."""
    return matrix._replace(values=torch.ones_like(matrix.indices, dtype=torch.bool))


def _closed_up(ids: Tensor, excluded: CsrTensors, depth: int) -> Tensor:
    """Takes the excluded labels out of the lists, and moves the later ones up."""
    is_empty = ids == -1
    is_excluded = _marks(excluded).dense(ids.masked_fill(is_empty, 0)).bool() & ~is_empty
    n_needed = (excluded.n_columns - excluded.offsets.diff()).clamp(max=depth)
    require(
        (~is_excluded).sum(1) >= n_needed,
        "Without the excluded labels, a list of ids is too short. Give longer lists, the scores, "
        "or what topk returns with the same exclude=.",
    )
    order = is_excluded.long().argsort(dim=1, stable=True)
    return ids.masked_fill(is_excluded, -1).gather(1, order)
