"""Runs a job's tasks on this machine, in threads, in processes or one by one."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import dask
from dask.bag import Bag
from dask.system import CPU_COUNT

from daskload.core.arrays import MIB
from daskload.core.errors import DaskloadError
from daskload.core.system import available_memory
from daskload.core.threads import Threads, in_background
from daskload.jobs.runner.progress import Job, Stage
from daskload.storage.location import Location

LOCAL_SCHEDULERS = {
    **dict.fromkeys(["threads", "threading"], "threads"),
    **dict.fromkeys(["processes", "multiprocessing"], "processes"),
    **dict.fromkeys(["synchronous", "sync", "single-threaded"], "synchronous"),
}
_THREAD_MEMORY = 768 * MIB  # a machine that has more is still somebody's laptop


class LocalBackend:
    """Owns its pool, because Dask's shared one cannot be waited for after a failure."""

    is_cluster = False

    def __init__(self, scheduler: str) -> None:
        self._scheduler = scheduler
        self._n_workers: int = dask.config.get("num_workers", None) or CPU_COUNT
        self._pool: Executor | None = None
        self._closing = ExitStack()
        self._stop_tasks: Callable[[], None] = self.close
        if scheduler == "threads":
            self._pool = self._closing.enter_context(Threads()).pool(self._n_workers, "task")
        elif scheduler == "processes":
            spawn = multiprocessing.get_context("spawn")
            lifeline, our_end = spawn.Pipe(duplex=False)
            self._pool = ProcessPoolExecutor(self._n_workers, spawn, _follow_parent, (lifeline,))
            self._closing.enter_context(lifeline)
            self._closing.enter_context(our_end)
            self._closing.callback(self._pool.shutdown, cancel_futures=True)
            self._stop_tasks = partial(our_end.send_bytes, b"stop")

    def showing(self, job: Job) -> AbstractContextManager[None]:
        return nullcontext()

    def thread_memory(self) -> int:
        return min(available_memory() // self._n_workers, _THREAD_MEMORY)

    def probe(self, places: Sequence[tuple[str, Location]]) -> None:
        if self._scheduler != "processes":
            return
        for description, file in places:
            if file.url.startswith("memory://"):
                raise DaskloadError(
                    f"Other processes cannot see {description}, which is in this one's memory. "
                    'Use scheduler="threads".'
                )

    def reporter(self, name: str, stage: Stage) -> Callable[[int, float], None]:
        return _unheard if self._scheduler == "processes" else stage.advance

    def compute(self, bag: Bag, on_result: Callable[[int, Any], None]) -> None:
        def after_task(key: Any, result: Any, *_: Any) -> None:
            if isinstance(key, tuple) and key[0] == bag.name:
                on_result(key[1], result)

        options = {"pool": self._pool, "chunksize": 1} if self._pool else {}
        # Not `get_scheduler`, which spends a quarter of a second importing `distributed`.
        get: Any = dask.base.named_schedulers[self._scheduler]
        try:
            get(
                bag.dask,
                bag.__dask_keys__(),
                callbacks=[(None, None, None, after_task, None)],
                optimize_graph=False,
                **options,
            )
        except BrokenExecutor:
            raise DaskloadError(
                "A worker process died. If this script has no `if __name__ == '__main__':` guard, "
                "add one; if memory ran out, pass a smaller part_bytes. A rerun reuses its work."
            ) from None

    def drain(self, *, is_interrupted: bool) -> None:
        self._stop_tasks()
        self.close()

    def close(self) -> None:
        self._closing.close()


def _unheard(task: int, share_done: float) -> None:
    """Worker processes have no channel back, so their progress moves a task at a time."""


def _follow_parent(lifeline: Any) -> None:
    """Leave Ctrl-C to the parent, and end when it says so or is killed."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            wait([parent.sentinel, lifeline])
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    in_background(exit_with_parent, "lifeline").add_done_callback(Future.result)  # logs a failure
