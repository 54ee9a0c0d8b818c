"""A `distributed` cluster as the place where a job runs."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from dask.bag import Bag
from distributed import (
    Client,
    KilledWorker,
    as_completed,
    default_client,
    futures_of,
    get_worker,
)

from daskload.runtime.probe import probe_cluster
from daskload.runtime.progress import TOPIC, Stage
from daskload.storage.location import Location
from daskload.support.arrays import MIB
from daskload.support.errors import DaskloadError

_WORKER_BASE_MEMORY = 200 * MIB  # Python, Dask, Arrow and Numba, before any task
_UNLIMITED_THREAD_MEMORY = 768 * MIB
_DRAIN_SECONDS, _INTERRUPTED_DRAIN_SECONDS = 60, 3

logger = logging.getLogger("daskload")


def active_client() -> Client | None:
    try:
        return default_client()  # type: ignore[no-any-return]
    except ValueError:
        return None


def connect(scheduler: Any) -> Client:
    """`scheduler` is an address or a cluster."""
    try:
        return Client(scheduler, set_as_default=False)
    except OSError:
        raise DaskloadError(
            f"No Dask scheduler answers at {scheduler}. Check the address, and that "
            "`dask scheduler` is running."
        ) from None


class ClusterBackend:
    is_cluster = True

    def __init__(self, scheduler: Any) -> None:
        if not (isinstance(scheduler, str | Client) or hasattr(scheduler, "scheduler_address")):
            raise TypeError(f"scheduler must be a name, a Client or an address, not {scheduler!r}.")
        self._owns_client = not isinstance(scheduler, Client)
        self._client: Any = connect(scheduler) if self._owns_client else scheduler
        self.publish: Callable[[dict[str, Any]], None] | None = self._publish
        self._futures: list[Any] = []
        self._topics: list[str] = []
        self._silent: set[str] = set()  # workers that the scheduler may take minutes to give up on

    def thread_memory(self) -> int:
        return min(
            (worker["memory_limit"] - _WORKER_BASE_MEMORY) // worker["nthreads"]
            if worker["memory_limit"]
            else _UNLIMITED_THREAD_MEMORY
            for worker in self._workers().values()
        )

    def probe(self, places: Sequence[tuple[str, Location]]) -> None:
        workers = list(self._workers())
        self._silent = probe_cluster(self._client, workers, places)
        if self._silent == set(workers):  # any that replace them must be checked
            self.probe(places)

    def reporter(self, name: str, stage: Stage) -> Callable[[int, float], None]:
        self._topics.append(name)
        self._client.subscribe_topic(name, lambda event: stage.advance(*event[1]))
        return partial(_report_from_worker, name)

    def compute(self, bag: Bag, on_result: Callable[[int, Any], None]) -> None:
        workers = set(self._workers()) if self._silent else set()
        allowed = workers - self._silent if workers & self._silent else set()
        persisted = self._client.persist(bag, optimize_graph=False, workers=list(allowed) or None)
        self._futures = futures_of(persisted)
        completed = as_completed(self._futures, loop=self._client.loop, with_results=True)
        try:
            while completed.count():
                while allowed and not completed.has_ready():
                    self._require_any_of(allowed)
                    time.sleep(0.1)
                future, partition = next(completed)
                on_result(future.key[1], future.result() if future.cancelled() else partition)
        except KilledWorker as error:
            raise DaskloadError(
                f"Every worker that ran {error.task} died, most likely for want of memory. Give "
                "the workers more, or pass a smaller part_bytes."
            ) from None
        self._futures = []

    def drain(self, *, is_interrupted: bool) -> None:
        # Cancelling would not do: it neither stops a running task nor waits for it.
        # Nor would `distributed.wait`, which works only with the default client.
        seconds = _INTERRUPTED_DRAIN_SECONDS if is_interrupted else _DRAIN_SECONDS
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not all(future.done() for future in self._futures):
            time.sleep(0.05)

    def close(self) -> None:
        self._futures = []
        with suppress(Exception):  # the scheduler may be gone, and that error is on its way
            for topic in self._topics:
                self._client.unsubscribe_topic(topic)
        if self._owns_client:
            self._client.close()

    def _require_any_of(self, workers: set[str]) -> None:
        if not workers & set(self._workers()):
            raise DaskloadError(
                "The workers that answered when this job began have all left. Run it again: "
                "finished work is kept."
            )

    def _workers(self) -> dict[str, dict[str, Any]]:
        while not (workers := self._client.scheduler_info(n_workers=-1).get("workers")):
            logger.warning("Waiting for a worker to join the Dask cluster.")
            self._client.submit(int, pure=False).result()  # a task makes an adaptive cluster grow
        return dict(workers)

    def _publish(self, snapshot: dict[str, Any]) -> None:
        async def send() -> None:
            with suppress(Exception):  # a job does not fail for want of an audience
                await self._client.scheduler.log_event(topic=TOPIC, msg=snapshot)

        if snapshot["state"] == "running":  # perhaps called on the client's own loop
            self._client.loop.add_callback(send)
        elif self._client.status == "running":
            self._client.sync(send)


def _report_from_worker(topic: str, task: int, share_done: float) -> None:
    get_worker().log_event(topic, [task, share_done])
