"""A projection of prefill on pairs of RTX cards, from parts that are timed on the card at hand.

The products are taken to run at a share of each card's stated rate. Every other kernel is timed
here, and slowed by the ratio of memory bandwidths or of SM cycles, whichever is larger.
"""

import functools
import re
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import torch

from bench.context import Context, Figures
from bench.shapes import SHAPES
from bench.timing import kernel_times, repeated_ms
from capyflash.cli.bench import generate
from capyflash.doctor.kernels.samples import GPU, batch_of
from capyflash.engine.core import Core
from capyflash.formats.kv_cache import PAGE_TOKENS
from capyflash.model import look_ahead
from capyflash.model.layers import Attention
from capyflash.ops.attention import attend, store_kv
from capyflash.ops.int8 import Int8Prefill
from capyflash.ops.nvfp4 import Nvfp4Prefill, Nvfp4Product

CHUNK = 4096
PROMPTS = (4096, 65536)
PRODUCT_SHARE = {"int8": 0.8, "nvfp4": 0.72}
"""Of the stated rate. cuBLAS measures up to 0.83 for int8 on an RTX 3090."""
MEMORY_SHARE = 0.9
_TEXT = SHAPES["Qwen3.8-27B"]["text_config"]
_PRECISIONS = {"nvfp4": Nvfp4Prefill, "int8": Int8Prefill}
_PARTS = {
    "products": r"int8::gemm_kernel|cuBLAS",
    "attention": r"attend_|merge_",
    "expansion": r"expand_kernel|repack_fp4",
    "norms": r"add_norm",
    "other": r"",
}


@dataclass(frozen=True)
class Card:
    sms: int
    gigahertz: float
    memory_gb_s: float
    link_gb_s: float
    """Each way, on eight lanes of the card's PCIe generation."""
    teraflops: dict[str, float]
    """Dense, with 32-bit sums."""


# The RTX 50 rates are 4 and 8 times the BF16 rate, which others measured as 51 on a 5060 Ti and as
# 253 on a 5090, whose 170 SMs are scaled to a 5070 Ti's 70. The 3090's is NVIDIA's own figure.
CARDS = {
    "5070 Ti": Card(70, 2.45, 896, 25, {"int8": 416, "nvfp4": 831}),
    "5060 Ti": Card(36, 2.57, 448, 25, {"int8": 204, "nvfp4": 408}),
    "3090": Card(82, 1.70, 936, 13, {"int8": 285}),
}
PUBLISHED = {
    "two 5070 Ti, the NInfer fork in nvfp4, 4K": 9343,
    "two 5070 Ti, the NInfer fork in nvfp4, 64K": 6287,
    "ONE 3090, ninfer-3090 in int8, 4K": 2989,
}


@dataclass(frozen=True)
class Measured:
    """One of two ranks on the card at hand. Times are in microseconds for each token."""

    parts: dict[str, float]
    attention: dict[int, float]
    """For each length of prompt."""
    megaflops: float
    """Of the products."""


def projection(context: Context) -> Figures:
    sizes = {"prefill_chunk": CHUNK, "max_context": PROMPTS[-1]}
    with Core(context.settings(prefill_precision="int8", **sizes)) as core:
        yield from projected_figures(core, context.ceiling)


def projected_figures(core: Core, ceiling: float) -> Figures:
    device = torch.cuda.get_device_properties(GPU)
    gigacycles = device.multi_processor_count * device.clock_rate / 1e6
    for precision in _PRECISIONS:
        measured = _measure(core, precision)
        for name, card in CARDS.items():
            if precision not in card.teraflops:
                continue
            for prompt in PROMPTS:
                parts = project(measured, card, precision, prompt, ceiling, gigacycles)
                case = f"two {name} in {precision}, {prompt // 1024}K"
                link = parts.pop("link")
                for part, microseconds in parts.items():
                    if prompt == PROMPTS[0] or part == "attention":
                        yield f"{case}: {part}", microseconds, "us"
                # A chunk runs as two halves, so that sums travel while the card computes.
                yield f"{case}, PROJECTED", 1e6 / max(sum(parts.values()), link), "tok/s"
    for name, speed in PUBLISHED.items():
        yield f"published: {name}", speed, "tok/s"


def project(
    measured: Measured, card: Card, precision: str, prompt: int, ceiling: float, gigacycles: float
) -> dict[str, float]:
    """Microseconds for each token. The last two arguments describe the card that was measured."""
    by_cycles = gigacycles / (card.sms * card.gigahertz)
    by_memory = ceiling / (MEMORY_SHARE * card.memory_gb_s * 1e9)
    rates = {name: PRODUCT_SHARE[name] * rate for name, rate in card.teraflops.items()}
    heads, layers = _TEXT["num_attention_heads"] / 2, _TEXT["layer_types"].count("full_attention")
    # Scores and values are each one product with the mean of half the prompt, both in int8.
    attention_megaflops = 2 * 2 * layers * heads * _TEXT["head_dim"] * prompt / 2 / 1e6
    sums = 2 * _TEXT["num_hidden_layers"]
    return {
        "products": measured.megaflops / rates[precision],
        "attention": max(
            measured.attention[prompt] * by_cycles, attention_megaflops / rates["int8"]
        ),
        **{name: time * max(by_cycles, by_memory) for name, time in measured.parts.items()},
        "link": sums * 2 * _TEXT["hidden_size"] / card.link_gb_s / 1e3,
    }


def _measure(core: Core, precision: str) -> Measured:
    model = core._ranks.worker.assembly.model

    def switch_precision() -> None:
        for weight in model.expandable:
            weight.lossy = _PRECISIONS[precision](weight)

    core._between_steps(switch_precision)
    # Only the kernels around NVFP4's product are timed, so a card without it can stand in.
    results = functools.cache(lambda *shape: torch.randn(shape, device=GPU, dtype=torch.bfloat16))
    with (
        mock.patch.object(Nvfp4Product, "_multiply", lambda p, x: results(len(x), len(p._weight))),
        # Two ranks expand on one stream. On two, kernels would be charged for each other's time.
        mock.patch.object(look_ahead, "EXPAND_ABOVE_TOKENS", CHUNK),
    ):
        generate(core, CHUNK, 1, 1)
        kernels = kernel_times(lambda: generate(core, CHUNK, 1, 1))
    parts: Counter[str] = Counter()
    for kernel, microseconds in kernels:
        part = next(name for name, pattern in _PARTS.items() if re.search(pattern, kernel))
        # Each rank norms every token whole, and does half of all else.
        parts[part] += microseconds / CHUNK / (1 if part == "norms" else 2)
    del parts["products"], parts["attention"]
    layers = model.attentions
    attention = {
        prompt: core._between_steps(functools.partial(_attention, layers[0], prompt))
        * (len(layers) / 2)
        for prompt in PROMPTS
    }
    return Measured(dict(parts), attention, sum(w.elements for w in model.expandable) / 1e6)


def _attention(layer: Attention, prompt: int) -> float:
    """One layer's microseconds for each token, in the chunk at the middle of the prompt."""
    pages = prompt // PAGE_TOKENS
    layer.cache.table[0, :pages] = torch.arange(pages, device=GPU)
    projected = torch.randn(CHUNK, layer.input.outputs, device=GPU, dtype=torch.bfloat16)
    middle = (prompt - CHUNK) // 2
    for start in (*range(0, middle, CHUNK), middle):
        batch = batch_of([(0, start, CHUNK)], CHUNK, GPU, prefill=True)
        queries = store_kv(projected, layer.heads, layer.rotary, batch, layer.cache)
    run = functools.partial(attend, queries, None, batch, layer.cache, eight_bits=layer.eight_bits)
    return 1e3 * repeated_ms(run) / CHUNK
