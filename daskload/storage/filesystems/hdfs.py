"""The two clients of `hdfs://`: hdfs-native, and Arrow's over libhdfs and Java."""

import getpass
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar
from urllib.parse import urlsplit

from daskload.storage.filesystems.base import Filesystem, Info, Stamp


class _Hdfs(Filesystem):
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
    """It calls the client itself, as fsspec's methods cut a path off at a `;`, `?` or `#`."""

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
    """It prints a Java trace for each call that fails, so files are looked for before use."""

    @classmethod
    def prepare(cls, url: str, options: dict[str, Any]) -> dict[str, Any]:
        flags = os.environ.get("LIBHDFS_OPTS", "")
        if "-Xrs" not in flags:  # or Java would take Ctrl-C, and end the process at once
            os.environ["LIBHDFS_OPTS"] = f"{flags} -Xrs".strip()
        return super().prepare(url, options)

    @classmethod
    def explain_unconnected(cls, error: Exception) -> Exception:
        """It calls no server yet, so waiting would not help."""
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
