"""Loading W1 over HTTP, with 50 ms added to each request, against loading it from disk."""

import asyncio
import socket
import threading
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from benchmarks import harness
from benchmarks.harness import Results, Run
from benchmarks.workloads import WORKLOADS, Files

REMOTE, _DELAY_SECONDS = "HTTP, 50 ms a request", 0.05


def serve(folder: Path, delay_seconds: float = _DELAY_SECONDS) -> str:
    """On loopback, until the process ends. The server shares the loader's cores."""

    @web.middleware
    async def delay(request: web.Request, handler: Any) -> Any:
        await asyncio.sleep(delay_seconds)
        return await handler(request)

    app, listener = web.Application(middlewares=[delay]), socket.create_server(("127.0.0.1", 0))
    app.router.add_static("/", folder)
    options = {
        "sock": listener,
        "handle_signals": False,
        "print": None,
        "loop": asyncio.new_event_loop(),
    }
    threading.Thread(target=web.run_app, args=[app], kwargs=options, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}/"


def load(files: Files, url: str, check: bool) -> Run:
    harness.warm(list(files.dataset().iterdir()))
    result = harness.run("loaders", "epochs", check, "loader", url, 1024)
    harness.require_epochs(url, result, files.workload.n_rows, files.answer["checksums"])
    return result


def measure(args: Namespace) -> Results:
    files = Files(WORKLOADS["W1"].scaled(args.scale), args.folder)
    urls = {
        REMOTE: serve(files.folder) + files.dataset().name,
        "HTTP, no delay": serve(files.folder, 0) + files.dataset().name,
        "local": str(files.dataset()),
    }
    contestants = {name: partial(load, files, url) for name, url in urls.items()}
    results = harness.in_turn(contestants, args.rounds)
    harness.print_table("Loading W1", results, "rows_per_second", ",.0f")
    return results


if __name__ == "__main__":
    with harness.arguments(__doc__) as arguments:
        measure(arguments)
