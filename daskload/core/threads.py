"""Starts every background thread, and cancels their work.

The standard pool will not do. Closing it takes locks and joins, which deadlocks when the garbage
collector does it; it cannot stop work that is waiting for a server; and after a fork it waits for
threads that no longer exist.
"""

from __future__ import annotations

import atexit
import gc
import os
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from daskload.core.errors import DaskloadError

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_BETWEEN_COLLECTIONS = 5
POLL_SECONDS = 0.05  # how soon a wait notices that it was cancelled

_owner: ContextVar[Threads | None] = ContextVar("owner", default=None)
_all_owners: weakref.WeakSet[Threads] = weakref.WeakSet()
_pauses: set[object] = set()
_pause_lock = threading.RLock()
_collected_at = 0.0
_collector_phases = OrderedDict.fromkeys(["start", "stop"])  # the latest comes last


class Cancelled(BaseException):
    """Ends work whose result nobody wants. As no `Exception`, it is not taken for a fault."""


def check_cancelled() -> None:
    owner = _owner.get()
    if owner and owner.is_closed:
        raise Cancelled


def pause(seconds: float) -> None:
    """Sleep, unless the work is cancelled meanwhile."""
    deadline = time.monotonic() + seconds
    left = seconds
    while left > 0:
        check_cancelled()
        time.sleep(min(left, POLL_SECONDS))
        left = deadline - time.monotonic()


class Threads:
    """Pools that end together. Closing cancels their work, and that of any pools it started."""

    def __init__(self) -> None:
        self._parent, self._context = _owner.get(), copy_context()
        self._queues: list[SimpleQueue[Any]] = []
        self._threads: list[threading.Thread] = []
        self._is_closed = self._is_inherited = False
        _all_owners.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_closed(self) -> bool:
        return self._is_closed or bool(self._parent and self._parent.is_closed)

    def pool(self, n_threads: int, name: str) -> Executor:
        jobs = SimpleQueue[Any]()
        self._queues.append(jobs)
        return _ThreadPool(self, jobs, n_threads, f"daskload-{name}")

    def refuse_after_fork(self) -> None:
        if self._is_inherited:
            raise DaskloadError(
                "This loop was started before the process forked, and its threads stayed behind. "
                "Start a new loop in the child process."
            )

    def close(self) -> None:
        """Safe on any thread, at any moment: it takes no lock, and waits only where it may."""
        self._is_closed = True
        if self._is_inherited:
            return
        for jobs in self._queues:
            jobs.put(None)
        # The collector interrupts any thread, which may hold a lock that ours are waiting for.
        is_collecting = next(reversed(_collector_phases)) == "start"
        if not is_collecting and threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()

    def _start(self, jobs: SimpleQueue[Any], name: str) -> None:
        # A daemon, or a loop that is never closed would keep the process from exiting.
        context = self._context.copy()
        thread = threading.Thread(None, context.run, name, (self._serve, jobs), daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve(self, jobs: SimpleQueue[Any]) -> None:
        _owner.set(self)
        while job := jobs.get():
            _run(*job)
            del job  # or an idle thread would keep its last rows alive
        jobs.put(None)  # for the next thread


class _ThreadPool(Executor):
    def __init__(self, owner: Threads, jobs: SimpleQueue[Any], n_threads: int, name: str) -> None:
        self._owner, self._jobs = owner, jobs
        self._names = deque(f"{name}-{number}" for number in range(n_threads))
        self._max_workers = n_threads  # Dask asks for it

    def submit(self, work: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        future: Future[Result] = Future()
        if self._names:
            self._owner._start(self._jobs, self._names.popleft())
        self._jobs.put((future, partial(work, *args, **kwargs)))
        if self._owner.is_closed:  # the threads may have left before it came
            raise Cancelled
        return future


def in_background(work: Callable[[], Result], name: str) -> Future[Result]:
    """Runs one call on a thread of its own, which nothing cancels and an exit does not wait for.

    It is for a wait that cannot be interrupted. Work that can be belongs in a pool of `Threads`.
    """
    future = Future[Result]()
    threading.Thread(None, _run, f"daskload-{name}", (future, work), daemon=True).start()
    return future


def result_of(future: Future[Result]) -> Result:
    """Waits for a result, in short spells: one long wait could sleep through a Ctrl-C."""
    while not future.done():
        with suppress(TimeoutError):
            future.exception(10 * POLL_SECONDS)
    return future.result()


def _run(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            check_cancelled()
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future, work  # the error's traceback holds this frame


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], n_threads: int
) -> Generator[Result, None, None]:
    """Yields the results in order. Few are held at once, and a failure cancels the rest."""
    with Threads() as threads:
        pool, pending = threads.pool(n_threads, "work"), deque[Future[Result]]()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * n_threads:
                yield result_of(pending.popleft())
        while pending:
            yield result_of(pending.popleft())


def ahead(items: Iterator[Item], threads: Threads, *, depth: int) -> Iterator[Item]:
    """Yield `items`, none of which is None, while a thread keeps up to `depth` ready."""
    pool = threads.pool(1, "ahead")
    pending = deque(pool.submit(next, items, None) for _ in range(depth))
    while True:
        item = result_of(pending.popleft())
        if item is None:
            return
        pending.append(pool.submit(next, items, None))
        yield item


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keeps the garbage collector from starting on any thread, until the last such block ends."""
    block = object()
    with _pause_lock:
        if gc.isenabled() or _pauses:  # otherwise the user has turned it off
            _pauses.add(block)
            gc.disable()
    try:
        yield
    finally:
        with _pause_lock:
            was_last = _pauses == {block}
            _pauses.discard(block)
            if was_last:
                gc.enable()
        if _pauses:  # blocks may overlap for a whole job, so garbage must not wait for the last
            _collect_now_and_then()


def _collect_now_and_then() -> None:
    global _collected_at
    if time.monotonic() - _collected_at >= _SECONDS_BETWEEN_COLLECTIONS:
        _collected_at = time.monotonic()
        gc.collect()


def _disown_all() -> None:
    """Runs in a forked child, which has none of its parent's other threads."""
    global _pause_lock
    _pause_lock = threading.RLock()
    if _pauses:
        _pauses.clear()
        gc.enable()
    for owner in _all_owners:
        owner._is_inherited = True


@atexit.register
def _close_all() -> None:
    """Ends all threads at exit. One that is still inside torch would abort the process."""
    for owner in list(_all_owners):
        owner.close()


# A built-in, because a Ctrl-C that arrived during a callback in Python would be swallowed.
gc.callbacks.append(_collector_phases.move_to_end)  # type: ignore[arg-type]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
