"""Small servers on loopback: files over HTTP and WebHDFS, with faults on demand, and a relay."""

import gzip
import json
import selectors
import shutil
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    honours_ranges = True
    compresses = False
    delay = 0.0
    retry_after = None

    def __init__(self, handler, root):
        super().__init__(("127.0.0.1", 0), handler)
        self.root, self.address = root, f"127.0.0.1:{self.server_port}"
        self.requests, self.in_flight, self.most_in_flight = [], set(), 0
        self.fault = lambda path: None  # a status; or "drop", "cut", "garble" or "silence"
        self.is_closing = threading.Event()

    def handle_error(self, request, client_address):
        """Clients may hang up."""


@contextmanager
def serving(handler, root):
    with (Relay if handler is Forward else Server)(handler, root) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.is_closing.set()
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

    def reply_badly(self, fault, status, body, **headers):
        if fault == "silence":
            self.close_connection = self.server.is_closing.wait()
        elif isinstance(fault, int):
            asked = {"Retry_After": self.server.retry_after} if self.server.retry_after else {}
            self.reply(fault, b"<html>Sorry, that went wrong</html>" * 999, **asked)
        else:
            if self.command == "GET" and fault in ("cut", "garble"):
                body = body[: len(body) // 2] if fault == "cut" else body[::-1]
            self.reply(status, body, drop=fault == "drop", **headers)


class Files(Handler):
    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path)
        server.requests.append(name)
        server.in_flight.add(self)
        server.most_in_flight = max(server.most_in_flight, len(server.in_flight))
        time.sleep(server.delay)
        server.in_flight.discard(self)
        path, fault = server.root / name.lstrip("/"), server.fault(name)
        if not path.is_file():
            return self.reply_badly(fault or 404, 404, b"")
        data, headers = path.read_bytes(), {"ETag": path.stat().st_mtime_ns}
        if server.compresses and "gzip" in self.headers.get("Accept-Encoding", ""):
            return self.reply(200, gzip.compress(data), Content_Encoding="gzip", **headers)
        if not (server.honours_ranges and "Range" in self.headers):
            return self.reply_badly(fault, 200, data, **headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if first >= len(data):
            return self.reply(416)
        span = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return self.reply_badly(fault, 206, data[first : last + 1], Content_Range=span, **headers)

    do_HEAD = do_GET


class WebHdfs(Handler):
    """Both the name node and, after its redirect, the data node, which decodes names twice."""

    def do_GET(self):
        url = urlsplit(self.path)
        query, root = dict(parse_qsl(url.query)), self.server.root
        name = unquote(url.path).removeprefix("/webhdfs/v1").lstrip("/")
        path, operation = root / (unquote(name) if "datanode" in query else name), query["op"]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if operation in ("OPEN", "CREATE", "APPEND") and "datanode" not in query:
            return self.reply(307, Location=f"http://{self.server.address}{self.path}&datanode=1")
        if "datanode" in query and (fault := self.server.fault(name)):
            return self.reply_badly(fault, 200, b"")
        if operation in ("MKDIRS", "CREATE"):
            (path if operation == "MKDIRS" else path.parent).mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            error = {"exception": "FileNotFoundException", "message": url.path}
            error["javaClassName"] = "java.io.FileNotFoundException"
            return self.reply(404, json.dumps({"RemoteException": error}).encode())
        answer = {"boolean": True}
        match operation:
            case "OPEN":
                rest = path.read_bytes()[int(query.get("offset", 0)) :]
                return self.reply(200, rest[: int(query.get("length", len(rest)))])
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


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to `root`, a host and port, so that any server can be taken away."""

    daemon_threads = True
    state = "up"  # or "down", or "silent"

    def __init__(self, handler, root):
        super().__init__(("127.0.0.1", 0), handler)
        self.root, self.address = root, f"127.0.0.1:{self.server_address[1]}"
        self.is_closing = threading.Event()


class Forward(socketserver.BaseRequestHandler):
    def handle(self):
        with (
            suppress(OSError),
            socket.create_connection(self.server.root) as upstream,
            selectors.DefaultSelector() as ends,  # select() fails once 1,024 files are open
        ):
            ends.register(self.request, selectors.EVENT_READ, upstream)
            ends.register(upstream, selectors.EVENT_READ, self.request)
            while self.server.state != "down" and not self.server.is_closing.is_set():
                if self.server.state != "up":
                    time.sleep(0.02)
                    continue
                for end, _ in ends.select(0.02):
                    if not (data := end.fileobj.recv(2**16)):
                        return
                    end.data.sendall(data)
