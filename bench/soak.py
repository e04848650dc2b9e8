"""Thousands of mixed requests to one two-rank server, which must stay right and stay the same size.

    python -m bench.soak MODEL [--requests N] [server flags]

MODEL must answer "What is 3+4?" with "3+4 = 7." for numbers up to 30. Exits 1 on any 5xx, any
wrong answer, or growth in the memory or descriptors of any of the server's processes.
"""

import argparse
import json
import os
import random
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from bench.server import Server, events, launched, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
CLIENTS = 6
STAGES = 10
WARM_UP_STAGES = 3
"""Caches, stores and allocators fill during these."""
ALLOWED_GROWTH_MIB = 8
# Small enough to fill during the warm-up, so that eviction is soaked too.
FLAGS = ["--tp", 2, "--greedy", "--no-thinking", "--max-context", 512, "--kv-capacity", 2048]
FLAGS += ["--host-kv-mib", 4, "--host-state-slots", 4, "--response-store-max-records", 32]

Json = dict[str, Any]


class WrongError(Exception):
    pass


class Footprint(NamedTuple):
    mib: float
    descriptors: int


def question(rng: random.Random) -> tuple[str, str]:
    a, b, sign = rng.randint(0, 30), rng.randint(0, 30), rng.choice("+*")
    return f"What is {a}{sign}{b}?", f"{a}{sign}{b} = {a + b if sign == '+' else a * b}."


def request(server: Server, rng: random.Random, **fields: Any) -> tuple[str, Json, str]:
    """A route, a body with up to two earlier turns, and the right answer."""
    path, messages = rng.choice([CHAT, COMPLETIONS, RESPONSES, MESSAGES]), []
    for _ in range(rng.choice([1, 1, 2, 3])):
        asked, right = question(rng)
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": right}]
    body: Json = {"input" if path == RESPONSES else "messages": messages[:-1]}
    if path == COMPLETIONS:
        body = json.load(server.ask("/apply-template", body))
    return path, body | {"stream": rng.random() < 0.5} | fields, right


def whole_text(path: str, reply: Json) -> str:
    if path == MESSAGES:
        return reply["content"][0]["text"]
    if path == RESPONSES:
        return reply["output"][0]["content"][0]["text"]
    [choice] = reply["choices"]
    return choice["text"] if path == COMPLETIONS else choice["message"]["content"]


def streamed_text(path: str, event: Json) -> str:
    if "error" in event or event.get("type") == "response.failed":
        raise WrongError(f"{path} failed in mid-stream: {event}")
    if path == MESSAGES:
        return event.get("delta", {}).get("text", "")
    if path == RESPONSES:
        return event["delta"] if event["type"] == "response.output_text.delta" else ""
    pieces = (c.get("text") or c.get("delta", {}).get("content") for c in event["choices"])
    return "".join(filter(None, pieces))


def answered(server: Server, rng: random.Random) -> None:
    path, body, right = request(server, rng)
    with server.ask(path, body) as response:
        if body["stream"]:
            text = "".join(streamed_text(path, event) for event in events(response))
        else:
            text = whole_text(path, json.load(response))
    if text != right:
        raise WrongError(f"{path} said {text!r}, not {right!r}, to {body}")


def cancelled(server: Server, rng: random.Random) -> None:
    """Leaves at any moment before the first token, or right after it."""
    path, body, right = request(server, rng, ignore_eos=True)
    if not body["stream"]:
        with closing(server.send(path, body)):
            time.sleep(rng.random() / 10)
        return
    with server.ask(path, body) as response:
        first = next(filter(None, (streamed_text(path, event) for event in events(response))))
    if not right.startswith(first):
        raise WrongError(f"{path} began {right!r} with {first!r}")


def refused(server: Server, rng: random.Random) -> None:
    path, body, _ = request(server, rng, stream=False)
    good = json.dumps(body).encode()
    long = "7" * 600
    bad = rng.choice(
        [
            b"",
            good[: rng.randrange(len(good))],
            b"\x00" + rng.randbytes(rng.randrange(2000)),
            b"[" * 5000,
            body | {"temperature": "warm"},
            body | {"structured_outputs": {"regex": "("}},
            {"messages": 7, "input": 7, "prompt": {}},
            {"messages": [{"role": "user", "content": long}], "input": long, "prompt": long},
        ]
    )
    with server.send(path, bad).getresponse() as response:
        if response.status != 400 or "error" not in json.load(response):
            raise WrongError(f"{path} answered {response.status} to {bad!r:.200}")


def cut_short(server: Server, rng: random.Random) -> None:
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\n{{"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head[: rng.randint(1, len(head))].encode())


def looked_up(server: Server, rng: random.Random) -> None:
    server.ask(rng.choice(["/health", "/metrics", "/props", "/slots", "/v1/models"])).read()


MIX = {answered: 64, cancelled: 14, refused: 14, cut_short: 3, looked_up: 5}


def act(server: Server, seed: int) -> str:
    rng = random.Random(seed)
    [action] = rng.choices(list(MIX), list(MIX.values()))
    try:
        action(server, rng)
    except (WrongError, RuntimeError, OSError, HTTPException) as error:
        print(f"request {seed}: {error}", flush=True)
        return "failed"
    return action.__name__


def footprints(server: Server) -> dict[int, Footprint]:
    """Taken at rest. Only anonymous memory counts, since the kernel may drop a file's pages."""
    busy = re.compile(rb"^llamacpp:requests_\w+ [1-9]", re.M)
    wait_for(lambda: not busy.search(server.ask("/metrics").read()))
    time.sleep(0.5)  # for the last connections to close
    sizes = {}
    for pid in server.processes():
        kib = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        sizes[pid] = Footprint(sum(map(int, kib)) / 1024, len(os.listdir(f"/proc/{pid}/fd")))
    return sizes


def soak(server: Server, requests: int) -> bool:
    started, counts, history = time.monotonic(), Counter[str](), []
    names = server.processes()
    with ThreadPoolExecutor(CLIENTS) as pool:
        for stage in range(STAGES):
            seeds = range(requests * stage // STAGES, requests * (stage + 1) // STAGES)
            counts.update(pool.map(lambda seed: act(server, seed), seeds))
            history.append(footprints(server))
            sizes = (f"{size.mib:7.1f} MiB {size.descriptors:3}" for size in history[-1].values())
            print(f"{seeds.stop:6}", *sizes, sep="  |", flush=True)
    print(f"in {time.monotonic() - started:.0f} s: {dict(counts)}")
    # The log also has the errors that only clients who had left would have seen.
    trouble = re.findall(r".*(?:  ERROR  |  5\d\d \w+$|Traceback).*", server.log.read_text(), re.M)
    warm, last = history[WARM_UP_STAGES - 1], history[-1]
    if set(warm) != set(last):
        trouble.append("a process was replaced")
    for pid in sorted(set(warm) & set(last)):
        mib, descriptors = (b - a for a, b in zip(warm[pid], last[pid], strict=True))
        growth = f"{names.get(pid)} ({pid}): {mib:+.1f} MiB, {descriptors:+} descriptors"
        print(f"since the warm-up, {growth}")
        if mib > ALLOWED_GROWTH_MIB or descriptors > 0:
            trouble.append(f"grew: {growth}")
    print(*trouble or ["no trouble in the log, and no growth"], sep="\n")
    return not (trouble or counts["failed"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=5000)
    options, flags = parser.parse_known_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        launched(options.model, Path(folder), *FLAGS, *flags) as server,
    ):
        server.wait_for_log("Serving")
        passed = soak(server, options.requests)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
