"""From the addresses that a user gives to the files that they mean."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fsspec.compression import compr

from daskload.segments.stored.destination import is_written_by_jobs
from daskload.sources.discovery.lakes import Lakes
from daskload.sources.discovery.parts import (
    PARALLEL_REQUESTS,
    is_record,
    parts_in,
    visible_entries,
)
from daskload.sources.discovery.registry import format_of, readable_formats, source_file
from daskload.sources.discovery.repeats import without_repeats
from daskload.sources.formats.tenx.pairing import n_files_of
from daskload.sources.interface import Format, ReadOptions
from daskload.sources.text.files import Membership, SourceFile
from daskload.storage import patterns
from daskload.storage.failures import MissingFileError, StorageError
from daskload.storage.location import Location
from daskload.storage.patterns import natural_order
from daskload.support.errors import InputError
from daskload.support.threads import in_parallel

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
