"""Lets zarr read through a `Location`: from any storage, with its credentials and retries."""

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
from zarr.abc.store import Store

from daskload.core.arrays import KIB
from daskload.core.threads import Threads
from daskload.formats.text.files import SourceFile
from daskload.storage.errors import MissingFileError, StorageError, UnavailableError
from daskload.storage.location import Location

_PARALLEL_REQUESTS = 8


class _Files(Protocol):
    def read(self, key: str, span: Callable[[int], range]) -> bytes | None:
        """`span` gives the bytes wanted of a file of some size. None if there is no such file."""

    def names(self, prefix: str) -> list[str]: ...


@contextmanager
def open_folder(root_file: SourceFile) -> Iterator[Any]:
    with _open(_Folder(root_file.location.parent)) as root:
        yield root


@contextmanager
def open_zip(file: SourceFile, root_files: tuple[str, ...]) -> Iterator[Any]:
    with (
        file.open(64 * KIB) as stream,
        zipfile.ZipFile(stream) as zip,
        _open(_Zip(zip, root_files)) as root,
    ):
        yield root


@contextmanager
def _open(files: _Files) -> Iterator[Any]:
    with Threads() as threads:
        store = _Store(files, threads.pool(_PARALLEL_REQUESTS, "zarr"))
        metadata = json.loads(files.read("zarr.json", range) or "{}")
        is_array = (
            metadata.get("node_type") == "array" if metadata else files.read(".zarray", range)
        )
        # Consolidated metadata is a copy, which an edit in place leaves stale.
        open_group = partial(zarr.open_group, use_consolidated=False)
        yield (zarr.open_array if is_array else open_group)(store, mode="r")


class _Folder:
    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def read(self, key: str, span: Callable[[int], range]) -> bytes | None:
        file = self._folder / key
        try:
            wanted = span(file.stamp().n_bytes)  # or an answer cut short would pass for damage
            file.read_into(data := bytearray(len(wanted)), wanted.start)
        except MissingFileError:
            return None
        return bytes(data)

    def names(self, prefix: str) -> list[str]:
        """Listings serve messages alone, so a server that refuses them can still be read."""
        try:
            return [] if self._folder.is_web else (self._folder / prefix).names()
        except UnavailableError:
            raise
        except StorageError:
            return []


class _Zip:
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
        if (info := self._members.get(key)) is None:
            return None
        wanted = span(info.file_size)
        with self._turn, self._zip.open(info) as member:
            member.seek(wanted.start)
            return member.read(len(wanted))

    def names(self, prefix: str) -> list[str]:
        start = f"{prefix}/".lstrip("/")
        keys = (key.removeprefix(start) for key in self._members if key.startswith(start))
        return sorted({key.partition("/")[0] for key in keys})


class _Store(Store):  # type: ignore[misc]
    supports_writes = supports_partial_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, files: _Files, pool: Executor) -> None:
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
    if byte_range is None:
        return range(n_bytes)
    if hasattr(byte_range, "suffix"):
        return range(max(n_bytes - byte_range.suffix, 0), n_bytes)
    if hasattr(byte_range, "offset"):
        return range(byte_range.offset, n_bytes)
    return range(byte_range.start, min(byte_range.end, n_bytes))
