"""Runs a job's tasks on a `distributed` cluster, after checking that the cluster can do them."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import pyarrow.fs  # noqa: F401  Older Dask sends no Arrow array without it, and waits for ever.
from dask.bag import Bag
from distributed import Client, KilledWorker, Reschedule, as_completed, default_client, get_worker

from daskload.core.arrays import MIB
from daskload.core.errors import DaskloadError
from daskload.core.threads import POLL_SECONDS
from daskload.core.version import build
from daskload.jobs.runner.connection import Connection, connect, disconnect
from daskload.jobs.runner.progress import Job, Stage
from daskload.storage.credentials import Secret, receive, secrets_in
from daskload.storage.errors import StorageError, UnavailableError
from daskload.storage.location import Location
from daskload.storage.retries import briefly

_ANSWER_SECONDS = 30

_WORKER_BASE_MEMORY = 200 * MIB  # Python, Dask, Arrow and Numba, before any task
_UNLIMITED_THREAD_MEMORY = 768 * MIB
_DRAIN_SECONDS = 60
_INTERRUPTED_DRAIN_SECONDS = 3
_TASK_TOPIC = "daskload-tasks"  # one for all jobs, as a scheduler never forgets a topic

_stages: dict[str, Stage] = {}  # that are running in this process, by their bag's name
_n_jobs = Counter[str]()  # of each client

logger = logging.getLogger("daskload")


def active_client() -> Client | None:
    try:
        return default_client()  # type: ignore[no-any-return]
    except ValueError:
        return None


class ClusterBackend:
    is_cluster = True

    def __init__(self, scheduler: Any) -> None:
        if not (isinstance(scheduler, str | Client) or hasattr(scheduler, "scheduler_address")):
            raise TypeError(f"scheduler must be a name, a Client or an address, not {scheduler!r}.")
        self._owns_client = not isinstance(scheduler, Client)
        self._client: Any = connect(scheduler) if self._owns_client else scheduler
        self._connection = Connection(self._client)
        self._futures: list[Any] = []
        self._bags: list[str] = []
        self._silent: set[str] = set()  # workers that the scheduler may take minutes to give up on
        _n_jobs[self._client.id] += 1

    def showing(self, job: Job) -> AbstractContextManager[None]:
        return self._connection.showing(job)

    def thread_memory(self) -> int:
        return min(
            (worker["memory_limit"] - _WORKER_BASE_MEMORY) // worker["nthreads"]
            if worker["memory_limit"]
            else _UNLIMITED_THREAD_MEMORY
            for worker in self._workers().values()
        )

    def probe(self, places: Sequence[tuple[str, Location]]) -> None:
        workers = list(self._workers())
        self._silent = self._connection.call(partial(_probe_cluster, self._client, workers, places))
        if self._silent == set(workers):  # any that replace them must be checked
            self.probe(places)

    def reporter(self, name: str, stage: Stage) -> Callable[[int, float], None]:
        self._bags.append(name)
        _stages[name] = stage
        return partial(_report_from_worker, name)

    def compute(self, bag: Bag, on_result: Callable[[int, Any], None]) -> None:
        waiting = set(range(bag.npartitions))
        try:
            while waiting:
                try:
                    self._compute(bag, waiting, on_result)
                except CancelledError as error:  # Dask drops a client's tasks when it reconnects
                    if getattr(error, "reason", None) != "scheduler-connection-lost":
                        raise DaskloadError(
                            f"This job's tasks were cancelled on the cluster: {error} Run it again."
                        ) from None
                    self._wait_for_dropped_tasks(bag.name)
        except KilledWorker as error:
            raise DaskloadError(
                f"Every worker that ran {error.task} died, most likely for want of memory. Give "
                "the workers more, or pass a smaller part_bytes."
            ) from None
        self._futures = []

    def drain(self, *, is_interrupted: bool) -> None:
        # Cancelling would not do: it does not wait for a running task.
        # Nor would `distributed.wait`, which works only with the default client.
        seconds = _INTERRUPTED_DRAIN_SECONDS if is_interrupted else _DRAIN_SECONDS
        if self._connection.is_lost:
            return
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not all(future.done() for future in self._futures):
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        for name in self._bags:
            del _stages[name]
        _n_jobs[self._client.id] -= 1
        with suppress(Exception):  # the scheduler may be gone, and that error is on its way
            for future in self._futures:  # which a traceback would keep running
                future.release()
            if not _n_jobs[self._client.id]:
                del _n_jobs[self._client.id]
                self._client.unsubscribe_topic(_TASK_TOPIC)
        if self._owns_client:
            disconnect(self._client)

    def _compute(self, bag: Bag, waiting: set[int], on_result: Callable[[int, Any], None]) -> None:
        client, connection = self._client, self._connection
        workers = set(self._workers()) if self._silent else set()
        allowed = workers - self._silent if workers & self._silent else set()
        keys = [(bag.name, index) for index in sorted(waiting)]
        while client.status != "running":
            connection.pause()
        client.subscribe_topic(_TASK_TOPIC, _hear_from_worker)
        self._futures = client.get(bag.dask, keys, list(allowed) or None, sync=False)
        # Not `with_results`, which loses a future if the connection breaks as it is fetched.
        completed = as_completed(self._futures, loop=client.loop)
        while waiting:
            with completed.thread_condition:
                is_ready = completed.thread_condition.wait_for(completed.has_ready, POLL_SECONDS)
            if not is_ready:
                connection.polled()
                if allowed:
                    self._require_any_of(allowed)
                continue
            futures = completed.next_batch(block=False)
            for future in (future for future in futures if future.status in ("error", "cancelled")):
                future.result()  # raises, and is not to be taken for a fault of the connection
            partitions = connection.call(partial(client.gather, futures))
            for future, partition in zip(futures, partitions, strict=True):
                on_result(future.key[1], partition)
                waiting.remove(future.key[1])

    def _wait_for_dropped_tasks(self, bag: str) -> None:
        """Wait for dropped tasks, lest one run twice at once, or write after the job has ended."""

        def is_busy(dask_worker: Any) -> bool:
            return any(task.key[0] == bag for task in dask_worker.state.executing)

        while self._client.status != "running":
            self._connection.pause()
        asking = partial(_ask_each, self._client, list(self._workers()), is_busy)
        while any(self._connection.call(asking).values()):
            self._connection.pause()

    def _require_any_of(self, workers: set[str]) -> None:
        if not workers & set(self._workers()):
            raise DaskloadError(
                "The workers that answered when this job began have all left. Run it again: "
                "finished work is kept."
            )

    def _workers(self) -> dict[str, dict[str, Any]]:
        """Describe the workers by their addresses, and wait until there is one."""
        while True:
            info = self._connection.call(partial(self._client.scheduler_info, n_workers=-1))
            if info.get("workers"):
                return dict(info["workers"])
            logger.warning("Waiting for a worker to join the Dask cluster.")
            task = self._client.submit(int, pure=False)  # it makes an adaptive cluster grow
            while not task.done():
                self._connection.pause()


def _probe_cluster(
    client: Any, workers: Sequence[str], places: Sequence[tuple[str, Location]]
) -> set[str]:
    """Check that all have our daskload, and that each worker sees the `places` as we do.

    Returns the workers that gave no answer, because they have died or are frozen.
    """

    # Defined here so that it travels by value, to processes that may lack this module.
    def their_build() -> str:
        try:
            from daskload.core.version import build
        except ImportError as error:
            return f"no usable daskload ({error})"
        return build()

    answers = _ask_each(client, workers, their_build)
    builds = {f"Worker {address}": theirs for address, theirs in answers.items()}
    # The scheduler unpickles the tasks, so it needs the same classes.
    for who, theirs in (builds | {"The scheduler": client.run_on_scheduler(their_build)}).items():
        if theirs != build():
            raise DaskloadError(
                f"{who} has {theirs}, and this process has {build()}. Install the same daskload on "
                "the scheduler and every worker, and restart them."
            )
    sizes = [(description, file, file.stamp().n_bytes) for description, file in places]
    problems = _ask_each(client, list(answers), _first_unseen, sizes, secrets_in(sizes))
    for address, problem in problems.items():
        if problem:
            raise DaskloadError(
                f"Worker {address} {problem} Sources, scratch and destination must be on storage "
                "that every worker reaches under the same address: a shared filesystem, or an "
                "object store with its credentials in source_options and storage_options."
            )
    silent = set(workers) - set(problems)
    for address in silent:
        logger.warning("Worker %s does not answer, so this job goes on without it.", address)
    return silent


def _ask_each(
    client: Any, workers: Sequence[str], question: Callable[..., Any], *arguments: Any
) -> dict[str, Any]:
    """Collect the answers that come in time. One call to all would fail, or wait, with any one."""
    answers: dict[str, Any] = {}

    async def ask(address: str) -> None:
        with suppress(OSError):  # a closed connection, or the timeout
            asking = client.run(question, *arguments, workers=[address])
            answers.update(await asyncio.wait_for(asking, _ANSWER_SECONDS))

    async def ask_all() -> None:
        await asyncio.gather(*map(ask, workers))

    client.sync(ask_all)
    return answers


async def _first_unseen(
    places: Sequence[tuple[str, Location, int]], secrets: dict[str, Secret]
) -> str | None:
    """On a worker, describe the first of these files that it does not see, if any."""
    receive(secrets)
    for description, file, n_bytes in places:
        try:
            with briefly():
                stamp = await asyncio.to_thread(file.stamp)  # off the worker's event loop
        except UnavailableError:  # that says nothing about the worker, and tasks will wait it out
            return None
        except StorageError as error:
            return f"cannot see {description}. {error}"
        if stamp.n_bytes != n_bytes:
            return f"sees another file than this process does at {file} ({description})."
    return None


def _report_from_worker(bag: str, task: int, share_done: float) -> None:
    worker = get_worker()
    if getattr(worker.state.tasks.get((bag, task)), "state", None) == "cancelled":
        raise Reschedule  # Dask would let it run to its end. This way it logs no error.
    worker.log_event(_TASK_TOPIC, [bag, task, share_done])


def _hear_from_worker(event: Any) -> None:
    bag, task, share_done = event[1]
    if stage := _stages.get(bag):
        stage.advance(task, share_done)
