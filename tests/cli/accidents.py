"""Checks that go wrong. A child process imports them, so this file loads no torch."""

import os
import signal
import threading

from capyflash.doctor.finding import Verdict


def pid():
    print("a library's chatter", flush=True)
    return Verdict("ok", str(os.getpid()))


def raises():
    raise ValueError("the first line\nand more")


def crashes():
    os.kill(os.getpid(), signal.SIGKILL)


def hangs():
    threading.Event().wait()
