"""Weights made up on the device, to time a model without downloading it.

Every code is a hash of its parameter's name, row and column. A generator's stream would differ
with the slice and with the device; this way every split on every card holds the same model.
"""

import functools
import math
import re
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from capyflash.errors import ModelError, SettingsError
from capyflash.formats.matrix import E2M1_VALUES, Format, Matrix
from capyflash.weights.blocks import columns_of_blocks, groups_of
from capyflash.weights.checkpoint import CPU, Checkpoint
from capyflash.weights.families import family_of
from capyflash.weights.proposal import MAX_ROWS
from capyflash.weights.recipes import Recipe, usual_activation_bits

MOMENTS = {  # The mean and deviation of parameters other than projections. The first match wins.
    ".*/a_log": (1.0, 0.5),
    ".*/dt_bias": (-4.5, 1.0),
    ".*_bias": (0.0, 0.02),
    ".*/(convolution|base_kernel)": (0.0, 0.5),
    r".*norm(\d?_weight)?": (1.0, 0.05),
}
OFFSET_NORM = "(text|mtp)/.*_norm"
"""The norms that a family with `norm_offset` applies as `1 + weight`."""


class RandomCheckpoint(Checkpoint):
    """Any parameter of the given components, in whatever shape is asked for."""

    def __init__(
        self,
        name: str,
        configs: dict[str, dict[str, Any]],
        resource: Callable[[str], bytes | None],
        recipe: Recipe,
    ):
        self.name = name
        self.configs = configs
        self._resource = resource
        self._recipe = recipe.for_model(configs)
        self._text = configs.get("text", {})
        if isinstance(vocabulary := self._text.get("vocab_size"), int):
            self.proposal_rows = MAX_ROWS if vocabulary > MAX_ROWS else vocabulary // 2

    def resource(self, name: str) -> bytes | None:
        return self._resource(name)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name == "proposal/token_ids":
            # The lowest ids are never padding; real lists are unsorted.
            order = torch.Generator().manual_seed(0)
            return torch.randperm(shape[0], generator=order, dtype=torch.int32, device="cpu")
        height, width = math.prod(shape[:-1]), math.prod(shape[-1:])
        whole = self.matrix(name, (height, width), range(height), range(width), torch.device("cpu"))
        return whole.decode().view(shape)

    def formats(self, name: str, shape: tuple[int, int]) -> list[tuple[range, Format]]:
        format = self._recipe.format_of(self._stored_name(name))
        if format.is_gguf and shape[1] % format.group:
            raise SettingsError(
                f"{name} has {shape[1]} columns, and {format.name.lower()} needs a multiple of "
                f"{format.group}; choose another recipe"
            )
        return [(range(shape[0]), format)]

    def matrix(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, device: torch.device
    ) -> Matrix:
        name = self._stored_name(name)
        format = self._recipe.format_of(name)
        mean, deviation = self._moments(name, inputs=shape[1])
        if format.is_gguf:
            groups = groups_of(columns, format)
            blocks = _blocks(format, name, rows, groups, deviation / _block_rms(format), device)
            return columns_of_blocks(format, blocks, groups.start, columns)
        noise = _noise(name, rows, columns, device)
        if format is Format.DENSE:
            return _dense(noise, mean, deviation)
        if format is Format.FP8:
            return _fp8(noise, deviation)
        groups = groups_of(columns, format)
        scale_noise = _noise(f"{name}/scales", rows, groups, device)
        if format is Format.NVFP4:
            return _nvfp4(noise, scale_noise, deviation)
        return _integers(format, noise, scale_noise, deviation)

    def activation_bits(self, name: str, shape: tuple[int, int]) -> int:
        return usual_activation_bits(self._recipe.format_of(self._stored_name(name)))

    def _stored_name(self, name: str) -> str:
        if name.split("/")[0] not in {*self.configs, "proposal"}:
            raise ModelError(f"{self.name} has no tensor {name}; use a config that describes it")
        tied = name == "text/output_head" and self._text.get("tie_word_embeddings")
        return "text/token_embedding" if tied else name

    def _moments(self, name: str, inputs: int) -> tuple[float, float]:
        """Projections keep their input's size, so activations stay near 1 at any depth."""
        if re.fullmatch(OFFSET_NORM, name) and family_of(self._text.get("model_type")).norm_offset:
            return 0.0, 0.05
        matches = (moments for pattern, moments in MOMENTS.items() if re.fullmatch(pattern, name))
        return next(matches, (0.0, inputs**-0.5))


def _noise(name: str, rows: range, columns: range, device: torch.device) -> Tensor:
    """Uniform int8, hashed four columns at a time."""
    first, skipped = divmod(columns.start, 4)
    row_keys = _mix(_mixed(rows, device) ^ (zlib.crc32(name.encode()) >> 1))
    words = _mix(row_keys[:, None] ^ _mixed(range(first, -(-columns.stop // 4)), device))
    return words.view(torch.int8)[:, skipped : skipped + len(columns)].contiguous()


@functools.lru_cache(16)
def _mixed(numbers: range, device: torch.device) -> Tensor:
    """This is cached, since thousands of small experts have the same shape."""
    return _mix(torch.arange(numbers.start, numbers.stop, dtype=torch.int32, device=device))


def _mix(words: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in place. The masks make the signed shifts logical."""
    for shift, factor in ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32), (16, 1)):
        words ^= (words >> shift).bitwise_and_(2 ** (32 - shift) - 1)
        words *= factor
    return words


def _rms(values: range | tuple[float, ...]) -> float:
    return math.sqrt(sum(value * value for value in values) / len(values))


_INT8_RMS = _rms(range(-128, 128))


def _dense(noise: Tensor, mean: float, deviation: float) -> Matrix:
    values = noise.bfloat16().add_(0.5).mul_(deviation / _INT8_RMS).add_(mean)
    return Matrix(Format.DENSE, values)


def _fp8(noise: Tensor, deviation: float) -> Matrix:
    codes = noise.bfloat16().add_(0.5).to(torch.float8_e4m3fn)
    return Matrix(Format.FP8, codes, row_scales=_each_row(noise, deviation / _INT8_RMS))


def _nvfp4(noise: Tensor, scale_noise: Tensor, deviation: float) -> Matrix:
    codes = noise.view(torch.uint8).bitwise_and_(15)
    scales = scale_noise.bitwise_and_(7).add_(8).float().to(torch.float8_e4m3fn)
    divisor = _rms(E2M1_VALUES) * _rms(range(8, 16)) / deviation
    return Matrix(Format.NVFP4, codes, scales, _each_row(noise, divisor))


def _integers(format: Format, noise: Tensor, scale_noise: Tensor, deviation: float) -> Matrix:
    limit = 2 ** (format.bits - 1)
    codes = noise.bitwise_right_shift_(8 - format.bits)
    codes.masked_fill_(codes == -limit, 0)  # This code has no opposite, so it would bias sums.
    scales = scale_noise.float().div_(512).add_(1).mul_(deviation / _rms(range(1 - limit, limit)))
    return Matrix(format, codes, scales.half())


def _blocks(
    format: Format, name: str, rows: range, blocks: range, factor: float, device: torch.device
) -> Tensor:
    """Any bytes are valid codes. Factors have either sign, since few types' levels average zero."""
    kind = format.blocks
    noise = _noise(name, rows, range(blocks.start * kind.size, blocks.stop * kind.size), device)
    halves = kind.split(noise).view(torch.float16)
    factors = torch.where(kind.split(noise)[..., kind.factors_at[0]] < 0, -factor, factor)
    for offset in kind.factors_at:
        halves[..., offset // 2] = factors
    return noise.view(torch.uint8)


@functools.cache
def _block_rms(format: Format) -> float:
    """The root mean square of random blocks whose factor is 1."""
    values = format.blocks.decode(_blocks(format, "", range(64), range(4), 1.0, CPU))
    return math.sqrt(values.double().square().mean())


def _each_row(matrix: Tensor, value: float) -> Tensor:
    return torch.full((len(matrix),), value, dtype=torch.float32, device=matrix.device)
