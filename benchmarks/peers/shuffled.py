"""A workload in a random row order. Every peer stores it so, as daskload does."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from benchmarks.epochs import checksum


class Shuffled(NamedTuple):
    row_ids: Any
    features: csr_array[Any]
    labels: csr_array[Any]

    @classmethod
    def of(cls, features: csr_array[Any], labels: csr_array[Any]) -> Shuffled:
        order = np.random.default_rng(0).permutation(features.shape[0])
        return cls(order, features[order], labels[order])

    @classmethod
    def load(cls, path: Path, n_rows: int) -> Shuffled:
        """Its first rows."""
        with np.load(path) as file:
            ids, *arrays = file.values()
        matrices = (csr_array(tuple(own[:3]), tuple(own[3])) for own in (arrays[:4], arrays[4:]))
        return cls(ids[:n_rows], *(matrix[:n_rows] for matrix in matrices))

    def save(self, path: Path) -> None:
        arrays = [a for m in self[1:] for a in (m.data, m.indices, m.indptr, m.shape)]
        np.savez(path, self.row_ids, *arrays)

    def checksums(self) -> list[int]:
        return [checksum(self.row_ids, m.indptr, m.indices, m.data) for m in self[1:]]
