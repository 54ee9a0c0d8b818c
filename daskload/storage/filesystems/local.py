"""Disks, and whatever is mounted as one."""

import errno
import io
import os
import sys
from contextlib import suppress

from daskload.storage.filesystems.base import Filesystem, Info, Stamp


class Local(Filesystem):
    is_remote = False
    replaces_in_one_step = True

    def stamp(self, info: Info) -> Stamp:
        stamp = super().stamp(info)
        with suppress(OSError):  # a listed file may be gone, or a broken link
            stat = os.stat(info["name"])
            return stamp._replace(change_mark=str(stat.st_ctime_ns), inode=stat.st_ino)
        return stamp

    def names(self, path: str) -> list[str]:
        return os.listdir(path)

    def read_into(self, path: str, target: memoryview, start: int) -> int:
        with io.BufferedReader(io.FileIO(path), 4096) as file:
            file.seek(start)
            return file.readinto(target)

    def flush(self, path: str) -> None:
        is_windows = sys.platform == "win32"  # which flushes only files, opened for writing
        if is_windows and os.path.isdir(path):
            return
        descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # it has no such thing
                raise
        finally:
            os.close(descriptor)

    def start_flushing(self, path: str) -> None:
        """Linux begins to write the pages that this advice would otherwise let it drop."""
        if sys.platform == "linux":
            with suppress(OSError), io.FileIO(path) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def move(self, path: str, target: str) -> None:
        os.replace(path, target)  # fsspec's `mv` copies where a rename fails
