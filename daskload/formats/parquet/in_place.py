"""Reads another program's Parquet table in place, as a segment of a dataset.

Its row groups may be of any size, so each is cut into slices, and those are the segment's groups.
All that a loader plans by comes from the footers: sizes, and bounds for filter pushdown.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import MIB
from daskload.core.builtin_fields import LABELS
from daskload.core.casting import ticks_per_unit
from daskload.core.digests import checksum, digest
from daskload.core.errors import DatasetError, InputError
from daskload.core.gather import take_rows
from daskload.core.rows import Rows
from daskload.core.schema import DenseType, FieldType, MatrixType, Schema, SequenceType
from daskload.core.threads import check_cancelled, in_parallel
from daskload.formats.parquet.footers import BUFFER_BYTES, leaves_in, opened
from daskload.formats.parquet.table import GroupFooter, ParquetTable, with_constants
from daskload.formats.source import FieldReader
from daskload.formats.tables.checks import read_column
from daskload.formats.tables.field_specs import FieldSpec
from daskload.formats.tables.matrices import is_text
from daskload.formats.tables.table import columns_of
from daskload.formats.text.files import SourceFile
from daskload.storage.errors import MissingFileError, StorageError, UnavailableError
from daskload.storage.location import Location
from daskload.storage.manifest import as_dataset_error
from daskload.storage.segment import Bounds, Reader, Segment, SourceStamp

_PAGE_BYTES = MIB  # as Spark and Arrow write them
_SAMPLE_BYTES = 2**14

_COLUMNS_PER_SLICE = 256  # one more slice is read at once for each so many: 16 KiB a column
_REOPEN = "Open the table again. A checkpoint holds only for the files that it was saved on."


@dataclass(frozen=True, slots=True)
class TableInfo:
    """What holds for the whole table."""

    name: str
    id: str
    options: Mapping[str, Any]  # which say how its columns are read
    schema: Schema
    n_rows: int
    n_file_bytes: int
    folders: list[Location]
    categories: Mapping[str, pa.Array]
    side_files: Mapping[str, Any]
    recipe: Mapping[str, Any]
    source_files: list[SourceStamp]  # with any that have no rows


@dataclass(frozen=True, slots=True)
class TableFile:
    file: SourceFile
    first_row: int  # in the table
    readers: Mapping[str, FieldReader]
    constants: Mapping[str, pa.Scalar]


@dataclass(frozen=True, slots=True)
class ForeignRowGroup:
    """A row group. Arrow decodes it only from its start, so its slices are one run."""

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
        """Returns a slice's rows, counted within the file."""
        rows = range(self.first_row, self.first_row + self.n_rows)
        return rows[slice * self.slice_rows : (slice + 1) * self.slice_rows]


class ParquetSegment(Segment):
    is_shuffled = False

    def __init__(self, table: TableInfo, slices: Sequence[tuple[ForeignRowGroup, int]]) -> None:
        self._table, self._slices = table, slices
        self.id = table.id
        self.name = table.name
        self.schema = table.schema
        self.n_source_rows = table.n_rows
        self.group_rows = np.array([len(group.rows_in(n)) for group, n in slices], np.int64)
        row_bytes = np.array([group.row_bytes for group, _ in slices])
        self.group_bytes = np.ceil(self.group_rows * row_bytes).astype(np.int64)
        firsts = [group.owner.first_row + group.first_row for group, _ in slices]
        self.group_runs = np.unique(np.array(firsts, np.int64), return_inverse=True)[1]
        self.reader_bytes = max((g.reader_bytes for g, _ in slices if g.n_slices > 1), default=1)

    def reader(self, fields: Sequence[str], *, packed: bool = False) -> Reader:
        return SliceReader(self._slices, self.schema.only(fields), self._table.categories)

    def stored_bytes(self, group: int, fields: Sequence[str]) -> int:
        whole = self._slices[group][0]
        n_bytes = sum(whole.stored_bytes[name] for name in fields)
        return n_bytes * int(self.group_rows[group]) // whole.n_rows

    def n_items(self, field: str, groups: Sequence[int]) -> int:
        return sum(self._slices[run[0]][0].n_items[field] for run in self.runs_of(groups))

    def bounds(self, field: str) -> list[Bounds | None]:
        return [group.bounds.get(field) for group, _ in self._slices]

    def label_ranges(self, groups: Sequence[int]) -> list[tuple[Any, Any]]:
        found = [self._slices[run[0]][0].label_bounds for run in self.runs_of(groups)]
        if None in found:
            return []
        return [(each.least, each.greatest) for each in found if each and each.least is not None]

    def categories(self, field: str) -> pa.Array:
        return self._table.categories[field]

    def narrowed(self, groups: Iterable[int], fields: Sequence[str]) -> ParquetSegment:
        table = replace(
            self._table,
            categories=self.all_categories(fields),
            side_files={},
            recipe={},
            source_files=[],
        )
        return ParquetSegment(table, [self._slices[group] for group in groups])

    def side_file(self, subject: str) -> Any:
        return self._table.side_files.get(subject)

    @cached_property
    def side_digests(self) -> Mapping[str, int]:
        return {subject: checksum(content) for subject, content in self._table.side_files.items()}

    @property
    def recipe(self) -> Mapping[str, Any]:
        return self._table.recipe

    @property
    def source_files(self) -> list[SourceStamp]:
        return self._table.source_files

    @property
    def folders(self) -> list[Location]:
        return self._table.folders

    @cached_property
    def fingerprint(self) -> tuple[str, str]:
        groups = [group for group, number in self._slices if number == 0]
        one_a_file = {group.owner.first_row: group for group in reversed(groups)}.values()
        samples = list(in_parallel(_sample_checksum, one_a_file, self.default_threads))
        footers = [(group.checksum, group.slice_rows) for group in groups]
        facts = repr([sorted(self._table.options.items()), footers, samples]).encode()
        return f"{self.n_rows} rows of Parquet", digest(facts)

    @property
    def n_file_bytes(self) -> int:
        return self._table.n_file_bytes

    @property
    def landmarks(self) -> list[Location]:
        files = (group.owner.file.location for group, number in self._slices if number == 0)
        return list({file.url: file for file in files}.values())


class BadRowsError(DatasetError, InputError):
    """`convert` would have raised an `InputError`, and a loop over a dataset expects the other."""


class SliceReader:
    """Reads slices of row groups, and keeps its place so that the next needs no new start."""

    def __init__(
        self,
        slices: Sequence[tuple[ForeignRowGroup, int]],
        schema: Schema,
        categories: Mapping[str, pa.Array],
    ) -> None:
        self._slices, self._schema, self._categories = slices, schema, categories
        # The open row group, the number of its next slice, and its batches from there on.
        self._cursor: tuple[ForeignRowGroup, int, Iterator[pa.RecordBatch]] | None = None
        # Of a wide table: the row group, number and rows of the last slices that were read as one.
        self._held: tuple[ForeignRowGroup, int, Rows] | None = None
        # The last file, and the columns that the fields need of it.
        self._wanted: tuple[TableFile, list[str]] | None = None

    def __call__(self, number: int) -> Rows:
        group, place = self._slices[number]
        # Each column costs some Python in each read, and a wide table's slices have few rows.
        n_joined = min(len(self._columns(group)) // _COLUMNS_PER_SLICE, group.n_slices)
        if n_joined < 2:
            return self._read(group, place)
        batch, within = divmod(place, n_joined)
        if self._held is None or self._held[0] is not group or self._held[1] != batch:
            self._held = None  # to free it first
            joined = replace(group, slice_rows=n_joined * group.slice_rows)
            self._held = group, batch, self._read(joined, batch)
        rows = self._held[2]
        start = within * group.slice_rows
        return take_rows(rows, slice(start, min(start + group.slice_rows, len(rows))))

    def _columns(self, group: ForeignRowGroup) -> list[str]:
        owner = group.owner
        if self._wanted is None or self._wanted[0] is not owner:
            readers = {name: owner.readers[name] for name in self._schema.names}
            self._wanted = owner, columns_of(readers)
        return self._wanted[1]

    def _read(self, group: ForeignRowGroup, slice: int) -> Rows:
        owner = group.owner
        rows = group.rows_in(slice)
        wanted = self._columns(group)
        constants = {c: owner.constants[c] for c in wanted if c in owner.constants}
        stored = [column for column in wanted if column not in constants]
        with _explaining_faults(owner.file):
            batch = self._batch(group, slice, stored) if stored else _no_columns(len(rows))
            batch = with_constants(batch, constants)
            columns = {
                field.name: read_column(
                    field,
                    owner.readers[field.name],
                    batch,
                    rows,
                    str(owner.file),
                    self._categories,
                    is_indicator=field.name == LABELS,
                )
                for field in self._schema
            }
        return Rows(owner.first_row + np.arange(rows.start, rows.stop), columns)

    def _batch(self, group: ForeignRowGroup, slice: int, columns: list[str]) -> pa.RecordBatch:
        cursor = self._cursor
        self._cursor = None  # so that a failure leaves none
        if cursor is None or not _is_same(cursor[0], group) or cursor[1] > slice:
            cursor = group, 0, _batches(group, columns)
        _, position, batches = cursor
        for _ in range(slice - position):
            check_cancelled()
            next(batches)
        batch = next(batches)
        _require_unchanged(group.owner.file)  # after the bytes have come, so it vouches for them
        self._cursor = (group, slice + 1, batches) if slice + 1 < group.n_slices else None
        return batch


def _is_same(one: ForeignRowGroup, other: ForeignRowGroup) -> bool:
    return one.owner is other.owner and one.number == other.number


def _batches(group: ForeignRowGroup, columns: list[str]) -> Generator[pa.RecordBatch, None, None]:
    with opened(group.owner.file) as parquet:
        batches = parquet.batches(group.slice_rows, columns, [group.number])
        for slice in range(group.n_slices):
            batch = next(batches, ())
            if len(batch) != len(group.rows_in(slice)):
                raise InputError(
                    f"{group.owner.file}: row group {group.number} does not have the rows that "
                    "its footer states. Write the file again."
                )
            yield batch


def _no_columns(n_rows: int) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(n_rows)], [""]).select([])


def _sample_checksum(group: ForeignRowGroup) -> int:
    """Checksums some data, since footers can stay the same when rows are reordered."""
    file = group.owner.file
    data = bytearray(len(group.sample))
    with _explaining_faults(file):
        file.location.read_into(data, group.sample.start)
    _require_unchanged(file)
    return zlib.crc32(data)


def _require_unchanged(file: SourceFile) -> None:
    try:
        is_unchanged = file.stamp.matches(file.location.stamp())
    except MissingFileError:
        raise DatasetError(f"{file} was removed after the table was opened. {_REOPEN}") from None
    except StorageError as error:
        raise as_dataset_error(error) from None
    if not is_unchanged:
        raise DatasetError(f"{file} changed after the table was opened. {_REOPEN}") from None


@contextmanager
def _explaining_faults(file: SourceFile) -> Iterator[None]:
    """Raises faults as a dataset's errors, and blames a changed file first."""
    try:
        yield
    except DatasetError:
        raise
    except UnavailableError as error:
        raise as_dataset_error(error) from None
    except Exception as error:
        _require_unchanged(file)
        if isinstance(error, StorageError):
            raise as_dataset_error(error) from None
        if isinstance(error, InputError):
            raise BadRowsError(str(error)) from None
        raise


def row_groups_of(
    table: ParquetTable,
    owner: TableFile,
    schema: Schema,
    specs: Mapping[str, FieldSpec],
    slice_bytes: int,
) -> list[ForeignRowGroup]:
    """Describes a file's row groups from its footer, leaving out those without rows.

    The order of an epoch rests on the slices' sizes, so the arithmetic must not change.
    """
    readers = owner.readers
    columns = columns_of(readers)
    types = dict(schema)
    label_column = _label_column(readers[LABELS]) if LABELS in readers else None
    groups = []
    first_row = 0
    for number, group in enumerate(table.row_groups(columns)):
        n_rows = group.n_rows
        if not n_rows:
            continue
        leaves = [chunk for column in columns for chunk in group.chunks[column]]
        by_field = {name: [group.chunks[c] for c in readers[name].columns] for name in schema.names}
        n_items = {name: _most_items(type, by_field[name], n_rows) for name, type in schema}
        n_bytes = 8 * n_rows + sum(type.n_bytes(n_rows, n_items[name]) for name, type in schema)
        arrow_bytes = sum(max(_decoded_bytes(c), 4 * c.num_values) for c in leaves)
        n_slices = min(-(-max(n_bytes, arrow_bytes) // slice_bytes), n_rows)
        constants = {c: owner.constants[c] for c in columns if c in owner.constants}
        groups.append(
            ForeignRowGroup(
                owner,
                number,
                first_row,
                n_rows,
                slice_rows=-(-n_rows // n_slices),
                row_bytes=n_bytes / n_rows,
                reader_bytes=sum(map(_buffer_bytes, leaves)) + arrow_bytes // n_slices,
                n_items=n_items,
                stored_bytes={name: _stored_bytes(each) for name, each in by_field.items()},
                bounds={
                    name: _bounds(table, group, spec, types[name]) for name, spec in specs.items()
                },
                label_bounds=table.bounds(group, label_column) if label_column else None,
                checksum=_footer_checksum(n_rows, leaves, constants),
                sample=_sample(leaves),
            )
        )
        first_row += n_rows
    return groups


def _stored_bytes(columns: list[list[Any]]) -> int:
    return sum(chunk.total_compressed_size for chunks in columns for chunk in chunks)


def _buffer_bytes(chunk: Any) -> int:
    """Estimates what Arrow holds while it reads a column chunk: a buffer and a page."""
    buffer = min(chunk.total_compressed_size, BUFFER_BYTES)
    return int(buffer + min(chunk.total_uncompressed_size, _PAGE_BYTES))


def _footer_checksum(n_rows: int, leaves: list[Any], constants: Mapping[str, pa.Scalar]) -> int:
    facts = [(c.num_values, c.total_compressed_size, _extremes(c)) for c in leaves]
    facts += [(name, value.as_py(), None) for name, value in constants.items()]
    return zlib.crc32(repr([n_rows, facts]).encode())


def _label_column(reader: FieldReader) -> str | None:
    indices: str | None = getattr(reader, "indices", None)
    return indices or (reader.columns[0] if len(reader.columns) == 1 else None)


def _most_items(type: FieldType, columns: list[list[Any]], n_rows: int) -> int:
    """Bounds a field's items, from its columns' chunks. A constant column has none."""
    if isinstance(type, SequenceType):
        [chunks] = columns
        return sum(map(_most_sequence_items, chunks)) if chunks else n_rows
    if not isinstance(type, MatrixType):
        n_bytes = sum(_decoded_bytes(chunk) for chunks in columns for chunk in chunks)
        return n_bytes if type.is_ragged else n_rows
    return sum(max((chunk.num_values for chunk in chunks), default=n_rows) for chunks in columns)


def _most_sequence_items(chunk: Any) -> int:
    """Counts the slots of lists. In separated text, an item and its separator take two bytes."""
    is_list = chunk.path_in_schema.rpartition(".")[2] in ("element", "item", "array")
    return int(chunk.num_values + (0 if is_list else _decoded_bytes(chunk) // 2))


def _decoded_bytes(chunk: Any) -> int:
    """Estimates a column chunk's decoded size.

    Repeated strings are stored once, so the two that the footer shows stand for all.
    """
    is_coded = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
    shown = (_extremes(chunk) or ()) if is_coded else ()
    return int(max(chunk.total_uncompressed_size, chunk.num_values * sum(map(len, shown)) // 2))


def _sample(leaves: list[Any]) -> range:
    """Chooses bytes that depend on the order of the rows: the end of the largest column."""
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
    """Translates a column's bounds in a row group into those of the field that is read from it."""
    if type.kind in ("matrix", "vector", "sequence"):
        return None
    stored = table.types[spec.columns[0]]
    found = table.bounds(group, spec.columns[0])
    if found is None:
        return None
    is_parsed = spec.form == "time" or spec.parses_text
    if is_parsed and not pa.types.is_temporal(stored):  # text sorts otherwise
        return None
    if isinstance(type, DenseType):
        return _number_bounds(found, stored, type, spec.fill)
    least, greatest, nulls = found
    if pa.types.is_integer(stored) and least == greatest:  # as text, numbers sort otherwise
        least = greatest = None if least is None else str(least)
    elif not is_text(stored):
        return None
    if type.kind == "text":
        return Bounds(least, greatest, ("",) if nulls else ())
    return Bounds(least, greatest, nulls if spec.categories is None else (None,))


def _number_bounds(
    found: Bounds, stored: pa.DataType, type: DenseType, fill: float | None
) -> Bounds | None:
    least, greatest, nulls = found
    if least is not None:  # another file may have made the field's type wider
        least, greatest = (_widened(end, stored, type) for end in (least, greatest))
    is_float = np.dtype(type.value_dtype).kind == "f"  # whose NaN no footer mentions
    if not is_float and not nulls:
        return Bounds(least, greatest, ())
    if is_float and (fill is None or fill is math.nan):
        return Bounds(least, greatest, (math.nan,))
    if fill is None:
        return None
    return Bounds(least, greatest, (np.array(fill, type.value_dtype).item(),))


def _widened(value: Any, stored: pa.DataType, type: DenseType) -> Any:
    if type.is_time:
        unit = getattr(leaves_in(stored)[0], "unit", "D")
        limits = np.iinfo(np.int64)
        return min(max(value * ticks_per_unit(unit, type), limits.min), limits.max)
    return np.array(value).astype(type.dtype).item()
