"""Maps a range of a local file into memory, and notices when the file changes under it."""

from __future__ import annotations

import ctypes
import errno
import math
import mmap
import os
import signal
import time
import weakref
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import PurePath

import numpy as np
import psutil
import pyarrow as pa

from daskload.core import bus_errors
from daskload.core.arrays import Array

# On a network, each page would be a request, and another machine's write could go unnoticed.
_LOCAL_FILESYSTEMS = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs"}
_LOCAL_FILESYSTEMS |= {"xfs", "zfs"}
_LONGEST_WRITE_SECONDS = 60  # assumed, where Linux will not say whether a file has a writer
_MADV_POPULATE_READ = 22
_F_SETSIG, _F_SETLEASE, _F_RDLCK, _F_UNLCK = 10, 1024, 0, 2
_AT_FDCWD, _STATX_BASIC_STATS = -100, 0x7FF
_INODE_AND_SIZE, _TIMES_OF_CHANGE = slice(32, 48), slice(96, 128)  # in `struct statx`
_Statx = ctypes.c_char * 256

Stamps = dict[bytes, bytes]  # by path, so that mappings of one file need one look at it


def is_guarded() -> bool:
    """Whether this system can make a `Mapping`."""
    return bus_errors.IS_AVAILABLE and hasattr(_libc(), "statx")


@lru_cache(1024)
def can_map(folder: str) -> bool:
    if not is_guarded():
        return False
    path = PurePath(os.path.realpath(folder))
    kinds = {PurePath(m.mountpoint): m.fstype for m in psutil.disk_partitions(all=True)}
    nearest = next((kinds[each] for each in (path, *path.parents) if each in kinds), None)
    return nearest in _LOCAL_FILESYSTEMS


class Mapping:
    """Bytes `start` up to `stop` of a file. Making one raises OSError if they cannot be mapped.

    The bytes may change at any moment, so whatever is read from them is good only if the file is
    untouched afterwards, and `version` is still as it was before the read. A file's times change
    when a write begins and not when it ends, so one that is open for writing counts as touched.

    Attributes:
        data: The bytes. The mapping lasts for as long as any array over them.
    """

    def __init__(self, path: str, start: int, stop: int, *, is_watched: bool = True) -> None:
        """Unless the file is watched, only a fault counts as a change."""
        self._path, self._is_watched = os.fsencode(path), is_watched
        self._first = start - start % mmap.PAGESIZE
        self._n_bytes = stop - self._first
        self._stamp: bytes | None = _stamp(self._path)
        self.version, self._changed_at = 0, -math.inf
        self._address, has_writer = self._map(None)
        self._is_settled = not has_writer
        slot = bus_errors.watch(self._address, self._n_bytes)
        owner = _Owner()
        weakref.finalize(owner, _unmap, self._address, self._n_bytes, slot).atexit = False
        if slot is None:
            raise OSError(errno.ENOMEM, "too many files are mapped")
        self._slot = slot
        bus_errors.install_handler()
        pages = pa.foreign_buffer(self._address, self._n_bytes, owner)
        self.data: Array = np.frombuffer(pages, np.uint8)[start - self._first :]

    def load(self, start: int, stop: int) -> None:
        """Reads some of `data` in long runs, which its pages' faults would do a few at a time."""
        address = self.data.ctypes.data + start
        skipped = address % mmap.PAGESIZE
        # These are hints. A page that cannot be read will fault, and then fail its checksum.
        for advice in mmap.MADV_WILLNEED, _MADV_POPULATE_READ:
            _libc().madvise(address - skipped, stop - start + skipped, advice)

    def is_touched(self, stamps: Stamps) -> bool:
        """Whether the file may have changed since it was mapped."""
        if not self._is_settled or bus_errors.has_faulted(self._slot):
            return True
        if not self._is_watched:
            return False
        if self._path not in stamps:
            stamps[self._path] = _stamp(self._path)
        return stamps[self._path] != self._stamp

    def renew(self, verify: Callable[[], None]) -> None:
        """Maps the file afresh at the same address. It stays touched unless `verify` returns."""
        stamp, has_faulted = _stamp(self._path), bus_errors.has_faulted(self._slot)
        is_changed = has_faulted or stamp != self._stamp
        self._is_settled = False
        has_writer: bool | None = False
        if is_changed:  # before and after, since other threads read and confirm meanwhile
            self._stamp, self.version = None, self.version + 1
            self._changed_at = time.monotonic()
        if stamp or has_faulted:  # a deleted file's pages stay as they were
            bus_errors.clear_fault(self._slot)
            _, has_writer = self._map(self._address)
        try:
            verify()
        except BaseException:
            self._stamp = None
            raise
        self.version += is_changed
        if has_writer is None:
            has_writer = time.monotonic() < self._changed_at + _LONGEST_WRITE_SECONDS
        self._stamp, self._is_settled = stamp, not has_writer

    def _map(self, address: int | None) -> tuple[int, bool | None]:
        """Returns its address, and whether the file is open for writing."""
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            n_bytes = os.fstat(descriptor).st_size
            if n_bytes < self._first + self._n_bytes:
                raise OSError(f"it was cut short, and ends at byte {n_bytes:,}")
            flags = mmap.MAP_SHARED | (0 if address is None else bus_errors.MAP_FIXED)
            found: int = _libc().mmap(
                address, self._n_bytes, mmap.PROT_READ, flags, descriptor, self._first
            )
            has_writer = _has_writer(descriptor)
        finally:
            os.close(descriptor)
        if found == -1:
            raise OSError(ctypes.get_errno(), "it cannot be mapped")
        return found, has_writer


class _Owner:
    """Arrays over a mapping keep this alive, and its end unmaps them."""


def _unmap(address: int, n_bytes: int, slot: int | None) -> None:
    if slot is not None:
        bus_errors.forget(slot)
    _libc().munmap(address, n_bytes)


def _has_writer(descriptor: int) -> bool | None:
    """Linux refuses a lease on a file that any process can write to. None if it will not say."""
    fcntl = _quick_libc().fcntl
    fcntl(descriptor, _F_SETSIG, signal.SIGURG)  # for a writer who comes now; it is ignored
    if fcntl(descriptor, _F_SETLEASE, _F_RDLCK):
        return True if ctypes.get_errno() == errno.EAGAIN else None  # as for another user's file
    fcntl(descriptor, _F_SETLEASE, _F_UNLCK)
    return False


def _stamp(path: bytes) -> bytes:
    """It changes before a write takes effect. Empty if the file is gone."""
    found = _Statx()
    if _quick_libc().statx(_AT_FDCWD, path, 0, _STATX_BASIC_STATS, found):
        return b""
    raw = found.raw
    return raw[_INODE_AND_SIZE] + raw[_TIMES_OF_CHANGE]


@cache
def _quick_libc() -> ctypes.PyDLL:
    """Its calls keep the GIL, which a busy training loop would be slow to give back."""
    return ctypes.PyDLL(None, use_errno=True)


@cache
def _libc() -> ctypes.CDLL:
    """Python's own `mmap` holds a descriptor for each mapping, and cannot choose its address."""
    libc, word, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = word, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    libc.mmap.restype = ctypes.c_int64
    libc.munmap.argtypes = word, size
    libc.madvise.argtypes = word, size, ctypes.c_int
    return libc
