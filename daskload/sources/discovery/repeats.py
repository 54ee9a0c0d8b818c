"""Finds the files that a list holds twice: from globs that overlap, or by way of a link."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import replace

from daskload.sources.formats.parquet.partitions import keys_in
from daskload.storage.addresses import without_caches
from daskload.storage.location import Location


def without_repeats(files: Sequence[Location]) -> list[int]:
    """Returns one position for each distinct file, in order.

    It is the first of those that pass through the fewest links, since the path of a link such as
    `latest` lacks the partition keys of its target.
    """
    places = [file.place for file in files]
    targets = {place for file, place in zip(files, places, strict=True) if not _is_link(file)}
    chosen: dict[Hashable, int] = {}
    for position in sorted(range(len(files)), key=lambda position: _n_links(files[position])):
        file, place = files[position], places[position]
        if not file.is_local:
            identity: Hashable = _remote_identity(file)
        elif place in targets:
            identity = place
        else:  # DVC and the Hugging Face cache link equal files of different partitions to one
            identity = (place, *keys_in(file.parent.place).items())
        chosen.setdefault(identity, position)
    return sorted(chosen.values())


def _is_link(file: Location) -> bool:
    return file.is_local and os.path.islink(file.path)


def _n_links(file: Location) -> int:
    """Counts the links among the file and the folders above it."""
    if not file.is_local or file.place == file.path:
        return 0
    return int(_is_link(file)) + _n_links(file.parent)


def _remote_identity(file: Location) -> Hashable:
    """Adds what `place` leaves out: an account, a query, and the archive around the file."""
    url, _, archive = without_caches(file.url, {})[0].partition("::")
    if file.is_web or archive:
        return replace(file, url=archive, options=())  # type: ignore[arg-type]
    host = url.partition("://")[2].partition("/")[0]
    return file.place, host if "@" in host else ""
