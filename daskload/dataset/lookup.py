"""Finds the stored datasets at an address or a glob, and opens them as one view."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from daskload.core.threads import in_parallel
from daskload.dataset.common_schema import concatenated
from daskload.dataset.concatenation import PARALLEL_MEMBERS
from daskload.dataset.view import View
from daskload.storage import patterns
from daskload.storage.errors import StorageError
from daskload.storage.location import Location, Url, is_hidden
from daskload.storage.manifest import NoDatasetError, as_dataset_error
from daskload.storage.stored_segment import StoredSegment

Options = Mapping[str, Any] | None


def open_view(url: Url, options: Options) -> View:
    """Opens the dataset in a folder; or, if there is none, all that the address matches."""
    try:
        folder = Location.parse(url, options)
        try:
            return View(StoredSegment.open(folder))
        except NoDatasetError:
            if folder.is_web and "*" in folder.path:
                raise NoDatasetError(
                    f"{folder} is a glob, and a web server cannot be searched. Give a list."
                ) from None
            if not patterns.is_pattern(folder):
                raise
        # As in a shell, a glob does not match what is hidden unless it says so.
        found = [
            m for m in patterns.matches(folder) if is_hidden(folder.name) or not is_hidden(m.name)
        ]
    except StorageError as error:
        raise error if isinstance(error, NoDatasetError) else as_dataset_error(error) from None
    if not found:
        raise NoDatasetError(f"No dataset matches {folder}. Check the pattern.")
    members = list(in_parallel(StoredSegment.open, _each_once(found), PARALLEL_MEMBERS))
    return View(concatenated(members, {}, str(folder), [folder]))


def _each_once(found: list[Location]) -> list[Location]:
    """Sorts folders naturally, and drops a link such as `latest` in favour of its target."""
    by_place: dict[str, Location] = {}
    for folder in sorted(patterns.natural_order(found), key=attrgetter("is_link")):
        by_place.setdefault(folder.place, folder)
    return patterns.natural_order(by_place.values())
