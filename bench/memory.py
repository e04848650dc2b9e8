"""Peak GPU memory as the driver sees it, of an engine in a process of its own.

Two ranks take turns on the card here, so that each has a whole CUDA context, as on two cards.
"""

import json
import math
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import torch

from bench.context import NEW_TOKENS, Context, Figures
from capyflash.cli.arguments import Arguments
from capyflash.cli.bench import Stopwatch, generate, measure
from capyflash.cli.profile import apply_profile
from capyflash.engine.core import Core
from capyflash.engine.request import Request
from capyflash.executor.medium_prefill import medium_shapes
from capyflash.planning.memory import device_bytes
from capyflash.planning.planner import CUDA_CONTEXT_MIB
from capyflash.runtime.picture import TOKEN_PIXELS, Picture
from capyflash.runtime.settings import Settings

_HOLD_ENGINE = "import sys, bench.memory; bench.memory.hold_engine(*sys.argv[1:])"


def profile_27b(context: Context) -> Figures:
    for name, drafter in (("MTP", []), ("DFlash2", ["--drafter", context.drafter])):
        arguments = Arguments(
            ["serve", context.model, "--random-weights", "nvfp4", "--profile", "27b", *drafter]
        )
        apply_profile(arguments)
        # The host cache takes none of the card, and pinning it would only slow the start.
        yield from peak_memory(
            name, msgspec.structs.replace(arguments.settings(), host_cache_mib=0)
        )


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
        pids, reserved, planned, weights, speeds = json.loads(engine.stdout.readline())
        # The allocator gives nothing back after loading, so the driver still sees the peak.
        peaks, total = _mib_by_process(), (before - torch.cuda.mem_get_info()[0]) / 2**20
    yield f"{name}: all that the card lost", total, "MiB"
    if prompt_tokens:
        yield f"{name}: free before the start", before / 2**20, "MiB"
        yield f"{name}: prefill of {prompt_tokens:,} tokens", speeds["prefill_tok_s"], "tok/s"
        yield f"{name}: decode there", speeds["decode_tok_s"], "tok/s"
    for rank in range(settings.tp):
        yield f"{name}, rank {rank}: weights", weights[rank], "MiB"
        yield f"{name}, rank {rank}: peak of its tensors", reserved[rank], "MiB"
        yield f"{name}, rank {rank}: peak with its CUDA context", peaks[pids[rank]], "MiB"
        yield f"{name}, rank {rank}: planned", planned[rank] + CUDA_CONTEXT_MIB, "MiB"


def _mib_by_process() -> dict[int, int]:
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(",") for line in subprocess.check_output(query, text=True).splitlines())
    return {int(pid): int(mib) for pid, mib in rows}


def hold_engine(encoded_settings: str, prompt_tokens: str) -> None:
    """Runs full and medium chunks, the largest picture, rounds and any long prompt; then waits."""
    settings = msgspec.json.decode(encoded_settings, type=Settings)
    with Core(msgspec.structs.replace(settings, devices=(0,) * settings.tp)) as core:
        generate(core, 2 * settings.prefill_chunk + 1, 4, 1)
        for shape in medium_shapes(settings.prefill_chunk):
            generate(core, shape.width, 1, 1)
        if settings.vision:
            _read_largest_picture(core)
        long = int(prompt_tokens)
        speeds = measure(core, long, NEW_TOKENS, 1, None) if long else None
        planned = [device_bytes(settings, core._ranks.plan, b) / 2**20 for b in core.budgets]
        weights = [budget.weights / 2**20 for budget in core.budgets]
        print(json.dumps([core.rank_pids, core.peak_mib(), planned, weights, speeds]), flush=True)
        sys.stdin.read()


def _read_largest_picture(core: Core) -> None:
    """It starts in the middle of a full chunk, and so outlasts two."""
    side, start = math.isqrt(core.settings.max_vision_tokens), core.settings.prefill_chunk // 2
    picture = Picture(start, side, side, bytes(3 * (side * TOKEN_PIXELS) ** 2))
    watch = Stopwatch()
    core.submit(Request([1] * (picture.stop + start), watch, max_new=4, pictures=(picture,)))
    watch.outcome()
