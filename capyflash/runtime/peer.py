"""Rank 1: its process, and the control channel to it."""

import multiprocessing.connection
import os
import threading
import traceback
from collections.abc import Callable

import msgspec
import torch
import zmq

from capyflash import errors
from capyflash.runtime import messages as m
from capyflash.runtime.assembly import open_model
from capyflash.runtime.settings import Settings
from capyflash.runtime.spawn import spawn
from capyflash.runtime.worker import Worker

_LAST_WORDS_MS = 200
_KINDS = {kind.__name__: kind for kind in (errors.ModelError, errors.SettingsError)}


class Peer:
    """Rank 0's handle on rank 1. `on_death` runs on a thread of its own."""

    def __init__(
        self,
        settings: Settings,
        devices: list[torch.device],
        address: str,
        on_death: Callable[[], None],
    ):
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PAIR)
        self._socket.linger, self._socket.sndhwm, self._socket.reconnect_ivl = 0, 0, 20
        # The side that connects may send before the other exists, and never blocks.
        self._socket.connect(address)
        self._encoder = msgspec.msgpack.Encoder()
        names = [str(device) for device in devices]
        self._process = spawn(serve, msgspec.msgpack.encode(settings), names, address)
        self.dead = False
        self._watcher = threading.Thread(target=self._watch, args=(on_death,), daemon=True)
        self._watcher.start()

    def send(self, message: m.Step | m.Query) -> None:
        self._socket.send(self._encoder.encode(message))

    def receive(self) -> m.Reply:
        """Waits for the answer to a query, or raises what rank 1 died of."""
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._process.sentinel, zmq.POLLIN)
        poller.poll()
        if not self._socket.poll(_LAST_WORDS_MS):
            raise errors.EngineError("rank 1 died; see the system log for a kill or a crash")
        reply: m.Reply = msgspec.msgpack.decode(self._socket.recv(), type=m.Reply)
        if isinstance(reply, m.Failed):
            if reply.kind in _KINDS:
                raise _KINDS[reply.kind](reply.reason)
            raise errors.EngineError(f"rank 1 failed: {reply.reason}")
        return reply

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._watcher.join()
        self._process.join()
        self._process.close()
        self._socket.close()
        self._context.term()

    def _watch(self, on_death: Callable[[], None]) -> None:
        multiprocessing.connection.wait([self._process.sentinel])
        self.dead = True
        on_death()


def serve(encoded_settings: bytes, device_names: list[str], address: str) -> None:
    """Rank 1's main. It blocks in `recv` when idle, and ends only by failing or being killed."""
    context = zmq.Context()
    socket = context.socket(zmq.PAIR)
    socket.linger = _LAST_WORDS_MS
    socket.bind(address)
    decoder = msgspec.msgpack.Decoder(m.Step | m.Query)
    try:
        message = decoder.decode(socket.recv())
        settings = msgspec.msgpack.decode(encoded_settings, type=Settings)
        checkpoint, _ = open_model(settings)
        worker = Worker(checkpoint, settings, 1, [torch.device(name) for name in device_names])
        with worker.device.bound():
            while True:
                if isinstance(message, m.Query):
                    socket.send(msgspec.msgpack.encode(worker.answer(message)))
                else:
                    worker.runner.run(message)
                    worker.finish()
                message = decoder.decode(socket.recv())
    except Exception as error:
        if not isinstance(error, errors.CapyflashError):
            traceback.print_exc()
        reason = str(error).partition("\n")[0]
        socket.send(msgspec.msgpack.encode(m.Failed(type(error).__name__, reason)))
        socket.close()
        context.term()
        os._exit(1)
