"""Pads a batch's sequences to one length, for `batch.padded`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from daskload.core.arguments import optional_whole_number
from daskload.core.arrays import Array
from daskload.core.intrinsics import copy_bytes
from daskload.core.jit import i64, kernel
from daskload.core.rows import Sequences


def checked_length(length: int | None, keep: str) -> int | None:
    """Checks the arguments of `padded`."""
    if keep not in ("first", "last"):
        raise ValueError(f'keep must be "last" or "first", not {keep!r}.')
    return optional_whole_number("length", length, minimum=0)


def no_sequence(name: str, fields: Mapping[str, Any]) -> ValueError:
    sequences = [name for name, field in fields.items() if isinstance(field, Sequences)]
    return ValueError(
        f"padded takes a field of sequences, and this batch has none called {name!r}. Choose from "
        f"{sequences}; a loader's fields= says which it delivers."
    )


def padded(values: Array, offsets: Array, length: int, *, keeps_last: bool) -> tuple[Array, Array]:
    """Lays each row against the end that it keeps, with zeros for the rest. Returns a mask too."""
    shape = len(offsets) - 1, length
    result, mask = np.zeros(shape, values.dtype), np.zeros(shape, bool)
    source = np.ascontiguousarray(values).view(np.uint8)
    offsets = np.ascontiguousarray(offsets, np.int64)
    _pad(source, offsets, values.itemsize, keeps_last, result.ctypes.data, mask)
    return result, mask


@kernel
def _pad(
    source: Array, offsets: Array, item_bytes: int, keeps_last: bool, target: int, mask: Array
) -> None:
    n_rows, length = mask.shape
    for row in range(n_rows):
        start, stop = offsets[row], offsets[row + 1]
        if not 0 <= start <= stop <= len(source) // item_bytes:
            raise IndexError("the offsets of a sequence lie outside its values")
        n_kept = min(stop - start, length)
        first, place = (stop - n_kept, length - n_kept) if keeps_last else (start, 0)
        copy_bytes(
            target + (row * length + place) * item_bytes,
            i64(source.ctypes.data) + first * item_bytes,
            n_kept * item_bytes,
        )
        mask[row][place : place + n_kept] = True
