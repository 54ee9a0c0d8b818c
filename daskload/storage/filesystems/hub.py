"""The Hugging Face Hub, which allows few calls of its API and many more requests for files.

Its filesystem calls the API to open or describe a file, so both go to the file's own address here.
"""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from daskload.storage import retrying
from daskload.storage.failures import status_of
from daskload.storage.filesystems.base import Filesystem, Info

_FILE_IN_REPOSITORY = re.compile(
    r"(?:(?P<kind>dataset|space|model)s/|(?!(?:bucket|dataset|kernel|space|model)s/))"
    r"(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|(?!refs/(?:pr|convert)/)[^/]+))?/(?P<file>.+)"
)
_SHA256_DIGITS = 64


class Hub(Filesystem):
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
        """None for a repository's root, and in a bucket."""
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
        response = hub.get_session().get(url, headers=headers, timeout=retrying.SILENCE_SECONDS)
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
