"""Peak GPU memory as the driver sees it, of an engine in a process of its own."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import torch

from bench.context import NEW_TOKENS, Context, Figures
from capyflash.cli.bench import generate, measure
from capyflash.engine.core import Core
from capyflash.planning.memory import device_bytes
from capyflash.planning.planner import CUDA_CONTEXT_MIB
from capyflash.runtime.settings import Settings

_HOLD_ENGINE = "import sys, bench.memory; bench.memory.hold_engine(*sys.argv[1:])"


def full_context(context: Context) -> Figures:
    """Both ranks on this card, against the plan for two 16 GB cards."""
    common = {"tp": 2, "max_context": 262144, "spec": "mtp", "embedding_host": True}
    for recipe, kv_dtype in (("nvfp4", "int8"), ("nvfp4-fp8", "rk8v4")):
        settings = context.settings(**common, random_weights=recipe, kv_dtype=kv_dtype)
        yield from peak_memory(f"{recipe}, {kv_dtype}", settings)


def small_memory(context: Context) -> Figures:
    """The 2-bit model with its cache full, on a card of which only 12 GB are left."""
    settings = context.settings(random_weights="gguf-2bit", kv_dtype="rk8v4", max_context=65536)
    with _leaving_free(12 * 10**9):
        yield from peak_memory("2-bit", settings, prompt_tokens=65536 - NEW_TOKENS)


@contextmanager
def _leaving_free(size: int) -> Iterator[None]:
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - size, dtype=torch.uint8, device="cuda")
    yield
    del ballast


def peak_memory(name: str, settings: Settings, prompt_tokens: int = 0) -> Figures:
    arguments = [msgspec.json.encode(settings), str(prompt_tokens)]
    command = [sys.executable, "-c", _HOLD_ENGINE, *arguments]
    before = torch.cuda.mem_get_info()[0]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
        reserved, planned, weights, speeds = json.loads(engine.stdout.readline())
        # The allocator gives nothing back after loading, so the driver still sees the peak.
        outside = ((before - torch.cuda.mem_get_info()[0]) / 2**20 - sum(reserved)) / settings.tp
    if prompt_tokens:
        yield f"{name}: free before the start", before / 2**20, "MiB"
        yield f"{name}: prefill of {prompt_tokens:,} tokens", speeds["prefill_tok_s"], "tok/s"
        yield f"{name}: decode there", speeds["decode_tok_s"], "tok/s"
    for rank in range(settings.tp):
        yield f"{name}, rank {rank}: weights", weights[rank], "MiB"
        yield f"{name}, rank {rank}: peak with its CUDA context", reserved[rank] + outside, "MiB"
        yield f"{name}, rank {rank}: planned", planned[rank] + CUDA_CONTEXT_MIB, "MiB"
    yield f"{name}: outside the allocator, a rank", outside, "MiB"


def hold_engine(encoded_settings: str, prompt_tokens: str) -> None:
    """Runs two full chunks and some rounds, then any long prompt; stays until its input closes."""
    settings = msgspec.json.decode(encoded_settings, type=Settings)
    with Core(msgspec.structs.replace(settings, devices=(0,) * settings.tp)) as core:
        generate(core, 2 * settings.prefill_chunk + 1, 4, 1)
        long = int(prompt_tokens)
        speeds = measure(core, long, NEW_TOKENS, 1, None) if long else None
        planned = [device_bytes(settings, core._ranks.plan, b) / 2**20 for b in core.budgets]
        weights = [budget.weights / 2**20 for budget in core.budgets]
        print(json.dumps([core.peak_mib(), planned, weights, speeds]), flush=True)
        sys.stdin.read()
