"""Two real ranks at once on one card, on half of its SMs each. They share its memory and its link,
so none of this is a two-GPU measurement."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from bench.context import PROMPT_TOKENS, Context, Figures
from capyflash.cli.bench import generate, measure
from capyflash.engine.core import Core
from capyflash.executor.transports import mailbox_transports
from capyflash.ranks.selection import choose_devices
from capyflash.runtime.settings import Settings

_SHARE_GPU = Path(__file__).parents[1] / "launch/share-gpu"
_MEASURE = "import sys, bench.pair; bench.pair.measure_each(sys.argv[1])"
_CHUNK = 2048  # This is what the profiles take for two 16 GB cards.
_NEW_TOKENS = 96
_OF_A_REPLY = ("round_ms", "prefill_tok_s")
_SHORT_PROMPTS = (64, 256, 512)
_ROUTES = {"through the host": False, "by peer access": True}


def rounds(context: Context) -> Figures:
    """Each is a median of three. A figure at two ranks is followed by its ratio to one rank's."""
    drafting = {"spec": "dflash2", "drafter": context.drafter, "lm_head_draft": True}
    prompts = {f"first token of {n}": (f"first_{n}_ms", "ms") for n in _SHORT_PROMPTS}
    plain = {"a plain step": ("round_ms", "ms"), "prefill": ("prefill_tok_s", "tok/s"), **prompts}
    for case, rows in (({}, plain), (drafting, {"a DFlash2 round": ("round_ms", "ms")})):
        alone = context.settings(prefill_chunk=_CHUNK, **case)
        one = _measure(alone)
        twos = _at_once([replace(alone, tp_peer_access=peer) for peer in _ROUTES.values()])
        for name, (key, unit) in rows.items():
            yield f"{name}, one rank", one[key], unit
            for route, two in zip(_ROUTES, twos, strict=True):
                yield f"{name}, two ranks {route}", two[key], unit
                yield f"{name}, {route} against one rank", two[key] / one[key], "times"


def links(context: Context) -> Figures:
    cases: dict[str, dict[str, Any]] = {
        "mailbox, int8 payload": {"tp_ar_payload": "int8", "tp_peer_access": False},
        "NCCL": {"tp_mailbox": False},
    }
    pairs = [context.settings(tp=2, prefill_chunk=_CHUNK, **case) for case in cases.values()]
    for name, figures in zip(cases, _at_once(pairs), strict=True):
        yield f"{name}: a plain round", figures["round_ms"], "ms"
        yield f"{name}: prefill", figures["prefill_tok_s"], "tok/s"


def _at_once(all_settings: list[Settings]) -> list[dict[str, Any]]:
    """In a process of its own, since a process cannot change its share of a card."""
    pairs = [replace(s, tp=2, devices=(0, 0)) for s in all_settings]
    command = [_SHARE_GPU, sys.executable, "-c", _MEASURE, msgspec.json.encode(pairs)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def measure_each(encoded: str) -> None:
    print(json.dumps([_measure(s) for s in msgspec.json.decode(encoded, type=list[Settings])]))


def _measure(settings: Settings) -> dict[str, Any]:
    with Core(settings) as core:
        routes = mailbox_transports(settings, choose_devices(settings))
        if routes and core.transport != routes[0]:
            raise RuntimeError(f"the ranks fell back from {routes[0]} to {core.transport}")
        replies = [measure(core, PROMPT_TOKENS, _NEW_TOKENS, 1, None) for _ in range(3)]
        figures = {key: statistics.median(reply[key] for reply in replies) for key in _OF_A_REPLY}
        return figures | {f"first_{n}_ms": _first_token_ms(core, n) for n in _SHORT_PROMPTS}


def _first_token_ms(core: Core, tokens: int) -> float:
    """The median of three, of which the first may capture a graph."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        times.append(generate(core, tokens, 1, 1)[0].times[0] - started)
    return 1e3 * statistics.median(times)
