"""Files and folders on any fsspec filesystem: exact reads, atomic writes, no leaked secrets."""

from __future__ import annotations

import errno
import os
import posixpath
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from daskload.core.errors import DaskloadError

Url = str | os.PathLike[str]
Result = TypeVar("Result")

# The user and password before a host, and a query string, which may be a signature.
_CREDENTIALS = re.compile(r"(?<=://)([^/\s]*|[^/\s:]*:(?!\d+/)[^\s@]*)@|(?<=\S)\?[^\s'\"]+")
_SECRET_OPTION = re.compile("key|secret|token|pass|auth|cred|sas|cookie|connection", re.IGNORECASE)
_VERSION_FIELDS = ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "modificationTime")
_TEMPORARY_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")
_UPLOAD_BYTES = 2**24
_LOCAL = LocalFileSystem()  # looking it up for each read would cost more than a small read
_IGNORES_RANGES = "the server ignores Range requests. Use one that honours them, or a local copy"


class StorageError(DaskloadError):
    """A filesystem failed. Callers that know what the file is for raise a more exact error."""


class MissingFileError(StorageError):
    """The file, or the part of it that was asked for, is not there."""


class DiskFullError(StorageError):
    pass


class Stamp(NamedTuple):
    """What tells that a file has changed, without reading it."""

    n_bytes: int
    version: str


@dataclass(frozen=True, repr=False)
class Location:
    """A URL with its credentials. It pickles, and reopens its filesystem in each process."""

    url: str
    options: Mapping[str, Any]
    path: str  # within the filesystem; `url` may name one of its parents
    is_local: bool

    @classmethod
    def parse(cls, url: Url, options: Mapping[str, Any] | None = None) -> Location:
        url, options = os.fspath(url), dict(options or {})
        try:
            fs, path = fsspec.url_to_fs(url, **options)
        except (ImportError, ValueError, OSError) as error:
            unopened = cls(url, options, url, is_local=False)
            raise unopened._failure("open", error) from None
        is_local = isinstance(fs, LocalFileSystem)
        return cls(path if is_local else url, options, path.rstrip("/") or "/", is_local)

    @property
    def fs(self) -> Any:
        return _LOCAL if self.is_local else fsspec.url_to_fs(self.url, **self.options)[0]

    @property
    def is_web(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path.partition("?")[0] if self.is_web else self.path)

    def __truediv__(self, name: str) -> Location:
        path, *query = self.path.partition("?") if self.is_web else [self.path]
        return replace(self, path=posixpath.join(path, name) + "".join(query))

    def __repr__(self) -> str:
        """The address without credentials, fit for a message or a manifest."""
        if self.is_local:
            return self.path
        scheme = self.url.partition("://")[0]
        if self.path.startswith("/") and scheme != "memory":  # the filesystem keeps the host
            host = _CREDENTIALS.sub("", self.url).partition("://")[2].partition("/")[0]
            return f"{scheme}://{host}{self.path}"
        return _CREDENTIALS.sub("", self.path if "://" in self.path else f"{scheme}://{self.path}")

    def stamp(self) -> Stamp:
        info = self._attempt("read", lambda fs: fs.info(self.path), fresh=True)
        if info["type"] == "directory":
            raise StorageError(f"{self} is a folder, where a file is needed.")
        if info["size"] is None:
            raise StorageError(f"Cannot read {self}: the server gives no size. Use a local copy.")
        # An ETag alone would not do: a Zarr store is known by a file whose content may not change.
        versions = [str(info[field]) for field in _VERSION_FIELDS if info.get(field)]
        return Stamp(info["size"], " ".join(versions) or str(info.get("created", "")))

    def require_ranges(self) -> None:
        """Fail now on a web server that would answer every ranged read with the whole file."""

        def read_second_byte(fs: Any) -> None:
            with fs.open(self.path, cache_type="none") as file:
                try:
                    file.seek(1)
                    file.read(1)
                except ValueError:
                    raise ValueError(_IGNORES_RANGES) from None

        if self.is_web:
            self._attempt("read", read_second_byte)

    def read(self) -> bytes:
        return self._attempt("read", lambda fs: bytes(fs.cat_file(self.path)), fresh=True)

    def read_into(self, buffer: Any, start: int) -> None:
        """Fill `buffer` from byte `start` on, in one request."""
        target = memoryview(buffer).cast("B")

        def fill(fs: Any) -> None:
            if _is_object_store(fs):  # where opening a file is a request of its own
                data = fs.cat_file(self.path, start=start, end=start + len(target))
                if (n_read := len(data)) > len(target):
                    raise ValueError(_IGNORES_RANGES)
                target[:n_read] = data
            else:
                with fs.open(self.path, block_size=4096) as file:  # next to no read-ahead
                    file.seek(start)
                    n_read = file.readinto(target)
            if n_read < len(target):
                raise EOFError(f"it ends before byte {start + len(target):,}")

        if len(target):
            self._attempt("read", fill)

    def write(self, *pieces: Any) -> None:
        """Create or replace the file. Nobody ever sees a part of it."""
        self._attempt("write", lambda fs: _write_atomically(fs, self.path, pieces))

    @contextmanager
    def streaming(self) -> Iterator[Callable[[Any], object]]:
        """Yields a function that appends. For large files, in a place where nobody looks yet."""

        def once(action: Callable[..., Result], *arguments: Any) -> Result:
            try:
                return action(*arguments)
            except Exception as error:
                raise self._failure("write", error) from None

        file = once(lambda: self.fs.open(self.path, "wb", block_size=_UPLOAD_BYTES))
        try:
            yield lambda data: once(file.write, memoryview(data).cast("B") if len(data) else b"")
        finally:
            once(file.close)

    def move_to(self, target: Location) -> None:
        self._attempt("move", lambda fs: _move(fs, self.path, target.path))

    def make_folder(self) -> None:
        if not _is_object_store(self.fs):
            self._attempt("create", lambda fs: fs.makedirs(self.path, exist_ok=True))

    def exists(self) -> bool:
        return self._attempt("read", lambda fs: bool(fs.exists(self.path)), fresh=True)

    def is_folder(self) -> bool:
        return self._attempt("read", lambda fs: bool(fs.isdir(self.path)), fresh=True)

    def names(self) -> list[str]:
        """What the folder holds; nothing, if it does not exist."""
        try:
            paths = self._attempt("list", lambda fs: fs.ls(self.path, detail=False), fresh=True)
        except MissingFileError:
            return []
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def walk(self, *, with_folders: bool = False) -> list[Location]:
        """Everything below the folder."""
        paths = self._attempt(
            "list", lambda fs: fs.find(self.path, withdirs=with_folders), fresh=True
        )
        return [replace(self, path=path) for path in paths]

    def glob(self) -> list[Location]:
        paths = self._attempt("list", lambda fs: fs.glob(self.path), fresh=True)
        return [replace(self, path=path) for path in paths]

    def remove(self, *, recursive: bool = False) -> None:
        # `rm` would take brackets in a folder's name for a glob, and so match other files.
        if recursive and self.is_local:  # it follows no links
            with suppress(MissingFileError):
                self._attempt("remove", lambda _: shutil.rmtree(self.path))
            return
        if recursive:
            found = self.walk(with_folders=not _is_object_store(self.fs))
            paths = {location.path for location in found}
            parents = {posixpath.dirname(path) for path in paths} & paths
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(Location.remove, (f for f in found if f.path not in parents)))
            for path in sorted(parents, reverse=True):
                replace(self, path=path).remove()
            return
        with suppress(MissingFileError):
            self._attempt("remove", lambda fs: _remove(fs, self.path))

    def remove_if_empty(self) -> None:
        if not _is_object_store(self.fs) and self.is_folder() and not self.names():
            self.remove()

    def _attempt(
        self, verb: str, action: Callable[[Any], Result], *, fresh: bool = False
    ) -> Result:
        try:
            fs = self.fs
            if fresh:
                fs.invalidate_cache()
            return action(fs) if self.is_local else _with_retries(action, fs)
        except Exception as error:
            # The cause is dropped, as its text may hold credentials.
            raise self._failure(verb, error) from None

    def _failure(self, verb: str, error: Exception) -> StorageError:
        if _is_missing(error):
            return MissingFileError(f"Cannot {verb} {self}: there is no such file or folder.")
        if isinstance(error, EOFError):
            return MissingFileError(f"Cannot {verb} {self}: {error}.")
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return DiskFullError(
                f"Cannot {verb} {self}: the disk is full. Free some space, or choose another "
                "destination or scratch folder."
            )
        cause = error.__cause__ or error if isinstance(error, FileNotFoundError) else error
        return StorageError(f"Cannot {verb} {self}: {self.scrubbed(cause)}.")

    def scrubbed(self, error: BaseException) -> str:
        """What a library's error says, less any credentials."""
        reason = _CREDENTIALS.sub("", getattr(error, "strerror", "") or str(error) or repr(error))
        for secret in _secret_values(self.options):
            reason = reason.replace(secret, "***")
        return reason.rstrip(".")


def final_name(name: str) -> str:
    """The name that a file has, or would have had if its writer had not been killed."""
    temporary = _TEMPORARY_NAME.fullmatch(name)
    return temporary[1] if temporary else name


def _secret_values(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secret_values(inner, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif is_secret and isinstance(value, str) and value:
        yield value


def _is_missing(error: BaseException) -> bool:
    # fsspec reports any failure to describe a file over HTTP as a missing file, with the cause.
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and type(cause).__module__.startswith("aiohttp"):
        return getattr(cause, "status", None) == 404
    return isinstance(error, FileNotFoundError | NotADirectoryError)


def _may_pass(error: BaseException) -> bool:
    if _is_missing(error) or not isinstance(error, Exception):
        return False
    status = getattr(error.__cause__ or error, "status", None)
    if isinstance(status, int) and 400 <= status < 500:
        return status in (408, 429)
    return not isinstance(error, PermissionError | ValueError | NotImplementedError)


@tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    wait=tenacity.wait_random_exponential(0.2, max=3),
    stop=tenacity.stop_after_attempt(7),
    reraise=True,
)
def _with_retries(action: Callable[[Any], Result], fs: Any) -> Result:
    return action(fs)


def _is_object_store(fs: Any) -> bool:
    """Object stores have no real folders, and show an upload only once it is complete."""
    return bool(fs.async_impl) or fs.protocol == "memory"


def _remove(fs: Any, path: str) -> None:
    # WebHDFS's `rmdir` does nothing, and its `rm_file` removes an empty folder.
    if not _is_object_store(fs) and "webhdfs" not in fs.protocol and fs.isdir(path):
        fs.rmdir(path)
    else:
        fs.rm_file(path)


def _move(fs: Any, path: str, target: str) -> None:
    if "webhdfs" in fs.protocol:  # its `mv` silently does nothing when the target exists
        fs._call("RENAME", "put", path, destination=target, renameoptions="OVERWRITE")
    else:
        fs.mv(path, target)


def _write_atomically(fs: Any, path: str, pieces: Sequence[Any]) -> None:
    if _is_object_store(fs):
        fs.pipe_file(path, b"".join(pieces))
        return
    folder, name = posixpath.split(path)
    temporary = f"{folder}/.{name}.{secrets.token_hex(4)}.tmp"
    try:
        with fs.open(temporary, "wb") as file:
            for piece in pieces:
                file.write(memoryview(piece).cast("B"))
        _move(fs, temporary, path)
    except BaseException:
        with suppress(Exception):
            fs.rm_file(temporary)
        raise
