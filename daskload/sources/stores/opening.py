"""Finds a store's root, tells whether it has changed, and opens it."""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from daskload.segments.stored.destination import is_written_by_jobs
from daskload.sources.libraries import library
from daskload.sources.stores import hdf5
from daskload.sources.text.files import SourceFile, reading_source
from daskload.storage.filesystems.base import Stamp
from daskload.storage.location import Location
from daskload.support.errors import DaskloadError, InputError

ROOT_FILES = ("zarr.json", ".zgroup", ".zarray")  # of Zarr 3, and of Zarr 2's groups and arrays


def is_store(file: SourceFile, head: bytes) -> bool:
    name = file.location.name
    return head.startswith(b"\x89HDF") or name in ROOT_FILES or name.lower().endswith(".zarr.zip")


def root_file(folder: Location, *, is_array: bool) -> list[Location]:
    """A Zarr folder is known by its root's metadata."""
    names = [n for n in ROOT_FILES if (folder / n).exists()] if folder.is_web else folder.names()
    if "zarr.json" in names:
        text = b"".join((folder / "zarr.json").read().split())
        return [folder / "zarr.json"] * (is_array != (b'"node_type":"group"' in text))
    return [folder / name for name in [".zarray" if is_array else ".zgroup"] if name in names]


def folder_of(file: SourceFile) -> str | None:
    return str(file.location.parent) if file.location.name in ROOT_FILES else None


def stamp(file: Location) -> Stamp:
    """Covers all of a store's files, since an edit of one leaves the root alone."""
    root, stamps = file.stamp(), _stamps_of_parts(file)
    if not stamps:
        return root
    versions = [(path, each.n_bytes, each.version) for path, each in stamps]
    marks = root.change_mark and _digest([each.change_mark for _, each in stamps])
    return root._replace(fine_version=_digest(versions), change_mark=marks)


def _stamps_of_parts(file: Location) -> list[tuple[str, Stamp]]:
    if file.name not in ROOT_FILES:
        is_hdf5 = file.is_local and not file.name.lower().endswith(".zip")
        linked = map(Location.parse, hdf5.linked_files(file.path) if is_hdf5 else ())
        return [(other.name, other.stamp()) for other in linked]
    if file.is_web:  # a web server need not list its folders
        return []
    entries = file.parent.walk(skip=lambda name: is_written_by_jobs(name) or name == ".DS_Store")
    return sorted(
        (entry.location.path.removeprefix(file.parent.path), entry.stamp)
        for entry in entries
        if not entry.is_folder
    )


@contextmanager
def opened(file: SourceFile) -> Iterator[Any]:
    location = file.location
    is_zipped = location.name.lower().endswith(".zip") and not file.compression
    is_zarr = is_zipped or location.name in ROOT_FILES
    try:
        if is_zarr:
            library("zarr", str(file))
            from daskload.sources.stores.zarr_store import open_folder, open_zip

            store = open_zip(file, ROOT_FILES) if is_zipped else open_folder(file)
            with reading_source(), store as root:
                yield root
        else:
            with hdf5.open_file(file) as root:
                yield root
    except DaskloadError:
        raise
    except (LookupError, OSError, RuntimeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{file} cannot be read as {'Zarr' if is_zarr else 'HDF5'} in the layout expected: "
            f"{location.scrubbed(error)}. If it was cut short, fetch or write it again."
        ) from None


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
