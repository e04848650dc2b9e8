"""Quantising: each value to its nearest code, under scales set by the largest value near it.

A row's result depends on that row alone, and is the same on every device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.formats.matrix import Format, Matrix
from capyflash.weights.blocks import cut, power_of_two_below

_E4M3_MAX = 448.0
_E2M1_MAX = 6.0
_NVFP4_PEAK = 1024.0
"""A row's peak is scaled to between this and twice this, so its group scales fit E4M3."""
_SMALLEST_PEAK = 2.0**-60


def quantise(values: Tensor, format: Format, divisor: float | None = None) -> Matrix:
    """Whole rows of finite values. NVFP4 takes one `divisor` for all rows, or finds one each."""
    values = values.float()
    if format is Format.FP8:
        return _fp8(values)
    width = values.shape[1]
    groups = F.pad(values, (0, -width % format.group)).unflatten(1, (-1, format.group))
    peaks = groups.abs().amax(-1)
    if format is Format.NVFP4:
        divisors = nvfp4_divisor(peaks.amax(1))
        if divisor is not None:
            divisors.fill_(divisor)
        scales = _e4m3(_over(peaks * divisors[:, None], _E2M1_MAX))
        codes = _e2m1(_in_units(groups, scales.float() / divisors[:, None]))
        return Matrix(format, cut(codes.flatten(1), range(width)), scales, divisors)
    largest = 2 ** (format.bits - 1) - 1
    scales = _over(peaks, largest).clamp_(max=torch.finfo(torch.float16).max).half()
    # By the reciprocal, as NInfer's converter does, so that ties fall the same way.
    steps = groups * _in_units(torch.ones(1, device=values.device), scales.float())
    codes = steps.round_().clamp_(-largest, largest).to(torch.int8)
    return Matrix(format, cut(codes.flatten(1), range(width)), scales)


def nvfp4_divisor(peak: Tensor) -> Tensor:
    """A power of two, so that a row's own gives the same values as that of its whole matrix."""
    return _NVFP4_PEAK / power_of_two_below(peak.float().clamp(min=_SMALLEST_PEAK))


def _fp8(values: Tensor) -> Matrix:
    scales = _over(values.abs().amax(1), _E4M3_MAX).bfloat16().float()
    return Matrix(Format.FP8, _e4m3(_in_units(values, scales)), row_scales=scales)


def _over(values: Tensor, number: float) -> Tensor:
    """A true division. CUDA would multiply by the reciprocal, and round differently."""
    return values / torch.full_like(values, number)


def _in_units(values: Tensor, units: Tensor) -> Tensor:
    return values / units.masked_fill(units == 0, torch.inf)[..., None]


def _e4m3(values: Tensor) -> Tensor:
    return values.clamp_(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)


def _e2m1(values: Tensor) -> Tensor:
    """Codes count halves up to 2, ones up to 4 and twos beyond. Ties go to the even code."""
    size = values.abs()
    codes = torch.minimum((2 * size).round_(), size.round().add_(2))
    codes = torch.minimum(codes, size.mul_(0.5).round_().add_(4)).clamp_(max=7)
    return codes.to(torch.uint8) | (values < 0).to(torch.uint8) << 3
