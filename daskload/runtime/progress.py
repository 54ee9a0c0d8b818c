"""How far a job has come, for the terminal and for the dashboard."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from daskload.support.progress_bar import progress_bar
from daskload.support.threads import check_cancelled

TOPIC = "daskload"  # of the scheduler's event log, which the dashboard's page reads
_REPORT_SECONDS = 0.25

_reporter: ContextVar[Callable[[float], None] | None] = ContextVar("reporter", default=None)


def report(share_done: float) -> None:
    """Called from within a task, since one compressed file can be most of a job."""
    check_cancelled()
    if reporter := _reporter.get():
        reporter(share_done)


@contextmanager
def reporting_to(send: Callable[[float], None]) -> Iterator[None]:
    last_sent = time.monotonic()

    def throttled(share_done: float) -> None:
        nonlocal last_sent
        if time.monotonic() - last_sent >= _REPORT_SECONDS:
            last_sent = time.monotonic()
            send(share_done)

    token = _reporter.set(throttled)
    try:
        yield
    finally:
        _reporter.reset(token)


class Stage:
    """One bag's progress. Any thread may advance it."""

    def __init__(self, job: Job, name: str, sizes: Sequence[tuple[int, float]]) -> None:
        """`sizes` has each task's bytes and rows."""
        self._job, self._name, self._sizes = job, name, sizes
        self._shares = [0.0] * len(sizes)
        self._total_bytes = sum(n_bytes for n_bytes, _ in sizes)
        self._bytes = self._rows = self._seconds = 0.0
        self._n_done = 0
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._bar = progress_bar(name, self._total_bytes, "B", progress=job.progress)

    def advance(self, task: int, share_done: float, *, is_done: bool = False) -> None:
        with self._lock:
            gain = max(share_done - self._shares[task], 0)
            self._shares[task] += gain
            self._bytes += gain * self._sizes[task][0]
            self._rows += gain * self._sizes[task][1]
            self._n_done += is_done
            self._seconds = time.monotonic() - self._started
            self._bar.update(round(self._bytes) - self._bar.n)
        self._job.publish()

    def close(self) -> None:
        self._bar.close()

    def snapshot(self) -> dict[str, Any]:
        rate = self._bytes / self._seconds if self._seconds else 0
        has_sample = rate and (self._bytes > self._total_bytes / 100 or self._seconds > 60)
        return {
            "name": self._name,
            "tasks_done": self._n_done,
            "tasks": len(self._sizes),
            "share_done": self._bytes / self._total_bytes if self._total_bytes else 1,
            "bytes_per_second": rate,
            "rows": round(self._rows),
            "seconds_left": max(self._total_bytes - self._bytes, 0) / rate if has_sample else None,
        }


class Job:
    def __init__(
        self, title: str, progress: bool | None, send: Callable[[dict[str, Any]], None] | None
    ) -> None:
        self.progress = progress
        self._id, self._title, self._send = secrets.token_hex(8), title, send
        self._stages: list[Stage] = []
        self._last_sent = 0.0

    @contextmanager
    def stage(self, name: str, sizes: Sequence[tuple[int, float]]) -> Iterator[Stage]:
        self._stages.append(stage := Stage(self, name, sizes))
        self.publish(now=True)
        try:
            yield stage
        finally:
            stage.close()

    def finish(self, error: BaseException | None) -> None:
        if error is None:
            self.publish("finished", now=True)
        else:
            self.publish("failed", str(error) or type(error).__name__, now=True)

    def publish(self, state: str = "running", error: str = "", *, now: bool = False) -> None:
        if self._send and (now or time.monotonic() - self._last_sent >= _REPORT_SECONDS):
            self._last_sent = time.monotonic()
            stages = [stage.snapshot() for stage in self._stages]
            self._send(
                {
                    "id": self._id,
                    "title": self._title,
                    "state": state,
                    "error": error,
                    "stages": stages,
                }
            )
