"""Augments batches, for `transform=`. Like dropout, these draw on torch's global generator."""

from dataclasses import dataclass

import torch
from torch import Tensor

from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.torch.batch import SparseBatch, features_of, groups_of, labels_of, with_matrices
from daskload.torch.matrix import CsrTensors


@dataclass(frozen=True)
class FeatureDropout:
    """A loader's `transform` that sets random features to zero, and scales the rest by 1 / (1 - p).

    Args:
        p: The probability that an entry is set to zero.
    """

    p: float = 0.1

    def __post_init__(self) -> None:
        if not 0 <= self.p < 1:
            raise ValueError(f"p must be at least 0 and below 1, not {self.p}.")

    def __call__(self, batch: SparseBatch) -> SparseBatch:
        features = features_of(batch)
        values = torch.nn.functional.dropout(_as_floats(features.values), self.p)
        return with_matrices(batch, {FEATURES: features._replace(values=values)})


@dataclass(frozen=True)
class MixUp:
    """A loader's `transform` that blends each row with another of its batch, or of its group.

    A row keeps the larger share of itself, and its id. Its labels are blended alike, into soft
    targets. Fields are not blended. On a GPU, the CPU waits here to learn how many entries the
    result has.

    Args:
        alpha: The share is drawn from Beta(alpha, alpha). A larger `alpha` blends more.
    """

    alpha: float = 0.2

    def __post_init__(self) -> None:
        if not self.alpha > 0:
            raise ValueError(f"alpha must be above 0, not {self.alpha}.")

    def __call__(self, batch: SparseBatch) -> SparseBatch:
        alpha = torch.tensor(float(self.alpha), device="cpu")
        shares = torch.distributions.Beta(alpha, alpha).sample((len(batch),))
        lent = torch.minimum(shares, 1 - shares).to(batch.device)
        takers = torch.randperm(len(batch), device=batch.device)
        if groups := groups_of(batch):
            takers = takers[groups.of_rows(len(batch))[takers].argsort(stable=True)]
        mixed = {FEATURES: _mixed(features_of(batch), takers, lent)}
        if batch.label_offsets is not None:
            mixed[LABELS] = _mixed(labels_of(batch), takers, lent)
        return with_matrices(batch, mixed)


def _as_floats(values: Tensor) -> Tensor:
    return values if values.is_floating_point() else values.float()


def _mixed(matrix: CsrTensors, takers: Tensor, lent: Tensor) -> CsrTensors:
    """Blends row i into row `takers[i]`, of which it becomes the share `lent[takers[i]]`."""
    rows, values = matrix.rows(), _as_floats(matrix.values)
    cells = torch.stack([torch.cat([rows, takers[rows]]), matrix.indices.long().repeat(2)])
    lent = lent.to(values.dtype)
    shares = torch.cat([1 - lent[rows], lent[takers[rows]]])
    summed = torch.sparse_coo_tensor(
        cells, values.repeat(2) * shares, matrix.shape, device=cells.device, check_invariants=False
    ).coalesce()
    rows, columns = summed.indices()
    offsets = torch.searchsorted(rows, torch.arange(len(takers) + 1, device=rows.device))
    return CsrTensors(offsets, columns, summed.values(), matrix.n_columns)
