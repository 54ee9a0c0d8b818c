"""Keeps row groups as the gather reads them, so that later epochs neither fetch nor decode them.

A full cache takes nothing more and evicts nothing. An epoch reads each group once, so evicting
the least recently used would throw out every group before its next use.
"""

from __future__ import annotations

import json
import logging
import os
import shutil
import stat
import tempfile
import threading
import weakref
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.core.arrays import Array
from daskload.core.digests import digest
from daskload.core.errors import CorruptDatasetError
from daskload.core.gather import Block, Selection, confirmed
from daskload.core.packed_matrix import Backing, PackedMatrix, Packing
from daskload.core.rows import Column, Csr, Rows
from daskload.core.schema import MatrixType, Schema
from daskload.core.system import available_memory
from daskload.dataset.view import View
from daskload.loading.stats import ReadCounts
from daskload.storage.commit import make_private_folder
from daskload.storage.errors import StorageError
from daskload.storage.location import Location, Url
from daskload.storage.mapping import Mapping, Stamps, is_guarded

_SUFFIX = ".rows"
_LAYOUT = 2  # of a file. It is part of each key, so those of another are never read.
_SHARED_MEMORY = "/dev/shm"
_SHARED_PREFIX = "daskload-rows-"

logger = logging.getLogger("daskload")


class Cache(Protocol):
    is_full: bool
    max_bytes: int

    def get(self, key: str, schema: Schema) -> Block | None: ...

    def put(self, key: str, block: Block) -> None: ...


class CachedGroups:
    """Keeps one view's row groups in a cache, and counts the hits and misses."""

    def __init__(self, view: View, fields: list[str], cache: Cache, counts: ReadCounts) -> None:
        self._view = view
        self._fields = fields
        self._cache = cache
        self._counts = counts
        self._schema = view.segment.schema.only(fields)
        contents = json.dumps([_LAYOUT, fields, view.segment.version_of(fields)]).encode()
        self._prefix = f"{view.segment.id}-{view.id}-{digest(contents)}"

    def get(self, group: int) -> Block | None:
        block = self._cache.get(self._key(group), self._schema)
        if block is not None:
            self._counts.add(cache_hits=1)
        return block

    def put(self, group: int, block: Block) -> None:
        """Offers the cache a group that it lacked, and that was read from the dataset."""
        self._cache.put(self._key(group), block)
        self._counts.add(self._view.segment.stored_bytes(group, self._fields), cache_misses=1)

    def __call__(self, groups: list[int]) -> list[Block | None]:
        """Fills the cache for `RandomAccess`. A group that it has no room for gives None."""
        read = self._view.block_reader(self._fields)
        blocks = []
        for group in groups:
            block = self.get(group)
            if block is None and not self._cache.is_full:
                self.put(group, read(group))
                block = self._cache.get(self._key(group), self._schema)
            blocks.append(block)
        return blocks

    def _key(self, group: int) -> str:
        return f"{self._prefix}-{group}"


def open_cache(cache: Url | None, max_bytes: int | None, *, across_processes: bool) -> Cache | None:
    if cache is None:
        return None
    if cache != "memory":
        if not isinstance(cache, str | os.PathLike) or "://" in os.fspath(cache):
            raise ValueError('cache must be "memory" or a folder on a local disk.')
        folder = _private_folder(Path(cache).expanduser().resolve())
        half = (shutil.disk_usage(folder).free + _bytes_in(folder)) // 2
        return FolderCache(folder, half if max_bytes is None else max_bytes)
    if max_bytes is None:
        max_bytes = available_memory() // (4 * int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    return _shared_memory_cache(max_bytes) if across_processes else MemoryCache(max_bytes)


class MemoryCache:
    is_full = False  # a smaller group may still fit

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = self._free_bytes = max_bytes
        self._groups: dict[str, Block] = {}
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may copy a held one

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryCache, (self.max_bytes,)

    def get(self, key: str, schema: Schema) -> Block | None:
        return self._groups.get(key)

    def put(self, key: str, block: Block) -> None:
        share = block.n_rows / max(len(block.rows), 1)
        if key in self._groups or share * _n_bytes(block.rows) > self._free_bytes:
            return
        if block.places is None:  # its arrays may be mapped, or have room to spare
            rows = confirmed(block.backings, lambda: _copied(block.rows))
        else:
            rows = _own_rows(block)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if key not in self._groups and _n_bytes(rows) <= self._free_bytes:
                self._free_bytes -= _n_bytes(rows)
                self._groups[key] = Block(rows)


class KeptBlocks:
    """Keeps a small dataset's row groups mapped, which spares mapping and checking them again.

    It is no cache: the bytes are still those of the parts, which are watched for changes.
    """

    def __init__(self, most_private_bytes: int) -> None:
        self._most_bytes = self._free_bytes = most_private_bytes
        self._blocks: dict[int, Block] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptBlocks, (self._most_bytes,)

    def get(self, group: int) -> Block | None:
        return self._blocks.get(group)

    def keep(self, group: int, block: Block) -> None:
        if self._free_bytes <= 0 or group in self._blocks:
            return
        columns = block.rows.columns.values()
        arrays = (column.indices for column in columns if isinstance(column, PackedMatrix))
        if any(backing.maps(array) for array in arrays for backing in block.backings):
            self._free_bytes -= block.private_bytes
            self._blocks[group] = block


class FolderCache:
    """Keeps a file for each group: its arrays, ready to be mapped, and then their CRC-32."""

    def __init__(self, root: Path, max_bytes: int, *, is_watched: bool = True) -> None:
        """Files are watched for changes, unless only this loader knows where they are."""
        self._root, self.max_bytes, self._is_watched = root, max_bytes, is_watched
        self._checked: set[tuple[str, int]] = set()
        self.is_full = False

    def get(self, key: str, schema: Schema) -> Block | None:
        try:
            path = self._path(key)
            found = path.stat()
            identity = key, found.st_mtime_ns
            file = _CachedFile(path, found.st_size, is_watched=self._is_watched)

            def read() -> Rows:
                if identity not in self._checked:
                    file.verify()
                return _from_bytes(file.data[:-4], schema)

            rows = confirmed([file], read)
            self._checked.add(identity)
            return Block(rows, backing=file)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, CorruptDatasetError):  # as by a power cut: read the source
            with suppress(OSError):
                self._path(key).unlink()
            self.is_full = False
            return None

    def put(self, key: str, block: Block) -> None:
        from filelock import FileLock  # slow to import

        if self.is_full:
            return
        data = confirmed(block.backings, lambda: _to_bytes(_own_rows(block)))
        try:
            make_private_folder(self._root, "cache")  # it may have been deleted
            with FileLock(self._root / "daskload.lock"):
                if not self._path(key).exists():
                    self._reserve(len(data) + 4)
                    Location.parse(self._path(key)).write(data, _trailer(data))
        except (OSError, StorageError) as error:
            if not self.is_full:
                logger.warning("The cache in %s takes no more rows: %s", self._root, error)
            self.is_full = True

    def _reserve(self, n_bytes: int) -> None:
        """Books room for a file, or raises OSError.

        A ledger spares listing the folder. It can only be too high, so a high one is counted anew.
        """
        ledger = self._root / "daskload.used"
        used = self.max_bytes
        with suppress(OSError, ValueError):
            used = int(ledger.read_text())
        if used + n_bytes > self.max_bytes:
            for half_written in self._root.glob(f".*{_SUFFIX}.*.tmp"):  # its writer held our lock
                half_written.unlink()
            used = _bytes_in(self._root)
        if used + n_bytes > self.max_bytes:
            raise OSError(
                f"it has reached {self.max_bytes:,} bytes. Raise cache_bytes, or empty it."
            )
        ledger.write_text(str(used + n_bytes))

    def _path(self, key: str) -> Path:
        return self._root / f"{key}{_SUFFIX}"


class _CachedFile(Backing):
    def __init__(self, path: Path, n_bytes: int, *, is_watched: bool) -> None:
        self._path, self._mapping = path, None
        if is_guarded():
            with suppress(OSError):
                self._mapping = Mapping(str(path), 0, n_bytes, is_watched=is_watched)
        if self._mapping is not None:
            self.data = self._mapping.data
        else:  # off Linux. Reading it would give each worker a copy of its own.
            with pa.memory_map(str(path)) as file:
                self.data = np.frombuffer(file.read_buffer(), np.uint8)

    @property
    def version(self) -> int:
        return 0 if self._mapping is None else self._mapping.version

    def maps(self, array: Array) -> bool:
        return np.may_share_memory(array, self.data)

    def verify(self) -> None:
        if self.data[-4:].tobytes() != _trailer(self.data[:-4]):
            raise ValueError("it fails its checksum")

    def confirm(self, stamps: Stamps) -> None:
        if self._mapping is not None and self._mapping.is_touched(stamps):
            try:
                self._mapping.renew(self.verify)
            except (OSError, ValueError) as error:
                raise self.damage(str(error)) from None

    def damage(self, cause: str) -> Exception:
        return CorruptDatasetError(
            f"The cached file {self._path} was damaged while in use: {cause}. Make a new loader, "
            "which will read those rows from the dataset."
        )


def _own_rows(block: Block) -> Rows:
    """Returns only the rows that the block selects."""
    if block.places is None:
        return block.rows
    return Selection.numbering([block])(np.arange(block.n_rows)).take()


def _arrays_of(rows: Rows) -> list[Array]:
    """Lists the arrays to store. A matrix starts with its packing, empty if it is decoded."""
    arrays = [rows.ids]
    for column in rows.columns.values():
        if isinstance(column.type, MatrixType):
            arrays.append(np.array(getattr(column, "packing", ()), np.int64))
        arrays += (array for array in column.arrays if array is not None)
    return arrays


def _n_bytes(rows: Rows) -> int:
    return sum(array.nbytes for array in _arrays_of(rows))


def _copied(rows: Rows) -> Rows:
    def copied(column: Column) -> Column:
        offsets, indices, values = (None if a is None else a.copy() for a in column.arrays)
        copy = replace(column, offsets=offsets, indices=indices, values=values)
        return replace(copy, backing=None) if isinstance(copy, PackedMatrix) else copy

    return Rows(rows.ids.copy(), {name: copied(each) for name, each in rows.columns.items()})


def _to_bytes(rows: Rows) -> bytes:
    """Writes each array after its size, padded to a whole word."""
    buffers: list[Any] = []
    for array in _arrays_of(rows):
        buffers += [array.nbytes.to_bytes(8, "little"), array, bytes(-array.nbytes % 8)]
    return b"".join(buffers)


def _from_bytes(rest: Array, schema: Schema) -> Rows:
    """Reads rows back. Raises ValueError unless they are safe for the kernels and for torch."""

    def take(dtype: str, *shape: int) -> Any:
        nonlocal rest
        n_bytes = int.from_bytes(rest[:8].tobytes(), "little")
        if 8 + n_bytes > len(rest):
            raise ValueError("it is cut short")
        array, rest = rest[8 : 8 + n_bytes], rest[8 + n_bytes + -n_bytes % 8 :]
        return array.view(dtype).reshape(shape or -1)

    ids = take("int64")
    columns: dict[str, Column] = {}
    for name, type in schema:
        packing = take("int64").tolist() if isinstance(type, MatrixType) else []
        if isinstance(type, MatrixType) and packing:
            arrays = take("uint8"), take("uint8"), take("uint8") if type.has_values else None
            columns[name] = PackedMatrix(type, *arrays, Packing(*packing)).checked(len(ids))
            continue
        offsets = take("int64", len(ids) + 1) if type.is_ragged else None
        n_items = len(ids) if offsets is None else offsets[-1]
        indices = take(f"i{type.index_bytes}", n_items) if type.index_bytes else None
        values = take(type.value_dtype, n_items, *type.value_shape) if type.value_bytes else None
        column = Column.of(type, offsets, indices, values)
        columns[name] = column.checked() if isinstance(column, Csr) else column
    return Rows(ids, columns)


def _trailer(data: Any) -> bytes:
    return int(crc32(data)).to_bytes(4, "little")


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob(f"*{_SUFFIX}"))


def _private_folder(given: Path) -> Path:
    """Returns the given folder if it is new or private, and else makes a private one inside it."""
    folder = given
    if given.is_dir() and hasattr(os, "geteuid"):  # which Windows lacks
        found = given.stat()
        if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            folder = given / f"daskload-{os.geteuid()}"
    make_private_folder(folder, "cache")
    return folder


def _shared_memory_cache(max_bytes: int) -> FolderCache:
    """Makes one cache for all DataLoader workers, which end with each epoch and swap groups.

    Its owner holds a lock on the folder, which a kill releases. A process id would not show that
    the owner lives, as containers may share this memory without seeing each other's processes.
    """
    parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
    # It gets the name that others look for only once it is locked.
    unlocked = Path(tempfile.mkdtemp(prefix=f".{_SHARED_PREFIX}", dir=parent))
    lock = _lock(unlocked)
    folder = unlocked.rename(unlocked.with_name(unlocked.name.removeprefix(".")))
    for other in folder.parent.glob(f"{_SHARED_PREFIX}*"):
        abandoned = _lock(other)
        if abandoned is not None:
            _remove(other, abandoned, os.getpid())
    # Batches cross between processes through the same space.
    cache = FolderCache(
        folder, min(max_bytes, shutil.disk_usage(folder).free // 2), is_watched=False
    )
    weakref.finalize(cache, _remove, folder, lock, os.getpid())
    return cache


def _lock(folder: Path) -> int | None:
    """Returns a descriptor that holds the folder's lock, or None if that cannot be had."""
    import fcntl  # Windows lacks it, and needs it only for torch's workers

    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        os.close(descriptor)
    return None


def _remove(folder: Path, lock: int | None, owner: int) -> None:
    if os.getpid() == owner:  # and not a process that was forked from it
        shutil.rmtree(folder, ignore_errors=True)
    if lock is not None:
        os.close(lock)
