"""Publishes datasets, exports and reports, so that no failure, kill or rival harms them.

    claim ─► write aside ─► flush ─► move into place ─► replace the record ─► sweep

The record is one small file that says what is there: a manifest, or an export's list of files. A
report is its own record. Replacing it is the only step that must be atomic, and where the storage
cannot do that (see `filesystems/`), `publish` and `read_published` make up for it:

    write the successor ─► remove the record ─► rename the successor
                           `──── readers take the successor ────'

A claim is a file holding a writer's token. Object stores have no locks, and a killed writer could
not release one, so the latest writer simply takes the claim, and the earlier one stops when it
next looks. On a local disk a real lock comes first, and a second writer waits its turn.
"""

from __future__ import annotations

import logging
import os
import secrets
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from daskload.core.errors import DatasetError
from daskload.core.threads import in_parallel
from daskload.storage.errors import MissingFileError, StorageError, UnavailableError
from daskload.storage.filesystems.base import temporary_name
from daskload.storage.location import Location
from daskload.storage.retries import cleaning_up

CLAIM_NAME = "_daskload_claim"
_PARALLEL_FLUSHES = 8

logger = logging.getLogger("daskload")

_OWNER_ONLY = 0o700


def new_token() -> str:
    return secrets.token_hex(8)


def read_token(file: Location) -> str | None:
    with suppress(MissingFileError):
        return file.read(lambda data: len(data) == 16, expected_bytes=16).decode(errors="replace")
    return None


@dataclass(frozen=True, slots=True)
class Claim:
    """The right to write into a folder. Tasks check it before each file that they write."""

    file: Location
    token: str

    @classmethod
    def take(cls, folder: Location) -> Claim:
        claim = cls(folder / CLAIM_NAME, new_token())
        claim.file.write(claim.token.encode())
        return claim

    def holder(self) -> str | None:
        return read_token(self.file)

    def check(self) -> None:
        if self.holder() != self.token:
            raise self.lost()

    def lost(self) -> DatasetError:
        return DatasetError(
            f"This run no longer holds {self.file}: another writer has started on the same "
            "destination, or a worker cannot see it. Let one run finish, or give each its own."
        )

    def release(self) -> None:
        if self.holder() == self.token:
            self.file.remove()


class Move(NamedTuple):
    source: Location
    target: Location


def commit(
    claim: Claim, moves: Sequence[Move], record: Location, content: bytes, meanwhile: bytes = b""
) -> None:
    """Make the moves, in order, and then publish `content`. A failure is undone where it can be.

    `meanwhile` is the record during the moves, if they disturb what the old one describes.
    """
    before = _published_or_none(record)
    begun: list[Move] = []
    is_publishing = False
    _flush(_first_sources(moves))
    claim.check()
    try:
        if meanwhile:
            publish(record, meanwhile)
        for move in moves:
            begun.append(move)
            move.source.move_to(move.target)
        _flush(list({move.target.parent.path: move.target.parent for move in moves}.values()))
        claim.check()
        is_publishing = True
        publish(record, content)
    except BaseException as error:
        # A write that was interrupted, or never answered, may yet arrive.
        is_refused = isinstance(error, StorageError) and not isinstance(error, UnavailableError)
        if is_refused or not is_publishing:
            with cleaning_up():
                claim.check()
                _restore(record, meanwhile or before)
                for move in reversed(begun):
                    with suppress(MissingFileError):
                        move.target.move_to(move.source)
                _restore(record, before)
        raise


def publish(record: Location, content: bytes) -> None:
    """Create or replace a file for good. `read_published` finds the old or the new, always."""
    _replace(replace(record, is_durable=True), content)
    record.parent.flush()


def read_published(record: Location, is_sound: Callable[[bytes], bool] | None = None) -> bytes:
    with suppress(MissingFileError):
        return record.read(is_sound)
    if not record.is_web:
        with suppress(MissingFileError):
            return _successor(record).read(is_sound)
    return record.read(is_sound)  # it may have been renamed between the two


def successor_name(name: str) -> str:
    return f".{name}.next"


def is_same_folder(ours: Location, other: Location) -> bool:
    """Tells by writing a mark, since two protocols, hosts or mounts can lead to one folder."""
    if ours.place == other.place:
        return True
    mark = ours / temporary_name(CLAIM_NAME)
    mark.write(b"mark")
    try:
        return (other / mark.name).exists()
    except UnavailableError:
        raise
    except StorageError:  # some servers deny what they do not have
        return False
    finally:
        with cleaning_up():
            mark.remove()


def _successor(record: Location) -> Location:
    return record.parent / successor_name(record.name)


def _replace(record: Location, content: bytes) -> None:
    if record.kind.replaces_in_one_step:
        record.write(content)
    else:
        if not record.exists():  # a writer was killed before it had renamed the successor
            with suppress(MissingFileError):
                _successor(record).move_to(record)
        _successor(record).write(content)
        _successor(record).move_to(record)


def _published_or_none(record: Location) -> bytes | None:
    with suppress(MissingFileError):
        return read_published(record, lambda _: False)  # so it must come the same way twice
    return None


def _restore(record: Location, content: bytes | None) -> None:
    """Puts back what the record held. It does not flush, since that may be what failed."""
    if _published_or_none(record) == content:
        return
    if content is None:
        _successor(record).remove()
        record.remove()
    else:
        _replace(record, content)


def _first_sources(moves: Sequence[Move]) -> list[Location]:
    """Lists where the files are now. One that moves twice is not at its second source yet."""
    sources, targets = [], set()
    for source, target in moves:
        if source.path not in targets:
            sources.append(source)
        targets.add(target.path)
    return sources


def _flush(locations: Sequence[Location]) -> None:
    list(in_parallel(Location.flush, [x for x in locations if x.is_local], _PARALLEL_FLUSHES))


@contextmanager
def exclusive_folder(folder: Location) -> Iterator[bool]:
    """Create and lock the folder; yields whether it is locked. A failure removes a new one."""
    if folder.is_local and os.path.isfile(folder.path):
        raise DatasetError(f"The destination {folder} is a file. Name a folder, after the sources.")
    while True:
        is_new = not folder.is_folder()
        folder.make_folder()
        with _locked(folder) as is_locked:
            if is_locked is None:
                continue
            try:
                yield is_locked
            except BaseException:
                if is_new:
                    with cleaning_up():
                        folder.remove_if_empty()
                raise
            return


@contextmanager
def _locked(folder: Location) -> Iterator[bool | None]:
    """Yields None if the writer that was waited for has removed the folder, and so its lock."""
    if sys.platform == "win32" or not folder.is_local:
        yield False
        return
    import fcntl

    is_locked = False
    try:
        descriptor = os.open(folder.path, os.O_RDONLY)
    except OSError as error:
        if not isinstance(error, FileNotFoundError):
            raise DatasetError(f"Cannot open {folder}: {error.strerror}.") from None
        yield None
        return
    try:
        with suppress(OSError):  # some network filesystems have no locks
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.warning("Waiting for another daskload run that is writing to %s.", folder)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_locked = True
        yield is_locked if _is_at(descriptor, folder.path) else None
    finally:
        if is_locked:  # closing would not do: a forked child shares the lock
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _is_at(descriptor: int, path: str) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    return False


def make_private_folder(path: str | Path, keyword: str) -> None:
    """Create the folder with mode 0700, or give that mode to an existing one of this user's.

    It is for a folder that daskload names, never the user's own. A link or another user's folder
    is refused, since its owner could read or replace the files. `keyword` is the argument with
    which the user can choose another place.
    """
    cure = f"Choose another folder with {keyword}=."
    try:
        if not os.path.lexists(path):
            Path(path).mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
        found = os.lstat(path)
        if not stat.S_ISDIR(found.st_mode):
            raise StorageError(f"{path} is a link or a file, not a folder. {cure}")
        if sys.platform == "win32":  # which has neither user ids nor modes
            return
        if found.st_uid != os.geteuid():
            raise StorageError(f"{path} belongs to another user, who could read its rows. {cure}")
        if found.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            os.chmod(path, _OWNER_ONLY)
    except OSError as error:
        raise StorageError(f"Cannot create {path}: {error.strerror}. {cure}") from None
