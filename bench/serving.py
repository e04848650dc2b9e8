"""Decode speed as a streaming HTTP client sees it.

    python -m bench.serving MODEL [server flags]

Starts one server on loopback and times a reply alone, the same reply while very large
count_tokens requests arrive, and one reply against eight at once. The model's context must allow
8,704 tokens. Compare the first figure with

    capyflash bench MODEL [engine flags] --prompt-tokens 7680 --new-tokens 512
"""

import argparse
import json
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from bench.server import Server, events, launched

STREAMS = 8
COUNTERS = 2
SENTENCE = "the quick brown fox jumps over a lazy dog and then runs to the river"

Arrivals = list[tuple[float, int]]
"""When each chunk came, and the tokens output by then."""


def request(text: str, **fields: Any) -> bytes:
    return json.dumps({"messages": [{"role": "user", "content": text}], **fields}).encode()


def count(server: Server, body: bytes) -> int:
    return json.load(server.ask("/v1/messages/count_tokens", body))["input_tokens"]


def text_of(server: Server, tokens: int, opening: str) -> str:
    """A message whose prompt has about that many tokens. Openings differ so that none is cached."""

    def text(words: int) -> str:
        return " ".join([opening, *islice(cycle(SENTENCE.split()), words)])

    sample = 50 * len(SENTENCE.split())
    fixed, with_sample = (count(server, request(text(words))) for words in (0, sample))
    return text(max(0, (tokens - fixed) * sample // (with_sample - fixed)))


def stream(server: Server, text: str, new_tokens: int) -> Arrivals:
    fields = {"stream": True, "ignore_eos": True, "timings_per_token": True, "temperature": 0}
    arrivals = []
    body = request(text, max_tokens=new_tokens, **fields)
    for chunk in events(server.ask("/v1/chat/completions", body)):
        if "error" in chunk:
            raise RuntimeError(chunk["error"]["message"])
        if tokens := chunk["timings"]["predicted_n"]:
            arrivals.append((time.perf_counter(), tokens))
    return arrivals


def rate(replies: list[Arrivals]) -> float:
    """Tokens a second, all replies together, during the time in which all of them ran."""
    start, end = max(reply[0][0] for reply in replies), min(reply[-1][0] for reply in replies)
    windows = [[arrival for arrival in reply if start <= arrival[0] <= end] for reply in replies]
    if min(map(len, windows)) < 2:
        raise RuntimeError("the replies never all ran at once; raise --new-tokens")
    return sum((w[-1][1] - w[0][1]) / (w[-1][0] - w[0][0]) for w in windows)


@contextmanager
def counting(server: Server, body: bytes) -> Iterator[list[int]]:
    """Keeps count_tokens requests arriving back to back, and collects their answers."""
    done, counts = threading.Event(), []

    def ask() -> None:
        while not done.is_set():
            counts.append(count(server, body))

    with ThreadPoolExecutor(COUNTERS) as pool:
        askers = [pool.submit(ask) for _ in range(COUNTERS)]
        try:
            yield counts
        finally:
            done.set()
        for asker in askers:
            asker.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--prompt-tokens", type=int, default=7680)
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--counted-tokens", type=int, default=200_000)
    options, flags = parser.parse_known_args()
    new = options.new_tokens
    context = max(options.prompt_tokens, 512) + new + 512
    sizing = ["--max-context", context, "--kv-capacity", context + STREAMS * (1024 + new)]
    sizing += ["--max-concurrency", STREAMS]

    with (
        tempfile.TemporaryDirectory() as folder,
        launched(options.model, Path(folder), *sizing, *flags) as server,
    ):
        server.wait_for_log("Serving")
        long = [text_of(server, options.prompt_tokens, f"Long {i}:") for i in range(2)]
        short = [text_of(server, 512, f"Short {i}:") for i in range(STREAMS + 2)]
        huge = request(text_of(server, options.counted_tokens, "Huge:"))
        with ThreadPoolExecutor(STREAMS) as pool:
            stream(server, short.pop(), 16)

            alone = rate([stream(server, long[0], new)])
            size = count(server, request(long[0]))
            print(f"streamed alone, {size:,}-token prompt: {alone:.1f} tok/s", flush=True)

            with counting(server, huge) as counts:
                busy = rate([stream(server, long[1], new)])
            load = f"{len(counts)} count_tokens requests of {counts[0]:,} tokens"
            print(f"beside {load}: {busy:.1f} tok/s, {busy / alone:.1%} of that", flush=True)

            one = rate([stream(server, short.pop(), new)])
            print(f"one reply, 512-token prompt: {one:.1f} tok/s", flush=True)

            together = rate(list(pool.map(lambda text: stream(server, text, new), short)))
            print(f"{STREAMS} at once: {together:.1f} tok/s, {together / one:.2f} times that")


if __name__ == "__main__":
    main()
