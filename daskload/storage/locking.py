"""Having a destination's folder to oneself, where the filesystem can promise that."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from daskload.storage.location import Location
from daskload.storage.retrying import cleaning_up
from daskload.support.errors import DatasetError

logger = logging.getLogger("daskload")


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

    try:
        descriptor, is_locked = os.open(folder.path, os.O_RDONLY), False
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
