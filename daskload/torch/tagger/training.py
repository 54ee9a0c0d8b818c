"""Runs the epochs of a tagger's networks, on one rank or several, and resumes from a checkpoint."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import daskload
from daskload import steps
from daskload.core.display import progress_bar
from daskload.storage.location import Location
from daskload.torch.batch import Device, SparseBatch
from daskload.torch.loader import Loader
from daskload.torch.nn.lazy_adam import LazyAdam
from daskload.torch.tagger import archive
from daskload.torch.tagger.network import Network, weights_of
from daskload.torch.tagger.plan import N_CANDIDATES, Plan
from daskload.torch.tagger.ranks import Rank
from daskload.torch.tagger.scorer import Proposer
from daskload.torch.tagger.shortlist import RowLists, Shortlist

# Without momentum, and with so large an epsilon, a row that is seldom touched moves by its
# gradient. Adam's usual settings would move it as far for a faint gradient as for a strong one.
_OPTIMIZER: dict[str, Any] = {"lr": 0.02, "betas": (0.0, 0.999), "eps": 0.01}
_CHECKPOINT_SECONDS = 60
_START_ANEW = "To start anew, delete it or pass overwrite=True."

logger = logging.getLogger("daskload.tagger")


class Checkpoint(NamedTuple):
    file: Location
    overwrite: bool  # if it is damaged, or of another run


def seeded(device: Device, *numbers: int) -> torch.Generator:
    """Makes a generator from a place in the run, so that a checkpoint need hold none."""
    [seed] = np.random.SeedSequence(numbers).generate_state(1, np.uint64)
    return torch.Generator(device).manual_seed(int(seed))


class Training:
    """One run of a plan's epochs over some rows."""

    def __init__(
        self,
        plan: Plan,
        shortlist: Shortlist,
        label_logits: Tensor,
        rows: daskload.Dataset,
        fitted: list[steps.Step],
        rank: Rank,
        seed: int,
    ) -> None:
        self._plan, self._shortlist, self._label_logits = plan, shortlist, label_logits
        self._rank, self._seed = rank, seed
        shape = len(shortlist.offsets) - 1, shortlist.n_labels
        with torch.random.fork_rng(devices=[]):  # layers draw from the user's generator
            self._each = [Network(plan, *shape) for _ in range(plan.n_networks)]
        generator = seeded("cpu", seed)
        for network in self._each:
            network.start(label_logits, generator)
        self._networks = nn.ModuleList(self._each).to(rank.device)
        batch_size = max(plan.batch_size // rank.world_size, 1)
        self._loader = Loader(rows, batch_size, fields=[], steps=fitted, seed=seed)
        self._optimizer = LazyAdam(self._networks.parameters(), **_OPTIMIZER)
        self._n_steps = 0
        self._done = 0.0  # in epochs, which unlike steps are the same on any number of ranks

    def epochs(self, checkpoint: Checkpoint | None, progress: bool | None) -> Iterator[int]:
        """Trains, and gives the number of epochs done after each."""
        if checkpoint:
            self._resume(checkpoint)
        models: list[Any] = list(self._networks)
        if self._rank.world_size > 1:
            models = list(map(DistributedDataParallel, models))
        loader, n_rows = self._loader, len(self._loader.dataset)
        due = time.monotonic() + _CHECKPOINT_SECONDS
        with progress_bar("train", self._plan.epochs * n_rows, "row", progress=progress) as bar:
            bar.update(round(self._done * n_rows))
            for epoch in range(loader.epoch, self._plan.epochs):
                for batch in loader:
                    self._step(models, batch)
                    self._done += 1 / len(loader)
                    bar.update(len(batch) * self._rank.world_size)
                    if checkpoint and self._rank.number == 0 and time.monotonic() >= due:
                        self._save(checkpoint.file)
                        due = time.monotonic() + _CHECKPOINT_SECONDS
                bar.clear()
                yield epoch + 1

    def proposer(self) -> Proposer:
        """Gives what has been learnt so far. Further epochs may change its weights."""
        return Proposer(self._shortlist, weights_of(self._each), self._label_logits.numpy())

    def _step(self, models: list[Any], batch: SparseBatch) -> None:
        rank = self._rank
        wrong = self._wrong_candidates(batch)
        batch = batch.to(rank.device)
        generator = seeded(rank.device, self._seed, self._n_steps, rank.number)
        left = max(1 - self._done / self._plan.epochs, 0)
        self._optimizer.param_groups[0]["lr"] = _OPTIMIZER["lr"] * left
        self._optimizer.zero_grad()
        for model in models:
            # The ranks' gradients are averaged, and the optimizer's settings are for their sum.
            (model(batch, wrong, generator) * rank.world_size).backward()
        self._optimizer.step()
        self._n_steps += 1

    def _wrong_candidates(self, batch: SparseBatch) -> Tensor | None:
        """Finds them on the CPU."""
        if not self._plan.trains_on_shortlist:
            return None
        assert batch.label_offsets is not None
        assert batch.label_indices is not None
        features = batch.feature_offsets, batch.feature_indices, batch.feature_values
        given = RowLists(batch.label_offsets.numpy(), batch.label_indices.numpy())
        found = self._shortlist.propose(
            RowLists(*(each.numpy() for each in features)), N_CANDIDATES, given
        )
        return torch.from_numpy(found.labels).to(self._rank.device)

    def _identity(self) -> dict[str, Any]:
        """What a checkpoint must share with this run. The loader compares the rows and the seed."""
        return asdict(self._plan) | {"n_features": self._loader.n_features}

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

    def _resume(self, checkpoint: Checkpoint) -> None:
        file, rank = checkpoint.file, self._rank
        try:
            if file.exists():
                self._load(file)
        except daskload.InputError:
            if not checkpoint.overwrite:
                raise
        if rank.greatest(self._n_steps) != -rank.greatest(-self._n_steps):
            raise daskload.InputError(
                f"The ranks find different checkpoints in {file}. Choose a place that all of them "
                "see, and move the first rank's file there."
            )
        if self._n_steps and rank.number == 0:
            logger.info("Resuming from %s, after %.2f epochs.", file, self._done)

    def _load(self, file: Location) -> None:
        with archive.reading(file, "checkpoint", _START_ANEW) as (facts, arrays):
            try:
                if facts["run"] != self._identity():
                    raise ValueError
                self._loader.load_state_dict(facts["loader"])
            except ValueError:
                raise daskload.InputError(
                    f"{file} is the checkpoint of a run on other data, or with other options. "
                    f"Repeat that run to finish it. {_START_ANEW}"
                ) from None
            for name, weight in self._networks.state_dict().items():
                weight.copy_(torch.from_numpy(arrays.pop(f"network.{name}")))
            states: dict[int, dict[str, Tensor]] = {}
            for key, array in arrays.items():
                _, number, name = key.split(".")
                states.setdefault(int(number), {})[name] = torch.from_numpy(array)
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": states})
            self._n_steps, self._done = facts["n_steps"], facts["done"]
