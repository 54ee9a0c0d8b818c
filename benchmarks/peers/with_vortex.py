"""Vortex's plain scan into Arrow: in stored order, and without tensors."""

from pathlib import Path

import vortex

from benchmarks.epochs import Epoch
from benchmarks.peers.scans import as_batch, table_of
from benchmarks.peers.shuffled import Shuffled


def write(source: Shuffled, folder: Path) -> None:
    vortex.io.write(table_of(source), str(folder / "table.vortex"))


def open_epoch(folder: Path, buffer_rows: int, *, is_mapped: bool, rows: int | None) -> Epoch:
    path = str(folder / "table.vortex")
    file = vortex.open(path, memory_map=is_mapped, without_segment_cache=True)
    return lambda: map(as_batch, file.to_arrow(batch_size=rows))
