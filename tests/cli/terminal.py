"""Runs the command on a real pseudo-terminal."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "capyflash"]
# Tests talk only to their own servers, never through a proxy.
ENVIRONMENT = {name: value for name, value in os.environ.items() if "PROXY" not in name.upper()}
ENVIRONMENT |= {"TERM": "xterm", "LC_ALL": "C.UTF-8", "INPUTRC": os.devnull, "NO_COLOR": ""}

CTRL_A, CTRL_C, CTRL_D, UP = "\x01", "\x03", "\x04", "\x1b[A"
_PATIENCE_SECONDS = 120
_SEQUENCE = re.compile(r"\x1b(\[[0-9;?]*[A-Za-z@]|[=>])|\r")


class Terminal:
    def __init__(self, process, screen):
        self.process, self._screen = process, screen
        self._received, self._matched = b"", 0

    @property
    def raw(self):
        return self._received.decode(errors="ignore")

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def enter(self, keys):
        self.expect(">>> ")
        self.type(keys + "\r")

    def expect(self, pattern):
        """Searches what has been shown since the last match, without its escape sequences."""
        while True:
            text = _SEQUENCE.sub("", self.raw)
            if match := re.compile(pattern).search(text, self._matched):
                self._matched = match.end()
                return match
            data = b""
            if select.select([self._screen], [], [], _PATIENCE_SECONDS)[0]:
                with suppress(OSError):  # The command has ended.
                    data = os.read(self._screen, 2**16)
            assert data, f"{pattern!r} did not follow in:\n{text[self._matched :]}"
            self._received += data


@contextmanager
def on_terminal(*arguments):
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 100))
    # `setsid --ctty` makes it the command's own terminal, so that Ctrl-C sends a real signal.
    command = ["setsid", "--ctty", *COMMAND, *map(str, arguments)]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    with subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, **streams) as process:
        os.close(device)
        try:
            yield Terminal(process, screen)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            os.close(screen)
