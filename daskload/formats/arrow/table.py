"""Presents Arrow files and streams as tables, and makes the pieces that read their batches."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from daskload.core.arrays import MIB, chunks_of, cut_by_size, offsets_of
from daskload.core.errors import InputError
from daskload.core.threads import in_parallel
from daskload.formats.arrow.layout import CONTINUATION, FILE_MAGIC, IpcLayout
from daskload.formats.source import Chunk, FieldReader, Format, Piece, Reading, Source
from daskload.formats.tables.matrices import is_list
from daskload.formats.tables.opening import KEYWORDS, open_tables
from daskload.formats.tables.table import columns_of, row_bytes
from daskload.formats.text.files import SourceFile
from daskload.storage.location import Location
from daskload.storage.manifest import MANIFEST_NAME

_PARALLEL_FILES = 16
_BATCH_BYTES = 4 * MIB  # that a reader is given at a time


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    return open_tables(tables_for(files), reading)


def saved_files_in(folder: Location) -> list[Location]:
    """Lists the data of a folder that Hugging Face's `save_to_disk` wrote, without its caches."""
    names = folder.names()
    if "dataset_dict.json" in names:
        splits = [name for name in sorted(names) if (folder / name / "state.json").exists()]
        if splits:
            raise InputError(
                f"{folder} holds the splits {splits} of a Hugging Face dataset. Name one, such as "
                f"{folder / splits[0]}."
            )
    if not {"state.json", "dataset_info.json"} <= set(names):
        return []
    state = folder / "state.json"
    try:
        return [folder / file["filename"] for file in json.loads(state.read())["_data_files"]]
    except (ValueError, LookupError, TypeError):
        raise InputError(
            f"{state} does not list the dataset's files. Name them, as in {folder}/data-*.arrow."
        ) from None


FORMAT = Format(
    "arrow",
    (".arrow", ".arrows", ".feather", ".ipc"),
    open_files,
    KEYWORDS,
    files_in=saved_files_in,
    recognises=lambda _, head: head.startswith((FILE_MAGIC, CONTINUATION)),
    has_parts=True,
)


def tables_for(files: Sequence[SourceFile]) -> list[ArrowTable]:
    """Opens the files as parts of one table. Those without rows are left out."""
    tables = list(in_parallel(ArrowTable, files, _PARALLEL_FILES))
    tables = [table for table in tables if table.n_rows] or tables[:1]
    # A column has no type in a file where it holds only nulls, so it takes that of the others.
    known = {c: type for t in tables[::-1] for c, type in t.types.items() if not _is_blank(type)}
    for table in tables:
        table.siblings = tables
        table.types |= {c: known.get(c, type) for c, type in table.types.items() if _is_blank(type)}
    return tables


class ArrowTable:
    def __init__(self, file: SourceFile) -> None:
        location = file.location
        if location.name.startswith("_") and (location.parent / MANIFEST_NAME).exists():
            raise InputError(
                f"{file} is part of a daskload dataset, and holds none of its rows. Use "
                "daskload.open_dataset on its folder."
            )
        self._layout = IpcLayout.of(file)
        schema = self._layout.schema()
        self.name = str(file)
        self.n_rows = self._layout.n_rows
        self.metadata = schema.metadata
        self.columns: list[str] = schema.names
        self.own_columns = self.columns
        self.types = {field.name: _without_views(field.type) for field in schema}
        self.siblings: Sequence[ArrowTable] = ()  # all files of the table
        self._places = {name: place for place, name in enumerate(self.columns)}

    def no_rows(self, column: str) -> pa.Array:
        return pa.nulls(0, self.types[column])

    def sample(self, column: str, *, as_stored: bool = False) -> pa.Array:
        type = self.types[column]
        if not pa.types.is_nested(type):
            return self.no_rows(column)
        for table in (self, *self.siblings):
            if table.types.get(column) != type:
                continue
            for batch in table._layout.read([table._places[column]]):
                array = _as_type(batch[column], type)
                if array.null_count < len(array):
                    return array.take([array.is_valid().index(True).as_py()])
        return self.no_rows(column)

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]:
        layout = self._layout
        types = {column: self.types[column] for column in columns_of(readers)}
        places = [self._places[column] for column in types]
        sizes = [batch.stop - batch.start for batch in layout.batches]
        first_rows = offsets_of([batch.n_rows for batch in layout.batches]).tolist()
        spans = cut_by_size(sizes, sum(sizes) if layout.file.is_sequential else range_bytes)
        return [
            _BatchesPiece(layout.part(span), places, types, readers, first_rows[span.start])
            for span in spans
        ]


@dataclass(frozen=True, slots=True)
class _BatchesPiece:
    layout: IpcLayout
    places: Sequence[int]  # of the columns in `types`, in the file
    types: Mapping[str, pa.DataType]
    readers: Mapping[str, FieldReader]
    first_row: int

    @property
    def n_bytes(self) -> int:
        return sum(batch.stop - batch.start for batch in self.layout.batches)

    def read(self) -> Iterator[Chunk]:
        row = self.first_row
        n_rows = self.layout.n_rows
        for batch in self._batches():
            fields = {name: reader.read(batch, row) for name, reader in self.readers.items()}
            row += len(batch)
            yield Chunk(fields, (row - self.first_row) / n_rows)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        """Cuts up large record batches, since a reader's arrays take several times their size."""
        for stored in self.layout.read(self.places):
            batch = pa.record_batch({c: _as_type(stored[c], t) for c, t in self.types.items()})
            for span in chunks_of(len(batch), _BATCH_BYTES // row_bytes(batch) + 1):
                yield batch[span]


def _is_blank(type: pa.DataType) -> bool:
    return bool(pa.types.is_null(type.value_type if is_list(type) else type))


def _as_type(array: pa.Array, type: pa.DataType) -> pa.Array:
    if array.type == type:
        return array
    return pa.nulls(len(array), type) if array.null_count == len(array) else array.cast(type)


def _without_views(type: pa.DataType) -> pa.DataType:
    """Replaces the string views that Polars writes, with which Arrow can do little."""
    if pa.types.is_dictionary(type):
        return pa.dictionary(type.index_type, _without_views(type.value_type), type.ordered)
    if pa.types.is_map(type):
        return pa.map_(_without_views(type.key_type), type.item_type)
    if is_list(type):
        item = _without_views(type.value_type)
        return type if item == type.value_type else pa.large_list(item)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(
        type, type
    )
