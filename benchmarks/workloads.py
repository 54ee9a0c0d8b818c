"""The matrices that benchmarks run on, their files, and the right answers."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.io
from scipy.sparse import csr_array

from benchmarks.epochs import checksum, matrix_checksum
from benchmarks.peers.shuffled import Shuffled


@dataclass(frozen=True)
class Workload:
    name: str
    n_rows: int
    n_features: int
    entries_per_row: int
    n_labels: int = 3200
    labels_per_row: int = 3
    is_counts: bool = False

    def scaled(self, scale: float) -> Workload:
        return replace(self, n_rows=round(self.n_rows * scale))

    def generate(self, seed: int = 0) -> tuple[csr_array[Any], csr_array[Any]]:
        """Rows of lognormal length, over features of skewed popularity."""
        rng = np.random.default_rng(seed)
        spread = 0.5
        lengths = rng.lognormal(np.log(self.entries_per_row) - spread**2 / 2, spread, self.n_rows)
        features = _pattern(rng, np.ceil(lengths).astype(np.int64), self.n_features)
        if self.is_counts:
            features.data = rng.geometric(0.5, features.nnz).astype(np.float32)
        else:
            features.data = rng.random(features.nnz, np.float32)
        return features, _pattern(rng, np.full(self.n_rows, self.labels_per_row), self.n_labels)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("W1", n_rows=1_000_000, n_features=100_000, entries_per_row=50),
        Workload("short", n_rows=4_000_000, n_features=100_000, entries_per_row=10),
        Workload("cells", n_rows=40_000, n_features=30_000, entries_per_row=1_500, is_counts=True),
    )
}


class Files:
    """A workload on disk. Each file is written when it is first asked for."""

    def __init__(self, workload: Workload, parent: Path) -> None:
        self.workload, self.folder = workload, parent / f"{workload.name}-{workload.n_rows}"
        self.folder.mkdir(exist_ok=True)
        if not (answer := self.folder / "answer.json").exists():
            matrices = workload.generate()
            facts = {
                "checksums": list(map(matrix_checksum, matrices)),
                "n_entries": [m.nnz for m in matrices],
            }
            answer.write_text(json.dumps(facts))
        self.answer = json.loads(answer.read_text())

    def mtx(self, *, column_major: bool = False) -> list[Path]:
        paths = [self.folder / f"{name}{'-by-column' * column_major}.mtx" for name in "XY"]
        if not paths[1].exists():
            for path, matrix in zip(paths, self.workload.generate(), strict=True):
                ordered = matrix.tocsc() if column_major else matrix
                write_mtx(path, ordered.astype(np.int64) if self.workload.is_counts else ordered)
        return paths

    def shuffled(self) -> Path:
        if not (path := self.folder / "shuffled.npz").exists():
            Shuffled.of(*self.workload.generate()).save(path)
        return path

    def table(self) -> pa.Table:
        X, Y = self.workload.generate()
        arrays = {"indices": (X, X.indices), "values": (X, X.data), "labels": (Y, Y.indices)}
        return pa.table({n: pa.ListArray.from_arrays(m.indptr, a) for n, (m, a) in arrays.items()})

    def dataset(self) -> Path:
        import daskload

        if not (path := self.folder / "dataset").exists():
            features, labels = self.workload.generate()
            daskload.convert(features, path, labels=labels)
        return path


def _pattern(rng: np.random.Generator, lengths: Any, n_columns: int) -> csr_array[Any]:
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    # The square makes low ranks popular; the permutation scatters them over the columns.
    ranks = (n_columns * rng.random(offsets[-1]) ** 2).astype(np.int32)
    columns = rng.permutation(n_columns).astype(np.int32)[ranks]
    ones = np.ones(len(columns), np.float32)
    matrix = csr_array((ones, columns, offsets), shape=(len(lengths), n_columns))
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def write_mtx(path: Path, matrix: Any, precision: int | None = None) -> None:
    scipy.io.mmwrite(path, matrix.tocoo(), precision=precision, symmetry="general")


def parquet_checksums(folder: Path) -> list[int]:
    """Of the features and any labels, as pyarrow reads them."""
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    def of(batch: Any, indices: str, values: str) -> int:
        offsets = np.cumsum(np.r_[0, pc.list_value_length(batch[indices]).fill_null(0)])
        numbers = batch[values].flatten() if values in batch.schema.names else None
        return checksum(batch["row_id"], offsets, batch[indices].flatten(), numbers)

    sums = [
        [
            of(batch, f"{kind}_indices", f"{kind}_values")
            for kind in ("feature", "label")
            if f"{kind}_indices" in batch.schema.names
        ]
        for path in folder.glob("*.parquet")
        for batch in pq.ParquetFile(path).iter_batches(4096)
    ]
    return [sum(each) % 2**64 for each in zip(*sums, strict=True)]
