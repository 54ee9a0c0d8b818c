"""The conversion job: open the sources, sort their rows into parts, commit."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from daskload.jobs.categories import find_categories
from daskload.jobs.convert.like import log_unseen_values, recoding_for, side_files_like
from daskload.jobs.convert.request import Request
from daskload.jobs.convert.stack import Stack, open_stack, refuse_labels_all_zero, require_room
from daskload.jobs.destinations import refuse_new_dataset
from daskload.jobs.inputs import unchanging, work_version
from daskload.jobs.sort import job as sorting
from daskload.jobs.sort.interface import Sort, Units
from daskload.jobs.sort.plan import Sizes
from daskload.runtime.probe import build
from daskload.runtime.receipts import surviving_part
from daskload.runtime.runner import Runner, running
from daskload.segments.order import RowOrder
from daskload.segments.recoding import Recoding
from daskload.segments.stored.destination import Run, writing
from daskload.segments.stored.manifest import Manifest, Part
from daskload.segments.stored.segment import StoredSegment
from daskload.segments.stored.writer import write_categories, write_part, write_side_file
from daskload.support.arrays import Array
from daskload.table.rows import Rows


def convert(
    request: Request, *, overwrite: bool, scheduler: Any, progress: bool | None
) -> StoredSegment:
    folder = request.folder
    first, *others = (each["name"] for each in request.origin["sources"])
    places = {
        "source": first + f" and {len(others):,} more" * bool(others),
        "destination": str(folder),
    }
    refuse_new_dataset(folder, [f for input in request.sources.inputs for f in input.table_folders])
    with (
        running(
            scheduler, f"convert {places['source']} to {folder}", progress=progress, **places
        ) as runner,
        writing(
            folder, request.scratch, overwrite=overwrite, on_cluster=runner.backend.is_cluster
        ) as destination,
        runner.stopping(destination.stop),
    ):
        manifest = destination.finished(request.origin)
        runner.job.is_already_done = manifest is not None
        if manifest is None:
            sizes = choose_sizes(request, runner)
            version = work_version(request.origin, request.sources.inputs, overwrite=overwrite)
            run = destination.start([build(), version, asdict(sizes)])
            runner.backend.probe(
                [
                    ("a source", file.location)
                    for input in request.sources.inputs
                    for file in input.files
                ]
                + [("the destination", run.claim.file), ("scratch", run.scratch / "run-id")]
            )
            manifest = destination.commit(_sort_into_parts(request, sizes, run, runner))
            runner.job.rows_written = manifest.n_rows
    return StoredSegment(folder, manifest)


def choose_sizes(request: Request, runner: Runner) -> Sizes:
    n_bytes = sum(input.n_bytes for input in request.sources.inputs)
    memory = runner.backend.thread_memory()
    return Sizes.choose(
        n_bytes, memory, request.range_bytes, request.part_bytes, request.row_group_bytes
    )


def plan_sort(request: Request, stack: Stack, sizes: Sizes) -> Sort:
    target = _NewParts(stack.n_rows, request.order, request.row_group_bytes)
    return Sort(stack.name, stack.shapes, target, sizes)


@dataclass(frozen=True, slots=True)
class _NewParts:
    """The sort's target: every position holds a row, and a task cuts its own row groups."""

    n_positions: int
    order: RowOrder
    row_group_bytes: int
    recoding: Recoding | None = None
    unit_bits = 0

    def positions(self, source_rows: Array) -> Array:
        return self.order.positions(source_rows, self.n_positions)

    def rows_at(self, positions: range) -> tuple[Array, None]:
        everywhere = np.arange(positions.start, positions.stop)
        return self.order.source_rows(everywhere, self.n_positions), None

    def write(
        self, sort: Sort, run: Run, number: int, positions: range, rows: Rows, units: Units
    ) -> Part:
        if self.recoding is not None:
            rows = self.recoding.apply(rows).only(self.recoding.schema.names)
        return write_part(
            run, number, map(rows.slice, units()), sort.categories, self.row_group_bytes
        )

    from_json = staticmethod(surviving_part)


def _sort_into_parts(request: Request, sizes: Sizes, run: Run, runner: Runner) -> Manifest:
    like = request.sources.like
    with unchanging(request.sources.inputs):
        stack = open_stack(request.sources, sizes.range_bytes, runner)
        sort = plan_sort(request, stack, sizes)
        require_room(request, stack)
        sources = [placed.source for placed in stack.sources]
        if like is not None:
            recoding_for(
                like, stack, sorting.schema_found(sort, [])
            )  # it may refuse, before any work
            log_unseen_values(like, stack.name, sources, runner)
        sort = replace(sort, categories=find_categories(sources, stack.known_categories, runner))
        parsed = sorting.parse(sort, stack.sources, run, runner)
    schema, side_files = sorting.schema_found(sort, parsed), stack.side_files
    refuse_labels_all_zero(request.sources, stack, schema)
    if like is not None:
        recoding = recoding_for(like, stack, schema)
        recoding.log()
        schema, side_files = recoding.schema, side_files_like(like, recoding, side_files)
        target = _NewParts(stack.n_rows, request.order, request.row_group_bytes, recoding)
        sort = replace(sort, target=target)
    _, parts = sorting.assemble(sort, parsed, run, runner)
    return Manifest(
        id=run.id,
        n_source_rows=stack.n_rows,
        n_rows=stack.n_rows,
        schema=schema,
        order=request.order,
        origin=request.origin | {"recipe": stack.recipe},
        parts=parts,
        side_files={s: write_side_file(run, s, content) for s, content in side_files.items()}
        | write_categories(run, sort.categories),
    )
