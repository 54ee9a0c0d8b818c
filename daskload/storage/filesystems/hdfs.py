"""The clients of HDFS: hdfs-native, Arrow's over libhdfs, and WebHDFS."""

import getpass
import io
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, ClassVar
from urllib.parse import quote, urlsplit

from daskload.storage import retries
from daskload.storage.filesystems.base import Filesystem, Info, Stamp

_UPLOAD_BYTES = 2**24
_TRANSFERS = ("OPEN", "CREATE", "APPEND")


class _Hdfs(Filesystem):
    """What the two clients of `hdfs://` have in common."""

    is_shared = True
    _connected_in: ClassVar[int | None] = None  # a process id
    _kept: ClassVar[dict[int, Any]] = {}

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        # fsspec drops the user's clients in a forked child, where closing one would wait for ever.
        clients = list(getattr(fs, "_cache", {}).values())
        self._kept.update({id(client): client for client in clients})

    @classmethod
    def prepare(cls, url: str, options: dict[str, Any]) -> dict[str, Any]:
        if cls._connected_in not in (None, os.getpid()):  # its threads stayed behind
            raise RuntimeError(
                "an HDFS client does not survive a fork, and this process's parent has used one. "
                'Pass multiprocessing_context="spawn" to the DataLoader, or use a Loader'
            )
        cls._connected_in = os.getpid()
        return options


class NativeHdfs(_Hdfs):
    """hdfs-native, called directly: fsspec's methods cut a path off at a `;`, `?` or `#`."""

    replaces_in_one_step = True

    @classmethod
    def prepare(cls, url: str, options: dict[str, Any]) -> dict[str, Any]:
        options = dict(super().prepare(url, options))
        user = options.pop("user", None) or urlsplit(url).username
        if user and user != (os.environ.get("HADOOP_USER_NAME") or getpass.getuser()):
            raise ValueError(
                f"hdfs-native would not act as the user {user!r}. Set HADOOP_USER_NAME to that name"
            )
        # Enough to find the active NameNode. By default it would try for minutes without a word.
        return {"dfs.client.failover.max.attempts": "3"} | options

    def stamp(self, info: Info) -> Stamp:
        """The version is libhdfs's, so that either client finds the other's work done."""
        milliseconds = info["modification_time"]
        version = str(datetime.fromtimestamp(milliseconds // 1000, UTC))
        return Stamp(info["size"], version, str(milliseconds), str(milliseconds))

    def info(self, path: str) -> Info:
        return _info(self.fs.client.get_file_info(path))

    def list(self, path: str) -> Sequence[Info]:
        return [_info(status) for status in self.fs.client.list_status(path)]

    def read(self, path: str) -> bytes:
        return bytes(self.fs.client.read(path).read())

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        file = self.fs.client.read(path)
        n_bytes = min(stop, file.size) - start  # it panics on a read past the end
        return file.read_range(start, n_bytes) if n_bytes > 0 else b""

    def open_new(self, path: str) -> Any:
        from hdfs_native import WriteOptions

        options = WriteOptions()
        options.overwrite = True
        return self.fs.client.create(path, options)

    def move(self, path: str, target: str) -> None:
        self.fs.client.rename(path, target, overwrite=True)

    def make_folder(self, path: str) -> None:
        self.fs.client.mkdirs(path, create_parent=True)

    def remove_file(self, path: str) -> None:
        self.fs.client.delete(path)

    remove_folder = remove_file


class Libhdfs(_Hdfs):
    """Arrow's client. It prints a Java trace for each failure, so files are looked for first."""

    @classmethod
    def prepare(cls, url: str, options: dict[str, Any]) -> dict[str, Any]:
        flags = os.environ.get("LIBHDFS_OPTS", "")
        if "-Xrs" not in flags:  # or Java would take Ctrl-C, and end the process at once
            os.environ["LIBHDFS_OPTS"] = f"{flags} -Xrs".strip()
        return super().prepare(url, options)

    @classmethod
    def explain_unconnected(cls, error: Exception) -> Exception:
        """Makes the error permanent: no server was called yet, so waiting would not help."""
        return RuntimeError(
            f"{str(error).strip()}. Check the host, JAVA_HOME and CLASSPATH; or run "
            "`pip install hdfs-native`, which needs no Java"
        )

    def info(self, path: str) -> Info:
        try:
            return super().info(path)
        except FileNotFoundError:  # which Arrow says of any failure here, but not when it lists
            self.fs.ls(path)
            return super().info(path)

    def read(self, path: str) -> bytes:
        self.info(path)
        return super().read(path)

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        return super().read_range(path, start, stop) if start < self.info(path)["size"] else b""

    def remove_file(self, path: str) -> None:
        self.info(path)
        super().remove_file(path)


def _info(status: Any) -> Info:
    return {
        "name": status.path,
        "size": status.length,
        "type": "directory" if status.isdir else "file",
        "modification_time": status.modification_time,
    }


class WebHdfs(Filesystem):
    """WebHDFS, on fsspec's session and credentials.

    fsspec's methods are not used: they have no timeout, drop the name of a server's error, take a
    DataNode's error page for the file, and cannot rename over a file.
    """

    has_timeouts = True
    replaces_in_one_step = True

    def info(self, path: str) -> Info:
        return _webhdfs_info(path, self._ask("GET", "GETFILESTATUS", path).json()["FileStatus"])

    def stamp(self, info: Info) -> Stamp:
        mark = str(info["modificationTime"])
        return super().stamp(info)._replace(change_mark=mark, inode=info.get("fileId", 0))

    def list(self, path: str) -> Sequence[Info]:
        statuses = self._ask("GET", "LISTSTATUS", path).json()["FileStatuses"]["FileStatus"]
        return [
            _webhdfs_info(f"{path.rstrip('/')}/{s['pathSuffix']}".rstrip("/"), s) for s in statuses
        ]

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
        """Reads or writes bytes, at the DataNode that the NameNode redirects to."""
        response = self._ask(method, operation, path, **parameters)
        if data is not None or "Location" in response.headers:
            headers = {"Content-Type": "application/octet-stream"}
            # As a stream, so that the timeout is on each block and not on the whole.
            body = io.BytesIO(data) if data else None
            url = response.headers["Location"]
            response = self._request(method, url, data=body, headers=headers)
        return response.content  # type: ignore[no-any-return]

    def _request(self, method: str, url: str, **keywords: Any) -> Any:
        url, timeout = self.fs._apply_proxy(url), retries.SILENCE_SECONDS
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


def _webhdfs_info(path: str, status: dict[str, Any]) -> Info:
    return status | {"name": path, "type": status["type"].lower(), "size": status["length"]}
