"""Child processes that neither re-run the user's script nor outlive it."""

import ctypes
import functools
import multiprocessing
import multiprocessing.resource_tracker
import os
import pickle
import signal
import sys
import threading
import types
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any

_GROUP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15

_Orders = SimpleQueue[tuple[BaseProcess, Future[None]]]

_starting = threading.Lock()


def spawn(target: Callable[..., None], *args: Any, name: str = "capyflash-child") -> BaseProcess:
    """Starts `target(*args)`, which must be importable. Stop the child with `kill`.

    The child ignores the signals that a terminal or a supervisor sends to the whole group, so
    that its parent decides how things end. `ps` shows the first 15 characters of `name`.
    """
    # Pickled apart, so that the child is tied to us before it spends seconds on imports.
    arguments = (os.getpid(), name, pickle.dumps(target), *args)
    process = multiprocessing.get_context("spawn").Process(target=_child, args=arguments)
    started: Future[None] = Future()
    with _starting:
        _starter(os.getpid()).put((process, started))
        started.result()
    return process


@functools.cache
def _starter(pid: int) -> _Orders:
    """The kernel kills a child when the thread that started it ends, so this one never does."""
    orders: _Orders = SimpleQueue()

    def obey() -> None:
        while True:
            process, started = orders.get()
            try:
                _start(process)
                started.set_result(None)
            except Exception as error:
                started.set_exception(error)
            del process, started

    threading.Thread(target=obey, name="capyflash-spawn", daemon=True).start()
    return orders


def _start(process: BaseProcess) -> None:
    # The child inherits this mask. Starting the tracker clears it, so that comes first.
    multiprocessing.resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)
    # Spawn imports the parent's main module in the child, unless it seems to have no file.
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main
    # At exit multiprocessing would wait for a child that only waits for us to exit.
    multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]


def _child(parent: int, name: str, pickled_target: bytes, *args: Any) -> None:
    # The kernel's doing, since a child that is stopped or stuck cannot end itself.
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
    prctl(_PR_SET_NAME, name.encode())
    for number in _GROUP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _GROUP_SIGNALS)
    pickle.loads(pickled_target)(*args)
