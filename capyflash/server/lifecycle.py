"""The server's life: bind, load, serve, stop.

HTTP runs on a thread of its own, so that it can answer while the main thread loads the model and,
after that, unloads and loads it until a signal comes or the engine dies.
"""

import ipaddress
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NoReturn

from fastapi import FastAPI

from capyflash.errors import EngineError, SettingsError
from capyflash.frontend.options import Policy
from capyflash.frontend.prepare import Frontend
from capyflash.runtime.paths import with_absolute_paths
from capyflash.runtime.settings import Settings
from capyflash.runtime.streams import BackgroundStream, unblock_stderr
from capyflash.server.app import create_app
from capyflash.server.body import Receiver
from capyflash.server.connections import HttpServer
from capyflash.server.model_manager import ModelManager
from capyflash.server.records import Ledger
from capyflash.server.service import Service
from capyflash.server.settings import ServerSettings
from capyflash.server.shutdown import Shutdown
from capyflash.server.slots import make_slot_folder
from capyflash.server.store import ResponseStore
from capyflash.server.workers import Workers

log = logging.getLogger(__name__)

_DEAD_PEER_SECONDS = 20
_DRAIN_SECONDS = 2
# Grammars compile recursively, and one that fitted a worker's stack must be sure to fit here.
_STACK_BYTES = 128 * 2**20
# After each wait for the GPU the engine needs the interpreter lock back. The default wait is 5 ms.
_SWITCH_INTERVAL_SECONDS = 1e-4


def run(
    engine: Settings, settings: ServerSettings, policy: Policy, template: str | None
) -> NoReturn:
    """Raises if the start fails, and otherwise ends the process."""
    _unblock_logging()
    shutdown = Shutdown()
    try:
        _serve(engine, settings, policy, template, shutdown)
    except BaseException as error:
        if shutdown.signalled:  # Interrupted imports may raise anything.
            log.info("Stopped")
        elif isinstance(error, EngineError):
            log.error("the engine stopped: %s", error)
            shutdown.engine_failed()
        else:
            raise
    shutdown.exit()


def _unblock_logging() -> None:
    """The event loop and the engine both log, and neither may wait for whoever reads stderr."""
    blocking, stderr = sys.stderr, unblock_stderr()
    ours, uvicorns = logging.getLogger("capyflash"), logging.getLogger("uvicorn")
    for handler in ours.handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is blocking:
            handler.setStream(stderr)
    uvicorns.handlers, uvicorns.propagate = ours.handlers, False
    uvicorns.setLevel(max(ours.level, logging.WARNING))


def _serve(
    engine: Settings,
    settings: ServerSettings,
    policy: Policy,
    template: str | None,
    shutdown: Shutdown,
) -> None:
    threading.stack_size(_STACK_BYTES)
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings))
        ledger = Ledger(stack.enter_context(_request_log(settings)))
        host, port = listener.getsockname()[:2]
        on_loopback = ipaddress.ip_address(host).is_loopback
        app = create_app(settings, ledger, on_loopback)
        stack.enter_context(_serving(app, listener))
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("Listening on %s while the model loads", url)
        if not (on_loopback or settings.api_key):
            log.warning("Anyone who can reach %s can use this server; set --api-key", url)

        service = _load(stack, engine, settings, policy, template, ledger, shutdown)
        app.state.service, context = service, service.manager.core.max_context
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        log.info("Serving %s on %s, context %d", service.model_id, url, context)
        service.manager.keep()


def _load(
    stack: ExitStack,
    engine: Settings,
    settings: ServerSettings,
    policy: Policy,
    template: str | None,
    ledger: Ledger,
    shutdown: Shutdown,
) -> Service:
    # Torch takes seconds to import, and the port should answer before that.
    from capyflash.api import describe, locate
    from capyflash.engine.core import Core

    if engine.slot_save_path is not None:
        make_slot_folder(engine.slot_save_path)
    engine = with_absolute_paths(locate(engine))
    os.chdir("/")  # Some libraries fail to load once the working directory has been deleted.
    name, files = describe(engine, template)
    frontend = Frontend(files, policy)
    if not frontend.can_call_tools:
        log.warning("This model has no tool-call tokens, so it will never call a tool")
    if frontend.can_constrain:
        frontend.grammar_compiler()  # Building it later would stall the replies that are running.
    workers = stack.enter_context(
        closing(Workers(files, policy, settings, engine.pending_timeout_ms))
    )
    manager = ModelManager(
        partial(Core, engine), settings.idle_unload_seconds, shutdown.engine_failed
    )
    ledger.manager, ledger.workers = manager, workers
    stack.callback(manager.close)
    shutdown.on_overdue = manager.end
    workers.pool.wait_until_ready()
    store_bytes = settings.response_store_max_mib * 2**20
    return Service(
        settings=settings,
        model_id=settings.model_id or name,
        started=int(time.time()),
        manager=manager,
        frontend=frontend,
        receiver=Receiver(settings),
        workers=workers,
        store=ResponseStore(settings.response_store_max_records, store_bytes),
        ledger=ledger,
    )


def _listen(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        address = f"{settings.host}:{settings.port}"
        cure = "choose another --host or --port"
        raise SettingsError(f"cannot listen on {address}: {reason}; {cure}") from None
    # Connections inherit these. The request of a client that has vanished is then cancelled.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, _DEAD_PEER_SECONDS // 2),
        (socket.TCP_KEEPINTVL, _DEAD_PEER_SECONDS // 4),
        (socket.TCP_USER_TIMEOUT, 1000 * _DEAD_PEER_SECONDS),
    ):
        listener.setsockopt(socket.IPPROTO_TCP, option, value)
    return listener


@contextmanager
def _request_log(settings: ServerSettings) -> Iterator[BackgroundStream | None]:
    if (path := settings.request_log_jsonl) is None:
        yield None
        return
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    except OSError as error:
        problem = f"cannot write --request-log-jsonl {path}: {error.strerror}"
        raise SettingsError(f"{problem}; choose another path") from None
    stream = BackgroundStream(
        descriptor,
        b'{"dropped_records": %d}\n',
        lambda error: log.error("cannot write the request log: %s", error.strerror),
    )
    try:
        yield stream
    finally:
        stream.drain()


@contextmanager
def _serving(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    server = HttpServer(app, listener)
    thread = threading.Thread(target=server.run, name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(_DRAIN_SECONDS)  # A client that is not reading is cut off by the exit.
