"""Keep decoded row groups, so that later epochs neither fetch nor decode them.

A full cache takes nothing more and evicts nothing. An epoch reads each group once, so evicting
the least recently used would throw out every group before its next use.
"""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import psutil
import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.table.gather import take_rows
from daskload.table.rows import Rows
from daskload.support.system import available_memory
from daskload.segments.stored.columns import from_table, to_columns, to_table
from daskload.storage.failures import StorageError
from daskload.storage.location import Location, Url
from daskload.segments.stored.manifest import Schema

_SUFFIX = ".rows"
_SHARED_MEMORY = "/dev/shm"

logger = logging.getLogger("daskload")


class Cache(Protocol):
    def get(self, key: str, schema: Schema) -> Rows | None: ...

    def put(self, key: str, rows: Rows) -> None: ...


def open_cache(cache: Url | None, max_bytes: int | None, *, across_processes: bool) -> Cache | None:
    if cache is None:
        return None
    if cache != "memory":
        if not isinstance(cache, str | os.PathLike) or "://" in os.fspath(cache):
            raise ValueError('cache must be "memory" or a folder on a local disk.')
        folder = Path(cache).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        half = (shutil.disk_usage(folder).free + _bytes_in(folder)) // 2
        return FolderCache(folder, half if max_bytes is None else max_bytes)
    if max_bytes is None:
        max_bytes = available_memory() // (4 * int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    return _shared_memory_cache(max_bytes) if across_processes else MemoryCache(max_bytes)


class MemoryCache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = self._free_bytes = max_bytes
        self._groups: dict[str, Rows] = {}
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may copy a held one

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryCache, (self._max_bytes,)

    def get(self, key: str, schema: Schema) -> Rows | None:
        return self._groups.get(key)

    def put(self, key: str, rows: Rows) -> None:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if key in self._groups or rows.n_bytes > self._free_bytes:
                return
            self._free_bytes -= rows.n_bytes
            self._groups[key] = rows
        self._groups[key] = take_rows(rows, slice(None))  # a decoder's arrays have room to spare


class FolderCache:
    """A file for each group: an Arrow stream, which maps into memory as it is, then its CRC-32."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root, self._max_bytes = root, max_bytes
        self._checked: set[tuple[str, int]] = set()
        self._is_full = False

    def get(self, key: str, schema: Schema) -> Rows | None:
        try:
            with pa.memory_map(str(self._path(key))) as file:
                identity, data = (key, os.fstat(file.fileno()).st_mtime_ns), file.read_buffer()
            stream = data[: max(len(data) - 4, 0)]
            if identity not in self._checked and data[len(stream) :] != _trailer(stream):
                raise ValueError("checksum")
            self._checked.add(identity)
            return from_table(pa.ipc.open_stream(stream).read_all(), schema)
        except FileNotFoundError:
            return None
        except (OSError, ValueError):  # damaged, perhaps by a power cut: read the source again
            with suppress(OSError):
                self._path(key).unlink()
            self._is_full = False
            return None

    def put(self, key: str, rows: Rows) -> None:
        from filelock import FileLock  # slow to import

        if self._is_full:
            return
        table, sink = to_table(to_columns(rows)), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        data = sink.getvalue()
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            with FileLock(self._root / "daskload.lock"):
                if not self._path(key).exists():
                    self._reserve(len(data) + 4)
                    Location.parse(self._path(key)).write(data, _trailer(data))
        except (OSError, StorageError) as error:
            if not self._is_full:
                logger.warning("The cache in %s takes no more rows: %s", self._root, error)
            self._is_full = True

    def _reserve(self, n_bytes: int) -> None:
        """A ledger spares listing the folder. It can only be too high, so a high one is redone."""
        ledger, used = self._root / "daskload.used", self._max_bytes
        with suppress(OSError, ValueError):
            used = int(ledger.read_text())
        if used + n_bytes > self._max_bytes:
            for half_written in self._root.glob(f".*{_SUFFIX}.*.tmp"):  # its writer held our lock
                half_written.unlink()
            used = _bytes_in(self._root)
        if used + n_bytes > self._max_bytes:
            raise OSError(
                f"it has reached {self._max_bytes:,} bytes. Raise cache_bytes, or empty it."
            )
        ledger.write_text(str(used + n_bytes))

    def _path(self, key: str) -> Path:
        return self._root / f"{key}{_SUFFIX}"


def _trailer(data: Any) -> pa.Buffer:
    return pa.py_buffer(crc32(data).to_bytes(4, "little"))


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob(f"*{_SUFFIX}"))


def _shared_memory_cache(max_bytes: int) -> FolderCache:
    """DataLoader workers end with each epoch and swap groups, so theirs must be one cache."""
    parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
    folder = Path(tempfile.mkdtemp(prefix=f"daskload-cache-{os.getpid()}-", dir=parent))
    for other in folder.parent.glob("daskload-cache-*-*"):  # of owners that were killed
        if (owner := other.name.split("-")[2]).isdigit() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(other, ignore_errors=True)
    # Batches cross between processes through the same space.
    cache = FolderCache(folder, min(max_bytes, shutil.disk_usage(folder).free // 2))
    weakref.finalize(cache, _remove_if_owner, folder, os.getpid())
    return cache


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
