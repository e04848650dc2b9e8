"""Figures of the whole engine, measured as `capyflash bench` measures them."""

from typing import Any

from bench.context import NEW_TOKENS, PROMPT_TOKENS, Context, Figures
from bench.timing import kernel_times, round_graph_ms
from capyflash.cli.bench import generate, measure
from capyflash.engine.core import Core
from capyflash.runtime.settings import Settings


def _run(context: Context, prompt: int = PROMPT_TOKENS, **settings: Any) -> dict[str, Any]:
    with Core(context.settings(**settings)) as core:
        return measure(core, prompt, NEW_TOKENS, 1, context.ceiling)


def decode(context: Context) -> Figures:
    figures = _run(context)
    yield "nvfp4", figures["decode_tok_s"], "tok/s"
    yield "nvfp4, of the read ceiling", 100 * figures["ceiling_share"], "%"
    yield "prefill, chunks of 1024", figures["prefill_tok_s"], "tok/s"
    busy = round_graph_ms(context.settings())
    yield "GPU idle between rounds", 100 * (1 - busy / figures["round_ms"]), "%"


def formats(context: Context) -> Figures:
    for recipe in ("groupwise-int", "fp8", "bf16"):
        figures = _run(context, random_weights=recipe)
        yield recipe, figures["decode_tok_s"], "tok/s"
        yield f"{recipe}, of the read ceiling", 100 * figures["ceiling_share"], "%"


def prefill(context: Context) -> Figures:
    cases = [("groupwise-int", precision, 2048) for precision in ("bf16", "int8", "fp8")]
    cases += [("nvfp4", name, chunk) for name in ("int8", "fp8") for chunk in (1024, 4096)]
    for recipe, precision, chunk in cases:
        settings = {"random_weights": recipe, "prefill_precision": precision}
        with Core(context.settings(prefill_chunk=chunk, **settings)) as core:
            speed = measure(core, PROMPT_TOKENS, 1, 1, None)["prefill_tok_s"]
        yield f"{recipe} in {precision}, chunks of {chunk}", speed, "tok/s"


def long_prompt(context: Context) -> Figures:
    with Core(context.settings(max_context=131136, prefill_precision="auto")) as core:
        speed = measure(core, 131072, 1, 1, None)["prefill_tok_s"]
    yield "131,072 tokens, default precision and chunk", speed, "tok/s"


def speculation(context: Context) -> Figures:
    plain = _run(context)["round_ms"]
    yield "plain step", plain, "ms"
    drafters = {"mtp": {}, "dflash2": {"drafter": context.drafter}}
    for spec, settings in drafters.items():
        milliseconds = _run(context, spec=spec, lm_head_draft=True, **settings)["round_ms"]
        yield f"{spec} round", milliseconds, "ms"
        yield f"{spec} round, in plain steps", milliseconds / plain, "x"
    auto = _run(context, spec="auto", lm_head_draft=True)["decode_tok_s"]
    yield "auto, whose random drafts all fail, against plain decoding", auto * plain / 1e3, "x"


def concurrency(context: Context) -> Figures:
    with Core(context.settings(max_concurrency=8)) as core:
        one, eight = (measure(core, 512, NEW_TOKENS, n, None)["decode_tok_s"] for n in (1, 8))
    yield "one request, 512-token prompt", one, "tok/s"
    yield "eight requests", eight, "tok/s"
    yield "eight against one", eight / one, "x"


def long_context(context: Context) -> Figures:
    with Core(context.settings(max_context=262144, prefill_chunk=4096)) as core:
        short, long, longest = (
            measure(core, n, NEW_TOKENS, 1, None) for n in (512, 131072, 260000)
        )
    yield "prefill of 131,072 tokens", long["prefill_tok_s"], "tok/s"
    yield "decode there", long["decode_tok_s"], "tok/s"
    yield "against decode at 512", 100 * long["decode_tok_s"] / short["decode_tok_s"], "%"
    yield "prefill of 260,000 tokens", longest["prefill_tok_s"], "tok/s"
    yield "decode there", longest["decode_tok_s"], "tok/s"


def two_bit(context: Context) -> Figures:
    figures = _run(context, random_weights="gguf-2bit")
    yield "decode", figures["decode_tok_s"], "tok/s"
    yield "decode, of the read ceiling", 100 * figures["ceiling_share"], "%"
    yield "prefill, chunks of 1024", figures["prefill_tok_s"], "tok/s"


def breakdown(context: Context) -> Figures:
    return kernel_shares(context.settings())


def kernel_shares(settings: Settings) -> Figures:
    with Core(settings) as core:
        kernels = kernel_times(lambda: generate(core, PROMPT_TOKENS, 33, 1))
    first_round = next(i for i, (name, _) in enumerate(kernels) if "count_outputs" in name)
    for phase, part, steps in (
        ("prefill", kernels[:first_round], 1000),
        ("round", kernels[first_round:], 32),
    ):
        names = {name for name, _ in part}
        totals = {name: sum(us for other, us in part if other == name) for name in names}
        for name in sorted(names, key=totals.__getitem__, reverse=True)[:12]:
            yield f"{phase}: {name}", totals[name] / steps, "us" if phase == "round" else "ms"
