"""`Loader`: the stream on threads, delivered to a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import ArrayLike

from daskload.dataset.dataset import Dataset
from daskload.dataset.mixture import Mixture
from daskload.store.location import Url
from daskload.stream.epochs import Epochs
from daskload.stream.stream import BUFFER_BYTES, Collate, Stream
from daskload.torch.batch import Device, SparseBatch, checked_transform, collate_on_cpu
from daskload.torch.transfer import CudaTransfer


class Loader(Epochs[SparseBatch]):
    """Shuffled `SparseBatch`es of a dataset. Each loop over it is the next epoch.

    Over all ranks, an epoch gives each row once, and every rank `len(loader)` batches. After a
    loop is left early, the next one goes on from the following batch.

    Args:
        dataset: A `Dataset`, a view of one, a dataset's URL, or the result of `daskload.mix`.
        batch_size: Rows in a batch. The last two batches share the remainder evenly.
        shuffle: Give each epoch a new order. Otherwise rows come in stored order.
        seed: With the epoch, decides the order.
        drop_last: Give only full batches, and leave out the few rows that are over.
        buffer_bytes: The decoded rows that are shuffled together. Memory use is about twice this.
        bucket_by_length: Batch together rows of similar length, to cut padding.
        weights: Draw rows in proportion to these, one for each row in source order, instead of
            once each. `batch.weights` then corrects for it.
        epoch_rows: The rows drawn in an epoch. By default, as many as the dataset has.
        cache: Keep decoded rows after their first read: "memory", or a folder on a local disk.
        cache_bytes: Its limit. By default a quarter of the memory, or half of the free disk.
        rank: This process's number. By default from the process group, else from `RANK`.
        world_size: The number of processes, found likewise. 1 gives this process every row.
        threads: Threads that read and decode. By default up to 8, or 16 for remote storage.
        device: Where batches are delivered. Copies to a GPU run ahead of the training step.
        transform: Applied to each batch once it is on the device; the loop gets its result.
    """

    def __init__(
        self,
        dataset: Dataset | Mixture | Url,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        buffer_bytes: int = BUFFER_BYTES,
        bucket_by_length: bool = False,
        weights: ArrayLike | None = None,
        epoch_rows: int | None = None,
        cache: Url | None = None,
        cache_bytes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        threads: int | None = None,
        device: Device | None = None,
        transform: Callable[[SparseBatch], Any] | None = None,
    ) -> None:
        super().__init__(Stream(locals()), threads)
        self._device = torch.device("cpu" if device is None else device)
        self._transform = checked_transform(transform) or _unchanged
        if self._device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f'device is "{device}", but torch finds no GPU. Pass device="cpu".')

    @property
    def sampler(self) -> Loader:
        """The loader itself: training frameworks call `loader.sampler.set_epoch`."""
        return self

    def _handlers(self) -> tuple[Collate[Any], Callable[[Any], SparseBatch]]:
        device, transform = self._device, self._transform
        if device.type == "cpu":
            return collate_on_cpu, lambda packed: transform(packed())
        if device.type != "cuda":
            return collate_on_cpu, lambda packed: transform(packed().to(device))
        transfer = CudaTransfer(device)
        return transfer.send, lambda in_flight: transform(transfer.receive(in_flight))


def _unchanged(batch: SparseBatch) -> SparseBatch:
    return batch
