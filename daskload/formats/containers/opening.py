"""Opens an HDF5 file or a Zarr store, and tells whether any of its files has changed.

HDF5 is read through a stream, so that it may lie in any storage. But HDF5 then takes that stream
for every file that it is asked to open: an external link would lead back into the same file, and a
virtual dataset would crash. So those are opened by the file's path instead.
"""

from __future__ import annotations

import os
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

from daskload.core.digests import digest
from daskload.core.errors import DaskloadError, InputError
from daskload.core.libraries import library
from daskload.core.threads import collector_paused
from daskload.formats.text.files import SourceFile, reading_source
from daskload.storage.destination import is_written_by_jobs
from daskload.storage.filesystems.base import Stamp
from daskload.storage.location import Location

_MOST_LINKS = 16  # in a row, as in HDF5 itself

ROOT_FILES = ("zarr.json", ".zgroup", ".zarray")  # of Zarr 3, and of Zarr 2's groups and arrays


@contextmanager
def opened(file: SourceFile) -> Iterator[Any]:
    """Yields the store's root group or array, and reports faults in it as bad input."""
    location = file.location
    is_zipped = location.name.lower().endswith(".zip") and not file.compression
    is_zarr = is_zipped or location.name in ROOT_FILES
    try:
        if is_zarr:
            library("zarr", f"{file} can be read")
            from daskload.formats.containers.zarr_store import open_folder, open_zip

            store = open_zip(file, ROOT_FILES) if is_zipped else open_folder(file)
            with reading_source(), store as root:
                yield root
        else:
            with _open_hdf5(file) as root:
                yield root
    except DaskloadError:
        raise
    except (LookupError, OSError, RuntimeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{file} cannot be read as {'Zarr' if is_zarr else 'HDF5'} in the layout expected: "
            f"{location.scrubbed(error)}. If it was cut short, fetch or write it again."
        ) from None


def is_store(file: SourceFile, head: bytes) -> bool:
    name = file.location.name
    return head.startswith(b"\x89HDF") or name in ROOT_FILES or name.lower().endswith(".zarr.zip")


def root_file(folder: Location, *, is_array: bool) -> list[Location]:
    """Returns a folder's root metadata file, if it is a Zarr array or group, as asked."""
    names = [n for n in ROOT_FILES if (folder / n).exists()] if folder.is_web else folder.names()
    if "zarr.json" in names:
        text = b"".join((folder / "zarr.json").read().split())
        has_array = b'"node_type":"group"' not in text
        return [folder / "zarr.json"] if has_array == is_array else []
    name = ".zarray" if is_array else ".zgroup"
    return [folder / name] if name in names else []


def folder_of(file: SourceFile) -> str | None:
    return str(file.location.parent) if file.location.name in ROOT_FILES else None


def stamp(file: Location) -> Stamp:
    """Stamps all of a store's files together, since an edit of one leaves the root alone."""
    root = file.stamp()
    stamps = _stamps_of_members(file)
    if not stamps:
        return root
    versions = [(path, each.n_bytes, each.version) for path, each in stamps]
    if root.change_mark:
        root = root._replace(change_mark=digest(repr([each.change_mark for _, each in stamps])))
    return root._replace(fine_version=digest(repr(versions)))


def _stamps_of_members(file: Location) -> list[tuple[str, Stamp]]:
    if file.name not in ROOT_FILES:
        is_hdf5 = file.is_local and not file.name.lower().endswith(".zip")
        linked = map(Location.parse, _linked_files(file.path) if is_hdf5 else ())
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
def _open_hdf5(file: SourceFile) -> Iterator[_Hdf5Group]:
    h5py = library("h5py", f"{file} can be read")
    with ExitStack() as stack:
        # h5py holds its lock while it waits for the stream. If a thread that serves the stream
        # collected any h5py object meanwhile, it would wait for that lock for ever.
        if file.compression or not file.location.is_local:
            stack.enter_context(collector_paused())
        root = stack.enter_context(h5py.File(stack.enter_context(file.open())))
        yield _Hdf5Group(_Hdf5File(file, root, stack), root, "/")


class _Hdf5Group:
    """Wraps what the readers use of an h5py group, and checks each array that is looked up."""

    def __init__(self, file: _Hdf5File, group: Any, path: str) -> None:
        self._file, self._group, self._path = file, group, path
        self.attrs = group.attrs
        self.filename = str(file.source)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._group))

    def __contains__(self, path: str) -> bool:
        """Counts a link wherever it leads, as one that is never read need not be sound."""
        folder, _, name = path.rpartition("/")
        try:
            parent = self._find(folder)
        except InputError:
            return False
        return isinstance(parent, _Hdf5Group) and bool(parent._group.id.links.exists(name.encode()))

    def __getitem__(self, path: str) -> Any:
        node = self.get(path)
        if node is None:
            raise KeyError(posixpath.join(self._path, path))
        return node

    def get(self, path: str) -> Any:
        node = self._find(path)
        if hasattr(node, "dtype"):
            self._file.require_readable(node, posixpath.join(self._path, path))
        return node

    def _find(self, path: str, n_links: int = 0) -> Any:
        node: Any = self
        for name in filter(None, path.split("/")):
            node = node._child(name, n_links) if isinstance(node, _Hdf5Group) else None
        return node

    def _child(self, name: str, n_links: int) -> Any:
        file = self._file
        path = posixpath.join(self._path, name)
        link = self._group.get(name, getlink=True)
        is_streamed = self._group.file == file.root
        if link is None or n_links > _MOST_LINKS:
            return None
        if is_streamed and isinstance(link, file.h5py.SoftLink):
            target = posixpath.normpath(posixpath.join(self._path, link.path))
            return _Hdf5Group(file, file.root, "/")._find(target, n_links + 1)
        if isinstance(link, file.h5py.ExternalLink):
            node = file.by_path(path)
        else:
            node = self._group[name]
            if is_streamed and isinstance(node, file.h5py.Dataset) and _lies_apart(node):
                node = file.by_path(path)
        return _Hdf5Group(file, node, path) if isinstance(node, file.h5py.Group) else node


class _Hdf5File:
    def __init__(self, source: SourceFile, root: Any, stack: ExitStack) -> None:
        self.source, self.root, self._stack = source, root, stack
        self.h5py = library("h5py", f"{source} can be read")

    def by_path(self, path: str) -> Any:
        if self.source.compression or not self.source.location.is_local:
            raise InputError(
                f"{self.source}: {path} is a link or a virtual dataset, which HDF5 follows only in "
                "a plain file on a local disk. Copy the file there, with those that it refers to."
            )
        node = self._root_by_path.get(path)
        if node is None:
            raise self._missing(path, "another file, which lacks it or is not there")
        return node

    def require_readable(self, array: Any, path: str) -> None:
        if array.is_virtual:
            self._require_sources(array, path)
        self._require_filters(array, path)

    def _require_sources(self, array: Any, path: str) -> None:
        # HDF5 gives zeros in place of a virtual dataset's source that it cannot find.
        for _, name, inner, _ in array.virtual_sources():
            holder = array.file.filename
            other = holder if name == "." else _resolved(holder, name)
            if other is None:
                raise self._missing(path, f"{name}, which is not there")
            with self.h5py.File(other) as root:
                source = root.get(inner)
                if source is None:
                    raise self._missing(path, f"{name}, which has no {inner}")
                self.require_readable(source, path)

    def _require_filters(self, array: Any, path: str) -> None:
        settings = array.id.get_create_plist()
        for number, _, _, label in map(settings.get_filter, range(settings.get_nfilters())):
            what = f"{self.source}: {path} is compressed with the HDF5 filter {number}"
            if not self.h5py.h5z.filter_avail(number):
                library(
                    "hdf5plugin", f"{what}, so it can be read"
                )  # which adds zstd, Blosc, LZ4 and more
            if not self.h5py.h5z.filter_avail(number):
                raise InputError(
                    f"{what} ({label.decode(errors='replace') or 'unnamed'}), which hdf5plugin "
                    "lacks. Name its plugin's folder in HDF5_PLUGIN_PATH, or write the file again "
                    'with compression="gzip".'
                )

    @cached_property
    def _root_by_path(self) -> Any:
        return self._stack.enter_context(self.h5py.File(self.source.location.path))

    def _missing(self, path: str, place: str) -> InputError:
        return InputError(
            f"{self.source}: {path} lies in {place}. Put the file that it was written with beside "
            "this one."
        )


def _lies_apart(array: Any) -> bool:
    return bool(array.is_virtual or array.external)


def _linked_files(path: str) -> list[str]:
    """Lists the other files in which a local HDF5 file keeps arrays, directly or not."""
    h5py = library("h5py", f"{path} can be read")
    paths = [os.path.realpath(path)]
    for holder in paths:  # which grows as more are found
        # Whoever reads a damaged file will say what is wrong with it.
        with (
            suppress(LookupError, OSError, RuntimeError, ValueError),
            open(holder, "rb") as stream,
            h5py.File(stream) as root,
        ):
            found = (_resolved(holder, name) for name in _names_of_files(h5py, root))
            paths += sorted({other for other in found if other and other not in paths})
    return paths[1:]


def _names_of_files(h5py: Any, root: Any) -> list[str]:
    links: list[tuple[str, Any]] = []
    root.visititems_links(lambda path, link: links.append((path, link)))
    names = [link.filename for _, link in links if isinstance(link, h5py.ExternalLink)]
    nodes = (root[path] for path, link in links if isinstance(link, h5py.HardLink))
    for array in (node for node in nodes if isinstance(node, h5py.Dataset)):
        if array.is_virtual:
            names += [each.file_name for each in array.virtual_sources()]
        names += [name for name, _, _ in array.external or ()]
    return names


def _resolved(holder: str, name: str) -> str | None:
    """Finds a file that `holder` names where HDF5 does: as named, beside it, or from here."""
    relative = os.path.basename(name) if os.path.isabs(name) else name
    folders = [os.path.dirname(holder), "", os.path.dirname(os.path.realpath(holder))]
    places = [name] if os.path.isabs(name) else []
    places += [os.path.join(folder, relative) for folder in folders]
    return next((os.path.realpath(place) for place in places if os.path.isfile(place)), None)
