"""Checks, before any real work, that a cluster can do the job."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import daskload
from daskload.storage.credentials import Secret, receive, secrets_in
from daskload.storage.failures import StorageError, UnavailableError
from daskload.storage.location import Location
from daskload.storage.retrying import briefly
from daskload.support.errors import DaskloadError
from daskload.support.system import source_digest

_ANSWER_SECONDS = 30

logger = logging.getLogger("daskload")


def probe_cluster(
    client: Any, workers: Sequence[str], places: Sequence[tuple[str, Location]]
) -> set[str]:
    """`places` are files, each with a description, that every worker must see as we do.

    Returns the workers that gave no answer, because they have died or are frozen.
    """

    # Defined here so that it travels by value, to processes that may lack this module.
    def their_build() -> str:
        try:
            from daskload.runtime.probe import build
        except ImportError as error:
            return f"no usable daskload ({error})"
        return build()

    answers = ask_each(client, workers, their_build)
    builds = {f"Worker {address}": theirs for address, theirs in answers.items()}
    # The scheduler unpickles the tasks, so it needs the same classes.
    for who, theirs in (builds | {"The scheduler": client.run_on_scheduler(their_build)}).items():
        if theirs != build():
            raise DaskloadError(
                f"{who} has {theirs}, and this process has {build()}. Install the same daskload on "
                "the scheduler and every worker, and restart them."
            )
    sizes = [(description, file, file.stamp().n_bytes) for description, file in places]
    problems = ask_each(client, list(answers), _first_unseen, sizes, secrets_in(sizes))
    for address, problem in problems.items():
        if problem:
            raise DaskloadError(
                f"Worker {address} {problem} Sources, scratch and destination must be on storage "
                "that every worker reaches under the same address: a shared filesystem, or an "
                "object store with its credentials in source_options and storage_options."
            )
    for address in (silent := set(workers) - set(problems)):
        logger.warning("Worker %s does not answer, so this job goes on without it.", address)
    return silent


def build() -> str:
    """Tells apart two checkouts that claim the same version."""
    return f"daskload {daskload.__version__} (build {source_digest()})"


def ask_each(
    client: Any, workers: Sequence[str], question: Callable[..., Any], *arguments: Any
) -> dict[str, Any]:
    """The answers that come in time. Asking all at once would fail, or wait, with any one."""
    answers: dict[str, Any] = {}

    async def ask(address: str) -> None:
        with suppress(OSError):  # a closed connection, or the timeout
            asking = client.run(question, *arguments, workers=[address])
            answers.update(await asyncio.wait_for(asking, _ANSWER_SECONDS))

    async def ask_all() -> None:
        await asyncio.gather(*map(ask, workers))

    client.sync(ask_all)
    return answers


async def _first_unseen(
    places: Sequence[tuple[str, Location, int]], secrets: dict[str, Secret]
) -> str | None:
    receive(secrets)
    for description, file, n_bytes in places:
        try:
            with briefly():
                stamp = await asyncio.to_thread(file.stamp)  # off the worker's event loop
        except UnavailableError:  # that says nothing about the worker, and tasks will wait it out
            return None
        except StorageError as error:
            return f"cannot see {description}. {error}"
        if stamp.n_bytes != n_bytes:
            return f"sees another file than this process does at {file} ({description})."
    return None
