"""Table formats whose log says which of a folder's Parquet files hold the table today."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from daskload.sources.discovery import delta
from daskload.sources.discovery.parts import PARALLEL_REQUESTS
from daskload.sources.text.files import Membership
from daskload.storage.failures import StorageError, UnavailableError
from daskload.storage.location import Location, is_hidden
from daskload.support.errors import InputError
from daskload.support.threads import in_parallel

_ICEBERG_RECORD = re.compile(r"(v\d+|\d{5,}-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?")


@dataclass(frozen=True)
class Lake:
    kind: str
    root: Location

    def __str__(self) -> str:
        return f"{self.kind} table {self.root}"

    @cached_property
    def folders(self) -> dict[str, dict[str, Membership]]:
        """The current files below each folder, in order. Their paths start from that folder."""
        if self.kind != "Delta":
            raise InputError(
                f"{self.root} is an Apache {self.kind} table, whose files may hold deleted and "
                f"outdated rows. {delta.EXPORT}"
            )
        folders: dict[str, dict[str, Membership]] = defaultdict(dict)
        for path, membership in delta.current_files(self.root).items():
            folder = path
            while len(folder) > len(self.root.path):
                folder = folder.rpartition("/")[0]
                folders[folder][path.removeprefix(f"{folder}/")] = membership
        return dict(folders)


@dataclass(frozen=True)
class LakeFolder:
    """The root of a table, or a folder within it."""

    lake: Lake
    path: str

    @property
    def current_files(self) -> dict[str, Membership]:
        return self.lake.folders.get(self.path, {})


class Lakes:
    """Finds the table that a folder belongs to. Each folder is listed once."""

    def __init__(self) -> None:
        self._roots: dict[str, Lake | None] = {}

    def around(self, folders: Iterable[Location]) -> dict[str, LakeFolder]:
        """Finds the nearest table at or above each folder. Returns those in one, by address.

        A writer may spread its files over folders of any name, so all above are looked at.
        """
        distinct = {str(folder): folder for folder in folders}
        # A link may lead into a table, and a table's partition may be a link that leads out.
        spellings = {name: [_resolved(folder), folder] for name, folder in distinct.items()}
        unseen = {
            str(above): above
            for pair in spellings.values()
            for folder in pair
            for above in _upwards(folder)
            if str(above) not in self._roots
        }
        lakes = in_parallel(_lake_at, unseen.values(), PARALLEL_REQUESTS)
        self._roots.update(zip(unseen, lakes, strict=True))
        nearest = {name: self._nearest(a) or self._nearest(b) for name, (a, b) in spellings.items()}
        return {name: found for name, found in nearest.items() if found}

    def _nearest(self, folder: Location) -> LakeFolder | None:
        for above in _upwards(folder):
            if lake := self._roots[str(above)]:
                return LakeFolder(lake, folder.path)
        return None


def _resolved(folder: Location) -> Location:
    return replace(folder, path=folder.place) if folder.is_local else folder


def _upwards(folder: Location) -> Iterator[Location]:
    """Yields the folder and its parents. What lies under a hidden name is no part of a table."""
    yield folder
    is_top = folder.is_web or folder.parent.path in ("", "/", folder.path)
    is_outside = is_hidden(folder.name) and "=" not in folder.name
    if not (is_top or is_outside):
        yield from _upwards(folder.parent)


def _lake_at(folder: Location) -> Lake | None:
    try:
        names = [] if folder.is_web else folder.names()
        has_records = "metadata" in names and (folder / "metadata").is_folder()
        records = (folder / "metadata").names() if has_records else []
    except UnavailableError:
        raise
    except StorageError:  # one may be allowed to read a file, and not to list what is around it
        return None
    if delta.LOG in names:
        return Lake("Delta", folder)
    if any(name.startswith(".hoodie") for name in names):
        return Lake("Hudi", folder)
    if any(_ICEBERG_RECORD.fullmatch(name) for name in records):
        return Lake("Iceberg", folder)
    return None
