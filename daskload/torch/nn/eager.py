"""Decides when our kernels may stand in for torch's, and gives them threads and memory."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from daskload.core.arrays import MIB, Array
from daskload.core.threads import Threads, result_of

_LEAST_NUMBERS_A_THREAD = 2**19
_LEAST_BYTES, _MOST_BYTES = MIB, 128 * MIB  # of a tensor that is recycled

_spare: deque[Array] = deque(maxlen=4)  # its methods are atomic, so a finalizer may call them


def suits_kernels(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    is_float = tensor.dtype in (torch.float32, torch.float64)
    return is_plain and is_float and tensor.is_cpu and tensor.is_contiguous()


def runs_eagerly(*tensors: Tensor) -> bool:
    """Whether no compiler, tracer or transform is at work. They follow only torch's operations."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    try:
        is_transformed = torch._C._are_functorch_transforms_active()
        is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))
    except AttributeError:  # both are private to torch, and its own operations are always right
        return False
    has_tangent = any(unpack_dual(tensor).tangent is not None for tensor in tensors)
    return not (is_transformed or is_batched or has_tangent)


def is_being_compiled() -> bool:
    """Whether `torch.compile` is tracing, and not `torch.export`, which needs no gradients."""
    is_exporting = getattr(torch.compiler, "is_exporting", None)  # since torch 2.7
    return torch.compiler.is_dynamo_compiling() and not (is_exporting and is_exporting())


def on_threads(work: Callable[[slice], None], n_rows: int, width: int) -> None:
    """Calls `work` with spans of the rows, on as many threads as torch uses."""
    n = min(torch.get_num_threads(), n_rows * width // _LEAST_NUMBERS_A_THREAD + 1)
    if n == 1:
        return work(slice(0, n_rows))
    edges = [n_rows * number // n for number in range(n + 1)]
    own, *spans = starmap(slice, pairwise(edges))
    with Threads() as threads:
        pool = threads.pool(n - 1, "kernel")
        others = [pool.submit(work, span) for span in spans]
        work(own)
        for other in others:
            result_of(other)
    return None


def recycled(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Makes an empty tensor on the CPU, whose memory is reused once nothing refers to it.

    Allocators give large blocks back to the system between training steps, and having them cleared
    anew takes longer than the arithmetic that is done in them.
    """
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
            memory = _spare.popleft()
            if n_bytes <= len(memory) <= 2 * n_bytes:
                return memory
            _spare.append(memory)
    return np.empty(n_bytes + n_bytes // 8, np.uint8)  # the next batch may need a little more
