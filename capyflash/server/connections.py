"""Client connections: how many may be open, and how long one may stay silent."""

import asyncio
import logging
import math
import resource
import socket
import sys
import time
from contextlib import suppress
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)

HEADER_SECONDS = 10.0
"""For a request's headers, from the connection's opening or from the request's first byte."""

_KEEP_ALIVE_SECONDS = 120
_LISTEN_BACKLOG = 2048
_RESERVED_DESCRIPTORS = 256
"""Left for the engine, its files and the workers, however many clients connect."""
_EVICTION_SILENCE_SECONDS = 1.0
_RETRY_SECONDS = 0.05
_QUIET_SECONDS_BEFORE_WARNING_AGAIN = 60


class _Connection(H11Protocol):
    """Always h11, so that it does not matter which other HTTP parsers are installed."""

    _header_timer: asyncio.TimerHandle | None = None
    last_active = math.inf

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._note_activity()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._note_activity()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.last_active = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_header_timer()

    @property
    def waits_for_client(self) -> bool:
        """True between requests, and while a request's headers or body are incomplete."""
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            return False
        reading_body = self.conn.their_state is h11.SEND_BODY and not self.flow.read_paused
        return reading_body or not self._answering

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _should_upgrade(self) -> bool:
        """An offer of h2c or WebSocket is declined by answering in HTTP/1.1, with no warning."""
        return False

    def _note_activity(self) -> None:
        self.last_active = time.monotonic()
        if self._answering:
            self._stop_header_timer()
        elif self._header_timer is None:
            self._header_timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)

    def _stop_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None


class HttpServer(uvicorn.Server):
    """Accepts connections itself, since asyncio would take them until descriptors ran out.

    At the limit, the connections that have been silent for a second are closed to make room. If
    there are none, new clients wait in the kernel's backlog.
    """

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            loop="asyncio",
            http=_Connection,
            ws="none",
            workers=1,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._listener = listener
        self._limit = _connection_limit()
        self._last_full = -math.inf
        listener.setblocking(False)
        listener.listen(_LISTEN_BACKLOG)

    async def startup(self, sockets: Any = None) -> None:
        await super().startup(sockets=[])
        self._acceptor = asyncio.create_task(self._accept())

    async def shutdown(self, sockets: Any = None) -> None:
        self._acceptor.cancel()
        with suppress(asyncio.CancelledError):
            await self._acceptor
        await super().shutdown(sockets=[self._listener])

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            if len(self.server_state.connections) >= self._limit:
                await self._make_room(f"{self._limit} connections are open, which is the limit")
                continue
            try:
                client, _ = await loop.sock_accept(self._listener)
                await loop.connect_accepted_socket(self._new_connection, client)
            except ConnectionError:  # The client left before its turn.
                pass
            except OSError as error:
                await self._make_room(f"cannot accept a connection: {error.strerror}")

    def _new_connection(self) -> _Connection:
        return _Connection(self.config, self.server_state, self.lifespan.state)

    async def _make_room(self, problem: str) -> None:
        now = time.monotonic()
        if now - self._last_full > _QUIET_SECONDS_BEFORE_WARNING_AGAIN:
            log.warning("%s; closing the silent ones (raise `ulimit -n` for more)", problem)
        self._last_full = now
        for connection in list(self.server_state.connections):
            assert isinstance(connection, _Connection)
            silent = now - connection.last_active > _EVICTION_SILENCE_SECONDS
            if silent and connection.waits_for_client:
                connection.transport.close()
        await asyncio.sleep(_RETRY_SECONDS)


def _connection_limit() -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors == resource.RLIM_INFINITY:
        return sys.maxsize
    return descriptors - min(_RESERVED_DESCRIPTORS, descriptors // 2)
