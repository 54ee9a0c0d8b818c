"""Streams batches on threads, and delivers them to a device: `Loader`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

import torch
from numpy.typing import ArrayLike
from torch.utils.data import SequentialSampler

from daskload.dataset.dataset import Dataset
from daskload.dataset.mixture import Mixture
from daskload.dataset.opening import open_dataset
from daskload.loading.epochs import Epochs
from daskload.loading.options import LoaderOptions
from daskload.loading.plan import shard_range
from daskload.loading.stream import Collate, EpochRemainder, Stream
from daskload.steps.base import Steps
from daskload.storage.location import Url
from daskload.torch.batch import Device, SparseBatch
from daskload.torch.collate import checked_transform, collate_on_cpu
from daskload.torch.trainer import (
    check_callback_is_installed,
    is_overfitting,
    is_resuming_training,
    recount_steps,
    steps_an_epoch,
)
from daskload.torch.transfer import CudaTransfer


class Loader(Epochs[SparseBatch]):
    """A dataset's rows, shuffled, a `SparseBatch` at a time. Each loop is the next epoch.

    Over all ranks, an epoch gives each row once, and every rank `len(loader)` batches.

    Args:
        dataset: A `Dataset`, a view of one, a dataset's URL, or the result of `daskload.mix`.
        batch_size: The rows in a batch, on each rank. The last two share the remainder evenly.
        fields: The fields for `batch.fields`; by default all but text. Others are not fetched.
        steps: Fitted steps, which are applied while reading. The loader's `n_features`, `n_labels`,
            `label_names` and `source_labels` describe the data after them.
        shuffle: Give each epoch a new order. With False, rows come in source order. With "stored",
            they come as they lie in the dataset, which is the quickest fixed order.
        seed: With the epoch, decides the order.
        drop_last: Give only full batches, and leave out the few rows that are over.
        buffer_bytes: The size of the shuffle buffer. By default it is 128 MiB, and grows up to
            1 GiB for rows that were never shuffled together. A loader holds up to twice as much.
        bucket_by_length: Batch together rows of similar length, to cut padding. True goes by the
            features' entries, and the name of a field of sequences by its items.
        groups: Give batches of whole groups, such as queries: the rows that share this field's
            value. `batch_size` then counts groups, and True for `bucket_by_length` batches those of
            similar size. The dataset must have been converted or saved with the same `groups`.
        group_rows: Cut each larger group at random into even sets of at most so many rows, anew in
            each epoch. Each set then counts as a group.
        weights: Draw rows in proportion to these, one for each row in source order, instead of once
            each. `batch.weights` has the factors that would undo this in a loss. They take 4 bytes
            of memory a row.
        epoch_rows: The rows drawn in an epoch. By default, as many as the dataset has.
        cache: Keep rows after their first read: "memory", or a folder on a local disk.
        cache_bytes: The cache's limit. By default a quarter of memory, or half of the free disk.
        rank: This process's number. By default from the process group, else from `RANK`.
        world_size: The number of processes, found likewise. 1 gives this process every row.
        threads: Threads that read and decode. By default up to 8, or 16 for remote storage.
        restart: By default, the loop after one that was left early is the whole next epoch. With
            False, it continues where that one stopped. With True, every loop is the same epoch, in
            the same order, until `set_epoch`.
        device: Where batches are delivered. Copies to a GPU run ahead of the training step.
        transform: Applied to each batch once it is on the device; the loop gets its result.

    Example:
        >>> loader = Loader(dataset, batch_size=2)
        >>> [tuple(batch.features.shape) for batch in loader]
        [(2, 2), (2, 2)]
        >>> loader.epoch
        1
    """

    prefetch_factor = None  # as in a `DataLoader` without workers; Accelerate reads it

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
        threads: int | None = None,
        restart: bool | None = None,
        device: Device | None = None,
        transform: Callable[[SparseBatch], Any] | None = None,
    ) -> None:
        options = LoaderOptions.from_arguments(locals())
        self._dataset = open_dataset(dataset) if isinstance(dataset, str | os.PathLike) else dataset
        super().__init__(Stream(self._dataset, options), threads, restart)
        self._device = torch.device("cpu" if device is None else device)
        self._moves_batches = self._device.type not in ("cpu", "cuda")
        self._transform = checked_transform(transform)
        check_callback_is_installed()
        self._epoch_numbers = _EpochNumbers()
        self._relayed: list[SparseBatch] = []
        if self._device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f'device is "{device}", but torch finds no GPU. Pass device="cpu".')

    @property
    def dataset(self) -> Dataset | Mixture:
        """The dataset, view or mixture that is loaded. Its length is its rows, over all ranks."""
        return self._dataset

    @property
    def batch_size(self) -> int:
        """The rows in a full batch, on each rank; or with `groups`, the groups."""
        return self._stream.batch_size

    @property
    def drop_last(self) -> bool:
        """Whether rows that do not fill a batch are left out."""
        return self._stream.drop_last

    @property
    def sampler(self) -> _Sampler:
        """For frameworks, which call its `set_epoch`. Its length is this rank's rows an epoch."""
        return _Sampler(self)

    @property
    def batch_sampler(self) -> _BatchSampler:
        """For Accelerate's `skip_first_batches`, which builds a `DataLoader` from it."""
        return _BatchSampler(self)

    @property
    def collate_fn(self) -> Callable[[list[Any]], SparseBatch]:
        """Gives that `DataLoader` the batch that `batch_sampler` has just drawn."""
        return self.batch_sampler.collate

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position, with any world size, batch size and buffer size.

        Args:
            state: What `state_dict` returned.

        Raises:
            ValueError: The state comes from other stored rows, or another view or seed.
        """
        super().load_state_dict(state)
        self._epoch_numbers = _EpochNumbers(n_doubtful=2)

    def _follow_trainer(self, epoch: int) -> None:
        """Calls `set_epoch`, correcting Lightning's count of the first epochs after a resume."""
        if self._repeats_epoch or not is_resuming_training():
            return self.set_epoch(epoch)
        numbers = self._epoch_numbers
        n_steps = steps_an_epoch()
        numbers.n_doubtful -= 1
        gap = epoch - numbers.ahead - self.epoch if numbers.n_doubtful >= 0 else 0
        if numbers.n_doubtful == 1 and gap <= 0:  # the first epoch after the resume
            recount_steps(len(self), self._n_steps_into_epoch() if self._position() else None)
        if gap == -1 and self._position() is None:
            return None  # saved in validation: it only winds up an epoch whose batches are done
        if gap > 0 and n_steps is not None:
            # Under max_steps it takes an epoch that it stopped within for finished, and after a
            # checkpoint at an epoch's end it ends the next at once. No rows are to be lost by that.
            if self._n_steps_into_epoch() < n_steps:
                numbers.ahead += gap
                return self._move_to(self.epoch, self._position())  # the next loop continues
            numbers.ahead += gap - 1  # limit_train_batches ended the epoch
        return self.set_epoch(epoch - numbers.ahead)

    def _n_steps_into_epoch(self) -> int:
        position = self._position()
        world_size = self._stream.ranks().world_size
        return len(self) - self._stream.schedule(position, world_size).n_steps if position else 0

    def _to_read(self, start: EpochRemainder) -> EpochRemainder:
        return replace(start, order=replace(start.order, epoch=0)) if is_overfitting() else start

    def _collator(self) -> Collate[SparseBatch]:
        if self._device.type == "cuda":
            return CudaTransfer(self._device).send
        return collate_on_cpu

    def _finished(self, batch: SparseBatch) -> Any:
        return self._transform(batch.to(self._device) if self._moves_batches else batch)


@dataclass
class _EpochNumbers:
    """How a trainer's epoch numbers stand to the loader's."""

    n_doubtful: int = 0  # how many of the next numbers may be wrong
    ahead: int = 0  # the trainer's number, less the loader's


class _Sampler(SequentialSampler):
    """Passes a framework's `set_epoch` on to the loader.

    With any other base class, Lightning's `overfit_batches` would try to rebuild a `DataLoader`.
    """

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._loader = loader
        self.set_epoch = loader._follow_trainer

    def __len__(self) -> int:
        stream = self._loader._stream
        if stream.drop_last:
            return len(self._loader) * stream.batch_size
        rank, world_size = stream.ranks()
        return len(shard_range(stream.n_items, world_size, rank))

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A Loader orders its rows as it reads them, so its sampler lists none. Loop over the "
            "loader, and read batch.row_ids."
        )


class _BatchSampler:
    """Relays a loader's batches through a `DataLoader` that was built from its attributes.

    That takes each step's indices from here, fetches them from the dataset, and collates the rows.
    The loader makes whole batches, so no index is left to fetch, and `collate` has the batch.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.batch_size, self.drop_last = loader.batch_size, loader.drop_last

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        # Accelerate skips from the epoch's start, so a loaded position must not count as well.
        self._loader._move_to(self._loader.epoch, None)
        for batch in self._loader:
            self._loader._relayed = [batch]
            yield []

    def collate(self, rows: list[Any]) -> SparseBatch:
        if rows or not self._loader._relayed:
            raise TypeError(
                "A Loader makes its own batches, and collates no other rows. For a DataLoader, use "
                "a SparseDataset and its collate."
            )
        return self._loader._relayed.pop()
