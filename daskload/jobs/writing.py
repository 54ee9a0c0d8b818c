"""Takes a job through writing a dataset: claim the folder, start the run, commit.

    with running(...) as runner, claiming(runner, folder, ...) as output:
        manifest = output.finished(origin)
        if manifest is None:
            run = output.start(...)
            manifest = output.commit(...)

The runner is started apart, since `add_fields` claims one member after another in a single job.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from daskload.core.version import build
from daskload.jobs.runner.runner import Runner
from daskload.jobs.sort.plan import Sizes
from daskload.storage.destination import Destination, Run, writing
from daskload.storage.location import Location
from daskload.storage.manifest import Manifest, Origin


@contextmanager
def claiming(
    runner: Runner,
    folder: Location,
    scratch: Location | None,
    *,
    overwrite: bool,
    is_scratch_small: bool = False,
) -> Iterator[ClaimedFolder]:
    """Hold a dataset's folder. On a failure, stop the tasks first, and then clean up.

    Scratch lies in the folder if a cluster must share it, or if it is too small to matter.
    """
    is_scratch_inside = runner.backend.is_cluster or is_scratch_small
    with (
        writing(folder, scratch, overwrite=overwrite, on_cluster=is_scratch_inside) as destination,
        runner.stopping(destination.stop),
    ):
        yield ClaimedFolder(destination, runner)


@dataclass(frozen=True, slots=True)
class ClaimedFolder:
    """A dataset's folder while a job writes to it. It keeps the job's status up to date."""

    destination: Destination
    runner: Runner

    def finished(self, origin: Origin) -> Manifest | None:
        """Find the dataset that was already made from `origin`. Raises if another is in the way."""
        manifest = self.destination.finished(origin)
        self.runner.job.is_already_done = manifest is not None
        return manifest

    def start(
        self,
        version: Any,
        sizes: Sizes,
        sources: Sequence[tuple[str, Location]],
        called: str = "the destination",
    ) -> Run:
        """Start a run, and check that every worker sees the sources, the folder and scratch.

        A killed run's work is taken up if it had the same `version` and `sizes`. Each source is a
        description and a file, and `called` describes the folder.
        """
        run = self.destination.start([build(), version, asdict(sizes)])
        own_files = [(called, run.claim.file), ("scratch", run.scratch / "run-id")]
        self.runner.backend.probe([*sources, *own_files])
        return run

    def commit(self, manifest: Manifest, rows_read: int | None = None) -> Manifest:
        """Publish the dataset, and return what the folder then holds."""
        manifest = self.destination.commit(manifest)
        self.runner.job.rows_read = rows_read
        self.runner.job.rows_written = manifest.n_rows
        return manifest
