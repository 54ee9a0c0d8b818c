"""Serves the page and its JSON. Links between them are relative, so a proxy may add a prefix."""

from __future__ import annotations

import asyncio
from importlib.resources import files
from typing import Any

from tornado.web import RequestHandler

from daskload.dashboard.record import JobRecord

_PAUSE_SECONDS = 0.5
_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'"
)


def routes(scheduler: Any, record: JobRecord) -> list[Any]:
    return [
        (r".*/daskload", _PageHandler),
        (r".*/daskload/", _SlashHandler),
        (r".*/daskload\.json", _JobsHandler, {"scheduler": scheduler, "record": record}),
    ]


class _PageHandler(RequestHandler):
    def get(self) -> None:
        self.set_header("Content-Security-Policy", _POLICY)
        self.write(files("daskload.dashboard").joinpath("page.html").read_bytes())


class _SlashHandler(RequestHandler):
    def get(self) -> None:
        self.redirect("../daskload")


class _JobsHandler(RequestHandler):
    def initialize(self, scheduler: Any, record: JobRecord) -> None:
        self._scheduler = scheduler
        self._record = record

    async def get(self) -> None:
        # The page is paced from here, as a browser slows the timers of a hidden tab to a minute.
        if self.get_query_argument("pause", None) is not None:
            await asyncio.sleep(_PAUSE_SECONDS)
        self.set_header("Content-Type", "application/json")
        self.set_header("X-Content-Type-Options", "nosniff")
        # By these the page tells a restart, and a shutdown from a failure.
        self.set_header("Daskload-Scheduler-Id", self._scheduler.id)
        self.set_header("Daskload-Scheduler-Status", self._scheduler.status.name)
        self.write(self._record.to_json())
