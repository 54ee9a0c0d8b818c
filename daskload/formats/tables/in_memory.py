"""Presents data in memory as a `Table`: Arrow, pandas or the like, or a dict of arrays."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import MIB, chunks_of
from daskload.core.builtin_fields import ROW_ID
from daskload.core.errors import InputError
from daskload.formats.source import Chunk, FieldReader, Piece
from daskload.formats.tables.matrices import decoded
from daskload.formats.tables.table import columns_of, row_bytes

_BATCH_BYTES = 4 * MIB


class MemoryTable:
    name = "the table"
    metadata: Mapping[bytes, bytes] | None = None

    def __init__(self, table: Any) -> None:
        pairs, self.metadata = _named_arrays(table)
        self.columns = [str(name) for name, _ in pairs]
        self._arrays = {str(name): array for name, array in pairs}
        lengths = {name: _length(name, array) for name, array in self._arrays.items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"The table's columns differ in length: {lengths}. Make them equal.")
        self.n_rows = next(iter(lengths.values()), 0)

    @property
    def own_columns(self) -> list[str]:
        self.require_readable(self.columns)
        return self.columns

    @cached_property
    def types(self) -> dict[str, pa.DataType]:
        """The types of the columns that Arrow can read. Others do no harm until they are used."""
        types = {}
        for column in self.columns:
            with suppress(InputError):
                types[column] = self.arrow(column).type
        return types

    def require_readable(self, columns: Iterable[str]) -> None:
        """Explains why `types` lacks one of these columns, if the table has it."""
        for column in columns:
            if column in self._arrays:
                self.arrow(column)

    def no_rows(self, column: str) -> pa.Array:
        return pa.nulls(0, self.arrow(column).type)

    def sample(self, column: str, *, as_stored: bool = False) -> pa.Array:
        values = self.arrow(column)
        if values.null_count and pa.types.is_nested(values.type):
            values = values.drop_null()
        first = values.slice(0, 1).combine_chunks()
        return decoded(first) if as_stored else first

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]:
        table = pa.table({column: self.arrow(column) for column in columns_of(readers)})
        spans = chunks_of(self.n_rows, _rows_in(table, range_bytes))
        return [_MemoryPiece(table[span], readers, span.start) for span in spans]

    def digest(self, columns: list[str]) -> str:
        digest = hashlib.sha256(repr(self.metadata).encode())
        for column in columns:
            table = pa.table({column: self.arrow(column)})
            for span in chunks_of(self.n_rows, _rows_in(table, _BATCH_BYTES)):
                digest.update(_serialised(table[span]))
        return digest.hexdigest()[:16]

    def cells(self, column: str) -> list[Any]:
        """Returns a column's cells as Python objects, whatever their types."""
        array = self._arrays[column]
        return list(array.to_pylist() if hasattr(array, "to_pylist") else array)

    def arrow(self, column: str) -> pa.ChunkedArray:
        array = self._arrays[column]
        if not isinstance(array, pa.ChunkedArray):
            try:
                array = _as_arrow(array)
            except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
                raise InputError(
                    f"The table's column {column!r} cannot be read: {error}. Give it one type."
                ) from None
            if not isinstance(array, pa.ChunkedArray):
                array = pa.chunked_array([array])
            self._arrays[column] = array
        # Older Arrow can do little with string views.
        return array.cast(pa.large_string()) if array.type == pa.string_view() else array


def is_in_memory_table(source: Any) -> bool:
    """Tells whether a source is a pandas, Arrow or Polars table, or a dict of arrays."""
    if isinstance(source, Mapping):
        return True
    is_pandas = hasattr(source, "iloc") and not hasattr(source, "npartitions")
    return hasattr(source, "columns") and (is_pandas or hasattr(source, "__arrow_c_stream__"))


def _named_arrays(table: Any) -> tuple[list[tuple[Any, Any]], Mapping[bytes, bytes] | None]:
    """Lists a table's (name, array) pairs. Also returns its Arrow metadata, if it has any."""
    if hasattr(table, "reset_index") and hasattr(table, "columns"):  # pandas
        has_ids = ROW_ID in table.index.names and ROW_ID not in table.columns
        return list((table.reset_index(ROW_ID) if has_ids else table).items()), None
    if isinstance(table, Mapping):
        return list((_ids_in_indexes(table) | dict(table)).items()), None
    if hasattr(table, "__arrow_c_stream__") and hasattr(table, "columns"):
        arrow = table.to_arrow() if hasattr(table, "to_arrow") else table  # Polars
        arrow = arrow if isinstance(arrow, pa.Table) else pa.table(arrow)
        return list(zip(arrow.column_names, arrow.columns, strict=True)), arrow.schema.metadata
    raise TypeError(
        "The table is a pandas or Arrow table, a dict of arrays, or a file's address; not "
        f"a {type(table).__name__}. Give one array a name, as in {{'weight': array}}."
    )


def _ids_in_indexes(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the row ids in the index of a dict's pandas series, whose indexes must agree."""
    indexes = [array.index for array in arrays.values() if hasattr(array, "reset_index")]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise InputError(
            "The table's pandas series have different indexes. Pass pandas.DataFrame(table) to "
            "line them up, or their .to_numpy() to take them as they stand."
        )
    if indexes and ROW_ID in indexes[0].names:
        return {ROW_ID: indexes[0].get_level_values(ROW_ID).to_numpy()}
    return {}


def _length(name: str, array: Any) -> int:
    if getattr(array, "shape", None):
        return int(array.shape[0])
    if not isinstance(array, list | tuple | range | pa.Array | pa.ChunkedArray):
        raise InputError(f"The table's column {name!r} is not an array. Give a value for each row.")
    return len(array)


def _as_arrow(array: Any) -> Any:
    if isinstance(array, pa.Array):
        return array
    if hasattr(array, "tocsr"):  # as Spark's sparse vectors, which carry their width
        matrix = array.tocsr()
        n_rows = array.shape[0]
        offsets = pa.array(matrix.indptr, pa.int64())
        lists = (pa.LargeListArray.from_arrays(offsets, a) for a in (matrix.indices, matrix.data))
        arrays = [np.zeros(n_rows, np.int8), np.full(n_rows, array.shape[1]), *lists]
        return pa.StructArray.from_arrays(arrays, ["type", "size", "indices", "values"])
    if hasattr(array, "detach"):  # a tensor
        array = (array.float() if "bfloat" in str(array.dtype) else array).detach().cpu().numpy()
    if getattr(array, "ndim", 1) == 2:
        kind = np.ma.MaskedArray if np.ma.is_masked(array) else np.ndarray
        rows = np.asanyarray(array).view(kind)
        return pa.FixedSizeListArray.from_arrays(_as_arrow(rows.ravel()), rows.shape[1])
    if isinstance(array, np.ndarray):
        if array.dtype.kind == "T":
            array = array.astype(object)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return pa.array(list(array) if isinstance(array, range) else array, from_pandas=True)


def _rows_in(table: pa.Table, n_bytes: int) -> int:
    return n_bytes // row_bytes(table) + 1


def _serialised(table: pa.Table) -> pa.Buffer:
    """Serialises only the rows that a table shows. Pickling would take its whole buffers."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


@dataclass(frozen=True)
class _MemoryPiece:
    table: pa.Table
    readers: Mapping[str, FieldReader]
    first_row: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (_serialised(self.table), self.readers, self.first_row)

    @property
    def n_bytes(self) -> int:
        return int(self.table.nbytes)

    def read(self) -> Iterator[Chunk]:
        row = self.first_row
        for batch in self.table.to_batches(_rows_in(self.table, _BATCH_BYTES)):
            fields = {name: reader.read(batch, row) for name, reader in self.readers.items()}
            row += len(batch)
            yield Chunk(fields, (row - self.first_row) / len(self.table))


def _received(data: pa.Buffer, readers: Mapping[str, FieldReader], first_row: int) -> _MemoryPiece:
    return _MemoryPiece(pa.ipc.open_stream(data).read_all(), readers, first_row)
