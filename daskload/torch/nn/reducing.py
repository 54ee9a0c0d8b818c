"""Sums and joins tensors over the ranks of a process group."""

import logging
import threading
from typing import Any

import torch
from torch import Tensor

from daskload.core.threads import in_background

_PATIENCE_SECONDS = 20.0
_STILL_WAITING = (
    "%s() is still waiting for the other ranks to call it. If this rank evaluates alone, as with "
    "Loader(world_size=1), call %s(across_ranks=False)."
)


def group_backends() -> dict[str, str]:
    """Maps each type of device that the process group serves to its backend.

    `get_backend` would not do: it says "undefined" after a plain `init_process_group()`.
    """
    pairs = (pair.split(":") for pair in torch.distributed.get_backend_config().split(","))
    return dict(pairs)


def _reducing_device(own: Tensor) -> torch.device:
    """Picks the CPU if the group serves it; else this rank's GPU, which may not be current."""
    backends = group_backends()
    if "cpu" in backends:
        return torch.device("cpu")
    if own.device.type in backends:
        return own.device
    bound = getattr(torch.distributed.group.WORLD, "bound_device_id", None)
    return bound or torch.device(next(iter(backends)))


def joined_over_ranks(own: Tensor, caller: str) -> Tensor:
    """Concatenates the ranks' vectors, which may differ in length, on the CPU."""
    rank = torch.distributed.get_rank()
    lengths = own.new_zeros(torch.distributed.get_world_size(), dtype=torch.int64)
    lengths[rank] = len(own)
    lengths = over_ranks(lengths, caller)
    # Each rank fills its own stretch of zeros, so the sum has them all.
    joined = own.new_zeros(int(lengths.sum()))
    start = int(lengths[:rank].sum())
    joined[start : start + len(own)] = own
    return over_ranks(joined, caller) if len(joined) else joined.cpu()


def over_ranks(own: Tensor, caller: str, operation: Any = None) -> Tensor:
    """Reduces over the ranks, by default to a sum. `caller` is the method that the user called."""
    total = own.to(_reducing_device(own), copy=True)
    is_done = threading.Event()

    def remind() -> None:
        """A rank cannot tell whether the others will come, so it only says what it waits for."""
        if not is_done.wait(_PATIENCE_SECONDS):
            logging.getLogger("daskload").warning(_STILL_WAITING, caller, caller.rpartition(".")[2])

    in_background(remind, "reminder")
    try:
        torch.distributed.all_reduce(
            total, torch.distributed.ReduceOp.SUM if operation is None else operation
        )
        return total.cpu()
    finally:
        is_done.set()
