"""The interface of a filesystem, as any of fsspec's meets it, and local disks.

Each method is one try: `location.py` retries.
"""

import errno
import io
import os
import posixpath
import re
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

Info = Mapping[str, Any]  # fsspec's description of a file or folder

_TEMPORARY_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")
# Stored datasets hold versions made of these, so the first list must never change.
_VERSION_FIELDS = ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "modificationTime")
_FALLBACK_FIELDS = ("created", "CRC", "blob_id", "sha", "modify")
_CONTENT_FIELDS = ("ETag", "etag", "CRC", "blob_id", "sha")


class Stamp(NamedTuple):
    """What tells that a file has changed, without reading it."""

    n_bytes: int
    version: str  # manifests record this and the next
    fine_version: str = ""  # what not every client or release can see
    # These also change on a copy or a chmod, so they guard unfinished work and not datasets.
    change_mark: str = ""  # empty if a rewrite within the same second would go unseen
    inode: int = 0

    def matches(self, later: "Stamp") -> bool:
        """Compares all but the inodes, which some mounts number anew as they go."""
        return later._replace(inode=self.inode) == self


def temporary_name(name: str, token: str = "") -> str:
    """Makes a name that Parquet readers skip, by its dot and by its suffix."""
    return f".{name}.{token[:8] or secrets.token_hex(4)}.tmp"


def final_name(name: str) -> str:
    """Finds the name that a file has, or would have had if its writer had not been killed."""
    while temporary := _TEMPORARY_NAME.fullmatch(name):
        name = temporary[1]
    return name


class Filesystem:
    is_remote = True  # so a request can hang, or fail for a while
    has_timeouts = False
    has_folders = True
    replaces_in_one_step = False
    is_sequential = False  # reaching a byte means reading all before it
    is_shared = False  # its client is costly and thread-safe, so a process keeps only one
    may_have_secret_paths = True  # a path may repeat the address's password or query

    def __init__(self, fs: Any) -> None:
        self.fs = fs

    @classmethod
    def prepare(cls, url: str, options: dict[str, Any]) -> dict[str, Any]:
        """Called before connecting. Returns fsspec's options, with our defaults."""
        return options

    @classmethod
    def explain_unconnected(cls, error: Exception) -> Exception:
        return error

    def info(self, path: str) -> Info:
        self.fs.invalidate_cache()
        return self.fs.info(path)  # type: ignore[no-any-return]

    def stamp(self, info: Info) -> Stamp:
        versions = [str(info[field]) for field in _VERSION_FIELDS if info.get(field)]
        fallbacks = (str(info[field]) for field in _FALLBACK_FIELDS if field in info)
        marks = (str(info[field]) for field in _CONTENT_FIELDS if info.get(field))
        return Stamp(info["size"], " ".join(versions) or next(fallbacks, ""), "", next(marks, ""))

    def is_folder(self, path: str) -> bool:
        """Does not use fsspec's `isdir`, which takes any error for an absence."""
        return bool(self.info(path)["type"] == "directory")

    def list(self, path: str) -> Sequence[Info]:
        self.fs.invalidate_cache()
        return self.fs.ls(path, detail=True)  # type: ignore[no-any-return]

    def names(self, path: str) -> Sequence[str]:
        paths = (info["name"].rstrip("/") for info in self.list(path))
        return [posixpath.basename(inner) for inner in paths if inner != path]

    def read(self, path: str) -> bytes:
        self.fs.invalidate_cache()
        return bytes(self.fs.cat_file(path))

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        """Reads a range. It gives fewer bytes if the file ends sooner."""
        with self.fs.open(path, block_size=4096) as file:  # next to no read-ahead
            file.seek(start)
            return file.read(stop - start)  # type: ignore[no-any-return]

    def write(self, path: str, pieces: Sequence[Any], *, is_durable: bool) -> None:
        folder, name = posixpath.split(path)
        temporary = f"{folder}/{temporary_name(name)}"
        try:
            self.create(temporary, pieces)
            if is_durable:
                self.flush(temporary)
            self.move(temporary, path)
        except BaseException:
            with suppress(Exception):
                self.remove_file(temporary)
            raise

    def create(self, path: str, pieces: Sequence[Any]) -> None:
        with self.open_new(path) as file:
            for piece in as_bytes(pieces):
                file.write(piece)

    def open_new(self, path: str) -> Any:
        return self.fs.open(path, "wb")

    def flush(self, path: str) -> None:
        """Make a file or folder survive a power cut. A server sees to that by itself."""

    def move(self, path: str, target: str) -> None:
        self.info(path)  # a target must not be removed for a file that is not there
        with suppress(FileNotFoundError):
            self.remove_file(target)
        self.fs.mv(path, target)

    def make_folder(self, path: str) -> None:
        self.fs.makedirs(path, exist_ok=True)

    def remove_file(self, path: str) -> None:
        self.fs.rm_file(path)  # `rm` would take brackets in a name for a pattern

    def remove_folder(self, path: str) -> None:
        self.fs.rmdir(path)


class Archive(Filesystem):
    is_sequential = True
    may_have_secret_paths = False


def as_bytes(pieces: Sequence[Any]) -> Iterator[memoryview]:
    return (memoryview(piece).cast("B") for piece in pieces if len(piece))


class Local(Filesystem):
    """A disk, or whatever is mounted as one."""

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
        """Advises Linux that the pages may be dropped, which makes it start to write them."""
        if sys.platform == "linux":
            with suppress(OSError), io.FileIO(path) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def move(self, path: str, target: str) -> None:
        os.replace(path, target)  # fsspec's `mv` copies where a rename fails
