"""Strains that the soak adds to its traffic: silent clients, queued pictures, a large cache."""

import base64
import io
import json
import re
import resource
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image

from bench.server import PATIENCE_SECONDS, Server, wait_for
from capyflash.engine.cache.disk_index import Entry, parts_of
from capyflash.engine.cache.snapshot import Kind, as_key

CHAT = "/v1/chat/completions"
DESCRIPTOR_LIMIT, SILENT_CONNECTIONS = 1024, 1030
QUEUED_PICTURES, PICTURE_SIZE = 96, (1920, 1024)


def picture_request(size: tuple[int, int], shade: int) -> dict[str, Any]:
    Image.new("RGB", size, (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
    uri = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": uri}]}]}


def anonymous_mib(pid: int) -> float:
    """Only anonymous memory counts, since the kernel may drop a file's pages."""
    kib = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return sum(map(int, kib)) / 1024


def gauge(server: Server, name: str) -> float:
    metrics = server.ask("/metrics").read().decode()
    return float(re.findall(rf"^llamacpp:{name} (\S+)", metrics, re.M)[0])


@contextmanager
def silent_connections(server: Server) -> Iterator[None]:
    """More than the server has descriptors for. Raises `TimeoutError` unless it closes them all."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with ExitStack() as stack:
        clients = []
        for index in range(SILENT_CONNECTIONS):
            client = socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS)
            clients.append(stack.enter_context(client))
            client.sendall(b"POST /v1/cha" if index % 2 else b"")
        yield
        for client in clients:
            with suppress(ConnectionResetError):
                client.recv(1)


def queue_pictures(server: Server) -> float:
    """Queues them behind a reply, and leaves. Returns how many MiB rank 0 grew meanwhile."""
    endless = {"prompt": "Once", "ignore_eos": True, "stream": True}
    body = json.dumps(picture_request(PICTURE_SIZE, 0)).encode()
    before = anonymous_mib(server.process.pid)
    # Each picture needs nearly the whole KV pool, so none can start while the reply holds a part.
    with server.ask("/v1/completions", endless):
        with ExitStack() as stack:
            for _ in range(QUEUED_PICTURES):
                stack.enter_context(closing(server.send(CHAT, body)))
            wait_for(lambda: gauge(server, "requests_deferred") == QUEUED_PICTURES)
            grown = anonymous_mib(server.process.pid) - before
        wait_for(lambda: not gauge(server, "requests_deferred"))
    return grown


def fill_disk_cache(folder: Path, files: int) -> int:
    """Pads a cache of one short chat to that many files; returns the size that a server counts.

    The new entries match no prompt, so nothing reads their files, which are left empty.
    """
    one_chat = json.loads(next(folder.glob("*.json")).read_text())["parts"][-2:]
    records = [path for part in one_chat for path in folder.glob(f"{part}.*")]
    entry_bytes = sum(path.stat().st_size for path in records)
    entries = files // (len(records) + 1)
    for number in range(entries):
        entry = Entry(32, Kind.PROMPT, parts_of(as_key([2**30 + number] * 32)))
        for record in records:
            (folder / f"{entry.name}{''.join(record.suffixes)}").touch()
        (folder / f"{entry.name}.json").write_bytes(msgspec.json.encode(entry))
    return entries * entry_bytes
