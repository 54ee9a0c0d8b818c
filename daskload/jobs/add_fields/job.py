"""Sorts a table into the dataset's row groups, and commits it as an addition to the manifest."""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import Any

from daskload.jobs.add_fields.request import Request
from daskload.jobs.add_fields.target import ExistingGroups, require_room
from daskload.jobs.categories import find_categories
from daskload.jobs.inputs import counting_pass, unchanging, work_version
from daskload.jobs.sort import job as sorting
from daskload.jobs.sort.interface import Placed, Sort
from daskload.jobs.sort.plan import Sizes
from daskload.jobs.stacking import refuse_shared_columns
from daskload.runtime.probe import build
from daskload.runtime.runner import Runner, running
from daskload.segments.builtin import ROW_ID
from daskload.segments.stored.destination import Run, writing
from daskload.segments.stored.manifest import Addition, Manifest
from daskload.segments.stored.origin import difference
from daskload.segments.stored.segment import StoredSegment
from daskload.segments.stored.writer import write_categories
from daskload.sources.fields.columns import fill_for, no_null
from daskload.sources.fields.spec import FieldSpec
from daskload.storage.location import Location
from daskload.support.errors import DatasetError
from daskload.table.schema import FieldType

logger = logging.getLogger("daskload")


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
        placed = request.open(sizes.range_bytes, counting_pass(runner))
        shapes = request.shapes(placed)
        stored = [field for write in manifest.writes for field in write.schema]
        refuse_shared_columns([*stored, *shapes.items()])
        dense = {n: s for n, s in shapes.items() if isinstance(s, FieldType) and not s.is_ragged}
        row_bytes = sum(type.value_bytes for type in dense.values())
        require_room(name, row_bytes * int(segment.group_rows.max(initial=0)))
        known = {s.name: s.categories for s in request.specs if s.categories is not None}
        categories = find_categories([each.source for each in placed], known, runner)
        fills = {s.name: _fill(s, dense[s.name]) for s in request.specs if s.name in dense}
        target = ExistingGroups.of(segment)
        sort = Sort(name, shapes, target, sizes, categories, fills | {ROW_ID: False})
        parsed = sorting.parse(sort, placed, run, runner)
    schema, parts = sorting.assemble(sort, parsed, run, runner)
    _warn(request, manifest, placed)
    side_files = write_categories(run, categories)
    return Addition(run.id, schema.only(request.names), request.origin, parts, side_files)


def _fill(spec: FieldSpec, type: FieldType) -> float | str:
    fill = fill_for(type, spec.fill)
    return no_null(spec.name, type, spec.columns) if fill is None else fill


def _warn(request: Request, manifest: Manifest, placed: list[Placed]) -> None:
    n_rows = [each.source.n_rows for each in placed if ROW_ID in each.names]
    if n_rows and (n_missing := request.view.n_rows - sum(n_rows)):
        logger.warning(
            "%s has no row for %s of the row_ids, so those are null.",
            *(request.tables[0].name, f"{n_missing:,}"),
        )
    if hidden := [name for name in request.names if name in manifest.schema]:
        logger.warning(
            "The parts are not rewritten, so other Parquet readers still see the old values of %s. "
            "daskload.transform(dataset, dest, []) writes parts with the new ones.",
            hidden,
        )
