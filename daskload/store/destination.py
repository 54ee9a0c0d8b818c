"""Writing a dataset so that no failure, kill or rival writer harms what is already there.

    claim ─► parts, under a new run id ─► manifest, in one step ─► sweep away all else of ours

A claim is a file holding a writer's token. Object stores have no locks, and a killed writer could
not release one, so the latest writer simply takes the claim, and the earlier one stops when it
next looks. On a local disk a real lock comes first, and a second writer waits its turn.
"""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from daskload.core.errors import DaskloadError, DatasetError, InputError
from daskload.store.location import (
    DiskFullError,
    Location,
    MissingFileError,
    StorageError,
    final_name,
)
from daskload.store.locking import exclusive_folder
from daskload.store.manifest import (
    MANIFEST_NAME,
    DamagedManifestError,
    Manifest,
    NoDatasetError,
    is_data_file,
)
from daskload.store.reader import Store

_CLAIM_NAME = "_daskload_claim"
_SCRATCH_NAME = "_daskload_scratch"


class ScratchError(DaskloadError):
    """Work kept in scratch is damaged, so none of it may be used again."""


@dataclass(frozen=True, slots=True)
class Claim:
    """The right to write into a folder. Tasks check it before each file that they write."""

    file: Location
    token: str

    @classmethod
    def take(cls, folder: Location) -> Claim:
        claim = cls(folder / _CLAIM_NAME, secrets.token_hex(8))
        claim.file.write(claim.token.encode())
        return claim

    def holder(self) -> str | None:
        try:
            return self.file.read().decode(errors="replace")
        except MissingFileError:
            return None

    def check(self) -> None:
        if self.holder() != self.token:
            raise DatasetError(
                f"This run no longer holds {self.file}: another writer has started on the same "
                "destination, or a worker cannot see it. Let one run finish, or give each its own."
            )

    def release(self) -> None:
        if self.holder() == self.token:
            self.file.remove()


@dataclass(frozen=True, slots=True)
class Run:
    """Where one run's tasks write. A rerun of the same job takes over its id and its work."""

    id: str
    folder: Location
    scratch: Location
    claim: Claim

    def write(self, file: Location, *pieces: Any) -> None:
        self.claim.check()
        file.write(*pieces)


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

    def finished(self, origin: dict[str, Any]) -> Manifest | None:
        """The dataset already made from `origin`, if any. Raises if another is in the way."""
        existing = self._existing()
        if existing is None or self._overwrite:
            return None
        if existing.origin != origin:
            raise DatasetError(
                f"{self.folder} holds another dataset: {_difference(existing.origin, origin)}. "
                "Pass overwrite=True to replace it, or choose another destination."
            )
        Store(self.folder, existing).check_sizes()
        # Without a lock, what looks left over may be the work of a writer that is still running.
        if self._is_locked and (leftovers := self._leftovers(existing)):
            with suppress(StorageError):  # a read-only folder
                self.claim()
                self._sweep(leftovers)
        return existing

    def claim(self) -> Claim:
        self._claim = self._claim or Claim.take(self.folder)
        return self._claim

    def start(self, job: Any) -> Run:
        """Begin, or take up, the run of `job`: plain data that fixes every byte of its work."""
        claim, existing = self.claim(), self._existing()
        scratch = self._scratch_root / _digest(job)
        record = scratch / "run-id"
        run_id = record.read().decode(errors="replace") if "run-id" in scratch.names() else ""
        if len(run_id) != 16 or not run_id.isalnum() or (existing and existing.id == run_id):
            self._scratch_root.remove(recursive=True)
            scratch.make_folder()
            run_id = secrets.token_hex(8)
            record.write(run_id.encode())
        self._run = Run(run_id, self.folder, scratch, claim)
        return self._run

    def commit(self, manifest: Manifest) -> None:
        existing = self._existing()
        if existing and existing.id != manifest.id and not self._overwrite:
            raise DatasetError(f"Another writer finished a dataset in {self.folder} first.")
        must_flush = existing and self.folder.is_local  # or a power cut could lose old and new
        if must_flush:
            _flush(self.folder, manifest.file_names)
        # Listed before the claim is checked, so that it cannot hold a later writer's files.
        leftovers = self._leftovers(manifest)
        self.claim().check()
        (self.folder / MANIFEST_NAME).write(manifest.encode())
        self._run = None
        self.claim().check()  # the old parts stay if a rival came in between
        if must_flush:
            _flush(self.folder, [MANIFEST_NAME, "."])
        self._sweep(leftovers)

    def stop(self) -> None:
        """Make this run's tasks stop at their next write."""
        if self._claim:
            with suppress(StorageError):
                self._claim.release()

    def abandon(self, error: BaseException) -> None:
        """Remove this run's parts. Its scratch stays for a rerun, unless that could not help."""
        self.stop()
        if self._run is None or self._run.claim.holder():  # a rival may have taken up the work
            return
        kept = self._kept_names()
        for name in self.folder.names():
            if self._run.id in name and is_data_file(final_name(name)) and name not in kept:
                (self.folder / name).remove()
        is_useless = isinstance(error, InputError | DiskFullError | ScratchError)
        if is_useless or self._run.scratch.names() in ([], ["run-id"]):
            self._scratch_root.remove(recursive=True)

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

    def _leftovers(self, manifest: Manifest) -> list[str]:
        def is_ours(name: str) -> bool:
            final = final_name(name)
            is_temporary = name != final and final in (MANIFEST_NAME, _CLAIM_NAME)
            return is_data_file(final) or is_temporary or name in (_SCRATCH_NAME, _CLAIM_NAME)

        kept = manifest.file_names
        return [name for name in self.folder.names() if is_ours(name) and name not in kept]

    def _sweep(self, leftovers: list[str]) -> None:
        for name in set(leftovers) - {_CLAIM_NAME}:
            (self.folder / name).remove(recursive=name == _SCRATCH_NAME)
        self._scratch_root.remove(recursive=True)
        self.stop()


@contextmanager
def writing(
    folder: Location, scratch: Location | None, *, overwrite: bool, on_cluster: bool
) -> Iterator[Destination]:
    root = scratch_root(folder, scratch, on_cluster)
    if root.is_local and os.path.islink(root.path):
        raise DatasetError(f"{root} is a link, and would be emptied. Remove it, and pass scratch=.")
    with exclusive_folder(folder) as is_locked:
        destination = Destination(folder, root, overwrite=overwrite, is_locked=is_locked)
        try:
            yield destination
        except BaseException as error:
            with suppress(DaskloadError):  # the first error is the one to report
                destination.abandon(error)
            raise


def unknown_version() -> str:
    """A version that matches no other, for a source that cannot show that it is unchanged."""
    return f"unknown-{secrets.token_hex(8)}"


def scratch_root(folder: Location, scratch: Location | None, on_cluster: bool) -> Location:
    """A folder of our own, the same on each rerun, that holds the work for one destination."""
    if scratch is None and (folder.is_local or on_cluster):
        return folder / _SCRATCH_NAME
    parent = scratch or Location.parse(tempfile.gettempdir())
    return parent / f"{_SCRATCH_NAME}-{_digest(str(folder))}"


def _flush(folder: Location, names: Iterable[str]) -> None:
    for name in names:
        with suppress(OSError):  # Windows flushes neither a folder nor a file opened for reading
            descriptor = os.open((folder / name).path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Name the first thing in which two origins differ."""
    for name in sorted(old["options"].keys() | new["options"].keys()):
        was, now = (
            repr(o["options"][name]) if name in o["options"] else "unset" for o in (old, new)
        )
        if was != now:
            return f"its {name} was {was}, not {now}"
    was, now = (", ".join(source["name"] for source in o["sources"]) for o in (old, new))
    if was != now:
        return f"it was made from {was[:300]}, not {now[:300]}"
    pairs = zip(old["sources"], new["sources"], strict=True)
    changed = next((after for before, after in pairs if before != after), new["sources"][0])
    if changed["version"].startswith("unknown"):
        return f"there is no telling whether {changed['name']} has changed since"
    return f"{changed['name']} has changed since (its size, its time or its content)"
