"""Sorts a table into the dataset's row groups, and commits it as an addition to the manifest."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from daskload.dataset.view import View
from daskload.jobs.add_fields.matching import RowIds, matched, refuse_other_keys
from daskload.jobs.add_fields.target import ExistingGroups, require_room
from daskload.jobs.categories import find_categories
from daskload.jobs.inputs import Input, counting_pass, unchanging, work_version
from daskload.jobs.sort import job as sorting
from daskload.jobs.sort.interface import Placed, Sort
from daskload.jobs.sort.plan import Sizes
from daskload.jobs.stacking import common_shape, refuse_shared_columns
from daskload.runtime.probe import build
from daskload.runtime.runner import Runner, running
from daskload.segments.builtin import FEATURES, ROW_ID, ROW_NAME
from daskload.segments.stored.destination import Run, writing
from daskload.segments.stored.manifest import Addition, Manifest
from daskload.segments.stored.origin import Origin, difference
from daskload.segments.stored.segment import StoredSegment
from daskload.segments.stored.writer import write_categories
from daskload.sources.fields.columns import FieldReader, fill_for, no_null
from daskload.sources.fields.memory import MemoryTable
from daskload.sources.fields.spec import Fields, FieldSpec, parse_fields
from daskload.sources.fields.table import Table, field_readers, table_source
from daskload.sources.formats import parquet
from daskload.sources.interface import Reading, ReadOptions, Shape
from daskload.storage.location import Location
from daskload.support.errors import DatasetError, InputError
from daskload.table.schema import FieldType

_NOT_FIELDS = (ROW_ID, ROW_NAME, "__index_level_0__")

logger = logging.getLogger("daskload")


@dataclass(frozen=True)
class Request:
    view: View
    tables: Sequence[Table]
    specs: list[FieldSpec]
    files: dict[str, Input]  # of the fields that are matrices in files of their own
    inputs: list[Input]
    origin: Origin

    @classmethod
    def of(
        cls, view: View, table: Any, fields: Fields | None, source_options: Mapping[str, Any] | None
    ) -> Request:
        find = partial(Input.find, dest=view.segment.folder, source_options=source_options)
        tables: Sequence[Table]
        items = table if isinstance(table, list | tuple) and table else [table]
        if all(isinstance(item, str | os.PathLike) for item in items):
            if os.fspath(items[0]).lower().removesuffix(".gz").endswith((".csv", ".tsv")):
                raise InputError(
                    "add_fields does not read CSV. Read it with pandas, and pass the table."
                )
            inputs = [find(table, "parquet", ReadOptions())]
            tables = parquet.tables_of(inputs[0].files)
        else:
            inputs, tables = [], [MemoryTable(table)]
        columns = [column for column in tables[0].columns if column not in _NOT_FIELDS]
        if not (specs := parse_fields(columns if fields is None else fields)):
            raise InputError(
                f"{tables[0].name} gives no field to add. Name a column besides row_id."
            )
        files = {
            s.name: find(s.file, s.format, s.read_options()) for s in specs if s.form == "file"
        }
        if any(input.arrays for input in files.values()):
            raise ValueError(
                "'file' takes an address here. Put a matrix in the table, as a dict's item."
            )
        inputs += files.values()
        if not any(map(RowIds.of, tables)):
            refuse_other_keys(tables[0], view)
        sources = [source for input in inputs for source in input.fingerprints()]
        if isinstance(first := tables[0], MemoryTable):
            used = [c for c in first.columns if c == ROW_ID or any(c in s.columns for s in specs)]
            sources.append({"role": "table", "name": first.name, "version": first.digest(used)})
        options = {"fields": {spec.name: spec.described() for spec in specs}, "view": view.id}
        return cls(view, tables, specs, files, inputs, {"sources": sources, "options": options})

    @property
    def names(self) -> list[str]:
        return [spec.name for spec in self.specs]


def add_fields(
    request: Request,
    scratch: Location | None,
    *,
    overwrite: bool,
    scheduler: Any,
    progress: bool | None,
) -> StoredSegment:
    segment = request.view.segment
    with (
        running(scheduler, f"add fields to {segment.folder}", progress=progress) as runner,
        writing(
            segment.folder, scratch, overwrite=False, on_cluster=runner.backend.is_cluster
        ) as destination,
        runner.stopping(destination.stop),
    ):
        manifest = Manifest.read(segment.folder)
        if not overwrite and manifest.id == segment.id and _is_done(request, manifest):
            destination.tidy(manifest)
            return StoredSegment(segment.folder, manifest)
        _require_addable(request, manifest, overwrite=overwrite)
        sizes = Sizes.choose(64 * segment.n_rows, runner.backend.thread_memory(), None, None)
        version = work_version(request.origin, request.inputs, overwrite=overwrite)
        run = destination.start([build(), segment.id, version, asdict(sizes)])
        runner.backend.probe(
            [("a source", file.location) for input in request.inputs for file in input.files]
            + [("the dataset", run.claim.file), ("scratch", run.scratch / "run-id")]
        )
        addition = _sort_into_groups(request, manifest, sizes, run, runner)

        def extended(latest: Manifest) -> Manifest:
            _require_addable(request, latest, overwrite=overwrite)
            return latest.with_addition(addition)

        return StoredSegment(segment.folder, destination.amend(extended))


def _is_done(request: Request, manifest: Manifest) -> bool:
    holders = {name: write for write in manifest.writes for name in write.schema.names}
    found = [holders.get(name) for name in request.names]
    return all(isinstance(a, Addition) and not difference(a.origin, request.origin) for a in found)


def _require_addable(request: Request, manifest: Manifest, *, overwrite: bool) -> None:
    folder = request.view.segment.folder
    if manifest.id != request.view.segment.id:
        raise DatasetError(f"{folder} was replaced after it was opened; open it again.")
    if manifest.has_unknown_keys:
        raise DatasetError(
            f"A later daskload wrote {folder}, and this one would spoil it. Upgrade."
        )
    taken = [name for name in request.names if any(name in w.schema for w in manifest.writes)]
    if taken and not overwrite and not request.view.is_whole:
        raise DatasetError(
            f"{folder} already has a field {taken[0]!r}, and replacing it would make the rows "
            "outside this view null. To keep their values, give the whole dataset one table with a "
            "row_id column. In either case pass overwrite=True."
        )
    if taken and not overwrite:
        raise DatasetError(
            f"{folder} already has a field {taken[0]!r}. Pass overwrite=True to replace it, or "
            "choose another name."
        )


def _sort_into_groups(
    request: Request, manifest: Manifest, sizes: Sizes, run: Run, runner: Runner
) -> Addition:
    segment, name = request.view.segment, request.tables[0].name
    with unchanging(request.inputs):
        placed, shapes = _open(request, sizes, runner)
        refuse_shared_columns(
            [*(field for write in manifest.writes for field in write.schema), *shapes.items()]
        )
        dense = {n: s for n, s in shapes.items() if isinstance(s, FieldType) and not s.is_ragged}
        require_room(
            name,
            sum(s.value_bytes for s in dense.values()) * int(segment.group_rows.max(initial=0)),
        )
        known = {
            spec.name: spec.categories for spec in request.specs if spec.categories is not None
        }
        categories = find_categories([each.source for each in placed], known, runner)
        fills: dict[str, float | str] = {ROW_ID: False}
        for spec in (spec for spec in request.specs if spec.name in dense):
            fill = fill_for(dense[spec.name], spec.fill)
            fills[spec.name] = (
                no_null(spec.name, dense[spec.name], spec.columns) if fill is None else fill
            )
        sort = Sort(name, shapes, ExistingGroups.of(segment), sizes, categories, fills)
        parsed = sorting.parse(sort, placed, run, runner)
    schema, parts = sorting.assemble(sort, parsed, run, runner)
    _warn(request, manifest)
    return Addition(
        run.id, schema.only(request.names), request.origin, parts, write_categories(run, categories)
    )


def _open(
    request: Request, sizes: Sizes, runner: Runner
) -> tuple[list[Placed], dict[str, Shape | FieldType]]:
    specs, sources = [spec for spec in request.specs if spec.form != "file"], []
    has_ids = bool(specs) and any(map(RowIds.of, request.tables))
    for table in request.tables if specs else ():
        if (ids := RowIds.of(table)) is None and has_ids:
            raise InputError(
                f"{table.name} has no row_id column, unlike other files. Add it there."
            )
        readers: dict[str, FieldReader] = {ROW_ID: ids} if ids else {}
        sources.append(
            table_source(table, readers | field_readers(table, specs, None), sizes.range_bytes)
        )
    placed = (
        matched(sources, {name: name for name in sources[0].fields}, request.view) if specs else []
    )
    options = {ROW_ID: ReadOptions()} if has_ids else {}
    for spec in request.specs:
        options[spec.name] = spec.read_options()
        if input := request.files.get(spec.name):
            reading = Reading(input.options, sizes.range_bytes, counting_pass(runner))
            placed += matched(input.open(reading), {FEATURES: spec.name}, request.view)
        elif isinstance(shape := sources[0].fields[spec.name], Shape):
            options[spec.name] = replace(options[spec.name], dtype=shape.dtype)
            if any(
                getattr(source.fields[spec.name], "dtype", None) != shape.dtype
                for source in sources
            ):
                raise InputError(
                    f"The values of the field {spec.name!r} have one type in {sources[0].name}, "
                    "and another in a later file. Save them with one type in every file."
                )
    return placed, {name: common_shape(placed, name, each) for name, each in options.items()}


def _warn(request: Request, manifest: Manifest) -> None:
    name, n_missing = (
        request.tables[0].name,
        request.view.n_rows - sum(t.n_rows for t in request.tables),
    )
    if n_missing and len(request.files) < len(request.specs):
        logger.warning(
            "%s has no row for %s of the row_ids, so those are null.", name, f"{n_missing:,}"
        )
    if hidden := [name for name in request.names if name in manifest.schema]:
        logger.warning(
            "The parts are not rewritten, so other Parquet readers still see the old values of %s. "
            "daskload.transform(dataset, dest, []) writes parts with the new ones.",
            hidden,
        )
