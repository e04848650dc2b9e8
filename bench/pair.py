"""Two real ranks at once on one card, on half of its SMs each. They share its memory and its link,
so none of this is a two-GPU measurement."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec

from bench.context import NEW_TOKENS, PROMPT_TOKENS, Context, Figures
from bench.timing import round_graph_ms
from capyflash.cli.bench import measure
from capyflash.engine.core import Core
from capyflash.runtime.settings import Settings

_SHARE_GPU = Path(__file__).parents[1] / "launch/share-gpu"
_MEASURE = "import sys, bench.pair; bench.pair.measure_each(sys.argv[1])"
_CHUNK = 2048  # what the profiles take for two 16 GB cards


def rounds(context: Context) -> Figures:
    drafting = {"lm_head_draft": True}
    cases: dict[str, dict[str, Any]] = {
        "plain": {},
        "MTP": {"spec": "mtp", **drafting},
        "DFlash2": {"spec": "dflash2", "drafter": context.drafter, **drafting},
    }
    alone = [context.settings(prefill_chunk=_CHUNK, **case) for case in cases.values()]
    ones, twos = [_measure(settings) for settings in alone], _at_once(alone)
    for name, one, two in zip(cases, ones, twos, strict=True):
        yield f"{name}: a round at one rank", one["round_ms"], "ms"
        yield f"{name}: a round at two", two["round_ms"], "ms"
    yield "plain: the host's part of that", twos[0]["round_ms"] - twos[0]["graph_ms"], "ms"
    yield "prefill at one rank", ones[0]["prefill_tok_s"], "tok/s"
    yield "prefill at two", twos[0]["prefill_tok_s"], "tok/s"


def links(context: Context) -> Figures:
    cases: dict[str, dict[str, Any]] = {
        "mailbox, int8 payload": {"tp_ar_payload": "int8"},
        "NCCL": {"tp_mailbox": False},
    }
    pairs = [context.settings(tp=2, prefill_chunk=_CHUNK, **case) for case in cases.values()]
    for name, figures in zip(cases, _at_once(pairs), strict=True):
        yield f"{name}: a plain round", figures["round_ms"], "ms"
        yield f"{name}: prefill", figures["prefill_tok_s"], "tok/s"


def _at_once(all_settings: list[Settings]) -> list[dict[str, Any]]:
    """In a process of its own, since a process cannot change its share of a card."""
    pairs = [msgspec.structs.replace(s, tp=2, devices=(0, 0)) for s in all_settings]
    command = [_SHARE_GPU, sys.executable, "-c", _MEASURE, msgspec.json.encode(pairs)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def measure_each(encoded: str) -> None:
    print(json.dumps([_measure(s) for s in msgspec.json.decode(encoded, type=list[Settings])]))


def _measure(settings: Settings) -> dict[str, Any]:
    with Core(settings) as core:
        figures = measure(core, PROMPT_TOKENS, NEW_TOKENS, 1, None)
        return figures | {"graph_ms": round_graph_ms(core)}
