"""A Hugging Face hub on loopback, with one repository."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ID, COMMIT = "capy/tiny", "0" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Answers)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requests = 0
        self.sent = Counter()
        """Bytes of each file."""
        self.serves_ranges = True
        self.corrupts = False
        self.breaks_at = {}
        """For a file, the byte at which its next transfer ends, once `may_hang_up` is set."""
        self.may_hang_up = threading.Event()
        self.may_hang_up.set()

    @property
    def fetched(self):
        """The files that were sent whole."""
        return {name for name, size in self.sent.items() if size >= len(self.files[name])}


def is_large(name):
    return bool(re.search(r"\.(safetensors|ninfer|gguf)", name))


def etag(name, data):
    return (hashlib.sha256 if is_large(name) else hashlib.sha1)(data).hexdigest()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class _Answers(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        hub.requests += 1
        if ID not in path:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            return self.answer(200, json.dumps([*map(self.entry, hub.files)]).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            info = {"id": ID, "sha": COMMIT, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode())
        return self.send_file(path.partition("/resolve/")[2].partition("/")[2])

    do_HEAD = do_GET

    def entry(self, name):
        data = self.server.files[name]
        entry = {"type": "file", "path": name, "size": len(data), "oid": etag("", data)}
        lfs = {"size": len(data), "oid": etag(name, data), "pointerSize": 134}
        return entry | ({"lfs": lfs} if is_large(name) else {})

    def send_file(self, name):
        hub, data = self.server, self.server.files[name]
        status, begin, end, headers = 200, 0, len(data), {"X-Repo-Commit": COMMIT}
        if self.command == "HEAD":
            return self.answer(status, data, headers | {"ETag": etag(name, data)})
        asked = re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if asked and hub.serves_ranges:
            status, begin, end = 206, int(asked[1]), int(asked[2]) + 1
        if hub.corrupts and is_large(name):
            data = data[:-1] + bytes([data[-1] ^ 1])
        breaks = begin < hub.breaks_at.get(name, -1) < end
        stop = hub.breaks_at.pop(name) if breaks else end
        hub.sent[name] += stop - begin
        self.answer(status, data[begin:stop], headers | {"Content-Length": end - begin})
        return breaks and hub.may_hang_up.wait(60)

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client that has what it wants may leave.
                self.wfile.write(body)

    def log_message(self, *_):
        pass
