"""The conversion job: open the sources, sort their rows into parts, commit."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from daskload.core.arrays import Array
from daskload.core.bijection import RowOrder
from daskload.core.builtin_fields import FEATURES
from daskload.core.rows import Rows
from daskload.core.schema import MatrixType
from daskload.core.version import build
from daskload.dataset.recoding import Recoding
from daskload.formats.source import Shape
from daskload.jobs.categories import find_categories
from daskload.jobs.convert.like import log_unseen_values, recoding_for, side_files_like
from daskload.jobs.convert.request import ConvertRequest
from daskload.jobs.convert.stack import Stack, open_stack, refuse_labels_all_zero, require_room
from daskload.jobs.destinations import refuse_new_dataset
from daskload.jobs.inputs import unchanging, work_version
from daskload.jobs.runner.receipts import surviving_part
from daskload.jobs.runner.runner import Runner, running
from daskload.jobs.sort import job as sorting
from daskload.jobs.sort.interface import Sort, Units
from daskload.jobs.sort.plan import ROW_BYTES, TASK_MEMORY_FACTOR, Grid, Sizes
from daskload.storage.destination import Run, scratch_root, writing
from daskload.storage.manifest import Manifest, Part
from daskload.storage.stored_segment import StoredSegment
from daskload.storage.writer import write_categories, write_part, write_side_file


def convert(
    request: ConvertRequest, *, overwrite: bool, scheduler: Any, progress: bool | None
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


def choose_sizes(request: ConvertRequest, runner: Runner) -> Sizes:
    n_bytes = sum(input.n_bytes for input in request.sources.inputs)
    memory = runner.backend.thread_memory()
    return Sizes.choose(
        n_bytes, memory, request.range_bytes, request.part_bytes, request.row_group_bytes
    )


def plan_sort(request: ConvertRequest, stack: Stack, sizes: Sizes) -> Sort:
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


def _sort_into_parts(request: ConvertRequest, sizes: Sizes, run: Run, runner: Runner) -> Manifest:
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


# What a conversion would take, from the sources' headers. It writes nothing.

_TEXT_BYTES_PER_ENTRY = 12  # for formats that do not declare their entries


class Estimate(NamedTuple):
    n_rows: int
    n_entries: int
    parse_tasks: int
    partition_tasks: int
    assemble_tasks: int
    scratch: str
    scratch_bytes: int
    output_bytes: int
    task_memory_bytes: int


def estimate(request: ConvertRequest, scheduler: Any, progress: bool | None) -> Estimate:
    source = request.origin["sources"][0]["name"]
    with running(
        scheduler, f"plan the conversion of {source}", progress=progress, source=source
    ) as runner:
        sizes = choose_sizes(request, runner)
        stack = open_stack(request.sources, sizes.range_bytes, runner)
    types = plan_sort(request, stack, sizes).record_types
    n_entries = spill_bytes = file_bytes = output_bytes = 0
    for source, _, names in stack.sources:
        name, n_declared = names[FEATURES], source.n_entries
        shape = stack.shapes[name]
        assert isinstance(shape, Shape)
        n_guessed = sum(piece.n_bytes for piece in source.pieces) // _TEXT_BYTES_PER_ENTRY
        n_entries += (n := n_guessed if n_declared is None else n_declared)
        spill_bytes += n * types[name].budget_bytes
        file_bytes += n * types[name].dtype.itemsize
        output_bytes += MatrixType(shape.n_columns or 0, shape.dtype, shape.has_values).n_bytes(
            0, n
        )
    for type in types.values():
        if type.payload_bytes:  # a text is taken to be short
            spill_bytes += stack.n_rows * type.budget_bytes
            file_bytes += stack.n_rows * type.dtype.itemsize
            output_bytes += stack.n_rows * type.payload_bytes
    n_passes, n_parts = passes_and_parts(stack.n_rows, spill_bytes, sizes)
    return Estimate(
        n_rows=stack.n_rows,
        n_entries=n_entries,
        parse_tasks=sum(len(placed.source.pieces) for placed in stack.sources),
        partition_tasks=n_passes * -(-spill_bytes // sizes.spill_bytes),
        assemble_tasks=n_parts,
        scratch=str(scratch_root(request.folder, request.scratch, runner.backend.is_cluster)),
        scratch_bytes=(1 + n_passes) * file_bytes,
        output_bytes=output_bytes + 8 * stack.n_rows,
        task_memory_bytes=TASK_MEMORY_FACTOR * sizes.part_bytes,
    )


def passes_and_parts(n_rows: int, spill_bytes: int, sizes: Sizes) -> tuple[int, int]:
    """The partition passes and the parts, were all rows equally long."""
    if n_rows == 0:
        return 0, 0
    row_bytes, n_passes = spill_bytes / n_rows + ROW_BYTES, 0
    bucket_rows = 1 << Grid.over(range(n_rows), sizes.fan_out).shift
    while bucket_rows > 1 and bucket_rows * row_bytes > sizes.part_bytes:
        bucket_rows, n_passes = (
            1 << Grid.over(range(bucket_rows), sizes.fan_out).shift,
            n_passes + 1,
        )
    part_rows = max(int(sizes.part_bytes / row_bytes) // bucket_rows, 1) * bucket_rows
    return n_passes, -(-n_rows // part_rows)
