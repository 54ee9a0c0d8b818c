"""The conversion job: parse, split any bucket that is too large, assemble, commit."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import count, islice
from typing import Any

from daskload.support.errors import InputError
from daskload.table.rows import MatrixType
from daskload.sources.interface import FEATURES, LABELS, NAMES, Awaiting, Piece, Tally
from daskload.sources.text.files import TextRange
from daskload.jobs.sort.assemble import Assemble, Target
from daskload.jobs.sort.parse import Parse, Parsed, Partition
from daskload.jobs.sort.plan import Buckets, Grid, Sizes, SpillIndex
from daskload.runtime.probe import build
from daskload.runtime.receipts import ResumableTask, surviving_part
from daskload.jobs.convert.request import Request
from daskload.runtime.runner import Runner, Task, running
from daskload.jobs.sort.spill import Spiller
from daskload.jobs.convert.stack import Placed, Stack, open_stack, require_room
from daskload.segments.stored.destination import Run, writing
from daskload.segments.stored.manifest import Manifest, Part, Schema
from daskload.segments.stored.segment import StoredSegment
from daskload.segments.stored.writer import write_side_file


def convert(request: Request, *, overwrite: bool, scheduler: Any, progress: bool | None) -> StoredSegment:
    folder = request.folder
    title = f"convert {request.origin['sources'][0]['name']} to {folder}"
    with (
        running(scheduler, title, progress=progress) as runner,
        writing(
            folder, request.scratch, overwrite=overwrite, on_cluster=runner.backend.is_cluster
        ) as destination,
        runner.stopping(destination.stop),
    ):
        manifest = destination.finished(request.origin)
        if manifest is None:
            sizes = choose_sizes(request, runner)
            version = request.work_version(overwrite=overwrite)
            run = destination.start([build(), version, asdict(sizes)])
            runner.backend.probe(
                [("a source", file.location) for input in request.inputs for file in input.files]
                + [("the destination", run.claim.file), ("scratch", run.scratch / "run-id")]
            )
            manifest = _sort_into_parts(request, sizes, run, runner)
            destination.commit(manifest)
    return StoredSegment(folder, manifest)


def choose_sizes(request: Request, runner: Runner) -> Sizes:
    n_bytes = sum(input.n_bytes for input in request.inputs)
    memory = runner.backend.thread_memory()
    return Sizes.choose(n_bytes, memory, request.range_bytes, request.part_bytes)


def open_sources(request: Request, sizes: Sizes, runner: Runner) -> Stack:
    def counting_pass(
        work: Callable[[TextRange], Tally], ranges: Sequence[TextRange]
    ) -> list[Tally]:
        return runner.run("count", [Task(partial(work, text), text.n_bytes) for text in ranges])

    return open_stack(request, sizes.range_bytes, counting_pass)


def _sort_into_parts(request: Request, sizes: Sizes, run: Run, runner: Runner) -> Manifest:
    with _unchanging(request):
        stack = open_sources(request, sizes, runner)
        require_room(request, stack)
        grid = Grid.over(range(stack.n_rows), sizes.fan_out)
        spiller = Spiller(run, sizes, stack.record_types(grid.shift))
        parsed = _parse(request, stack, grid, spiller, runner)
    spills = [spill for result in parsed for spill in result.spills]
    runs = _split_to_fit(Buckets.of(grid, spills, spiller.types), spiller, runner)
    first = stack.sources[0].source
    types = _matrix_types(stack, parsed, request.features.options.dtype)
    target = Target(
        source_name=first.name + " and the rest" * (len(stack.sources) > 1),
        n_rows=stack.n_rows,
        order=request.order,
        types=types,
        whole_roles=frozenset(role for role, shape in stack.shapes.items() if shape.is_whole),
        row_group_bytes=request.row_group_bytes,
    )
    parts = _assemble(runs, target, spiller, runner)
    if LABELS in types and types[LABELS].n_columns == 1:
        _warn_of_one_label(stack, parts)
    return Manifest(
        id=run.id,
        n_source_rows=stack.n_rows,
        n_rows=stack.n_rows,
        schema=Schema(types[FEATURES], types.get(LABELS), has_row_names=NAMES in types),
        order=request.order,
        origin=request.origin,
        parts=parts,
        side_files={s: write_side_file(run, s, content) for s, content in first.side_files.items()},
    )


def _warn_of_one_label(stack: Stack, parts: list[Part]) -> None:
    """A column of 0 and 1 is read as ids, which shows when it has no 1."""
    sources = [
        (p.source, m) for p in stack.sources for m, role in p.roles.items() if role == LABELS
    ]
    are_ids = all(source.matrices[matrix].n_columns is None for source, matrix in sources)
    n_entries = sum(group.n_label_entries for part in parts for group in part.row_groups)
    if are_ids and not stack.shapes[LABELS].has_values and n_entries == stack.n_rows:
        warnings.warn(
            f"The labels in {sources[0][0].name} are all alike. They are read as ids, so every "
            "row has label 0, the only one. If 0 means no and 1 means yes, pass n_labels=2 and "
            "train on label 1; or give the labels as a matrix of one column, as y[:, None] is.",
            stacklevel=5,
        )


@contextmanager
def _unchanging(request: Request) -> Iterator[None]:
    """A source that changed explains any fault found in it, and spoils even a clean read."""
    try:
        yield
    except InputError:
        for input in request.inputs:
            input.check_unchanged()
        raise
    for input in request.inputs:
        input.check_unchanged()


def _parse(
    request: Request, stack: Stack, grid: Grid, spiller: Spiller, runner: Runner
) -> list[Parsed]:
    names = (f"parse-{number}" for number in count())

    def task(placed: Placed, piece: Piece | Awaiting, rows_per_byte: float) -> Task[Parsed]:
        needs = piece.block if isinstance(piece, Awaiting) else None
        work = Parse(
            name=next(names),
            source_name=placed.source.name,
            piece=piece._replace(block=None) if isinstance(piece, Awaiting) else piece,
            first_row=placed.first_row,
            roles=placed.roles,
            dtype=request.features.options.dtype,
            order=request.order,
            grid=grid,
            spiller=spiller,
        )
        once = ResumableTask(spiller.run, work.name, work, Parsed.from_json)
        return Task(once, piece.n_bytes, piece.n_bytes * rows_per_byte, needs)

    pieces = [(placed, piece) for placed in stack.sources for piece in placed.source.pieces]
    rows_per_byte = stack.n_rows / max(sum(piece.n_bytes for _, piece in pieces), 1)
    parsed = runner.run("parse", [task(placed, piece, rows_per_byte) for placed, piece in pieces])
    results = iter(parsed)
    for source in (placed.source for placed in stack.sources):
        own = islice(results, len(source.pieces))
        tally = sum((Counter(result.tally) for result in own), Counter[str]())
        if source.check:
            source.check(tally)
    return parsed


def _split_to_fit(buckets: Buckets, spiller: Spiller, runner: Runner) -> list[Buckets]:
    """Cut into runs that each fit a task, with a further pass over any bucket that does not."""
    sizes, names = spiller.sizes, (f"partition-{number}" for number in count())
    runs = buckets.cut(sizes.part_bytes)
    while large := [run for run in runs if run.needs_splitting(sizes.part_bytes)]:
        assert all(len(run.edges) == 2 for run in large)  # keys mean nothing outside their bucket
        grids = [Grid.over(run.positions, sizes.fan_out) for run in large]
        works = [
            Partition(next(names), role, share, grid, spiller)
            for run, grid in zip(large, grids, strict=True)
            for role, slices in run.slices.items()
            for share in slices.split(sizes.spill_bytes)
        ]
        tasks = [
            Task(ResumableTask(spiller.run, w.name, w, SpillIndex._make), w.slices.n_bytes) for w in works
        ]
        spills: dict[Grid, list[SpillIndex]] = {grid: [] for grid in grids}
        for work, spill in zip(works, runner.run("partition", tasks), strict=True):
            spills[work.grid].append(spill)
        runs = [run for run in runs if not run.needs_splitting(sizes.part_bytes)]
        for grid in grids:
            runs += Buckets.of(grid, spills[grid], spiller.types).cut(sizes.part_bytes)
    return sorted(runs, key=lambda run: run.positions.start)


def _matrix_types(stack: Stack, parsed: list[Parsed], dtype: str) -> dict[str, MatrixType]:
    types = {}
    for role, shape in stack.shapes.items():
        seen = max((result.n_columns.get(role, 0) for result in parsed), default=0)
        own_dtype = {FEATURES: dtype, LABELS: "float32", NAMES: "int64"}[role]
        types[role] = MatrixType(max(shape.n_columns or 0, seen), own_dtype, shape.has_values)
    if LABELS in types:
        has_weights = any(result.has_label_weights for result in parsed)
        types[LABELS] = replace(types[LABELS], has_values=has_weights)
    return types


def _assemble(runs: list[Buckets], target: Target, spiller: Spiller, runner: Runner) -> list[Part]:
    tasks = []
    for number, buckets in enumerate(runs):
        work = Assemble(number, buckets, target, spiller)
        once = ResumableTask(spiller.run, f"assemble-{number}", work, partial(surviving_part, spiller.run))
        tasks.append(Task(once, buckets.n_bytes, len(buckets.positions)))
    return runner.run("assemble", tasks)
