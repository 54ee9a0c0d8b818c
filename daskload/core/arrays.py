"""The array type of annotations, and large arrays that are cheap to allocate."""

import base64
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

KIB = 2**10
MIB = 2**20
GIB = 2**30

_CHUNK_ITEMS = 2**18


def pooled(length: int, dtype: DTypeLike) -> Array:
    """Like `np.empty`, but from Arrow's pool, which reuses pages and so spares page faults."""
    return np.frombuffer(pa.allocate_buffer(length * np.dtype(dtype).itemsize), dtype)


def offsets_of(lengths: Any) -> Array:
    """Where each of a run of items starts, and where the last one ends.

    >>> offsets_of([2, 0, 3]).tolist()
    [0, 2, 2, 5]
    """
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def chunks_of(length: int, size: int = _CHUNK_ITEMS) -> Iterator[slice]:
    """For work whose temporary arrays must not grow with the data."""
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def summed(values: Callable[[slice], Array], length: int, start: int = 0) -> float:
    """NumPy's sum of some floats, to the last bit, which are made a chunk at a time."""
    if length <= _CHUNK_ITEMS:
        return float(values(slice(start, start + length)).sum())
    if np.lib.NumpyVersion(np.__version__) < "2.3.0":  # which adds up one buffer after another
        return float(np.cumsum([values(c).sum() for c in chunks_of(length, np.getbufsize())])[-1])
    half = length // 16 * 8  # where its pairwise sum divides them
    return summed(values, half, start) + summed(values, length - half, start + half)


def cut_by_size(sizes: Any, limit: int) -> list[range]:
    """Cut items into consecutive runs of at most `limit`; a larger item is a run of its own.

    >>> cut_by_size([2, 2, 9, 1, 3], limit=4)
    [range(0, 2), range(2, 3), range(3, 5)]
    """
    offsets = offsets_of(sizes)
    runs, start = [], 0
    while start < len(sizes):
        fitting = int(np.searchsorted(offsets, offsets[start] + limit, side="right")) - 1
        runs.append(range(start, max(fitting, start + 1)))
        start = runs[-1].stop
    return runs


def readable_bytes(n_bytes: float) -> str:
    """
    >>> readable_bytes(999), readable_bytes(1_260_000_000)
    ('999 B', '1.26 GB')
    """
    units = ("B", "kB", "MB", "GB", "TB", "PB")
    power = next((p for p in range(len(units)) if n_bytes < 999.5 * 1000**p), len(units) - 1)
    return f"{n_bytes / 1000**power:.3g} {units[power]}"


def array_as_json(array: Array) -> dict[str, str]:
    """Encodes a long array, whose list would be slow to write and to read."""
    little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return {"dtype": array.dtype.name, "base64": base64.b64encode(little_endian.tobytes()).decode()}


def array_from_json(stored: Any) -> Array | None:
    """Reads a list of numbers, or what `array_as_json` made."""
    if not isinstance(stored, Mapping):
        return None if stored is None else np.array(stored)
    data = base64.b64decode(stored["base64"], validate=True)
    return np.frombuffer(data, np.dtype(stored["dtype"]).newbyteorder("<")).astype(stored["dtype"])
