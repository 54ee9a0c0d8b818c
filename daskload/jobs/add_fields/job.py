"""Sorts a table into the dataset's row groups, and commits it as an addition to the manifest."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, offsets_of
from daskload.core.builtin_fields import FEATURES, ROW_ID
from daskload.core.digests import digest
from daskload.core.errors import DatasetError, InputError
from daskload.core.row_set import RowSet
from daskload.core.rows import Rows
from daskload.core.schema import CategoryType, FieldType
from daskload.core.threads import in_parallel
from daskload.dataset.common_schema import with_members
from daskload.dataset.concatenation import PARALLEL_MEMBERS
from daskload.formats.source import Shape
from daskload.formats.tables.field_readers import fill_for, no_null
from daskload.formats.tables.field_specs import FieldSpec
from daskload.jobs.add_fields.members import SharedTable, used_categories
from daskload.jobs.add_fields.request import AddFieldsRequest
from daskload.jobs.categories import find_categories
from daskload.jobs.groups.slots import TaskOrder, order_for_tasks
from daskload.jobs.inputs import files_to_probe, unchanging, work_version
from daskload.jobs.runner.receipts import surviving_part
from daskload.jobs.runner.runner import Runner, running
from daskload.jobs.runner.shared import SharedLists
from daskload.jobs.sort import job as sorting
from daskload.jobs.sort.interface import Placed, Sort, Units
from daskload.jobs.sort.plan import Sizes
from daskload.jobs.stacking import refuse_shared_columns
from daskload.jobs.vocabulary.job import with_categories
from daskload.jobs.writing import claiming
from daskload.storage.destination import Run
from daskload.storage.location import Location
from daskload.storage.manifest import Addition, Manifest, Part, addition_name, difference
from daskload.storage.segment import Segment
from daskload.storage.stored_segment import StoredSegment
from daskload.storage.writer import MAX_ROW_GROUP_BYTES, write_categories, write_groups

logger = logging.getLogger("daskload")


def add_fields(
    request: AddFieldsRequest,
    scratch: Location | None,
    *,
    overwrite: bool,
    scheduler: Any,
    progress: bool | None,
) -> Segment:
    """Add the fields to one member after another. Each is committed, so a rerun does the rest."""
    whole = request.view.segment
    members = [member for _, member in whole.members if isinstance(member, StoredSegment)]
    if len(members) > 1:
        _require_all_addable(request, members, overwrite=overwrite)
    source = request.tables[0].name
    title = f"add fields {', '.join(request.names):.300} from {source} to {request.view.name}"
    with running(
        scheduler, title, progress=progress, source=source, destination=whole.name
    ) as runner:
        job = _FieldAdder(request, scratch, overwrite, runner)
        results = [job.add_to(number, segment) for number, segment in enumerate(members)]
        runner.job.is_already_done = not job.has_worked
        job.warn()
    return with_members(whole, iter(results))


class _OpenTable(NamedTuple):
    placed: list[Placed]
    shapes: dict[str, Shape | FieldType]
    n_rows: int
    categories: dict[str, pa.Array]
    vocabularies: dict[str, pa.Array]
    shared: SharedTable | None  # if there are several members


class _FieldAdder:
    """Adds one table to members. The first member that needs the table opens it for all."""

    def __init__(
        self, request: AddFieldsRequest, scratch: Location | None, overwrite: bool, runner: Runner
    ) -> None:
        self._request = request
        self._scratch = scratch
        self._overwrite = overwrite
        self._runner = runner
        self._hidden: set[str] = set()  # replaced fields, whose old values stay in the parts
        memory = runner.backend.thread_memory()
        self._sizes = Sizes.choose(64 * request.view.segment.n_rows, memory, None, None)
        self._version = digest(
            repr(work_version(request.origin, request.inputs, overwrite=overwrite))
        )
        members = request.view.segment.members
        self._edges = offsets_of([member.n_source_rows for _, member in members])
        self.has_worked = False

    def add_to(self, number: int, segment: StoredSegment) -> StoredSegment:
        """Add the fields to the member at place `number`, unless it has them already."""
        request, overwrite = self._request, self._overwrite
        with claiming(self._runner, segment.folder, self._scratch, overwrite=False) as output:
            manifest = Manifest.read(segment.folder)
            if not overwrite and manifest.id == segment.id and _is_done(request, manifest):
                output.destination.tidy(manifest)
                return StoredSegment(segment.folder, manifest)
            _require_addable(request, segment, manifest, overwrite=overwrite)
            sources = [] if self.has_worked else files_to_probe(request.inputs)
            run = output.start([segment.id, self._version], self._sizes, sources, "the dataset")
            self.has_worked = True
            addition = self._sort_into_groups(number, segment, manifest, run)
            self._hidden |= {name for name in request.names if name in manifest.schema}

            def extended(latest: Manifest) -> Manifest:
                _require_addable(request, segment, latest, overwrite=overwrite)
                return latest.with_addition(addition)

            return StoredSegment(segment.folder, output.destination.amend(extended))

    def warn(self) -> None:
        n_missing = self._request.view.n_rows - self._table.n_rows if self.has_worked else 0
        if n_missing:
            logger.warning(
                "%s has no row for %s of the row_ids, so those are null.",
                self._request.tables[0].name,
                f"{n_missing:,}",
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
            placed, vocabularies = request.open(range_bytes, runner)
            shapes = request.shapes(placed)
            with_ids = [each.source.n_rows for each in placed if ROW_ID in each.names]
            n_rows = sum(with_ids) if with_ids else request.view.n_rows
            tables = [each.source for each in placed if FEATURES not in each.names]
            categories = find_categories(tables, request.known_categories, runner) if tables else {}
            shared = None
            if len(request.view.members) > 1:
                shared = SharedTable(placed, self._edges, range_bytes, runner)
        return _OpenTable(placed, shapes, n_rows, categories, vocabularies, shared)

    def _sort_into_groups(
        self, number: int, segment: StoredSegment, manifest: Manifest, run: Run
    ) -> Addition:
        request, runner, table = self._request, self._runner, self._table
        name, shapes = request.tables[0].name, table.shapes
        stored = [field for write in manifest.writes for field in write.schema]
        refuse_shared_columns([*stored, *shapes.items()])
        dense = {n: s for n, s in shapes.items() if isinstance(s, FieldType) and not s.is_ragged}
        row_bytes = sum(type.value_bytes for type in dense.values())
        _require_room(name, row_bytes * int(segment.group_rows.max(initial=0)))
        fills = {s.name: _fill(s, dense[s.name]) for s in request.specs if s.name in dense}
        fills[ROW_ID] = False
        target = _ExistingGroups.of(segment, run)
        first_row = int(self._edges[number])
        shared = table.shared
        inputs = request.inputs_with(shared.files_read_for(number)) if shared else request.inputs
        with unchanging(inputs):
            placed, n_rows, categories = table.placed, table.n_rows, table.categories
            if shared:
                placed = shared.sources_for(number)
                _, view = request.view.members[number]
                n_rows = int(shared.n_ids[number]) if ROW_ID in shapes else view.n_rows
                categories = categories | used_categories(placed, self._long_lists, runner)
            lists = SharedLists(categories, run)
            sort = Sort(name, shapes, target, self._sizes, lists, fills, first_row)
            parsed = sorting.parse(sort, placed, run, runner, n_rows)
        schema, parts = sorting.assemble(sort, parsed, run, runner, target.count_rows)
        side_files = write_categories(run, categories | table.vocabularies)
        schema = with_categories(schema, table.vocabularies)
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


@dataclass(frozen=True, slots=True)
class _ExistingGroups:
    """The sort's target: the row groups that a dataset already has.

    A row's position is its group's number, and then its place in the group in `unit_bits` bits. So
    buckets, whose sizes are powers of two, never divide a group. Some positions hold no row.
    """

    order: TaskOrder
    n_source_rows: int
    stored: RowSet  # where the order puts the rows that were not dropped
    group_starts: Array
    n_positions: int
    unit_bits: int

    @classmethod
    def of(cls, segment: StoredSegment, run: Run) -> _ExistingGroups:
        stored = segment.row_set
        if segment.n_rows != segment.n_source_rows:
            stored = stored.mapped(segment.positions)
        n_rows = segment.group_rows
        bits = (int(n_rows.max(initial=1)) - 1).bit_length()
        return cls(
            order_for_tasks(segment, run),
            segment.n_source_rows,
            stored,
            offsets_of(n_rows),
            len(n_rows) << bits,
            bits,
        )

    def positions(self, source_rows: Array) -> Array:
        ranks = self.stored.ranks(self.order.positions(source_rows, self.n_source_rows))
        groups = np.searchsorted(self.group_starts, ranks, "right") - 1
        return np.asarray(groups << self.unit_bits | ranks - self.group_starts[groups])

    def rows_at(self, positions: range) -> tuple[Array, Array]:
        groups, ranks = np.divmod(np.arange(positions.start, positions.stop), 1 << self.unit_bits)
        ranks += self.group_starts[groups]
        places = np.flatnonzero(ranks < self.group_starts[groups + 1])
        return self.order.source_rows(self.stored.at(ranks[places]), self.n_source_rows), places

    def count_rows(self, positions: range) -> int:
        return int(self._cuts(positions)[-1])

    def write(
        self, sort: Sort, run: Run, number: int, positions: range, rows: Rows, units: Units
    ) -> Part:
        cuts = self._cuts(positions)
        rows = rows.only(name for name in rows.columns if name != ROW_ID)
        blocks = [rows.slice(range(*cut)) for cut in pairwise(cuts.tolist())]
        _require_room(sort.source_name, max(block.n_bytes for block in blocks))
        return write_groups(run, addition_name(run.id, number), blocks, sort.categories)

    from_json = staticmethod(surviving_part)

    def _cuts(self, positions: range) -> Array:
        """Where each group starts among the rows at these positions, and where the last ends."""
        first, stop = positions.start >> self.unit_bits, positions.stop >> self.unit_bits
        return np.asarray(self.group_starts[first : stop + 1] - self.group_starts[first])


def _require_room(source_name: str, group_bytes: int) -> None:
    if group_bytes > MAX_ROW_GROUP_BYTES:
        raise InputError(
            f"The fields of {source_name} would take {group_bytes:,} bytes in one of the dataset's "
            "row groups, and the limit is 1 GiB. Add fewer at a time, or convert the dataset with "
            "these fields or with a smaller row_group_bytes."
        )


def _require_all_addable(
    request: AddFieldsRequest, members: list[StoredSegment], *, overwrite: bool
) -> None:
    """Check every member before any is changed."""
    places = Counter(member.folder.place for member in members)
    repeated = [member.name for member in members if places[member.folder.place] > 1]
    if repeated:
        raise DatasetError(
            f"{repeated[0]} is in the concatenation more than once, so its rows could get two "
            "values. Add the fields to that dataset itself."
        )
    manifests = in_parallel(Manifest.read, [member.folder for member in members], PARALLEL_MEMBERS)
    for member, manifest in zip(members, manifests, strict=True):
        if not _is_done(request, manifest):
            _require_addable(request, member, manifest, overwrite=overwrite)


def _is_done(request: AddFieldsRequest, manifest: Manifest) -> bool:
    """Tell whether the fields have been added already, from the same table."""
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
    request: AddFieldsRequest, segment: StoredSegment, manifest: Manifest, *, overwrite: bool
) -> None:
    folder = segment.folder
    if manifest.id != segment.id:
        raise DatasetError(f"{folder} was replaced after it was opened; open it again.")
    if manifest.has_unknown_keys:
        raise DatasetError(
            f"A later daskload wrote {folder}, and this one would spoil it. Upgrade."
        )
    if manifest.group_field in request.names:
        raise DatasetError(
            f"{folder} is stored by groups of {manifest.group_field!r}, so that field cannot be "
            "replaced. Add it under another name; daskload.save(dataset, dest, groups=name) then "
            "stores the rows by that."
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
    """Give a dense field's value for rows that the table lacks, or else the error's text."""
    fill = fill_for(type, spec.fill)
    return no_null(spec.name, type, spec.columns) if fill is None else fill
