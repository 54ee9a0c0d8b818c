"""Opens an input's files as plain tables, whose columns can be listed and read as fields."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from daskload.core.arrays import MIB
from daskload.core.builtin_fields import ROW_ID
from daskload.core.system import available_cores
from daskload.core.threads import in_parallel
from daskload.formats.arrow import table as arrow
from daskload.formats.csv import table as csv
from daskload.formats.jsonl import table as jsonl
from daskload.formats.parquet import table as parquet
from daskload.formats.source import Counted, Reading, ReadOptions
from daskload.formats.tables.field_specs import Fields, FieldSpec, parse_fields
from daskload.formats.tables.table import Table
from daskload.formats.text.files import TextRange
from daskload.jobs.inputs import Input

A_TABLE = ReadOptions(columns=ROW_ID)  # with columns named, a folder is searched for a table first
_JSON_RANGE_BYTES = 32 * MIB


def tables_in(input: Input, fields: Fields | None) -> Sequence[Table]:
    """Opens them for these fields, or else for all their columns."""
    if not input.files:
        return input.arrays
    if input.format_name == "csv":
        options = input.options
        header = True if options.header is None else options.header
        tables = csv.tables_of(input.files, header, options.delimiter, options.decimal)
        return [table.respelled([ROW_ID]) for table in tables]
    if input.format_name == "arrow":
        return arrow.tables_for(input.files)
    specs = None if fields is None else parse_fields(fields)
    if input.format_name == "jsonl":
        # Any line may bring a key, so the fields are not known until all have been surveyed.
        ids = [FieldSpec(ROW_ID, None, (ROW_ID,))] if specs else []
        reading = Reading(A_TABLE, _JSON_RANGE_BYTES, _on_threads, [*ids, *(specs or ())])
        return jsonl.tables_of_fields(input.files, reading)
    return parquet.tables_for(input.files, specs)


def _on_threads(work: Callable[[TextRange], Counted], ranges: Sequence[TextRange]) -> list[Counted]:
    return list(in_parallel(work, ranges, available_cores()))
