"""Servers on loopback: a web server that can be made to fail, the stores behind it, and real S3."""

import contextlib
import hashlib
import http.client
import json
import re
import socket
import ssl
import struct
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

LOOPBACK = "127.0.0.1"
S3_KEY, S3_SECRET = "madeupkey", "made/up+secret"
_PAGE = 3


class Request(NamedTuple):
    method: str
    target: str
    headers: http.client.HTTPMessage

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def start(self):
        """The first byte that is asked for."""
        return int(re.search(r"\d+", self.headers.get("Range", "0"))[0])


class Server:
    """Answers with `respond(request)`, which gives a status, headers and a body.

    `fault(request)` may return a status or a whole answer to give instead, "reset" or "silence" for no answer,
    "cut", "abort" or "stall" for one that stops in the middle of its body, or "trickle" or "trickle headers".
    """

    def __init__(self, respond):
        self.respond, self.fault = respond, lambda request: None
        self.requests, self.port, self.tls = [], 0, None
        self.start()
        self.url = f"http://{LOOPBACK}:{self.port}"

    def start(self):
        self._server = _QuietServer((LOOPBACK, self.port), _Handler)
        self._server.owner, self._server.connections, self._server.stopped = self, set(), threading.Event()
        self.port = self._server.server_port
        if self.tls:
            self._server.socket = self.tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.stopped.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def secure(self, certificate):
        self.stop()
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(certificate)
        self.start()
        self.url = f"https://{LOOPBACK}:{self.port}"

    @property
    def connections(self):
        return len(self._server.connections)

    def fail_in_turn(self, faults, when=lambda request: True):
        """Give these faults to the next requests that match. Returns the list of those that are still to come."""
        pending, lock = list(faults), threading.Lock()

        def fault(request):
            with lock:
                return pending.pop(0) if pending and when(request) else None

        self.fault = fault
        return pending


class _QuietServer(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        """Readers hang up whenever they have enough."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        owner, request = self.server.owner, Request(self.command, self.path, self.headers)
        self.server.connections.add(self.connection)
        owner.requests.append(request)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = owner.fault(request)
        if fault == "trickle headers":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
            self._trickle(b"z" * 1000)
        elif fault not in ("reset", "silence"):
            answer = (fault, {}, b"") if isinstance(fault, int) else fault
            status, headers, body = answer if isinstance(answer, tuple) else owner.respond(request)
            self.send_response_only(status)
            chunked = "Transfer-Encoding" in headers
            for name, value in (headers if chunked else {"Content-Length": len(body), **headers}).items():
                self.send_header(name, value)
            self.end_headers()
            body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body) if chunked else body
            if fault == "trickle":
                self._trickle(body)
            elif self.command != "HEAD":
                self.wfile.write(body[: len(body) // 2 + 7] if isinstance(fault, str) else body)
        if fault in ("silence", "stall"):
            self.server.stopped.wait(30)
        if fault in ("reset", "abort"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        self.close_connection |= isinstance(fault, str)

    do_HEAD = do_POST = do_GET

    def _trickle(self, data):
        for index in range(len(data)):
            if self.server.stopped.wait(0.02):
                return
            self.wfile.write(data[index : index + 1])

    def log_message(self, *arguments):
        pass


def files(folder, ranges=True, chunked=False):
    return lambda request: _file(Path(folder, request.path.lstrip("/")), request, ranges, chunked)


def _file(path, request, ranges=True, chunked=False):
    if not path.is_file():
        return 404, {}, b"<html>Not found</html>"
    if parse_qs(urlsplit(request.target).query).get("range") not in (None, [request.headers.get("Range")]):
        return 403, {}, b"Auth failed: invalid range"
    data = path.read_bytes()
    headers = {"ETag": f'"{_version(path)}"', **({"Transfer-Encoding": "chunked"} if chunked else {})}
    span = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    if not (ranges and span):
        return 200, headers, data
    start, end = int(span[1]), min(int(span[2] or len(data)) + 1, len(data))
    if start >= len(data):
        return 416, {}, b""
    return 206, {**headers, "Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}, data[start:end]


def _version(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def _json(value, status=200, **headers):
    return status, {"Content-Type": "application/json", **headers}, json.dumps(value).encode()


def google_storage(folder):
    """The part of Google's JSON API that reading uses. `folder` is the bucket `bucket`."""

    def describe(path):
        version = {"etag": _version(path), "generation": str(int(_version(path)[:12], 16))}
        return {
            "name": str(path.relative_to(folder)),
            "size": str(path.stat().st_size),
            "kind": "storage#object",
            **version,
        }

    def respond(request):
        name = request.path.partition("/b/bucket/o")[2].lstrip("/")
        if request.path.startswith("/download/"):
            generation = (
                {"x-goog-generation": describe(path)["generation"]} if (path := Path(folder, name)).is_file() else {}
            )
            status, headers, body = _file(path, request)
            return status, {**headers, **generation}, body
        if name:
            return _json(describe(Path(folder, name))) if Path(folder, name).is_file() else _json({}, 404)
        query = {name: value for name, (value,) in parse_qs(urlsplit(request.target).query).items()}
        prefix, start = query.get("prefix", ""), int(query.get("pageToken", 0))
        names = [str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()]
        rests = [name[len(prefix) :] for name in names if name.startswith(prefix)]
        entries = sorted(
            {prefix + ("".join(rest.partition("/")[:2]) if "delimiter" in query else rest) for rest in rests}
        )
        page, more = entries[start : start + _PAGE], start + _PAGE < len(entries)
        items = [describe(Path(folder, name)) for name in page if not name.endswith("/")]
        listing = {"kind": "storage#objects", "items": items, "prefixes": [name for name in page if name.endswith("/")]}
        return _json({**listing, **({"nextPageToken": str(start + _PAGE)} if more else {})})

    return respond


def signpost(cdn):
    """Redirects to `cdn`, with an address that is signed for the request's range, if it has one."""

    def respond(request):
        query = urlencode({"Signature": "signed", "range": request.headers.get("Range", "")})
        return 302, {"Location": f"{cdn}/{request.path.rpartition('/')[2]}?{query}"}, b""

    return respond


def hub(folder, token, cdn):
    """The Hugging Face hub, with `folder` as the private data set `owner/name`. Files are redirected to `cdn`."""

    def respond(request):
        if request.headers.get("Authorization") != f"Bearer {token}" or "/owner/name" not in request.path:
            return _json({"error": "Repository not found"}, 401, **{"X-Error-Code": "RepoNotFound"})
        if "/resolve/" in request.path:
            return signpost(cdn)(request)
        if "/tree/" in request.path:
            paths = sorted(Path(folder).iterdir())
            return _json([{"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "0"} for p in paths])
        return _json({"id": "owner/name"})

    return respond


class S3:
    """`rclone serve s3`, whose buckets are the folders in `root`. Put a `Server(s3.forward)` in front of it."""

    def __init__(self, root):
        self.root, self._port = root, unused_port()
        self.start()

    def start(self):
        address, keys = f"{LOOPBACK}:{self._port}", f"{S3_KEY},{S3_SECRET}"
        options = ["--addr", address, "--auth-key", keys, "--dir-cache-time", "0s", "--config", "", "--quiet"]
        self._process = subprocess.Popen(["rclone", "serve", "s3", self.root, *options], stderr=subprocess.DEVNULL)
        while self._process.poll() is None:
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, self._port)):
                return
            time.sleep(0.02)
        raise RuntimeError(f"rclone exited with status {self._process.returncode}")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def forward(self, request):
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self._port)) as connection:
            connection.request(request.method, request.target, headers=dict(request.headers))
            response = connection.getresponse()
            headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            return response.status, headers, response.read()


def unused_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]
