"""Quantising: each value becomes its nearest code, under a scale that its group shares.

The plain scale fits the group's largest value. A search also tries a few scales near that one, and
keeps whichever leaves the least squared error. A row's result depends on that row alone, and is the
same on every device.
"""

from collections.abc import Callable, Iterable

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
_E4M3_LARGEST_CODE = 0x7E

_NVFP4_SEARCH = (-1, 1, 4, 5)
"""E4M3 codes away from the plain scale. The last two put the largest value near 4, not 6."""
_INTEGER_SEARCH = (0.5, 1.0, 1.5)
"""Steps beyond the largest positive code at which to put the group's largest value."""


def quantise(
    values: Tensor, format: Format, divisor: float | None = None, search: bool = False
) -> Matrix:
    """Whole rows of finite values. NVFP4 takes one `divisor` for all rows, or finds one each."""
    values = values.float()
    if format is Format.FP8:
        return _fp8(values)
    width = values.shape[1]
    groups = F.pad(values, (0, -width % format.group)).unflatten(1, (-1, format.group))
    if format is Format.NVFP4:
        codes, scales, divisors = _nvfp4(groups, divisor, search)
        return Matrix(format, cut(codes.flatten(1), range(width)), scales, divisors)
    # At 8 bits a search gains nothing, and a file may not hold the code -128.
    codes, scales = _integers(groups, format.bits, search and format.bits < 8)
    return Matrix(format, cut(codes.flatten(1), range(width)), scales)


def nvfp4_divisor(peak: Tensor, search: bool = False) -> Tensor:
    """A power of two, so that a row's own gives the same values as that of its whole matrix."""
    room = 2 if search else 1  # The scales that a search tries must fit E4M3 too.
    return _NVFP4_PEAK / room / power_of_two_below(peak.float().clamp(min=_SMALLEST_PEAK))


def _nvfp4(groups: Tensor, divisor: float | None, search: bool) -> tuple[Tensor, Tensor, Tensor]:
    peaks = groups.abs().amax(-1)
    divisors = nvfp4_divisor(peaks.amax(1), search)
    if divisor is not None:
        divisors.fill_(divisor)
    scales = _e4m3(_over(peaks * divisors[:, None], _E2M1_MAX))
    if search:
        plain = scales.view(torch.uint8).short()
        candidates = ((plain + step).clamp_(0, _E4M3_LARGEST_CODE) for step in (0, *_NVFP4_SEARCH))
        sizes = groups.abs() * divisors[:, None, None]
        options = (code.byte().view(scales.dtype).float() for code in candidates)
        scales = _e4m3(_best_scales(sizes, options, _nearest_e2m1))
    return _e2m1(_in_units(groups, scales.float() / divisors[:, None])), scales, divisors


def _integers(groups: Tensor, bits: int, search: bool) -> tuple[Tensor, Tensor]:
    largest, peaks = 2 ** (bits - 1) - 1, groups.abs().amax(-1)
    lowest = -largest - 1 if search else -largest

    def scales_for(steps: float) -> Tensor:
        return _over(peaks, steps).clamp_(max=torch.finfo(torch.float16).max).half().float()

    def nearest(steps: Tensor) -> Tensor:
        return steps.round_().clamp_(lowest, largest)

    scales = scales_for(largest)
    if search:
        others = (scales_for(largest + extra) for extra in _INTEGER_SEARCH)
        scales = _best_scales(groups, (scales, *others), nearest)
    # By the reciprocal, as NInfer's converter does, so that ties fall the same way.
    steps = groups * _in_units(torch.ones(1, device=groups.device), scales)
    return nearest(steps).to(torch.int8), scales.half()


def _best_scales(
    groups: Tensor, candidates: Iterable[Tensor], nearest: Callable[[Tensor], Tensor]
) -> Tensor:
    """For each group, the first of the candidates that leaves the least squared error.

    Errors are counted in whole 128ths of the first scale. Their sums are then exact, so the choice
    does not depend on the order in which a device adds them.
    """
    first, *others = candidates
    unit = _over(first, 128)

    def error_of(scales: Tensor) -> Tensor:
        errors = nearest(_in_units(groups, scales)).mul_(scales[..., None]).sub_(groups)
        return _in_units(errors, unit).round_().clamp_(-512, 512).square_().sum(-1)

    best, least = first, error_of(first)
    for scales in others:
        error = error_of(scales)
        best, least = torch.where(error < least, scales, best), torch.minimum(error, least)
    return best


def _nearest_e2m1(sizes: Tensor) -> Tensor:
    """E2M1 counts in halves up to 2, in ones up to 4, and then has only 6."""
    step = power_of_two_below(sizes.clamp_(max=_E2M1_MAX).clamp(min=1)).mul_(0.5)
    return sizes.div_(step).round_().mul_(step)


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
