"""From the addresses that a user gives to the files that they mean."""

import os
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fsspec.compression import compr

from daskload.core.errors import InputError
from daskload.core.threads import in_parallel
from daskload.formats.registry import format_of, readable_formats, source_file
from daskload.formats.source import Format, ReadOptions
from daskload.formats.table_folders import (
    PARALLEL_REQUESTS,
    Lakes,
    is_record,
    parts_in,
    visible_entries,
)
from daskload.formats.tenx.lists import n_files_of
from daskload.formats.text.files import Membership, SourceFile
from daskload.storage import patterns
from daskload.storage.addresses import without_caches
from daskload.storage.destination import is_written_by_jobs
from daskload.storage.errors import MissingFileError, StorageError
from daskload.storage.location import Location
from daskload.storage.patterns import natural_order

# Finds the files that a list holds twice: from globs that overlap, or by way of a link.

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


_NAME_THE_TABLE = "Name the table's folder; or, to read the files as they are, copy them out of it."


class Found(NamedTuple):
    location: Location
    format: Format | None  # if it was given, or the file's folder has shown it
    membership: Membership | None = None
    is_named: bool = False  # by the user, and not by way of a folder or a glob


class Opened(NamedTuple):
    format: Format
    file: SourceFile


@dataclass(frozen=True)
class Search:
    """The files of one argument. They never include what the conversion writes in `dest`."""

    format: Format | None
    compression: str | None
    options: ReadOptions
    dest: Location | None
    # For labels or a field: how many files the features are in. One file may serve several.
    n_paired: int = 0
    _lakes: Lakes = field(default_factory=Lakes)

    def find(self, addresses: list[Location]) -> tuple[Format, list[SourceFile]]:
        """Expand globs and folders, in order, and settle the one format that all must be in."""
        if self.compression != "infer" and self.compression not in compr:
            known = ", ".join(map(repr, ["infer", *compr]))
            raise ValueError(f"compression must be one of {known}; not {self.compression!r}.")
        try:
            expanded = [self._expanded(address) for address in addresses]
            if self.format and self.format.companions:
                named = [each.location for found in expanded for each in found]
                together = [Found(file, self.format) for file in self.format.companions(named)]
                opened = list(in_parallel(self._open, together, PARALLEL_REQUESTS))
            else:
                opened = self._current(addresses, expanded)
        except MissingFileError as error:
            raise InputError(f"{error} Check the name.") from None
        except StorageError as error:
            raise InputError(str(error)) from None
        format, first = opened[0]
        for other, file in opened:
            if other is not format:
                raise InputError(
                    f"{first} looks like {format.name} and {file} like {other.name}, but stacked "
                    f"files share one format. Convert them apart (with one align= list, if their "
                    f"features differ) and join them with daskload.concat; or, if they are alike, "
                    f"pass {self.options.keyword('format')}=."
                )
        return format, self._distinct(format, [file for _, file in opened])

    def _expanded(self, address: Location) -> list[Found]:
        if not patterns.is_pattern(address):
            return self._files(address, is_named=True)
        asked = set(address.path.split("/"))
        matches = natural_order(
            match
            for match in patterns.matches(address)
            if not any(map(is_record, set(match.path.split("/")) - asked))
            and not self._is_output(match)
        )
        if not matches:
            raise InputError(f"No file matches {address}. Check the pattern.")
        return [each for match in matches for each in self._files(match)]

    def _files(self, address: Location, *, is_named: bool = False) -> list[Found]:
        if not address.is_web and address.is_folder():
            return self._in_folder(address)
        might_be_store = self.format is None or self.format.name in ("anndata", "zarr")
        might_be_store &= self.format is not None or ".zarr" in address.path
        if address.is_web and might_be_store and not address.name.endswith(".h5ad"):  # no listing
            for format in self._formats("anndata", "zarr"):
                if format.files_in and (files := format.files_in(address)):
                    return [Found(file, format) for file in files]
        return [Found(address, self.format, is_named=is_named)]

    def _in_folder(self, folder: Location) -> list[Found]:
        # Single-cell pipelines leave tables beside their matrix. Naming columns asks for those.
        for format in self._formats("anndata", "zarr", *["10x"] * (not self.options.columns)):
            if found := self._of_format(folder, format):
                return found
        inside = self._lakes.around([folder]).get(str(folder)) if self._formats("parquet") else None
        if inside and inside.lake.kind == "Delta" and inside.current_files:
            parquet = readable_formats()["parquet"]
            return [Found(folder / path, parquet) for path in inside.current_files]
        entries = [e for e in visible_entries(folder) if not self._is_output(e.location)]
        its_format, files = parts_in(folder, entries, self.format, self.compression)
        if files:
            return [Found(file, its_format, Membership(folder.path)) for file in files]
        for format in self._formats("10x"):
            if found := self._of_format(folder, format):
                return found
        if inside and not inside.current_files:  # a partition whose rows were all deleted
            return []
        example = next((e.location for e in entries if ".mtx" in e.location.name), None)
        cure = f"Name a file, or a glob like {folder}/*.csv; for parts, pass their format=."
        if example and example.parent.path != folder.path:
            cure = f"Name the folder that holds the matrix, such as {example.parent}."
        elif example:
            cure = f"Name a file, or a glob like {folder}/*.mtx."
        kinds = self.format.name if self.format else "Parquet, Zarr or 10x"
        raise InputError(f"{folder} is a folder, and holds no {kinds} data, nor parts. {cure}")

    def _formats(self, *names: str) -> list[Format]:
        """Those of `names` that the user has left open."""
        return [f for f in map(readable_formats().__getitem__, names) if self.format in (None, f)]

    def _of_format(self, folder: Location, format: Format) -> list[Found]:
        files = format.files_in(folder) if format.files_in else []
        return [Found(file, format) for file in files if not self._is_output(file)]

    def _current(self, addresses: list[Location], expanded: list[list[Found]]) -> list[Opened]:
        """Opens each address's files, and leaves out those that their table's log has retired."""
        everything = [each for found in expanded for each in found]
        opened = list(in_parallel(self._open, everything, PARALLEL_REQUESTS))
        lakes = self._lakes.around(each.file.location.parent for each in opened if _is_data(each))
        kept, remaining = [], iter(opened)
        for address, found in zip(addresses, expanded, strict=True):
            current = []
            for asked, each in zip(found, remaining, strict=False):
                inside = lakes.get(str(asked.location.parent)) if _is_data(each) else None
                if inside is None:
                    current.append(each)
                elif membership := inside.current_files.get(asked.location.name):
                    logged = each._replace(file=replace(each.file, membership=membership))
                    current.append(each if asked.is_named else logged)
                elif asked.is_named:
                    raise InputError(
                        f"{each.file} lies in the {inside.lake}, whose log does not list it now, "
                        f"so it may hold rows that were deleted. {_NAME_THE_TABLE}"
                    )
            if not current:
                raise InputError(
                    f"{address} lies in a Delta table, whose log lists no rows there. "
                    + _NAME_THE_TABLE
                )
            kept += current
        return kept

    def _distinct(self, format: Format, files: list[SourceFile]) -> list[SourceFile]:
        """Keeps each source once. One of several files goes by its first: it may share the rest."""
        if len(files) == self.n_paired:
            return files
        sources, start = [], 0
        while start < len(files):
            names = [file.location.name for file in files[start : start + 4]]
            n_files = n_files_of(names) if format.companions else 1
            sources.append(files[start : start + n_files])
            start += n_files
        positions = without_repeats([source[0].location for source in sources])
        return [file for position in positions for file in sources[position]]

    def _is_output(self, location: Location) -> bool:
        if self.dest is None:
            return False
        before, inside, within = f"{location.place}/".partition(f"{self.dest.place}/")
        is_ours = not within or is_written_by_jobs(within.split("/")[0])
        return bool(inside) and not before and is_ours

    def _open(self, found: Found) -> Opened:
        location, format = found.location, found.format
        stamp = format.stamp(location) if format else location.stamp()
        location.require_ranges()
        file = replace(source_file(location, stamp, self.compression), membership=found.membership)
        head = file.head()
        if head[257:262] == b"ustar":
            raise InputError(
                f"{file} is a tar archive. Unpack it (tar -xf), and name the file inside."
            )
        if head.startswith((b"\x93NUMPY", b"MATLAB ")):
            raise InputError(f"{file} is a NumPy or MATLAB file. Load it, and pass the array.")
        if head.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise InputError(f"{file} is saved as UTF-16 or UTF-32 text. Save it as UTF-8.")
        if format is None:
            format = format_of(file, self.options)
            if format.stamp is not Location.stamp:
                file = replace(file, stamp=format.stamp(location))
        return Opened(format, file)


def _is_data(opened: Opened) -> bool:
    """Whether a table's log has a say on this file. A writer that failed may leave it empty."""
    return opened.format.name == "parquet" or not opened.file.stamp.n_bytes
