"""What AnnData holds for each cell, as a table: `obs` columns, and dense arrays by their path."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.sources.fields.columns import FieldReader
from daskload.sources.fields.table import columns_of, row_bytes
from daskload.sources.formats.anndata.opening import opened
from daskload.sources.interface import Chunk, Piece
from daskload.sources.text.files import SourceFile
from daskload.support.arrays import MIB, chunks_of
from daskload.support.errors import InputError

_BATCH_BYTES = 16 * MIB


def find_array(root: Any, path: str) -> Any:
    """What lies at a path that can hold rows of cells, or None."""
    is_of_cells = path in ("X", "raw/X") or path.startswith(("obs/", "obsm/", "layers/"))
    return root.get(path) if is_of_cells and ".." not in path.split("/") else None


def is_sparse(node: Any) -> bool:
    return node is not None and node.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix")


class ObsTable:
    metadata: Mapping[bytes, bytes] | None = None

    def __init__(self, file: SourceFile, root: Any, n_rows: int, paths: list[str]) -> None:
        """`paths` are what else the user has named."""
        self.name, self.n_rows, self._file, self._root = str(file), n_rows, file, root
        self._paths = {str(name): f"obs/{name}" for name in root["obs"].attrs["column-order"]}
        found = (path for path in paths if find_array(root, path) is not None)
        self._paths = {path: path for path in found} | self._paths
        self.columns = list(self._paths)
        for group in ("obsm", "layers") if hasattr(root, "filename") else ():  # HDF5 can be listed
            self.columns += [
                p for name in root.get(group, ()) if (p := f"{group}/{name}") not in self._paths
            ]

    def sample(self, column: str) -> pa.Array:
        node = self._root[self._paths[column]]
        values = node if hasattr(node, "dtype") else node.get("codes", node.get("values"))
        if not hasattr(values, "dtype") or values.ndim > 2 or values.dtype.kind not in "biufOSUT":
            raise InputError(
                f"{self.name}: {column!r} is not a column of numbers, strings or categories, nor a "
                "dense array of two dimensions. Name a sparse matrix by its path alone, and save a "
                "table in obsm as an array."
            )
        if "categories" in node.attrs:  # its values are codes
            raise InputError(
                f"{self.name}: {column!r} holds categories as anndata wrote them before 0.8. Read "
                "the file with anndata, and write it again."
            )
        if values.shape[0] != self.n_rows:
            raise InputError(
                f"{self.name}: {column!r} has {values.shape[0]:,} rows, and the features have "
                f"{self.n_rows:,}. Write the file again with anndata."
            )
        return _read(node, slice(0, 1))

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]:
        paths = {column: self._paths[column] for column in columns_of(readers)}
        n_bytes = row_bytes(pa.table({column: self.sample(column) for column in paths})) + 32
        spans = chunks_of(self.n_rows, range_bytes // n_bytes + 1)
        return [_Cells(self._file, paths, readers, span, n_bytes) for span in spans]


@dataclass(frozen=True, slots=True)
class _Cells:
    file: SourceFile
    paths: Mapping[str, str]
    readers: Mapping[str, FieldReader]
    span: slice
    row_bytes: int

    @property
    def n_bytes(self) -> int:
        return int(self.row_bytes * (self.span.stop - self.span.start))

    def read(self) -> Iterator[Chunk]:
        first, n_rows = self.span.start, self.span.stop - self.span.start
        for chunk in chunks_of(n_rows, _BATCH_BYTES // self.row_bytes + 1):
            span = slice(first + chunk.start, first + chunk.stop)
            with opened(self.file) as root:
                batch = pa.record_batch(
                    {c: _read(root[path], span) for c, path in self.paths.items()}
                )
            fields = {name: reader.read(batch, span.start) for name, reader in self.readers.items()}
            yield Chunk(fields, chunk.stop / n_rows)


def _read(node: Any, span: slice, mask: Any = None) -> pa.Array:
    if not hasattr(node, "dtype"):
        if "codes" not in node:
            return _read(node["values"], span, node["mask"][span])
        codes, categories = node["codes"][span], _read(node["categories"], slice(None))
        return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), categories)
    values = np.asarray(node[span])
    if values.dtype.kind in "OSUT":  # h5py gives bytes, which are checked when they are cast
        items = pa.array(values.ravel().tolist(), pa.large_binary(), mask=mask).cast(
            pa.large_string()
        )
    else:
        items = pa.array(values.astype(values.dtype.newbyteorder("=")).ravel(), mask=mask)
    return items if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(items, values.shape[1])
