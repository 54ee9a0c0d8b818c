"""A page of daskload's jobs on a Dask scheduler's dashboard, at /daskload.

dask scheduler --preload daskload.dashboard
"""

from typing import Any

from daskload.dashboard.record import JobRecord
from daskload.dashboard.routes import routes

__all__ = ["dask_setup"]


def dask_setup(scheduler: Any) -> None:
    """Add the page to a scheduler. Dask calls this when it preloads the module.

    For a cluster made in Python, pass `scheduler_kwargs={"preload": ["daskload.dashboard"]}`.

    Args:
        scheduler: The Dask scheduler.
    """
    if JobRecord.name not in scheduler.plugins:
        record = JobRecord(scheduler)
        scheduler.add_plugin(record)
        # The routes in Dask's configuration are read before preloads run, so they cannot be used.
        scheduler.http_application.add_handlers(r".*", routes(scheduler, record))
