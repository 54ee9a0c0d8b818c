"""What a conversion would take, from the sources' headers. It writes nothing."""

from typing import Any, NamedTuple

from daskload.jobs.convert.job import choose_sizes, plan_sort
from daskload.jobs.convert.request import Request
from daskload.jobs.convert.stack import open_stack
from daskload.jobs.sort.plan import ROW_BYTES, TASK_MEMORY_FACTOR, Grid, Sizes
from daskload.runtime.runner import running
from daskload.segments.builtin import FEATURES
from daskload.segments.stored.destination import scratch_root
from daskload.sources.interface import Shape
from daskload.table.schema import MatrixType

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


def estimate(request: Request, scheduler: Any, progress: bool | None) -> Estimate:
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
