"""A loop by hand over Parquet: row groups in a random order, each shuffled, and then tensors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.epochs import BATCH_ROWS, Batch, Epoch
from benchmarks.peers.scans import table_of
from benchmarks.peers.shuffled import Shuffled


def write(source: Shuffled, folder: Path, *, group_rows: int, compression: str) -> None:
    widths = {"widths": f"{source.features.shape[1]} {source.labels.shape[1]}"}
    table, path = table_of(source).replace_schema_metadata(widths), folder / "table.parquet"
    pq.write_table(table, path, group_rows, use_dictionary=False, compression=compression)


def open_epoch(folder: Path, buffer_rows: int) -> Epoch:
    file, rng = pq.ParquetFile(folder / "table.parquet"), np.random.default_rng(0)
    n_features, n_labels = map(int, file.schema_arrow.metadata[b"widths"].split())

    def epoch() -> Iterator[Batch]:
        for number in rng.permutation(file.num_row_groups):
            table = file.read_row_group(number)
            for batch in table.take(rng.permutation(len(table))).to_batches(BATCH_ROWS):
                ids, indices, values, labels = batch.columns
                yield (
                    ids,
                    csr_tensor(indices, values, n_features),
                    csr_tensor(labels, None, n_labels),
                )

    return epoch


def csr_tensor(indices: Any, values: Any, width: int) -> torch.Tensor:
    """From Arrow's lists. Without values, each entry is 1."""
    offsets, columns = indices.offsets.to_numpy(), indices.flatten().to_numpy()
    numbers = np.ones(len(columns), "f") if values is None else values.flatten().to_numpy()
    rows, columns, numbers = map(torch.from_numpy, (offsets - offsets[0], columns, numbers))
    return torch.sparse_csr_tensor(
        rows, columns, numbers, (len(indices), width), check_invariants=False
    )
