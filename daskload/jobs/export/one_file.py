"""Exports a view as one file that only one process can write, such as HDF5, in source order.

Tasks sort and count the rows, and the client then writes them. All of that happens in a hidden
folder beside the file, which is moved into place when it is whole.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from daskload.core.arrays import MIB
from daskload.core.errors import DatasetError
from daskload.dataset.view import View
from daskload.formats.export import ExportedRows, FileExport, Totals
from daskload.formats.registry import source_file
from daskload.jobs.export.rows import CountedRows, count_rows, in_source_order, recoded, repeating
from daskload.jobs.runner.runner import Runner
from daskload.storage.destination import Run
from daskload.storage.location import Location
from daskload.storage.retries import cleaning_up
from daskload.storage.staging import staging

_COPY_BYTES = 8 * MIB


def write_file(
    view: View,
    file: Location,
    writer: FileExport,
    fields: list[str],
    runner: Runner,
    *,
    has_features: bool,
    overwrite: bool,
    scheduler: Any,
    progress: bool | None,
) -> None:
    writer.require_library()
    _refuse_losses(file, writer, overwrite=overwrite)
    with _beside(file) as run, runner.stopping(cleaning_up()(run.claim.release)):
        runner.backend.probe([*view.landmarks, ("the destination", run.claim.file)])
        view = in_source_order(view, run, scheduler, progress)
        counted = count_rows(view, fields, runner, has_features=has_features)
        run.folder.make_folder()
        whole = run.folder / file.name
        with _local_path(whole) as path:
            try:
                writer.write(path, counted.info, _blocks(view, counted, run, runner))
            except OSError as error:
                raise DatasetError(
                    f"{file} cannot be written: {error}. See that there is room for it, also in "
                    "the temporary folder if it is remote."
                ) from None
        whole.flush()
        run.claim.check()
        _refuse_losses(file, writer, overwrite=overwrite)
        whole.move_to(file)


def _refuse_losses(file: Location, writer: FileExport, *, overwrite: bool) -> None:
    if file.is_folder():
        raise DatasetError(
            f"{file} is a folder, and {writer.name} is one file. Name that, as in "
            f"{file / f'cells.{writer.name}'}."
        )
    if not file.exists():
        return
    if not writer.is_ours(source_file(file, file.stamp(), None)):
        raise DatasetError(
            f"{file} is in the way, and daskload did not write it. Remove it, or choose another "
            "destination."
        )
    if not overwrite:
        raise DatasetError(f"{file} is an earlier export. Pass overwrite=True to replace it.")


@contextmanager
def _beside(file: Location) -> Iterator[Run]:
    """Claims a hidden folder for the work. The next export clears what a killed one has left."""
    folder = file.parent / f".{file.name}.daskload"
    try:
        with staging(folder, "_export.json", overwrite=True) as (_, run):
            yield run
    finally:
        with cleaning_up():
            folder.remove_if_empty()


@contextmanager
def _local_path(file: Location) -> Iterator[str]:
    """Gives a path on a local disk, whose contents then become this file."""
    if file.is_local:
        yield file.path
        return
    with tempfile.TemporaryDirectory(prefix="daskload-") as folder:
        path = Path(folder, file.name)
        yield str(path)
        repeating(_upload, path, file)


def _upload(path: Path, file: Location) -> None:
    with path.open("rb") as source, file.streaming() as write:
        for chunk in iter(partial(source.read, _COPY_BYTES), b""):
            write(chunk)


def _blocks(view: View, counted: CountedRows, run: Run, runner: Runner) -> Iterator[ExportedRows]:
    info, before = counted.info, Totals()
    sizes = [(int(view.group_bytes[group]), int(view.group_rows[group])) for group in view.groups]
    with runner.job.stage("write", sizes) as stage:
        for number, stored in enumerate(view.scan(info.schema.names, lambda rows: rows)):
            run.claim.check()
            rows = recoded(stored, counted.kept_codes)
            yield ExportedRows(rows, before, info.totals, info.categories)
            before = before.plus(Totals.of(rows))
            stage.finish(number, is_reused=False)
