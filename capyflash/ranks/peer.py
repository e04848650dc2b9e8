"""Rank 1 as rank 0 sees it: a process, a control channel and a heartbeat."""

import secrets
import socket
import threading
from collections.abc import Callable

import msgspec
import torch
import zmq

from capyflash import errors
from capyflash.device.host_memory import memory_file
from capyflash.ranks.follower import FAILURE_REPORT_MS, follow
from capyflash.ranks.heartbeat import Heartbeat, Stall
from capyflash.ranks.shortcut import Shortcut
from capyflash.ranks.spawn import spawn
from capyflash.runtime import messages as m
from capyflash.runtime.paths import with_absolute_paths
from capyflash.runtime.settings import Settings

PROCESS_NAME = "capyflash-rank1"
_LEAVING_SECONDS = 1.0
_ERRORS = {kind.__name__: kind for kind in (errors.ModelError, errors.SettingsError)}


class Peer:
    """After a stall rank 1 is killed, so both end in `on_death`, which has its own thread."""

    def __init__(
        self, settings: Settings, devices: list[torch.device], on_death: Callable[[], None]
    ):
        # An abstract address has no file that a kill could leave behind.
        address = f"ipc://@capyflash-{secrets.token_hex(16)}"
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PAIR)
        self._socket.linger, self._socket.sndhwm, self._socket.reconnect_ivl = 0, 0, 20
        # The side that connects may send before the other exists, and never blocks.
        self._socket.connect(address)
        self._encoder = msgspec.msgpack.Encoder()
        self._heartbeat_socket, theirs = socket.socketpair()
        with theirs, memory_file() as shared:
            self._shortcut = Shortcut(shared)
            encoded = msgspec.msgpack.encode(with_absolute_paths(settings))
            setup = (encoded, list(map(str, devices)), address, shared, theirs)
            self._process = spawn(follow, *setup, name=PROCESS_NAME)
        self.pid = self._process.pid
        self._leaving_seconds = _LEAVING_SECONDS if devices[1].type == "cuda" else 0
        self._timeout = settings.stall_timeout_seconds
        self.heartbeat = Heartbeat(self._heartbeat_socket, self.pid, self._timeout)
        self.dead = threading.Event()
        self._stall: Stall | None = None
        self._watcher = threading.Thread(target=self._watch, args=(on_death,), daemon=True)
        self._watcher.start()

    def send(self, message: m.Step | m.Query | m.Leave) -> None:
        if not self.dead.is_set():  # After that, any process could bind its address.
            encoded = self._encoder.encode(message)
            self._shortcut.post(encoded)
            self._socket.send(encoded)

    def receive(self) -> m.Reply:
        """Waits for the answer to a query, or raises what rank 1 died of."""
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._process.sentinel, zmq.POLLIN)
        poller.poll()
        if not self._socket.poll(FAILURE_REPORT_MS):
            raise errors.EngineError(self._cause_of_death())
        reply: m.Reply = msgspec.msgpack.decode(self._socket.recv(), type=m.Reply)
        if isinstance(reply, m.Failed):
            if reply.kind in _ERRORS:
                raise _ERRORS[reply.kind](reply.reason)
            raise errors.EngineError(f"rank 1 failed: {reply.reason}")
        return reply

    def kill(self) -> None:
        self._process.kill()

    def end(self) -> None:
        """Kills rank 1, unless it exits by itself in a moment. Any thread may call it."""
        self.dead.wait(self._leaving_seconds)
        self.kill()

    def close(self) -> None:
        self.send(m.Leave())
        self.end()
        self._watcher.join()
        self._process.join()
        self._process.close()
        self._heartbeat_socket.close()
        self._shortcut.close()
        self._socket.close()
        self._context.term()

    def _watch(self, on_death: Callable[[], None]) -> None:
        self._stall = self.heartbeat.watch(self._process.sentinel)
        self.kill()
        self.dead.set()
        on_death()

    def _cause_of_death(self) -> str:
        self._process.join()
        stall = self._stall or self._process.exitcode
        limit = f"{self._timeout:g} s (--stall-timeout-seconds)"
        if stall == Stall.SILENCE:
            silent = 1 if self._stall else 0
            return f"rank {silent} was silent for {limit}; see whether something stopped it"
        if stall == Stall.HANG:
            return f"the GPUs hung for over {limit}; run capyflash doctor"
        return "rank 1 died; see the system log for a kill or a crash"
