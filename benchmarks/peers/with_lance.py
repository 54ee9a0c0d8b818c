"""Lance's plain scan into Arrow: in stored order, and without tensors."""

from pathlib import Path

import lance

from benchmarks.epochs import Epoch
from benchmarks.peers.scans import as_batch, table_of
from benchmarks.peers.shuffled import Shuffled


def write(source: Shuffled, folder: Path, *, version: str) -> None:
    lance.write_dataset(table_of(source), folder / "table.lance", data_storage_version=version)


def open_epoch(folder: Path, buffer_rows: int, *, rows: int) -> Epoch:
    dataset = lance.dataset(folder / "table.lance")
    return lambda: map(as_batch, dataset.to_batches(batch_size=rows))
