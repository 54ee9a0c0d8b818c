"""Places where `save` and `transform` must not write, as their own source would suffer."""

from contextlib import suppress

from daskload.dataset.view import View
from daskload.segments.stored.manifest import (
    DamagedManifestError,
    NoDatasetError,
    is_dataset,
)
from daskload.segments.stored.segment import StoredSegment
from daskload.storage.commit import is_same_folder
from daskload.storage.location import Location
from daskload.storage.patterns import would_match
from daskload.support.errors import DatasetError


def refuse_joining_the_source(view: View, folder: Location) -> None:
    for pattern in view.segment.patterns:
        if would_match(pattern, folder) and not is_dataset(folder):
            raise DatasetError(
                f"{folder} matches {pattern}, which would then open every row twice. Write it "
                "under a name that the glob does not match."
            )


def refuse_losses(view: View, folder: Location, *, overwrite: bool) -> None:
    segment = view.segment
    if not (is_dataset(folder) and any(is_same_folder(folder, f) for f in segment.folders)):
        return
    if not isinstance(segment, StoredSegment):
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


def _has_unseen_fields(segment: StoredSegment) -> bool:
    with suppress(NoDatasetError, DamagedManifestError):
        latest = StoredSegment.open(segment.folder)
        then, now = (each.version_of(each.schema.names) for each in (segment, latest))
        return latest.id == segment.id and now != then
    return False
