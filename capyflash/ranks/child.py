"""The script that every child process starts with. `spawn.py` sends its orders through stdin.

It imports only the standard library until the parent's import path has arrived.
"""

import ctypes
import os
import pickle
import signal
import sys

GROUP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


def _main(name: str, parent_pid: str) -> None:
    # The kernel ends the child with its parent, since one that is stopped or stuck could not.
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(parent_pid):
        os._exit(1)
    prctl(_PR_SET_NAME, name.encode())
    for number in GROUP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)

    import_path, user_folders = pickle.load(sys.stdin.buffer)
    # A user's folder stays only where Python lists it anyway, as when PYTHONPATH names it.
    sys.path[:] = [entry for entry in import_path if entry in sys.path or entry not in user_folders]
    from capyflash.runtime.streams import open_missing_streams, unblock_stderr

    open_missing_streams()
    unblock_stderr()
    target, args = pickle.load(sys.stdin.buffer)
    target(*args)


if __name__ == "__main__":
    _main(*sys.argv[1:])
