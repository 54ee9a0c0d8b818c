"""Copies a view to a new dataset: `save` in a new order, and `transform` through steps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from daskload.core.arrays import MIB
from daskload.core.bijection import RowOrder
from daskload.core.digests import checksum
from daskload.core.errors import DatasetError
from daskload.core.schema import has_vocabulary
from daskload.dataset.common_schema import with_every_field
from daskload.dataset.concatenation import Concatenation
from daskload.dataset.view import View, ViewPiece
from daskload.jobs.destinations import check_destination
from daskload.jobs.groups.slots import order_for_tasks, order_of
from daskload.jobs.runner.receipts import ResumableTask
from daskload.jobs.runner.runner import Runner, Task, running
from daskload.jobs.sort.plan import Sizes
from daskload.jobs.stats import fit_steps
from daskload.jobs.transform.groups import groups_for_copy
from daskload.jobs.transform.parts import (
    PartWriter,
    Written,
    manifest_of,
    new_categories,
    write_sorted,
)
from daskload.jobs.writing import ClaimedFolder, claiming
from daskload.steps.base import Function, Step
from daskload.steps.checks import fitted_categories, refuse_repeating, without_inputs
from daskload.steps.serialization import identity
from daskload.storage.commit import is_same_folder
from daskload.storage.destination import Run
from daskload.storage.location import Location
from daskload.storage.manifest import (
    DamagedManifestError,
    NoDatasetError,
    Origin,
    is_dataset,
    unknown_version,
    with_places,
)
from daskload.storage.segment import Member, Segment
from daskload.storage.stored_segment import StoredSegment
from daskload.storage.writer import MAX_ROW_GROUP_BYTES, ROW_GROUP_BYTES

# Without the sort, row groups begin anew in each part, so its size must not depend on the machine.
_PART_BYTES = 32 * MIB


def save(
    view: View,
    folder: Location,
    order: RowOrder,
    *,
    groups: str | bool | None = None,
    overwrite: bool,
    scheduler: Any,
    progress: bool | None,
    scratch: Location | None = None,
    part_bytes: int | None = None,
    row_group_bytes: int | None = None,
    keeps_every_field: bool = True,
) -> StoredSegment:
    """Sort the view's rows into `order`, or their groups by its seed. `groups` is as in `api.py`.

    With `keeps_every_field`, the copy also has the fields that only some members have.
    """
    options: dict[str, Any] = {"shuffle": order.seed is not None, "seed": order.seed}
    if groups or (groups is None and view.segment.group_field):
        options["groups"] = groups or "as stored"
    if row_group_bytes:
        options["row_group_bytes"] = row_group_bytes
    origin = _origin(view, options)
    row_group_bytes = min(row_group_bytes or ROW_GROUP_BYTES, MAX_ROW_GROUP_BYTES)
    title = f"save {view.name} to {folder}"
    with _copying(
        view,
        folder,
        title,
        overwrite=overwrite,
        scheduler=scheduler,
        progress=progress,
        scratch=scratch,
    ) as output:
        manifest = output.finished(origin)
        if manifest is None:
            source = _with_every_field(view) if keeps_every_field else view
            sizes = _sizes(view, output.runner, part_bytes, row_group_bytes)
            run = output.start(with_places(origin), sizes, source.landmarks)
            n_source_rows = view.segment.n_source_rows
            found = groups_for_copy(source, groups, order.seed, sizes, run, output.runner)
            writer = PartWriter(
                [],
                order_of(found, order, run),
                n_source_rows,
                row_group_bytes,
                {},
                _with_vocabularies(source),
            )
            written = write_sorted(source, writer, found, sizes, run, output.runner)
            manifest = manifest_of(source, None, writer, written, origin, run)
            manifest = output.commit(manifest, rows_read=view.n_rows)
    return StoredSegment(folder, manifest)


def transform(
    view: View,
    folder: Location,
    steps: list[Step],
    *,
    overwrite: bool,
    scheduler: Any,
    progress: bool | None,
) -> tuple[StoredSegment, list[Step] | None]:
    """Fit the steps and write what they give. Also returns them, unless the work was found done.

    A stored dataset keeps its order, and takes one pass. Any other goes through the sort.
    """
    listed = f"{', '.join(map(repr, steps)):.300}"
    origin = _origin(view, {"steps": f"{listed} ({checksum(list(map(identity, steps))):08x})"})
    if any(isinstance(step, Function) for step in steps):  # whose code may have changed
        origin["sources"][0]["version"] = unknown_version()
    stored = view.segment.manifest
    title = f"transform {view.name} to {folder}" + (f" with {listed}" if steps else "")
    fitted = None
    with _copying(
        view,
        folder,
        title,
        overwrite=overwrite,
        scheduler=scheduler,
        progress=progress,
        sorts=not stored,
    ) as output:
        manifest = output.finished(origin)
        if manifest is None:
            source = _with_every_field(view)
            sizes = _sizes(view, output.runner, _PART_BYTES if stored else None, ROW_GROUP_BYTES)
            run = output.start(with_places(origin), sizes, source.landmarks)
            source = _ready_for(steps, source)
            fitted = fit_steps(steps, source, output.runner)
            categories = new_categories(fitted, source.segment, run)
            groups = None
            if isinstance(view.segment, StoredSegment):
                order = order_for_tasks(view.segment, run)
            else:
                groups = groups_for_copy(source, None, 0, sizes, run, output.runner)
                order = order_of(groups, RowOrder("feistel", 0), run)
            writer = PartWriter(
                without_inputs(fitted),
                order,
                view.segment.n_source_rows,
                ROW_GROUP_BYTES,
                categories,
                _with_vocabularies(source),
            )
            if stored:
                written = _write_in_order(source, writer, sizes, run, output.runner)
            else:
                written = write_sorted(source, writer, groups, sizes, run, output.runner)
            manifest = manifest_of(source, fitted, writer, written, origin, run)
            manifest = output.commit(manifest, rows_read=view.n_rows)
    return StoredSegment(folder, manifest), fitted


@contextmanager
def _copying(
    view: View,
    folder: Location,
    title: str,
    *,
    overwrite: bool,
    scheduler: Any,
    progress: bool | None,
    scratch: Location | None = None,
    sorts: bool = True,
) -> Iterator[ClaimedFolder]:
    """Start a job, and claim the folder if a copy of the view would harm nothing there."""
    segment = view.segment
    check_destination(folder, segment.folders, segment.patterns, for_dataset=True)
    with (
        running(
            scheduler, title, progress=progress, source=segment.name, destination=str(folder)
        ) as runner,
        claiming(
            runner, folder, scratch, overwrite=overwrite, is_scratch_small=not sorts
        ) as output,
    ):
        _refuse_losses(view, folder, overwrite=overwrite)
        yield output


def _refuse_losses(view: View, folder: Location, *, overwrite: bool) -> None:
    """Refuse to write a copy over its own source, unless the copy has all that the source has."""
    segment = view.segment
    if not (is_dataset(folder) and any(is_same_folder(folder, f) for f in segment.folders)):
        return
    if segment.manifest is None:
        raise DatasetError(
            f"{folder} is a member of the concatenation, and would be lost. Write it elsewhere, "
            "under a name that no glob of the members matches."
        )
    if not view.is_whole:
        raise DatasetError(
            f"Writing a view over {folder} would lose its other rows. Write it elsewhere."
        )
    if overwrite and _has_unseen_fields(segment):
        raise DatasetError(
            f"Fields were added to {folder} after it was opened, and writing over it would "
            "lose them. Open it again."
        )


def _has_unseen_fields(segment: Segment) -> bool:
    with suppress(NoDatasetError, DamagedManifestError):
        latest = StoredSegment.open(segment.folders[0])
        then, now = (each.version_of(each.schema.names) for each in (segment, latest))
        return latest.id == segment.id and now != then
    return False


def _origin(view: View, options: dict[str, Any]) -> Origin:
    """Describe what a copy is made from, so that a rerun can tell whether it is done."""
    sources: list[dict[str, Any]] = [
        {
            "role": "dataset",
            "name": member.segment.name,
            "n_bytes": member.segment.n_file_bytes,
            "version": f"{member.segment.id}-{member.id}"
            + member.segment.version_of(member.segment.schema.names),
        }
        for _, member in view.members
    ]
    if view.segment.manifest is None:  # its id also tells any categories that were fixed
        sources[-1]["version"] += f" in {view.segment.id}"
    return {"sources": sources, "options": {"view": view.id, **options}}


def _with_every_field(view: View) -> View:
    return View(with_every_field(view.segment), view.row_set)


def _with_vocabularies(view: View) -> list[str]:
    return [name for name, type in view.segment.schema if has_vocabulary(type)]


def _ready_for(steps: list[Step], view: View) -> View:
    """Refuse steps that were applied already, and give categories the codes that steps expect."""
    segment = view.segment
    meaning = segment.meaning(segment.schema.names)
    refuse_repeating(steps, meaning)
    categories = fitted_categories(steps, meaning)
    if categories:
        segment = Concatenation([Member(0, segment)], segment.schema, categories, segment.name)
    return View(segment, view.row_set)


def _sizes(view: View, runner: Runner, part_bytes: int | None, row_group_bytes: int) -> Sizes:
    n_bytes = 2 * int(view.group_bytes.sum())  # the sort widens entries
    return Sizes.choose(n_bytes, runner.backend.thread_memory(), None, part_bytes, row_group_bytes)


def _write_in_order(
    view: View, writer: PartWriter, sizes: Sizes, run: Run, runner: Runner
) -> list[Written | None]:
    """Write each piece of the view as one part."""
    tasks = []
    for number, piece in enumerate(view.pieces(view.segment.schema.names, sizes.part_bytes)):
        work = partial(_write_piece, writer, run, number, piece)
        resumable = ResumableTask(run, f"transform-{number}", work, partial(Written.from_json, run))
        tasks.append(Task(resumable, piece.n_bytes, piece.n_rows))
    return runner.run("transform", tasks)


def _write_piece(writer: PartWriter, run: Run, number: int, piece: ViewPiece) -> Written | None:
    fields = piece.segment.schema.names
    categories = writer.unchanged_categories(piece.segment)
    return writer.write(run, number, [piece.blocks(fields)], piece.n_rows, categories)
