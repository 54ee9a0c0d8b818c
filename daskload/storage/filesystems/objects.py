"""Object stores and web servers: no real folders, and an upload shows only once it is complete."""

from collections.abc import Sequence
from typing import Any

from daskload.storage import retrying
from daskload.storage.failures import status_of
from daskload.storage.filesystems.base import Filesystem, Info

_UPLOAD_BYTES = 2**24
_IGNORES_RANGES = "the server ignores Range requests. Use one that honours them, or a local copy"


class ObjectStore(Filesystem):
    has_folders = False
    replaces_in_one_step = True

    def is_folder(self, path: str) -> bool:
        """A name can be both an object and the start of others."""
        self.fs.invalidate_cache()
        return bool(self.fs.isdir(path))

    def list_all(self, path: str) -> Sequence[Info]:
        """Every file below the folder, a thousand to a request."""
        self.fs.invalidate_cache()
        return list(self.fs.find(path, detail=True).values())

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        try:  # opening a file would be a request of its own
            data: bytes = self.fs.cat_file(path, start=start, end=stop)
        except Exception as error:
            if status_of(error) == 416:  # the range starts past the end
                return b""
            raise
        if len(data) > stop - start:
            raise ValueError(_IGNORES_RANGES)
        return data

    def write(self, path: str, pieces: Sequence[Any], *, is_durable: bool) -> None:
        self.fs.pipe_file(path, b"".join(pieces))

    def open_new(self, path: str) -> Any:
        return self.fs.open(path, "wb", block_size=_UPLOAD_BYTES)

    def move(self, path: str, target: str) -> None:
        self.fs.cp_file(path, target)  # `mv` would take brackets in a name for a pattern
        self.fs.rm_file(path)

    def make_folder(self, path: str) -> None:
        pass


class S3(ObjectStore):
    has_timeouts = True  # 5 s to connect, and 15 s between bytes


class Memory(ObjectStore):
    is_remote = False


class Web(ObjectStore):
    has_timeouts = True

    @classmethod
    def prepare(cls, url: str, options: dict[str, Any]) -> dict[str, Any]:
        from aiohttp import ClientTimeout

        seconds, client = retrying.SILENCE_SECONDS, options.get("client_kwargs") or {}
        timeout = ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds)
        # A server that compresses its answer gives up on the range.
        headers = {"Accept-Encoding": "identity", **dict(client.get("headers") or {})}
        # With less than a row group's room, aiohttp stops and restarts reading many times.
        ours = {"timeout": timeout, "read_bufsize": 2**22}
        return options | {"client_kwargs": {**ours, **client, "headers": headers}}

    def require_ranges(self, path: str) -> None:
        """Unlike `read_range`, this does not fetch all that such a server sends."""
        with self.fs.open(path, cache_type="none") as file:
            try:
                file.seek(1)
                file.read(1)
            except ValueError:
                raise ValueError(_IGNORES_RANGES) from None
