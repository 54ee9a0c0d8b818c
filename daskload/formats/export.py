"""Defines what a format gives the exporter, and helps it to encode rows as bytes.

A format turns each block of rows into bytes for one or more named streams. Then either what each
task wrote of the one stream is a shard, or the format's files are cut from the whole streams.

The helpers work on `Strings`, a string of bytes for each row. They build those a column at a time,
so that no Python runs for a row.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskload.core.arrays import Array, offsets_of
from daskload.core.builtin_fields import ROW_ID, column_names
from daskload.core.jit import kernel, u32
from daskload.core.meaning import Axis
from daskload.core.row_set import RowSet
from daskload.core.rows import Csr, Rows, flat_array, text_of
from daskload.core.schema import Field, Schema, SequenceType
from daskload.formats.text.files import SourceFile

# A name that means nothing but itself in a path or an archive.
PLAIN_NAME = re.compile(r"[^\W_][\w .+-]*")

Strings = Any  # an Arrow array of large_binary


@dataclass(frozen=True, slots=True)
class Export:
    """A format that can be written. The registry finds it in its module's `EXPORTS`."""

    name: str
    encode: Callable[[ExportedRows], Mapping[str, Any]]
    outputs: Callable[[ExportInfo], Iterable[Output]] | None = None  # None: streams are shards
    # The fields that it takes, besides the features and the labels.
    holds: Callable[[Schema], list[str]] = lambda schema: []
    shard_trailer: bytes = b""
    row_bytes: int = 0  # what even an empty row takes
    record_folder: str = ""  # where the list of exported files can lie unnoticed
    rivals: tuple[str, ...] = ()  # files that it would hide from their readers
    numbers_rows: bool = False  # by their places in source order, for which it needs `row_set`
    group_field: str | None = None  # readers take a run of its values for a group of rows


@dataclass(frozen=True, slots=True)
class FileExport:
    """A format of one file, which one process writes on a local disk, in source order."""

    name: str
    write: Callable[[str, ExportInfo, Iterable[ExportedRows]], None]  # takes the file's path
    is_ours: Callable[[SourceFile], bool]  # whether an export wrote a file that is in the way
    holds: Callable[[Schema], list[str]]
    require_library: Callable[[], object]


class ExportedRows(NamedTuple):
    """A block of rows to encode, with the totals before it and of the whole export."""

    rows: Rows
    before: Totals
    whole: Totals
    categories: Mapping[str, Any]  # as Arrow's large strings
    row_set: RowSet | None = None  # of the view, if it lacks some rows and the format asks for it


class ExportInfo(NamedTuple):
    """What is known of the whole export when its files are laid out."""

    schema: Schema  # of the fields that are exported
    n_source_rows: int
    totals: Totals
    features: Axis
    labels: Axis
    feature_table: Any  # an Arrow table with a row for each feature, or None
    categories: Mapping[str, Any]
    most_labels: int  # of a row
    has_features: bool  # if not, the rows have no entries, and their matrix is to be left out


class Output(NamedTuple):
    """A file: `head`, then bytes `span` of a stream (by default all), passed through `finish`."""

    name: str
    head: bytes = b""
    stream: str | None = None
    span: range | None = None
    finish: Callable[[bytes], Any] | None = None


class Totals(NamedTuple):
    n_rows: int = 0
    n_items: Mapping[str, int] = {}  # of each field

    @classmethod
    def of(cls, rows: Rows) -> Totals:
        return cls(len(rows), {name: column.n_items for name, column in rows.columns.items()})

    def plus(self, other: Totals) -> Totals:
        n_items = {name: self.n_items.get(name, 0) + n for name, n in other.n_items.items()}
        return Totals(self.n_rows + other.n_rows, n_items)


def named_lists(block: ExportedRows) -> dict[str, tuple[Array, Any]]:
    """Returns each field's offsets and items, under the names of its Parquet columns.

    A matrix without values gets ones. Text and categories are UTF-8 bytes, as NumPy's "S1". The
    items of a sequence of categories are `Strings`.
    """
    rows = block.rows
    named = {ROW_ID: (np.arange(len(rows) + 1), rows.ids)}
    for name, column in rows.columns.items():
        if isinstance(column, Csr):
            indices_name, values_name = column_names(Field(name, column.type))
            named[indices_name] = column.offsets, column.indices
            named[values_name] = column.offsets, np.asarray(column.with_values().values)
            continue
        values = np.asarray(column.values)
        if name in block.categories:
            codes = pa.array(values, mask=values < 0)
            strings = block.categories[name].take(codes).fill_null("")
            if column.offsets is not None:
                named[name] = column.offsets, strings.cast(pa.large_binary())
                continue
            column = text_of(strings)
        if isinstance(column.type, SequenceType):
            named[name] = np.asarray(column.offsets), values
        elif column.offsets is None:
            named[name] = np.arange(len(rows) + 1) * values[:1].size, values.ravel()
        else:
            named[name] = column.offsets, np.asarray(column.values).view("S1")
    return named


def lists(offsets: Array, items: Array) -> Strings:
    """Makes a string of each row's items, as they lie in memory."""
    buffers = [
        None,
        pa.py_buffer(offsets * items.itemsize),
        pa.py_buffer(np.ascontiguousarray(items)),
    ]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def fixed(numbers: Array, dtype: str) -> Strings:
    """Makes a string of the bytes of each number, in `dtype`."""
    return lists(np.arange(len(numbers) + 1), numbers.astype(dtype))


def zeros(lengths: Array) -> Strings:
    return lists(offsets_of(lengths), np.zeros(lengths.sum(), np.uint8))


def text(numbers: Array) -> Strings:
    """Prints each number. Floats are widened, so that a reader of float64 gets the same one."""
    wide = numbers.astype(np.float64 if numbers.dtype.kind == "f" else np.int64)
    return flat_array(wide).cast(pa.large_string()).cast(pa.large_binary())


def join(*columns: Strings | bytes) -> Strings:
    """Concatenates the columns row by row. Plain bytes are repeated in every row."""
    arrays = (
        pa.scalar(c, pa.large_binary()) if isinstance(c, bytes) else c for c in (*columns, b"")
    )
    return pc.binary_join_element_wise(*arrays)


def regrouped(strings: Strings, offsets: Array, separator: bytes = b"") -> Strings:
    """Joins runs of strings, such as a row's entries, into one each."""
    nested = pa.LargeListArray.from_arrays(flat_array(offsets), strings)
    return pc.binary_join(nested, pa.scalar(separator, pa.large_binary()))


def lengths(strings: Strings) -> Array:
    return np.diff(_offsets(strings))


def payload(strings: Strings) -> Array:
    """Returns the bytes of all the strings, end to end."""
    return np.frombuffer(strings.buffers()[2] or b"", np.uint8, _offsets(strings)[-1])


def checksums(strings: Strings, polynomial: int) -> Array:
    """Computes a reflected CRC-32 of each string."""
    sums = np.empty(len(strings), np.uint32)
    _crc32(_offsets(strings), payload(strings), _crc_table(polynomial), sums)
    return sums


def _offsets(strings: Strings) -> Array:
    return np.frombuffer(strings.buffers()[1], np.int64, len(strings) + 1)


@cache
def _crc_table(polynomial: int) -> Array:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = table >> 1 ^ (table & 1) * np.uint32(polynomial)
    return table


@kernel
def _crc32(offsets: Array, data: Array, table: Array, sums: Array) -> None:
    for row in range(len(sums)):
        state = u32(0xFFFFFFFF)
        for byte in data[offsets[row] : offsets[row + 1]]:
            state = u32(table[(state ^ byte) & u32(255)] ^ state >> u32(8))
        sums[row] = ~state
