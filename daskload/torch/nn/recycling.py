"""Large tensors whose memory is used again in the next training step.

Allocators give such memory back to the system between steps, and having it cleared anew takes
longer than the arithmetic that is done in it.
"""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from daskload.support.arrays import MIB, Array

_LEAST_BYTES, _MOST_BYTES = MIB, 128 * MIB
_spare: deque[Array] = deque(maxlen=4)  # its methods are atomic, so a finalizer may call them


def recycled(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty` on the CPU. Its memory is reused only once nothing refers to it."""
    n_bytes = math.prod(shape) * dtype.itemsize
    if not _LEAST_BYTES <= n_bytes <= _MOST_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = _spare_memory(n_bytes)
    in_use = memory[:n_bytes]
    weakref.finalize(in_use, _spare.append, memory)
    return torch.frombuffer(in_use, dtype=dtype).view(shape).detach()


def _spare_memory(n_bytes: int) -> Array:
    with suppress(IndexError):  # another thread took the last
        for _ in range(len(_spare)):
            if n_bytes <= len(memory := _spare.popleft()) <= 2 * n_bytes:
                return memory
            _spare.append(memory)
    return np.empty(n_bytes + n_bytes // 8, np.uint8)  # the next batch may need a little more
