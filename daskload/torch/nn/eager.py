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
    return not (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))
        or any(unpack_dual(tensor).tangent is not None for tensor in tensors)
    )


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
