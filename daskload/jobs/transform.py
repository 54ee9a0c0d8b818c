"""The transform job: fit the steps, then apply them in one pass that writes a new dataset."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskload.dataset.view import Portion, View
from daskload.jobs.sort.plan import affordable_part_bytes
from daskload.jobs.stats import UNEVEN_BLOCKS, measure
from daskload.runtime.probe import build
from daskload.runtime.progress import report
from daskload.runtime.receipts import ResumableTask, surviving_part
from daskload.runtime.runner import Runner, Task, running
from daskload.segments.builtin import FEATURES, LABELS, features_of, matrix_names
from daskload.segments.interface import Segment
from daskload.segments.stored.destination import Run, writing
from daskload.segments.stored.manifest import (
    DamagedManifestError,
    Manifest,
    NoDatasetError,
    Part,
    checksum,
    is_dataset,
)
from daskload.segments.stored.origin import unknown_version, with_places
from daskload.segments.stored.segment import StoredSegment
from daskload.segments.stored.writer import (
    ROW_GROUP_BYTES,
    write_categories,
    write_part,
    write_side_file,
)
from daskload.step_kinds.base import Function, Step
from daskload.step_kinds.fitting import apply, fit
from daskload.step_kinds.storing import to_json
from daskload.storage.commit import is_same_folder
from daskload.storage.location import Location
from daskload.support.arrays import MIB, Array
from daskload.support.errors import DatasetError, InputError
from daskload.table.gather import Selection
from daskload.table.row_set import RowSet
from daskload.table.schema import MatrixType, Schema

_PART_BYTES = 32 * MIB


def transform(
    view: View,
    folder: Location,
    steps: list[Step],
    *,
    overwrite: bool,
    scheduler: Any,
    progress: bool | None,
) -> tuple[StoredSegment, list[Step] | None]:
    """Also returns the fitted steps, unless the work was found done."""
    origin, fitted = _origin(view, steps), None
    with (
        running(
            scheduler, f"transform {view.segment.folder} to {folder}", progress=progress
        ) as runner,
        # Scratch holds only receipts, so it can always go with the dataset.
        writing(folder, None, overwrite=overwrite, on_cluster=True) as destination,
        runner.stopping(destination.stop),
    ):
        if not view.is_whole and is_dataset(folder) and is_same_folder(folder, view.segment.folder):
            raise DatasetError(
                f"Writing a view over {folder} would lose its other rows. Write it elsewhere."
            )
        if (
            overwrite
            and _has_unseen_fields(folder, view)
            and is_same_folder(folder, view.segment.folder)
        ):
            raise DatasetError(
                f"Fields were added to {folder} after it was opened, and writing over it would "
                "lose them. Open it again."
            )
        manifest = destination.finished(origin)
        if manifest is None:
            part_bytes = min(_PART_BYTES, affordable_part_bytes(runner.backend.thread_memory()))
            run = destination.start([build(), with_places(origin), part_bytes])
            runner.backend.probe(
                [("the dataset", view.segment.landmark), ("the destination", run.claim.file)]
            )
            features, labels = map(view.segment.lineage, (FEATURES, LABELS))
            fitted = fit(
                steps, features, labels, lambda before: measure(view, runner, before, "fit")
            )
            manifest = destination.commit(_rewrite(view, fitted, origin, part_bytes, run, runner))
    return StoredSegment(folder, manifest), fitted


def _has_unseen_fields(folder: Location, view: View) -> bool:
    with suppress(NoDatasetError, DamagedManifestError):
        now, then = StoredSegment.open(folder), view.segment
        return now.id == then.id and now.version_of(now.schema.names) != then.version_of(
            then.schema.names
        )
    return False


def _origin(view: View, steps: list[Step]) -> dict[str, Any]:
    has_code = any(isinstance(step, Function) for step in steps)
    added = view.segment.version_of(view.segment.schema.names)
    version = unknown_version() if has_code else f"{view.segment.id}-{view.id}{added}"
    n_bytes = view.segment.n_file_bytes
    described = f"{', '.join(map(repr, steps)):.300} ({checksum(list(map(to_json, steps))):08x})"
    source = {
        "role": "dataset",
        "name": str(view.segment.folder),
        "n_bytes": n_bytes,
        "version": version,
    }
    return {"sources": [source], "options": {"steps": described, "view": view.id}}


def _rewrite(
    view: View, steps: list[Step], origin: dict[str, Any], part_bytes: int, run: Run, runner: Runner
) -> Manifest:
    source, tasks = view.segment, []
    for number, portion in enumerate(view.portions(part_bytes)):
        resumable = ResumableTask(
            run,
            f"transform-{number}",
            _Rewrite(run, number, portion, steps),
            partial(_Written.from_json, run),
        )
        tasks.append(Task(resumable, portion.n_bytes, portion.n_rows))
    written = [result for result in runner.run("transform", tasks) if result]
    if not written:
        raise InputError("No rows are left after the steps. Loosen DropRows, or give more rows.")
    if any(result.types != written[0].types for result in written):
        raise InputError(UNEVEN_BLOCKS)
    types = zip(matrix_names(source.schema), written[0].types, strict=True)
    n_rows = sum(group.n_rows for result in written for group in result.part.row_groups)
    contents = {
        "steps": list(map(to_json, steps)),
        **_columns(view.segment, steps, all(r.keeps_columns for r in written)),
    }
    if n_rows < source.n_source_rows:
        contents["rows"] = _rows_kept(written, source).to_text()
    return Manifest(
        id=run.id,
        n_rows=n_rows,
        n_source_rows=source.n_source_rows,
        schema=Schema.of([*source.schema, *types]),
        order=source.order,
        origin=origin,
        parts=[result.part for result in written],
        side_files={
            subject: write_side_file(run, subject, content) for subject, content in contents.items()
        }
        | write_categories(run, source.all_categories()),
    )


def _columns(segment: Segment, steps: list[Step], keeps_columns: bool) -> dict[str, Any]:
    """The side files that say what each remaining column was."""
    features, labels = segment.lineage(FEATURES), segment.lineage(LABELS)
    for step in steps:
        if isinstance(step, Function) and not keeps_columns:
            features = features.mixed(features.n_columns)
        features, labels = step._features_after(features), step._labels_after(labels)
    return features.side_files("feature") | labels.side_files("label")


def _rows_kept(written: list[_Written], source: Segment) -> RowSet:
    def source_rows(result: _Written) -> Array:
        first, stop = result.positions
        positions = first + np.flatnonzero(RowSet.from_text(result.kept, stop - first).mask())
        return source.order.source_rows(positions, source.n_source_rows)

    return RowSet.of_chunks(map(source_rows, written), source.n_source_rows)


class _Written(NamedTuple):
    part: Part
    types: list[MatrixType]
    positions: list[int]  # the first, and one past the last
    kept: str  # a bit for each of those
    keeps_columns: bool

    @classmethod
    def from_json(cls, run: Run, fields: list[Any] | None) -> _Written | None:
        if fields is None:
            return None
        part, types, *rest = fields
        return cls(surviving_part(run, part), [MatrixType(**type) for type in types], *rest)


@dataclass(frozen=True, slots=True)
class _Rewrite:
    run: Run
    number: int
    portion: Portion
    steps: list[Step]

    def __call__(self) -> _Written | None:
        blocks, n_done, keeps_columns = [], 0, True
        for before in self.portion.blocks(self.portion.segment.schema.names):
            after, keeps_them = apply(self.steps, before)
            keeps_columns &= keeps_them
            if len(after):
                blocks.append(after)
            report((n_done := n_done + len(before)) / self.portion.n_rows)
        if not blocks:
            return None
        if len({features_of(block).type for block in blocks}) > 1:
            raise InputError(UNEVEN_BLOCKS)
        rows = Selection.of(blocks).take()
        blocks.clear()
        part = write_part(
            self.run, self.number, rows, self.portion.segment.all_categories(), ROW_GROUP_BYTES
        )
        positions = self.portion.segment.positions(rows.ids)
        first, stop = int(positions[0]), int(positions[-1]) + 1
        kept = RowSet.of_rows(positions - first, stop - first).to_text()
        return _Written(
            part,
            [rows.matrix(name).type for name in matrix_names(rows.schema)],
            [first, stop],
            kept,
            keeps_columns,
        )
