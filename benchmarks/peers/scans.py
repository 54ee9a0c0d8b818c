"""What the columnar stores share: an Arrow table in, and plain record batches out."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from benchmarks.epochs import Batch
from benchmarks.peers.shuffled import Shuffled


def table_of(source: Shuffled) -> pa.Table:
    ids, features, labels = source
    pairs = (features, features.indices), (features, features.data), (labels, labels.indices)
    lists = [pa.ListArray.from_arrays(matrix.indptr, items) for matrix, items in pairs]
    return pa.table([ids, *lists], names=["row_id", "indices", "values", "labels"])


class _Lists(NamedTuple):
    """Arrow's lists. Only a check turns them into arrays, so that costs a scan no time."""

    columns: Any
    values: Any = None

    def arrays(self) -> tuple[Any, ...]:
        offsets = np.cumsum(np.r_[0, self.columns.value_lengths()])
        values = None if self.values is None else self.values.flatten().to_numpy()
        return offsets, self.columns.flatten().to_numpy(), values


def as_batch(scanned: pa.RecordBatch) -> Batch:
    ids, indices, values, labels = scanned.columns
    return ids, _Lists(indices, values), _Lists(labels)
