"""Child processes that run none of the user's files and do not outlive their parent.

`multiprocessing` would re-run the user's script in them, import from the working directory, and
fail once that directory has been deleted.
"""

import functools
import io
import multiprocessing.connection
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from capyflash.ranks import child

_INSTALL_FOLDER = str(Path(__file__).parents[2])

_Popen = subprocess.Popen[bytes]
_Orders = SimpleQueue[tuple[Callable[[], _Popen], Future[_Popen]]]


class Child:
    """A running process, with the members of `multiprocessing.Process` that we use."""

    def __init__(self, process: _Popen, sentinel: int) -> None:
        self._process = process
        self.pid = process.pid
        self.sentinel = sentinel
        """A descriptor that becomes readable when the process ends."""
        self.close = weakref.finalize(self, os.close, sentinel)
        self.close.atexit = False  # Other exit handlers may still be waiting on it.

    @property
    def exitcode(self) -> int | None:
        return self._process.poll()

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)

    def kill(self) -> None:
        self._process.kill()

    def end(self, seconds: float) -> None:
        """Kills the process, unless it exits by itself in that time.

        Where processes share a card, killing one in a kernel can fault the others.
        """
        multiprocessing.connection.wait([self.sentinel], seconds)
        self.kill()


def spawn(target: Callable[..., None], *args: Any, name: str = "capyflash-child") -> Child:
    """Starts `target(*args)`, which must be importable. Stop the child with `kill`.

    Sockets, pipe connections and raw files among the arguments are shared. The child starts in `/`,
    so paths must be absolute. It ignores the signals that a terminal or a supervisor sends to the
    whole group, so that its parent decides how things end. `ps` shows 15 characters of `name`.
    """
    pickler = _SharingPickler(call := io.BytesIO())
    pickler.dump((target, args))
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # -P keeps the script's own folder off the import path.
    command = [sys.executable, *flags, "-P", child.__file__, name, str(os.getpid())]
    sentinel, held_by_child = os.pipe()
    descriptors = [held_by_child, *pickler.descriptors]

    def start() -> _Popen:
        return subprocess.Popen(command, stdin=subprocess.PIPE, cwd="/", pass_fds=descriptors)

    started: Future[_Popen] = Future()
    try:
        _starter(os.getpid()).put((start, started))
        process = started.result()
    except BaseException:
        os.close(sentinel)
        raise
    finally:
        os.close(held_by_child)
    assert process.stdin is not None
    with suppress(BrokenPipeError), process.stdin:  # An early death shows in the exit code.
        process.stdin.write(pickle.dumps(_import_path()) + call.getvalue())
    return Child(process, sentinel)


class _SharingPickler(pickle.Pickler):
    """Pickles what has a descriptor as that descriptor's number, which the child inherits."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.descriptors: list[int] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, socket.socket | Connection | io.FileIO):
            return NotImplemented
        self.descriptors.append(descriptor := value.fileno())
        if isinstance(value, Connection):
            return Connection, (descriptor, value.readable, value.writable)
        if isinstance(value, io.FileIO):
            return io.FileIO, (descriptor, value.mode)
        return socket.socket, (value.family, value.type, value.proto, descriptor)


def _import_path() -> tuple[list[str], set[str]]:
    """Our `sys.path`, and the entries that are only the user's working or script folder."""
    try:
        entries, user_folders = [os.path.abspath(entry) for entry in sys.path], {os.getcwd()}
    except FileNotFoundError:  # The working directory has been deleted.
        entries, user_folders = [entry for entry in sys.path if os.path.isabs(entry)], set()
    if os.path.isabs(script := getattr(sys.modules["__main__"], "__file__", None) or ""):
        user_folders.add(os.path.dirname(os.path.realpath(script)))
    return [*entries, _INSTALL_FOLDER], user_folders - {_INSTALL_FOLDER}


@functools.cache
def _starter(pid: int) -> _Orders:
    """The kernel kills a child when the thread that started it ends, so this thread never does.

    It is cached by `pid` because a fork copies no threads.
    """
    orders: _Orders = SimpleQueue()

    def start_children() -> None:
        # Children inherit this mask, which protects them until they have set their own handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, child.GROUP_SIGNALS)
        while True:
            start, started = orders.get()
            try:
                started.set_result(start())
            except Exception as error:
                started.set_exception(error)
            del start, started

    threading.Thread(target=start_children, name="capyflash-spawn", daemon=True).start()
    return orders
