"""Chooses the features, labels and fields among the typed columns of one or more tables."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from daskload.core.builtin_fields import ROW_NAME
from daskload.core.errors import InputError
from daskload.core.threads import in_parallel
from daskload.formats.recipe import known_names
from daskload.formats.source import Reading, Source
from daskload.formats.tables.column_choice import hashed_names, names_in
from daskload.formats.tables.field_specs import FieldSpec, hashed_columns
from daskload.formats.tables.matrices import is_number, is_spark_vector, is_text
from daskload.formats.tables.matrix_readers import choose_columns, column_names, matrix_readers
from daskload.formats.tables.table import TypedTable, field_readers, pandas_metadata, table_source

# The keywords of `convert` that every such table takes.
KEYWORDS = frozenset({"columns", "label_columns", "feature_base", "label_base", "fields", "hash"})
_UNNAMED_INDEXES = ("__index_level_0__", "__null_dask_index__")
_PARALLEL_TABLES = 16


def open_tables(tables: Sequence[TypedTable], reading: Reading) -> list[Source]:
    """Makes a source of each table, to be stacked in this order."""
    reading = reading.for_table(tables[0].name, {c for table in tables for c in table.columns})
    reading = _spelled_as_csv(tables, reading)
    index = None
    if reading.options.columns is None or (reading.inherited and reading.inherited.names_rows):
        index = _text_index(tables)
    if reading.options.columns is None:
        options = replace(reading.options, columns=_other_columns(tables, reading))
        reading = replace(reading, options=options)
    return list(in_parallel(partial(_open, reading, index), tables, _PARALLEL_TABLES))


def _spelled_as_csv(tables: Sequence[TypedTable], reading: Reading) -> Reading:
    """Makes tokens and categories come out as they did from the CSV source of `like=`."""
    if reading.inherited is None:
        return reading
    recipe, options = reading.inherited.recipe, reading.options
    known = [spec for spec in reading.fields if spec.name in recipe.meaning.schema]
    categories = (spec.columns for spec in known if spec.form == "category")
    columns = hashed_names(options.columns).union(hashed_columns(known), *categories)
    spellings = recipe.spellings(known_names(options, known), sorted(columns))
    for table in tables:
        for column, spelling in spellings.items():
            if spelling.is_padded and is_number(table.types.get(column, pa.null())):
                raise InputError(
                    f"{table.name}: the column {column!r} holds numbers, and the source of "
                    f"{recipe.meaning.name} had leading zeros there. Save it as text; in pandas, "
                    "read it with dtype=str."
                )
    fields = [
        replace(s, spellings=spellings) if s.name in recipe.meaning.schema else s
        for s in reading.fields
    ]
    return replace(reading, options=replace(options, spellings=spellings), fields=fields)


def _open(reading: Reading, index: str | None, table: TypedTable) -> Source:
    specs = list(reading.fields)
    if index:
        specs.append(FieldSpec(ROW_NAME, "text", (index,)))
    readers = matrix_readers(table, reading.options, labels_are_names=reading.labels_are_names)
    all_readers = readers | field_readers(table, specs, reading.options.dtype)
    source = table_source(table, all_readers, reading.range_bytes)
    return replace(source, column_names=column_names(table, readers))


def _other_columns(tables: Sequence[TypedTable], reading: Reading) -> list[str]:
    """Takes for the features all columns that nothing else uses, if those are numbers."""
    options = reading.options
    first = tables[0]
    used = {*names_in(options.label_columns or ()), *(c for s in reading.fields for c in s.columns)}
    taken = [used.union(index_columns(table)) for table in tables]
    rests = [[c for c in t.own_columns if c not in u] for t, u in zip(tables, taken, strict=True)]
    for table, rest in zip(tables, rests, strict=True):
        odd = set(rest) ^ set(rests[0])
        if odd:
            problem = f"and {first.name} differ in the column {min(odd)!r}"
            raise choose_columns(table, problem, options)
    if options.is_labels and len(rests[0]) == 1:
        return rests[0]
    types = {column: first.types[column] for column in rests[0]}
    unfit = [c for c, type in types.items() if not (is_number(type) or is_spark_vector(type))]
    if unfit or not types:
        cause = f"{unfit[0]!r} is not a number" if unfit else "none is left over"
        raise choose_columns(first, f"needs its columns named, as {cause}", options)
    return rests[0]


def index_columns(table: TypedTable) -> list[str]:
    """Lists the columns in which pandas or Dask stored an index."""
    named = [name for name in pandas_metadata(table, "index_columns") if isinstance(name, str)]
    return [name for name in dict.fromkeys([*named, *_UNNAMED_INDEXES]) if name in table.types]


def _text_index(tables: Sequence[TypedTable]) -> str | None:
    """Returns the index that can name the rows: the only one, if it is text in all files."""
    indexes = index_columns(tables[0])
    is_shared = len(indexes) == 1 and all(index_columns(table) == indexes for table in tables)
    return indexes[0] if is_shared and is_text(tables[0].types[indexes[0]]) else None
