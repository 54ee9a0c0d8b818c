"""Passes a DataLoader worker's batches in shared memory, which it reuses once they are dropped.

torch makes a new file for each tensor that crosses between processes, and passes it over a socket.
Here the file crosses once, and a batch is only a place in it:

    | has it been mapped? | a state for each region | a region | a region | ... |

Such a file is an arena. A region is free once both the worker and the receiver have dropped its
buffer. Tensors keep that buffer alive, so a batch that is kept stays as it is. A worker whose
regions are all kept starts another arena. Under too low a `ulimit -f`, batches cross without one.
"""

from __future__ import annotations

import mmap
import os
import resource
import threading
import weakref
from concurrent.futures import Future
from functools import cache
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import get_worker_info

from daskload.core.arrays import MIB, Array
from daskload.core.batch_buffers import allocate_together
from daskload.core.errors import DaskloadError
from daskload.core.threads import in_background

IS_AVAILABLE = hasattr(os, "memfd_create")  # on Linux. Such a file needs no room in /dev/shm.

_HEADER_BYTES = 2**14
_IS_MAPPED, _STATES = 0, 1
_AT_HOME, _ON_ITS_WAY, _RECEIVED = range(3)
_LEAST_BYTES = 256 * MIB  # only the pages in use take memory
_LEAST_REGIONS = 16

Loan = tuple[str, Any, int, int, int]  # the arguments of `borrow`

_received: dict[str, mmap.mmap] = {}  # by key, for as long as the worker has the arena
_n_forks = 0


class _Arenas:
    """This process's arenas. Any thread may allocate."""

    def __init__(self) -> None:
        self.arenas: list[_Arena] = []
        self._lock = threading.Lock()

    def allocate(self, sizes: list[int]) -> list[pa.Buffer]:
        with self._lock:
            arenas = self.arenas
            buffers = arenas[-1].allocate(sizes) if arenas else []
            while len(buffers) < len(sizes):
                rest = sizes[len(buffers) :]
                arenas = [*arenas, _Arena(_arena_bytes(rest[0]))]
                buffers += arenas[-1].allocate(rest)
            self.arenas = [*(arena for arena in arenas[:-1] if arena.is_needed), arenas[-1]]
        return buffers


_pool = _Arenas()


def may_share() -> bool:
    """Whether this is a worker whose batches go straight to the training process.

    A user's own dataset might keep a batch to send again, and would then see the receiver's edits.
    """
    worker = get_worker_info()
    is_ours = worker is not None and type(worker.dataset).__module__.startswith("daskload.")
    return IS_AVAILABLE and is_ours and _can_pass_files()


@cache
def _can_pass_files() -> bool:
    """Tries it once, as it needs a socket in the temporary folder. Failing later loses a batch."""
    try:
        file = os.memfd_create("daskload-trial")
        _close(file, DupFd(file).detach())
    except OSError:
        return False
    return True


def _arena_bytes(batch_bytes: int) -> int:
    return max(_LEAST_BYTES, _LEAST_REGIONS * batch_bytes)


def _fits_in_a_file(n_bytes: int) -> bool:
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return limit == resource.RLIM_INFINITY or n_bytes <= limit


def allocate_shared(sizes: Array) -> tuple[list[pa.Buffer], list[int]]:
    if not _fits_in_a_file(_arena_bytes(int(sizes.max()))):
        return allocate_together(sizes)
    buffers = _pool.allocate(sizes.tolist())
    return buffers, [buffer.address for buffer in buffers]


def lend(memory: Any) -> Loan | None:
    """Returns what `borrow` needs in another process; None if the memory lies in no arena."""
    if isinstance(memory, pa.Buffer):
        for arena in _pool.arenas:
            if loan := arena.lend(memory):
                return loan
    return None


def is_too_large_for_a_file(memory: Any) -> bool:
    """Whether torch's file for it, with a header, exceeds `ulimit -f`. That loses the batch."""
    return isinstance(memory, pa.Buffer) and not _fits_in_a_file(memory.size + mmap.PAGESIZE)


class _Arena:
    """One file of shared memory, which is cut into regions as batches need them."""

    def __init__(self, n_bytes: int) -> None:
        self._key = os.urandom(8).hex()
        # Nothing is written to the pipe. Its end says that the arena, or the worker, is gone.
        self._ending, writer = os.pipe()
        self._file = os.memfd_create("daskload-batches")
        weakref.finalize(self, _close, self._file, self._ending, writer)
        os.ftruncate(self._file, n_bytes)
        self._memory = mmap.mmap(self._file, n_bytes)
        self._states = np.frombuffer(self._memory, np.uint8, _HEADER_BYTES)[_STATES:]
        self._edges = [_HEADER_BYTES]
        self._is_held = np.zeros(len(self._states), bool)  # by this process
        self._unsent: dict[int, int] = {}  # regions, by their addresses

    @property
    def is_needed(self) -> bool:
        return bool(self._is_held.any() or (self._states == _ON_ITS_WAY).any())

    def allocate(self, sizes: list[int]) -> list[pa.Buffer]:
        """Returns buffers for as many of the first sizes as it has room for."""
        edges = self._edges
        n_regions = len(edges) - 1
        buffers = []
        is_free = ~self._is_held[:n_regions]  # first, since a region is sent while it is held
        is_free &= self._states[:n_regions] == _AT_HOME
        free = np.flatnonzero(is_free).tolist()
        for n_bytes in sizes:
            fitting = (
                i for i, region in enumerate(free) if edges[region + 1] - edges[region] >= n_bytes
            )
            place = next(fitting, None)
            region = self._new_region(n_bytes) if place is None else free.pop(place)
            if region is None:
                break
            array = np.frombuffer(self._memory, np.uint8, n_bytes, edges[region])
            buffer = pa.py_buffer(array)
            self._is_held[region] = True
            self._unsent[buffer.address] = region
            weakref.finalize(array, self._release, region, buffer.address)
            buffers.append(buffer)
        return buffers

    def lend(self, buffer: pa.Buffer) -> Loan | None:
        """Returns None if it lies elsewhere, or has been lent: a region has only one borrower."""
        region = self._unsent.pop(buffer.address, None)
        if region is None:
            return None
        self._states[region] = _ON_ITS_WAY
        files = None if self._memory[_IS_MAPPED] else (DupFd(self._file), DupFd(self._ending))
        return self._key, files, region, self._edges[region], buffer.size

    def _new_region(self, n_bytes: int) -> int | None:
        region = len(self._edges) - 1
        room = (n_bytes + n_bytes // 8) // 64 * 64 + 64  # a later batch may be larger
        end = self._edges[region] + room
        if region == len(self._states) or end > len(self._memory):
            return None
        self._edges.append(end)
        return region

    def _release(self, region: int, address: int) -> None:
        self._unsent.pop(address, None)
        self._is_held[region] = False


def borrow(key: str, files: Any, region: int, start: int, n_bytes: int) -> pa.Buffer:
    memory = _map(key, *(file.detach() for file in files)) if files else _received.get(key)
    if memory is None:
        raise DaskloadError(
            "This batch lies in a DataLoader worker's shared memory, and that worker has ended or "
            'serves another process. Send a copy instead: batch.to("cpu", copy=True).'
        )
    memory[_STATES + region] = _RECEIVED
    array = np.frombuffer(memory, np.uint8, n_bytes, start)
    weakref.finalize(array, _give_back, memory, region, _n_forks).atexit = False
    return pa.py_buffer(array)


def _map(key: str, file: int, ending: int) -> mmap.mmap:
    def forget() -> None:
        os.read(ending, 1)
        _received.pop(key, None)
        _close(ending)

    memory = _received.setdefault(key, mmap.mmap(file, 0))
    _close(file)
    memory[_IS_MAPPED] = 1
    in_background(forget, "shared-memory").add_done_callback(Future.result)  # logs a failure
    return memory


def _give_back(memory: mmap.mmap, region: int, n_forks: int) -> None:
    if n_forks == _n_forks:  # otherwise another process has the batch too, for all we know
        memory[_STATES + region] = _AT_HOME


def _close(*files: int) -> None:
    for file in files:
        os.close(file)


def _count_fork() -> None:
    global _n_forks
    _n_forks += 1


def _start_afresh() -> None:
    global _pool
    _pool = _Arenas()
    _received.clear()


if IS_AVAILABLE:
    os.register_at_fork(before=_count_fork, after_in_child=_start_afresh)
