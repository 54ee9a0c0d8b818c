"""Lays a batch's rows out by their groups, without waiting for a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from daskload.core.arrays import Array
from daskload.torch.matrix import sent


class BatchGroups(NamedTuple):
    """Where a batch's groups start among its rows, and where the last ends."""

    offsets: Tensor
    longest: int = -1  # where it is known

    @classmethod
    def of(cls, offsets: Array) -> BatchGroups:
        return cls(torch.from_numpy(offsets), int(np.diff(offsets).max(initial=0)))

    def with_offsets(self, change: Callable[[Tensor], Tensor]) -> BatchGroups:
        return BatchGroups(change(self.offsets), self.longest)

    def of_rows(self, n_rows: int) -> Tensor:
        """Returns each row's group."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=n_rows)

    def padded(self, tensor: Tensor, n_rows: int) -> tuple[Tensor, Tensor]:
        """Gives a tensor of these rows as (groups, longest, ...), and its mask."""
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise TypeError(
                "by_group takes a dense tensor, such as a model's scores or batch.dense_features()."
            )
        if tensor.ndim == 0 or tensor.shape[0] != n_rows:
            raise ValueError(
                f"by_group takes a tensor whose first dimension is the batch's {n_rows} rows, not "
                f"one of shape {tuple(tensor.shape)}."
            )
        device, sizes = self.offsets.device, self.offsets.diff()
        longest = int(sizes.max()) if self.longest < 0 else self.longest
        mask = torch.arange(longest, device=device) < sizes[:, None]
        # Indexing by the mask would make the host wait for its count.
        groups = self.of_rows(n_rows)
        places = groups * longest + torch.arange(n_rows, device=device) - self.offsets[groups]
        tensor = sent(tensor, device)
        flat = tensor.new_zeros(mask.numel(), *tensor.shape[1:]).index_copy_(0, places, tensor)
        return flat.view(*mask.shape, *tensor.shape[1:]), mask
