"""The files and folders that a glob matches, and their order."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from glob import has_magic

from daskload.storage.location import Location, is_hidden


def is_pattern(address: Location) -> bool:
    return not address.is_web and has_magic(address.path) and not address.exists()


def matches(pattern: Location) -> list[Location]:
    """A folder that exists under its very name, such as `run[1]`, is never a pattern.

    fsspec's glob would take it for one, and would also skip any folder that it fails to list.
    """
    folder, steps = pattern.parent, [pattern.name]
    while has_magic(folder.path) and not folder.is_folder():
        folder, steps = folder.parent, [folder.name, *steps]
    return list({found.path: found for found in _below(folder, steps)}.values())


def would_match(pattern: Location, folder: Location) -> bool:
    """Whether the glob would find this folder, once it is there."""
    steps, names = pattern.place.split("/"), folder.place.split("/")
    if is_hidden(folder.name) and not is_hidden(pattern.name):
        return False
    if "**" in steps:
        return fnmatchcase(folder.place, pattern.place.replace("/**/", "/*"))
    return len(steps) == len(names) and all(map(fnmatchcase, names, steps))


def natural_order(locations: Iterable[Location]) -> list[Location]:
    """Sorted with part-2 before part-10."""

    def key(location: Location) -> tuple[list[int | str], str]:
        pieces = re.split(r"(\d+)", location.path)
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], location.path

    return sorted(locations, key=key)


def _below(folder: Location, steps: list[str]) -> Iterator[Location]:
    step, *rest = steps
    if step == "**":
        entries = list(folder.walk())
        if not rest:
            yield from (entry.location for entry in entries)
            return
        parents = {entry.location.parent.path for entry in entries}
        for path in {folder.path}.union(*(_parents_below(folder, inner) for inner in parents)):
            yield from _below(replace(folder, path=path), rest)
        return
    for name in folder.names():
        if fnmatchcase(name, step):
            yield from _below(folder / name, rest) if rest else [folder / name]


def _parents_below(folder: Location, path: str) -> Iterator[str]:
    """An object store lists no folders, so they are told from its files' paths."""
    while len(path) > len(folder.path):
        yield path
        path = path.rpartition("/")[0]
