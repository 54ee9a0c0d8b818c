"""Keeps the labels that lose their column, so that scores can count them as missed."""

import numpy as np

from daskload.segments.builtin import LABELS, MISSED_LABELS, N_MISSED_COLUMNS
from daskload.support.arrays import Array
from daskload.table.moving import only_entries
from daskload.table.rows import Csr, Rows
from daskload.table.schema import MatrixType

MISSED_TYPE = MatrixType(N_MISSED_COLUMNS, "float32", has_values=True)


def with_labels(rows: Rows, kept: Csr, places: Array | None, missed_columns: Array | None) -> Rows:
    """Replaces the rows' labels by those that are kept, and adds the others to the missed ones.

    A label is kept if it has a place. Without `places`, it is kept if it lies within that width.
    """
    labels = rows.matrix(LABELS)
    if places is None:
        is_missed = labels.indices >= kept.type.n_columns
    else:
        is_missed = np.append(places, -1).take(labels.indices, mode="clip") < 0
    lost = only_entries(labels, is_missed).with_values()
    columns = lost.indices if missed_columns is None else missed_columns[lost.indices]
    indices = (columns % N_MISSED_COLUMNS).astype(np.int32)
    missed = Csr(MISSED_TYPE, lost.offsets, indices, np.asarray(lost.values, np.float32))

    earlier = rows.columns.get(MISSED_LABELS)
    if len(indices) or earlier is None:
        matrix = missed.to_scipy()
        matrix.sum_duplicates()
        if isinstance(earlier, Csr):
            matrix = matrix + earlier.to_scipy()
        rows = rows.with_column(MISSED_LABELS, Csr.from_scipy(matrix))
    return rows.with_column(LABELS, kept)
