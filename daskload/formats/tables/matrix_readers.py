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
from daskload.formats.tables.column_choice import (
    ColumnPart,
    Columns,
    Hash,
    Numbers,
    Vocabulary,
    names_in,
    parts_of,
)
from daskload.formats.tables.field_readers import reader_for
from daskload.formats.tables.field_specs import FieldSpec
from daskload.formats.tables.hashing import HashedMatrix
from daskload.formats.tables.labels import LabelReader
from daskload.formats.tables.matrices import (
    FilledMatrix,
    NoColumns,
    SideBySide,
    TableMatrix,
    is_list,
    is_number,
)
from daskload.formats.tables.named_matrix import NamedMatrix, NamedNumbers, TokenReader
from daskload.formats.tables.tokens import holds_strings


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
        name: matrix_reader(table, each, are_names=labels_are_names)
        for name, each in matrices.items()
        if each.columns or (each.columns is not None and not each.is_labels)
    }


def column_names(table: TypedColumns, readers: Mapping[str, FieldReader]) -> dict[str, list[str]]:
    """Names the columns of each matrix that is plain numbers side by side."""

    def is_plain(reader: FieldReader) -> bool:
        if isinstance(reader, SideBySide):
            return all(map(is_plain, reader.readers))
        if isinstance(reader, FilledMatrix):
            return not any(pa.types.is_nested(table.types[column]) for column in reader.columns)
        is_dense = isinstance(reader, TableMatrix) and reader.indices is None
        return is_dense and all(is_number(table.types[column]) for column in reader.columns)

    return {name: list(reader.columns) for name, reader in readers.items() if is_plain(reader)}


def choose_columns(table: TypedColumns, problem: str, options: ReadOptions) -> InputError:
    """Makes an error that asks the user to choose among the columns."""
    listed = ", ".join(f"{name} ({type})" for name, type in table.types.items())[:1000]
    return InputError(f"{table.name} {problem}. Pass {options.keyword('columns')}= from: {listed}.")


def matrix_reader(table: TypedColumns, options: ReadOptions, *, are_names: bool) -> FieldReader:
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
    if not names:
        return NoColumns(options.dtype)
    parts = parts_of(columns)
    has_indices = isinstance(columns, Mapping) and "indices" in columns and not options.is_labels
    if has_indices and not parts:
        assert isinstance(columns, Mapping)
        if holds_strings(table.types[columns["indices"]]):
            parts = [Vocabulary.of(columns)]
    if not parts:
        return _numbers_reader(table, options)
    if any(isinstance(part, Vocabulary) for part in parts):
        return NamedMatrix.of([_named_reader(table, options, p) for p in parts], options.dtype)
    readers = [part_reader(table, options, part) for part in parts]
    widths = tuple(reader.shape.n_columns or 0 for reader in readers)
    return readers[0] if len(parts) == 1 else SideBySide(tuple(readers), widths, options.dtype)


def part_reader(
    table: TypedColumns, options: ReadOptions, part: ColumnPart
) -> HashedMatrix | FilledMatrix | TableMatrix:
    """Returns the reader of a hash, or of some numbers."""
    if isinstance(part, Hash):
        return HashedMatrix.of(table.name, table.types, options, part)
    assert isinstance(part, Numbers)
    if part.fill is None:
        return _numbers_reader(table, replace(options, columns=list(part.names)))
    samples = {name: table.sample(name, as_stored=True) for name in part.names}
    TableMatrix.find(table.name, samples, replace(options, columns=list(part.names)))  # may refuse
    # As floats, any column can hold any fill.
    if options.dtype != "int64":
        floats = pa.nulls(0, pa.float64())
        samples = {name: each if is_list(each.type) else floats for name, each in samples.items()}
    spec = FieldSpec(options.keyword("columns"), "dense", part.names, part.fill)
    return FilledMatrix(
        table.name, options, reader_for(spec, table.name, samples.__getitem__, None)
    )


def _named_reader(
    table: TypedColumns, options: ReadOptions, part: ColumnPart
) -> TokenReader | NamedNumbers:
    if isinstance(part, Vocabulary):
        return TokenReader.of(table.name, table.types, options, part)
    reader = part_reader(table, options, part)
    if reader.shape.n_columns != len(part.names):
        raise InputError(
            f"{table.name}: beside a vocabulary, each of the columns {list(part.names)!r:.200} "
            "must hold one number, so that it can be named. Make a vector a field."
        )
    aliases = options.aliases or {}
    return NamedNumbers(reader, tuple(aliases.get(name, name) for name in part.names))


def _numbers_reader(table: TypedColumns, options: ReadOptions) -> TableMatrix:
    columns: Columns = options.columns or ()
    has_indices = isinstance(columns, Mapping) and "indices" in columns
    sample = table.no_rows if has_indices else partial(table.sample, as_stored=True)
    return TableMatrix.find(table.name, {name: sample(name) for name in names_in(columns)}, options)
