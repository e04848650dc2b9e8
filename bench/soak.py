"""Thousands of mixed requests to one two-rank server, which must stay right and stay the same size.

    python -m bench.soak MODEL [--requests N] [--cache-files N] [server flags]

MODEL must have a vision tower, and answer "What is 3+4?" with "3+4 = 7." for numbers up to 30.
The server starts with a full disk cache. In every other stage it also gets more silent connections
than it has descriptors, and then more pictures than its queue has memory for.

Exits 1 on any 5xx or wrong answer, on a queue that passes its budget, on a disk cache that is not
written or not evicted, and on growth in the memory or descriptors of any of the server's processes.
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
from contextlib import closing, nullcontext
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from bench import pressure
from bench.server import Server, events, launched, wait_for
from capyflash.server.workers import SMALL_RESULTS_BUDGET

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
CLIENTS = 6
STAGES = 10
WARM_UP_STAGES = 4
"""Caches, stores and allocators fill during these. Both numbers are even, so that the two stages
that are compared are alike: the server trims its heap after a stage's pictures."""
ALLOWED_GROWTH_MIB = 8
ALLOWED_QUEUE_MIB = 1.25 * SMALL_RESULTS_BUDGET / 2**20
# Small enough to fill during the warm-up, so that eviction is soaked too.
FLAGS = ["--tp", 2, "--greedy", "--no-thinking", "--max-context", 2048, "--kv-capacity", 2048]
FLAGS += ["--host-kv-mib", 4, "--host-state-slots", 4, "--response-store-max-records", 32]
FLAGS += ["--vision", "--kv-lease-window", 448]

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
    long = "7" * 2100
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


def pictured(server: Server, rng: random.Random) -> None:
    body = pressure.picture_request((256, 256), rng.randrange(4)) | {"max_tokens": 2}
    if json.load(server.ask(CHAT, body))["usage"]["prompt_tokens"] < 64:
        raise WrongError("a picture of 64 tokens did not reach the prompt")


def cut_short(server: Server, rng: random.Random) -> None:
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\n{{"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head[: rng.randint(1, len(head))].encode())


def looked_up(server: Server, rng: random.Random) -> None:
    server.ask(rng.choice(["/health", "/metrics", "/props", "/slots", "/v1/models"])).read()


MIX = {answered: 62, pictured: 2, cancelled: 14, refused: 14, cut_short: 3, looked_up: 5}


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
    """Taken at rest."""
    busy = re.compile(rb"^llamacpp:requests_\w+ [1-9]", re.M)
    wait_for(lambda: not busy.search(server.ask("/metrics").read()))
    time.sleep(1)  # The last connections close, and the last snapshots are written.
    return {
        pid: Footprint(pressure.anonymous_mib(pid), len(os.listdir(f"/proc/{pid}/fd")))
        for pid in server.processes()
    }


def soak(server: Server, requests: int) -> list[str]:
    """Returns what went wrong."""
    started, counts, history, queue_mib = time.monotonic(), Counter[str](), [], []
    names = server.processes()
    with ThreadPoolExecutor(CLIENTS) as pool:
        for stage in range(STAGES):
            seeds = range(requests * stage // STAGES, requests * (stage + 1) // STAGES)
            strained = stage % 2 == 0
            with pressure.silent_connections(server) if strained else nullcontext():
                counts.update(pool.map(lambda seed: act(server, seed), seeds))
            if strained:
                queue_mib.append(pressure.queue_pictures(server))
            history.append(footprints(server))
            sizes = (f"{size.mib:7.1f} MiB {size.descriptors:3}" for size in history[-1].values())
            print(f"{seeds.stop:6}", *sizes, sep="  |", flush=True)
    print(f"in {time.monotonic() - started:.0f} s: {dict(counts)}")
    # The log also has the errors that only clients who had left would have seen.
    trouble = re.findall(r".*(?:  ERROR  |  5\d\d \w+$|Traceback).*", server.log.read_text(), re.M)
    print("queued pictures added", *(f"{mib:.0f}" for mib in queue_mib), "MiB to rank 0")
    if max(queue_mib) > ALLOWED_QUEUE_MIB:
        trouble.append("the queue passed its budget")
    if counts["failed"]:
        trouble.append(f"{counts['failed']} requests failed")
    if (health := json.load(server.ask("/health"))) != {"status": "ok"}:
        trouble.append(f"/health says {health}")
    warm, last = history[WARM_UP_STAGES - 1], history[-1]
    if set(warm) != set(last):
        trouble.append("a process was replaced")
    for pid in sorted(set(warm) & set(last)):
        mib, descriptors = (b - a for a, b in zip(warm[pid], last[pid], strict=True))
        growth = f"{names.get(pid)} ({pid}): {mib:+.1f} MiB, {descriptors:+} descriptors"
        print(f"since the warm-up, {growth}")
        if mib > ALLOWED_GROWTH_MIB or descriptors > 0:
            trouble.append(f"grew: {growth}")
    return trouble


def full_disk_cache(model: str, folder: Path, files: int, flags: list[object]) -> float:
    """Returns its size in GiB. A first server shows how its files are named, and their sizes."""
    with launched(model, folder, *flags, "--disk-cache-gib", 1) as server:
        server.wait_for_log("Serving")
        server.ask("/v1/completions", {"prompt": [100] * 33, "max_tokens": 1}).read()
    [cache] = (folder / "cache").iterdir()
    return pressure.fill_disk_cache(cache, files) / 2**30


def cache_trouble(before: set[Path], after: set[Path]) -> list[str]:
    written, evicted = len(after - before), len(before - after)
    print(f"disk cache: {len(before)} entries at the start, {written} written, {evicted} evicted")
    return [] if written and evicted >= written else ["the disk cache was not written, or grew"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--cache-files", type=int, default=90_000)
    options, extra_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = [*FLAGS, *extra_flags, "--disk-cache-dir", folder / "cache"]
        gib = full_disk_cache(options.model, folder, options.cache_files, flags)
        entries = set(folder.glob("cache/*/*.json"))
        shell = f"ulimit -n {pressure.DESCRIPTOR_LIMIT}"
        with launched(
            options.model, folder, *flags, "--disk-cache-gib", gib, shell=shell
        ) as server:
            server.wait_for_log("Serving")
            trouble = soak(server, options.requests)
        trouble += cache_trouble(entries, set(folder.glob("cache/*/*.json")))
    print(*trouble or ["no trouble"], sep="\n")
    sys.exit(bool(trouble))


if __name__ == "__main__":
    main()
