"""Decode speed as a streaming HTTP client sees it.

    python bench/serving.py MODEL [server flags]

Starts one server on loopback and times a reply alone, the same reply while very large
count_tokens requests arrive, and one reply against eight at once. The model's context must allow
8,704 tokens. Compare the first figure with

    capyflash bench MODEL [engine flags] --prompt-tokens 7680 --new-tokens 512
"""

import argparse
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPResponse
from itertools import cycle, islice
from typing import Any

STREAMS = 8
COUNTERS = 2
SENTENCE = "the quick brown fox jumps over a lazy dog and then runs to the river"

Arrivals = list[tuple[float, int]]
"""When each chunk came, and the tokens output by then."""


@contextmanager
def server(model: str, flags: list[str]) -> Iterator[int]:
    command = [sys.executable, "-m", "capyflash", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if ready := re.search(r"Serving .* on http://\S+:(\d+),", line):
                    break
            else:
                sys.exit("the server did not start")
            threading.Thread(target=show_trouble, args=(process.stderr,), daemon=True).start()
            yield int(ready[1])
        finally:
            process.terminate()
            process.wait()


def show_trouble(log: Iterator[str]) -> None:
    sys.stderr.writelines(line for line in log if "  INFO  " not in line)


def post(port: int, path: str, body: bytes) -> HTTPResponse:
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", path, body, {"Connection": "close"})
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"{path} answered {response.status}: {response.read().decode()}")
    return response


def request(text: str, **fields: Any) -> bytes:
    return json.dumps({"messages": [{"role": "user", "content": text}], **fields}).encode()


def count(port: int, body: bytes) -> int:
    return json.load(post(port, "/v1/messages/count_tokens", body))["input_tokens"]


def text_of(port: int, tokens: int, opening: str) -> str:
    """A message whose prompt has about that many tokens. Openings differ so that none is cached."""

    def text(words: int) -> str:
        return " ".join([opening, *islice(cycle(SENTENCE.split()), words)])

    sample = 50 * len(SENTENCE.split())
    fixed, with_sample = (count(port, request(text(words))) for words in (0, sample))
    return text(max(0, (tokens - fixed) * sample // (with_sample - fixed)))


def stream(port: int, text: str, new_tokens: int) -> Arrivals:
    fields = {"stream": True, "ignore_eos": True, "timings_per_token": True, "temperature": 0}
    arrivals = []
    for line in post(port, "/v1/chat/completions", request(text, max_tokens=new_tokens, **fields)):
        if line.startswith(b"data: {"):
            chunk = json.loads(line.removeprefix(b"data: "))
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
def counting(port: int, body: bytes) -> Iterator[list[int]]:
    """Keeps count_tokens requests arriving back to back, and collects their answers."""
    done, counts = threading.Event(), []

    def ask() -> None:
        while not done.is_set():
            counts.append(count(port, body))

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

    with server(
        options.model, [*map(str, sizing), "--max-concurrency", str(STREAMS), *flags]
    ) as port:
        long = [text_of(port, options.prompt_tokens, f"Long {i}:") for i in range(2)]
        short = [text_of(port, 512, f"Short {i}:") for i in range(STREAMS + 2)]
        huge = request(text_of(port, options.counted_tokens, "Huge:"))
        with ThreadPoolExecutor(STREAMS) as pool:
            stream(port, short.pop(), 16)

            alone = rate([stream(port, long[0], new)])
            size = count(port, request(long[0]))
            print(f"streamed alone, {size:,}-token prompt: {alone:.1f} tok/s", flush=True)

            with counting(port, huge) as counts:
                busy = rate([stream(port, long[1], new)])
            load = f"{len(counts)} count_tokens requests of {counts[0]:,} tokens"
            print(f"beside {load}: {busy:.1f} tok/s, {busy / alone:.1%} of that", flush=True)

            one = rate([stream(port, short.pop(), new)])
            print(f"one reply, 512-token prompt: {one:.1f} tok/s", flush=True)

            together = rate(list(pool.map(lambda text: stream(port, text, new), short)))
            print(f"{STREAMS} at once: {together:.1f} tok/s, {together / one:.2f} times that")


if __name__ == "__main__":
    main()
