"""Holds a batch's sequences as tensors, and pads them without waiting for a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from daskload.core import padding

# By size. NumPy lacks some of torch's dtypes, and padding needs only their bits.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class SequenceTensors(NamedTuple):
    offsets: Tensor
    values: Tensor
    longest_row: int = -1  # where it is known

    def with_arrays(self, change: Callable[[Tensor], Tensor]) -> SequenceTensors:
        """Applies `change` to the offsets and the values."""
        return SequenceTensors(change(self.offsets), change(self.values), self.longest_row)

    def padded(self, length: int | None, *, keeps_last: bool) -> tuple[Tensor, Tensor]:
        if length is None:
            length = self._longest()
        offsets, values, _ = self
        is_plain = not torch.compiler.is_compiling() and type(values) is Tensor
        if is_plain and values.is_cpu and not values.requires_grad:
            bits = values.view(_INTEGERS[values.element_size()]).numpy()
            rows, is_item = padding.padded(bits, offsets.numpy(), length, keeps_last=keeps_last)
            return torch.from_numpy(rows).view(values.dtype), torch.from_numpy(is_item)
        starts, stops = offsets[:-1, None], offsets[1:, None]
        steps = torch.arange(length, device=offsets.device)
        places = (stops - length if keeps_last else starts) + steps
        mask = (places >= starts) & (places < stops)
        # Padding reads one zero past the items.
        items = torch.cat([values, values.new_zeros(1)])
        return items[torch.where(mask, places, values.shape[0])], mask

    def _longest(self) -> int:
        if self.longest_row >= 0:
            return self.longest_row
        return int(self.offsets.diff().max()) if len(self.offsets) > 1 else 0
