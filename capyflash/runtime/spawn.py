"""Child processes that neither re-run the user's script nor outlive it."""

import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

_starting = threading.Lock()


def spawn(target: Callable[..., None], *args: Any) -> BaseProcess:
    """Starts `target(*args)`, which must be importable. Stop the child with `kill`.

    The child ignores the signals that a terminal or a supervisor sends to the whole group, so
    that its parent decides how things end.
    """
    process = multiprocessing.get_context("spawn").Process(target=_child, args=(target, *args))
    with _starting:
        # Spawn imports the parent's main module in the child, unless it seems to have no file.
        main = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")
        try:
            process.start()
        finally:
            sys.modules["__main__"] = main
    # At exit multiprocessing would wait for a child that only waits for us to exit.
    multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]
    return process


def _child(target: Callable[..., None], *args: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, daemon=True).start()
    target(*args)


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
