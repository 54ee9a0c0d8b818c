"""A page of daskload's jobs on a Dask scheduler's dashboard, at /daskload.

dask scheduler --preload daskload.dashboard
"""

import json
from importlib.resources import files
from typing import Any

from tornado.web import RequestHandler

from daskload.runtime.progress import TOPIC

__all__ = ["dask_setup"]

_MAX_JOBS = 10


class _Page(RequestHandler):
    def get(self) -> None:
        self.write(files(__name__).joinpath("page.html").read_bytes())


class _Jobs(RequestHandler):
    def initialize(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def get(self) -> None:
        """Each job's latest state, the newest job first."""
        jobs = {job["id"]: job for _, job in self._scheduler.get_events(TOPIC)}
        self.set_header("Content-Type", "application/json")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.write(json.dumps(list(jobs.values())[::-1][:_MAX_JOBS]))


def dask_setup(scheduler: Any) -> None:
    """Called by Dask. For a cluster made in Python, pass `scheduler_kwargs={"preload": [...]}`."""
    # The routes in Dask's configuration are read before preloads run, so they cannot be used.
    routes = [(r".*/daskload", _Page), (r".*/daskload\.json", _Jobs, {"scheduler": scheduler})]
    scheduler.http_application.add_handlers(r".*", routes)
