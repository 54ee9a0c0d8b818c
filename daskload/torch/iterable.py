"""`SparseIterableDataset`: the stream inside DataLoader's worker processes."""

from __future__ import annotations

import json
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike
from torch.utils.data import IterableDataset, get_worker_info

from daskload.core.arguments import whole_number
from daskload.dataset.dataset import Dataset
from daskload.dataset.mixture import Mixture
from daskload.loading.batch_schema import Delivers
from daskload.loading.checkpoint import Checkpoints
from daskload.loading.options import Ranks, StreamOptions, process_group
from daskload.loading.plan import share
from daskload.loading.stream import Stream, WindowPlan
from daskload.steps.base import Steps
from daskload.storage.location import Url
from daskload.torch.batch import SparseBatch
from daskload.torch.collate import collate_on_cpu
from daskload.torch.epoch_counter import EpochCounter, Loop
from daskload.torch.trainer import is_overfitting, reloads_every_epoch, training_epoch_on
from daskload.torch.transforms import checked_transform

_OF_SHARE = " of share "  # in a state, whose keys are fixed


class SparseIterableDataset(Delivers, IterableDataset[SparseBatch]):
    """Whole batches for `DataLoader(..., batch_size=None)`. Each worker reads its own row groups.

    Each loop is the next epoch. To resume within one, use torchdata's `StatefulDataLoader`.
    The arguments are as in `Loader`, except that `transform` runs in the workers.

    Example:
        >>> rows = daskload.torch.SparseIterableDataset(dataset, batch_size=2)
        >>> [len(batch) for batch in torch.utils.data.DataLoader(rows, batch_size=None)]
        [2, 2]
    """

    def __init__(
        self,
        dataset: Dataset | Mixture | Url,
        batch_size: int,
        *,
        fields: str | Sequence[str] | None = None,
        steps: Steps | None = None,
        shuffle: bool | Literal["stored"] = True,
        seed: int = 0,
        drop_last: bool = False,
        buffer_bytes: int | None = None,
        bucket_by_length: bool = False,
        weights: ArrayLike | None = None,
        epoch_rows: int | None = None,
        cache: Url | None = None,
        cache_bytes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        transform: Callable[[SparseBatch], Any] | None = None,
    ) -> None:
        options = StreamOptions(
            batch_size=batch_size,
            fields=fields,
            steps=steps,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            buffer_bytes=buffer_bytes,
            bucket_by_length=bucket_by_length,
            weights=weights,
            epoch_rows=epoch_rows,
            cache=cache,
            cache_bytes=cache_bytes,
            rank=rank,
            world_size=world_size,
        )
        self._stream = Stream(dataset, options, across_processes=True)
        self._checkpoints, self._delivery = Checkpoints(self._stream), self._stream.delivery
        self._transform = checked_transform(transform)
        self._epochs = EpochCounter()
        self._parent_group: Ranks | None = None
        self._stream.load_kernels(collate_on_cpu)  # once, not in every forked worker

    def __len__(self) -> int:
        """This rank's batches in an epoch, over all its workers."""
        # Of all that Lightning does with a dataset, only this call is sure to be in its process.
        trainers_epoch = training_epoch_on(self)
        if trainers_epoch is not None and is_overfitting():
            self._epochs.follow_trainer(0, repeats=True)
        elif trainers_epoch is not None:
            self._epochs.follow_trainer(trainers_epoch, repeats=reloads_every_epoch())
        return self._stream.n_steps(self._ranks().world_size)

    def __iter__(self) -> _WorkerBatches:
        """Begins an epoch, or in a worker that worker's part of it."""
        return _WorkerBatches(self, self._epochs.begin_loop())

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group of its own to ask.
        return self.__dict__ | {"_parent_group": process_group() or self._parent_group}

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next loop gives."""
        return self._epochs.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make every loop a given epoch, until the next call. It reaches persistent workers too.

        Args:
            epoch: The epoch's number, from 0.
        """
        self._epochs.choose(whole_number("epoch", epoch, minimum=0))

    def _ranks(self) -> Ranks:
        return self._stream.ranks(self._parent_group)


class _WorkerBatches:
    """One worker's run of an epoch. `StatefulDataLoader` saves and restores it."""

    def __init__(self, dataset: SparseIterableDataset, loop: Loop) -> None:
        worker = get_worker_info()
        self._share, self._n_workers = (worker.id, worker.num_workers) if worker else (0, 1)
        self._dataset, self._stream, self._ranks = dataset, dataset._stream, dataset._ranks()
        self._least_epoch, self._epoch, self._n_done = loop.least_epoch, loop.epoch, 0
        self._window = self._stream.worker_window(self._ranks.world_size)
        # A DataLoader asks its workers in turn, so only that keeps batches in source order.
        self._takes_turns = self._stream.shuffle is False
        self._batches: Generator[SparseBatch, None, None] | None = None

    def __iter__(self) -> _WorkerBatches:
        return self

    def __next__(self) -> Any:
        self._batches = self._batches or self._start()
        batch = next(self._batches)
        self._n_done += 1
        return self._dataset._transform(batch)

    def state_dict(self) -> dict[str, Any]:
        position = {"epoch": self._epoch, "batches_done": f"{self._n_done}{_OF_SHARE}{self._share}"}
        # A state's keys are fixed, so this one, which was a number once, has the whole plan.
        position["buffer_bytes"] = json.dumps([self._window._asdict(), self._takes_turns])
        return {**self._dataset._checkpoints.header, **self._settings(), **position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the saved position, unless `set_epoch` or a trainer has chosen a later epoch."""
        self._dataset._checkpoints.check(state, self._settings(), "batches_done")
        n_done, _, saved_share = str(state["batches_done"]).partition(_OF_SHARE)
        self._share, self._batches = int(saved_share or self._share), None
        if state["epoch"] >= self._least_epoch:
            self._epoch, self._n_done = state["epoch"], int(n_done)
            self._window, self._takes_turns = self._saved_plan(state["buffer_bytes"])
        else:
            # torchdata first asks the worker after the one that ended the saved epoch. With the
            # first share given to that one, batches come in the order of an unbroken run.
            n_steps = self._stream.n_steps(self._ranks.world_size)
            self._share = (self._share - n_steps) % self._n_workers
            self._epoch, self._n_done = self._least_epoch, 0
        self._dataset._epochs.resume(self._epoch)

    def _saved_plan(self, saved: str | int) -> tuple[WindowPlan, bool]:
        if isinstance(saved, str):
            window, takes_turns = json.loads(saved)
            return WindowPlan(**window), takes_turns
        return self._stream.worker_window(self._ranks.world_size, earlier_buffer=saved), False

    def _settings(self) -> dict[str, Any]:
        sizes = {"world_size": self._ranks.world_size, "num_workers": self._n_workers}
        return {**self._stream.layout, **sizes}

    def _steps(self) -> range:
        n_steps = self._stream.n_steps(self._ranks.world_size)
        if self._takes_turns:
            return range(self._share, n_steps, self._n_workers)
        return share(n_steps, self._n_workers, self._share)

    def _start(self) -> Generator[SparseBatch, None, None]:
        stream = self._stream
        start = stream.start_of(self._epoch, self._ranks.world_size, self._window)
        threads = -(-stream.default_threads // self._n_workers)
        return stream.batches(
            start, self._ranks, self._steps()[self._n_done :], collate_on_cpu, threads
        )
