"""Defines layers for very many features and labels."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from daskload.core.arguments import whole_number
from daskload.loading.options import process_group
from daskload.torch.batch import SparseBatch, features_of
from daskload.torch.matrix import CsrTensors
from daskload.torch.nn.chosen_logits import chosen_logits
from daskload.torch.nn.eager import is_being_compiled, runs_eagerly, suits_kernels
from daskload.torch.nn.inputs import Labels, Matrix, excluded_matrix, label_matrix, on_one_device
from daskload.torch.nn.lazy_adam import keep_lazy
from daskload.torch.nn.losses import LabelCells, cell_losses, label_factors, reduced, widened
from daskload.torch.nn.reducing import group_backends
from daskload.torch.nn.touched_rows import summed_gradients

_MOST_SCORES = 2**24  # that `topk` holds at a time


class _SparseGradients(nn.Module):
    """A layer whose sparse gradients `DistributedDataParallel` knows to expect.

    It expects them only of a parameter that it first meets in a sparse `nn.Embedding`. So in a
    process group the layer lists one before itself, under its own name and with its own
    parameters. That is no submodule, so names, order and `state_dict` are the same.

    A real submodule would rename the parameters, and no hook can undo that for
    torch.distributed.checkpoint, which finds weights and optimizer states by name. See
    test_a_distributed_checkpoint_knows_the_parameters_by_their_released_names.

    Only gloo adds up sparse gradients. Under another backend, such as NCCL, the layer gives dense
    ones, and tells `LazyAdam` to go on updating only the rows that were touched.
    """

    sparse: bool
    weight: Tensor
    _sparse_parameters: tuple[str, ...]

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        is_new = remove_duplicate and self not in (memo or ())
        if self.sparse and is_new and process_group() and not self._must_be_dense():
            embedding = nn.Embedding(0, 0, sparse=True, device="meta").train(self.training)
            own = dict(self.named_parameters(recurse=False))
            for name in self._sparse_parameters:
                # Under a parametrization or `functional_call`, it is no parameter of the layer.
                parameter = own.get(name)
                is_parameter = isinstance(parameter, nn.Parameter)
                embedding.register_parameter(name, parameter if is_parameter else None)
            yield prefix, embedding
        yield from super().named_modules(memo, prefix, remove_duplicate)

    def _must_be_dense(self) -> bool:
        if not process_group():
            return False
        return group_backends().get(self.weight.device.type, "gloo") != "gloo"

    def _prepare_gradients(self) -> bool:
        """Returns whether this call's gradients are to be sparse."""
        if not (self.sparse and torch.is_grad_enabled()):
            return False
        if not self._must_be_dense():
            return True
        for name in self._sparse_parameters:
            keep_lazy(getattr(self, name))
        return False

    def _must_leave_the_graph(self) -> bool:
        """A compiled graph cannot give a sparse gradient, so that part runs between two graphs."""
        is_learning = torch.is_grad_enabled() and self.weight.requires_grad
        return self.sparse and is_learning and is_being_compiled()


class SparseLinear(_SparseGradients):
    """`nn.Linear` for a `SparseBatch` or a CSR tensor, at a cost that follows the entries.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Add a bias, whose gradient is always dense.
        sparse: Give `weight` a sparse gradient, for `LazyAdam` or SGD.

    Attributes:
        weight: Of shape (in_features, out_features), the transpose of `nn.Linear`'s.

    Example:
        >>> layer = daskload.torch.SparseLinear(dataset.n_features, 8)
        >>> tuple(layer(batch).shape)
        (4, 8)
    """

    _sparse_parameters = ("weight",)

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, sparse: bool = False
    ) -> None:
        super().__init__()
        self.sparse = sparse
        self.weight = nn.Parameter(torch.empty(in_features, out_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters anew, as `nn.Linear` draws its own."""
        bound = 1 / math.sqrt(max(len(self.weight), 1))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, features: SparseBatch | Tensor) -> Tensor:
        """Compute the layer's dense output.

        Args:
            features: A `SparseBatch`, or a CSR tensor.
        """
        matrix = (
            features_of(features) if isinstance(features, SparseBatch) else CsrTensors.of(features)
        )
        if matrix.n_columns != len(self.weight):
            raise ValueError(
                f"The layer takes {len(self.weight)} features, not {matrix.n_columns}."
            )
        output = self._multiply(matrix)
        return output if self.bias is None else output + self.bias

    def _multiply(self, matrix: CsrTensors) -> Tensor:
        if self._must_leave_the_graph():
            return torch.compiler.disable(self._multiply)(matrix)  # type: ignore[no-any-return]
        weight = self.weight
        values = matrix.values.to(weight.dtype)
        arguments = weight, matrix.offsets, matrix.indices, values
        sparse = self._prepare_gradients()
        is_ours = sparse and runs_eagerly(weight, values) and suits_kernels(weight)
        if is_ours and not values.requires_grad:
            return _Product.apply(*arguments)  # type: ignore[no-untyped-call, no-any-return]
        return _product(*arguments, sparse=sparse)


class _Product(torch.autograd.Function):
    """`_product`, with a sparse gradient that is summed already."""

    @staticmethod
    def forward(context: Any, weight: Tensor, *matrix: Tensor) -> Tensor:
        context.save_for_backward(*matrix)
        context.n_rows = len(weight)
        offsets, indices, values = matrix
        return _product(weight.detach(), offsets, indices, values, sparse=False)

    @staticmethod
    def backward(context: Any, of_output: Tensor) -> tuple[Tensor, None, None, None]:
        offsets, indices, values = context.saved_tensors
        if torch.is_grad_enabled():  # this gradient will be differentiated in its turn
            entries = of_output.repeat_interleave(offsets.diff().long(), 0) * values[:, None]
            shape = context.n_rows, of_output.shape[1]
            gradient = torch.sparse_coo_tensor(
                indices[None], entries, shape, check_invariants=False
            )
        else:
            [gradient] = summed_gradients(offsets, indices, values, [of_output], context.n_rows)
        return gradient, None, None, None


def _product(
    weight: Tensor, offsets: Tensor, indices: Tensor, values: Tensor, *, sparse: bool
) -> Tensor:
    return functional.embedding_bag(
        indices,
        weight,
        offsets,
        mode="sum",
        sparse=sparse,
        per_sample_weights=values,
        include_last_offset=True,
    )


def prior_logits(label_counts: ArrayLike, n_rows: int) -> Tensor:
    """Each label's log odds, to put into an output layer's bias before training.

    Half a row is added for and against each label, so that the result is always finite.

    Args:
        label_counts: For each label, the training rows that have it: `Stats.label_counts`.
        n_rows: The number of training rows.

    Example:
        >>> stats = daskload.stats(dataset)
        >>> daskload.torch.prior_logits(stats.label_counts, stats.n_rows).sigmoid()
        tensor([0.7000, 0.3000])
    """
    counts = np.asarray(label_counts, float)
    if counts.ndim != 1 or not ((counts >= 0) & (counts <= n_rows)).all():
        raise ValueError(
            f"label_counts needs a count from 0 to n_rows = {n_rows:,} for each label. Take both "
            "from the same daskload.stats."
        )
    return torch.from_numpy(np.log((counts + 0.5) / (n_rows - counts + 0.5)).astype(np.float32))


class SampledOutput(_SparseGradients):
    """An output layer for more labels than a step can score.

    Called with a batch's labels it gives an unbiased estimate of `sparse_bce_with_logits`: every
    label that the batch holds is scored for all its rows, and a uniform sample stands in for the
    rest. Called without, it gives all the logits.

    Args:
        in_features: The width of the input.
        n_labels: The number of labels.
        n_negatives: The size of that sample.
        sparse: Give the parameters sparse gradients, for `LazyAdam` or SGD.
        pos_weight: As in `sparse_bce_with_logits`. It is saved in the `state_dict`. A call may
            bring its own instead.

    Example:
        >>> output, hidden = daskload.torch.SampledOutput(8, dataset.n_labels), torch.ones(4, 8)
        >>> output(hidden, batch).backward()
        >>> scores, labels = output.topk(hidden, 1)
        >>> tuple(labels.shape)
        (4, 1)
    """

    _sparse_parameters = ("weight", "bias")
    pos_weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        n_labels: int,
        n_negatives: int = 1024,
        *,
        sparse: bool = False,
        pos_weight: Tensor | ArrayLike | None = None,
    ) -> None:
        super().__init__()
        self.n_negatives = whole_number("n_negatives", n_negatives, minimum=1)
        self.sparse = sparse
        self.weight = nn.Parameter(torch.empty(n_labels, in_features))
        self.bias = nn.Parameter(torch.empty(n_labels, 1))
        self.register_buffer("pos_weight", None)
        # Kept apart from the buffer, which loses its values on the meta device.
        self._given_pos_weight = None
        if pos_weight is not None:
            self._given_pos_weight = label_factors(pos_weight, n_labels).detach().clone()
            self.pos_weight = self.bias.new_empty(n_labels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters anew, and restore the `pos_weight` that the layer was given."""
        n_labels, in_features = self.weight.shape
        bound = 1 / math.sqrt(in_features)
        nn.init.uniform_(self.weight, -bound, bound)
        # Starting from the odds of a label spares many steps of pushing all of them down.
        nn.init.constant_(self.bias, -math.log(n_labels))
        if self.pos_weight is not None and self._given_pos_weight is not None:
            self.pos_weight.copy_(self._given_pos_weight)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Takes a saved `pos_weight`, and keeps the given one if the state has none."""
        key, saved_bias = f"{prefix}pos_weight", state.get(f"{prefix}bias")
        if key in state and self.pos_weight is None:
            self.pos_weight = self.bias.new_empty(len(self.bias))
        given = self._given_pos_weight
        if key not in state and saved_bias is not None and given is not None and not given.is_meta:
            factors = given.to(saved_bias.device, self.bias.dtype)
            state[key] = factors.expand(len(self.bias)).clone()
        super()._load_from_state_dict(state, prefix, *others)

    def forward(
        self,
        hidden: Tensor,
        labels: Labels | None = None,
        *,
        row_weights: Tensor | ArrayLike | None = None,
        pos_weight: Tensor | ArrayLike | None = None,
        reduction: Literal["batchmean", "mean", "sum"] = "batchmean",
    ) -> Tensor:
        """Give the sampled loss or, without labels, the logits of all the labels.

        The other keywords are as in `sparse_bce_with_logits`.

        Args:
            hidden: The input, of shape (rows, in_features).
            labels: A batch, or a matrix of labels.
            reduction: "batchmean" is the sum over labels and the mean over rows. The others are
                "sum", and "mean" over both, whose gradients shrink with the number of labels.
        """
        n_labels = len(self.weight)
        if labels is None:
            if self.sparse and self.training and process_group() and not self._must_be_dense():
                # DistributedDataParallel has been told to expect sparse gradients.
                return self.logits(hidden, torch.arange(n_labels, device=hidden.device))
            return functional.linear(hidden, self.weight, self.bias[:, 0])
        hidden, matrix = on_one_device(hidden, label_matrix(labels))
        if matrix.shape != (len(hidden), n_labels) or reduction == "none":  # type: ignore[comparison-overlap]
            raise ValueError(f"The labels must have shape {len(hidden), n_labels}, and be reduced.")
        present, places = matrix.indices.long().unique(return_inverse=True)
        sampled = torch.randint(n_labels, (self.n_negatives,), device=hidden.device)
        logits = widened(self.logits(hidden, torch.cat([present, sampled])))
        if pos_weight is None:
            pos_weight = self.pos_weight
        entries = LabelCells.of(matrix, pos_weight, logits.dtype)._replace(columns=places)
        is_absent = ~torch.isin(sampled, present)
        stands_for = is_absent.to(logits.dtype) * (n_labels / self.n_negatives)
        factors = torch.cat([stands_for.new_ones(len(present)), stands_for])
        row_losses = (cell_losses(logits, entries) * factors).sum(1, keepdim=True)
        return reduced(row_losses, row_weights, reduction, n_labels)

    @torch.no_grad()
    def topk(
        self, hidden: Tensor, k: int, *, exclude: Matrix | None = None
    ) -> tuple[Tensor, Tensor]:
        """Find each row's best logits and their labels, scoring a slice of the labels at a time.

        Of labels with equal logits, the lower comes first.

        Args:
            hidden: The input, of shape (rows, in_features).
            k: How many labels to give for each row.
            exclude: A matrix whose entries are never given, such as `batch.features`. A row with
                fewer than k labels left ends in the label -1, whose logit is minus infinity.
        """
        excluded = None
        if exclude is not None:
            excluded = excluded_matrix(exclude, (len(hidden), len(self.weight)), hidden.device)
        step = max(_MOST_SCORES // max(len(hidden), 1), 1)
        scores, labels = [], []
        for first in range(0, len(self.weight), step):
            scored = slice(first, first + step)
            logits = functional.linear(hidden, self.weight[scored], self.bias[scored, 0])
            if excluded is not None:
                logits = _without(excluded, logits, first)
            columns = _best_columns(logits, min(k, logits.shape[1]))
            scores.append(logits.gather(1, columns))
            labels.append(columns + first)
        best = torch.cat(scores, 1).sort(dim=1, descending=True, stable=True)
        best_scores = best.values[:, :k]
        best_labels = torch.cat(labels, 1).gather(1, best.indices[:, :k])
        if excluded is None:
            return best_scores, best_labels
        return best_scores, best_labels.masked_fill(best_scores == -math.inf, -1)

    def logits(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Compute the logits of some labels only, such as each row's candidates.

        Args:
            hidden: The input, of shape (rows, in_features).
            labels: Label ids: of shape (k,) for all rows, or (rows, k) for each its own. The result
                has the shape (rows, k).
        """
        if self._must_leave_the_graph():
            return torch.compiler.disable(self.logits)(hidden, labels)  # type: ignore[no-any-return]
        if labels.ndim != 1 and labels.shape[:-1] != hidden.shape[:1]:
            raise ValueError(
                f"labels needs the shape (k,) or ({len(hidden)}, k), not {tuple(labels.shape)}."
            )
        sparse = self._prepare_gradients()
        weight, bias = self.weight, self.bias
        is_ours = (sparse or not torch.is_grad_enabled()) and hidden.dtype == weight.dtype
        if labels.ndim == 2 and is_ours and suits_kernels(weight) and runs_eagerly(weight, hidden):
            return chosen_logits(hidden, weight, bias, labels)
        weights = functional.embedding(labels, weight, sparse=sparse)
        biases = functional.embedding(labels, bias, sparse=sparse)[..., 0]
        if labels.ndim == 1:
            return functional.linear(hidden, weights, biases)
        return (weights @ hidden[:, :, None])[..., 0] + biases


def _without(excluded: CsrTensors, logits: Tensor, first: int) -> Tensor:
    """Gives minus infinity to the excluded among some labels, which start at `first`."""
    n_rows, width = logits.shape
    columns = excluded.indices.long() - first
    # Choosing the entries would stall a GPU, so those of other labels go to a spare column.
    columns = torch.where((columns >= 0) & (columns < width), columns, width)
    is_excluded = logits.new_zeros(n_rows, width + 1, dtype=torch.bool)
    is_excluded.view(-1).index_fill_(0, excluded.rows() * (width + 1) + columns, True)
    return logits.masked_fill_(is_excluded[:, :width], -math.inf)


def _best_columns(scores: Tensor, k: int) -> Tensor:
    """Finds the columns of each row's k best scores, in ascending order. Ties go to the lower."""
    best = scores.topk(k)
    last = best.values[:, -1:]
    is_tied = scores == last
    is_tied_in_best = best.values == last
    if scores.is_cpu and runs_eagerly(scores):  # elsewhere, asking would cost more than it saves
        is_every_tie_in = is_tied.count_nonzero() == is_tied_in_best.count_nonzero()
        if is_every_tie_in:
            return best.indices.sort().values
    # `topk` took any of the columns that tie with its last. Put the first ones in their places.
    earliness = torch.arange(scores.shape[1], 0, -1, dtype=torch.int32, device=scores.device)
    first_tied = torch.where(is_tied, earliness, 0).topk(k).indices
    turns = (is_tied_in_best.cumsum(1) - 1).clamp(min=0)
    return torch.where(is_tied_in_best, first_tied.gather(1, turns), best.indices).sort().values
