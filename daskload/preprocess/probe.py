"""Checks, before any real work, that a cluster can do the job."""

from collections.abc import Sequence
from typing import Any

import daskload
from daskload.core.errors import DaskloadError
from daskload.core.system import source_digest
from daskload.store.location import Location, StorageError


def probe_cluster(client: Any, places: Sequence[tuple[str, Location]]) -> None:
    """`places` are files, each with a description, that every worker must see as we do."""

    # Defined here so that it travels by value, to processes that may lack this module.
    def their_build() -> str:
        try:
            from daskload.preprocess.probe import build
        except ImportError as error:
            return f"no usable daskload ({error})"
        return build()

    builds = {f"Worker {address}": theirs for address, theirs in client.run(their_build).items()}
    # The scheduler unpickles the tasks, so it needs the same classes.
    for who, theirs in (builds | {"The scheduler": client.run_on_scheduler(their_build)}).items():
        if theirs != build():
            raise DaskloadError(
                f"{who} has {theirs}, and this process has {build()}. Install the same daskload on "
                "the scheduler and every worker, and restart them."
            )
    sizes = [(description, file, file.stamp().n_bytes) for description, file in places]
    for address, problem in client.run(_first_unseen, sizes).items():
        if problem:
            raise DaskloadError(
                f"Worker {address} {problem} Sources, scratch and destination must be on storage "
                "that every worker reaches under the same address: a shared filesystem, or an "
                "object store with its credentials in source_options and storage_options."
            )


def build() -> str:
    """Tells apart two checkouts that claim the same version."""
    return f"daskload {daskload.__version__} (build {source_digest()})"


def _first_unseen(places: Sequence[tuple[str, Location, int]]) -> str | None:
    for description, file, n_bytes in places:
        try:
            if file.stamp().n_bytes != n_bytes:
                return f"sees another file than this process does at {file} ({description})."
        except StorageError as error:
            return f"cannot see {description}. {error}"
    return None
