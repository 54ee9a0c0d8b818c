"""Keeps a job in touch with a Dask scheduler: reports on it, and notices when none answers."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from distributed import Client

from daskload.core.errors import DaskloadError
from daskload.core.threads import POLL_SECONDS, in_background
from daskload.jobs.runner.progress import TOPIC, Job
from daskload.storage.addresses import without_credentials

Result = TypeVar("Result")

SILENCE_SECONDS = 60  # a scheduler may be busy for long with a large graph
RECONNECT_SECONDS = 15
_PUBLISH_SECONDS = 0.5
_FAREWELL_SECONDS = 3


def connect(scheduler: Any) -> Client:
    """Connect to a cluster, or to a scheduler's address."""
    try:
        return Client(scheduler, set_as_default=False)
    except OSError:
        raise DaskloadError(
            f"No Dask scheduler answers at {scheduler}. Check the address, and that "
            "`dask scheduler` is running."
        ) from None


def disconnect(client: Client) -> None:
    """Close a client, without waiting long for a scheduler that has stopped."""
    wait([in_background(client.close, "scheduler")], _FAREWELL_SECONDS)


class Connection:
    def __init__(self, client: Any) -> None:
        self._client = client
        self.is_lost = False
        self._address = client.scheduler.address if client.scheduler else "its address"
        # Counted while waiting, so that a pause of this process is not taken for the scheduler's.
        self._n_silent_polls = 0

    @contextmanager
    def showing(self, job: Job) -> Iterator[None]:
        self._require_open()
        loop = self._client.loop.asyncio_loop
        publishing = asyncio.run_coroutine_threadsafe(self._keep_publishing(job), loop)
        try:
            yield
        finally:
            publishing.cancel()
            if not loop.is_closed():
                last = asyncio.run_coroutine_threadsafe(self._keep_publishing(job, once=True), loop)
                wait([last], 0 if self.is_lost else _FAREWELL_SECONDS)

    def call(self, request: Callable[[], Result]) -> Result:
        """Make a request of the scheduler, again after a break, and give up if it stays silent.

        Dask's own calls would wait for a frozen scheduler for ever, and fail at any break.
        """
        for _ in range(round(RECONNECT_SECONDS / POLL_SECONDS)):
            outcome = in_background(request, "scheduler")
            while not wait([outcome], POLL_SECONDS).done:
                self.polled()
            error = outcome.exception()
            is_cut_off = isinstance(error, OSError) or (
                error is not None and self._client.status != "running"
            )
            if not is_cut_off or isinstance(error, DaskloadError | CancelledError):
                return outcome.result()
            self.pause()
        raise self._lost()

    def pause(self) -> None:
        time.sleep(POLL_SECONDS)
        self.polled()

    def polled(self) -> None:
        """Count one wait of `POLL_SECONDS`, and raise once the scheduler is given up."""
        self._require_open()
        self._n_silent_polls += 1
        patience = SILENCE_SECONDS if self._client.status == "running" else RECONNECT_SECONDS
        if self._n_silent_polls * POLL_SECONDS > patience:
            raise self._lost()

    def _require_open(self) -> None:
        if self._client.status in ("closing", "closed"):
            raise self._lost()

    def _lost(self) -> DaskloadError:
        self.is_lost = True
        return DaskloadError(
            f"The Dask scheduler at {without_credentials(self._address)} does not answer, or its "
            "client was closed. Check that it is running, and run this again: a conversion or "
            "transform takes up its finished work."
        )

    async def _keep_publishing(self, job: Job, *, once: bool = False) -> None:
        """Tell the scheduler how the job stands: regularly, or with `once` until it has heard."""
        while self._client.status not in ("closing", "closed"):
            with suppress(Exception):  # `polled` tells of that, if it lasts
                message = job.snapshot() | {"client": self._client.id}
                await self._client.scheduler.log_event(topic=TOPIC, msg=message)
                if self._client.status == "running":
                    self._n_silent_polls = 0
                if once:
                    return
            await asyncio.sleep(_PUBLISH_SECONDS)
