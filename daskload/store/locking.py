"""Having a destination's folder to oneself, where the filesystem can promise that."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from daskload.core.errors import DatasetError
from daskload.store.location import Location, StorageError

logger = logging.getLogger("daskload")


@contextmanager
def exclusive_folder(folder: Location) -> Iterator[bool]:
    """Create and lock the folder; yields whether it is locked. A failure removes a new one."""
    is_new = not folder.is_folder()
    if is_new and folder.is_local and os.path.isfile(folder.path):
        raise DatasetError(f"The destination {folder} is a file. Name a folder, after the sources.")
    folder.make_folder()
    with _locked(folder) as is_locked:
        folder.make_folder()  # the writer that was waited for may have failed and removed it
        try:
            yield is_locked
        except BaseException:
            if is_new:
                with suppress(StorageError):
                    folder.remove_if_empty()
            raise


@contextmanager
def _locked(folder: Location) -> Iterator[bool]:
    if sys.platform == "win32" or not folder.is_local:
        yield False
        return
    import fcntl

    descriptor, is_locked = os.open(folder.path, os.O_RDONLY), False
    try:
        with suppress(OSError):  # some network filesystems have no locks
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.warning("Waiting for another daskload run that is writing to %s.", folder)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_locked = True
        yield is_locked
    finally:
        if is_locked:  # closing would not do: a forked child shares the lock
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
