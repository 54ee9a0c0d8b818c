"""Computes ranking metrics for multi-label data and for queries, a batch at a time."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from daskload.core.arguments import whole_number
from daskload.core.arrays import Array
from daskload.dataset.scipy_batch import ScipyBatch
from daskload.loading.options import process_group
from daskload.torch.batch import SparseBatch
from daskload.torch.matrix import CsrTensors, sent
from daskload.torch.nn.inputs import (
    Labels,
    Matrix,
    excluded_matrix,
    label_matrix,
    missed_labels,
    on_one_device,
    require,
    scored_rows,
    tensor_of,
)
from daskload.torch.nn.rankings import Ids, Ranking, Scores
from daskload.torch.nn.reducing import over_ranks

logger = logging.getLogger("daskload")

# What is summed over the rows, at each k. "won" and "possible" make propensity-scored precision.
_SUMS = "rows", "hits", "recall", "ndcg", "hit_rate", "mrr", "won", "possible", "unscored"
_ON_REQUEST = "hit_rate", "mrr"
_DIGIT = 2**26  # a sum is held in fixed point, as whole units and two digits of this base
_NOT_FINITE = "Some labels are NaN or infinite. Leave out their rows."
_FOR_QUERIES = "To rank the rows of queries, pass the batch itself, from a loader with groups="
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
    missed. Each is taken to be as rare as the rarest label that has a propensity. A row
    that was too short for `HoldOut` is not counted.

    Given a batch of groups and one score for each row, it ranks the rows of each group, or query.
    Each result is then a mean over the queries. One without a relevant row scores 0, as in
    scikit-learn. In one of fewer than k rows, the other ranks are empty.

    Args:
        ks: The numbers of best labels to score.
        propensities: What `label_propensities` returned, or None.
        also: More metrics to give at each k: "hit_rate", the share of rows with any right label
            among the best k; and "mrr", the mean of 1 over the first such label's rank, or of 0.

    Example:
        >>> metrics = daskload.torch.RankingMetrics([1])
        >>> metrics.update(torch.tensor([[0.9, 0.1]] * 4), batch)  # always "cat"
        >>> metrics.compute()["precision@1"]
        0.75
    """

    def __init__(
        self,
        ks: Sequence[int] = (1, 3, 5),
        propensities: ArrayLike | None = None,
        *,
        also: str | Sequence[str] = (),
    ) -> None:
        self._also = [also] if isinstance(also, str) else list(also)
        if not set(self._also) <= set(_ON_REQUEST):
            raise ValueError(f"also lists some of {_ON_REQUEST}, not {also!r:.80}.")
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
    def update(
        self,
        predictions: Tensor | ArrayLike,
        labels: Labels,
        *,
        exclude: Matrix | None = None,
        grades: Tensor | ArrayLike | None = None,
    ) -> None:
        """Count one batch.

        Args:
            predictions: Floats, which are a score for every label; or integers, which are label ids
                from the best down. They are a tensor or a NumPy array. Pad a short list of ids with
                -1, or by repeating one. For a batch of queries, they are a score for each row.
            labels: The batch, or its labels as a tensor, a NumPy array or a SciPy matrix.
            exclude: A matrix of labels that are never ranked, such as `batch.features` for the
                items already seen. All that a sparse one stores is excluded, even a 0. A true label
                among them counts as missed. Where fewer than k labels remain, the other ranks are
                empty.
            grades: For a batch of queries, how relevant each row is. By default they are the
                batch's labels, if those have one column.
        """
        predictions = tensor_of(predictions, "predictions")
        has_groups = getattr(labels, "group_offsets", None) is not None
        is_one_score = predictions.shape[1:] == (1,) and predictions.is_floating_point()
        if grades is not None or (has_groups and (predictions.ndim == 1 or is_one_score)):
            if exclude is not None or self._rarities is not None:
                raise ValueError(
                    "exclude= and propensities are for ranking labels, and these scores rank the "
                    "rows of queries. Leave them out."
                )
            by_row = self._of_queries(predictions, labels, grades)
        else:
            by_row = self._of_labels(predictions, labels, exclude)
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
        if n_unscored := int(sums[_SUMS.index("unscored"), 0]):
            logger.info("%s rows were too short for HoldOut, and do not count.", f"{n_unscored:,}")
        results = {}
        for k, at_k in zip(self._ks, sums.T, strict=True):
            total = dict(zip(_SUMS, at_k, strict=True))
            n_rows = max(total["rows"], 1)
            results[f"precision@{k}"] = total["hits"] / (k * n_rows)
            for name in ("recall", "ndcg", *self._also):
                results[f"{name}@{k}"] = total[name] / n_rows
            if self._rarities is not None:
                results[f"psp@{k}"] = total["won"] / total["possible"] if total["possible"] else 0
        return {name: float(value) for name, value in results.items()}

    def _of_labels(self, predictions: Tensor, labels: Labels, exclude: Matrix | None) -> Tensor:
        """Ranks each row's labels, and computes its terms of `_SUMS`."""
        if not predictions.is_floating_point() and predictions.dtype != torch.bool:
            predictions = predictions.long()
        predictions, matrix = _where_float64_is(predictions, label_matrix(labels))
        _check_form(predictions, matrix.shape)
        depth = min(self._depth, matrix.n_columns)
        if predictions.shape[1] < depth:
            raise ValueError(
                f"Each row needs its {self._depth} best labels, not {predictions.shape[1]}."
            )
        if self._rarities is not None and len(self._rarities) != matrix.n_columns:
            raise ValueError(
                f"There are {len(self._rarities)} propensities, for {matrix.n_columns} labels."
            )
        require(matrix.values.isfinite(), _NOT_FINITE)
        missed = missed_labels(labels, len(predictions))
        is_scored = scored_rows(missed, len(predictions), predictions.device)
        if missed is not None:
            require(missed.values.isfinite(), _NOT_FINITE)
            _, missed = on_one_device(predictions, missed)
        excluded = None
        if exclude is not None:
            excluded = excluded_matrix(exclude, matrix.shape, predictions.device)
        rank = Scores.of_labels if predictions.is_floating_point() else Ids
        ranking = rank(predictions, matrix, depth, excluded)
        return self._by_row(ranking, matrix, missed, is_scored[:, None])

    def _of_queries(
        self, scores: Tensor, batch: Labels, grades: Tensor | ArrayLike | None
    ) -> Tensor:
        """Ranks each query's rows, and computes its terms of `_SUMS`."""
        scores, matrix = _where_float64_is(scores, _grades_by_query(batch, grades))
        scores = _one_for_each_row("score", scores, len(matrix.values)).double()
        require(matrix.values.isfinite(), _NOT_FINITE)
        depth = min(self._depth, matrix.n_columns)
        return self._by_row(Scores.of_queries(scores, matrix, depth), matrix)

    def _by_row(
        self,
        ranking: Ranking,
        labels: CsrTensors,
        missed: CsrTensors | None = None,
        is_scored: Tensor | int = 1,
    ) -> Tensor:
        """Computes each row's terms of `_SUMS`, in the shape (rows, sums, ks)."""
        depth = min(self._depth, labels.n_columns)
        ranked = ranking.by_rank

        # The best possible ranking would have the missed labels too.
        truth = labels if missed is None else _side_by_side(labels, missed)
        ideal_depth = min(self._depth, truth.n_columns)

        def ideal(values: Tensor) -> Tensor:
            return truth._replace(values=values).top(ideal_depth, None).values

        gains, true_gains = labels.values.double().clamp(min=0), truth.values.double().clamp(min=0)
        is_right, is_true = (gains > 0).double(), (true_gains > 0).double()
        n_true = gains.new_zeros(labels.shape[0]).index_add_(0, truth.rows(), is_true)
        ranks = torch.arange(1, ideal_depth + 1, dtype=gains.dtype, device=gains.device)
        discounts = 1 / (ranks + 1).log2()
        hits = self._up_to_ks(ranked(is_right))
        recall = hits / n_true.clamp(min=1)[:, None]
        dcg = self._up_to_ks(ranked(gains) * discounts[:depth])
        best_dcg = self._up_to_ks(ideal(true_gains) * discounts)
        ndcg = torch.where(best_dcg > 0, dcg / best_dcg, 0)
        hit_rate = mrr = won = possible = torch.zeros_like(hits)
        if self._also:
            chances = ranking.first_hits(is_right)
            none_before = functional.pad(1 - chances, (1, 0), value=1).cumprod(1)[:, :-1]
            is_first = chances * none_before
            hit_rate, mrr = self._up_to_ks(is_first), self._up_to_ks(is_first / ranks[:depth])
        if self._rarities is not None and labels.n_columns:
            self._rarities = rarities = sent(self._rarities, gains.device)
            won = self._up_to_ks(ranked(rarities[labels.indices] * is_right))
            if missed is not None:
                rarities = torch.cat([rarities, rarities.max().expand(len(missed.indices))])
            possible = self._up_to_ks(ideal(rarities[truth.indices] * is_true))
        counted = torch.ones_like(hits) * is_scored  # any other row has no labels, so earns nothing
        terms = counted, hits, recall, ndcg, hit_rate, mrr, won, possible, 1 - counted
        return torch.stack(terms, 1)

    def _up_to_ks(self, by_rank: Tensor) -> Tensor:
        """Sums each row's first k ranks, for each k."""
        running = functional.pad(by_rank, (1, 0)).cumsum(1)
        return torch.stack([running[:, min(k, by_rank.shape[1])] for k in self._ks], 1)


def _where_float64_is(scores: Tensor, labels: CsrTensors) -> tuple[Tensor, CsrTensors]:
    """Puts both on one device, which is the CPU in place of Apple's GPUs."""
    scores, labels = on_one_device(scores, labels)
    return (scores.cpu(), labels.with_arrays(Tensor.cpu)) if scores.is_mps else (scores, labels)


def _grades_by_query(batch: Labels, grades: Tensor | ArrayLike | None) -> CsrTensors:
    """Makes a matrix with a row for each query, and a column for each of the batch's rows."""
    group_offsets = getattr(batch, "group_offsets", None)
    if group_offsets is None:
        raise ValueError(f"grades= is for a batch of queries. {_FOR_QUERIES}.")
    assert isinstance(batch, SparseBatch | ScipyBatch)
    n_rows = len(batch.row_ids)
    given = _label_column(batch) if grades is None else tensor_of(grades, "grades")
    values = _one_for_each_row("grade", given, n_rows)
    offsets = sent(tensor_of(group_offsets, "group_offsets"), values.device)
    return CsrTensors(offsets, torch.arange(n_rows, device=values.device), values, max(n_rows, 1))


def _label_column(batch: SparseBatch | ScipyBatch) -> Tensor:
    """Takes the grades from a batch's labels, unless those are classes."""
    if batch.labels is None:
        raise ValueError(
            "This batch has no labels to take the grades from. Pass them, as in "
            'grades=batch.fields["target"].'
        )
    labels = label_matrix(batch)
    if labels.n_columns != 1 or missed_labels(batch, labels.shape[0]) is not None:
        raise ValueError(
            "This batch's labels are classes, with a column for each, and not one grade for each "
            'row. Keep the grades as a number field, which for svmlight is fields=["target"], and '
            'pass grades=batch.fields["target"].'
        )
    return labels.dense()


def _one_for_each_row(noun: str, numbers: Tensor, n_rows: int) -> Tensor:
    if numbers.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"A batch of queries needs one {noun} for each of its {n_rows:,} rows, not the shape "
            f"{tuple(numbers.shape)}. Pass them as they are before by_group."
        )
    return numbers.reshape(n_rows)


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
        raise ValueError(
            f"The shape is {shape}, for labels of {label_shape}: {_TWO_FORMS}. {_FOR_QUERIES}, "
            "and one score for each row."
        )
    # With two labels, a row of 0 and 1 is also the list of their ids.
    may_be_marks = is_ids and shape == label_shape and n_labels > 2 and n_rows > 0
    if predictions.dtype == torch.bool or (may_be_marks and predictions.max() <= 1):
        raise ValueError(
            f"This is a {predictions.dtype} matrix of 0 and 1, but {_TWO_FORMS}. Pass the model's "
            "scores, or predictions.float() to rank the 1s first."
        )
