"""Tracks how far a job has come, for the terminal and for the dashboard."""

from __future__ import annotations

import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from daskload.core.display import progress_bar
from daskload.core.errors import DaskloadError
from daskload.core.threads import check_cancelled
from daskload.storage.addresses import without_credentials

TOPIC = "daskload"  # of the events by which a job tells the scheduler how it stands
_REPORT_SECONDS = 0.25
_MOST_STAGES = 40  # that are listed. A job on many members repeats its stages for each.

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_noted_jobs: ContextVar[list[Job] | None] = ContextVar("noted_jobs", default=None)


def report(share_done: float) -> None:
    """Say, within a task, how much of it is done. One compressed file can be most of a job."""
    check_cancelled()
    if listener := _listener.get():
        listener.hear(share_done)


def report_reused() -> None:
    """Say, within a task, that its work was found done, so that it counts for no rate."""
    if listener := _listener.get():
        listener.is_reused = True


class Listener:
    """Passes on one task's reports, a few times a second at most."""

    def __init__(self, send: Callable[[float], None]) -> None:
        self._send = send
        self._last_sent = time.monotonic()
        self.is_reused = False

    def hear(self, share_done: float) -> None:
        if time.monotonic() - self._last_sent >= _REPORT_SECONDS:
            self._last_sent = time.monotonic()
            self._send(share_done)


@contextmanager
def reporting_to(send: Callable[[float], None]) -> Iterator[Listener]:
    listener = Listener(send)
    token = _listener.set(listener)
    try:
        yield listener
    finally:
        _listener.reset(token)


class Stage:
    """One bag's progress. Any thread may advance it."""

    def __init__(
        self, name: str, sizes: Sequence[tuple[int, float]], progress: bool | None
    ) -> None:
        """`sizes` has each task's bytes and rows."""
        self._name = name
        self._sizes = sizes
        self._shares = [0.0] * len(sizes)
        self._total_bytes = sum(n_bytes for n_bytes, _ in sizes)
        self._bytes = self._new_bytes = self._rows = 0.0
        self._done: set[int] = set()
        self._n_reused = 0
        self._started = self._advanced = time.monotonic()
        self._ended: float | None = None
        self._lock = threading.Lock()
        self._bar = progress_bar(name, self._total_bytes, "B", progress=progress)

    def advance(self, task: int, share_done: float) -> None:
        """Record a task's report. One that starts again goes back, and a late one is ignored."""
        with self._lock:
            if task not in self._done:
                self._new_bytes += max(self._gain(task, share_done), 0)

    def finish(self, task: int, *, is_reused: bool) -> None:
        with self._lock:
            gain = self._gain(task, 1)
            self._done.add(task)
            if is_reused:
                self._n_reused += 1
            else:
                self._new_bytes += gain

    def close(self) -> None:
        self._ended = time.monotonic()
        self._bar.close()

    def snapshot(self) -> dict[str, Any]:
        seconds = self._advanced - self._started
        rate = self._new_bytes / seconds if seconds else 0
        has_sample = rate != 0 and (self._new_bytes > self._total_bytes / 100 or seconds > 60)
        n_tasks, n_bytes = len(self._sizes), self._total_bytes
        return {
            "name": self._name,
            "tasks_done": len(self._done),
            "tasks_reused": self._n_reused,
            "tasks": n_tasks,
            "share_done": self._bytes / n_bytes if n_bytes else len(self._done) / n_tasks,
            "bytes_per_second": rate,
            "rows": round(self._rows),
            "seconds": (self._ended or time.monotonic()) - self._started,
            "seconds_left": max(n_bytes - self._bytes, 0) / rate if has_sample else None,
        }

    def _gain(self, task: int, share_done: float) -> float:
        """Set a task's progress, and return how many bytes it has gained."""
        share = share_done - self._shares[task]
        self._shares[task] = share_done
        self._bytes += share * self._sizes[task][0]
        self._rows += share * self._sizes[task][1]
        self._advanced = time.monotonic()
        self._bar.update(round(self._bytes) - self._bar.n)
        return share * self._sizes[task][0]


class Job:
    """A job's status for the dashboard. The job sets `is_already_done` and the counts of rows."""

    def __init__(self, title: str, source: str, destination: str, progress: bool | None) -> None:
        self.id = secrets.token_hex(8)
        self._progress = progress
        self._started = time.monotonic()
        texts = {"title": title, "source": source, "destination": destination}
        self._texts = {name: fit_to_show(text) for name, text in texts.items()}
        self._stages: list[Stage] = []
        self._n_unlisted = 0
        self._state = "running"
        self._error = ""
        self.is_already_done = False
        self.rows_read: int | None = None
        self.rows_written: int | None = None
        noted = _noted_jobs.get()
        if noted is not None:
            noted.append(self)

    @contextmanager
    def stage(self, name: str, sizes: Sequence[tuple[int, float]]) -> Iterator[Stage]:
        stage = Stage(name, sizes, self._progress)
        if len(self._stages) == _MOST_STAGES:
            self._n_unlisted += 1
        self._stages = [*self._stages, stage][-_MOST_STAGES:]
        try:
            yield stage
        finally:
            stage.close()

    def new_layer(self, stage: str) -> str:
        """Make a name for a stage's bag. Dask groups keys by what precedes the token."""
        return f"{stage}-{self.id}{secrets.token_hex(8)}"

    def end(self, error: BaseException | None) -> None:
        """Record how the job has ended. The first call decides."""
        if self._state != "running":
            return
        if error is None or isinstance(error, KeyboardInterrupt | SystemExit):
            self._state = "finished" if error is None else "cancelled"
        else:
            kind = "" if isinstance(error, DaskloadError) else f"{type(error).__name__}: "
            self._error = fit_to_show(f"{kind}{error}")
            self._state = "failed"

    def snapshot(self) -> dict[str, Any]:
        return {
            "id": self.id,
            **self._texts,
            "state": self._state,
            "error": self._error,
            "seconds": time.monotonic() - self._started,
            "already_done": self.is_already_done,
            "rows_read": self.rows_read,
            "rows_written": self.rows_written,
            "stages": [stage.snapshot() for stage in self._stages],
            "earlier_stages": self._n_unlisted,
        }


@contextmanager
def noting_jobs() -> Iterator[list[Job]]:
    """Collect the jobs that this thread begins within the block."""
    jobs: list[Job] = []
    token = _noted_jobs.set(jobs)
    try:
        yield jobs
    finally:
        _noted_jobs.reset(token)


def first_and_more(first: str, n_all: int) -> str:
    """Name a list of sources by its first."""
    return f"{first} and {n_all - 1:,} more" if n_all > 1 else first


def fit_to_show(text: str) -> str:
    """Remove any URL's credentials, and escape what is not UTF-8, as a file's name may be."""
    text = re.sub(r"://\S+", lambda url: without_credentials(url[0]), text)
    return text.encode(errors="backslashreplace").decode()


def job_id_in(key: object) -> str | None:
    """Extract the job's id from the key of one of its Dask tasks."""
    return str(key[0])[-32:-16] if isinstance(key, tuple) and key else None
