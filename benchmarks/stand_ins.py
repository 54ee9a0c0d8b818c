"""Local stand-ins for the Hugging Face Hub and for hdfs-native's client, which count their use."""

import hashlib
import json
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest.mock import patch
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq


def write_numbered_files(paths: list[Path]) -> None:
    """Parquet files of one row each, whose column `x` counts from 1."""
    for number, path in enumerate(paths, 1):
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"x": [number]}), path)


class HubServer(ThreadingHTTPServer):
    """Serves a folder as the dataset `lab/rows`. Parquet files are large files, as on the Hub."""

    request_queue_size = 128

    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.root = root
        self.api_calls: list[str] = []
        self.options = {"endpoint": f"http://127.0.0.1:{self.server_port}", "token": "made-up"}

    def described(self, path: Path) -> dict[str, Any]:
        name = path.relative_to(self.root).as_posix()
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": "0" * 40}
        data = path.read_bytes()
        entry: dict[str, Any] = {"type": "file", "path": name, "size": len(data)}
        if path.suffix == ".parquet":
            sha256 = hashlib.sha256(data).hexdigest()
            entry["lfs"] = {"oid": sha256, "size": len(data), "pointerSize": 130}
            lines = ["version https://git-lfs.github.com/spec/v1", f"oid sha256:{sha256}"]
            data = "\n".join([*lines, f"size {len(data)}", ""]).encode()
        return entry | {"oid": hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()}


class _HubHandler(BaseHTTPRequestHandler):
    server: HubServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *arguments: Any) -> None:
        pass

    def do_GET(self) -> None:
        steps = urlsplit(self.path).path.split("/")[1:]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") != "Bearer made-up":
            self._reply(401, b"")
        elif steps[0] == "api":  # api/datasets/lab/rows/ACTION/REVISION/PATH
            self.server.api_calls.append(self.path)
            self._answer("".join(steps[4:5]), unquote("/".join(steps[6:])), body)
        else:  # datasets/lab/rows/resolve/REVISION/PATH
            self._send(self.server.root / unquote("/".join(steps[5:])))

    do_HEAD = do_POST = do_GET

    def _answer(self, action: str, name: str, body: bytes) -> None:
        root = self.server.root
        answer: Any = {"id": "lab/rows", "sha": "1" * 40}
        if action == "tree":
            if not (root / name).is_dir():
                return self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})
            answer = [self.server.described(path) for path in (root / name).iterdir()]
        elif action == "paths-info":
            paths = [root / each for each in parse_qs(body.decode())["paths"]]
            answer = [self.server.described(path) for path in paths if path.exists()]
        return self._reply(200, json.dumps(answer).encode())

    def _send(self, path: Path) -> None:
        if not path.is_file():
            return self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        entry, data = self.server.described(path), path.read_bytes()
        headers = {"ETag": f'"{entry.get("lfs", entry)["oid"]}"'}
        if "Range" not in self.headers:
            return self._reply(200, data, headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        return self._reply(206 if first < len(data) else 416, data[first : last + 1], headers)

    def _reply(self, status: int, body: bytes, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def hub(root: Path) -> Iterator[HubServer]:
    # With telemetry on, the library makes a request of its own to the real Hub.
    quiet = patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    with quiet, HubServer(root) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


class HdfsClient:
    """Reads local files, as `hdfs_native.Client` reads a cluster's."""

    alive: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()

    def __init__(self, url: str, config: dict[str, str]) -> None:
        self.alive.add(self)

    def get_file_info(self, path: str) -> Any:
        stat = os.stat(path)
        times = dict.fromkeys(["modification_time", "access_time"], stat.st_mtime_ns // 10**6)
        rights = {"permission": 0o755, "owner": "", "group": ""}
        facts = {"path": path, "length": stat.st_size, "isdir": os.path.isdir(path)}
        return SimpleNamespace(**facts, **times, **rights)

    def list_status(self, path: str, recursive: bool = False) -> list[Any]:
        return [self.get_file_info(f"{path}/{name}") for name in os.listdir(path)]

    def read(self, path: str) -> Any:
        from hdfs_native import FileReader

        data = Path(path).read_bytes()
        stream = pa.BufferReader(data)
        inner: Any = SimpleNamespace(
            file_length=stream.size,
            seek=stream.seek,
            tell=stream.tell,
            read=lambda size: stream.read(None if size < 0 else size),
            read_range=lambda start, n_bytes: data[start : start + n_bytes],
        )
        return FileReader(inner)


@contextmanager
def hdfs() -> Iterator[str]:
    """Yields the start of an address, which a local path completes. It makes no connection."""
    HdfsClient.alive.clear()
    with patch("hdfs_native.fsspec.Client", HdfsClient):
        yield f"hdfs://{os.urandom(4).hex()}.invalid"  # new, so no client is kept for it yet
