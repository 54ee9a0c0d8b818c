"""Lets torch's `clip_grad_norm_` and `clip_grad_value_` take sparse gradients.

They fail only because torch has no sparse version of a few operations. Those are added through
`torch.library`, so that frameworks that call the two functions themselves work too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def allow_clipping_sparse_gradients() -> None:
    """Registers each operation that this version of torch lacks."""
    for operation, kernel, argument in [
        ("linalg_vector_norm", _vector_norm, 2),
        ("clamp_", _clamp, 0),
        ("clamp_min_", _clamp, 0),
        ("clamp_max_", _clamp_max, 0),
    ]:
        if _is_missing(getattr(torch.ops.aten, operation), argument):
            for backend in "SparseCPU", "SparseCUDA":
                _library.impl(operation, kernel, backend)


def _is_missing(operation: Callable[..., Any], argument: int) -> bool:
    try:
        operation(torch.ones(1, device="cpu").to_sparse(), argument)
    except NotImplementedError:
        return True
    return False


def _vector_norm(
    tensor: Tensor,
    order: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if dim is not None or keepdim:
        raise NotImplementedError("A sparse tensor has a vector norm only as a whole.")
    values = tensor.coalesce().values().flatten()
    if len(values) < tensor.numel():  # one zero does for all that are not stored
        values = torch.cat([values, values.new_zeros(1)])
    return torch.linalg.vector_norm(values, order, dtype=dtype)  # type: ignore[no-any-return]


def _clamp(tensor: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    if (low is not None and low > 0) or (high is not None and high < 0):
        raise NotImplementedError("A sparse tensor is clamped only to a range that holds 0.")
    summed = tensor.coalesce()  # a row that is there twice is clamped as its sum
    summed.values().clamp_(low, high)
    return tensor.copy_(summed)


def _clamp_max(tensor: Tensor, high: float) -> Tensor:
    return _clamp(tensor, None, high)
