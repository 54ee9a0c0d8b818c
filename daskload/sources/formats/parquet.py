"""Parquet that another program wrote, with the columns named by the user."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa

from daskload.segments.builtin import FEATURES, LABELS
from daskload.sources.discovery.ordering import natural_order
from daskload.sources.fields.columns import FieldReader
from daskload.sources.fields.table import (
    columns_of,
    field_readers,
    pandas_metadata,
    row_bytes,
    table_source,
)
from daskload.sources.interface import Chunk, Format, Piece, Reading, Source
from daskload.sources.tables import TableMatrix, names_in
from daskload.sources.text.files import SourceFile
from daskload.storage.location import Location, is_hidden
from daskload.support.arrays import MIB, cut_by_size, offsets_of
from daskload.support.errors import DaskloadError, InputError
from daskload.table.schema import CategoryType, TextType

_SUFFIXES = (".parquet", ".parq", ".pq")
# A row group may be any size, so it is read in batches of about this much.
_BATCH_VALUES, _BATCH_BYTES = 2**19, 16 * MIB


def files_in(folder: Location) -> list[Location]:
    files = (entry.location for entry in folder.walk(skip=is_hidden) if not entry.is_folder)
    return natural_order(file for file in files if file.name.endswith(_SUFFIXES))


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    return [_open(table, reading) for table in tables_of(files)]


FORMAT = Format(
    "parquet",
    _SUFFIXES,
    open_files,
    frozenset({"columns", "label_columns", "feature_base", "label_base", "fields"}),
    files_in,
)


class ParquetTable:
    def __init__(self, file: SourceFile) -> None:
        with _parquet(file) as parquet:
            self.schema, metadata = parquet.schema_arrow, parquet.metadata
        self.name, self.n_rows, self.columns = str(file), metadata.num_rows, self.schema.names
        self.metadata = self.schema.metadata
        self.is_ours = (metadata.created_by or "").startswith("daskload")
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        self._first_rows = offsets_of([group.num_rows for group in groups])
        self._file, self._group_bytes = file, [group.total_byte_size for group in groups]

    def sample(self, column: str, *, as_stored: bool = False) -> pa.Array:
        type = self.schema.field(column).type
        if pa.types.is_nested(type) and self.n_rows:
            with _parquet(self._file) as parquet:
                for size in (1, 2**10):  # nearly always, the first row will do
                    for batch in parquet.iter_batches(size, columns=[column], use_threads=False):
                        if len(found := batch[column].drop_null()):
                            return found[:1]
                        if size == 1:
                            break
        if (
            not (as_stored or pa.types.is_dictionary(type))
            and column in self._categorical_columns()
        ):
            type = pa.dictionary(pa.int32(), type)
        return pa.nulls(0, type)

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]:
        sizes, firsts = self._group_bytes, self._first_rows.tolist()
        return [
            _RowGroups(
                self._file, readers, span, firsts[span.start], sum(sizes[span.start : span.stop])
            )
            for span in cut_by_size(sizes, range_bytes)
        ]

    def _categorical_columns(self) -> list[str]:
        """Arrow gives back pandas' categories of numbers as plain numbers."""
        columns = pandas_metadata(self, "columns")
        return [c.get("field_name") for c in columns if c.get("pandas_type") == "categorical"]


def tables_of(files: Sequence[SourceFile]) -> list[ParquetTable]:
    """Without empty files: Spark writes them, and they cannot show how wide their vectors are."""
    tables = list(map(ParquetTable, files))
    return [table for table in tables if table.n_rows] or tables[:1]


def _open(table: ParquetTable, reading: Reading) -> Source:
    if table.is_ours:
        raise InputError(
            f"{table.name} is part of a daskload dataset, whose rows may be shuffled. Use "
            "daskload.open_dataset on its folder."
        )
    matrices = {FEATURES: reading.options}
    if reading.options.label_columns:
        matrices[LABELS] = reading.options.for_labels()
    readers: dict[str, FieldReader] = {}
    for name, options in matrices.items():
        columns = names_in(options.columns or ())
        missing = [column for column in columns if column not in table.columns]
        if missing or not columns:
            problem = f"has no column {missing[0]!r}" if missing else "needs its columns named"
            listed = ", ".join(f"{field.name} ({field.type})" for field in table.schema)[:1000]
            raise InputError(
                f"{table.name} {problem}. Pass {options.keyword('columns')}= from: {listed}."
            )
        samples = {column: table.sample(column, as_stored=True) for column in columns}
        readers[name] = TableMatrix.find(table.name, samples, options)
    readers |= field_readers(table, reading.fields, reading.options.dtype)
    return table_source(table, readers, reading.range_bytes)


@dataclass(frozen=True, slots=True)
class _RowGroups:
    file: SourceFile
    readers: Mapping[str, FieldReader]
    groups: range
    first_row: int
    n_bytes: int

    def read(self) -> Iterator[Chunk]:
        row, columns = self.first_row, columns_of(self.readers)
        with _parquet(self.file) as parquet:
            groups = [parquet.metadata.row_group(index) for index in self.groups]
            n_rows = sum(group.num_rows for group in groups)
            n_values = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
            batch_rows = _BATCH_VALUES * n_rows // max(n_values, 1) + 1
            if any(isinstance(r.shape, CategoryType | TextType) for r in self.readers.values()):
                for first in islice(parquet.iter_batches(2**8, self.groups, columns), 1):
                    batch_rows = min(batch_rows, _BATCH_BYTES // row_bytes(first) + 1)
            for batch in parquet.iter_batches(batch_rows, self.groups, columns, use_threads=False):
                fields = {name: reader.read(batch, row) for name, reader in self.readers.items()}
                row += len(batch)
                yield Chunk(fields, (row - self.first_row) / n_rows)


@contextmanager
def _parquet(file: SourceFile) -> Iterator[Any]:
    import pyarrow.parquet as pq

    with file.open(4096) as stream:  # Arrow does the buffering, column by column
        try:
            yield pq.ParquetFile(
                stream,
                buffer_size=MIB,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # Spark's; nanoseconds end in the year 2262
            )
        except DaskloadError:
            raise
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{file} cannot be read as Parquet: {error} If it was cut short, fetch it again."
            ) from None
