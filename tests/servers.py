"""Small servers on loopback: files over HTTP, with faults on demand, and WebHDFS."""

import json
import shutil
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    honours_ranges = True
    delay = 0.0

    def __init__(self, handler, root):
        super().__init__(("127.0.0.1", 0), handler)
        self.root, self.address = root, f"127.0.0.1:{self.server_port}"
        self.requests, self.in_flight, self.most_in_flight = [], set(), 0
        self.fault = lambda path: None  # a status, or "drop"

    def handle_error(self, request, client_address):
        """Clients may hang up."""


@contextmanager
def serving(handler, root):
    with Server(handler, root) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", *, drop=False, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if drop else body)
        self.close_connection = drop


class Files(Handler):
    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path)
        server.requests.append(name)
        server.in_flight.add(self)
        server.most_in_flight = max(server.most_in_flight, len(server.in_flight))
        time.sleep(server.delay)
        server.in_flight.discard(self)
        path, fault = server.root / name.lstrip("/"), server.fault(name)
        if isinstance(fault, int) or not path.is_file():
            return self.reply(fault if isinstance(fault, int) else 404)
        data, headers = (
            path.read_bytes(),
            {"drop": fault == "drop", "ETag": path.stat().st_mtime_ns},
        )
        if not (server.honours_ranges and "Range" in self.headers):
            return self.reply(200, data, **headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        span = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return self.reply(206, data[first : last + 1], Content_Range=span, **headers)

    do_HEAD = do_GET


class WebHdfs(Handler):
    """Both the name node and, after its redirect, the data node."""

    def do_GET(self):
        url = urlsplit(self.path)
        query, root = dict(parse_qsl(url.query)), self.server.root
        path, operation = (
            root / unquote(url.path).removeprefix("/webhdfs/v1").lstrip("/"),
            query["op"],
        )
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if operation in ("OPEN", "CREATE", "APPEND") and "datanode" not in query:
            return self.reply(307, Location=f"http://{self.server.address}{self.path}&datanode=1")
        if operation in ("MKDIRS", "CREATE"):
            (path if operation == "MKDIRS" else path.parent).mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            error = {"exception": "FileNotFoundException", "message": url.path}
            return self.reply(404, json.dumps({"RemoteException": error}).encode())
        answer = {"boolean": True}
        match operation:
            case "OPEN":
                return self.reply(
                    200, path.read_bytes()[int(query["offset"]) :][: int(query["length"])]
                )
            case "CREATE" | "APPEND":
                with path.open("wb" if operation == "CREATE" else "ab") as file:
                    file.write(body)
            case "GETFILESTATUS":
                answer = {"FileStatus": status(path)}
            case "LISTSTATUS":
                inside = (
                    [status(p, p.name) for p in path.iterdir()] if path.is_dir() else [status(path)]
                )
                answer = {"FileStatuses": {"FileStatus": inside}}
            case "RENAME":  # as in HDFS, it declines an existing target unless told otherwise
                target = root / query["destination"].lstrip("/")
                answer = {"boolean": "renameoptions" in query or not target.exists()}
                if answer["boolean"]:
                    path.replace(target)
            case "DELETE" if path.is_dir():
                (shutil.rmtree if query["recursive"] == "true" else type(path).rmdir)(path)
            case "DELETE":
                path.unlink()
        return self.reply(200, json.dumps(answer).encode())

    do_PUT = do_POST = do_DELETE = do_GET


def status(path, suffix=""):
    stat, kind = path.stat(), "DIRECTORY" if path.is_dir() else "FILE"
    return {
        "type": kind,
        "length": stat.st_size,
        "modificationTime": stat.st_mtime_ns,
        "pathSuffix": suffix,
    }
