"""The job: fit any steps, then write the rows in one pass, or through the sort."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from daskload.core.arrays import MIB
from daskload.core.bijection import RowOrder
from daskload.core.digests import checksum
from daskload.core.version import build
from daskload.dataset.common_schema import with_every_field
from daskload.dataset.concatenation import Concatenation
from daskload.dataset.view import View, ViewPiece
from daskload.jobs.destinations import refuse_joining_the_source, refuse_losses, refuse_new_dataset
from daskload.jobs.runner.receipts import ResumableTask
from daskload.jobs.runner.runner import Runner, Task, running
from daskload.jobs.sort.plan import Sizes
from daskload.jobs.stats import fit_steps
from daskload.jobs.transform.parts import PartWriter, Written, manifest_of, write_sorted
from daskload.steps.base import Function, Step
from daskload.steps.checks import fitted_categories, refuse_repeating, without_inputs
from daskload.steps.serialization import identity
from daskload.storage.destination import Run, writing
from daskload.storage.location import Location
from daskload.storage.manifest import Origin, unknown_version, with_places
from daskload.storage.segment import Member
from daskload.storage.stored_segment import StoredSegment
from daskload.storage.writer import MAX_ROW_GROUP_BYTES, ROW_GROUP_BYTES

_PART_BYTES = 32 * MIB


@dataclass(frozen=True, slots=True)
class CopyRequest:
    view: View
    folder: Location
    steps: list[Step] | None  # None for `save`, which keeps the record of the view's own
    order: RowOrder | None  # None keeps the stored order
    scratch: Location | None = None
    part_bytes: int | None = None
    row_group_bytes: int | None = None
    is_for_keeping: bool = True  # so it must also have the fields that only some members have

    def origin(self) -> Origin:
        whole, options = self.view.segment, dict[str, Any](view=self.view.id)
        if self.steps is not None:
            digest = checksum(list(map(identity, self.steps)))
            options["steps"] = f"{', '.join(map(repr, self.steps)):.300} ({digest:08x})"
        elif self.order is not None:
            options |= {"shuffle": self.order.seed is not None, "seed": self.order.seed}
            options |= {"row_group_bytes": self.row_group_bytes} if self.row_group_bytes else {}
        sources: list[dict[str, Any]] = [
            {
                "role": "dataset",
                "name": member.segment.name,
                "n_bytes": member.segment.n_file_bytes,
                "version": f"{member.segment.id}-{member.id}"
                + member.segment.version_of(member.segment.schema.names),
            }
            for _, member in self.view.members
        ]
        if whole.manifest is None:  # its id also tells any categories that were fixed
            sources[-1]["version"] += f" in {whole.id}"
        if any(isinstance(step, Function) for step in self.steps or ()):
            sources[0]["version"] = unknown_version()
        return {"sources": sources, "options": options}


def write(
    request: CopyRequest, *, overwrite: bool, scheduler: Any, progress: bool | None
) -> tuple[StoredSegment, list[Step] | None]:
    """Also returns the fitted steps, if there are any and the work was not found done."""
    view, folder, origin, fitted = request.view, request.folder, request.origin(), None
    title = f"{'save' if request.steps is None else 'transform'} {view.name} to {folder}"
    title += f" with {', '.join(map(repr, request.steps)):.300}" if request.steps else ""
    ends = {"source": view.segment.name, "destination": str(folder)}
    refuse_joining_the_source(view, folder)
    refuse_new_dataset(folder, view.segment.folders)
    with running(scheduler, title, progress=progress, **ends) as runner:
        # Without the sort, scratch holds only receipts, so it can always go with the dataset.
        is_shared = runner.backend.is_cluster or request.order is None
        with (
            writing(folder, request.scratch, overwrite=overwrite, on_cluster=is_shared) as dest,
            runner.stopping(dest.stop),
        ):
            refuse_losses(view, folder, overwrite=overwrite)
            manifest = dest.finished(origin)
            runner.job.is_already_done = manifest is not None
            if manifest is None:
                if request.is_for_keeping:
                    view = View(with_every_field(view.segment), view.row_set)
                sizes = _sizes(request, runner.backend.thread_memory())
                run = dest.start([build(), with_places(origin), asdict(sizes)])
                places = [("the destination", run.claim.file), ("scratch", run.scratch / "run-id")]
                runner.backend.probe([*view.landmarks, *places])
                if request.steps is not None:
                    view = _ready_for(request.steps, view)
                    fitted = fit_steps(request.steps, view, runner)
                writer = _writer(request, without_inputs(fitted or []))
                write_parts = _write_in_order if request.order is None else write_sorted
                written = write_parts(view, writer, sizes, run, runner)
                manifest = dest.commit(manifest_of(view, fitted, writer, written, origin, run))
                runner.job.rows_read, runner.job.rows_written = view.n_rows, manifest.n_rows
    return StoredSegment(folder, manifest), fitted


def _ready_for(steps: list[Step], view: View) -> View:
    """A copy can give its categories the codes that the steps were fitted with, and lose none."""
    segment = view.segment
    meaning = segment.meaning(segment.schema.names)
    refuse_repeating(steps, meaning)
    if categories := fitted_categories(steps, meaning):
        segment = Concatenation([Member(0, segment)], segment.schema, categories, segment.name)
    return View(segment, view.row_set)


def _sizes(request: CopyRequest, thread_memory: int) -> Sizes:
    # Without the sort each part is one unit, so its size must not depend on the machine.
    part_bytes = _PART_BYTES if request.order is None else request.part_bytes
    n_bytes = 2 * int(request.view.group_bytes.sum())  # the sort widens entries
    return Sizes.choose(n_bytes, thread_memory, None, part_bytes, _row_group_bytes(request))


def _row_group_bytes(request: CopyRequest) -> int:
    return min(request.row_group_bytes or ROW_GROUP_BYTES, MAX_ROW_GROUP_BYTES)


def _writer(request: CopyRequest, steps: list[Step]) -> PartWriter:
    segment, order = request.view.segment, request.order
    if order is None:
        assert segment.manifest
        order = segment.manifest.order
    return PartWriter(steps, order, segment.n_source_rows, _row_group_bytes(request))


def _write_in_order(
    view: View, writer: PartWriter, sizes: Sizes, run: Run, runner: Runner
) -> list[Written | None]:
    tasks = []
    for number, portion in enumerate(view.pieces(view.segment.schema.names, sizes.part_bytes)):
        work = partial(_write_portion, writer, run, number, portion)
        resumable = ResumableTask(run, f"transform-{number}", work, partial(Written.from_json, run))
        tasks.append(Task(resumable, portion.n_bytes, portion.n_rows))
    return runner.run("transform", tasks)


def _write_portion(writer: PartWriter, run: Run, number: int, portion: ViewPiece) -> Written | None:
    fields = portion.segment.schema.names
    categories = portion.segment.all_categories(fields)
    return writer.write(run, number, [portion.blocks(fields)], portion.n_rows, categories)
