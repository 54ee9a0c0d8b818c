"""Finds the files that a list holds twice: from globs that overlap, or by way of a link."""

import os
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from daskload.storage.addresses import without_caches
from daskload.storage.location import Location

_MOST_LINKS = 40  # as Linux follows


def without_repeats(files: Sequence[Location]) -> list[int]:
    """Returns one position for each distinct file, in order.

    It is the first of those that pass through the fewest links, since the path of a link such as
    `latest` lacks the partition keys of its target.
    """
    listed = {_own_path(file.path) for file in files if file.is_local}
    chosen: dict[Hashable, int] = {}
    for position in sorted(range(len(files)), key=lambda position: _n_links(files[position])):
        file = files[position]
        identity = _local_identity(file, listed) if file.is_local else _remote_identity(file)
        chosen.setdefault(identity, position)
    return sorted(chosen.values())


def _local_identity(file: Location, listed: Collection[str]) -> Hashable:
    """The last listed file on the way of its links.

    Links that meet only beyond the list are two files: DVC and the Hugging Face cache link equal
    files to one.
    """
    path = identity = _own_path(file.path)
    for _ in range(_MOST_LINKS):
        if not os.path.islink(path):
            break
        path = _own_path(os.path.join(os.path.dirname(path), os.readlink(path)))
        identity = path if path in listed else identity
    return identity


def _own_path(path: str) -> str:
    """Follows the links among the folders, but not the file's own."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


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
