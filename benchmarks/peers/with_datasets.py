"""Hugging Face datasets, streaming from local Parquet or Arrow files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import get_worker_info

from benchmarks.epochs import BATCH_ROWS, Batch, Epoch
from benchmarks.peers.scans import table_of
from benchmarks.peers.shuffled import Shuffled
from benchmarks.peers.workers import on_workers

datasets.config.HF_HUB_OFFLINE = True  # or it reports each use to the hub
_SHARDS, _GROUP_ENTRIES = 16, 2**19


def write(source: Shuffled, folder: Path, *, kind: str) -> None:
    table, (ids, features, _) = table_of(source), source
    group_rows, shard_rows = _GROUP_ENTRIES * len(ids) // features.nnz, -(-len(ids) // _SHARDS)
    for start in range(0, len(ids), shard_rows):
        shard, path = table.slice(start, shard_rows), folder / f"{start}.{kind}"
        if kind == "parquet":
            pq.write_table(shard, path, group_rows, use_dictionary=False, compression="lz4")
        else:
            with pa.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(shard, group_rows)


def open_epoch(folder: Path, buffer_rows: int, *, shards: int, workers: int) -> Epoch:
    """`shards` feed the buffer at a time."""
    paths, n_shares = sorted(folder.iterdir()), max(workers, 1)
    streams = [
        datasets.load_dataset(
            paths[0].suffix[1:],
            data_files=list(map(str, paths[share::n_shares])),
            split="train",
            streaming=True,
        )
        .shuffle(seed=0, buffer_size=buffer_rows // n_shares, max_buffer_input_shards=shards)
        .with_format("arrow")
        for share in range(n_shares)
    ]

    def batches() -> Iterator[Batch]:
        worker = get_worker_info()
        stream = streams[worker.id if worker else 0]
        stream.set_epoch(stream.epoch + 1)
        return map(_from_arrow, stream.iter(BATCH_ROWS))

    return on_workers(batches, workers)


def _from_arrow(table: Any) -> Batch:
    ids, indices, values, labels = (
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for column in table.columns
    )

    def arrays(lists: Any) -> tuple[Any, Any]:
        offsets = lists.offsets.to_numpy()
        return offsets - offsets[0], lists.flatten().to_numpy()

    return ids.to_numpy(), (*arrays(indices), values.flatten().to_numpy()), (*arrays(labels), None)
