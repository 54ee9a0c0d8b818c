"""Reads slices of row groups, and keeps its place within one."""

from __future__ import annotations

import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from daskload.foreign.checking import read_column
from daskload.foreign.layout import RowGroup
from daskload.segments.builtin import LABELS
from daskload.segments.stored.manifest import as_dataset_error
from daskload.sources.fields.table import columns_of
from daskload.sources.formats.parquet.footers import opened
from daskload.sources.formats.parquet.table import with_constants
from daskload.sources.text.files import SourceFile
from daskload.storage.failures import MissingFileError, StorageError, UnavailableError
from daskload.support.errors import DatasetError, InputError
from daskload.support.threads import check_cancelled
from daskload.table.rows import Rows
from daskload.table.schema import Schema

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

    def __call__(self, number: int) -> Rows:
        group, slice = self._slices[number]
        owner, rows = group.owner, group.rows_in(slice)
        wanted = columns_of({name: owner.readers[name] for name in self._schema.names})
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
        if place is None or place[0] is not group or place[1] > slice:
            place = group, 0, _batches(group, columns)
        _, position, batches = place
        for _ in range(slice - position):
            check_cancelled()
            next(batches)
        batch = next(batches)
        _require_unchanged(group.owner.file)  # after the bytes have come, so it vouches for them
        self._place = (group, slice + 1, batches) if slice + 1 < group.n_slices else None
        return batch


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
