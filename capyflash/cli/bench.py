"""`capyflash bench`: times the engine that serves, on random prompts."""

import json
import random
import statistics
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from capyflash.api import locate
from capyflash.cli.arguments import Arguments
from capyflash.cli.bench_setup import describe_setup
from capyflash.device.bandwidth import read_ceiling
from capyflash.engine.core import Core
from capyflash.engine.request import Outcome, Request
from capyflash.errors import CapyflashError, SettingsError
from capyflash.formats.kv_cache import PAGE_TOKENS
from capyflash.ranks.selection import choose_devices
from capyflash.runtime.sampling import Logprobs, Sampling
from capyflash.sizes import ceil_div

_WARM_UP_TOKENS = 16


@dataclass
class Stopwatch:
    times: list[float] = field(default_factory=list)
    end: threading.Event = field(default_factory=threading.Event)
    result: Outcome | CapyflashError | None = None

    def prefilled(self, done: int, cached: int) -> None:
        pass

    def token(self, token: int, logprobs: Logprobs | None) -> bool:
        self.times.append(time.perf_counter())
        return False

    def finished(self, result: Outcome | CapyflashError) -> None:
        self.result = result
        self.end.set()

    failed = finished

    def outcome(self) -> Outcome:
        self.end.wait()
        if isinstance(self.result, CapyflashError):
            raise self.result
        assert self.result
        return self.result


def run(arguments: Arguments) -> None:
    stated, flags = arguments.settings(), arguments.flags
    prompt_tokens, new_tokens = flags["prompt_tokens"], flags["new_tokens"]
    concurrency = flags["concurrency"]
    context = stated.max_context or prompt_tokens + new_tokens
    if context < prompt_tokens + new_tokens:
        raise SettingsError(
            f"--max-context {context} cannot hold {prompt_tokens} prompt tokens and {new_tokens} "
            "new ones; raise it, or lower --prompt-tokens or --new-tokens"
        )
    settings = locate(stated)
    settings = msgspec.structs.replace(
        settings,
        max_context=context,
        kv_capacity=settings.kv_capacity
        or concurrency * ceil_div(context, PAGE_TOKENS) * PAGE_TOKENS,
        max_concurrency=max(settings.max_concurrency, concurrency),
    )
    devices = choose_devices(settings)
    if devices[0].type == "cpu":
        settings = msgspec.structs.replace(settings, device="cpu")
    # Only rank 0's card: this process must never hold a context on the other.
    ceiling = read_ceiling(devices[0]) if devices[0].type == "cuda" else None
    # The setup comes first, so that it has the memory that was free before the start.
    named = {name: getattr(stated, name) for name in ("model", "drafter")}
    setup = describe_setup(msgspec.structs.replace(settings, **named), devices)
    with Core(settings) as core:
        figures = measure(core, prompt_tokens, new_tokens, concurrency, ceiling)
        setup["arithmetic"] = [budget.arithmetic for budget in core.budgets]
        setup["prefill_precisions"] = core.precisions
    if flags["json"]:
        print(json.dumps(figures | setup))
        return
    for name, value in figures.items():
        if value is not None:
            print(f"{name:<24}{value:.5g}" if isinstance(value, float) else f"{name:<24}{value}")


def measure(
    core: Core, prompt_tokens: int, new_tokens: int, concurrency: int, ceiling: float | None
) -> dict[str, Any]:
    """One sampled request per lane, after a short warm-up. Decode counts while all are running."""
    generate(
        core,
        min(prompt_tokens, core.settings.prefill_chunk),
        min(new_tokens, _WARM_UP_TOKENS),
        concurrency,
    )
    watches = generate(core, prompt_tokens, new_tokens, concurrency)
    outcomes = [watch.outcome() for watch in watches]
    if concurrency == 1:
        decode = outcomes[0].decode_tok_s
    else:
        first, last = max(w.times[0] for w in watches), min(w.times[-1] for w in watches)
        tokens = sum(first < at <= last for watch in watches for at in watch.times)
        decode = tokens / (last - first) if last > first else 0.0
    rounds = sum(outcome.rounds for outcome in outcomes)
    tokens_per_round = sum(len(o.token_ids) - 1 for o in outcomes) / rounds if rounds else 1.0
    round_seconds = concurrency * tokens_per_round / decode if decode else None

    budget, pages = core.budgets[0], (prompt_tokens + new_tokens / 2) / PAGE_TOKENS
    moved = budget.read_per_token + concurrency * (2 * budget.state_bytes + pages * budget.per_page)
    plain = not any(outcome.drafted for outcome in outcomes)
    return {
        "devices": ", ".join(core.device_names),
        "transport": core.transport,
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "concurrency": concurrency,
        "prefill_tok_s": statistics.median(outcome.prefill_tok_s for outcome in outcomes),
        "decode_tok_s": decode,
        "round_ms": round_seconds and 1e3 * round_seconds,
        "tokens_per_round": tokens_per_round,
        "step_gb": moved / 1e9,
        "read_ceiling_gb_s": ceiling and ceiling / 1e9,
        "ceiling_share": moved / round_seconds / ceiling
        if plain and ceiling and round_seconds
        else None,
        "weights_mib": [budget.weights >> 20 for budget in core.budgets],
        "peak_mib": [round(peak) for peak in core.peak_mib()],
    }


def generate(core: Core, prompt_tokens: int, new_tokens: int, concurrency: int) -> list[Stopwatch]:
    watches = [Stopwatch() for _ in range(concurrency)]
    prompts = [random.choices(range(core.token_count), k=prompt_tokens) for _ in watches]
    for seed, (prompt, watch) in enumerate(zip(prompts, watches, strict=True)):
        sampling = Sampling(temperature=1.0, top_p=0.95, seed=seed)
        core.submit(Request(prompt, watch, sampling, new_tokens))
    for watch in watches:
        watch.outcome()
    return watches
