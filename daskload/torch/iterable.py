"""Streams batches inside a `DataLoader`'s worker processes: `SparseIterableDataset`."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from numpy.typing import ArrayLike
from torch.utils.data import IterableDataset, get_worker_info

from daskload.core.arguments import whole_number
from daskload.dataset.dataset import Dataset
from daskload.dataset.mixture import Mixture
from daskload.loading.batch_schema import DescribesBatches
from daskload.loading.checkpoint import Checkpoints, WorkerPosition
from daskload.loading.options import LoaderOptions, Ranks, process_group
from daskload.loading.plan import shard_range
from daskload.loading.stream import Stream
from daskload.steps.base import Steps
from daskload.storage.location import Url
from daskload.torch.batch import SparseBatch
from daskload.torch.collate import checked_transform, collate_on_cpu
from daskload.torch.epoch_counter import EpochCounter, Loop
from daskload.torch.trainer import (
    check_callback_is_installed,
    is_overfitting,
    reloads_every_epoch,
    training_epoch_on,
)


class SparseIterableDataset(DescribesBatches, IterableDataset[SparseBatch]):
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
        bucket_by_length: bool | str = False,
        groups: str | None = None,
        group_rows: int | None = None,
        weights: ArrayLike | None = None,
        epoch_rows: int | None = None,
        cache: Url | None = None,
        cache_bytes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        transform: Callable[[SparseBatch], Any] | None = None,
    ) -> None:
        options = LoaderOptions.from_arguments(locals())
        self._stream = Stream(dataset, options, across_processes=True)
        self._checkpoints = Checkpoints(self._stream)
        self._batch_schema = self._stream.batch_schema
        self._transform = checked_transform(transform)
        check_callback_is_installed()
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
        """Begins an epoch, or in a worker that worker's shard of it."""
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
    """Yields one worker's shard of an epoch. `StatefulDataLoader` saves and restores it."""

    def __init__(self, dataset: SparseIterableDataset, loop: Loop) -> None:
        worker = get_worker_info()
        self._n_workers = worker.num_workers if worker else 1
        self._dataset = dataset
        self._stream = dataset._stream
        self._ranks = dataset._ranks()
        self._least_epoch = loop.least_epoch
        self._position = WorkerPosition(
            epoch=loop.epoch,
            shard=worker.id if worker else 0,
            n_done=0,
            window=self._stream.worker_window(self._ranks.world_size),
            # A DataLoader asks its workers in turn, so only that keeps batches in source order.
            takes_turns=self._stream.shuffle is False,
        )
        self._batches: Generator[SparseBatch, None, None] | None = None

    def __iter__(self) -> _WorkerBatches:
        return self

    def __next__(self) -> Any:
        self._batches = self._batches or self._start()
        batch = next(self._batches)
        self._position.n_done += 1
        return self._dataset._transform(batch)

    def state_dict(self) -> dict[str, Any]:
        return self._dataset._checkpoints.save_worker(self._position, self._settings())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the saved position, unless `set_epoch` or a trainer has chosen a later epoch."""
        checkpoints = self._dataset._checkpoints
        saved = checkpoints.load_worker(state, self._settings(), self._position.shard)
        self._batches = None
        if saved.epoch >= self._least_epoch:
            self._position = saved
        else:
            # torchdata first asks the worker after the one that ended the saved epoch. With the
            # first shard given to that one, batches come in the order of an unbroken run.
            n_steps = self._stream.n_steps(self._ranks.world_size)
            shard = (saved.shard - n_steps) % self._n_workers
            self._position = replace(self._position, epoch=self._least_epoch, shard=shard, n_done=0)
        self._dataset._epochs.resume(self._position.epoch)

    def _settings(self) -> dict[str, Any]:
        sizes = {"world_size": self._ranks.world_size, "num_workers": self._n_workers}
        return {**self._stream.layout, **sizes}

    def _steps(self) -> range:
        n_steps = self._stream.n_steps(self._ranks.world_size)
        if self._position.takes_turns:
            return range(self._position.shard, n_steps, self._n_workers)
        return shard_range(n_steps, self._n_workers, self._position.shard)

    def _start(self) -> Generator[SparseBatch, None, None]:
        stream, position = self._stream, self._position
        start = stream.start_of(position.epoch, self._ranks.world_size, position.window)
        steps = self._steps()[position.n_done :]
        threads = -(-stream.default_threads // self._n_workers)
        return stream.batches(start, self._ranks, steps, collate_on_cpu, threads)
