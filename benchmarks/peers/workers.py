"""Runs a peer in DataLoader workers, which hand over NumPy arrays: quicker than tensors."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from benchmarks.epochs import Batch, Epoch


class _Batches(IterableDataset[Any]):
    def __init__(self, make: Callable[[], Iterator[Batch]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Batch]:
        return self._make()


def on_workers(make: Callable[[], Iterator[Batch]], n_workers: int) -> Epoch:
    """With none, `make` runs in this process. It must find its own share of the rows."""
    if n_workers == 0:
        return make
    loader = DataLoader(
        _Batches(make),
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=n_workers,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return lambda: loader
