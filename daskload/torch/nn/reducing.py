"""Totals over the ranks of a process group."""

import logging
import threading
from typing import Any

import torch
from torch import Tensor

_PATIENCE_SECONDS = 20.0
_STILL_WAITING = (
    "%s() is still waiting for the other ranks to call it. If this rank evaluates alone, as with "
    "Loader(world_size=1), call %s(across_ranks=False)."
)


def over_ranks(own: Tensor, caller: str, operation: Any = None) -> Tensor:
    """By default the sum. `caller` is the method that the user has called."""
    total = own.to("cuda" if torch.distributed.get_backend() == "nccl" else "cpu", copy=True)
    # A rank cannot tell whether the others will come, so it can only say what it waits for.
    message = [_STILL_WAITING, caller, caller.rpartition(".")[2]]
    reminder = threading.Timer(_PATIENCE_SECONDS, logging.getLogger("daskload").warning, message)
    reminder.start()
    try:
        torch.distributed.all_reduce(
            total, torch.distributed.ReduceOp.SUM if operation is None else operation
        )
        return total.cpu()
    finally:
        reminder.cancel()
