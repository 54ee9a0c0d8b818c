"""Records jobs on a scheduler: each one's last report, and what the scheduler sees itself."""

from __future__ import annotations

import asyncio
import json
import math
import time
from dataclasses import dataclass
from typing import Any

from distributed import SchedulerPlugin

from daskload.jobs.runner.progress import TOPIC, job_id_in

GONE_SECONDS = 10  # for which a client may be cut off
STALLED_SECONDS = 10
_MOST_ENDED = 100
_MOST_CHARACTERS = 3000
_WATCHED_SECONDS = 5  # since a page last asked
_LINGER_SECONDS = 1.5

_GONE = (
    "The program that started this job has gone, so the job has stopped. Run it again: a "
    "conversion or transform takes up its finished work."
)


class JobRecord(SchedulerPlugin):
    """Every running job, and the last that have ended."""

    name = "daskload-jobs"

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._last_read = -math.inf
        self._running: dict[str, _RecordedJob] = {}
        self._ended: dict[str, _RecordedJob] = {}

    def to_json(self) -> str:
        """List the jobs, with the newest first."""
        self._last_read = now = time.time()
        self._end_abandoned(now)
        jobs = sorted([*self._running.values(), *self._ended.values()], key=lambda j: -j.started)
        n_workers = len(self._scheduler.workers)
        texts = (job.final or json.dumps(job.described(now, n_workers)) for job in jobs)
        return f"[{','.join(texts)}]"

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == TOPIC:
            self._hear(msg, time.time())
        elif topic == "all" and msg.get("action") == "remove-worker" and not msg.get("expected"):
            for job in self._running.values():
                job.lost_workers += 1

    def transition(self, key: Any, start: Any, finish: Any, *args: Any, **kwargs: Any) -> None:
        is_taken_back = start == "processing" and finish not in ("memory", "erred")
        job = self._running.get(job_id_in(key) or "") if is_taken_back else None
        if job and self._scheduler.tasks[key].who_wants:
            job.retries += 1

    async def before_close(self) -> None:
        """Linger, so that an open page learns how the last job ended and that this is the end."""
        if time.time() - self._last_read < _WATCHED_SECONDS:
            await asyncio.sleep(_LINGER_SECONDS)

    def _hear(self, message: dict[str, Any], now: float) -> None:
        told = dict(message)
        id = told["id"]
        if id in self._ended and self._ended[id].told["state"] != "lost":
            return  # an earlier report that came late
        for name in ("title", "source", "destination", "error"):
            told[name] = _shortened(told[name])
        job = self._running.get(id) or self._ended.pop(id, None)
        job = job or _RecordedJob(told, now - told["seconds"], now, now)
        if _progress(told) != _progress(job.told):
            job.progressed = now
        job.told = told
        job.heard = now
        job.final = None
        self._running[id] = job
        if told["state"] != "running":
            self._end(id)
            self._end_abandoned(now)

    def _end_abandoned(self, now: float) -> None:
        """End the jobs whose client has gone. A busy one is silent too, but stays connected."""
        for id, job in list(self._running.items()):
            is_connected = job.told["client"] in self._scheduler.clients
            if not is_connected and now - job.heard > GONE_SECONDS:
                job.told = job.told | {"state": "lost", "error": _GONE}
                self._end(id)

    def _end(self, id: str) -> None:
        self._ended[id] = job = self._running.pop(id)
        job.final = json.dumps(job.described(job.heard, 0))
        if len(self._ended) > _MOST_ENDED:
            del self._ended[next(iter(self._ended))]


@dataclass
class _RecordedJob:
    told: dict[str, Any]  # the client's last report
    started: float
    heard: float
    progressed: float
    retries: int = 0
    lost_workers: int = 0
    final: str | None = None  # its JSON, once it has ended

    def described(self, now: float, n_workers: int) -> dict[str, Any]:
        job = dict(self.told)
        del job["client"]
        is_running = job["state"] == "running"
        is_stalled = is_running and (not n_workers or now - self.progressed > STALLED_SECONDS)
        idle = {"seconds_left": None} | ({"bytes_per_second": 0} if is_stalled else {})
        return job | {
            "stages": [
                stage | idle
                if (is_stalled or not is_running) and stage["tasks_done"] < stage["tasks"]
                else stage
                for stage in job["stages"]
            ],
            "started": self.started,
            "ended": None if is_running else self.heard,
            "seconds": (now if is_running else self.heard) - self.started,
            "waiting_for_workers": is_running and not n_workers,
            "stalled_seconds": now - self.progressed if is_stalled else None,
            "retries": self.retries,
            "lost_workers": self.lost_workers,
        }


def _progress(told: dict[str, Any]) -> Any:
    return told["earlier_stages"], [(s["tasks_done"], s["share_done"]) for s in told["stages"]]


def _shortened(text: str) -> str:
    """Cut a long text in the middle, since an error ends with its cure."""
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} … {text[-half:]}"
