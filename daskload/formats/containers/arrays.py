"""Reads the matrices and columns in an HDF5 file or a Zarr store."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import chunks_of, cut_by_size
from daskload.core.builtin_fields import FEATURES
from daskload.core.errors import InputError
from daskload.formats.arrays import ENTRY_BYTES, ArrayPiece, check_structure
from daskload.formats.containers.opening import opened
from daskload.formats.entries import require_numbers
from daskload.formats.source import Chunk, Piece, ReadOptions, Shape
from daskload.formats.text.files import SourceFile


class StoredMatrix(NamedTuple):
    """A dense, CSR or CSC matrix in a store."""

    file: SourceFile
    path: str  # empty for the store's root
    layout: str  # "dense"; or "csr" or "csc", as a group of data, indices and indptr
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.file}, {self.path}" if self.path else str(self.file)

    def node(self, root: Any) -> Any:
        return root[self.path] if self.path else root

    def open(
        self, root: Any, field: str, options: ReadOptions, range_bytes: int
    ) -> tuple[int, Shape, list[Piece]]:
        """Returns its number of rows, its shape, and the pieces that yield it as `field`."""
        if len(self.shape) != 2:
            raise InputError(
                f"{self} has the shape {self.shape}. Choose an array of two dimensions, or load "
                "this one and pass it as an array."
            )
        node = self.node(root)
        n_entries = max(range_bytes // ENTRY_BYTES, 1)
        dtype = (node if self.layout == "dense" else node["data"]).dtype
        require_numbers(f"{self},", dtype)
        cut = self._tiles if self.layout == "dense" else self._runs
        pieces: list[Piece] = [
            _MatrixPiece(self, field, options, *tile) for tile in cut(node, n_entries)
        ]
        n_rows, n_columns = reversed(self.shape) if options.transpose else self.shape
        return n_rows, Shape(n_columns, is_whole=dtype.kind != "f"), pieces

    def _tiles(self, node: Any, n_entries: int) -> Iterator[tuple[slice, slice, int]]:
        """Cuts a dense array along the store's own chunks, so that none is inflated twice."""
        n_rows, n_columns = self.shape
        tall, wide = node.chunks or (1, max(n_columns, 1))
        width = max(n_entries // (tall * wide), 1) * wide
        height = max(n_entries // (tall * max(n_columns, 1)), 1) * tall
        for rows in chunks_of(n_rows, height):
            for columns in chunks_of(n_columns, width):
                yield rows, columns, (rows.stop - rows.start) * (columns.stop - columns.start)

    def _runs(self, node: Any, n_entries: int) -> Iterator[tuple[slice, slice, int]]:
        """Cuts a sparse matrix into runs of rows, or of columns, of about `n_entries`."""
        offsets = node["indptr"][:].astype(np.int64)
        n_lines, n_across = self.shape if self.layout == "csr" else reversed(self.shape)
        sizes = np.diff(offsets)
        n_stored = min(node["data"].shape[0], node["indices"].shape[0])
        if len(sizes) != n_lines or (sizes < 0).any() or offsets[-1] > n_stored or offsets[0] < 0:
            raise InputError(f"{self} is malformed: indptr does not fit it. Write it again.")
        for run in cut_by_size(sizes, n_entries):
            along, across = slice(run.start, run.stop), slice(0, n_across)
            size = int(offsets[run.stop] - offsets[run.start])
            yield (along, across, size) if self.layout == "csr" else (across, along, size)


class StoredColumn(NamedTuple):
    """A column in a store, which is read as Arrow. It is valid while the store is open."""

    values: Any  # an array of one dimension, or of two for vectors
    member: str | None = None  # if the array holds records
    mask: Any = None
    categories: StoredColumn | None = None  # if the values are their codes
    is_ordered: bool = False  # whether the categories' order is that of their meaning, as in grades

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.values.dtype
        return dtype if self.member is None else dtype[self.member].base

    @property
    def shape(self) -> tuple[int, ...]:
        inner = () if self.member is None else self.values.dtype[self.member].shape
        return (*self.values.shape, *inner)

    def read(self, span: slice = slice(None)) -> pa.Array:
        values = np.atleast_1d(self.values[span if self.values.shape else ()])
        values = values if self.member is None else values[self.member]
        if self.categories is not None:
            codes = pa.array(values, mask=values < 0)
            return pa.DictionaryArray.from_arrays(
                codes, self.categories.read(), ordered=self.is_ordered
            )
        mask = None if self.mask is None else self.mask[span]
        if values.dtype.kind in "OSUT":  # h5py gives bytes, which are checked when they are cast
            items = pa.array(values.ravel().tolist(), pa.large_binary(), mask=mask)
            items = items.cast(pa.large_string())
        else:
            items = pa.array(values.astype(values.dtype.newbyteorder("=")).ravel(), mask=mask)
        if values.ndim == 1:
            return items
        return pa.FixedSizeListArray.from_arrays(items, values.shape[1])

    def texts(self) -> list[str]:
        return [str(item) for item in self.read().to_pylist()]


@dataclass(frozen=True, slots=True)
class _MatrixPiece:
    matrix: StoredMatrix
    field: str
    options: ReadOptions
    rows: slice
    columns: slice
    n_entries: int

    @property
    def n_bytes(self) -> int:
        return ENTRY_BYTES * self.n_entries

    def read(self) -> Iterator[Chunk]:
        matrix = self.matrix
        with opened(matrix.file) as root:
            node = matrix.node(root)
            is_dense = matrix.layout == "dense"
            array = node[self.rows, self.columns] if is_dense else self._sparse(node)
        piece = ArrayPiece(str(matrix), self.options, array, self.rows.start, self.columns.start)
        return (Chunk({self.field: chunk.fields[FEATURES]}, chunk.done) for chunk in piece.read())

    def _sparse(self, node: Any) -> Any:
        from scipy.sparse import csr_array

        is_csr = self.matrix.layout == "csr"
        along, across = (self.rows, self.columns) if is_csr else (self.columns, self.rows)
        offsets = node["indptr"][along.start : along.stop + 1].astype(np.int64)
        arrays = (node[name][offsets[0] : offsets[-1]] for name in ("data", "indices"))
        array = csr_array((*arrays, offsets - offsets[0]), shape=(len(offsets) - 1, across.stop))
        check_structure(str(self.matrix), array)
        return array if is_csr else array.T
