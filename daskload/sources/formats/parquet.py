"""Parquet that another program wrote, with the columns named by the user."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from daskload.segments.builtin import FEATURES, LABELS
from daskload.sources.discovery.ordering import natural_order
from daskload.sources.interface import Chunk, Format, Reading, Source
from daskload.sources.tables import TableMatrix, names_in
from daskload.sources.text.files import SourceFile
from daskload.storage.location import Location, is_hidden
from daskload.support.arrays import MIB, cut_by_size, offsets_of
from daskload.support.errors import DaskloadError, InputError

_SUFFIXES = (".parquet", ".parq", ".pq")
_BATCH_VALUES = 2**19  # a row group may be any size, so it is read in batches of about this


def files_in(folder: Location) -> list[Location]:
    files = (entry.location for entry in folder.walk(skip=is_hidden) if not entry.is_folder)
    return natural_order(file for file in files if file.name.endswith(_SUFFIXES))


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    sources = [_open_file(file, reading) for file in files]
    # Spark writes empty partitions, which cannot show how wide their vectors would be.
    return [source for source in sources if source.n_rows] or sources[:1]


FORMAT = Format(
    "parquet",
    _SUFFIXES,
    open_files,
    frozenset({"columns", "label_columns", "feature_base", "label_base"}),
    files_in,
)


def _open_file(file: SourceFile, reading: Reading) -> Source:
    options = {FEATURES: reading.options}
    if reading.options.label_columns:
        options[LABELS] = reading.options.for_labels()
    with _parquet(file) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
        if (metadata.created_by or "").startswith("daskload"):
            raise InputError(
                f"{file} is part of a daskload dataset, whose rows may be shuffled. Use "
                "daskload.open_dataset on its folder."
            )
        for own in options.values():
            missing = [name for name in names_in(own.columns or ()) if name not in schema.names]
            if missing or not own.columns:
                problem = f"has no column {missing[0]!r}" if missing else "needs its columns named"
                listed = ", ".join(f"{field.name} ({field.type})" for field in schema)[:1000]
                raise InputError(
                    f"{file} {problem}. Pass {own.keyword('columns')}= from: {listed}."
                )
        names = list(
            dict.fromkeys(n for own in options.values() for n in names_in(own.columns or ()))
        )
        no_rows = pa.RecordBatch.from_pylist([], schema)
        first_row = (
            next(parquet.iter_batches(1, columns=names), no_rows) if metadata.num_rows else no_rows
        )
    matrices = {role: TableMatrix.find(str(file), first_row, own) for role, own in options.items()}
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    firsts, sizes = offsets_of([g.num_rows for g in groups]), [g.total_byte_size for g in groups]
    pieces = [
        _RowGroups(
            file, matrices, names, run, int(firsts[run.start]), sum(sizes[run.start : run.stop])
        )
        for run in cut_by_size(sizes, reading.range_bytes)
    ]
    shapes = {role: matrix.shape for role, matrix in matrices.items()}
    return Source(str(file), metadata.num_rows, shapes, pieces)


@dataclass(frozen=True, slots=True)
class _RowGroups:
    file: SourceFile
    matrices: Mapping[str, TableMatrix]
    columns: list[str]
    groups: range
    first_row: int
    n_bytes: int

    def read(self) -> Iterator[Chunk]:
        row = self.first_row
        with _parquet(self.file) as parquet:
            groups = [parquet.metadata.row_group(index) for index in self.groups]
            n_rows = sum(group.num_rows for group in groups)
            n_values = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
            batch_rows = _BATCH_VALUES * n_rows // max(n_values, 1) + 1
            for batch in parquet.iter_batches(
                batch_rows, self.groups, self.columns, use_threads=False
            ):
                matrices = {role: own.entries(batch, row) for role, own in self.matrices.items()}
                row += len(batch)
                yield Chunk(matrices, (row - self.first_row) / n_rows)


@contextmanager
def _parquet(file: SourceFile) -> Iterator[Any]:
    import pyarrow.parquet as pq

    with file.open(4096) as stream:  # Arrow does the buffering, column by column
        try:
            yield pq.ParquetFile(
                stream, buffer_size=MIB, pre_buffer=False, page_checksum_verification=True
            )
        except DaskloadError:
            raise
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{file} cannot be read as Parquet: {error} If it was cut short, fetch it again."
            ) from None
