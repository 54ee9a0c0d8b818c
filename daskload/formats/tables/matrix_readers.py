"""Chooses the readers of the features and labels of an Arrow table, in a file or in memory."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol

import pyarrow as pa

from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.errors import InputError
from daskload.formats.source import FieldReader, ReadOptions
from daskload.formats.tables.column_choice import Columns, Hash, hashed_parts, names_in
from daskload.formats.tables.hashing import HashedMatrix
from daskload.formats.tables.labels import LabelReader
from daskload.formats.tables.matrices import SideBySide, TableMatrix, is_number


class TypedColumns(Protocol):
    """The part of a `TypedTable` that chooses readers. A request's records have it too."""

    @property
    def name(self) -> str: ...

    @property
    def columns(self) -> list[str]: ...

    @property
    def types(self) -> Mapping[str, pa.DataType]: ...

    def no_rows(self, column: str) -> pa.Array: ...

    def sample(self, column: str, *, as_stored: bool = False) -> pa.Array: ...


def matrix_readers(
    table: TypedColumns, options: ReadOptions, *, labels_are_names: bool
) -> dict[str, FieldReader]:
    """Returns readers of the features and the labels, where the options name their columns."""
    matrices = {FEATURES: options, LABELS: options.for_labels()}
    return {
        name: _matrix_reader(table, each, are_names=labels_are_names)
        for name, each in matrices.items()
        if each.columns
    }


def column_names(table: TypedColumns, readers: Mapping[str, FieldReader]) -> dict[str, list[str]]:
    """Names the columns of each matrix that is plain numbers side by side."""
    return {
        name: list(reader.columns)
        for name, reader in readers.items()
        if isinstance(reader, TableMatrix)
        and reader.indices is None
        and all(is_number(table.types[column]) for column in reader.columns)
    }


def choose_columns(table: TypedColumns, problem: str, options: ReadOptions) -> InputError:
    """Makes an error that asks the user to choose among the columns."""
    listed = ", ".join(f"{name} ({type})" for name, type in table.types.items())[:1000]
    return InputError(f"{table.name} {problem}. Pass {options.keyword('columns')}= from: {listed}.")


def _matrix_reader(table: TypedColumns, options: ReadOptions, *, are_names: bool) -> FieldReader:
    columns: Columns = options.columns or ()
    names = names_in(columns)
    counts = Counter(table.columns)
    missing = [name for name in names if not counts[name]]
    if missing:
        raise choose_columns(table, f"has no column {missing[0]!r}", options)
    repeated = [name for name in names if counts[name] > 1]
    if repeated:
        raise InputError(f"{table.name} has several columns named {repeated[0]!r}. Rename them.")
    if options.is_labels:
        reader = LabelReader.of(table.name, columns, table.types[names[0]], are_names=are_names)
        if reader is not None:
            return reader
    parts = hashed_parts(columns)
    if not parts:
        return _numbers_reader(table, options)
    readers = [
        HashedMatrix.of(table.name, table.types, options, part)
        if isinstance(part, Hash)
        else _numbers_reader(table, replace(options, columns=part))
        for part in parts
    ]
    widths = tuple(reader.shape.n_columns or 0 for reader in readers)
    return readers[0] if len(parts) == 1 else SideBySide(tuple(readers), widths, options.dtype)


def _numbers_reader(table: TypedColumns, options: ReadOptions) -> TableMatrix:
    columns: Columns = options.columns or ()
    has_indices = isinstance(columns, Mapping) and "indices" in columns
    sample = table.no_rows if has_indices else partial(table.sample, as_stored=True)
    return TableMatrix.find(table.name, {name: sample(name) for name in names_in(columns)}, options)
