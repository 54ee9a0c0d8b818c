"""A Parquet file as a table, with the columns that its folders and its fellow parts give it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, starmap, takewhile
from typing import Any

import pyarrow as pa

from daskload.segments.interface import Bounds
from daskload.sources.fields.columns import FieldReader
from daskload.sources.fields.table import columns_of, pandas_metadata, row_bytes
from daskload.sources.formats.parquet.footers import (
    bounds_of,
    bounds_of_constant,
    leaves_in,
    opened,
)
from daskload.sources.formats.parquet.partitions import keys_in, keys_of
from daskload.sources.interface import Chunk, Piece
from daskload.sources.tables import is_list, is_spark_vector
from daskload.sources.text.files import SourceFile
from daskload.support.arrays import MIB, cut_by_size, offsets_of
from daskload.support.threads import in_parallel
from daskload.table.schema import CategoryType, TextType

# A row group may be any size, so it is read in batches of about this much.
_BATCH_VALUES, _BATCH_BYTES = 2**19, 16 * MIB
PARALLEL_FILES = 16


class ParquetTable:
    def __init__(self, file: SourceFile, keys: Mapping[str, pa.Scalar]) -> None:
        with opened(file) as parquet:
            schema, metadata = parquet.schema_arrow, parquet.metadata
        self.name, self.n_rows, self.metadata = str(file), metadata.num_rows, schema.metadata
        self.is_ours = (metadata.created_by or "").startswith("daskload")
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        self._first_rows = offsets_of([group.num_rows for group in groups])
        self.file, self._group_bytes = file, [group.total_byte_size for group in groups]
        self._fellows: Sequence[ParquetTable] = ()
        firsts = offsets_of([len(leaves_in(type)) for type in schema.types]).tolist()
        self._leaves = dict(zip(schema.names, starmap(range, pairwise(firsts)), strict=True))

        root, _, logged = file.membership or (file.location.path, None, None)
        # A column that was added to a logged table is null in its older files.
        constants = {field.name: pa.scalar(None, field.type) for field in logged or ()} | {**keys}
        self.constants = {name: c for name, c in constants.items() if name not in schema.names}
        self.columns: list[str] = [*schema.names, *self.constants]
        self.types: dict[str, pa.DataType] = dict(zip(schema.names, schema.types, strict=True))
        self.types |= {name: constant.type for name, constant in self.constants.items()}
        # Keys above the folder that was named can be asked for, but are not the table's own.
        outer = keys_in(root).keys() & self.constants.keys()
        self.own_columns = logged.names if logged else [c for c in self.columns if c not in outer]

    def no_rows(self, column: str) -> pa.Array:
        return pa.nulls(0, self.types[column])

    def sample(self, column: str, *, as_stored: bool = False) -> pa.Array:
        type = self.types[column]
        if pa.types.is_fixed_size_list(type):
            return pa.FixedSizeListArray.from_arrays(
                pa.nulls(type.list_size, type.value_type), type=type
            )
        if is_spark_vector(type) and (width := self._vector_width(column)):
            return pa.array([{"type": 0, "size": width, "indices": [], "values": []}], type)
        if pa.types.is_nested(type):
            for table in (self, *self._fellows):
                if table.types.get(column) == type and (found := table._first_row(column)):
                    return found
        if (
            not (as_stored or pa.types.is_dictionary(type))
            and column in self._categorical_columns()
        ):
            type = pa.dictionary(pa.int32(), type)
        return pa.nulls(0, type)

    def row_groups(self) -> list[Any]:
        """Arrow's description of each. They are large, so a table does not keep them."""
        with opened(self.file) as parquet:
            return [parquet.metadata.row_group(n) for n in range(parquet.metadata.num_row_groups)]

    def chunks(self, row_group: Any, column: str) -> list[Any]:
        """The same of the column's leaves in one row group; a constant has none."""
        return [] if column in self.constants else list(map(row_group.column, self._leaves[column]))

    def bounds(self, row_group: Any, column: str, leaf: int = 0) -> Bounds | None:
        if column in self.constants:
            return bounds_of_constant(self.constants[column])
        return bounds_of(self.chunks(row_group, column)[leaf], leaves_in(self.types[column])[leaf])

    def span(self, column: str, leaf: int = 0) -> tuple[float, float] | None:
        """The least and the greatest number, if the footer tells; infinite if there is none."""
        least, greatest = math.inf, -math.inf
        for group in (group for group in self.row_groups() if group.num_rows):
            if (bounds := self.bounds(group, column, leaf)) is None:
                return None
            if bounds.least is not None:
                least, greatest = min(least, bounds.least), max(greatest, bounds.greatest)
        return least, greatest

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]:
        sizes, firsts = self._group_bytes, self._first_rows.tolist()
        constants = {c: self.constants[c] for c in columns_of(readers) if c in self.constants}
        return [
            _RowGroups(
                *(self.file, readers, constants, span, firsts[span.start]),
                sum(sizes[span.start : span.stop]),
            )
            for span in cut_by_size(sizes, range_bytes)
        ]

    def blank_among(self, columns: Collection[str]) -> set[str]:
        """Those that hold only nulls. Writers give such a column no type, or any."""
        types = {c: self.types[c] for c in columns if c in self.types and c not in self.constants}
        blank = {c for c, value in self.constants.items() if not value.is_valid}
        blank |= {c for c, t in types.items() if is_list(t) and pa.types.is_null(t.value_type)}
        if flat := [c for c, type in types.items() if not pa.types.is_nested(type)]:
            with opened(self.file) as parquet:
                for n_rows in (2**6, 2**16):  # the first rows rule out nearly all
                    batches = parquet.iter_batches(n_rows, columns=flat, use_threads=False)
                    for batch in islice(batches, 1 if n_rows == 2**6 else None) if flat else ():
                        flat = [c for c in flat if batch[c].null_count == len(batch)]
        return blank.union(flat)

    def _fill(self, column: str, type: pa.DataType) -> None:
        self.types[column], self.constants[column] = type, pa.scalar(None, type)

    def _vector_width(self, column: str) -> int | None:
        """Only a sparse vector states it."""
        before = takewhile(lambda field: field.name != "size", self.types[column])
        span = self.span(column, sum(len(leaves_in(field.type)) for field in before))
        return int(span[0]) if span and span[0] == span[1] else None

    def _first_row(self, column: str) -> pa.Array | None:
        if not self.n_rows or column in self.constants:
            return None
        with opened(self.file) as parquet:
            for size in (1, 2**10):  # nearly always, the first row will do
                for batch in parquet.iter_batches(size, columns=[column], use_threads=False):
                    if len(found := batch[column].drop_null()):
                        return found[:1]
                    if size == 1:
                        break
        return None

    def _categorical_columns(self) -> list[str]:
        """Arrow gives back pandas' categories of numbers as plain numbers."""
        columns = pandas_metadata(self, "columns")
        return [c.get("field_name") for c in columns if c.get("pandas_type") == "categorical"]


def tables_of(files: Sequence[SourceFile], verbatim: Collection[str]) -> list[ParquetTable]:
    """Without empty files: Spark writes them, and they cannot show how wide their vectors are.

    Partition keys in `verbatim` stay text.
    """
    pairs = zip(files, keys_of(files, verbatim), strict=True)
    tables = list(in_parallel(lambda pair: ParquetTable(*pair), pairs, PARALLEL_FILES))
    tables = [table for table in tables if table.n_rows] or tables[:1]
    for table in tables:
        table._fellows = tables
    kinds = {pair for table in tables for pair in table.types.items()}
    varied = [column for column, n in Counter(column for column, _ in kinds).items() if n > 1]
    blanks = [table.blank_among(varied) for table in tables] if varied else []
    for column in varied:
        holders = [
            (t, column in b) for t, b in zip(tables, blanks, strict=True) if column in t.types
        ]
        if filled := [table for table, is_blank in holders if not is_blank]:
            for table in (table for table, is_blank in holders if is_blank):
                table._fill(column, filled[0].types[column])
    return tables


@dataclass(frozen=True, slots=True)
class _RowGroups:
    file: SourceFile
    readers: Mapping[str, FieldReader]
    constants: Mapping[str, pa.Scalar]  # columns that are not read from the file
    groups: range
    first_row: int
    n_bytes: int

    def read(self) -> Iterator[Chunk]:
        row = self.first_row
        columns = [column for column in columns_of(self.readers) if column not in self.constants]
        with opened(self.file) as parquet:
            groups = [parquet.metadata.row_group(index) for index in self.groups]
            n_rows = sum(group.num_rows for group in groups)
            n_values = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
            batch_rows = _BATCH_VALUES * n_rows // max(n_values, 1) + 1
            if any(isinstance(r.shape, CategoryType | TextType) for r in self.readers.values()):
                for first in islice(parquet.iter_batches(2**8, self.groups, columns), 1):
                    batch_rows = min(batch_rows, _BATCH_BYTES // row_bytes(first) + 1)
            for batch in parquet.iter_batches(batch_rows, self.groups, columns, use_threads=False):
                batch = with_constants(batch, self.constants)
                fields = {name: reader.read(batch, row) for name, reader in self.readers.items()}
                row += len(batch)
                yield Chunk(fields, (row - self.first_row) / n_rows)


def with_constants(batch: pa.RecordBatch, constants: Mapping[str, pa.Scalar]) -> pa.RecordBatch:
    if not constants:
        return batch
    more = [
        pa.repeat(value, len(batch)) if value.is_valid else pa.nulls(len(batch), value.type)
        for value in constants.values()
    ]
    return pa.record_batch([*batch.columns, *more], [*batch.schema.names, *constants])
