"""Chooses what an export holds, and hands it to the writer of a folder or of one file."""

from __future__ import annotations

import logging
from typing import Any

from daskload.core.builtin_fields import extra_names, matrix_names
from daskload.core.schema import Schema
from daskload.dataset.view import View
from daskload.formats.export import Export, FileExport
from daskload.formats.registry import export_named
from daskload.jobs.destinations import check_destination
from daskload.jobs.export.folder import write_folder
from daskload.jobs.export.one_file import write_file
from daskload.jobs.export.rows import without_features
from daskload.jobs.runner.runner import running
from daskload.storage.location import Location

_OF_ANNDATA = ("h5ad", "zarr")


def export(
    view: View,
    dest: Location,
    format: str,
    *,
    has_features: bool,
    overwrite: bool,
    scheduler: Any,
    progress: bool | None,
) -> list[str]:
    writer = export_named(format)
    if not has_features and format not in _OF_ANNDATA:
        raise ValueError(
            f"features=False is for h5ad and zarr, and {format} is nothing without its features. "
            "dataset.table() gives the fields alone."
        )
    segment = view.segment
    check_destination(dest, segment.folders, for_dataset=False)
    fields = _fields(segment.schema, writer)
    title = f"export {view.name} to {dest} as {format}"
    view = view if has_features else without_features(view)
    options = {"has_features": has_features, "overwrite": overwrite}
    with running(
        scheduler, title, progress=progress, source=segment.name, destination=str(dest)
    ) as runner:
        if isinstance(writer, FileExport):
            write_file(
                view,
                dest,
                writer,
                fields,
                runner,
                **options,
                scheduler=scheduler,
                progress=progress,
            )
            files = [dest]
        else:
            names = write_folder(
                view,
                dest,
                writer,
                fields,
                runner,
                **options,
                scheduler=scheduler,
                progress=progress,
            )
            files = [dest / name for name in names]
        runner.job.rows_written = view.n_rows
    return list(map(str, files))


def _fields(schema: Schema, writer: Export | FileExport) -> list[str]:
    """List the fields that the format can hold, and warn of the others."""
    fields = matrix_names(schema) + writer.holds(schema)
    left_out = [name for name in extra_names(schema) if name not in fields]
    if left_out:
        logging.getLogger("daskload").warning(
            "The fields %s are left out: %s has no place for their kind, or their name has more "
            "than letters, digits, spaces and ._+- in it. dataset.table() gives them, with the "
            "row ids.",
            left_out,
            writer.name,
        )
    return fields
