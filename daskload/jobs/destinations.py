"""Refuses destinations where a job's files would spoil a table or a dataset."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from daskload.core.errors import DatasetError
from daskload.dataset.view import View
from daskload.storage.commit import is_same_folder
from daskload.storage.destination import is_written_by_jobs
from daskload.storage.location import Location
from daskload.storage.manifest import (
    MANIFEST_NAME,
    DamagedManifestError,
    NoDatasetError,
    is_dataset,
)
from daskload.storage.patterns import would_match
from daskload.storage.segment import Segment
from daskload.storage.stored_segment import StoredSegment

# A Parquet file, a partition, a part as Hive or Trino names it, or a writer's record.
_OF_A_TABLE = re.compile(
    r"[^_.].*\.(parquet|parq|pq)|[^.].*=.*|\d{6}_\d+|\d{8}_\d{6}_\d{5}_.*|_delta_log|_SUCCESS"
)


def refuse_writing_inside(folder: Location, sources: Iterable[Location]) -> None:
    """Parquet readers take every file below a folder for a part of its table.

    `sources` are the folders that the job reads. On a local disk, any dataset counts too.
    """
    for outer in [*sources, *_datasets_around(folder)]:
        is_itself = outer.place == folder.place
        if outer.shows_to_readers(folder) and not (is_itself and is_dataset(folder)):
            raise DatasetError(
                f"{folder} lies in the table {outer}, whose readers would take the new files for "
                "more of its rows. Write it elsewhere."
            )


def refuse_new_dataset(folder: Location, sources: Iterable[Location]) -> None:
    """Check where a dataset is to be written, unless one is there already."""
    is_folder = folder.is_folder()
    if is_folder and is_dataset(folder):
        return
    refuse_writing_inside(folder, sources)
    for name in sorted(folder.names()) if is_folder else ():
        if _OF_A_TABLE.fullmatch(name) and not is_written_by_jobs(name):
            raise DatasetError(
                f"The destination {folder} holds another program's table ({name}), whose readers "
                "would take the new files for more of its rows. Name a new or empty folder."
            )


def refuse_joining_the_source(view: View, folder: Location) -> None:
    """Refuse a new folder that the glob of a view's members would match."""
    for pattern in view.segment.patterns:
        if would_match(pattern, folder) and not is_dataset(folder):
            raise DatasetError(
                f"{folder} matches {pattern}, which would then open every row twice. Write it "
                "under a name that the glob does not match."
            )


def refuse_losses(view: View, folder: Location, *, overwrite: bool) -> None:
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


def _datasets_around(folder: Location) -> list[Location]:
    parents = Path(folder.place).parents if folder.is_local else ()
    marked = [Location.parse(each) for each in parents if os.path.exists(each / MANIFEST_NAME)]
    return list(filter(is_dataset, marked))
