"""Sorts a table into the dataset's row groups, and commits it as an addition to the manifest."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import asdict
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from daskload.jobs.add_fields.members import SharedTable, used_categories
from daskload.jobs.add_fields.request import Request, digest_of
from daskload.jobs.add_fields.target import ExistingGroups, require_room
from daskload.jobs.categories import find_categories
from daskload.jobs.inputs import counting_pass, unchanging, work_version
from daskload.jobs.sort import job as sorting
from daskload.jobs.sort.interface import Placed, Sort
from daskload.jobs.sort.plan import Sizes
from daskload.jobs.stacking import refuse_shared_columns
from daskload.runtime.probe import build
from daskload.runtime.runner import Runner, running
from daskload.segments.builtin import FEATURES, ROW_ID
from daskload.segments.concatenation import PARALLEL_MEMBERS
from daskload.segments.interface import Segment
from daskload.segments.joining import with_members
from daskload.segments.stored.destination import Run, writing
from daskload.segments.stored.manifest import Addition, Manifest
from daskload.segments.stored.origin import difference
from daskload.segments.stored.segment import StoredSegment
from daskload.segments.stored.writer import write_categories
from daskload.sources.fields.columns import fill_for, no_null
from daskload.sources.fields.spec import FieldSpec
from daskload.sources.interface import Shape
from daskload.storage.location import Location
from daskload.support.arrays import offsets_of
from daskload.support.errors import DatasetError
from daskload.support.threads import in_parallel
from daskload.table.schema import CategoryType, FieldType

logger = logging.getLogger("daskload")


def add_fields(
    request: Request,
    scratch: Location | None,
    *,
    overwrite: bool,
    scheduler: Any,
    progress: bool | None,
) -> Segment:
    """Commits member by member, so a rerun has only the rest to do."""
    whole = request.view.segment
    members = [member for _, member in whole.members if isinstance(member, StoredSegment)]
    if len(members) > 1:
        _require_all_addable(request, members, overwrite=overwrite)
    source = request.tables[0].name
    title = f"add fields {', '.join(request.names):.300} from {source} to {request.view.name}"
    with running(
        scheduler, title, progress=progress, source=source, destination=whole.name
    ) as runner:
        job = _Job(request, scratch, overwrite, runner)
        results = [job.add_to(number, segment) for number, segment in enumerate(members)]
        runner.job.is_already_done = not job.has_worked
        job.warn()
    return with_members(whole, iter(results))


class _OpenTable(NamedTuple):
    placed: list[Placed]
    shapes: dict[str, Shape | FieldType]
    n_rows: int
    categories: dict[str, pa.Array]
    shared: SharedTable | None  # if there are several members


class _Job:
    """The table is opened once, by the first member that is not done."""

    def __init__(
        self, request: Request, scratch: Location | None, overwrite: bool, runner: Runner
    ) -> None:
        self._request, self._scratch, self._runner = request, scratch, runner
        self._overwrite, self._hidden = overwrite, set[str]()
        memory = runner.backend.thread_memory()
        self._sizes = Sizes.choose(64 * request.view.segment.n_rows, memory, None, None)
        self._version = digest_of(work_version(request.origin, request.inputs, overwrite=overwrite))
        members = request.view.segment.members
        self._edges = offsets_of([member.n_source_rows for _, member in members])
        self.has_worked = False

    def add_to(self, number: int, segment: StoredSegment) -> StoredSegment:
        """`number` is its place among the members."""
        request, runner, overwrite = self._request, self._runner, self._overwrite
        on_cluster = runner.backend.is_cluster
        with (
            writing(segment.folder, self._scratch, overwrite=False, on_cluster=on_cluster) as dest,
            runner.stopping(dest.stop),
        ):
            manifest = Manifest.read(segment.folder)
            if not overwrite and manifest.id == segment.id and _is_done(request, manifest):
                dest.tidy(manifest)
                return StoredSegment(segment.folder, manifest)
            _require_addable(request, segment, manifest, overwrite=overwrite)
            run = dest.start([build(), segment.id, self._version, asdict(self._sizes)])
            places = [("the dataset", run.claim.file), ("scratch", run.scratch / "run-id")]
            if not self.has_worked:
                places[:0] = [("a source", f.location) for i in request.inputs for f in i.files]
            runner.backend.probe(places)
            self.has_worked = True
            addition = self._sort_into_groups(number, segment, manifest, run)
            self._hidden |= {name for name in request.names if name in manifest.schema}

            def extended(latest: Manifest) -> Manifest:
                _require_addable(request, segment, latest, overwrite=overwrite)
                return latest.with_addition(addition)

            return StoredSegment(segment.folder, dest.amend(extended))

    def warn(self) -> None:
        if self.has_worked and (n_missing := self._request.view.n_rows - self._table.n_rows):
            logger.warning(
                "%s has no row for %s of the row_ids, so those are null.",
                *(self._request.tables[0].name, f"{n_missing:,}"),
            )
        if self._hidden:
            logger.warning(
                "The parts are not rewritten, so other Parquet readers still see the old values of "
                "%s. daskload.transform(dataset, dest, []) writes parts with the new ones.",
                sorted(self._hidden),
            )

    @cached_property
    def _table(self) -> _OpenTable:
        request, runner, range_bytes = self._request, self._runner, self._sizes.range_bytes
        with unchanging(request.inputs):
            placed = request.open(range_bytes, counting_pass(runner))
            shapes = request.shapes(placed)
            with_ids = [each.source.n_rows for each in placed if ROW_ID in each.names]
            n_rows = sum(with_ids) if with_ids else request.view.n_rows
            known = {s.name: s.categories for s in request.specs if s.categories is not None}
            tables = [each.source for each in placed if FEATURES not in each.names]
            categories = find_categories(tables, known, runner) if tables else {}
            shared = None
            if len(request.view.members) > 1:
                shared = SharedTable(placed, self._edges, range_bytes, runner)
        return _OpenTable(placed, shapes, n_rows, categories, shared)

    def _sort_into_groups(
        self, number: int, segment: StoredSegment, manifest: Manifest, run: Run
    ) -> Addition:
        request, runner, table = self._request, self._runner, self._table
        name, shapes = request.tables[0].name, table.shapes
        stored = [field for write in manifest.writes for field in write.schema]
        refuse_shared_columns([*stored, *shapes.items()])
        dense = {n: s for n, s in shapes.items() if isinstance(s, FieldType) and not s.is_ragged}
        row_bytes = sum(type.value_bytes for type in dense.values())
        require_room(name, row_bytes * int(segment.group_rows.max(initial=0)))
        fills = {s.name: _fill(s, dense[s.name]) for s in request.specs if s.name in dense}
        fills[ROW_ID] = False
        target, first_row = ExistingGroups.of(segment), int(self._edges[number])
        shared, inputs = table.shared, request.inputs
        if shared:
            inputs = request.inputs_with(shared.files_read_for(number))
        with unchanging(inputs):
            placed, n_rows, categories = table.placed, table.n_rows, table.categories
            if shared:
                placed, (_, view) = shared.share(number), request.view.members[number]
                n_rows = int(shared.n_ids[number]) if ROW_ID in shapes else view.n_rows
                categories = categories | used_categories(placed, self._long_lists, runner)
            sort = Sort(name, shapes, target, self._sizes, categories, fills, first_row)
            parsed = sorting.parse(sort, placed, run, runner, n_rows)
        schema, parts = sorting.assemble(sort, parsed, run, runner, target.count_rows)
        side_files = write_categories(run, categories)
        origin = request.recorded_origin
        return Addition(run.id, schema.only(request.names), origin, parts, side_files)

    @cached_property
    def _long_lists(self) -> dict[str, pa.Array]:
        """The lists of categories of which a member stores only those that it uses.

        A list goes whole to each member, so that all have the same codes, unless that takes over
        two strings for each row. One that the user gave, or a ranking, always goes whole.
        """
        table, view = self._table, self._request.view
        listed = {spec.name for spec in self._request.specs if spec.categories is not None}
        return {
            name: strings
            for name, strings in table.categories.items()
            if len(strings) * len(view.members) > 2 * view.segment.n_rows
            and name not in listed
            and table.shapes[name] != CategoryType(is_ordered=True)
        }


def _require_all_addable(
    request: Request, members: list[StoredSegment], *, overwrite: bool
) -> None:
    """Before any is changed."""
    places = Counter(member.folder.place for member in members)
    if repeated := [member.name for member in members if places[member.folder.place] > 1]:
        raise DatasetError(
            f"{repeated[0]} is in the concatenation more than once, so its rows could get two "
            "values. Add the fields to that dataset itself."
        )
    manifests = in_parallel(Manifest.read, [member.folder for member in members], PARALLEL_MEMBERS)
    for member, manifest in zip(members, manifests, strict=True):
        if not _is_done(request, manifest):
            _require_addable(request, member, manifest, overwrite=overwrite)


def _is_done(request: Request, manifest: Manifest) -> bool:
    holders = {name: write for write in manifest.writes for name in write.schema.names}
    if not all(isinstance(holders.get(name), Addition) for name in request.names):
        return False
    origins = {holders[name].id: holders[name].origin for name in request.names}.values()
    # Release 0.2 recorded all of a table's files in each member.
    return not any(
        difference(origin, request.recorded_origin) and difference(origin, request.origin)
        for origin in origins
    )


def _require_addable(
    request: Request, segment: StoredSegment, manifest: Manifest, *, overwrite: bool
) -> None:
    folder = segment.folder
    if manifest.id != segment.id:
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


def _fill(spec: FieldSpec, type: FieldType) -> float | str:
    fill = fill_for(type, spec.fill)
    return no_null(spec.name, type, spec.columns) if fill is None else fill
