"""How keys and values are rounded when they enter the cache."""

import functools
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from capyflash.formats.matrix import E2M1_VALUES

TILE_TOKENS = 32
"""The kernels read keys and values this many tokens at a time."""
PAGE_TOKENS = 2 * TILE_TOKENS

_LLOYD_EDGES = (0.25825, 0.52245, 0.79960, 1.09930, 1.43715, 1.84355, 2.40080)
_LLOYD_LEVELS = (6.0, 18.0, 31.0, 44.0, 58.0, 75.0, 96.0, 127.0)


class Codec(IntEnum):
    """The kernels know these by name; see `csrc/attention/attention.h`."""

    BF16 = 0
    INT8 = 1
    FP8 = 2
    INT4 = 3
    FP4 = 4
    LLOYD4 = 5

    def group(self, head_dim: int) -> int:
        """Values that share a scale."""
        return (head_dim, 64, head_dim, 32, 16, 64)[self]

    @property
    def top_code(self) -> int:
        """The largest value before scaling."""
        return {Codec.FP8: 448, Codec.INT4: 7, Codec.FP4: 6}.get(self, 127)

    def row_bytes(self, head_dim: int) -> int:
        code_bits, scale_bytes = ((16, 0), (8, 2), (8, 2), (4, 2), (4, 1), (4, 2))[self]
        return head_dim * code_bits // 8 + head_dim // self.group(head_dim) * scale_bytes


@dataclass(frozen=True)
class KvFormat:
    """Every quantised key is Hadamard-rotated first; values only where `rotate_values` says."""

    key: Codec
    value: Codec
    rotate_values: bool = False


KV_FORMATS = {
    "bf16": KvFormat(Codec.BF16, Codec.BF16),
    "int8": KvFormat(Codec.INT8, Codec.INT8),
    "fp8": KvFormat(Codec.FP8, Codec.FP8),
    "rk8v4": KvFormat(Codec.INT8, Codec.INT4),
    "k8v4": KvFormat(Codec.FP8, Codec.FP4, rotate_values=True),
    "nvfp4": KvFormat(Codec.FP4, Codec.FP4, rotate_values=True),
    "rk4v4": KvFormat(Codec.LLOYD4, Codec.INT4),
}


def round_trip(x: Tensor, codec: Codec, rotate: bool) -> Tensor:
    """What is read back after float32 rows are stored. BF16 means unrounded on the CPU."""
    if codec is Codec.BF16:
        return x
    if rotate:
        return rotated(round_trip(rotated(x), codec, rotate=False))
    groups = x.unflatten(-1, (-1, codec.group(x.shape[-1])))
    codes, scales = _encode(groups, codec)
    return (codes * scales).flatten(-2)


def rotated(x: Tensor) -> Tensor:
    """Rows after the orthonormal Hadamard transform, which is its own inverse."""
    return x @ _hadamard(x.shape[-1])


def as_bytes(stored: Tensor, codec: Codec) -> tuple[Tensor, Tensor]:
    """Rows that the codec holds exactly, as int8 codes and one scale for each row."""
    codes, scales = _encode(stored.unflatten(-1, (-1, codec.group(stored.shape[-1]))), codec)
    widest, stretch = scales.amax(-2), 127 / codec.top_code
    factors = (scales * stretch / widest[..., None].clamp(min=1e-9)).half()
    return (codes * factors).round().flatten(-2), widest / stretch


def _encode(x: Tensor, codec: Codec) -> tuple[Tensor, Tensor]:
    peak = x.abs().amax(-1, keepdim=True)
    if codec is Codec.FP8:
        scale = (peak / 448).clamp(2**-24, 65504).half().float()
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float(), scale
    if codec is Codec.FP4:
        scale = (peak / 6).clamp(2**-9, 448).to(torch.float8_e4m3fn).float()
        size = (x / scale).abs().clamp(max=E2M1_VALUES[7])
        step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
        return (size / step).round() * step * x.sign(), scale
    if codec is Codec.LLOYD4:
        rms = x.square().mean(-1, keepdim=True).sqrt()
        level = (x.abs()[..., None] >= rms[..., None] * torch.tensor(_LLOYD_EDGES)).sum(-1)
        codes = torch.tensor(_LLOYD_LEVELS)[level] * torch.where(x < 0, -1, 1)
        scale = (x * codes).sum(-1, keepdim=True) / codes.square().sum(-1, keepdim=True)
        return codes, scale.half().float()
    top = codec.top_code
    scale = (peak / top).half().float()
    return (x / scale).nan_to_num(0, 0, 0).round().clamp(-top, top), scale


@functools.cache
def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / size**0.5
