"""Chooses the features, labels and fields among a Parquet table's columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from daskload.segments.builtin import FEATURES, LABELS, ROW_NAME
from daskload.sources.column_choice import Columns, Hash, hashed_parts, names_in
from daskload.sources.fields.columns import FieldReader
from daskload.sources.fields.spec import FieldSpec
from daskload.sources.fields.table import field_readers, pandas_metadata, table_source
from daskload.sources.formats.parquet.partitions import PARALLEL_FILES
from daskload.sources.formats.parquet.table import ParquetTable, tables_for
from daskload.sources.hashing import HashedMatrix
from daskload.sources.interface import Format, Reading, ReadOptions, Source
from daskload.sources.labels import LabelReader
from daskload.sources.side_by_side import SideBySide
from daskload.sources.tables import TableMatrix, is_number, is_spark_vector, is_text
from daskload.sources.text.files import SourceFile
from daskload.support.errors import InputError
from daskload.support.threads import in_parallel

_UNNAMED_INDEXES = ("__index_level_0__", "__null_dask_index__")


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    tables = tables_for(files, reading.fields, reading.options)
    if ours := next((table for table in tables if table.is_ours), None):
        raise InputError(
            f"{ours.name} is part of a daskload dataset, whose rows may be shuffled. Use "
            "daskload.open_dataset on its folder."
        )
    index = None
    if not reading.options.columns:
        options = replace(reading.options, columns=_other_columns(tables, reading))
        reading, index = replace(reading, options=options), _text_index(tables)
    return list(in_parallel(partial(_open, reading, index), tables, PARALLEL_FILES))


FORMAT = Format(
    "parquet",
    (".parquet", ".parq", ".pq"),
    open_files,
    frozenset({"columns", "label_columns", "feature_base", "label_base", "fields", "hash"}),
    recognises=lambda _, head: head.startswith(b"PAR1"),
    has_parts=True,
)


def _open(reading: Reading, index: str | None, table: ParquetTable) -> Source:
    matrices = {FEATURES: reading.options}
    if reading.options.label_columns:
        matrices[LABELS] = reading.options.for_labels()
    readers = {name: _matrix_reader(table, options) for name, options in matrices.items()}
    specs = [*reading.fields, *([FieldSpec(ROW_NAME, "text", (index,))] if index else [])]
    all_readers = readers | field_readers(table, specs, reading.options.dtype)
    names = {
        name: list(reader.columns)
        for name, reader in readers.items()
        if isinstance(reader, TableMatrix)
        and reader.indices is None
        and all(is_number(table.types[column]) for column in reader.columns)
    }
    source = table_source(table, all_readers, reading.range_bytes)
    if (labels := source.label_column) and labels.name and not labels.is_text:
        labels = labels._replace(span=table.span(labels.name))
    return replace(source, column_names=names, label_column=labels)


def _matrix_reader(table: ParquetTable, options: ReadOptions) -> FieldReader:
    columns: Columns = options.columns or ()
    names = names_in(columns)
    counts = Counter(table.columns)
    if missing := [name for name in names if not counts[name]]:
        raise _choose(table, f"has no column {missing[0]!r}", options)
    if repeated := [name for name in names if counts[name] > 1]:
        raise InputError(f"{table.name} has several columns named {repeated[0]!r}. Rename them.")
    if options.is_labels and (reader := LabelReader.of(table.name, columns, table.types[names[0]])):
        return reader
    if not (parts := hashed_parts(columns)):
        return _numbers_reader(table, options)
    readers = [
        HashedMatrix.of(table.name, table.types, options, part)
        if isinstance(part, Hash)
        else _numbers_reader(table, replace(options, columns=part))
        for part in parts
    ]
    widths = tuple(reader.shape.n_columns or 0 for reader in readers)
    return readers[0] if len(parts) == 1 else SideBySide(tuple(readers), widths, options.dtype)


def _numbers_reader(table: ParquetTable, options: ReadOptions) -> TableMatrix:
    columns: Columns = options.columns or ()
    has_indices = isinstance(columns, Mapping) and "indices" in columns
    sample = table.no_rows if has_indices else partial(table.sample, as_stored=True)
    return TableMatrix.find(table.name, {name: sample(name) for name in names_in(columns)}, options)


def _other_columns(tables: list[ParquetTable], reading: Reading) -> list[str]:
    """Those that nothing else names, if all are numbers."""
    options, first = reading.options, tables[0]
    used = {*names_in(options.label_columns or ()), *(c for s in reading.fields for c in s.columns)}
    taken = [used.union(_indexes(table)) for table in tables]
    rests = [[c for c in t.own_columns if c not in u] for t, u in zip(tables, taken, strict=True)]
    for table, rest in zip(tables, rests, strict=True):
        if odd := set(rest) ^ set(rests[0]):
            raise _choose(table, f"and {first.name} differ in the column {min(odd)!r}", options)
    if options.is_labels and len(rests[0]) == 1:
        return rests[0]
    types = {column: first.types[column] for column in rests[0]}
    unfit = [c for c, type in types.items() if not (is_number(type) or is_spark_vector(type))]
    if unfit or not types:
        cause = f"{unfit[0]!r} is not a number" if unfit else "none is left over"
        raise _choose(first, f"needs its columns named, as {cause}", options)
    return rests[0]


def _indexes(table: ParquetTable) -> list[str]:
    named = [name for name in pandas_metadata(table, "index_columns") if isinstance(name, str)]
    return [name for name in dict.fromkeys([*named, *_UNNAMED_INDEXES]) if name in table.types]


def _text_index(tables: list[ParquetTable]) -> str | None:
    indexes = _indexes(tables[0])
    is_shared = len(indexes) == 1 and all(_indexes(table) == indexes for table in tables)
    return indexes[0] if is_shared and is_text(tables[0].types[indexes[0]]) else None


def _choose(table: ParquetTable, problem: str, options: ReadOptions) -> InputError:
    listed = ", ".join(f"{name} ({type})" for name, type in table.types.items())[:1000]
    return InputError(f"{table.name} {problem}. Pass {options.keyword('columns')}= from: {listed}.")
