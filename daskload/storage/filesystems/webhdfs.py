"""WebHDFS, on fsspec's session and credentials.

Its methods are not used: they have no timeout, drop the name of a server's error, take a
DataNode's error page for the file, and cannot rename over a file.
"""

import io
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from daskload.storage import retrying
from daskload.storage.filesystems.base import Filesystem, Info, Stamp

_UPLOAD_BYTES = 2**24
_TRANSFERS = ("OPEN", "CREATE", "APPEND")


class WebHdfs(Filesystem):
    has_timeouts = True
    replaces_in_one_step = True

    def info(self, path: str) -> Info:
        return _info(path, self._ask("GET", "GETFILESTATUS", path).json()["FileStatus"])

    def stamp(self, info: Info) -> Stamp:
        mark = str(info["modificationTime"])
        return super().stamp(info)._replace(change_mark=mark, inode=info.get("fileId", 0))

    def list(self, path: str) -> Sequence[Info]:
        statuses = self._ask("GET", "LISTSTATUS", path).json()["FileStatuses"]["FileStatus"]
        return [_info(f"{path.rstrip('/')}/{s['pathSuffix']}".rstrip("/"), s) for s in statuses]

    def read(self, path: str) -> bytes:
        return self._transfer("GET", "OPEN", path)

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        try:
            return self._transfer("GET", "OPEN", path, offset=start, length=stop - start)
        except OSError as error:
            if "out of the range" in str(error):  # it starts past the end
                return b""
            raise

    def create(self, path: str, pieces: Sequence[Any]) -> None:
        self._transfer("PUT", "CREATE", path, b"".join(pieces), overwrite="true")

    def append(self, path: str, data: bytes) -> None:
        self._transfer("POST", "APPEND", path, data)

    def open_new(self, path: str) -> Any:
        return _Upload(self, path)

    def move(self, path: str, target: str) -> None:
        self._ask("PUT", "RENAME", path, destination=target, renameoptions="OVERWRITE")

    def make_folder(self, path: str) -> None:
        self._ask("PUT", "MKDIRS", path)

    def remove_file(self, path: str) -> None:
        self._ask("DELETE", "DELETE", path, recursive="false")

    remove_folder = remove_file

    def _ask(self, method: str, operation: str, path: str, **parameters: Any) -> Any:
        query = {**parameters, **self.fs.pars, "op": operation}
        url, follows = self.fs.url + quote(path, safe="/="), operation not in _TRANSFERS
        return self._request(method, url, params=query, allow_redirects=follows)

    def _transfer(
        self, method: str, operation: str, path: str, data: bytes | None = None, **parameters: Any
    ) -> bytes:
        """The NameNode names the DataNode that gives or takes the bytes."""
        response = self._ask(method, operation, path, **parameters)
        if data is not None or "Location" in response.headers:
            headers = {"Content-Type": "application/octet-stream"}
            # As a stream, so that the timeout is on each block and not on the whole.
            body = io.BytesIO(data) if data else None
            url = response.headers["Location"]
            response = self._request(method, url, data=body, headers=headers)
        return response.content  # type: ignore[no-any-return]

    def _request(self, method: str, url: str, **keywords: Any) -> Any:
        url, timeout = self.fs._apply_proxy(url), retrying.SILENCE_SECONDS
        response = self.fs.session.request(method, url, timeout=timeout, **keywords)
        try:
            response.raise_for_status()
        except OSError as error:
            with suppress(ValueError, KeyError, TypeError):
                remote = response.json()["RemoteException"]
                error.args = (f"{remote['javaClassName']}: {remote['message']}",)
            raise
        return response


class _Upload:
    def __init__(self, filesystem: WebHdfs, path: str) -> None:
        self._filesystem, self._path = filesystem, path
        self._buffer, self._exists = bytearray(), False

    def write(self, data: Any) -> None:
        self._buffer += data
        if len(self._buffer) >= _UPLOAD_BYTES:
            self.close()

    def close(self) -> None:
        if not self._exists:
            self._filesystem.create(self._path, [self._buffer])
        elif self._buffer:
            self._filesystem.append(self._path, bytes(self._buffer))
        self._buffer, self._exists = bytearray(), True


def _info(path: str, status: dict[str, Any]) -> Info:
    return status | {"name": path, "type": status["type"].lower(), "size": status["length"]}
