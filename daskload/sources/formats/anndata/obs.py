"""What AnnData holds for each cell, as a table: `obs` columns, and other columns by their path."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.sources.fields.columns import FieldReader
from daskload.sources.fields.table import columns_of, row_bytes
from daskload.sources.formats.anndata import layout
from daskload.sources.interface import Chunk, Piece, Values
from daskload.sources.labels import LabelReader
from daskload.sources.stores.opening import opened
from daskload.sources.text.files import SourceFile
from daskload.support.arrays import MIB, chunks_of
from daskload.support.errors import InputError
from daskload.table.categories import as_strings

_BATCH_BYTES = 16 * MIB


def is_of_cells(path: str) -> bool:
    return path in ("X", "raw/X") or path.startswith(("obs/", "obsm/", "layers/"))


class ObsTable:
    metadata: Mapping[bytes, bytes] | None = None

    def __init__(self, file: SourceFile, root: Any, paths: list[str]) -> None:
        """`paths` are what else the user has named."""
        if (obs := layout.table_columns(root, "obs")) is None:
            example = next((n for n in root if hasattr(root[n], "dtype")), "NAME")
            is_zarr = not hasattr(root, "filename")
            raise InputError(
                f"{file} is not AnnData, as it has no obs table. "
                + f"For one of its arrays, add the name to the address: .../{example}. " * is_zarr
                + "Or load the matrix yourself, and pass it as an array."
            )
        self.name, self._file, self._root = str(file), file, root
        self.index, self.obs_columns = f"obs/{obs[0]}", obs[1]
        found = [path for path in paths if is_of_cells(path) and self._exists(path)]
        self._paths = {name: f"obs/{name}" for name in self.obs_columns}
        self._paths = {path: path for path in [self.index, *found]} | self._paths
        self.columns = list(dict.fromkeys([*self.obs_columns, *found]))
        if not set(paths) <= set(self.columns):  # so that the message can offer the others
            listed = [path for g in ("obsm", "layers") for path in layout.names_in_group(root, g)]
            self.columns = list(dict.fromkeys([*self.columns, *listed]))
        index = layout.find_column(root, self.index)
        self.n_rows = index.shape[0] if index else 0

    def sample(self, column: str) -> pa.Array:
        found = layout.find_column(self._root, self._paths[column])
        if found is None or len(found.shape) > 2 or found.dtype.kind not in "biufOSUT":
            raise InputError(
                f"{self.name}: {column!r} is not a column of numbers, strings or categories, nor a "
                "dense array of two dimensions. Name a sparse matrix by its path alone."
            )
        self.require_rows(column, found.shape[0])
        return found.read(slice(0, 1))

    def require_rows(self, path: str, n_rows: int) -> None:
        if n_rows != self.n_rows:
            raise InputError(
                f"{self.name}: {path!r} has {n_rows:,} rows, and obs has {self.n_rows:,}. Write "
                "the file again with anndata."
            )

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]:
        paths = {column: self._paths[column] for column in columns_of(readers)}
        n_bytes = row_bytes(pa.table({column: self.sample(column) for column in paths})) + 32
        spans = chunks_of(self.n_rows, range_bytes // n_bytes + 1)
        return [_Cells(self._file, paths, readers, span, n_bytes) for span in spans]

    def _exists(self, path: str) -> bool:
        found = layout.find_column(self._root, path)
        return bool(found or layout.find_matrix(self._file, self._root, path))


class ObsLabels(LabelReader):
    """Categories are names whatever they hold, booleans are ids, and a null is no label."""

    def read(self, batch: pa.RecordBatch, first_row: int) -> Values:
        array, rows = batch[self.column], np.arange(first_row, first_row + len(batch))
        if pa.types.is_dictionary(array.type):
            names = pa.array(map(str, array.dictionary.to_pylist()), pa.large_string())
            is_numeric = pa.types.is_integer(array.type.value_type)
            return Values(rows, names.take(array.indices), names, is_numeric)
        if self.is_text:
            return Values(rows, as_strings(array))
        is_present = array.is_valid().to_numpy(zero_copy_only=False)
        return Values(rows[is_present], array.drop_null().to_numpy(zero_copy_only=False))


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
                found = {c: layout.find_column(root, path) for c, path in self.paths.items()}
                batch = pa.record_batch({c: each.read(span) for c, each in found.items() if each})
            fields = {name: reader.read(batch, span.start) for name, reader in self.readers.items()}
            yield Chunk(fields, chunk.stop / n_rows)
