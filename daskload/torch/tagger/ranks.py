"""Chooses where a process trains, and joins it to the others under torchrun."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed

from daskload.torch.batch import Device


@dataclass(frozen=True)
class Rank:
    """Where this process trains."""

    device: torch.device
    number: int = 0
    world_size: int = 1


@contextmanager
def joined_ranks(device: Device | None) -> Iterator[Rank]:
    """Chooses the device, and under torchrun joins the other ranks for as long as it is open."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f'device is "{device}", but torch finds no GPU. Pass device="cpu".')
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    joins = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if joins:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        if distributed.is_initialized():
            yield Rank(device, distributed.get_rank(), distributed.get_world_size())
        else:
            yield Rank(device)
    finally:
        if joins:
            distributed.destroy_process_group()
