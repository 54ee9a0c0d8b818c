"""Counts the loops over a `SparseIterableDataset`, whichever processes run them.

A `DataLoader` does not tell its dataset that a loop begins. Only the workers' copies see that, each
at its own time, and most workers end with the loop. So the count lies in a small file without a
name, which all copies share. The first worker to begin a loop takes the next epoch for it, and
its siblings find that there.

A `DataLoader` starts its workers one after another. So siblings know each other by their number
among the processes that were started, less their id. Their seed alone would not do, as a program
may seed torch alike before every loop.
"""

from __future__ import annotations

import fcntl
import json
import multiprocessing
import os
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

_LOOPS_KEPT = 64  # for workers that begin after their siblings have gone on

_n_forks = Counter[int]()  # by thread, as several may start workers at once
_fork_number = 0  # of this process, among those that its parent's thread forked
_thread_lock = threading.Lock()  # a file's lock keeps out only other processes


class Loop(NamedTuple):
    epoch: int
    least_epoch: int  # a loaded state of an earlier epoch gives way to this one


@dataclass
class _SharedCount:
    next_epoch: int = 0
    trainers_epoch: int = 0
    repeats_once: bool = False
    chosen_epoch: int | None = None
    loops: dict[str, Loop] = field(default_factory=dict)

    def take(self, chosen_epoch: int | None) -> Loop:
        if chosen_epoch is not None:
            return Loop(chosen_epoch, chosen_epoch)
        loop = Loop(self.next_epoch, self.trainers_epoch)
        if not self.repeats_once:
            self.next_epoch += 1
        self.repeats_once = False
        return loop


class EpochCounter:
    def __init__(self) -> None:
        self._last_seen = _SharedCount()
        self._chosen_here: int | None = None  # in this copy, or before it was made
        self._worker_loop: Loop | None = None
        self._n_worker_loops = 0
        self._n_spawns = Counter[int]()  # by thread
        self._spawned_as: tuple[int, int] | None = None  # the process, and its number
        self._keep(_nameless_file())

    def __getstate__(self) -> dict[str, Any]:
        """A process that is being started shares the file. Any other copy counts by itself."""
        if get_spawning_popen() is None:
            return self.__dict__ | {"_file": None}
        thread = threading.get_ident()
        self._n_spawns[thread] += 1
        return self.__dict__ | {"_file": DupFd(self._file), "_number": self._n_spawns[thread]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if state["_file"] is None:
            self._keep(_nameless_file())
            return
        self._keep(state["_file"].detach())
        self._spawned_as = os.getpid(), self.__dict__.pop("_number")

    @property
    def epoch(self) -> int:
        """The epoch of the next loop; in a worker, that of the loop that it is in."""
        if self._worker_loop is not None:
            return self._worker_loop.epoch
        if self._chosen_here is not None:
            return self._chosen_here
        with self._shared() as count:
            return count.next_epoch

    def choose(self, epoch: int) -> None:
        """Stops counting: every loop is this epoch from now on."""
        self._chosen_here, self._worker_loop = epoch, None
        if get_worker_info() is None:  # a worker's own choice is not for its siblings
            with self._shared() as count:
                count.chosen_epoch = epoch

    def follow_trainer(self, epoch: int, *, repeats: bool) -> None:
        """Catches up with a trainer that has resumed, or has made its dataset anew.

        `repeats` says that the trainer begins several loops for this one epoch.
        """
        with self._shared() as count:
            count.trainers_epoch, count.repeats_once = epoch, repeats
            count.next_epoch = epoch if repeats else max(count.next_epoch, epoch)

    def resume(self, epoch: int) -> None:
        """Notes that the running loop has become this epoch, by a loaded state."""
        if self._worker_loop is not None:
            self._worker_loop = self._worker_loop._replace(epoch=epoch)
        with self._shared() as count:
            count.next_epoch = epoch + 1

    def begin_loop(self) -> Loop:
        worker = get_worker_info()
        if worker is None:
            with self._shared() as count:
                return count.take(self._chosen_here)
        is_first_since_choice = self._worker_loop is None
        self._n_worker_loops += 1
        if is_first_since_choice and self._chosen_here is not None:
            self._worker_loop = Loop(self._chosen_here, self._chosen_here)
            return self._worker_loop
        first_sibling = self._process_number() - worker.id
        name = f"{worker.seed - worker.id} {first_sibling} {self._n_worker_loops}"
        with self._shared() as count:
            if name not in count.loops:
                # A new worker ignores a choice that came after its DataLoader's loop began.
                chosen = None if is_first_since_choice else count.chosen_epoch
                count.loops[name] = count.take(chosen)
                count.loops = dict(list(count.loops.items())[-_LOOPS_KEPT:])
            self._worker_loop = Loop(*count.loops[name])
        return self._worker_loop

    def _process_number(self) -> int:
        if self._spawned_as is not None and self._spawned_as[0] == os.getpid():
            return self._spawned_as[1]
        return _fork_number

    def _keep(self, file: int) -> None:
        self._file = file
        weakref.finalize(self, os.close, file).atexit = False

    @contextmanager
    def _shared(self) -> Iterator[_SharedCount]:
        """Locks and reads the count, and then writes it back.

        Ranks that were forked or spawned from one program share the file too. Each has a count of
        its own, which begins where the program's stood.
        """
        parent = multiprocessing.parent_process() if get_worker_info() else None
        owner = str(parent.pid if parent else os.getpid())
        with _thread_lock:
            fcntl.lockf(self._file, fcntl.LOCK_EX)
            try:
                # Writing never shortens the file, so what follows the first line is stale.
                line = os.pread(self._file, os.fstat(self._file).st_size, 0).partition(b"\n")[0]
                counts = json.loads(line or "{}")
                if owner in counts:
                    count = _SharedCount(**counts[owner])
                else:
                    count = replace(self._last_seen, loops={})
                yield count
                counts[owner], self._last_seen = asdict(count), count
                os.pwrite(self._file, json.dumps(counts).encode() + b"\n", 0)
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):  # on Linux. It needs no room on any disk.
        return os.memfd_create("daskload-epochs")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _count_fork() -> None:
    _n_forks[threading.get_ident()] += 1


def _start_child() -> None:
    global _fork_number, _thread_lock
    _fork_number = _n_forks[threading.get_ident()]
    _thread_lock = threading.Lock()


os.register_at_fork(before=_count_fork, after_in_child=_start_child)
