"""When a kernel of ours may stand in for torch's operations, and on how many threads."""

from collections.abc import Callable
from itertools import pairwise, starmap

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from daskload.support.threads import Threads, result_of

_LEAST_NUMBERS_A_THREAD = 2**19


def suits_kernels(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    is_float = tensor.dtype in (torch.float32, torch.float64)
    return is_plain and is_float and tensor.is_cpu and tensor.is_contiguous()


def runs_eagerly(*tensors: Tensor) -> bool:
    """Compilers, tracers and transforms follow only torch's own operations."""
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
    own, *spans = starmap(slice, pairwise(n_rows * part // n for part in range(n + 1)))
    with Threads() as threads:
        pool = threads.pool(n - 1, "kernel")
        others = [pool.submit(work, span) for span in spans]
        work(own)
        for other in others:
            result_of(other)
