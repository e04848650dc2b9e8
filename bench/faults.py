"""How soon a server ends when a rank is killed or frozen, or when it is told to stop.

    python -m bench.faults MODEL [server flags]

Starts a two-rank server for each fault and each phase. The model's context must allow
16,384 tokens.
"""

import argparse
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from itertools import product
from pathlib import Path
from typing import Any

from bench.server import PATIENCE_SECONDS, Server, events, launched, wait_for

PHASES = ("loading", "idle", "prefill", "decode")
FAULTS = {
    "kill rank 1": (1, signal.SIGKILL),
    "freeze rank 1": (1, signal.SIGSTOP),
    "kill rank 0": (0, signal.SIGKILL),
    "freeze rank 0": (0, signal.SIGSTOP),
    "SIGTERM": (0, signal.SIGTERM),
}
FLAGS = ("--tp", 2, "--max-context", 16384)
ENDLESS = {"prompt": "Once upon a time", "temperature": 0, "ignore_eos": True, "stream": True}
_LONG = ENDLESS | {"prompt": [100] * 16000, "return_progress": True}


@dataclass
class Aftermath:
    exit_code: int = 0
    seconds: float = 0.0
    """From the fault until the last process had gone."""
    text: str = ""
    error: dict[str, Any] | None = None
    """How the open request ended, unless its connection was cut."""
    log: str = ""
    files: list[str] = field(default_factory=list)
    """Left in the temporary folder."""


def trial(model: str | Path, fault: str, phase: str, *flags: object) -> Aftermath:
    """Raises `TimeoutError` if any process stays."""
    (rank, number), after = FAULTS[fault], Aftermath()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"TMPDIR": scratch}
        with launched(model, Path(folder), *FLAGS, *flags, env=env) as server:
            stream = _reach(server, phase, after)
            struck = time.monotonic()
            os.kill(server.rank(rank), number)
            with suppress(HTTPException, ConnectionError):
                for event in stream:
                    _note(event, after)
            after.exit_code = server.process.wait(PATIENCE_SECONDS)
            wait_for(lambda: not server.processes())
            after.seconds = time.monotonic() - struck
            after.log = server.log.read_text()
        after.files = [path.name for path in Path(scratch).glob("capyflash*")]
    return after


def _reach(server: Server, phase: str, after: Aftermath) -> Iterator[dict[str, Any]]:
    """Returns the rest of the open request's events."""
    if phase == "loading":
        wait_for(lambda: server.rank(1) or server.process.poll() is not None)
        return iter(())
    server.wait_for_log("Serving")
    if phase == "idle":
        return iter(())
    stream = events(server.ask("/v1/completions", _LONG if phase == "prefill" else ENDLESS))
    for event in stream:
        _note(event, after)
        if len(after.text) >= 16 or event.get("prompt_progress", {}).get("processed"):
            return stream
    raise RuntimeError(f"the request ended before its {phase}: {after.error}")


def _note(event: dict[str, Any], after: Aftermath) -> None:
    after.error = event.get("error")
    after.text += "".join(choice["text"] for choice in event.get("choices", ()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model")
    options, flags = parser.parse_known_args()
    for fault, phase in product(FAULTS, PHASES):
        after = trial(options.model, fault, phase, *flags)
        ending = f"exit {after.exit_code:>2} after {after.seconds:5.2f} s"
        told = after.error["message"] if after.error else ""
        print(f"{fault:<14}{phase:<8}{ending}  {told}", *after.files, flush=True)


if __name__ == "__main__":
    main()
