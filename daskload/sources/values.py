"""Numbers that are already in arrays, held to the same rules as numbers in text."""

from collections.abc import Callable

import numpy as np

from daskload.sources.interface import Entries, ReadOptions
from daskload.sources.text.numbers import FRACTION, INEXACT, TOO_LARGE, explain_value_fault
from daskload.support.arrays import Array
from daskload.support.errors import InputError

COMPLEX = "Complex values are not supported. Store the real part or the magnitude instead."

# Names a row of the source, and a column where one is known, for a message.
Place = Callable[[int, int | None], str]


def checked(entries: Entries, options: ReadOptions, place: Place) -> Entries:
    """Widen entries to 64 bits, refusing values that the dtype would spoil."""
    rows, columns = entries.rows.astype(np.int64), entries.columns.astype(np.int64)
    values, dtype = entries.values, options.dtype
    if values is None:
        return Entries(rows, columns, None)
    for fault, is_faulty in _faults(values, dtype).items():
        if is_faulty.any():
            first = is_faulty.argmax()
            raise InputError(
                f"{place(rows[first], columns[first])}: found {values[first]}. "
                f"{explain_value_fault(fault, dtype, is_labels=options.is_labels)}"
            )
    return Entries(rows, columns, values.astype("int64" if dtype == "int64" else "float64"))


def checked_indices(rows: Array, indices: Array, options: ReadOptions, place: Place) -> Array:
    """Indices or label ids as int64, from 0. They count from 0 unless the options say 1."""
    base, width = options.feature_base or 0, options.n_features
    is_faulty = np.logical_or.reduce([indices < base, *_faults(indices, "int64").values()])
    if width is not None:
        is_faulty |= indices >= width + base
    if is_faulty.any():
        first = is_faulty.argmax()
        upto = "" if width is None else f" to {width + base - 1}"
        keywords = ["n_features"] if options.field else ["feature_base", "n_features"]
        raise InputError(
            f"{place(rows[first], None)}: found {indices[first]}. Ids are whole numbers from {base}"
            f"{upto}. Renumber them, or change {' or '.join(map(options.keyword, keywords))}. "
            "Values to keep go in a matrix of one column."
        )
    return indices.astype(np.int64) - base


def is_storable(values: Array, dtype: str) -> bool:
    return values.dtype == dtype or not any(each.any() for each in _faults(values, dtype).values())


def require_numbers(name: str, dtype: np.dtype) -> None:
    if dtype.kind == "c":
        raise InputError(f"{name} holds {dtype}. {COMPLEX}")
    if dtype.kind not in "biuf":
        raise InputError(f"{name} holds {dtype}, not numbers. Encode it as numbers first.")


def dense_entries(block: Array, first_row: int = 0) -> Entries:
    rows, columns = np.nonzero(block)
    return Entries(rows + first_row, columns, block[rows, columns])


@np.errstate(invalid="ignore", over="ignore")
def _faults(values: Array, dtype: str) -> dict[int, Array]:
    if values.dtype.kind == "b":
        return {}
    if values.dtype.kind == "f" and dtype == "int64":
        wide = values.astype(np.float64)
        is_fraction = ~np.isfinite(wide) | (wide != np.trunc(wide))
        return {FRACTION: is_fraction, TOO_LARGE: (wide >= 2.0**63) | (wide < -(2.0**63))}
    if values.dtype.kind == "f":
        return {TOO_LARGE: np.isinf(values.astype(dtype)) & np.isfinite(values)}
    if dtype == "int64":
        return {TOO_LARGE: values > 2**63 - 1}
    stored = values.astype(dtype)
    # Casting back saturates on some processors, which would hide rounding up past the maximum.
    is_past_maximum = stored >= float(np.iinfo(values.dtype).max + 1)
    return {INEXACT: is_past_maximum | (stored.astype(values.dtype) != values)}
