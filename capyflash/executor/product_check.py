"""The trials that a prefill's lossy products must pass at start."""

from collections.abc import Callable

import torch
from torch import Tensor

from capyflash.device.extension import activation_dtype
from capyflash.formats.matrix import Format
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.experts import mix_experts
from capyflash.ops.fp8 import Fp8Prefill
from capyflash.ops.int8 import Int8Prefill, Int8Product
from capyflash.ops.linear import linear
from capyflash.ops.nvfp4 import Nvfp4Prefill
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS, expanded
from capyflash.ops.weight import Weight
from capyflash.weights.rounding import quantise

LOSSY: dict[str, type[Nvfp4Prefill | Fp8Prefill | Int8Prefill]] = {
    "nvfp4": Nvfp4Prefill,
    "fp8": Fp8Prefill,
    "int8": Int8Prefill,
}
_TRIAL_FORMATS = {"bf16": Format.Q4, "nvfp4": Format.NVFP4, "fp8": Format.FP8, "int8": Format.Q4}
_TRIAL_SHAPE = (288, 512)
_EXPERTS, _EXPERT_SIZE = 2, 64
_TOLERANCE = 0.03
_TIMED_SIZE, _TIMED_CALLS = 4096, 8


def products_work(precision: str, device: torch.device) -> bool:
    """Whether this GPU has such a product, and it agrees with the CPU's rounding."""
    generator = torch.Generator().manual_seed(0)
    x, values = (
        torch.randn(rows, _TRIAL_SHAPE[1], generator=generator)
        for rows in (EXPAND_ABOVE_TOKENS + 9, _TRIAL_SHAPE[0])
    )
    # Sizes differ from group to group, so that a scale in the wrong place shows.
    x = (x * torch.rand(len(x), 32, generator=generator).repeat_interleave(16, 1)).bfloat16()

    def multiply(place: torch.device) -> list[Tensor]:
        weight = _trial_weight(values.to(place), precision)
        own = x.to(place, activation_dtype(place))
        products = [expanded(weight, len(x))]
        if isinstance(weight.lossy, Int8Prefill) and own.is_cuda:
            # Each shape of tile is a kernel of its own, and a product's size picks one.
            products = [Int8Product(weight.lossy.expand(), wide) for wide in (False, True)]
        return [linear(own, product) for product in products]

    return _agrees_with_cpu(multiply, device)


def int8_experts_work(device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)
    tokens, rows = MAX_ROUND_TOKENS + 9, (_EXPERTS + 1) * _EXPERT_SIZE
    x, gate_up, down = (
        torch.randn(count, _EXPERT_SIZE, generator=generator) for count in (tokens, 2 * rows, rows)
    )
    scores = torch.randn(1, tokens, _EXPERTS + 1, generator=generator)

    def mix(place: torch.device) -> list[Tensor]:
        banks = (_trial_weight(values.to(place), "int8") for values in (gate_up, down))
        own = x.bfloat16().to(place, activation_dtype(place))
        return [mix_experts(own, scores.to(place), 1, *banks)]

    return _agrees_with_cpu(mix, device)


def _agrees_with_cpu(compute: Callable[[torch.device], list[Tensor]], device: torch.device) -> bool:
    [want] = compute(torch.device("cpu"))
    try:
        errors = [(got.float().cpu() - want).norm() for got in compute(device)]
    except (RuntimeError, ValueError):
        return False
    return all(error < _TOLERANCE * want.norm() for error in errors)


def product_rates(device: torch.device) -> dict[str, float]:
    """The TFLOP/s of each prefill product that works on this GPU, its tokens' rounding included."""
    values = torch.randn(_TIMED_SIZE, _TIMED_SIZE, device=device)
    x, rates = values.bfloat16(), {}
    for precision in ("bf16", "int8", "fp8", "nvfp4"):
        if not products_work(precision, device):
            continue
        product = expanded(_trial_weight(values, precision), len(x))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        linear(x, product)
        start.record()
        for _ in range(_TIMED_CALLS):
            linear(x, product)
        end.record()
        end.synchronize()
        rates[precision] = 2 * _TIMED_SIZE**3 * _TIMED_CALLS / start.elapsed_time(end) / 1e9
    return rates


def _trial_weight(values: torch.Tensor, precision: str) -> Weight:
    matrix = quantise(values, _TRIAL_FORMATS[precision])
    weight = Weight([(matrix.format, len(values))], values.shape[1], values.device)
    weight.place(torch.empty(weight.nbytes, dtype=torch.uint8, device=values.device))
    weight.fill(0, matrix)
    weight.lossy = LOSSY[precision](weight) if precision in LOSSY else None
    return weight
