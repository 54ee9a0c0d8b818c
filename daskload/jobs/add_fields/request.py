"""Checks the arguments of `add_fields`, and opens its table as sources for the sort."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from daskload.core.builtin_fields import FEATURES, ROW_ID, ROW_NAME
from daskload.core.digests import digest
from daskload.core.errors import DatasetError, InputError
from daskload.core.schema import FieldType
from daskload.dataset.view import View
from daskload.formats.csv import table as csv
from daskload.formats.csv.reader import UNNAMED
from daskload.formats.source import (
    FieldReader,
    Reading,
    ReadOptions,
    Shape,
    Source,
)
from daskload.formats.tables.field_specs import Fields, FieldSpec, parse_fields
from daskload.formats.tables.in_memory import MemoryTable
from daskload.formats.tables.table import WIDTH_KEY, Table, field_readers, table_source
from daskload.formats.tables.widening import widened
from daskload.formats.text.files import SourceFile
from daskload.jobs.add_fields.matching import (
    RowIds,
    matched,
    pandas_index,
    refuse_matrix_in_other_order,
    refuse_misnamed_ids,
    refuse_other_order,
    refuse_other_results,
)
from daskload.jobs.inputs import Input, counting_pass
from daskload.jobs.runner.runner import Runner
from daskload.jobs.sort.interface import Placed
from daskload.jobs.stacking import common_shapes
from daskload.jobs.tables import A_TABLE, tables_in
from daskload.jobs.vocabulary.job import with_names_in_memory
from daskload.storage.manifest import Origin, unknown_version, with_places

_NOT_FIELDS = (ROW_ID, ROW_NAME, "__index_level_0__", *UNNAMED)


@dataclass(frozen=True)
class AddFieldsRequest:
    view: View
    tables: Sequence[Table]
    specs: list[FieldSpec]
    files: dict[str, Input]  # of the fields that are matrices in files of their own
    inputs: list[Input]
    origin: Origin
    index: Any  # of a pandas table

    @classmethod
    def of(
        cls, view: View, table: Any, fields: Fields | None, source_options: Mapping[str, Any] | None
    ) -> AddFieldsRequest:
        for _, member in view.segment.members:
            if member.manifest is None:
                raise DatasetError(
                    f"{member.name} is another program's table, which daskload never changes. Add "
                    "the fields to the copy that daskload.save(dataset, dest) makes."
                )
        find = partial(Input.find, dest=view.segment.folders[0], source_options=source_options)
        inputs = [find(table, None, A_TABLE)] if _is_address(table) else []
        tables = tables_in(inputs[0], fields) if inputs else [MemoryTable(table)]
        first = tables[0]
        specs = parse_fields(_all_fields(first) if fields is None else fields)
        if not specs:
            raise InputError(f"{first.name} gives no field to add. Name a column besides row_id.")
        if any(spec.form == "sizes" for spec in specs):
            raise ValueError(
                "Only convert takes 'sizes'. Here, give each row's group: "
                "numpy.repeat(range(len(sizes)), sizes)."
            )
        files = {}
        for spec in (spec for spec in specs if spec.form == "file"):
            files[spec.name] = find(spec.file, spec.format, spec.read_options())
            if files[spec.name].arrays:
                raise ValueError("'file' takes an address here. Put a matrix in a dict of arrays.")
        refuse_other_results(tables, view)
        if not any(map(RowIds.of, tables)):
            refuse_misnamed_ids(first)
        inputs += files.values()
        origin = _origin(view, first, specs, inputs)
        return cls(view, tables, specs, files, inputs, origin, pandas_index(table))

    @property
    def names(self) -> list[str]:
        return [spec.name for spec in self.specs]

    @cached_property
    def recorded_origin(self) -> Origin:
        """What a manifest keeps. Members get a digest in place of a list of files."""
        sources = with_places(self.origin)["sources"]
        if len(self.view.members) == 1 or len(sources) == 1:
            return self.origin
        is_known = not any(source["version"].startswith("unknown") for source in sources)
        version = digest(repr(sources)) if is_known else unknown_version()
        name = self.origin["sources"][0]["name"]
        return self.origin | {"sources": [{"role": "table", "name": name, "version": version}]}

    @cached_property
    def _table_files(self) -> dict[str, SourceFile]:
        is_in_memory = isinstance(self.tables[0], MemoryTable)
        return {} if is_in_memory else {str(file): file for file in self.inputs[0].files}

    def inputs_with(self, names: Collection[str]) -> list[Input]:
        """Gives the inputs, with only these of the table's files."""
        if not self._table_files:
            return self.inputs
        files = [self._table_files[name] for name in names if name in self._table_files]
        return [replace(self.inputs[0], files=files), *self.files.values()]

    @property
    def known_categories(self) -> dict[str, pa.Array]:
        return {spec.name: spec.categories for spec in self.specs if spec.categories is not None}

    def open(self, range_bytes: int, runner: Runner) -> tuple[list[Placed], dict[str, pa.Array]]:
        """Open the table and any files of matrices, with their rows matched to the view's.

        Also returns the names of the matrices that have a vocabulary.
        """
        count = counting_pass(runner)
        placed = []
        names: dict[str, pa.Array] = {}
        specs = [spec for spec in self.specs if spec.name not in self.files]
        if specs:
            tables = self.tables
            texts = [table for table in tables if isinstance(table, csv.CsvTable)]
            if texts:
                ids = FieldSpec(ROW_ID, "number", (ROW_ID,))
                tables = csv.typed_for(texts, [ids, *specs], range_bytes, count)
            without_ids = [table.name for table in tables if RowIds.of(table) is None]
            if 0 < len(without_ids) < len(tables):
                raise InputError(
                    f"{without_ids[0]} has no row_id column, unlike other files. Add it."
                )
            sources = widened([_source(table, specs, range_bytes) for table in tables], count)
            sources, names = with_names_in_memory(
                sources, self.known_categories, range_bytes, runner
            )
            placed += matched(sources, {name: name for name in sources[0].fields}, self.view)
            if without_ids:
                refuse_other_order(tables, self.index, self.view)
        for name, input in self.files.items():
            sources = input.open(Reading(input.options, range_bytes, count))
            placed += matched(sources, {FEATURES: name}, self.view)
            refuse_matrix_in_other_order(sources, self.view)
        return placed, names

    def shapes(self, placed: list[Placed]) -> dict[str, Shape | FieldType]:
        """Find each field's type. Ids come first, so that a repeated one is the first fault."""
        options = {ROW_ID: ReadOptions()} if ROW_ID in placed[0].names else {}
        for spec in self.specs:
            found = [each.source.fields.get(spec.name) for each in placed]
            dtypes = {shape.dtype for shape in found if isinstance(shape, Shape)}  # one at most
            options[spec.name] = spec.read_options(*dtypes)
        return common_shapes(placed, options)


def _origin(view: View, table: Table, specs: list[FieldSpec], inputs: list[Input]) -> Origin:
    """Describe what the fields are made from, so that a rerun can tell whether it is done."""
    sources = [source for input in inputs for source in input.fingerprints()]
    if isinstance(table, MemoryTable):
        wanted = {ROW_ID, *(column for spec in specs for column in spec.columns)}
        used = [column for column in table.columns if column in wanted]
        sources.append({"role": "table", "name": table.name, "version": table.digest(used)})
    options = {"fields": {spec.name: spec.described() for spec in specs}, "view": view.id}
    if len(view.members) > 1:  # a member's rows are others in another list
        options["members"] = view.segment.id
    return {"sources": sources, "options": options}


def _source(table: Table, specs: list[FieldSpec], range_bytes: int) -> Source:
    ids = RowIds.of(table)
    readers: dict[str, FieldReader] = {ROW_ID: ids} if ids else {}
    return table_source(table, readers | field_readers(table, specs, None), range_bytes)


def _all_fields(table: Table) -> dict[str, Any]:
    """Make a field of each column, and one of the two that hold a `ResultWriter`'s matrix."""
    fields: dict[str, Any] = {c: c for c in table.columns if c not in _NOT_FIELDS}
    for key, width in (table.metadata or {}).items():
        name = key.decode(errors="replace").removeprefix(WIDTH_KEY)
        pair = {part: f"{name}_{part}" for part in ("indices", "values")}
        if key.startswith(WIDTH_KEY.encode()) and fields.keys() >= {*pair.values()}:
            fields = {field: spec for field, spec in fields.items() if field not in pair.values()}
            fields[name] = pair | {"n_columns": int(width)}
    return fields


def _is_address(table: Any) -> bool:
    items = table if isinstance(table, list | tuple) and table else [table]
    return all(isinstance(item, str | os.PathLike) for item in items)
