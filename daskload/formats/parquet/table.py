"""Presents a Parquet file as a `Table`, with the columns that it has as one part of a larger one.

Some columns are constants, which the file does not store: partition keys, such as `year=2024/` in
its path, and nulls for a column that only other parts fill.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from daskload.core.arrays import MIB, cut_by_size, offsets_of
from daskload.core.threads import in_parallel
from daskload.formats.parquet.footers import (
    OpenFile,
    bounds_of,
    bounds_of_constant,
    damaged,
    leaves_in,
    opened,
)
from daskload.formats.source import Chunk, FieldReader, Piece, ReadOptions
from daskload.formats.tables.column_choice import hashed_names, names_in
from daskload.formats.tables.field_specs import (
    FieldSpec,
    hashed_columns,
    number_columns,
    text_columns,
)
from daskload.formats.tables.matrices import is_list, is_spark_vector, is_text
from daskload.formats.tables.table import columns_of, pandas_metadata, row_bytes
from daskload.formats.tables.tokens import holds_strings
from daskload.formats.text import cells
from daskload.formats.text.files import SourceFile
from daskload.storage.segment import Bounds

PARALLEL_FILES = 16
_NULL = "__HIVE_DEFAULT_PARTITION__"
_OLD_DUCKDB = re.compile(r"DuckDB($| version v(0|1\.[0-4])\.)")  # which writes NULL for a null
# Writers pad these so that the folders sort. They are numbers, and not ids.
_CALENDAR = re.compile(
    r"(.*_)?(month|mon|week|day|hour|hr|minute|min|second|mm?|dd?|hh?)", re.IGNORECASE
)

# A row group may be any size, so it is read in batches of about this much.
_BATCH_VALUES = 2**19
_BATCH_BYTES = 4 * MIB  # of text, whose n-grams take many times as much
_LEAST_ROWS = 2**9  # in a batch of plain numbers


def tables_for(
    files: Sequence[SourceFile],
    fields: Sequence[FieldSpec] | None,
    options: ReadOptions | None = None,
) -> list[ParquetTable]:
    """Opens the files as parts of one table, for these fields and the matrices in `options`.

    Without `fields`, every column is one. Empty files are left out: Spark writes them, and they
    cannot show how wide their vectors are.
    """
    specs = fields or ()
    choices = [options.columns or (), options.label_columns or ()] if options else []
    hashed = hashed_columns(specs).union(*map(hashed_names, choices))
    numbers = number_columns(specs).union(*map(names_in, choices))
    plain = {spec.columns[0] for spec in specs if spec.form is None}

    def is_number(key: str) -> bool:
        return fields is not None and (key in numbers or key not in plain)

    keys = _partition_keys(files, text_columns(specs) | hashed, is_number, number_columns(specs))
    pairs = zip(files, keys, strict=True)
    tables = list(in_parallel(lambda pair: ParquetTable(*pair), pairs, PARALLEL_FILES))
    tables = [table for table in tables if table.n_rows] or tables[:1]
    sampled = [c for spec in specs if spec.form in (None, "dense") for c in spec.columns]
    for table in tables:
        table._siblings = tables
        table._sampled = sampled
    _reconcile_types(tables)
    return tables


class GroupFooter(NamedTuple):
    n_rows: int
    chunks: dict[str, list[Any]]  # Arrow's description of each column's leaves; none of a constant


class ParquetTable:
    def __init__(self, file: SourceFile, keys: Mapping[str, pa.Scalar]) -> None:
        with opened(file) as parquet:
            schema = parquet.schema
            names = schema.names
            self.types: dict[str, pa.DataType] = dict(zip(names, schema.types, strict=True))
            self._leaves = parquet.leaves
            self._first_rows = offsets_of(parquet.group_rows())
            self._group_bytes = [group.total_byte_size for group in parquet.row_groups()]
            self.is_ours = (parquet.metadata.created_by or "").startswith("daskload")
        self.file = file
        self.name = str(file)
        self.metadata = schema.metadata
        self.n_rows = int(self._first_rows[-1])
        self._siblings: Sequence[ParquetTable] = ()  # all files of the table
        self._sampled: Collection[str] = ()
        self._samples: dict[str, pa.Array | None] = {}

        root, _, logged = file.membership or (file.location.path, None, None)
        # A column that was added to a logged table is null in its older files.
        added = [field for field in logged or () if field.name not in self.types]
        self.constants = {field.name: pa.scalar(None, field.type) for field in added}
        self.constants |= {name: key for name, key in keys.items() if name not in self.types}
        self.columns: list[str] = [*names, *self.constants]
        self.types |= {name: constant.type for name, constant in self.constants.items()}
        # Keys above the folder that was named can be asked for, but are not the table's own.
        outer = _keys_in(root).keys() & self.constants.keys()
        self.own_columns = logged.names if logged else [c for c in self.columns if c not in outer]

    def no_rows(self, column: str) -> pa.Array:
        return pa.nulls(0, self.types[column])

    def sample(self, column: str, *, as_stored: bool = False) -> pa.Array:
        type = self.types[column]
        if pa.types.is_fixed_size_list(type):
            return pa.FixedSizeListArray.from_arrays(
                pa.nulls(type.list_size, type.value_type), type=type
            )
        width = self._vector_width(column) if is_spark_vector(type) else None
        if width:
            return pa.array([{"type": 0, "size": width, "indices": [], "values": []}], type)
        if pa.types.is_nested(type):
            for table in (self, *self._siblings):
                found = table._first_row(column) if table.types.get(column) == type else None
                if found:
                    return found
        if not (as_stored or pa.types.is_dictionary(type)) and column in self._categoricals:
            # The order of strings that a writer other than Arrow has stored is not known.
            is_ordered = self._categoricals[column] and not is_text(type)
            type = pa.dictionary(pa.int32(), type, ordered=is_ordered)
        return pa.nulls(0, type)

    def row_groups(self, columns: Collection[str]) -> list[GroupFooter]:
        """Describes these columns in each row group. That is large, so a table does not keep it."""
        stored = [column for column in columns if column not in self.constants]
        constants: dict[str, list[Any]] = {c: [] for c in columns if c in self.constants}
        with opened(self.file) as parquet:
            parquet.check_widths(stored)
            chunks = parquet.chunks(stored)
        sizes = np.diff(self._first_rows).tolist()
        return [GroupFooter(n, each | constants) for n, each in zip(sizes, chunks, strict=True)]

    def bounds(self, group: GroupFooter, column: str, leaf: int = 0) -> Bounds | None:
        if column in self.constants:
            return bounds_of_constant(self.constants[column])
        return bounds_of(group.chunks[column][leaf], leaves_in(self.types[column])[leaf])

    def span(self, column: str, leaf: int = 0) -> tuple[float, float] | None:
        """Returns a column's minimum and maximum from the footer, or None if that does not tell.

        They are infinite if the column holds no number.
        """
        least, greatest = math.inf, -math.inf
        for group in (group for group in self.row_groups([column]) if group.n_rows):
            bounds = self.bounds(group, column, leaf)
            if bounds is None:
                return None
            if bounds.least is not None:
                least, greatest = min(least, bounds.least), max(greatest, bounds.greatest)
        return least, greatest

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]:
        sizes = self._group_bytes
        firsts = self._first_rows.tolist()
        constants = {c: self.constants[c] for c in columns_of(readers) if c in self.constants}
        return [
            _RowGroupsPiece(
                self.file,
                readers,
                constants,
                span,
                first_row=firsts[span.start],
                n_bytes=sum(sizes[span.start : span.stop]),
            )
            for span in cut_by_size(sizes, range_bytes)
        ]

    def blank_among(self, columns: Collection[str]) -> set[str]:
        """Finds the columns that hold only nulls. Writers give those no type, or any."""
        types = {c: self.types[c] for c in columns if c in self.types and c not in self.constants}
        blank = {c for c, value in self.constants.items() if not value.is_valid}
        blank |= {c for c, t in types.items() if is_list(t) and pa.types.is_null(t.value_type)}
        flat = [c for c, type in types.items() if not pa.types.is_nested(type)]
        with opened(self.file) as parquet:
            for batch in islice(parquet.batches(2**6, flat), 1):  # which rules out nearly all
                flat = [c for c in flat if batch[c].null_count == len(batch)]
            if not flat:
                return blank
            for batch in parquet.batches(_BATCH_VALUES // len(flat) + 1, flat):
                flat = [c for c in flat if batch[c].null_count == len(batch)]
        return blank.union(flat)

    def _make_null(self, column: str, type: pa.DataType) -> None:
        self.types[column] = type
        self.constants[column] = pa.scalar(None, type)

    def _vector_width(self, column: str) -> int | None:
        """Reads the width of Spark ML vectors from the footer. Only sparse ones state it."""
        before = takewhile(lambda field: field.name != "size", self.types[column])
        span = self.span(column, sum(len(leaves_in(field.type)) for field in before))
        return int(span[0]) if span and span[0] == span[1] else None

    def _first_row(self, column: str) -> pa.Array | None:
        """Finds the first that is not null. One opening of the file serves all sampled lists."""
        if not self.n_rows or column in self.constants:
            return None
        if column not in self._samples:
            others = [c for c in self._sampled if c not in self._samples and self._has_lists(c)]
            columns = list(dict.fromkeys([column, *others]))
            with opened(self.file) as parquet:
                self._samples |= {c: _first_value(parquet, c) for c in columns}
        return self._samples[column]

    def _has_lists(self, column: str) -> bool:
        """Tells whether a column is stored as lists whose type does not give their length."""
        if column not in self._leaves or column in self.constants:
            return False
        return is_list(self.types[column]) and not pa.types.is_fixed_size_list(self.types[column])

    def _has_int96(self, column: str) -> bool:
        if column in self.constants:
            return False
        with opened(self.file) as parquet:
            leaf = parquet.metadata.schema.column(self._leaves[column][0])
            return bool(leaf.physical_type == "INT96")

    @cached_property
    def _categoricals(self) -> dict[str, bool]:
        """Maps each of pandas' categorical columns to whether it is ordered.

        Arrow alone gives back categories of numbers as plain numbers.
        """
        return {
            column.get("field_name"): bool((column.get("metadata") or {}).get("ordered"))
            for column in pandas_metadata(self, "columns")
            if column.get("pandas_type") == "categorical"
        }


@dataclass(frozen=True, slots=True)
class _RowGroupsPiece:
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
            n_rows = sum(parquet.metadata.row_group(index).num_rows for index in self.groups)
            batch_rows = self._batch_rows(parquet, columns, n_rows)
            for batch in parquet.batches(batch_rows, columns, self.groups):
                batch = with_constants(batch, self.constants)
                fields = {name: reader.read(batch, row) for name, reader in self.readers.items()}
                row += len(batch)
                yield Chunk(fields, (row - self.first_row) / n_rows)
        if row - self.first_row != n_rows:
            raise damaged(self.file, "its row groups do not have the rows that its footer states")

    def _batch_rows(self, parquet: OpenFile, columns: list[str], n_rows: int) -> int:
        groups = parquet.chunks(columns, self.groups)
        n_values = sum(c.num_values for group in groups for each in group.values() for c in each)
        n_values += n_rows * len(self.constants)
        # Each column costs some Python in each batch, so a wide table needs larger ones.
        scale = max(_LEAST_ROWS * len(columns) // _BATCH_VALUES, 1)
        batch_rows = scale * _BATCH_VALUES * n_rows // max(n_values, n_rows, 1) + 1
        types = [parquet.schema.field(column).type for column in columns]
        if any(pa.types.is_dictionary(type) or holds_strings(type) for type in types):
            for first in islice(parquet.batches(2**8, columns, self.groups), 1):
                batch_rows = min(batch_rows, scale * _BATCH_BYTES // row_bytes(first) + 1)
        return batch_rows


def with_constants(batch: pa.RecordBatch, constants: Mapping[str, pa.Scalar]) -> pa.RecordBatch:
    """Adds a column to the batch for each constant."""
    if not constants:
        return batch
    more = [
        pa.repeat(value, len(batch)) if value.is_valid else pa.nulls(len(batch), value.type)
        for value in constants.values()
    ]
    return pa.record_batch([*batch.columns, *more], [*batch.schema.names, *constants])


def _first_value(parquet: OpenFile, column: str) -> pa.Array | None:
    first = islice(parquet.batches(1, [column]), 1)  # nearly always, this will do
    for batch in chain(first, parquet.batches(2**10, [column])):
        found = batch[column].drop_null()
        if len(found):
            return found.take([0])
    return None


def _reconcile_types(tables: list[ParquetTable]) -> None:
    """Where a column's type varies, gives files that hold only nulls in it the others' type."""
    kinds = {pair for table in tables for pair in table.types.items()}
    varied = [column for column, n in Counter(column for column, _ in kinds).items() if n > 1]
    if not varied:
        return
    blanks = {table: table.blank_among(varied) for table in tables}
    for column in varied:
        holders = [table for table in tables if column in table.types]
        filled = [table for table in holders if column not in blanks[table]]
        if not filled:
            continue
        _reconcile_time_zones(filled, column)
        for table in holders:
            if column in blanks[table]:
                table._make_null(column, filled[0].types[column])


def _reconcile_time_zones(tables: list[ParquetTable], column: str) -> None:
    """Where files differ in a zone, gives them their log's; or gives INT96 the others' zone.

    INT96 is how Spark and Hive store an instant, and it cannot say so.
    """
    if not all(pa.types.is_timestamp(table.types[column]) for table in tables):
        return
    zones = {table.types[column].tz for table in tables}
    if len(zones) == 1:
        return
    for table in tables:
        type = table.types[column]
        logged = table.file.membership.schema if table.file.membership else None
        if logged and logged.get_field_index(column) >= 0:
            zone = getattr(logged.field(column).type, "tz", None)
        elif type.tz is None and table._has_int96(column):
            zone = min(zones - {None})
        else:
            continue
        table.types[column] = pa.timestamp(type.unit, zone)


def _partition_keys(
    files: Sequence[SourceFile],
    verbatim: Collection[str],
    is_number: Callable[[str], bool],
    with_nulls: Collection[str],
) -> list[dict[str, pa.Scalar]]:
    """Finds each file's partition keys, typed alike in all.

    A padded id such as `007` stays text, unless `is_number` says that a number is asked for. Only
    in the keys `with_nulls` does a word such as NULL stand for a null.
    """
    texts = list(in_parallel(_key_texts, files, PARALLEL_FILES))
    found: list[dict[str, pa.Scalar]] = [{} for _ in files]
    for key in dict.fromkeys(key for each in texts for key in each):
        values = cells.typed_keys(
            pa.array([each.get(key) for each in texts], pa.large_string()),
            is_verbatim=key in verbatim,
            is_number=is_number(key) or bool(_CALENDAR.fullmatch(key)),
            has_nulls=key in with_nulls,
        )
        for keys, each, value in zip(found, texts, values, strict=True):
            if key in each:
                keys[key] = value
    logged = [file.membership.keys if file.membership else None for file in files]
    return [keys | dict(more or {}) for keys, more in zip(found, logged, strict=True)]


def _keys_in(path: str) -> dict[str, str | None]:
    keys = {}
    for folder in path.split("/"):
        key, sign, value = folder.partition("=")
        if key and sign:
            keys[unquote(key)] = None if value == _NULL else unquote(value)
    return keys


def _key_texts(file: SourceFile) -> dict[str, str | None]:
    keys = _keys_in(file.location.parent.path)
    if "NULL" in keys.values():
        with opened(file) as parquet:
            if _OLD_DUCKDB.match(parquet.metadata.created_by or ""):
                return {key: None if text == "NULL" else text for key, text in keys.items()}
    return keys
