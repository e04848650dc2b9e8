"""The real server on loopback, in a session of its own, so that all its processes can be found."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

ROOT = Path(__file__).parents[1]
PATIENCE_SECONDS = 240


def wait_for(condition: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing happened for {PATIENCE_SECONDS} s")
        time.sleep(0.02)
    return result


def importing_from(folder: Path, env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """An environment whose Python also looks in `folder`, after those that it was given."""
    paths = (env.get("PYTHONPATH"), str(folder))
    return {**env, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def events(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: Path):
        self.process, self.log = process, log
        self.port = 0

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        def found() -> re.Match[str] | None:
            ended, text = self.process.poll() is not None, self.log.read_text()
            if not (match := re.search(pattern, text)) and ended:
                raise RuntimeError(f"the server has ended:\n{text}")
            return match

        return wait_for(found)

    def processes(self) -> dict[int, str]:
        """The name of each that lives, even after the server has gone."""
        names = {}
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError, ValueError):
                name, _, rest = Path("/proc", pid, "stat").read_text().rpartition(")")
                state, _, _, session, *_ = rest.split()
                if int(session) == self.process.pid and state not in "ZX":
                    names[int(pid)] = name.partition("(")[2]
        return names

    def rank(self, number: int) -> int | None:
        if number == 0:
            return self.process.pid
        return next((p for p, name in self.processes().items() if name == "capyflash-rank1"), None)

    def send(self, path: str, body: bytes | Mapping[str, Any] | None = None) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        data = json.dumps(body).encode() if isinstance(body, Mapping) else body
        connection.request("GET" if body is None else "POST", path, data, {"Connection": "close"})
        return connection

    def ask(self, path: str, body: bytes | Mapping[str, Any] | None = None) -> HTTPResponse:
        response = self.send(path, body).getresponse()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {response.read().decode()}")
        return response


@contextmanager
def launched(
    model: str | Path,
    folder: Path,
    *flags: object,
    env: Mapping[str, str] | None = None,
    shell: str = "",
) -> Iterator[Server]:
    """Yields once the port is open. The log goes into `folder`.

    `shell` is run first, by the shell that then becomes the server; it can `cd` or set limits.
    """
    log = folder / "server.log"
    command = [sys.executable, "-m", "capyflash", "serve", model, "--port", 0, *flags]
    if shell:
        command = ["bash", "-ec", f'{shell}; exec "$@"', "bash", *command]
    with log.open("w") as stderr:
        process = subprocess.Popen(
            list(map(str, command)),
            stderr=stderr,
            env=importing_from(ROOT, env or os.environ),
            start_new_session=True,
        )
    server = Server(process, log)
    try:
        server.port = int(server.wait_for_log(r"Listening on http://\S+:(\d+) ")[1])
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        for pid in server.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()
