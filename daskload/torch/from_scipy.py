"""Copies SciPy and NumPy arrays into `Rows`, for `SparseBatch.from_scipy` to pack."""

from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.builtin_fields import FEATURES, LABELS, MISSED_LABELS
from daskload.core.rows import Column, Csr, Rows, Sequences, text_of
from daskload.core.schema import DenseType, SequenceType
from daskload.dataset.scipy_batch import ScipyBatch


def rows_of_matrices(X: Any, Y: Any) -> Rows:
    matrices = {FEATURES: Csr.copy_of(X, "X")}
    n_rows = _n_rows(matrices[FEATURES])
    if Y is not None:
        matrices[LABELS] = Csr.copy_of(Y, "Y")
        n_labelled = _n_rows(matrices[LABELS])
        if n_labelled != n_rows:
            raise ValueError(f"X has {n_rows:,} rows and Y has {n_labelled:,}. Give both the same.")
        missed = getattr(Y, MISSED_LABELS, None)  # if it is a batch's own `Y`
        if hasattr(missed, "tocsr") and missed.shape[0] == n_rows:  # type: ignore[union-attr]
            matrices[MISSED_LABELS] = Csr.copy_of(missed, "Y")
    return Rows(np.arange(n_rows), matrices)


def rows_of_batch(batch: ScipyBatch) -> Rows:
    """The columns come in a loader's order: features, labels, fields and missed labels."""
    arrays = {
        FEATURES: batch.features,
        LABELS: batch.labels,
        **batch.fields,
        MISSED_LABELS: batch._missed_labels,
    }
    columns = {name: _column(name, array) for name, array in arrays.items() if array is not None}
    ids = np.array(batch.row_ids, np.int64)
    for name, column in columns.items():
        if _n_rows(column) != len(ids):  # the kernels that pack them would read past their end
            raise ValueError(
                f"The batch has {len(ids):,} row ids, but {_n_rows(column):,} rows of {name}. To "
                "change its rows, pass the matrices themselves, as in from_scipy(X, Y)."
            )
    return Rows(ids, columns)


def group_offsets_of(batch: ScipyBatch) -> Array | None:
    if batch.group_offsets is None:
        return None
    offsets, n_rows = np.array(batch.group_offsets, np.int64), len(batch.row_ids)
    has_ends = offsets.ndim == 1 and len(offsets) and (offsets[0], offsets[-1]) == (0, n_rows)
    if not has_ends or (np.diff(offsets) <= 0).any():
        raise ValueError(
            f"The batch's group_offsets must rise from 0 to its {n_rows:,} rows. To change its "
            "rows, change them too, or set them to None."
        )
    return offsets


def _column(name: str, array: Any) -> Column:
    """Codes and times are plain integers here, as they are in a batch."""
    if hasattr(array, "tocsr"):
        return Csr.copy_of(array, name)
    if isinstance(array, Sequences):
        return _sequence_column(name, array)
    values = np.ascontiguousarray(array)
    if values.dtype.kind in "OUT":
        return text_of(pa.array(values.astype(object), pa.large_string()).fill_null(""))
    width = values.shape[1] if values.ndim == 2 else None
    return Column(DenseType(values.dtype.name, width), None, None, values)


def _sequence_column(name: str, sequences: Sequences) -> Column:
    values, offsets = np.ascontiguousarray(sequences.values), np.array(sequences.offsets, np.int64)
    is_flat = values.ndim == offsets.ndim == 1 and values.dtype.kind in "biuf"
    is_spanned = is_flat and len(offsets) and offsets[0] == 0 and offsets[-1] == len(values)
    if not is_spanned or (np.diff(offsets) < 0).any():  # the kernels would read past their end
        raise ValueError(
            f"The field {name!r} is malformed. Its values must be a flat array of numbers, and its "
            "offsets must ascend from 0 to their number."
        )
    return Column(SequenceType(values.dtype.name), offsets, None, values)


def _n_rows(column: Column) -> int:
    return column.n_items if column.offsets is None else len(column.offsets) - 1
