"""Runs the epochs of a tagger's networks, on one rank or several, and resumes from a checkpoint."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

import daskload
from daskload import steps
from daskload.core.display import progress_bar
from daskload.storage.location import Location
from daskload.torch.batch import Device, SparseBatch
from daskload.torch.loader import Loader
from daskload.torch.nn.lazy_adam import LazyAdam
from daskload.torch.tagger import archive
from daskload.torch.tagger.scorer import Scorer
from daskload.torch.tagger.shortlist import Entries

# Without momentum, and with so large an epsilon, a row that is seldom touched moves by its
# gradient. Adam's usual settings would move it as far for a faint gradient as for a strong one.
_OPTIMIZER: dict[str, Any] = {"lr": 0.02, "betas": (0.0, 0.999), "eps": 0.01}
_CHECKPOINT_SECONDS = 60
_START_ANEW = "Delete it to start anew."

logger = logging.getLogger("daskload.tagger")


class OtherRunError(daskload.InputError):
    """A checkpoint is not of this run."""


@dataclass(frozen=True)
class Place:
    """Where this process trains."""

    device: torch.device
    rank: int = 0
    world_size: int = 1


@contextmanager
def joined_ranks(device: Device | None) -> Iterator[Place]:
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
            yield Place(device, distributed.get_rank(), distributed.get_world_size())
        else:
            yield Place(device)
    finally:
        if joins:
            distributed.destroy_process_group()


def seeded(device: Device, *numbers: int) -> torch.Generator:
    """Makes a generator from a place in the run, so that a checkpoint need hold none."""
    [seed] = np.random.SeedSequence(numbers).generate_state(1, np.uint64)
    return torch.Generator(device).manual_seed(int(seed))


class Training:
    """One run of a scorer's epochs over some rows."""

    def __init__(
        self,
        scorer: Scorer,
        rows: daskload.Dataset,
        fitted: list[steps.Step],
        place: Place,
        seed: int,
    ) -> None:
        self._scorer, self._place, self._seed = scorer, place, seed
        self._networks = scorer.networks.to(place.device)
        batch_size = max(scorer.plan.batch_size // place.world_size, 1)
        self._loader = Loader(rows, batch_size, fields=[], steps=fitted, seed=seed)
        self._optimizer = LazyAdam(self._networks.parameters(), **_OPTIMIZER)
        self._n_steps = 0
        self._done = 0.0  # in epochs, which unlike steps are the same on any number of ranks

    def run(
        self, checkpoint: Location | None, after_epoch: Callable[[int], None], progress: bool | None
    ) -> None:
        if checkpoint and checkpoint.exists():
            self._resume(checkpoint)
        models: list[Any] = list(self._networks)
        if self._place.world_size > 1:
            models = list(map(DistributedDataParallel, models))
        loader, n_rows = self._loader, len(self._loader.dataset)
        due = time.monotonic() + _CHECKPOINT_SECONDS
        shows = progress if self._place.rank == 0 else False
        with progress_bar("train", self._scorer.plan.epochs * n_rows, "row", progress=shows) as bar:
            bar.update(round(self._done * n_rows))
            for epoch in range(loader.epoch, self._scorer.plan.epochs):
                for batch in loader:
                    self._step(models, batch)
                    self._done += 1 / len(loader)
                    bar.update(len(batch) * self._place.world_size)
                    if checkpoint and self._place.rank == 0 and time.monotonic() >= due:
                        self._save(checkpoint)
                        due = time.monotonic() + _CHECKPOINT_SECONDS
                bar.clear()
                after_epoch(epoch + 1)

    def _step(self, models: list[Any], batch: SparseBatch) -> None:
        place = self._place
        wrong = self._wrong_candidates(batch)
        batch = batch.to(place.device)
        generator = seeded(place.device, self._seed, self._n_steps, place.rank)
        left = max(1 - self._done / self._scorer.plan.epochs, 0)
        self._optimizer.param_groups[0]["lr"] = _OPTIMIZER["lr"] * left
        self._optimizer.zero_grad()
        for model in models:
            # The ranks' gradients are averaged, and the optimizer's settings are for their sum.
            (model(batch, wrong, generator) * place.world_size).backward()
        self._optimizer.step()
        self._n_steps += 1

    def _wrong_candidates(self, batch: SparseBatch) -> Tensor | None:
        """Finds them on the CPU."""
        shortlist = self._scorer.shortlist
        if not self._scorer.plan.trains_on_shortlist:
            return None
        assert batch.label_offsets is not None
        assert batch.label_indices is not None
        features = batch.feature_offsets, batch.feature_indices, batch.feature_values
        given = Entries(batch.label_offsets.numpy(), batch.label_indices.numpy())
        found = shortlist.propose(
            Entries(*(each.numpy() for each in features)), self._scorer.width, given
        )
        return torch.from_numpy(found.labels).to(self._place.device)

    def _identity(self) -> dict[str, Any]:
        """What a checkpoint must share with this run. The loader compares the rows and the seed."""
        return asdict(self._scorer.plan) | {"n_features": self._loader.n_features}

    def _save(self, file: Location) -> None:
        tensors = {f"network.{name}": each for name, each in self._networks.state_dict().items()}
        for number, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{number}.{name}": each for name, each in state.items()}
        facts = {
            "run": self._identity(),
            "loader": self._loader.state_dict(),
            "n_steps": self._n_steps,
            "done": self._done,
        }
        archive.write(
            file, "checkpoint", facts, {n: each.cpu().numpy() for n, each in tensors.items()}
        )

    def _resume(self, file: Location) -> None:
        with archive.reading(file, "checkpoint", _START_ANEW) as (facts, arrays):
            try:
                if facts["run"] != self._identity():
                    raise ValueError("Its sizes or epochs differ.")
                self._loader.load_state_dict(facts["loader"])
            except ValueError as error:
                raise OtherRunError(
                    f"{file} is the checkpoint of a run on other data, or with other options. "
                    f"{error} Repeat that run to finish it. {_START_ANEW}"
                ) from None
            weights: dict[str, Tensor] = {}
            states: dict[int, dict[str, Tensor]] = {}
            for key, array in arrays.items():
                owner, _, name = key.partition(".")
                if owner == "network":
                    weights[name] = torch.from_numpy(array)
                else:
                    number, _, name = name.partition(".")
                    states.setdefault(int(number), {})[name] = torch.from_numpy(array)
            self._networks.load_state_dict(weights)
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": states})
            self._n_steps, self._done = facts["n_steps"], facts["done"]
        if self._place.rank == 0:
            logger.info("Resuming from %s, after %.2f epochs.", file, self._done)
