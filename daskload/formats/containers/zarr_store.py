"""Lets zarr read through a `Location`: from any storage, with its credentials and retries.

zarr's own stores cannot do this. `FsspecStore` calls an asynchronous fsspec filesystem directly,
which would pass by `Location`'s retries, its check for answers cut short, and its errors that hide
credentials. `ZipStore` opens only a local path, and finds no store in a zipped folder, whose name
comes before every key. `WrapperStore` only forwards to one of those.
"""

from __future__ import annotations

import asyncio
import builtins
import json
import threading
import zipfile
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import zarr
from zarr.abc.store import OffsetByteRequest, Store, SuffixByteRequest

from daskload.core.arrays import KIB
from daskload.core.threads import Threads
from daskload.formats.text.files import SourceFile
from daskload.storage.errors import MissingFileError, StorageError, UnavailableError
from daskload.storage.location import Location

_PARALLEL_REQUESTS = 8


@contextmanager
def open_folder(root_file: SourceFile) -> Iterator[Any]:
    with _open(_FolderFiles(root_file.location.parent)) as root:
        yield root


@contextmanager
def open_zip(file: SourceFile, root_files: tuple[str, ...]) -> Iterator[Any]:
    with (
        file.open(64 * KIB) as stream,
        zipfile.ZipFile(stream) as zip,
        _open(_ZipFiles(zip, root_files)) as root,
    ):
        yield root


@contextmanager
def _open(files: _StoreFiles) -> Iterator[Any]:
    with Threads() as threads:
        store = _ReadOnlyStore(files, threads.pool(_PARALLEL_REQUESTS, "zarr"))
        metadata = json.loads(files.read("zarr.json", range) or "{}")
        if metadata:
            is_array = metadata.get("node_type") == "array"
        else:
            is_array = bool(files.read(".zarray", range))
        if is_array:
            yield zarr.open_array(store, mode="r")
        else:
            # Consolidated metadata is a copy, which an edit in place leaves stale.
            yield zarr.open_group(store, mode="r", use_consolidated=False)


class _ReadOnlyStore(Store):  # type: ignore[misc]
    supports_writes = supports_partial_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, files: _StoreFiles, pool: Executor) -> None:
        super().__init__(read_only=True)
        self._files, self._pool = files, pool

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = await self._call(self._files.read, key, partial(_span, byte_range))
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> builtins.list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await self._call(self._files.read, key, lambda _: range(0)) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await self._call(self._files.names, prefix.strip("/")):
            if not name.startswith((".", "_daskload")):
                yield name

    async def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._pool.submit(function, *arguments))

    def _unsupported(self, *_: Any) -> AsyncIterator[str]:
        raise NotImplementedError("This store only reads, by key.")

    set = set_partial_values = delete = list = list_prefix = _unsupported


def _span(byte_range: Any, n_bytes: int) -> range:
    """Turns one of zarr's byte requests into a range of a file of `n_bytes`."""
    if byte_range is None:
        return range(n_bytes)
    if isinstance(byte_range, SuffixByteRequest):
        return range(max(n_bytes - byte_range.suffix, 0), n_bytes)
    if isinstance(byte_range, OffsetByteRequest):
        return range(byte_range.offset, n_bytes)
    return range(byte_range.start, min(byte_range.end, n_bytes))


class _StoreFiles(Protocol):
    def read(self, key: str, span: Callable[[int], range]) -> bytes | None:
        """Reads the bytes that `span` gives for the file's size. None if there is no such file."""

    def names(self, prefix: str) -> list[str]: ...


class _FolderFiles:
    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def read(self, key: str, span: Callable[[int], range]) -> bytes | None:
        file = self._folder / key
        try:
            wanted = span(file.stamp().n_bytes)  # or an answer cut short would pass for damage
            data = bytearray(len(wanted))
            file.read_into(data, wanted.start)
        except MissingFileError:
            return None
        return bytes(data)

    def names(self, prefix: str) -> list[str]:
        """Lists a folder, or nothing if that is refused: listings only serve messages."""
        try:
            return [] if self._folder.is_web else (self._folder / prefix).names()
        except UnavailableError:
            raise
        except StorageError:
            return []


class _ZipFiles:
    def __init__(self, zip: zipfile.ZipFile, root_files: tuple[str, ...]) -> None:
        # Zipping a folder puts its name before every key.
        roots = (name.rpartition("/") for name in zip.namelist())
        top = min((a + b for a, b, name in roots if name in root_files), key=len, default="")
        self._zip = zip
        # Members share one file's position, and some Pythons seek from wherever that is.
        self._turn = threading.Lock()
        self._members = {
            info.filename.removeprefix(top): info
            for info in zip.infolist()
            if info.filename.startswith(top) and not info.is_dir()
        }

    def read(self, key: str, span: Callable[[int], range]) -> bytes | None:
        info = self._members.get(key)
        if info is None:
            return None
        wanted = span(info.file_size)
        with self._turn, self._zip.open(info) as member:
            member.seek(wanted.start)
            return member.read(len(wanted))

    def names(self, prefix: str) -> list[str]:
        start = f"{prefix}/".lstrip("/")
        keys = (key.removeprefix(start) for key in self._members if key.startswith(start))
        return sorted({key.partition("/")[0] for key in keys})
