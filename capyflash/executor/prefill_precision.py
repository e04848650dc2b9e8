"""What `--prefill-precision` means for each weight, on the device at hand."""

import functools
import logging
from collections import Counter

import torch

from capyflash.device.devices import Device
from capyflash.device.extension import activation_dtype
from capyflash.formats.matrix import Format, Matrix
from capyflash.ops.fp8 import Fp8Prefill
from capyflash.ops.linear import linear
from capyflash.ops.nvfp4 import Nvfp4Prefill
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS, expanded
from capyflash.ops.weight import Weight
from capyflash.runtime.settings import PrefillPrecision
from capyflash.weights.rounding import quantise

log = logging.getLogger(__name__)

_LOSSY: dict[str, type[Nvfp4Prefill | Fp8Prefill]] = {"nvfp4": Nvfp4Prefill, "fp8": Fp8Prefill}
_STORED_AS = {"nvfp4": Format.NVFP4, "fp8": Format.FP8}
_NEXT_BEST = {"nvfp4": "fp8", "fp8": "bf16"}
_TRIAL_SHAPE = (288, 512)


def set_prefill_precision(weights: list[Weight], asked: PrefillPrecision, device: Device) -> None:
    """`auto` uses only formats that the device has. One asked for by name is tried in any case."""
    offered = {
        "auto": device.fast_precisions,
        "bf16": (),
        "fp8": ("fp8",),
        "nvfp4": ("nvfp4", "fp8"),
    }[asked]

    @functools.cache
    def working(precision: str) -> str:
        if precision == "bf16" or products_work(precision, device.torch):
            return precision
        log.warning(
            "%s has no working %s products; trying %s",
            device.torch,
            precision,
            _NEXT_BEST[precision],
        )
        return working(_NEXT_BEST[precision])

    shares: Counter[str] = Counter()
    for weight in weights:
        precision = working(_best_for(weight, asked, offered))
        weight.lossy = _LOSSY[precision](weight) if precision in _LOSSY else None
        shares[precision] += weight.elements
    if asked == "nvfp4" and not any(map(Nvfp4Prefill.takes, weights)):
        log.warning("--prefill-precision nvfp4 needs NVFP4 weights, and this model has none")
    if set(shares) - {"bf16"}:
        parts = (f"{size / shares.total():.0%} in {name}" for name, size in shares.most_common())
        log.info("long prompts are read %s; --prefill-precision bf16 rounds less", ", ".join(parts))


def _best_for(weight: Weight, asked: PrefillPrecision, offered: tuple[str, ...]) -> str:
    allowed = asked == "nvfp4" or weight.activation_bits == 4
    if "nvfp4" in offered and allowed and Nvfp4Prefill.takes(weight):
        return "nvfp4"
    # A file only says how far activations may be rounded, so finer weights stay as they are.
    formats = [segment.format for segment in weight.segments]
    coarse = all(f.bits <= 4 or f in (Format.FP8, Format.FP8_GROUPS) for f in formats)
    allowed = asked == "fp8" or (weight.activation_bits <= 8 and coarse)
    return "fp8" if "fp8" in offered and allowed else "bf16"


def products_work(precision: str, device: torch.device) -> bool:
    """Whether the vendor's GEMM exists on this GPU, and agrees with the CPU's rounding."""
    generator = torch.Generator().manual_seed(0)
    x, values = (
        torch.randn(rows, _TRIAL_SHAPE[1], generator=generator)
        for rows in (EXPAND_ABOVE_TOKENS + 9, _TRIAL_SHAPE[0])
    )
    # Sizes differ from group to group, so that a scale in the wrong place shows.
    x = (x * torch.rand(len(x), 32, generator=generator).repeat_interleave(16, 1)).bfloat16()
    results = []
    for place in (torch.device("cpu"), device):
        weight = _weight_of(quantise(values.to(place), _STORED_AS[precision]), place)
        weight.lossy = _LOSSY[precision](weight)
        try:
            own = x.to(place, activation_dtype(place))
            results.append(linear(own, expanded(weight, len(x))).float().cpu())
        except (RuntimeError, ValueError):
            return False
    want, got = results
    return bool((got - want).norm() < 0.03 * want.norm())


def _weight_of(matrix: Matrix, device: torch.device) -> Weight:
    weight = Weight([(matrix.format, len(matrix.codes))], matrix.codes.shape[1], device)
    weight.place(torch.empty(weight.nbytes, dtype=torch.uint8, device=device))
    weight.fill(0, matrix)
    return weight
