"""Object stores, web servers and the Hugging Face Hub.

An object store has no real folders, and an upload shows only once it is complete.
"""

import asyncio
import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from fsspec.asyn import sync

from daskload.storage import retries
from daskload.storage.errors import FailureKind, kind_of, status_of
from daskload.storage.filesystems.base import Filesystem, Info

_UPLOAD_BYTES = 2**24
_COPY_POLL_SECONDS = 0.2
_IGNORES_RANGES = "the server ignores Range requests. Use one that honours them, or a local copy"

_FILE_IN_REPOSITORY = re.compile(
    r"(?:(?P<kind>dataset|space|model)s/|(?!(?:bucket|dataset|kernel|space|model)s/))"
    r"(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|(?!refs/(?:pr|convert)/)[^/]+))?/(?P<file>.+)"
)
_SHA256_DIGITS = 64


class ObjectStore(Filesystem):
    has_folders = False
    replaces_in_one_step = True
    may_have_secret_paths = False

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

    def is_folder(self, path: str) -> bool:
        """A name can be both an object and the start of others, which only a listing shows."""
        self.fs.invalidate_cache()
        try:
            return bool(self.fs.isdir(path))
        except OSError as error:
            if kind_of(error) is not FailureKind.DENIED:
                raise
        return super().is_folder(path)  # one may be allowed to read an object, and not to list


class Azure(ObjectStore):
    def move(self, path: str, target: str) -> None:
        """Azure only starts a copy, so the source must stay until it has ended."""
        self._wait_for_copy(path)  # a move that is being undone may not have ended
        self.fs.cp_file(path, target)
        try:
            self._wait_for_copy(target)
        except _CopyFailedError:
            self.fs.rm_file(target)  # it is empty, and must not pass for the file
            raise
        self.fs.rm_file(path)

    def _wait_for_copy(self, path: str) -> None:
        async def ended() -> Any:
            container, blob, _ = self.fs.split_path(path)
            client = self.fs.service_client.get_blob_client(container, blob)
            while True:
                copy = (await client.get_blob_properties()).copy
                if copy.status != "pending":
                    return copy
                await asyncio.sleep(_COPY_POLL_SECONDS)

        copy = sync(self.fs.loop, ended)
        if copy.status not in (None, "success"):  # None if no copy made the blob
            raise _CopyFailedError(f"copy {copy.status}: {copy.status_description}")


class _CopyFailedError(ConnectionError):
    """A `ConnectionError`, so that the move is tried again."""


class Memory(ObjectStore):
    is_remote = False


class Web(ObjectStore):
    has_timeouts = True
    may_have_secret_paths = True

    @classmethod
    def prepare(cls, url: str, options: dict[str, Any]) -> dict[str, Any]:
        from aiohttp import ClientTimeout

        seconds, client = retries.SILENCE_SECONDS, options.get("client_kwargs") or {}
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


class Hub(Filesystem):
    """The Hugging Face Hub, which allows few calls of its API and many requests for files.

    Its own filesystem calls the API to open or describe a file, so both go to the file's address
    here.
    """

    def info(self, path: str) -> Info:
        from huggingface_hub import get_hf_file_metadata
        from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError

        if url := self._url(path):
            with suppress(EntryNotFoundError, RepositoryNotFoundError):  # the API says which
                found = get_hf_file_metadata(url, token=self.fs.token)
                blob_id = _blob_id(found.etag or "", found.size)
                return {"name": path, "type": "file", "size": found.size, "blob_id": blob_id}
        return super().info(path)

    def list(self, path: str) -> Sequence[Info]:
        with suppress(FileNotFoundError):  # emptying the cache would cost a second call
            return self.fs.ls(path, detail=True, refresh=True)  # type: ignore[no-any-return]
        return super().list(path)  # the cache may remember a repository as missing

    def read(self, path: str) -> bytes:
        url = self._url(path)
        return self._get(url, {}) if url else super().read(path)

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        url = self._url(path)
        if url is None:
            return super().read_range(path, start, stop)
        try:
            return self._get(url, {"Range": f"bytes={start}-{stop - 1}"})
        except Exception as error:
            if status_of(error) == 416:  # the range starts past the end
                return b""
            raise

    def _url(self, path: str) -> str | None:
        """Finds a file's own address. None for a repository's root, and in a bucket."""
        from huggingface_hub import hf_hub_url

        parts = _FILE_IN_REPOSITORY.fullmatch(path)
        if parts is None:
            return None
        return hf_hub_url(
            parts["repository"],
            parts["file"],
            repo_type=parts["kind"],
            revision=unquote(parts["revision"] or "main"),
            endpoint=self.fs.endpoint,
        )

    def _get(self, url: str, headers: dict[str, str]) -> bytes:
        from huggingface_hub import utils

        hub: Any = utils
        headers = hub.build_hf_headers(token=self.fs.token, headers=headers)
        response = hub.get_session().get(url, headers=headers, timeout=retries.SILENCE_SECONDS)
        hub.hf_raise_for_status(response)
        return bytes(response.content)


def _blob_id(etag: str, n_bytes: int | None) -> str:
    """Git's id of the file, which listings give and manifests record.

    That is a small file's ETag. A large file's is its SHA-256, and Git holds a pointer to it.
    """
    if len(etag) != _SHA256_DIGITS:
        return etag
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{etag}\nsize {n_bytes}\n"
    blob = f"blob {len(pointer)}\0{pointer}".encode()
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest()
