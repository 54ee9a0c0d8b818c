"""Files and folders on any fsspec filesystem: exact reads, whole writes, no leaked secrets."""

from __future__ import annotations

import os
import posixpath
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from daskload.core.threads import in_parallel
from daskload.storage import addresses, clients
from daskload.storage.credentials import Credentials, Secret, withhold
from daskload.storage.errors import (
    BrokenStreamError,
    EndOfFileError,
    FailureKind,
    MissingFileError,
    StorageError,
    kind_of,
    reason_of,
    storage_error,
)
from daskload.storage.filesystems import filesystem_for
from daskload.storage.filesystems.base import Filesystem, Info, Local, Stamp, as_bytes
from daskload.storage.filesystems.objects import ObjectStore
from daskload.storage.retries import cleaning_up, in_time, with_retries

Url = str | os.PathLike[str]
Result = TypeVar("Result")

_LOCAL = Local(LocalFileSystem())  # looking it up for each read would cost more than a small read
_UNKNOWN_BYTES = 2**22  # what a listing or a small file is given time for
_PARALLEL_REQUESTS = 8


class Entry(NamedTuple):
    """One file or folder in a listing."""

    location: Location
    is_folder: bool
    stamp: Stamp


@dataclass(frozen=True, repr=False)
class Location:
    """A file or folder. It holds no secret, and reopens its filesystem in each process."""

    url: str
    options: Mapping[str, Any]
    path: str  # within the filesystem; `url` may name one of its parents
    is_local: bool
    is_cached: bool = False  # whether to use any cache that `url` names, as in `simplecache::`
    is_durable: bool = False  # whether `write` flushes
    credentials: Credentials | None = None  # stands for what `url` and `options` leave out
    has_secret_path: bool = False  # whether requests need the address's secrets in the path too

    @classmethod
    def parse(cls, url: Url, options: Mapping[str, Any] | None = None) -> Location:
        url = os.fspath(url)
        public_url = addresses.without_secrets(url)
        unopened = cls(public_url, {}, public_url, is_local=False)
        try:
            direct, direct_options = addresses.without_caches(url, options or {})
            if path := addresses.local_path(direct):
                return cls(path, {}, path, is_local=True)
            public_options, credentials = withhold(url, options or {})
            unopened = replace(unopened, options=public_options, credentials=credentials)
            fs, path = unopened._with_retries(
                "open", partial(clients.connect, direct, direct_options)
            )
        except (ImportError, ValueError) as error:  # of the protocol
            raise unopened._failure("open", error) from None
        bare = addresses.path_without_secrets(path, url) if fs.may_have_secret_paths else path
        has_secret_path = bare != path
        if not (has_secret_path and "?" in path):  # a slash before a query belongs to the address
            bare = bare.rstrip("/") or "/"
        return replace(unopened, path=bare, has_secret_path=has_secret_path)

    @property
    def kind(self) -> type[Filesystem]:
        if self.is_local:
            return Local
        url = self.url if self.is_cached else addresses.without_caches(self.url, {})[0]
        return filesystem_for(addresses.protocol_of(url))

    @property
    def names_a_cache(self) -> bool:
        return "::" in self.url and addresses.without_caches(self.url, {})[0] != self.url

    @property
    def is_web(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    @property
    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return replace(self, path=posixpath.dirname(self.path))

    def __truediv__(self, name: str) -> Location:
        return replace(self, path=posixpath.join(self.path, name))

    def __repr__(self) -> str:
        """The address without credentials, fit for a message or a manifest."""
        if self.is_local:
            return self.path
        scheme = self.url.partition("://")[0]
        if self.path.startswith("/") and scheme != "memory":  # the filesystem keeps the host
            host = addresses.without_credentials(self.url).partition("://")[2].partition("/")[0]
            return f"{scheme}://{host}{self.path}"
        shown = self.path if "://" in self.path else f"{scheme}://{self.path}"
        return addresses.without_credentials(shown)

    @property
    def place(self) -> str:
        """The normalised address: the same for its other spellings, and for links to it."""
        return addresses.place_of(str(self))

    def shows_to_readers(self, inner: Location) -> bool:
        """Whether `inner` lies in this folder, and under no name that Parquet readers skip."""
        own, other = f"{self.place}/", f"{inner.place}/"
        steps = other.removeprefix(own).split("/")
        return other.startswith(own) and not any(map(is_hidden, steps))

    def stamp(self) -> Stamp:
        entry = self._request("read", lambda fs: self._entry(fs, fs.info(self._full_path)))
        if entry.is_folder:
            raise StorageError(f"{self} is a folder, where a file is needed.")
        if entry.stamp.n_bytes is None:
            raise StorageError(f"Cannot read {self}: the server gives no size. Use a local copy.")
        return entry.stamp

    def require_ranges(self) -> None:
        """Fail now on a web server that would answer every ranged read with the whole file."""
        if self.is_web:
            self._request("read", lambda fs: fs.require_ranges(self._full_path))

    def read(
        self, is_sound: Callable[[bytes], bool] | None = None, expected_bytes: int = _UNKNOWN_BYTES
    ) -> bytes:
        """Reads the whole file. Remote bytes that fail `is_sound` are fetched again."""

        def fetch(fs: Filesystem) -> bytes:
            data = fs.read(self._full_path)
            if is_sound and fs.is_remote and not is_sound(data):
                is_short = len(data) < (fs.info(self._full_path)["size"] or 0)
                if is_short or fs.read(self._full_path) != data:
                    raise ConnectionError("it was cut short or changed on its way")
            return data

        return self._request("read", fetch, expected_bytes)

    def read_into(
        self, buffer: Any, start: int, is_sound: Callable[[Any], bool] = lambda _: True
    ) -> bool:
        """Fill `buffer` from byte `start` on, in one request. Says whether the bytes are sound."""
        target = memoryview(buffer).cast("B")
        stop = start + len(target)

        def fill(fs: Local) -> bool:
            if fs.read_into(self._full_path, target, start) < len(target):
                raise EndOfFileError(f"it ends before byte {stop:,}")
            return is_sound(target)

        if start == stop:
            return is_sound(target)
        if self.is_local:
            return self._request("read", fill)
        # A request that was given up may still end, so it must not touch the caller's memory.
        target[:], verdict = self._fetch(start, stop, is_sound)
        return verdict

    def read_range(self, start: int, stop: int, is_sound: Callable[[Any], bool]) -> Any:
        """As `read_into`, but it returns the bytes as they came, or None unless they are sound."""
        if self.is_local or start == stop:
            data = pa.allocate_buffer(stop - start)
            return data if self.read_into(data, start, is_sound) else None
        data, verdict = self._fetch(start, stop, is_sound)
        return data if verdict else None

    def _fetch(self, start: int, stop: int, is_sound: Callable[[Any], bool]) -> tuple[bytes, bool]:
        def fetch(fs: Filesystem) -> tuple[bytes, bool]:
            data = fs.read_range(self._full_path, start, stop)
            if len(data) == stop - start and is_sound(data):
                return data, True
            size = fs.info(self._full_path)["size"]  # which a web server may not give
            ends_early = size < stop if size else not data
            if ends_early:
                raise EndOfFileError(f"it ends before byte {stop:,}")
            if len(data) < stop - start or fs.read_range(self._full_path, start, stop) != data:
                raise ConnectionError("it was cut short or changed on its way")
            return data, False

        return self._request("read", fetch, stop - start)

    @contextmanager
    def reading(self) -> Iterator[Callable[[Any, int], object]]:
        """Yields `read_into`, in a form that keeps its place in a member of an archive."""
        opened: list[tuple[Filesystem, Any]] = []  # an archive closes once it is dropped

        def fetch(start: int, n_bytes: int) -> bytes:
            fs, file = opened.pop() if opened else (self._connect(), None)
            file = file or fs.fs.open(self._full_path)
            file.seek(start)
            data = file.read(n_bytes)
            if len(data) < n_bytes:
                raise EndOfFileError(f"it ends before byte {start + n_bytes:,}")
            opened.append((fs, file))  # only if all went well
            return data  # type: ignore[no-any-return]

        def read_into(buffer: Any, start: int) -> None:
            target = memoryview(buffer).cast("B")
            request = partial(fetch, start, len(target))
            target[:] = self._with_retries("read", request, len(target) + start)

        yield read_into if self.kind.is_sequential else self.read_into

    def write(self, *pieces: Any) -> None:
        """Create or replace the file. Nobody ever sees a part of it."""
        n_bytes = sum(map(len, as_bytes(pieces)))

        def write(fs: Filesystem) -> None:
            fs.write(self._full_path, pieces, is_durable=self.is_durable)

        self._request("write", write, n_bytes)

    @contextmanager
    def streaming(self) -> Iterator[Callable[[Any], None]]:
        """Yields a function that appends. For large files, in a place where nobody looks yet.

        No single step can be tried again, so a passing fault raises `BrokenStreamError`.
        """

        def once(action: Callable[..., object], *arguments: Any) -> None:
            try:
                self._once(partial(action, *arguments), 2**24)
            except Exception as error:
                raise self._failure("write", error, BrokenStreamError) from None

        def append(data: Any) -> None:
            for piece in as_bytes([data]):
                once(file.write, piece)

        file = self._request("write", lambda fs: fs.open_new(self._full_path))
        try:
            yield append
        except BaseException:
            with cleaning_up():
                once(file.close)
            raise
        once(file.close)

    def flush(self) -> None:
        if self.is_local:
            self._request("flush", lambda fs: fs.flush(self._full_path))

    def start_flushing(self) -> None:
        """Starts writing to the disk, which leaves less for a later `flush` to wait for."""
        if self.is_local:
            _LOCAL.start_flushing(self._full_path)

    def move_to(self, target: Location) -> None:
        """Moves the file. It is no error if that has been done, since an answer can be lost."""
        # A try that was given up may still be running, and must not undo what a later one did.
        turn, is_over = threading.Lock(), threading.Event()

        def move(fs: Filesystem) -> None:
            with turn:
                if not is_over.is_set():
                    fs.move(self._full_path, target._full_path)
                    is_over.set()

        try:
            self._request("move", move, _UNKNOWN_BYTES)
        except MissingFileError:
            if self.exists() or not target.exists():
                raise
        finally:
            is_over.set()

    def make_folder(self) -> None:
        if self.kind.has_folders:
            self._request("create", lambda fs: fs.make_folder(self._full_path))

    def exists(self) -> bool:
        with suppress(MissingFileError):
            return bool(self._request("read", lambda fs: fs.info(self._full_path)))
        return False

    def is_folder(self) -> bool:
        with suppress(MissingFileError):
            return bool(self._request("read", lambda fs: fs.is_folder(self._full_path)))
        return False

    def names(self) -> list[str]:
        """Lists the folder. One that does not exist is empty."""
        with suppress(MissingFileError):
            return list(self._request("list", lambda fs: fs.names(self._full_path), _UNKNOWN_BYTES))
        return []

    def walk(self, skip: Callable[[str], bool] = lambda _: False) -> Iterator[Entry]:
        """Yields all below the folder, each folder after its contents. It skips some names."""
        if issubclass(self.kind, ObjectStore):
            for entry in self._listed(lambda fs: fs.list_all(self._full_path)):
                if not any(map(skip, entry.location.path.removeprefix(self.path).split("/")[1:])):
                    yield entry
            return
        for entry in self._listed(lambda fs: fs.list(self._full_path)):
            if not skip(entry.location.name):
                if entry.is_folder:
                    yield from entry.location.walk(skip)
                yield entry

    def remove(self, *, recursive: bool = False) -> None:
        with suppress(MissingFileError):
            if not recursive:
                self._request("remove", lambda fs: fs.remove_file(self._full_path))
            elif self.is_local:  # it follows no links
                self._request("remove", lambda _: shutil.rmtree(self.path))
            else:
                entries = list(self.walk())
                remove_all([entry.location for entry in entries if not entry.is_folder])
                for folder in [*(entry.location for entry in entries if entry.is_folder), self]:
                    folder.remove_if_empty()

    def remove_if_empty(self) -> None:
        if self.kind.has_folders and self.is_folder() and not self.names():
            with suppress(MissingFileError):
                self._request("remove", lambda fs: fs.remove_folder(self._full_path))

    def scrubbed(self, error: BaseException) -> str:
        """Returns what a library's error says, less any credentials."""
        found = self.credentials.find() if self.credentials else None
        secret = found or Secret("", {})
        return addresses.without_credentials(reason_of(error), secret.options, secret.url)

    def _listed(self, listing: Callable[[Any], Sequence[Info]]) -> list[Entry]:
        def entries(fs: Filesystem) -> list[Entry]:
            infos = (info for info in listing(fs) if info["name"].rstrip("/") != self.path)
            return [self._entry(fs, info) for info in infos]

        with suppress(MissingFileError):
            return self._request("list", entries, _UNKNOWN_BYTES)
        return []

    def _entry(self, fs: Filesystem, info: Info) -> Entry:
        path = info["name"]
        if self.has_secret_path:
            path = addresses.path_without_secrets(path, self._given.url)
        location = replace(self, path=path.rstrip("/"))
        return Entry(location, info["type"] == "directory", fs.stamp(info))

    @property
    def _given(self) -> Secret:
        """The address and the options, with their secrets."""
        if self.credentials is None:
            return Secret(self.url, self.options)
        secret = self.credentials.find()
        if secret is None:
            raise self.credentials.missing()
        return secret

    @property
    def _full_path(self) -> str:
        """The path as requests need it."""
        if self.has_secret_path:
            return addresses.path_with_secrets(self.path, self._given.url)
        return self.path

    def _connect(self) -> Filesystem:
        if self.is_local:
            return _LOCAL
        given = self._given
        if self.is_cached:
            return clients.connect(given.url, given.options)[0]
        return clients.connect(*addresses.without_caches(given.url, given.options))[0]

    def _request(self, verb: str, action: Callable[[Any], Result], n_bytes: int = 0) -> Result:
        return self._with_retries(verb, lambda: action(self._connect()), n_bytes)

    def _with_retries(self, verb: str, request: Callable[[], Result], n_bytes: int = 0) -> Result:
        """Makes a request, and raises a `StorageError` that names this location if it fails."""
        try:
            if not self.kind.is_remote:
                return request()
            if self.is_cached:  # any fault is a miss
                return self._once(request, n_bytes)
            return with_retries(
                partial(self._once, request, n_bytes),
                lambda error: f"Cannot {verb} {self}: {self.scrubbed(error)}",
            )
        except Exception as error:
            # The cause is dropped, as its text may hold credentials.
            raise self._failure(verb, error) from None

    def _once(self, request: Callable[[], Result], n_bytes: int) -> Result:
        """Tries a request once, within its time limit."""
        kind = self.kind
        if not kind.is_remote:
            return request()
        try:
            return in_time(request, None if kind.has_timeouts else n_bytes)
        except TimeoutError:
            if kind.is_shared:  # its connection may be dead, and it would never find out
                clients.drop_shared_clients()
            raise

    def _failure(
        self, verb: str, error: Exception, passing: type[StorageError] | None = None
    ) -> StorageError:
        kind = kind_of(error, is_remote=not self.is_local)
        if passing and kind is FailureKind.PASSING:
            return passing(f"Cannot {verb} {self}: {self.scrubbed(error)}.")
        return storage_error(kind, f"Cannot {verb} {self}", error, self.scrubbed(error))


def is_hidden(name: str) -> bool:
    """Whether Parquet readers skip this name. Writers keep unfinished work under such names."""
    return name.startswith(("_", "."))


def remove_all(files: Sequence[Location]) -> None:
    list(in_parallel(Location.remove, files, _PARALLEL_REQUESTS))
