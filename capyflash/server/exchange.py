"""Carries a request's replies from the engine's thread to the client, or cancels them."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from capyflash.engine.request import Request
from capyflash.errors import CapyflashError, RequestError
from capyflash.frontend.events import Event, Finished, Token
from capyflash.server.gate import explain
from capyflash.server.jobs import Batch
from capyflash.server.protocols.base import Protocol
from capyflash.server.records import Record
from capyflash.server.service import Service

Update = list[Event] | CapyflashError

_FULL_QUEUE_PAUSE_SECONDS = 0.1
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _Inbox:
    """Wakes the event loop once for all that arrives while it is busy."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._updates: list[tuple[int, Update]] = []
        self._arrived = asyncio.Event()

    def put(self, choice: int, update: Update) -> None:
        with self._lock:
            self._updates.append((choice, update))
            first = len(self._updates) == 1
        if first:
            with suppress(RuntimeError):  # The loop has closed: the server is stopping.
                self._loop.call_soon_threadsafe(self._arrived.set)

    async def take(self, deadline: float | None) -> list[tuple[int, Update]]:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._arrived.wait()
        self._arrived.clear()
        with self._lock:
            updates, self._updates = self._updates, []
        return updates


class Exchange(Response):
    """Nothing is sent until the engine has taken the request, so that a refusal has a status."""

    def __init__(self, service: Service, protocol: Protocol, batch: Batch) -> None:
        super().__init__()
        self._service = service
        self._protocol = protocol
        self._tasks = batch.tasks
        self._writer = batch.writer
        self._unsubmitted = deque(range(len(batch.writer.replies)))
        self._inbox = _Inbox()
        self._open: dict[int, Request] = {}
        self._client_gone = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            async with self._service.manager.using(partial(self._inbox.put, 0)):
                try:
                    await self._answer(scope, receive, send)
                finally:
                    self._cancel()
        finally:
            watcher.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A prompt that is too long goes first, so that its refusal comes before any reply.
        length, context = self._writer.prompt_length, self._service.manager.core.max_context
        self._unsubmitted = deque(sorted(self._unsubmitted, key=lambda c: length(c) < context))
        await self._submit()
        if self._writer.stream:
            await self._stream(scope["record"], send)
        else:
            await self._collect(scope["record"])
            body = msgspec.json.encode(self._writer.body())
            await Response(body, media_type="application/json")(scope, receive, send)

    async def _submit(self) -> None:
        """Gives the engine as many choices as it runs at once. The others take turns after them."""
        core, writer = self._service.manager.core, self._writer
        while self._unsubmitted and len(self._open) < core.settings.max_concurrency:
            choice = self._unsubmitted[0]
            request = await self._request(choice)
            if self._client_gone:
                raise ClientDisconnect
            try:
                core.submit(request)
            except RequestError as error:
                if error.code == "server_overloaded" and len(self._unsubmitted) < len(
                    writer.replies
                ):
                    # A request that has been taken is not refused halfway, so it waits for room.
                    if self._open:
                        return
                    await asyncio.sleep(_FULL_QUEUE_PAUSE_SECONDS)
                    continue
                overflow = error.code == "context_length_exceeded"
                if not (overflow and writer.stream and writer.streams_overflow):
                    raise self._protocol.respelled(error) from None
                self._inbox.put(choice, error)
            self._open[self._unsubmitted.popleft()] = request

    async def _request(self, choice: int) -> Request:
        frontend, (prompt, draw) = self._service.frontend, divmod(choice, self._writer.choices)
        task, constraint = self._tasks[prompt].reseeded(draw), None
        if task.grammar is not None:
            constraint = await asyncio.to_thread(frontend.constraint, task)
        return task.request(frontend.tokenizer, partial(self._inbox.put, choice), constraint)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_gone = True
        self._cancel()

    def _cancel(self) -> None:
        for request in self._open.values():
            self._service.manager.core.cancel(request)

    async def _collect(self, record: Record) -> None:
        while self._open:
            for choice, event in self._events(await self._inbox.take(None), record):
                for _ in self._writer.on_event(choice, event):
                    pass
            await self._submit()
        self._complete()

    async def _stream(self, record: Record, send: Send) -> None:
        writer, clock = self._writer, asyncio.get_running_loop().time
        silence = self._service.settings.keep_alive_ms / 1000
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        unsent, deadline = [writer.encode(writer.begin())], clock() + silence
        try:
            while self._open:
                if not any(unsent) and clock() >= deadline:
                    unsent.append(writer.encode(writer.keep_alive()))
                if data := b"".join(unsent):
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                    deadline = clock() + silence
                unsent = []
                for choice, event in self._events(await self._inbox.take(deadline), record):
                    unsent.append(writer.encode(writer.on_event(choice, event)))
                await self._submit()
            self._complete()
            unsent.append(writer.encode(writer.end()))
        except ClientDisconnect:
            raise
        except Exception as error:
            unsent.append(writer.encode(writer.fail(explain(error, record), record.id)))
        await send({"type": "http.response.body", "body": b"".join(unsent)})

    def _events(
        self, batch: list[tuple[int, Update]], record: Record
    ) -> Iterator[tuple[int, Event]]:
        for choice, update in batch:
            if isinstance(update, CapyflashError):
                raise update
            for event in update:
                if isinstance(event, Token):
                    self._service.ledger.tokens_sent += 1
                elif isinstance(event, Finished):
                    record.outcomes.append(event.outcome)
                    del self._open[choice]
                yield choice, event

    def _complete(self) -> None:
        if self._client_gone:
            raise ClientDisconnect
        self._writer.save(self._service.store)
