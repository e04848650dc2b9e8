"""Request bodies: received within limits by the server, and parsed within limits by a worker."""

import asyncio
import json
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from starlette.requests import Request

from capyflash.errors import RequestError
from capyflash.frontend.fields import invalid, parse_json, quoted
from capyflash.server.settings import ServerSettings

MAX_JSON_VALUES = 2_000_000
"""A parsed value takes some fifty times the bytes that spell it, so size alone bounds nothing."""

_STALL_SECONDS = 60
# Once the bodies in memory pass the first budget, only medium ones are let in, and past the second
# only small ones. So large uploads cannot lock out a chat.
_SMALL_BYTES, _MEDIUM_BYTES = 64 * 1024, 4 * 2**20
_LEAST_BUDGET_BYTES, _EXTRA_FOR_MEDIUM_BYTES = 768 * 2**20, 256 * 2**20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_SCAN_BYTES = 2**20


@dataclass
class Body:
    """Kept in pieces, because joining a large one would hold the interpreter lock."""

    chunks: list[bytes] = field(default_factory=list)
    size: int = 0
    compressed: bool = False
    client_gone: Callable[[], Awaitable[object]] = asyncio.Future
    """Waits until the client has closed its connection. By default that is for ever."""


class Receiver:
    """Reads bodies, and bounds the bytes of all that are in memory at once."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._held = 0

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[Body]:
        limit = self._settings.max_request_bytes
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > limit:
            raise _too_large(self._settings)
        body = Body(compressed=_is_compressed(request), client_gone=request.receive)
        chunks = request.stream()
        try:
            while chunk := await _next_chunk(chunks):
                body.chunks.append(chunk)
                body.size += len(chunk)
                self._held += len(chunk)
                if body.size > limit:
                    raise _too_large(self._settings)
                if not self._has_room_for(body):
                    raise RequestError("too many large requests; try again", "server_overloaded")
            yield body
        finally:
            self._held -= body.size
            body.chunks.clear()  # An error's traceback would keep them until the next collection.

    def _has_room_for(self, body: Body) -> bool:
        budget = max(_LEAST_BUDGET_BYTES, 2 * self._settings.max_request_bytes)
        if body.size <= _MEDIUM_BYTES:
            budget += _EXTRA_FOR_MEDIUM_BYTES
        return body.size <= _SMALL_BYTES or self._held <= budget


async def _next_chunk(chunks: AsyncIterator[bytes]) -> bytes:
    try:
        async with asyncio.timeout(_STALL_SECONDS):
            return await anext(chunks, b"")
    except TimeoutError:
        raise invalid("body", "stopped arriving; send it again", "request_timeout") from None


def _is_compressed(request: Request) -> bool:
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "deflate"):
        problem = f"{quoted(encoding)} is not supported; use gzip or none"
        raise invalid("Content-Encoding", problem, "unsupported_content_encoding")
    return encoding in ("gzip", "deflate")


def _too_large(settings: ServerSettings) -> RequestError:
    return invalid("body", f"is over {settings.max_request_mib} MiB", "request_too_large")


def parse_body(data: bytes, compressed: bool, settings: ServerSettings) -> Any:
    try:
        if compressed:
            any_header = zlib.MAX_WBITS | 32
            data = zlib.decompressobj(any_header).decompress(data, settings.max_request_bytes + 1)
            if len(data) > settings.max_request_bytes:
                raise _too_large(settings)
        text = data.decode(json.detect_encoding(data), "replace")
        _check_structure(text.encode(), settings.max_request_json_depth)
        return parse_json(text)
    except (ValueError, zlib.error) as error:
        raise invalid("body", f"is not valid JSON: {error}", "invalid_json") from None


def _check_structure(text: bytes, max_depth: int) -> None:
    """Counts the values and their nesting before any is built."""
    if len(text) <= MAX_JSON_VALUES and text.count(b"[") + text.count(b"{") <= max_depth:
        return  # Most bodies are within both limits even if their strings count.
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    quotes = depth = values = 0
    for start in range(0, len(marks), _SCAN_BYTES):
        block = np.frombuffer(marks[start : start + _SCAN_BYTES], np.uint8)
        seen = quotes + np.cumsum(block == ord('"'))
        quotes, outside = int(seen[-1]), block[seen % 2 == 0]
        opens, closes = np.isin(outside, list(b"[{")), np.isin(outside, list(b"]}"))
        depths = depth + np.cumsum(opens.astype(np.int64) - closes)
        if depths.max(initial=0) > max_depth:
            raise invalid("body", f"nests deeper than {max_depth}", "request_json_too_deep")
        depth += int(opens.sum() - closes.sum())
        values += int(opens.sum() + (outside == ord(",")).sum())
        if values > MAX_JSON_VALUES:
            raise invalid("body", f"holds over {MAX_JSON_VALUES} values", "request_too_large")
