"""Manages a dataset's folder during a write: what is there already, resuming, and cleaning up.

Each run's files have its id in their names, so they never touch the dataset that they replace.
`commit.py` has the protocol.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from daskload.core.digests import digest
from daskload.core.errors import DaskloadError, DatasetError, InputError
from daskload.storage.commit import (
    CLAIM_NAME,
    Claim,
    Move,
    commit,
    exclusive_folder,
    make_private_folder,
    new_token,
    read_token,
    successor_name,
)
from daskload.storage.errors import DiskFullError, MissingFileError, StorageError, UnavailableError
from daskload.storage.filesystems.base import final_name, temporary_name
from daskload.storage.location import Location, remove_all
from daskload.storage.manifest import (
    MANIFEST_NAME,
    DamagedManifestError,
    Manifest,
    NoDatasetError,
    Origin,
    difference,
    is_data_file,
)
from daskload.storage.retries import cleaning_up
from daskload.storage.stored_segment import StoredSegment

_SCRATCH_NAME = "_daskload_scratch"


_START_AGAIN = (
    "Check that nothing else cleans the scratch folder and that every worker sees it, then run "
    "the conversion again."
)


class ScratchError(DaskloadError):
    """Work kept in scratch is damaged, so none of it may be used again."""


@dataclass(frozen=True, slots=True)
class Run:
    """Where one run's tasks write. A rerun of the same job takes over its id and its work."""

    id: str
    folder: Location
    scratch: Location
    claim: Claim

    def aside(self, name: str) -> Location:
        """Where a file of the dataset waits for the commit, unseen by other Parquet readers.

        In an object store a move is a copy, so there it goes straight to its place.
        """
        is_hidden = self.folder.kind.has_folders
        return self.folder / (temporary_name(name, self.id) if is_hidden else name)

    def write(self, file: Location, *pieces: Any) -> None:
        self.claim.check()
        file.write(*pieces)

    def read_scratch(
        self, name: str, buffer: Any, start: int, is_sound: Callable[[Any], bool]
    ) -> None:
        """Fills a buffer from a scratch file, and refuses one that is gone or damaged."""
        file = self.scratch / name
        try:
            if not file.read_into(buffer, start, is_sound):
                raise ScratchError(f"{file} is damaged. {_START_AGAIN}")
        except MissingFileError as error:
            raise ScratchError(f"{error} {_START_AGAIN}") from None


class Destination:
    """A dataset's folder, for the length of a `with writing(...)` block."""

    def __init__(
        self, folder: Location, scratch_root: Location, *, overwrite: bool, is_locked: bool
    ) -> None:
        self._is_locked = is_locked
        self.folder = folder
        self._scratch_root = scratch_root
        self._overwrite = overwrite
        self._claim: Claim | None = None
        self._run: Run | None = None
        self._may_be_published = self._is_stopped = False
        self.displacement: DatasetError | None = None  # if another writer had taken the claim

    def finished(self, origin: Origin) -> Manifest | None:
        """Finds the dataset already made from `origin`, if any. Raises if another is in the way."""
        existing = self._existing()
        if existing is None or self._overwrite:
            return None
        if how := difference(existing.origin, origin):
            raise DatasetError(
                f"{self.folder} holds another dataset: {how}. Pass overwrite=True to replace it, "
                "or choose another destination."
            )
        StoredSegment(self.folder, existing).check_sizes()
        self.tidy(existing)
        return existing

    def start(self, job: Any) -> Run:
        """Begin, or take up, the run of `job`: plain data that fixes every byte of its work."""
        claim, existing = self._take_claim(), self._existing()
        scratch = self._scratch_root / digest(json.dumps(job, sort_keys=True))
        self._make_scratch_root()  # before anything in it is trusted
        record = scratch / "run-id"
        run_id = read_token(record) or ""
        if len(run_id) != 16 or not run_id.isalnum() or _holds(existing, run_id):
            self._scratch_root.remove(recursive=True)
            self._make_scratch_root()
            scratch.make_folder()
            run_id = new_token()
            record.write(run_id.encode())
        self._run = Run(run_id, self.folder, scratch, claim)
        return self._run

    def commit(self, manifest: Manifest) -> Manifest:
        """Publish a new dataset. Returns what the folder then holds."""
        existing = self._existing()
        if existing and existing.id != manifest.id and not self._overwrite:
            raise DatasetError(f"Another writer finished a dataset in {self.folder} first.")
        return self._publish(
            existing, lambda: replace(manifest, replaces=existing.id if existing else None)
        )

    def amend(self, change: Callable[[Manifest], Manifest]) -> Manifest:
        """Publish a change to the latest manifest, so that no other writer's is lost."""
        existing = Manifest.read(self.folder)
        return self._publish(existing, lambda: change(existing))

    def tidy(self, existing: Manifest) -> None:
        """Finish for a writer that was killed after it had published."""
        with suppress(StorageError):  # a read-only folder
            leftovers = self._leftovers(existing, set(self.folder.names()))
            if self._is_locked and leftovers:
                self._take_claim()
                self._sweep(leftovers)
            elif existing.replaces:  # without a lock, any others may be a running writer's
                remove_all([self.folder / name for name in leftovers if existing.replaces in name])

    def _publish(self, existing: Manifest | None, new: Callable[[], Manifest]) -> Manifest:
        run = self._run
        assert run is not None
        # Listed before the claim is checked, so that it cannot hold a later writer's files.
        names = set(self.folder.names())
        if existing and _holds(existing, run.id):  # a rival published the same work
            manifest = existing
        else:
            manifest = new()
            moves = self._moves(run, manifest, names)
            self._may_be_published = True
            commit(run.claim, moves, self.folder / MANIFEST_NAME, manifest.encode())
            names -= {move.source.name for move in moves}
        self._run = None
        run.claim.check()  # the old parts stay if a rival came in between
        self._sweep(self._leftovers(manifest, names))
        return manifest

    def stop(self) -> None:
        """Make this run's tasks stop at their next write."""
        if self._claim:
            with cleaning_up():
                if not self._is_stopped and self._claim.holder() != self._claim.token:
                    self.displacement = self._claim.lost()
                self._is_stopped = True
                self._claim.release()

    def abandon(self, error: BaseException) -> None:
        """Remove this run's parts. Its scratch stays for a rerun, unless that could not help."""
        self.stop()
        run = self._run
        if run is None or isinstance(error, UnavailableError):
            return
        if run.claim.holder():  # a rival may have taken up the work
            return
        kept = self._kept_names()
        ours = [n for n in self.folder.names() if run.id in n and is_data_file(final_name(n))]
        if self._may_be_published:
            kept |= set(filter(is_data_file, ours))
        remove_all([self.folder / name for name in ours if name not in kept])
        is_bad_input = isinstance(error, InputError) and not isinstance(error, StorageError)
        is_useless = is_bad_input or isinstance(error, DiskFullError | ScratchError)
        if is_useless or run.scratch.names() in ([], ["run-id"]):
            self._scratch_root.remove(recursive=True)

    def _make_scratch_root(self) -> None:
        """Makes scratch private, unless it lies in the destination and is as open as that."""
        root = self._scratch_root
        if root.is_local and root.name != _SCRATCH_NAME:
            make_private_folder(root.path, "scratch")

    def _take_claim(self) -> Claim:
        self._claim = self._claim or Claim.take(self.folder)
        return self._claim

    def _moves(self, run: Run, manifest: Manifest, present: set[str]) -> list[Move]:
        """Lists the moves that are left. A run that was killed in its commit has made some."""
        ours = sorted(name for name in manifest.file_names if run.id in name)
        moves = [Move(run.aside(name), self.folder / name) for name in ours]
        for source, target in moves:
            if source.name not in present and target.name not in present:
                run.claim.check()
                raise DatasetError(
                    f"{target} was written and is gone. Check that nothing else cleans the folder, "
                    "and run the job again."
                )
        return [m for m in moves if m.source.name in present and m.source.name != m.target.name]

    def _kept_names(self) -> set[str]:
        try:
            return Manifest.read(self.folder).file_names
        except (NoDatasetError, DamagedManifestError):
            return set()

    def _existing(self) -> Manifest | None:
        try:
            return Manifest.read(self.folder)
        except NoDatasetError:
            return None
        except DamagedManifestError:
            if self._overwrite and any(map(is_data_file, self.folder.names())):
                return None
            raise

    def _leftovers(self, manifest: Manifest, names: set[str]) -> set[str]:
        records = {MANIFEST_NAME}
        if not self.folder.kind.replaces_in_one_step:  # a rival's may be the only manifest
            records.add(successor_name(MANIFEST_NAME))
        return set(filter(is_written_by_jobs, names)) - manifest.file_names - records

    def _sweep(self, leftovers: set[str]) -> None:
        remove_all([self.folder / name for name in leftovers - {CLAIM_NAME, _SCRATCH_NAME}])
        if _SCRATCH_NAME in leftovers:
            (self.folder / _SCRATCH_NAME).remove(recursive=True)
        self._scratch_root.remove(recursive=True)
        self._take_claim().release()


@contextmanager
def writing(
    folder: Location, scratch: Location | None, *, overwrite: bool, on_cluster: bool
) -> Iterator[Destination]:
    root = scratch_root(folder, scratch, on_cluster)
    if root.is_link:
        raise DatasetError(f"{root} is a link, and would be emptied. Remove it, and pass scratch=.")
    with exclusive_folder(folder) as is_locked:
        destination = Destination(folder, root, overwrite=overwrite, is_locked=is_locked)
        try:
            yield destination
        except BaseException as error:
            with cleaning_up():
                destination.abandon(error)
            if destination.displacement and isinstance(error, MissingFileError | ScratchError):
                raise destination.displacement from None  # that writer removed the scratch
            raise


def is_written_by_jobs(name: str) -> bool:
    """Whether daskload gives this name to anything in a dataset's folder."""
    others = MANIFEST_NAME, successor_name(MANIFEST_NAME), CLAIM_NAME, _SCRATCH_NAME
    final = final_name(name)
    return is_data_file(final) or final in others


def scratch_root(folder: Location, scratch: Location | None, on_cluster: bool) -> Location:
    """Names a folder of our own for one destination's work, the same on each rerun."""
    if scratch is None and (folder.is_local or on_cluster):
        return folder / _SCRATCH_NAME
    parent = scratch or Location.parse(tempfile.gettempdir())
    return parent / f"{_SCRATCH_NAME}-{digest(json.dumps(folder.place, sort_keys=True))}"


def _holds(manifest: Manifest | None, run_id: str) -> bool:
    return manifest is not None and any(write.id == run_id for write in manifest.writes)
