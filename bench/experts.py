"""The 35B-A3B and the vision tower."""

import dataclasses
import functools

import torch

from bench.context import NEW_TOKENS, PROMPT_TOKENS, Context, Figures
from bench.engine import kernel_shares
from bench.memory import peak_memory
from bench.timing import repeated_ms
from capyflash.cli.bench import measure
from capyflash.engine.core import Core
from capyflash.model.vision import patches_of
from capyflash.runtime.picture import TOKEN_PIXELS
from capyflash.runtime.settings import Settings


def _settings(context: Context, **changes: object) -> Settings:
    own = dataclasses.replace(context, model=context.experts_model)
    return own.settings(random_weights="groupwise-int", **changes)


def speed(context: Context) -> Figures:
    for chunk in (1024, 4096):
        with Core(_settings(context, prefill_chunk=chunk)) as core:
            figures = measure(core, PROMPT_TOKENS, NEW_TOKENS, 1, context.ceiling)
        yield f"prefill, chunks of {chunk}", figures["prefill_tok_s"], "tok/s"
    yield "decode", figures["decode_tok_s"], "tok/s"
    yield "decode, of the read ceiling", 100 * figures["ceiling_share"], "%"


def memory(context: Context) -> Figures:
    return peak_memory("int8 cache of 131,072", _settings(context, tp=2, max_context=131072))


def breakdown(context: Context) -> Figures:
    return kernel_shares(_settings(context))


def tower(context: Context) -> Figures:
    """From pixels on the host to embeddings. Both models have the same tower."""
    side = 1024 // TOKEN_PIXELS
    pixels = torch.randint(256, (1024, 1024, 3), dtype=torch.uint8).numpy().tobytes()
    with Core(context.settings(vision=True)) as core:
        encode = core._ranks.worker.assembly.tower
        patches = functools.partial(patches_of, pixels, side, side, encode.device)
        milliseconds = core._between_steps(
            lambda: repeated_ms(lambda: encode(patches(), side, side))
        )
    yield "an image of 1024 x 1024", milliseconds, "ms"
