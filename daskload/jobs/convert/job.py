"""Runs a conversion: opens the sources, sorts their rows into parts, and commits them.

`estimate` plans the same work for a dry run.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from daskload.core.builtin_fields import FEATURES
from daskload.core.schema import MatrixType
from daskload.dataset.recoding import Recoding
from daskload.formats.source import Shape
from daskload.jobs.categories import find_categories
from daskload.jobs.convert.groups import groups_in, with_every_key, with_sizes
from daskload.jobs.convert.like import log_unseen_values, recoding_for, side_files_like
from daskload.jobs.convert.options import ConvertOptions
from daskload.jobs.convert.parts import NewParts
from daskload.jobs.convert.sources import Sources
from daskload.jobs.convert.stack import Stack, open_stack, refuse_labels_all_zero, require_room
from daskload.jobs.convert.vocabularies import with_vocabularies
from daskload.jobs.destinations import check_destination
from daskload.jobs.groups.slots import (
    TaskOrder,
    assemble,
    in_slots,
    order_of,
    with_order,
)
from daskload.jobs.inputs import files_to_probe, unchanging, work_version
from daskload.jobs.log.job import sort_into_rows
from daskload.jobs.log.request import LogRequest
from daskload.jobs.runner.progress import first_and_more
from daskload.jobs.runner.runner import Runner, running
from daskload.jobs.runner.shared import SharedLists
from daskload.jobs.sort import job as sorting
from daskload.jobs.sort.interface import Sort
from daskload.jobs.sort.plan import ROW_BYTES, TASK_MEMORY_FACTOR, Grid, Sizes
from daskload.jobs.vocabulary.job import log_unseen_tokens, with_categories
from daskload.jobs.writing import claiming
from daskload.storage.destination import Run, scratch_root
from daskload.storage.location import Location, Url
from daskload.storage.manifest import Manifest, Origin
from daskload.storage.stored_segment import StoredSegment
from daskload.storage.writer import write_categories, write_side_file, write_string_list

_TEXT_BYTES_PER_ENTRY = 12  # for formats that do not declare their entries


def convert(source: Any, dest: Url, options: ConvertOptions) -> StoredSegment:
    folder = Location.parse(dest, options.storage_options)
    sources = Sources.find(source, options, folder)
    origin = _origin(sources)
    scratch = options.scratch_folder
    table_folders = [each for input in sources.inputs for each in input.table_folders]
    check_destination(folder, table_folders, for_dataset=True)
    name = first_and_more(origin["sources"][0]["name"], len(origin["sources"]))
    with (
        running(
            options.scheduler,
            f"convert {name} to {folder}",
            progress=options.progress,
            source=name,
            destination=str(folder),
        ) as runner,
        claiming(runner, folder, scratch, overwrite=options.overwrite) as output,
    ):
        manifest = output.finished(origin)
        if manifest is None:
            sizes = _choose_sizes(sources, runner)
            version = work_version(origin, sources.inputs, overwrite=options.overwrite)
            run = output.start(version, sizes, files_to_probe(sources.inputs))
            sort = _sort_into_parts if sources.options.rows is None else sort_into_rows
            manifest = output.commit(sort(sources, origin, sizes, run, runner))
    return StoredSegment(folder, manifest)


def _origin(sources: Sources) -> Origin:
    """Describe what the dataset is made from, so that a rerun can tell whether it is done."""
    options = sources.options
    chosen = sources.chosen | {"shuffle": options.shuffle}
    if options.shuffle:
        chosen["seed"] = options.seed
    if options.row_group_bytes:
        chosen["row_group_bytes"] = options.row_group_bytes
    fingerprints = [each for input in sources.inputs for each in input.fingerprints()]
    return {"sources": fingerprints, "options": chosen}


def _choose_sizes(sources: Sources, runner: Runner) -> Sizes:
    options = sources.options
    n_bytes = sum(input.n_bytes for input in sources.inputs)
    memory = runner.backend.thread_memory()
    return Sizes.choose(
        n_bytes, memory, options.range_bytes, options.part_bytes, options.stored_group_bytes
    )


def _sort_into_parts(
    sources: Sources, origin: Origin, sizes: Sizes, run: Run, runner: Runner
) -> Manifest:
    options, like = sources.options, sources.like
    with unchanging(sources.inputs):
        stack = open_stack(sources, sizes.range_bytes, runner, run)
        stack = with_sizes(sources, stack)
        require_room(sources, stack, run.folder)
        groups = groups_in(sources, stack, sizes.range_bytes, runner)
        stack = with_every_key(sources, stack, groups)
        stack, vocabularies = with_vocabularies(stack, like, sizes, run, runner)
        order = order_of(groups, options.order, run)
        sort = _plan_sort(options, stack, sizes, order)
        opened = [placed.source for placed in stack.sources]
        if like is not None:
            # It may refuse, and had better do so before any work.
            recoding_for(
                like, stack, with_categories(sorting.schema_found(sort, []), vocabularies.fields)
            )
            known = {n: stack.known_categories.get(n, own) for n, own in like.categories.items()}
            log_unseen_values(replace(like, categories=known), stack.name, opened, runner, run)
        categories = find_categories(opened, stack.known_categories, runner)
        sort = replace(sort, categories=SharedLists(categories, run))
        parsed = sorting.parse(sort, stack.sources, run, runner)
    log_unseen_tokens(stack.name, [each.tally for each in parsed])
    schema = with_categories(sorting.schema_found(sort, parsed), vocabularies.fields)
    side_files = stack.side_files
    refuse_labels_all_zero(sources, stack, schema)
    if like is not None:
        recoding = recoding_for(like, stack, schema)
        recoding.log()
        schema = recoding.schema
        side_files = side_files_like(like, recoding, side_files)
        sort = replace(
            _plan_sort(options, stack, sizes, order, recoding), categories=sort.categories
        )
    _, parts = assemble(sort, parsed, groups, run, runner)
    written = {s: write_side_file(run, s, content) for s, content in side_files.items()}
    if FEATURES in vocabularies.found:
        batches = vocabularies.found[FEATURES].batches()
        written["feature_names"] = write_string_list(run, "feature_names", batches)
    manifest = Manifest(
        id=run.id,
        n_source_rows=stack.n_rows,
        n_rows=stack.n_rows,
        schema=schema,
        order=options.order,
        origin=origin | {"recipe": stack.recipe},
        parts=parts,
        side_files=written
        | write_categories(run, {**sort.categories, **vocabularies.categories()}),
    )
    return with_order(manifest, order, run)


def _plan_sort(
    options: ConvertOptions,
    stack: Stack,
    sizes: Sizes,
    order: TaskOrder,
    recoding: Recoding | None = None,
) -> Sort:
    target = NewParts(stack.n_rows, order, options.stored_group_bytes, recoding)
    return in_slots(Sort(stack.name, stack.shapes, target, sizes), order)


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


def estimate(source: Any, dest: Url, options: ConvertOptions) -> Estimate:
    """Work out what a conversion would take, from the sources' headers. Nothing is written."""
    folder = Location.parse(dest, options.storage_options)
    sources = Sources.find(source, options, folder)
    scratch = options.scratch_folder
    first = sources.features.fingerprints()[0]["name"]
    title = f"plan the conversion of {first}"
    with running(options.scheduler, title, progress=options.progress, source=first) as runner:
        sizes = _choose_sizes(sources, runner)
        if sources.options.rows is not None:  # its keys are not known, so each line counts as a row
            sources = LogRequest.of(sources).lines
        stack = open_stack(sources, sizes.range_bytes, runner)
    stack = with_sizes(sources, stack)
    types = _plan_sort(options, stack, sizes, options.order).record_types
    n_entries = spill_bytes = file_bytes = output_bytes = 0
    for opened, _, names in stack.sources:
        name = names.get(FEATURES)
        if name is None:  # a field of sizes
            continue
        shape = stack.shapes[name]
        assert isinstance(shape, Shape)
        n_own = opened.n_entries
        if n_own is None:
            pieces = opened.pieces
            if not pieces and opened.table is not None:  # it has only a vocabulary to read
                pieces = opened.table.pieces({}, sizes.range_bytes)
            n_own = sum(piece.n_bytes for piece in pieces) // _TEXT_BYTES_PER_ENTRY
        n_entries += n_own
        spill_bytes += n_own * types[name].budget_bytes
        file_bytes += n_own * types[name].dtype.itemsize
        stored = MatrixType(shape.n_columns or 0, shape.dtype, shape.has_values)
        output_bytes += stored.n_bytes(0, n_own)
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
        scratch=str(scratch_root(folder, scratch, runner.backend.is_cluster)),
        scratch_bytes=(1 + n_passes) * file_bytes,
        output_bytes=output_bytes + 8 * stack.n_rows,
        task_memory_bytes=TASK_MEMORY_FACTOR * sizes.part_bytes,
    )


def passes_and_parts(n_rows: int, spill_bytes: int, sizes: Sizes) -> tuple[int, int]:
    """Count the partition passes and the parts, as if all rows were equally long."""
    if n_rows == 0:
        return 0, 0
    row_bytes = spill_bytes / n_rows + ROW_BYTES
    n_passes = 0
    bucket_rows = 1 << Grid.over(range(n_rows), sizes.fan_out).shift
    while bucket_rows > 1 and bucket_rows * row_bytes > sizes.part_bytes:
        bucket_rows = 1 << Grid.over(range(bucket_rows), sizes.fan_out).shift
        n_passes += 1
    part_rows = max(int(sizes.part_bytes / row_bytes) // bucket_rows, 1) * bucket_rows
    return n_passes, -(-n_rows // part_rows)
