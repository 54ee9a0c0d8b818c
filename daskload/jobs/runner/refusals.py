"""Shows a call on the dashboard as a failed job, if it is refused before its job begins."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from daskload.dataset.dataset import Dataset
from daskload.jobs.runner.progress import first_and_more, noting_jobs
from daskload.storage.addresses import without_credentials


@contextmanager
def showing_refusal(scheduler: Any, action: str, source: Any, dest: Any = None) -> Iterator[None]:
    """Wrap a public function's checks and its job. `source` and `dest` are as the user gave them.

    A job that has begun shows its own failure, so each call is listed once.
    """
    with noting_jobs() as jobs:
        try:
            yield
        except Exception as error:
            if not jobs:
                _show_failed(scheduler, action, source, dest, error)
            raise


def _show_failed(scheduler: Any, action: str, source: Any, dest: Any, error: Exception) -> None:
    from daskload.jobs.runner.runner import running  # not sooner, since it imports Dask

    source_name = _name_of(source)
    dest_name = "" if dest is None else _name_of(dest)
    title = f"{action} {source_name} to {dest_name}" if dest_name else f"{action} {source_name}"
    # The caller gets the refusal, even if the scheduler is wrong too.
    with (
        suppress(Exception),
        running(
            scheduler, title, progress=False, source=source_name, destination=dest_name
        ) as runner,
    ):
        runner.job.end(error)


def _name_of(given: Any) -> str:
    """Name an address, a list of them or a dataset. Data in memory is named by its type alone."""
    if isinstance(given, Dataset):
        return given._view.name
    if isinstance(given, str | os.PathLike):
        address = os.fsdecode(given)
        return without_credentials(address) if "://" in address else address
    if isinstance(given, list | tuple) and given and isinstance(given[0], str | os.PathLike):
        return first_and_more(_name_of(given[0]), len(given))
    return f"the {type(given).__name__} in memory"
