"""Runs the sort's stages: parse, partition any bucket that is too large, and assemble."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, islice
from typing import Any

from daskload.core.schema import FieldType, MatrixType, Schema
from daskload.formats.source import Awaiting, Piece, Shape
from daskload.jobs.runner.receipts import ResumableTask
from daskload.jobs.runner.runner import Runner, Task
from daskload.jobs.sort.assemble import Assemble
from daskload.jobs.sort.interface import Placed, Sort
from daskload.jobs.sort.parse import Parse, Parsed, Partition
from daskload.jobs.sort.plan import Buckets, Grid, SpillIndex
from daskload.storage.destination import Run


def parse(
    sort: Sort, sources: Sequence[Placed], run: Run, runner: Runner, n_rows: int | None = None
) -> list[Parsed]:
    """Read every piece of the sources into spills, grouped by bucket.

    `n_rows` is what progress counts up to, where the sources' places do not show it.
    """
    names = (f"parse-{number}" for number in count())
    pieces = [(placed, piece) for placed in sources for piece in placed.source.pieces]
    if n_rows is None:
        n_rows = max((placed.first_row + placed.source.n_rows for placed in sources), default=0)
    rows_per_byte = n_rows / max(sum(piece.n_bytes for _, piece in pieces), 1)

    def task(placed: Placed, piece: Piece | Awaiting) -> Task[Parsed]:
        needs = piece.block if isinstance(piece, Awaiting) else None
        piece = piece._replace(block=None) if isinstance(piece, Awaiting) else piece
        work = Parse(
            next(names), placed.source.name, piece, placed.first_row, placed.names, sort, run
        )
        resumable = ResumableTask(run, work.name, work, Parsed.from_json)
        return Task(resumable, piece.n_bytes, piece.n_bytes * rows_per_byte, needs)

    parsed = runner.run("parse", [task(placed, piece) for placed, piece in pieces])
    results = iter(parsed)
    for source in (placed.source for placed in sources):
        tallies = (Counter(result.tally) for result in islice(results, len(source.pieces)))
        tally = sum(tallies, Counter[str]())
        if source.check:
            source.check(tally)
    return parsed


def assemble(
    sort: Sort,
    parsed: list[Parsed],
    run: Run,
    runner: Runner,
    count_rows: Callable[[range], int] = len,
    check: Callable[[Buckets], None] | None = None,
) -> tuple[Schema, list[Any]]:
    """Sort the spills' records into rows, and have the target write them as parts.

    `count_rows` counts the rows at some positions, for a target in which not all hold one.
    `check` sees each part before any is assembled, and may refuse it.
    """
    spills = [spill for result in parsed for spill in result.spills]
    schema = schema_found(sort, parsed)
    tasks = []
    parts = [
        part for part in _split_to_fit(sort, spills, run, runner) if count_rows(part.positions)
    ]
    for number, buckets in enumerate(parts):
        if check is not None:
            check(buckets)
        work = Assemble(number, buckets, schema, sort, run)
        resumable = ResumableTask(
            run, f"assemble-{number}", work, partial(sort.target.from_json, run)
        )
        tasks.append(Task(resumable, buckets.n_bytes, count_rows(buckets.positions)))
    return schema, runner.run("assemble", tasks)


def schema_found(sort: Sort, parsed: list[Parsed]) -> Schema:
    """Give the fields' types, with the widths that parsing has shown."""
    return Schema.of(
        (name, _type_found(name, shape, parsed)) for name, shape in sort.shapes.items()
    )


def _type_found(name: str, shape: Shape | FieldType, parsed: list[Parsed]) -> FieldType:
    if isinstance(shape, FieldType):
        return shape
    seen = max((result.n_columns.get(name, 0) for result in parsed), default=0)
    is_weighted = any(name in result.weighted for result in parsed)
    has_values = is_weighted if shape.is_indicator else shape.has_values
    return MatrixType(
        max(shape.n_columns or 0, seen), shape.dtype, has_values, shape.names_checksum
    )


def _split_to_fit(sort: Sort, spills: list[SpillIndex], run: Run, runner: Runner) -> list[Buckets]:
    """Group buckets into parts that each fit a task, with further passes over any too large."""
    sizes = sort.sizes
    names = (f"partition-{number}" for number in count())

    def parts_of(grid: Grid, its_spills: list[SpillIndex]) -> list[Buckets]:
        return Buckets.of(grid, its_spills, sort.record_types).cut(sizes, sort.target.n_positions)

    def is_too_large(part: Buckets) -> bool:
        return part.n_bytes > sizes.part_bytes and len(part.positions) > 1 << sort.unit_bits(
            part.positions
        )

    parts = parts_of(sort.grid(), spills)
    while large := list(filter(is_too_large, parts)):
        assert all(len(part.edges) == 2 for part in large)  # keys mean nothing outside a bucket
        grids = [sort.grid(part.positions) for part in large]
        works = [
            Partition(next(names), fields, some, grid, run)
            for part, grid in zip(large, grids, strict=True)
            for fields, slices in part.slices.items()
            for some in slices.split(sizes.spill_bytes)
        ]
        tasks = [
            Task(ResumableTask(run, w.name, w, SpillIndex._make), w.slices.n_bytes) for w in works
        ]
        finer: dict[Grid, list[SpillIndex]] = {grid: [] for grid in grids}
        for work, spill in zip(works, runner.run("partition", tasks), strict=True):
            finer[work.grid].append(spill)
        parts = [part for part in parts if not is_too_large(part)]
        for grid in grids:
            parts += parts_of(grid, finer[grid])
    return sorted(parts, key=lambda part: part.positions.start)
