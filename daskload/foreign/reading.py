"""Reads slices of row groups, and keeps its place within one."""

from __future__ import annotations

import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from daskload.foreign.checking import read_column
from daskload.foreign.layout import RowGroup, TableFile
from daskload.segments.builtin import LABELS
from daskload.segments.stored.manifest import as_dataset_error
from daskload.sources.fields.table import columns_of
from daskload.sources.formats.parquet.footers import opened
from daskload.sources.formats.parquet.table import with_constants
from daskload.sources.text.files import SourceFile
from daskload.storage.failures import MissingFileError, StorageError, UnavailableError
from daskload.support.errors import DatasetError, InputError
from daskload.support.threads import check_cancelled
from daskload.table.gather import take_rows
from daskload.table.rows import Rows
from daskload.table.schema import Schema

_COLUMNS_PER_SLICE = 256  # so slices of 4 MiB that are read together take 16 KiB for each column
_REOPEN = "Open the table again. A checkpoint holds only for the files that it was saved on."


class BadRowsError(DatasetError, InputError):
    """`convert` would have raised an `InputError`, and a loop over a dataset expects the other."""


class SliceReader:
    def __init__(
        self,
        slices: Sequence[tuple[RowGroup, int]],
        schema: Schema,
        categories: Mapping[str, pa.Array],
    ) -> None:
        self._slices, self._schema, self._categories = slices, schema, categories
        self._place: tuple[RowGroup, int, Iterator[pa.RecordBatch]] | None = None
        self._held: tuple[RowGroup, int, Rows] | None = None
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

    def _columns(self, group: RowGroup) -> list[str]:
        owner = group.owner
        if self._wanted is None or self._wanted[0] is not owner:
            readers = {name: owner.readers[name] for name in self._schema.names}
            self._wanted = owner, columns_of(readers)
        return self._wanted[1]

    def _read(self, group: RowGroup, slice: int) -> Rows:
        owner, rows, wanted = group.owner, group.rows_in(slice), self._columns(group)
        constants = {c: owner.constants[c] for c in wanted if c in owner.constants}
        stored = [column for column in wanted if column not in constants]
        with _blaming(owner.file):
            batch = self._batch(group, slice, stored) if stored else _no_columns(len(rows))
            batch = with_constants(batch, constants)
            columns = {
                field.name: read_column(
                    *(field, owner.readers[field.name], batch, rows, str(owner.file)),
                    self._categories,
                    is_indicator=field.name == LABELS,
                )
                for field in self._schema
            }
        return Rows(owner.first_row + np.arange(rows.start, rows.stop), columns)

    def _batch(self, group: RowGroup, slice: int, columns: list[str]) -> pa.RecordBatch:
        place, self._place = self._place, None  # a failure leaves none
        if place is None or not _is_same(place[0], group) or place[1] > slice:
            place = group, 0, _batches(group, columns)
        _, position, batches = place
        for _ in range(slice - position):
            check_cancelled()
            next(batches)
        batch = next(batches)
        _require_unchanged(group.owner.file)  # after the bytes have come, so it vouches for them
        self._place = (group, slice + 1, batches) if slice + 1 < group.n_slices else None
        return batch


def _is_same(one: RowGroup, other: RowGroup) -> bool:
    return one.owner is other.owner and one.number == other.number


def sample_checksum(group: RowGroup) -> int:
    """Footers can stay the same when rows are written in another order."""
    file, data = group.owner.file, bytearray(len(group.sample))
    with _blaming(file):
        file.location.read_into(data, group.sample.start)
    _require_unchanged(file)
    return zlib.crc32(data)


def _batches(group: RowGroup, columns: list[str]) -> Generator[pa.RecordBatch, None, None]:
    with opened(group.owner.file) as parquet:
        batches = parquet.batches(group.slice_rows, columns, [group.number])
        for slice in range(group.n_slices):
            if len(batch := next(batches, ())) != len(group.rows_in(slice)):
                raise InputError(
                    f"{group.owner.file}: row group {group.number} does not have the rows that "
                    "its footer states. Write the file again."
                )
            yield batch


def _no_columns(n_rows: int) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(n_rows)], [""]).select([])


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
def _blaming(file: SourceFile) -> Iterator[None]:
    """A file that changed explains any fault found in it."""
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
