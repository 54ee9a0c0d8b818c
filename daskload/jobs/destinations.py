"""Refuses destinations where a job's files would spoil a table or a dataset."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from daskload.core.errors import DatasetError
from daskload.storage.destination import is_written_by_jobs
from daskload.storage.location import Location
from daskload.storage.manifest import (
    MANIFEST_NAME,
    is_dataset,
)
from daskload.storage.patterns import would_match

# A Parquet file, a partition, a part as Hive or Trino names it, or a writer's record.
_OF_A_TABLE = re.compile(
    r"[^_.].*\.(parquet|parq|pq)|[^.].*=.*|\d{6}_\d+|\d{8}_\d{6}_\d{5}_.*|_delta_log|_SUCCESS"
)


def check_destination(
    folder: Location,
    source_folders: Iterable[Location],
    source_globs: Iterable[Location] = (),
    *,
    for_dataset: bool,
) -> None:
    """Refuse a folder where new files would be taken for more rows of a table or of the source.

    `for_dataset` says that a dataset is to be written there, and not an export or results.
    """
    _refuse_matching(folder, source_globs)
    is_existing = for_dataset and folder.is_folder()
    if is_existing and is_dataset(folder):
        return  # whether it may be replaced is decided once the folder is claimed
    _refuse_inside(folder, source_folders)
    if is_existing:
        _refuse_other_table(folder)


def _refuse_matching(folder: Location, globs: Iterable[Location]) -> None:
    for pattern in globs:
        if would_match(pattern, folder) and not is_dataset(folder):
            raise DatasetError(
                f"{folder} matches {pattern}, which would then open every row twice. Write it "
                "under a name that the glob does not match."
            )


def _refuse_inside(folder: Location, sources: Iterable[Location]) -> None:
    # Parquet readers take every file below a folder for a part of its table.
    for outer in [*sources, *_datasets_around(folder)]:
        is_itself = outer.place == folder.place
        if outer.shows_to_readers(folder) and not (is_itself and is_dataset(folder)):
            raise DatasetError(
                f"{folder} lies in the table {outer}, whose readers would take the new files for "
                "more of its rows. Write it elsewhere."
            )


def _refuse_other_table(folder: Location) -> None:
    for name in sorted(folder.names()):
        if _OF_A_TABLE.fullmatch(name) and not is_written_by_jobs(name):
            raise DatasetError(
                f"The destination {folder} holds another program's table ({name}), whose readers "
                "would take the new files for more of its rows. Name a new or empty folder."
            )


def _datasets_around(folder: Location) -> list[Location]:
    """List the datasets that contain this folder. Only a local disk is searched."""
    parents = Path(folder.place).parents if folder.is_local else ()
    marked = [Location.parse(each) for each in parents if os.path.exists(each / MANIFEST_NAME)]
    return list(filter(is_dataset, marked))
