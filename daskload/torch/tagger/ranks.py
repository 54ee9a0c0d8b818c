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

    def __str__(self) -> str:
        kind = "GPU" if self.device.type == "cuda" else self.device.type.upper()
        return f"{self.world_size} ranks ({kind})" if self.world_size > 1 else f"the {kind}"

    def greatest(self, number: float) -> float:
        """Gives the greatest of all ranks' numbers. All must call it."""
        if self.world_size == 1:
            return number
        tensor = torch.tensor(number, dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return float(tensor)


def n_local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def joined_ranks(device: Device | None) -> Iterator[Rank]:
    """Chooses the device, and under torchrun joins the other ranks for as long as it is open."""
    device = _chosen(device)
    if device.type == "cuda" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        torch.cuda.set_device(device)  # NCCL uses the current one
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


def _chosen(given: Device | None) -> torch.device:
    n_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    try:
        device = torch.device(given if given is not None else "cuda" if n_gpus else "cpu")
    except RuntimeError:
        raise ValueError(f'device is {given!r}. Pass "cpu", "cuda", or such as "cuda:1".') from None
    if device.type != "cuda":
        return device
    own = int(os.environ.get("LOCAL_RANK", 0))
    # A program that has joined its ranks has given each its device.
    if device.index is not None and n_local_ranks() > 1 and not distributed.is_initialized():
        raise ValueError(f'All ranks would share "{device}". Pass device="cuda", for one each.')
    number = own if device.index is None else device.index
    if number >= n_gpus:
        raise ValueError(
            f"Training needs GPU number {number}, counting from 0, and torch finds {n_gpus}. Use "
            'fewer ranks or another GPU, or pass device="cpu".'
        )
    return torch.device("cuda", number)
