"""What the footers tell of a table: its row groups, how each is sliced, and what each may hold."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.segments.builtin import LABELS
from daskload.segments.interface import Bounds
from daskload.sources.fields.columns import FieldReader
from daskload.sources.fields.spec import FieldSpec
from daskload.sources.fields.table import columns_of
from daskload.sources.formats.parquet.footers import BUFFER_BYTES, leaves_in
from daskload.sources.formats.parquet.table import GroupFooter, ParquetTable
from daskload.sources.tables import is_text
from daskload.sources.text.files import SourceFile
from daskload.support.arrays import MIB
from daskload.table.casting import ticks_per_unit
from daskload.table.schema import DenseType, FieldType, MatrixType, Schema

_PAGE_BYTES = MIB  # as Spark and Arrow write them
_SAMPLE_BYTES = 2**14


@dataclass(frozen=True, slots=True)
class TableFile:
    file: SourceFile
    first_row: int  # in the table
    readers: Mapping[str, FieldReader]
    constants: Mapping[str, pa.Scalar]


@dataclass(frozen=True, slots=True)
class RowGroup:
    """Arrow can decode it only from its start, so its slices are one run."""

    owner: TableFile
    number: int
    first_row: int  # in the file
    n_rows: int
    slice_rows: int
    row_bytes: float  # decoded
    reader_bytes: int
    n_items: Mapping[str, int]  # of each field, at most
    stored_bytes: Mapping[str, int]
    bounds: Mapping[str, Bounds | None]
    label_bounds: Bounds | None  # if one column has the labels
    checksum: int  # of what the footer says, so the same for a copy
    sample: range  # some bytes of the file that follow from the order of its rows

    @property
    def n_slices(self) -> int:
        return -(-self.n_rows // self.slice_rows)

    def rows_in(self, slice: int) -> range:
        """Counted within the file."""
        rows = range(self.first_row, self.first_row + self.n_rows)
        return rows[slice * self.slice_rows : (slice + 1) * self.slice_rows]


def row_groups_of(
    table: ParquetTable,
    owner: TableFile,
    schema: Schema,
    specs: Mapping[str, FieldSpec],
    slice_bytes: int,
) -> list[RowGroup]:
    """Those that have rows. Epochs' orders rest on these sizes, so their sums must not change."""
    groups, first_row, readers = [], 0, owner.readers
    columns, types = columns_of(readers), dict(schema)
    label_column = _label_column(readers[LABELS]) if LABELS in readers else None
    for number, group in enumerate(table.row_groups(columns)):
        if not (n_rows := group.n_rows):
            continue
        chunks = {column: group.chunks[column] for column in columns}
        leaves = [chunk for each in chunks.values() for chunk in each]
        parts = {
            name: [chunks[column] for column in readers[name].columns] for name in schema.names
        }
        n_items = {name: _most_items(type, parts[name], n_rows) for name, type in schema}
        n_bytes = 8 * n_rows + sum(type.n_bytes(n_rows, n_items[name]) for name, type in schema)
        arrow_bytes = sum(max(_decoded_bytes(c), 4 * c.num_values) for c in leaves)
        n_slices = min(-(-max(n_bytes, arrow_bytes) // slice_bytes), n_rows)
        buffers = sum(
            min(c.total_compressed_size, BUFFER_BYTES) + min(c.total_uncompressed_size, _PAGE_BYTES)
            for c in leaves
        )
        facts = [(c.num_values, c.total_compressed_size, _extremes(c)) for c in leaves]
        facts += [(c, owner.constants[c].as_py(), None) for c in chunks if c in owner.constants]
        groups.append(
            RowGroup(
                owner,
                number,
                first_row,
                n_rows,
                slice_rows=-(-n_rows // n_slices),
                row_bytes=n_bytes / n_rows,
                reader_bytes=buffers + arrow_bytes // n_slices,
                n_items=n_items,
                stored_bytes={
                    name: sum(chunk.total_compressed_size for part in each for chunk in part)
                    for name, each in parts.items()
                },
                bounds={
                    name: _bounds(table, group, spec, types[name]) for name, spec in specs.items()
                },
                label_bounds=table.bounds(group, label_column) if label_column else None,
                checksum=zlib.crc32(repr([n_rows, facts]).encode()),
                sample=_sample(leaves),
            )
        )
        first_row += n_rows
    return groups


def _label_column(reader: FieldReader) -> str | None:
    indices: str | None = getattr(reader, "indices", None)
    return indices or (reader.columns[0] if len(reader.columns) == 1 else None)


def _most_items(type: FieldType, columns: list[list[Any]], n_rows: int) -> int:
    """A constant has no chunks."""
    if not isinstance(type, MatrixType):
        n_bytes = sum(_decoded_bytes(chunk) for chunks in columns for chunk in chunks)
        return n_bytes if type.is_ragged else n_rows
    return sum(max((chunk.num_values for chunk in chunks), default=n_rows) for chunks in columns)


def _decoded_bytes(chunk: Any) -> int:
    """Strings that repeat are stored once. The footer shows two of them, which stand for all."""
    is_coded = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
    shown = (is_coded and _extremes(chunk)) or ()
    return int(max(chunk.total_uncompressed_size, chunk.num_values * sum(map(len, shown)) // 2))


def _sample(leaves: list[Any]) -> range:
    """The end of the largest column."""
    if not leaves:
        return range(0)
    chunk = max(leaves, key=lambda chunk: chunk.total_compressed_size)
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)[-_SAMPLE_BYTES:]


def _extremes(chunk: Any) -> Any:
    found = chunk.statistics
    return (found.min_raw, found.max_raw) if found and found.has_min_max else None


def _bounds(
    table: ParquetTable, group: GroupFooter, spec: FieldSpec, type: FieldType
) -> Bounds | None:
    """The column's, as the field's reader will give its values."""
    column, stored = spec.columns[0], table.types[spec.columns[0]]
    if type.kind in ("matrix", "vector") or (found := table.bounds(group, column)) is None:
        return None
    if spec.form == "time" and not pa.types.is_temporal(stored):  # text sorts otherwise
        return None
    least, greatest, nulls = found
    if isinstance(type, DenseType):
        is_float = np.dtype(type.value_dtype).kind == "f"  # whose NaN no footer mentions
        if least is not None:  # another file may have made the field's type wider
            least, greatest = (_widened(end, stored, type) for end in (least, greatest))
        fill = math.nan if is_float and spec.fill is None else spec.fill
        if fill is None or not (is_float or nulls):
            return Bounds(least, greatest, ()) if not nulls else None
        return Bounds(
            least,
            greatest,
            (fill if fill is math.nan else np.array(fill, type.value_dtype).item(),),
        )
    if pa.types.is_integer(stored) and least == greatest:  # as text, numbers sort otherwise
        least = greatest = None if least is None else str(least)
    elif not is_text(stored):
        return None
    if type.kind == "text":
        return Bounds(least, greatest, ("",) if nulls else ())
    return Bounds(least, greatest, nulls if spec.categories is None else (None,))


def _widened(value: Any, stored: pa.DataType, type: DenseType) -> Any:
    if type.is_time:
        unit = getattr(leaves_in(stored)[0], "unit", "D")
        limits = np.iinfo(np.int64)
        return min(max(value * ticks_per_unit(unit, type), limits.min), limits.max)
    return np.array(value).astype(type.dtype).item()
