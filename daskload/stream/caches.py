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

from daskload.core.gather import take_rows
from daskload.core.rows import Rows
from daskload.dataset.view import View
from daskload.store.columns import from_table, to_columns, to_table
from daskload.store.location import Location, StorageError, Url

_SUFFIX = ".rows"
_SHARED_MEMORY = "/dev/shm"

logger = logging.getLogger("daskload")


class Cache(Protocol):
    def get(self, group: int) -> Rows | None: ...

    def put(self, group: int, rows: Rows) -> None: ...


def open_cache(
    cache: Url | None, max_bytes: int | None, view: View, *, across_processes: bool
) -> Cache | None:
    if cache is None:
        return None
    if cache != "memory":
        if "://" in os.fspath(cache):
            raise ValueError('cache must be "memory" or a folder on a local disk, not a URL.')
        folder = Path(cache).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        half = (shutil.disk_usage(folder).free + _bytes_in(folder)) // 2
        return FolderCache(folder, half if max_bytes is None else max_bytes, view)
    max_bytes = psutil.virtual_memory().total // 4 if max_bytes is None else max_bytes
    return _shared_memory_cache(max_bytes, view) if across_processes else MemoryCache(max_bytes)


class MemoryCache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = self._free_bytes = max_bytes
        self._groups: dict[int, Rows] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryCache, (self._max_bytes,)

    def get(self, group: int) -> Rows | None:
        return self._groups.get(group)

    def put(self, group: int, rows: Rows) -> None:
        with self._lock:
            if group in self._groups or rows.n_bytes > self._free_bytes:
                return
            self._free_bytes -= rows.n_bytes
            self._groups[group] = rows
        self._groups[group] = take_rows(rows, slice(None))  # a decoder's arrays have room to spare


class FolderCache:
    """A file for each group: an Arrow stream, which maps into memory as it is, then its CRC-32."""

    def __init__(self, root: Path, max_bytes: int, view: View) -> None:
        self._root, self._max_bytes = root, max_bytes
        self._prefix = f"{view.store.manifest.id}-{view.id}"
        self._schema = view.store.manifest.schema
        self._checked: set[tuple[int, int]] = set()
        self._is_full = False

    def get(self, group: int) -> Rows | None:
        try:
            with pa.memory_map(str(self._path(group))) as file:
                identity, data = (group, os.fstat(file.fileno()).st_mtime_ns), file.read_buffer()
            stream = data[: max(len(data) - 4, 0)]
            if identity not in self._checked and data[len(stream) :] != _trailer(stream):
                raise ValueError("checksum")
            self._checked.add(identity)
            return from_table(pa.ipc.open_stream(stream).read_all(), self._schema)
        except FileNotFoundError:
            return None
        except (OSError, ValueError):  # damaged, perhaps by a power cut: read the source again
            with suppress(OSError):
                self._path(group).unlink()
            self._is_full = False
            return None

    def put(self, group: int, rows: Rows) -> None:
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
                if not self._path(group).exists():
                    self._reserve(len(data) + 4)
                    Location.parse(self._path(group)).write(data, _trailer(data))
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

    def _path(self, group: int) -> Path:
        return self._root / f"{self._prefix}-{group}{_SUFFIX}"


def _trailer(data: Any) -> pa.Buffer:
    return pa.py_buffer(crc32(data).to_bytes(4, "little"))


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob(f"*{_SUFFIX}"))


def _shared_memory_cache(max_bytes: int, view: View) -> FolderCache:
    """DataLoader workers end with each epoch and swap groups, so theirs must be one cache."""
    parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
    folder = Path(tempfile.mkdtemp(prefix="daskload-", dir=parent))
    # Batches cross between processes through the same space.
    cache = FolderCache(folder, min(max_bytes, shutil.disk_usage(folder).free // 2), view)
    weakref.finalize(cache, _remove_if_owner, folder, os.getpid())
    return cache


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
