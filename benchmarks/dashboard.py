"""What the dashboard costs a scheduler: memory after many jobs, and time while a page is open."""

import gc
import subprocess
import sys
import time
from functools import partial
from typing import Any

from distributed import Client

import daskload
from benchmarks import harness
from benchmarks.workloads import WORKLOADS, Files
from daskload.dashboard.record import JobRecord
from daskload.jobs.runner.runner import Task, running

_N_JOBS = 10_000
_WATCH = "import sys, urllib.request\nwhile True: urllib.request.urlopen(sys.argv[1]).read()"


def _deep_size(*roots: Any) -> int:
    seen, waiting, n_bytes = set(), list(roots), 0
    while waiting:
        if id(item := waiting.pop()) not in seen and not isinstance(item, type):
            seen.add(id(item))
            n_bytes += sys.getsizeof(item)
            waiting += gc.get_referents(item)
            waiting += list(item) if isinstance(item, dict) else []
    return n_bytes


def _many_jobs(client: Any, n_jobs: int) -> None:
    path = "/data/" + "folder/" * 10
    for number in range(n_jobs):
        title = f"convert {path}{number} to {path}"
        with running(client, title, progress=False, source=path, destination=path) as runner:
            for stage in ("parse", "assemble") if number >= n_jobs - 1000 else ():  # those kept
                runner.run(stage, [Task(int, 1)])
    scheduler = client.cluster.scheduler
    record = scheduler.plugins[JobRecord.name]
    events = [log for topic, log in scheduler.get_events().items() if "daskload" in topic]
    sizes = _deep_size(record._running, record._ended) / 1e6, _deep_size(events) / 1e6
    print(f"After {n_jobs:,} jobs the record has {sizes[0]:.2f} MB, and our events {sizes[1]:.2f}")


async def _thread_seconds() -> float:
    return time.thread_time()


def _conversions(client: Any, files: Files, rounds: int) -> None:
    page = client.dashboard_link.removesuffix("status") + "daskload.json?pause"

    def convert(is_watched: bool, _: bool) -> harness.Run:
        watcher = subprocess.Popen([sys.executable, "-c", _WATCH if is_watched else "", page])
        started, busy = time.perf_counter(), client.sync(_thread_seconds)
        features, labels = files.mtx()
        daskload.convert(
            features, files.folder / "watched", labels=labels, overwrite=True, scheduler=client
        )
        seconds, busy = time.perf_counter() - started, client.sync(_thread_seconds) - busy
        watcher.kill()
        watcher.wait()
        return {"seconds": seconds, "busy_percent": 100 * busy / seconds, "peak_bytes": 0}

    contestants = {"watched": partial(convert, True), "unwatched": partial(convert, False)}
    results = harness.in_turn(contestants, rounds)
    harness.print_table("Converting W1", results, "seconds", ".2f")
    harness.print_table("The scheduler's thread meanwhile", results, "busy_percent", ".2f")


def main() -> None:
    with harness.arguments(__doc__) as args:
        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        preload = {"preload": ["daskload.dashboard"]}
        with Client(
            n_workers=2, threads_per_worker=1, scheduler_kwargs=preload, **loopback
        ) as client:
            _many_jobs(client, round(_N_JOBS * args.scale))
            _conversions(
                client, Files(WORKLOADS["W1"].scaled(args.scale), args.folder), args.rounds
            )


if __name__ == "__main__":
    main()
