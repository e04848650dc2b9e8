"""What an agent sends, over HTTP: schemas, short turns on a long cache, and several at once.

    python -m bench.agent [server flags]
    launch/share-gpu python -m bench.agent --tp 2 --devices 0,0

Three servers take turns: one without drafts, one with DFlash2 and one with n-grams.
Lengths count the chat template's tokens. A step is a plain round of the first server.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.context import Context, Figures
from bench.server import ROOT, Server, events, launched
from bench.shapes import write_config
from bench.vocabulary import write_tokenizer

Chat = list[dict[str, str]]

_LONG_TOKENS, _EXCHANGE_TOKENS = 131072, 1024
_DRAFTS, _BURST, _BATCH = 8, 16, 8
_REPEATS, _PROMPT_REPEATS = 5, 15
_FLAGS = (
    "--random-weights nvfp4 --kv-dtype int8 --no-thinking --presence-penalty 0 "
    "--host-state-slots 0 --host-kv-mib 0"
)
# Random weights cannot finish this, and stay mostly in its strings, where masks allow the most.
_SCHEMA = {
    "type": "object",
    "properties": {"notes": {"type": "array", "items": {"type": "string"}, "minItems": 64}},
    "required": ["notes"],
    "additionalProperties": False,
}
_FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}}
_PLAIN = {"ignore_eos": True}
_SAMPLERS: dict[str, dict[str, Any]] = {
    "a JSON schema": _FORMAT,
    "a repetition penalty": _PLAIN | {"repetition_penalty": 1.1},
    "no top_k": _PLAIN | {"top_k": -1},
}


@dataclass(frozen=True)
class Reply:
    first_token_at: float
    ended_at: float
    computed: int
    cached: int
    tokens: int
    accepted: int

    @property
    def rounds(self) -> int:
        """The prefill gives the first token, and each round one more than it accepts."""
        return self.tokens - 1 - self.accepted


class Client:
    """Makes up chats of exact lengths, and times the server's streamed replies to them."""

    def __init__(self, server: Server, words: Sequence[str]) -> None:
        server.wait_for_log("Serving")
        self._server, self._words = server, words
        self._random = random.Random(0)
        # These are the template's own tokens: in a prompt, in an exchange, and before a reply.
        question, exchange = [self._turn("user", 0)], [self._turn("assistant", 0)]
        self._prompt_extra = self._count(question)
        self._exchange_extra = self._count(question + exchange + question) - self._prompt_extra
        self.opening = self._prompt_extra - self._count(question, add_generation_prompt=False)

    def prompt(self, tokens: int) -> Chat:
        return [self._turn("user", tokens - self._prompt_extra)]

    def exchange(self, tokens: int) -> Chat:
        """A reply and the next question, which lengthen a chat by so many tokens."""
        words = tokens - self._exchange_extra
        return [self._turn("assistant", words // 2), self._turn("user", words - words // 2)]

    def ask(self, body: bytes) -> Reply:
        first_token_at, timings = 0.0, {}
        for chunk in events(self._server.ask("/v1/chat/completions", body)):
            if "error" in chunk:
                raise RuntimeError(chunk["error"]["message"])
            if any(c["delta"].get("content") or c["finish_reason"] for c in chunk["choices"]):
                first_token_at = first_token_at or time.perf_counter()
            timings = chunk.get("timings", timings)
        counts = (timings[name] for name in ("prompt_n", "cache_n", "predicted_n"))
        accepted = timings.get("draft_n_accepted", 0)
        return Reply(first_token_at, time.perf_counter(), *counts, accepted)

    def ask_all(self, chats: list[Chat], **fields: Any) -> tuple[float, list[Reply]]:
        """When they were sent, all at once, and their replies."""
        bodies = [request(chat, **fields) for chat in chats]
        with ThreadPoolExecutor(len(chats)) as pool:
            started = time.perf_counter()
            return started, list(pool.map(self.ask, bodies))

    def first_token_ms(self, chats: list[Chat], computed: int, cached: int = 0) -> float:
        """Until every chat has its token. Each must have needed exactly that much work."""
        started, replies = self.ask_all(chats, max_tokens=1)
        if wrong := [r for r in replies if (r.computed, r.cached) != (computed, cached)]:
            raise RuntimeError(f"expected {computed} new and {cached} cached tokens: {wrong[0]}")
        return 1e3 * (max(reply.first_token_at for reply in replies) - started)

    def round_ms(self, fields: dict[str, Any], requests: int = 1, accepted: int = 0) -> float:
        """The time of a round that accepts so many drafts, from a short and a long reply.

        Their difference leaves out the prefill and the first rounds, where n-grams find no match.
        """
        lone = [self.prompt(64)]

        def run(rounds: int) -> tuple[float, float, float]:
            # The cache may keep only some of many prompts, so those are new for every reply.
            chats = lone if requests == 1 else [self.prompt(64) for _ in range(requests)]
            tokens = rounds * (1 + accepted)
            started, replies = self.ask_all(chats, max_tokens=tokens, seed=1, **fields)
            if short := [reply for reply in replies if reply.tokens != tokens]:
                raise RuntimeError(f"a reply ended before its {tokens} tokens: {short[0]}")
            seconds = max(reply.ended_at for reply in replies) - started
            return seconds, statistics.mean(reply.rounds for reply in replies), tokens

        run(12)  # This caches a lone prompt, and builds what the server makes on first use.
        short, long = run(12), run(12 + 96)
        seconds, rounds, tokens = (b - a for a, b in zip(short, long, strict=True))
        if tokens / rounds - 1 < 0.98 * accepted:
            raise RuntimeError(f"rounds accepted {tokens / rounds - 1:.2f} drafts, not {accepted}")
        return 1e3 * seconds / rounds

    def _turn(self, role: str, words: int) -> dict[str, str]:
        # Templates trim a text, which would cost the first word its space.
        return {"role": role, "content": "So" + "".join(self._random.choices(self._words, k=words))}

    def _count(self, chat: Chat, **fields: Any) -> int:
        return json.load(self._server.ask("/tokenize", {"messages": chat, **fields}))["count"]


def request(chat: Chat, **fields: Any) -> bytes:
    return json.dumps({"messages": chat, "stream": True, **fields}).encode()


def measure(
    model: str, drafter: str, flags: Sequence[str] = (), long_tokens: int = _LONG_TOKENS
) -> Figures:
    with tempfile.TemporaryDirectory(prefix="capyflash-bench-") as temporary:
        folder = Path(shutil.copytree(model, Path(temporary, "model")))
        words = write_tokenizer(folder)

        @contextmanager
        def serve(own: str, *more: str) -> Iterator[Client]:
            all_flags = (*f"{_FLAGS} {own}".split(), *more, *flags)
            with launched(folder, Path(temporary), *all_flags) as server:
                yield Client(server, [*words])

        long = f"--max-context {long_tokens + 4096} --kv-capacity {long_tokens + 32768}"
        with serve(f"{long} --max-concurrency {_BURST} --spec off --ngram-draft-tokens 0") as plain:
            step = plain.round_ms(_PLAIN)
            yield "a plain step", step, "ms"
            yield from _samplers(plain, step)
            yield from _in_steps(_short_prompts(plain), step)
            yield from _in_steps(_long_chat(plain, long_tokens), step)
        short = f"--max-context 1024 --kv-capacity {_BATCH * 1024} --max-concurrency {_BATCH}"
        dflash2 = "--spec dflash2 --lm-head-draft --ngram-draft-tokens 0 --drafter"
        with serve(f"{short} {dflash2}", drafter) as drafting:
            yield from _in_steps(_wide_round(drafting), step)
        with serve(f"--max-context 2048 --spec off --ngram-draft-tokens {_DRAFTS}") as copying:
            yield from _accepted_drafts(copying, max(words.values()))


def _in_steps(figures: Figures, step_ms: float) -> Figures:
    for name, value, unit in figures:
        yield name, value, unit
        if unit == "ms":
            yield f"{name}, in steps", value / step_ms, "steps"


def _samplers(client: Client, step_ms: float) -> Figures:
    for name, fields in _SAMPLERS.items():
        yield f"a token with {name}, against a plain one", client.round_ms(fields) / step_ms, "x"


def _accepted_drafts(client: Client, word: int) -> Figures:
    """A bias makes the reply repeat one word, which n-grams foresee and the schema allows."""
    repeating = {"logit_bias": {word: 100}}
    free = client.round_ms(repeating | _PLAIN, accepted=_DRAFTS)
    yield f"a round of {_DRAFTS} accepted drafts", free, "ms"
    constrained = client.round_ms(repeating | _FORMAT, accepted=_DRAFTS)
    yield "such a round under a grammar, against that", constrained / free, "x"


def _short_prompts(client: Client) -> Figures:
    def times(length: int, count: int = 1) -> Callable[[], float]:
        return lambda: client.first_token_ms([client.prompt(length) for _ in range(count)], length)

    for length in (64, 256, 512):
        yield f"first token of a {length}-token prompt", _median(times(length)), "ms"
    yield f"first tokens of {_BURST} 100-token prompts", _median(times(100, _BURST), 3), "ms"


def _median(measurement: Callable[[], float], repeats: int = _PROMPT_REPEATS) -> float:
    return statistics.median(measurement() for _ in range(repeats))


def _wide_round(client: Client) -> Figures:
    times = [client.round_ms(_PLAIN, _BATCH) for _ in range(_REPEATS)]
    yield f"a round of {_BATCH} requests with DFlash2", statistics.median(times), "ms"
    yield f"the slowest of {_REPEATS} such measurements", max(times), "ms"


def _long_chat(client: Client, tokens: int) -> Figures:
    """The cache keeps a prompt up to the opening of its reply, so that is left out of `tokens`."""
    exchanges = tokens // _EXCHANGE_TOKENS - 1
    length = tokens + client.opening
    chat = client.prompt(length - exchanges * _EXCHANGE_TOKENS)
    for _ in range(exchanges):
        chat += client.exchange(_EXCHANGE_TOKENS)

    waits: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(client.first_token_ms, [chat], length)
        while wait([reading], timeout=1).not_done:
            waits.append(client.first_token_ms([client.prompt(32)], 32))
    yield f"32 tokens during a prompt of {tokens:,}: median", statistics.median(waits), "ms"
    yield f"32 tokens during a prompt of {tokens:,}: longest", max(waits), "ms"
    yield "that long prompt", 1e3 * length / reading.result(), "tok/s"

    turns, added = [], 64 - client.opening
    for cached in range(tokens, tokens + _PROMPT_REPEATS * added, added):
        chat += client.exchange(added)
        turns.append(client.first_token_ms([chat], 64, cached))
    yield f"first token of 64 new tokens after {tokens:,}", statistics.median(turns), "ms"


def turns(context: Context) -> Figures:
    return measure(context.model, context.drafter)


def turns_at_two_ranks(context: Context) -> Figures:
    """In a process of its own, since a process cannot change its share of a card."""
    command = [ROOT / "launch/share-gpu", sys.executable, "-m", "bench.agent", "--json-lines"]
    command += ["--model", context.model, "--drafter", context.drafter]
    command += ["--tp", "2", "--devices", "0,0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as child:
        assert child.stdout is not None
        yield from (tuple(json.loads(line)) for line in child.stdout if line.startswith(b"["))
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--model", help="a folder with a config.json; the 27B's by default")
    parser.add_argument("--drafter", help="the same for its DFlash2")
    parser.add_argument("--long-tokens", type=int, default=_LONG_TOKENS)
    parser.add_argument("--json-lines", action="store_true")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="capyflash-bench-") as folder:
        model = options.model or str(write_config("Qwen3.8-27B", Path(folder)))
        drafter = options.drafter or str(write_config("Qwen3.8-27B-DFlash2", Path(folder)))
        for figure in measure(model, drafter, flags, options.long_tokens):
            layout = "{:<62}{:>10.5g} {}"
            print(json.dumps(figure) if options.json_lines else layout.format(*figure), flush=True)


if __name__ == "__main__":
    main()
