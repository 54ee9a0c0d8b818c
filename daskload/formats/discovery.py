"""Expands the addresses that a user gives into files, each once, and settles their format."""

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
    is_bookkeeping,
    parts_in,
    visible_entries,
)
from daskload.formats.tenx.lists import n_files_of
from daskload.formats.text.files import Membership, SourceFile
from daskload.storage import patterns
from daskload.storage.addresses import without_caches
from daskload.storage.destination import is_written_by_jobs
from daskload.storage.errors import MissingFileError, StorageError
from daskload.storage.location import Entry, Location
from daskload.storage.patterns import natural_order

_MOST_LINKS = 40  # as Linux follows

_NAME_THE_TABLE = "Name the table's folder; or, to read the files as they are, copy them out of it."


class _Candidate(NamedTuple):
    """A file that an address led to, before it is opened."""

    location: Location
    format: Format | None  # if it was given, or the file's folder has shown it
    membership: Membership | None = None
    is_named: bool = False  # by the user, and not by way of a folder or a glob


class _Recognised(NamedTuple):
    format: Format
    file: SourceFile


@dataclass(frozen=True)
class Search:
    """Finds the files of one argument, never those that the conversion writes in `dest`."""

    format: Format | None
    compression: str | None
    options: ReadOptions
    dest: Location | None
    # For labels or a field: how many files the features are in. One file may serve several.
    n_paired: int = 0
    _lakes: Lakes = field(default_factory=Lakes)

    def find(self, addresses: list[Location]) -> tuple[Format, list[SourceFile]]:
        """Expands globs and folders, in order, and settles the one format that all must be in."""
        if self.compression != "infer" and self.compression not in compr:
            known = ", ".join(map(repr, ["infer", *compr]))
            raise ValueError(f"compression must be one of {known}; not {self.compression!r}.")
        try:
            expanded = [self._expanded(address) for address in addresses]
            if self.format and self.format.companions:
                named = [each.location for found in expanded for each in found]
                together = [_Candidate(file, self.format) for file in self.format.companions(named)]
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

    def _expanded(self, address: Location) -> list[_Candidate]:
        if not patterns.is_pattern(address):
            return self._files(address, is_named=True)
        asked = set(address.path.split("/"))
        matches = natural_order(
            match
            for match in patterns.matches(address)
            if not any(map(is_bookkeeping, set(match.path.split("/")) - asked))
            and not self._is_output(match)
        )
        if not matches:
            raise InputError(f"No file matches {address}. Check the pattern.")
        return [each for match in matches for each in self._files(match)]

    def _files(self, address: Location, *, is_named: bool = False) -> list[_Candidate]:
        if not address.is_web and address.is_folder():
            return self._in_folder(address)
        # A web server does not say what is a folder, so a Zarr store's root files are asked for.
        might_be_store = self.format is not None or ".zarr" in address.path
        if address.is_web and might_be_store and not address.name.endswith(".h5ad"):
            for format in self._formats("anndata", "zarr"):
                files = format.files_in(address) if format.files_in else []
                if files:
                    return [_Candidate(file, format) for file in files]
        return [_Candidate(address, self.format, is_named=is_named)]

    def _in_folder(self, folder: Location) -> list[_Candidate]:
        stores = [name for name in readable_formats() if name != "10x"]
        # Single-cell pipelines leave tables beside their matrix. Naming columns asks for those.
        found = self._as_folder_format(folder, stores if self.options.columns else [*stores, "10x"])
        if found:
            return found
        inside = self._lakes.around([folder]).get(str(folder)) if self._formats("parquet") else None
        if inside and inside.lake.kind == "Delta" and inside.current_files:
            parquet = readable_formats()["parquet"]
            return [_Candidate(folder / path, parquet) for path in inside.current_files]
        entries = [e for e in visible_entries(folder) if not self._is_output(e.location)]
        its_format, files = parts_in(folder, entries, self.format, self.compression)
        if files:
            return [_Candidate(file, its_format, Membership(folder.path)) for file in files]
        found = self._as_folder_format(folder, ["10x"])
        if found:
            return found
        if inside and not inside.current_files:  # a partition whose rows were all deleted
            return []
        raise self._no_data_in(folder, entries)

    def _no_data_in(self, folder: Location, entries: list[Entry]) -> InputError:
        example = next((e.location for e in entries if ".mtx" in e.location.name), None)
        if example is None:
            cure = f"Name a file, or a glob like {folder}/*.csv; for parts, pass their format=."
        elif example.parent.path != folder.path:
            cure = f"Name the folder that holds the matrix, such as {example.parent}."
        else:
            cure = f"Name a file, or a glob like {folder}/*.mtx."
        kinds = self.format.name if self.format else "Parquet, Zarr or 10x"
        return InputError(f"{folder} is a folder, and holds no {kinds} data, nor parts. {cure}")

    def _formats(self, *names: str) -> list[Format]:
        """Returns the named formats, without those that the user's `format=` rules out."""
        formats = [readable_formats()[name] for name in names]
        return [format for format in formats if self.format in (None, format)]

    def _as_folder_format(self, folder: Location, names: list[str]) -> list[_Candidate]:
        """Returns the folder's files in the first of these formats that claims some."""
        for format in self._formats(*names):
            files = format.files_in(folder) if format.files_in else []
            found = [_Candidate(file, format) for file in files if not self._is_output(file)]
            if found:
                return found
        return []

    def _current(
        self, addresses: list[Location], expanded: list[list[_Candidate]]
    ) -> list[_Recognised]:
        """Opens each address's files, and leaves out those that their table's log has retired."""
        everything = [each for found in expanded for each in found]
        opened = list(in_parallel(self._open, everything, PARALLEL_REQUESTS))
        lakes = self._lakes.around(each.file.location.parent for each in opened if _is_data(each))
        kept = []
        remaining = iter(opened)
        for address, found in zip(addresses, expanded, strict=True):
            current = []
            for asked, each in zip(found, remaining, strict=False):
                inside = lakes.get(str(asked.location.parent)) if _is_data(each) else None
                if inside is None:
                    current.append(each)
                elif asked.location.name in inside.current_files:
                    membership = inside.current_files[asked.location.name]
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
        """Drops repeated sources. A source of several files is known by its first."""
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
        """Tells whether a file is one that a job writes in `dest`."""
        if self.dest is None:
            return False
        place, dest = f"{location.place}/", f"{self.dest.place}/"
        if not place.startswith(dest):
            return False
        within = place.removeprefix(dest)
        return not within or is_written_by_jobs(within.split("/")[0])

    def _open(self, found: _Candidate) -> _Recognised:
        location, format = found.location, found.format
        stamp = format.stamp(location) if format else location.stamp()
        location.require_ranges()
        file = replace(source_file(location, stamp, self.compression), membership=found.membership)
        _refuse_known_mistakes(file)
        if format is None:
            format = format_of(file, self.options)
            if format.stamp is not Location.stamp:
                file = replace(file, stamp=format.stamp(location))
        return _Recognised(format, file)


def _refuse_known_mistakes(file: SourceFile) -> None:
    head = file.head()
    if head[257:262] == b"ustar":
        raise InputError(f"{file} is a tar archive. Unpack it (tar -xf), and name the file inside.")
    if head.startswith((b"\x93NUMPY", b"MATLAB ")):
        raise InputError(f"{file} is a NumPy or MATLAB file. Load it, and pass the array.")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(f"{file} is saved as UTF-16 or UTF-32 text. Save it as UTF-8.")


def _is_data(opened: _Recognised) -> bool:
    """Tells whether a table's log could list this file. A failed writer may leave it empty."""
    return opened.format.name == "parquet" or not opened.file.stamp.n_bytes


def without_repeats(files: Sequence[Location]) -> list[int]:
    """Returns one position for each distinct file, in order.

    Globs may overlap, and links may lead to listed files. The position with the fewest links wins,
    since the path of a link such as `latest` lacks the partition keys of its target.
    """
    listed = {_own_path(file.path) for file in files if file.is_local}
    chosen: dict[Hashable, int] = {}
    for position in sorted(range(len(files)), key=lambda position: _n_links(files[position])):
        file = files[position]
        identity = _local_identity(file, listed) if file.is_local else _remote_identity(file)
        chosen.setdefault(identity, position)
    return sorted(chosen.values())


def _local_identity(file: Location, listed: Collection[str]) -> Hashable:
    """Follows a file's links, and returns the last path on the way that is listed.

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


def _n_links(file: Location) -> int:
    """Counts the links among the file and the folders above it."""
    if not file.is_local or file.place == file.path:
        return 0
    return _n_links(file.parent) + (1 if os.path.islink(file.path) else 0)


def _remote_identity(file: Location) -> Hashable:
    """Adds what `place` leaves out: an account, a query, and the archive around the file."""
    url, _, archive = without_caches(file.url, {})[0].partition("::")
    if file.is_web or archive:
        return replace(file, url=archive, options=())  # type: ignore[arg-type]
    host = url.partition("://")[2].partition("/")[0]
    return file.place, host if "@" in host else ""
