"""Damages a matrix's pages and gathers rows from them, with no checksum in the way.

Each array lies against a page that cannot be read, and so does each target. A read or a write
beyond one kills the process. Otherwise the gather must refuse, or give a well-formed matrix.
"""

import ctypes
import mmap
import struct
from dataclasses import replace

import numpy as np

from daskload.core.gather import Block, Selection, without_ids
from daskload.core.packed_matrix import PackedMatrix
from daskload.core.rows import Csr
from daskload.core.schema import MatrixType
from daskload.storage.parquet.matrices import encode_matrix, open_matrix

REFUSALS = ValueError, LookupError, OSError, StopIteration, NotImplementedError, struct.error
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(data, at_end):
    """A copy whose start or end lies against a forbidden page."""
    data = np.frombuffer(data, np.uint8)
    room = -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for start in 0, mmap.PAGESIZE + room:
        assert mprotect(pages.ctypes.data + start, mmap.PAGESIZE, 0) == 0
    copy = pages[mmap.PAGESIZE + (room - len(data) if at_end else 0) :][: len(data)]
    copy[:] = data
    return copy


def random_matrix(rng):
    n_columns = int(rng.choice([50, 3000, 2**20, 2**31 - 1, 2**40, 2**62]))
    lengths = rng.choice([0, 1, 2, 9, 64, 65, 300], rng.integers(1, 12))
    rows = [np.unique(rng.integers(n_columns, size=length)) for length in lengths]
    type = MatrixType(
        n_columns, str(rng.choice(["float32", "float64", "int64"])), rng.random() < 0.8
    )
    indices = np.concatenate(rows).astype(type.index_dtype)
    values = rng.integers(rng.choice([2, 20, 2**20]), size=len(indices)).astype(type.dtype)
    offsets = np.cumsum([0, *map(len, rows)])
    return Csr(type, offsets, indices, values if type.has_values else None)


def gathered(matrix, n_rows, places, at_end):
    arrays = (None if array is None else fenced(array, at_end) for array in matrix.arrays)
    matrix = PackedMatrix(matrix.type, *arrays, matrix.packing)
    block = Block(without_ids(n_rows, {"matrix": matrix}))
    rows = replace(Selection.none_of([block]), picks=places, ids=places)

    def copy(located):
        offsets, type = located.offsets[0], matrix.type
        if offsets[-1] > 10**6:  # a pattern's differences of no width can claim any number
            raise ValueError
        sizes = offsets[-1] * type.index_bytes, offsets[-1] * type.value_bytes
        indices, values = (fenced(bytes(int(size)), at_end) for size in sizes)
        targets = np.array([[[indices.ctypes.data, values.ctypes.data]]], np.int64)
        rows.copy_items(located, np.array([0, len(places)]), targets, rows.schema)
        values = values.view(type.dtype) if type.has_values else None
        return Csr(type, offsets, indices.view(type.index_dtype), values)

    return rows.gathered(copy)


def check_gather(seed, folder=None):
    """Returns "read" or "refused", or raises."""
    rng = np.random.default_rng(seed)
    matrix = random_matrix(rng)
    n_rows, at_end = len(matrix.offsets) - 1, seed % 4
    encoded = encode_matrix("matrix", matrix)
    pages = [encoded.row_index, *(page for chunk in encoded.chunks for page in chunk.pages)]
    extent = np.frombuffer(b"".join(each for p in pages for each in (p.header, p.body)), np.uint8)
    places = rng.integers(n_rows, size=rng.integers(1, 20))

    found = gathered(open_matrix(matrix.type, extent, n_rows, None), n_rows, places, at_end)
    items = np.concatenate([np.arange(*matrix.offsets[row : row + 2]) for row in places])
    assert np.diff(found.offsets).tolist() == np.diff(matrix.offsets)[places].tolist()
    assert found.indices.tolist() == matrix.indices[items].tolist()
    assert found.values is None or found.values.tolist() == matrix.values[items].tolist()

    damaged = extent.copy()
    reach = encoded.row_index.n_bytes if seed % 3 else len(extent)  # the index does most harm
    for place in rng.integers(reach, size=rng.integers(1, 4)):
        damaged[place] = rng.choice([0, 255, damaged[place] ^ 1 << rng.integers(8)])
    try:
        opened = open_matrix(matrix.type, fenced(damaged, at_end), n_rows, None)
        found = gathered(opened, n_rows, places, at_end) if hasattr(opened, "packing") else opened
    except REFUSALS:
        return "refused"
    found.checked()
    return "read"
