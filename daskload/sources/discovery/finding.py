"""From the addresses that a user gives to the files that they mean."""

from functools import partial

from fsspec.compression import compr
from fsspec.utils import infer_compression

from daskload.segments.stored.destination import is_written_by_jobs
from daskload.sources.discovery import patterns
from daskload.sources.discovery.ordering import natural_order
from daskload.sources.discovery.registry import format_of, readable_formats
from daskload.sources.interface import Format, ReadOptions
from daskload.sources.text.files import SourceFile
from daskload.storage.failures import MissingFileError, StorageError
from daskload.storage.location import Location
from daskload.support.errors import InputError
from daskload.support.threads import in_parallel

_PARALLEL_REQUESTS = 16


def find_files(
    addresses: list[Location],
    format: Format | None,
    compression: str | None,
    options: ReadOptions,
    dest: Location,
) -> tuple[Format, list[SourceFile]]:
    """Expand globs and folders, in order, and settle the one format that all must be in.

    They never yield what the conversion itself writes in `dest`.
    """
    if compression != "infer" and compression not in compr:
        known = ", ".join(map(repr, ["infer", *compr]))
        raise ValueError(f"compression must be one of {known}; not {compression!r}.")
    try:
        matches = (match for address in addresses for match in _matches(address, dest))
        found = [pair for match in matches for pair in _files(match, format, dest)]
        files = list(in_parallel(partial(_open, compression), found, _PARALLEL_REQUESTS))
    except MissingFileError as error:
        raise InputError(f"{error} Check the name.") from None
    except StorageError as error:
        raise InputError(str(error)) from None
    formats = [
        its_format or format_of(file, options)
        for (its_format, _), file in zip(found, files, strict=True)
    ]
    for file, its_format in zip(files, formats, strict=True):
        if its_format is not formats[0]:
            raise InputError(
                f"{files[0]} looks like {formats[0].name} and {file} like {its_format.name}, but "
                f"stacked files share one format. Leave one out, or pass "
                f"{options.keyword('format')}=."
            )
    return formats[0], files


def _matches(address: Location, dest: Location) -> list[Location]:
    if not patterns.is_pattern(address):
        return [address]
    matches = natural_order(m for m in patterns.matches(address) if not _is_output(m, dest))
    if not matches:
        raise InputError(f"No file matches {address}. Check the pattern.")
    return matches


def _files(
    address: Location, format: Format | None, dest: Location
) -> list[tuple[Format | None, Location]]:
    if address.is_web or not address.is_folder():
        return [(format, address)]
    candidates = [f for f in ([format] if format else readable_formats().values()) if f.files_in]
    for candidate in candidates:
        listed = candidate.files_in(address) if candidate.files_in else []
        if files := [file for file in listed if not _is_output(file, dest)]:
            return [(candidate, file) for file in files]
    kinds = f", and holds no {' or '.join(f.name for f in candidates)} data" if candidates else ""
    raise InputError(f"{address} is a folder{kinds}. Name a file, or a glob like {address}/*.mtx.")


def _is_output(location: Location, dest: Location) -> bool:
    before, inside, within = f"{location.place}/".partition(f"{dest.place}/")
    return bool(inside) and not before and (not within or is_written_by_jobs(within.split("/")[0]))


def _open(compression: str | None, found: tuple[Format | None, Location]) -> SourceFile:
    format, location = found
    stamp = format.stamp(location) if format else location.stamp()
    location.require_ranges()
    codec = infer_compression(location.name) if compression == "infer" else compression
    file = SourceFile(location, stamp, codec)
    head = file.head()
    if head[257:262] == b"ustar":
        raise InputError(f"{file} is a tar archive. Unpack it (tar -xf), and name the file inside.")
    if head.startswith((b"\x93NUMPY", b"MATLAB ")):
        raise InputError(f"{file} is a NumPy or MATLAB file. Load it, and pass the array.")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(f"{file} is saved as UTF-16 or UTF-32 text. Save it as UTF-8.")
    return file
