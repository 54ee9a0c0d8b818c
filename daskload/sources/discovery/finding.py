"""From the addresses that a user gives to the files that they mean."""

import logging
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
from daskload.sources.interface import Format, ReadOptions
from daskload.sources.text.files import Membership, SourceFile
from daskload.storage import patterns
from daskload.storage.failures import MissingFileError, StorageError
from daskload.storage.location import Location
from daskload.storage.patterns import natural_order
from daskload.support.errors import InputError
from daskload.support.threads import in_parallel


class Found(NamedTuple):
    location: Location
    format: Format | None  # if it was given, or the file's folder has shown it
    membership: Membership | None = None
    is_named: bool = False  # by the user, and not by way of a folder or a glob


@dataclass(frozen=True)
class Search:
    """The files of one argument. They never include what the conversion writes in `dest`."""

    format: Format | None
    compression: str | None
    options: ReadOptions
    dest: Location | None
    _lakes: Lakes = field(default_factory=Lakes)

    def find(self, addresses: list[Location]) -> tuple[Format, list[SourceFile]]:
        """Expand globs and folders, in order, and settle the one format that all must be in."""
        if self.compression != "infer" and self.compression not in compr:
            known = ", ".join(map(repr, ["infer", *compr]))
            raise ValueError(f"compression must be one of {known}; not {self.compression!r}.")
        try:
            found = [each for address in addresses for each in self._expanded(address)]
            if self.format and self.format.companions:
                together = self.format.companions([each.location for each in found])
                found = [Found(location, self.format) for location in together]
            opened = list(in_parallel(self._open, found, PARALLEL_REQUESTS))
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
        return format, [file for _, file in opened]

    def _expanded(self, address: Location) -> list[Found]:
        if not patterns.is_pattern(address):
            found = self._current(self._files(address, is_named=True))
            if not found:
                raise InputError(f"The Delta table at {address} holds no rows. Check the address.")
            return found
        matches = natural_order(m for m in self._matches(address) if not self._is_output(m))
        if not (found := self._current([each for m in matches for each in self._files(m)])):
            raise InputError(f"No file matches {address}. Check the pattern.")
        return found

    def _matches(self, pattern: Location) -> list[Location]:
        asked = set(pattern.path.split("/"))
        return [
            match
            for match in patterns.matches(pattern)
            if not any(map(is_record, set(match.path.split("/")) - asked))
        ]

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
        if (lake := self._lakes.around(folder)) and self._formats("parquet"):
            parquet, prefix = readable_formats()["parquet"], f"{folder.path}/"
            paths = [path for path in self._lakes.current_files(*lake) if path.startswith(prefix)]
            return [Found(replace(folder, path=path), parquet) for path in paths]
        entries = [e for e in visible_entries(folder) if not self._is_output(e.location)]
        its_format, files = parts_in(folder, entries, self.format, self.compression)
        if files:
            return [Found(file, its_format, Membership(folder.path)) for file in files]
        for format in self._formats("10x"):
            if found := self._of_format(folder, format):
                return found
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

    def _current(self, found: list[Found]) -> list[Found]:
        """Without the Parquet files that their table's log has retired."""
        kept = []
        self._lakes.look_around(f.location.parent for f in found if _is_parquet(f.location))
        for each in found:
            file = each.location
            if not (_is_parquet(file) and (lake := self._lakes.around(file.parent))):
                kept.append(each)
            elif each.is_named:
                logging.getLogger("daskload").warning(
                    "%s is one file of the %s table %s, and may hold rows that were deleted since.",
                    *(file, *lake),
                )
                kept.append(each)
            elif membership := self._lakes.current_files(*lake).get(file.path):
                kept.append(each._replace(membership=membership))
        return kept

    def _is_output(self, location: Location) -> bool:
        if self.dest is None:
            return False
        before, inside, within = f"{location.place}/".partition(f"{self.dest.place}/")
        is_ours = not within or is_written_by_jobs(within.split("/")[0])
        return bool(inside) and not before and is_ours

    def _open(self, found: Found) -> tuple[Format, SourceFile]:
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
        return format or format_of(file, self.options), file


def _is_parquet(file: Location) -> bool:
    return file.name.endswith(".parquet")
