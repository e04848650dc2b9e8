"""What an agent sends: short turns, on a long cache and beside other requests.

Token ids go straight to the engine, so HTTP, the template and the tokenizer are not in these times.
"""

import random
import statistics
import time

from bench.context import Context, Figures
from capyflash.cli.bench import Stopwatch, measure
from capyflash.engine.core import Core
from capyflash.engine.request import Request

_LONG = 131072
_REPEATS = 5


def turns(context: Context) -> Figures:
    sizes = {"max_context": _LONG + 4096, "kv_capacity": 3 * _LONG, "max_concurrency": 16}
    with Core(context.settings(prefill_precision="auto", **sizes)) as core:
        yield "a plain step", measure(core, 512, 64, 1, None)["round_ms"], "ms"
        for length in (64, 256, 512):
            times = [_first_token_ms(core, _tokens(length)) for _ in range(_REPEATS)]
            yield f"first token of a {length}-token prompt", statistics.median(times), "ms"
        bursts = [_first_token_ms(core, *(_tokens(100) for _ in range(16))) for _ in range(2)]
        yield "first tokens of sixteen 100-token prompts at once", bursts[-1], "ms"

        history = _tokens(_LONG)
        reading = _submit(core, history)
        time.sleep(1)
        yield "a 32-token prompt during one of 131,072", _first_token_ms(core, _tokens(32)), "ms"
        yield "that long prompt", reading.outcome().prefill_tok_s, "tok/s"
        times = [_first_token_ms(core, history + _tokens(64)) for _ in range(_REPEATS)]
        yield "first token of 64 new tokens after those", statistics.median(times), "ms"


def _tokens(count: int) -> list[int]:
    return random.choices(range(1000, 100_000), k=count)


def _submit(core: Core, prompt: list[int]) -> Stopwatch:
    watch = Stopwatch()
    core.submit(Request(prompt, watch, max_new=1))
    return watch


def _first_token_ms(core: Core, *prompts: list[int]) -> float:
    """Until every prompt has its token."""
    started = time.perf_counter()
    watches = [_submit(core, prompt) for prompt in prompts]
    for watch in watches:
        watch.outcome()
    return 1e3 * (max(watch.times[0] for watch in watches) - started)
