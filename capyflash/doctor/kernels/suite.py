"""The doctor's comparisons. The first of each family is small, and uses all its kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import get_args

import torch

from capyflash.device.devices import Device
from capyflash.doctor.finding import Verdict
from capyflash.doctor.kernels import (
    attention,
    delta_net,
    experts,
    fusions,
    linear,
    mtp_rows,
    norm,
    rounding,
    sampling,
)
from capyflash.doctor.kernels.deviation import Deviation, failures
from capyflash.executor.product_check import products_work
from capyflash.formats.kv_cache import KV_FORMATS
from capyflash.formats.matrix import GGUF_FORMATS, PLAIN_FORMATS, Format
from capyflash.ops.rounded import Rounding

Comparison = Callable[[], Iterator[Deviation]]
_FP4_SHAPES = ((160, 576), (5120, 8704))


def _for_each(
    formats: tuple[Format, ...], compare: Callable[..., Iterator[Deviation]], *shape: object
) -> dict[str, Comparison]:
    return {format.name.lower(): partial(compare, format, *shape) for format in formats}


FAMILIES: dict[str, dict[str, Comparison]] = {
    "products": {
        **_for_each(PLAIN_FORMATS, linear.products, 41, 288),
        "nvfp4, at the 27B's size": partial(
            linear.products, Format.NVFP4, 5120, 3072, (1, 8, 32, 48, 64)
        ),
    },
    "SwiGLU, embedding": _for_each(PLAIN_FORMATS, linear.swiglu_and_embedding, 128, 288),
    "gguf products": _for_each(GGUF_FORMATS, linear.products, 41, 512),
    "gguf SwiGLU, embedding": _for_each(GGUF_FORMATS, linear.swiglu_and_embedding, 96, 512),
    "rounded tokens": {
        f"{name}, {width} wide": partial(rounding.rounded_tokens, name, width)
        for width in (576, 17408)
        for name in get_args(Rounding)
    },
    "int8 weights": _for_each((*PLAIN_FORMATS, *GGUF_FORMATS), rounding.int8_weights, 48, 512),
    "int8 prefill": {
        str(shape): partial(rounding.int8_prefill, *shape)
        for shape in ((137, 96, 400), (1000, 5120, 3072), (1024, 8448, 1024))
    },
    "int8 experts": {
        "q4": partial(experts.int8_mixture, Format.Q4, 3, 1, 64, 32),
        "gguf_q4_k, 32 experts": partial(experts.int8_mixture, Format.GGUF_Q4_K, 32, 8, 512, 256),
    },
    "FP8 prefill": {
        **_for_each((*PLAIN_FORMATS, Format.GGUF_Q4_K), rounding.fp8_prefill, 96, 512),
        "fp8, at the 27B's longest sum": partial(rounding.fp8_prefill, Format.FP8, 512, 17408),
    },
    "NVFP4 operands": {
        str(shape): partial(rounding.nvfp4_operands, *shape) for shape in _FP4_SHAPES
    },
    "fusions in DeltaNet": {
        f"{name}, {shape[1]} heads": partial(fusions.in_delta_net, name, shape)
        for shape in ((1, 3, 64), (16, 48, 5120))
        for name in (None, *get_args(Rounding))
    },
    "fusions in attention": {
        f"{name}, {format}, {shape[0]} heads": partial(fusions.in_attention, name, shape, format)
        for shape, format in (((3, 1, 64), "bf16"), ((2, 1, 256), "rk8v4"), ((24, 4, 256), "int8"))
        for name in (None, *get_args(Rounding))
    },
    "NVFP4 prefill": {str(shape): partial(rounding.nvfp4_prefill, *shape) for shape in _FP4_SHAPES},
    "int8 payload": {str(width): partial(rounding.payloads, width) for width in (208, 5120)},
    "MTP's rows": {str(width): partial(mtp_rows.moves, width) for width in (208, 5120)},
    "experts": {
        **_for_each(PLAIN_FORMATS, experts.mixture, 3, 2, 64, 64),
        "nvfp4, 256 experts": partial(experts.mixture, Format.NVFP4, 256, 8, 256, 64),
    },
    "norms": {str(width): partial(norm.norms, width) for width in (576, 5120)},
    "attention": {
        f"{format}, heads of {shape[2]}": partial(attention.prefill_then_rounds, shape, format)
        for shape in ((2, 1, 64), (4, 1, 128), (6, 1, 256))
        for format in KV_FORMATS
    },
    "8-bit attention": {
        f"{format}, heads of {shape[2]}": partial(attention.prefill_in_bytes, shape, format)
        for shape in ((2, 1, 64), (4, 1, 128), (6, 1, 256))
        for format in KV_FORMATS
        if format != "bf16"
    },
    "windowed attention": {
        "causal": partial(attention.window_in_a_ring, True),
        "both ways": partial(attention.window_in_a_ring, False),
    },
    "Gated DeltaNet": {
        f"{dtype}, {shape[1]} heads": partial(delta_net.prefill_then_rounds, shape, dtype)
        for shape in ((1, 1, 208), (8, 24, 5120))
        for dtype in (torch.float32, torch.float16)
    },
    "batched DeltaNet": {
        f"{dtype}": partial(delta_net.crowded_rounds, (1, 3, 2312), dtype)
        for dtype in (torch.float32, torch.float16)
    },
    "draft convolution": {str(width): partial(norm.convolution, width) for width in (208, 5120)},
    "sampling": {f"{size} tokens": partial(sampling.tokens, size) for size in (90, 248320)},
    "draft trees": {f"{size} tokens": partial(sampling.trees, size) for size in (90, 248320)},
    "mailbox kernels": {
        str(width): partial(norm.looped_back_mailbox, width) for width in (256, 5120)
    },
}
_VENDOR_PRODUCTS = {"FP8 prefill": "fp8", "NVFP4 prefill": "nvfp4"}
"""Families that need a GEMM which a card or a build of torch may lack."""


def judge_family(name: str, device: torch.device) -> Verdict:
    with Device(device, 1, "spin").bound():
        if name in _VENDOR_PRODUCTS and not products_work(_VENDOR_PRODUCTS[name], device):
            cure = "none is needed: the engine sees this too, and prefills at a higher precision"
            return Verdict("warning", "torch has no working product of this kind here", cure)
        return judge(FAMILIES[name])


def judge(comparisons: dict[str, Comparison]) -> Verdict:
    found: list[Deviation] = []
    for variant, compare in comparisons.items():
        torch.manual_seed(0)
        found += [one._replace(case=f"{variant}: {one.case}") for one in compare()]
    if wrong := failures(found):
        case, error, limit = wrong[0]
        first = f"the first is {case}, off by {error:.2g} (limit {limit:.2g})"
        return Verdict(
            "failed", f"{len(wrong)} of {len(found)} results differ from torch's; {first}"
        )
    return Verdict("ok", f"{len(found)} results agree with torch's")
