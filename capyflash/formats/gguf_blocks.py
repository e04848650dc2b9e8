"""ggml's quantised blocks, taken apart into the few kinds of field that all of them are made of.

    value = ±level(code) * (scale + scale_bias) * factor * unit  -  minimum * minimum_factor

The lookup tables are those of the `gguf` package, which is imported when one is first needed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Codes(NamedTuple):
    codes: Tensor
    """A code is its level plus `zero`. In a type with a table, it picks a row of levels."""
    signs: Tensor | None = None
    """One for each value; 1 negates."""


class Scales(NamedTuple):
    scales: Tensor
    """Integers, or the float16 factors of a type that has no scales below them."""
    factors: Tensor | None = None
    minimums: Tensor | None = None
    minimum_factors: Tensor | None = None


@dataclass(frozen=True)
class BlockType:
    """Both parsers take uint8 `[..., size]`, and give fields whose last axes span a block."""

    name: str
    values: int
    size: int
    codes: Callable[[Tensor], Codes]
    scales: Callable[[Tensor], Tensor | tuple[Tensor, Tensor]] | None
    factors_at: tuple[int, ...]
    """Offsets of the float16 factor, and of the minimums' factor."""
    zero: int = 0
    scale_bias: float = 0
    unit: float = 1

    def split(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (-1, self.size))

    def read_codes(self, rows: Tensor) -> Codes:
        """Of rows of whole blocks, as `[rows, fields]`."""
        codes, signs = self.codes(self.split(rows))
        return Codes(codes.flatten(1), None if signs is None else signs.flatten(1))

    def read_scales(self, rows: Tensor) -> Scales:
        blocks = self.split(rows)
        factors = [_half(blocks[..., at : at + 2]) for at in self.factors_at]
        if self.name == "iq1_m":  # its factor is scattered over the top nibbles of four words
            factors = [_half(blocks[..., 49::4] >> 4 | blocks[..., 51::4] & 0xF0)]
        if self.scales is None:  # A second float16 is added, where a minimum is subtracted.
            return Scales(factors[0], minimums=-factors[1] if factors[1:] else None)
        scales = self.scales(blocks)
        if isinstance(scales, Tensor):
            return Scales(scales.flatten(1), *factors)
        return Scales(scales[0].flatten(1), factors[0], scales[1].flatten(1), factors[1])

    def is_finite(self, rows: Tensor) -> bool:
        scales, *factors = self.read_scales(rows)
        if (table := scale_table(self.name, rows.device)) is not None:
            scales = (table * level_table(self.name, rows.device).max())[scales.int()]
        floats = (f for f in (scales, *factors) if f is not None and f.is_floating_point())
        return all(field.isfinite().all() for field in floats)

    def decode(self, rows: Tensor) -> Tensor:
        """Float32, with the bits that ggml gives."""
        codes, signs = self.read_codes(rows)
        scales, factors, minimums, minimum_factors = self.read_scales(rows)
        if self.zero or minimums is not None:
            values = codes.float() - self.zero
        else:
            values = level_table(self.name, rows.device)[codes.int()].flatten(1)
        if signs is not None:
            values *= 1 - 2 * signs.view(torch.int8)
        if (table := scale_table(self.name, rows.device)) is not None:
            scales = table[scales.int()]
        if factors is not None:
            scales = _times(scales.float() + self.scale_bias, factors.float() * self.unit)
        values = _times(values, scales.float())
        if minimums is not None:
            groups = minimums.float()
            if minimum_factors is not None:
                groups = _times(groups, minimum_factors.float())
            values.unflatten(1, (groups.shape[1], -1)).sub_(groups[..., None])
        return values


@functools.cache
def level_table(name: str, device: torch.device) -> Tensor:
    """Float32 `[codes, values of a code]`, all of them small integers."""
    kind = _ggml("iq4_nl" if name == "iq4_xs" else name)
    if hasattr(kind, "kvalues"):
        return torch.tensor(kind.kvalues, dtype=torch.float32, device=device)[:, None]
    kind.init_grid()
    grid = torch.tensor(kind.grid[0, 0], device=device)
    if hasattr(kind, "delta"):  # a code's top bit turns the shift round; levels count in shifts
        steps = grid / float(kind.delta)
        return torch.cat((steps + 1, steps - 1))
    return grid


@functools.cache
def scale_table(name: str, device: torch.device) -> Tensor | None:
    """What each scale is worth, in the types whose scales are 8-bit floats."""
    if (convert := {"mxfp4": "e8m0_to_fp32_half", "nvfp4": "ue4m3_to_fp32"}.get(name)) is None:
        return None
    values = getattr(_ggml(name), convert)(torch.arange(256, dtype=torch.uint8).numpy())
    return torch.tensor(values, dtype=torch.float32, device=device)


@functools.cache
def _sign_table(device: torch.device) -> Tensor:
    """Eight signs from the seven that are stored."""
    return torch.tensor(list(_ggml("iq2_xxs").ksigns), dtype=torch.uint8, device=device)


def _ggml(name: str) -> Any:
    from gguf import quants  # slow to import

    return getattr(quants, name.upper())


def _times(values: Tensor, groups: Tensor) -> Tensor:
    return (values.unflatten(1, (groups.shape[1], -1)) * groups[..., None]).flatten(1)


def _half(pairs: Tensor) -> Tensor:
    return pairs.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.float16)


def _fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Of each `run` bytes, every byte's lowest field, then every byte's next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.unflatten(-1, (-1, 1, run)) >> shifts).bitwise_and_(2**bits - 1).flatten(-3)


def _word_fields(data: Tensor, word_bytes: int, bits: int) -> Tensor:
    """The four lowest fields of each little-endian word, as int32."""
    octets = data.unflatten(-1, (-1, word_bytes)).int()
    words = functools.reduce(Tensor.__or__, (octets[..., i] << 8 * i for i in range(word_bytes)))
    shifts = torch.arange(0, 4 * bits, bits, dtype=torch.int32, device=data.device)
    return (words[..., None] >> shifts & 2**bits - 1).flatten(-2)


def three_bit_fields(packed: Tensor) -> Tensor:
    """One uint8 for each field of a little-endian bit stream. Three bytes hold eight fields."""
    octets = packed.unflatten(-1, (-1, 3)).int()
    words = octets[..., 0] | octets[..., 1] << 8 | octets[..., 2] << 16
    shifts = torch.arange(0, 24, 3, dtype=torch.int32, device=packed.device)
    return (words[..., None] >> shifts & 7).flatten(-2).to(torch.uint8)


def _indices(low: Tensor, high: Tensor) -> Tensor:
    return low.short() | high.short() << 8


def _signs(sevens: Tensor) -> Tensor:
    return _fields(_sign_table(sevens.device)[sevens.int()], 1)


def _scales_and_minimums(b: Tensor) -> tuple[Tensor, Tensor]:
    """Six bits each: four whole, then four whose top bits lie above those."""
    scales, minimums, nibbles = b[..., 4:8], b[..., 8:12], b[..., 12:16]
    return (
        torch.cat((scales & 63, nibbles & 15 | scales >> 6 << 4), -1),
        torch.cat((minimums & 63, nibbles >> 4 | minimums >> 6 << 4), -1),
    )


def _iq2_xxs(b: Tensor) -> Codes:
    groups = b[..., 2:].unflatten(-1, (8, 8))
    return Codes(groups[..., :4], _signs(_word_fields(groups[..., 4:], 4, 7)))


def _iq2_xs(b: Tensor) -> Codes:
    low, high = b[..., 2:66:2], b[..., 3:66:2]
    return Codes(_indices(low, high & 1), _signs(high >> 1))


def _iq1_s(b: Tensor) -> Codes:
    turned = (b[..., 35::2] >> 7 << 3).repeat_interleave(4, dim=-1)
    return Codes(_indices(b[..., 2:34], _word_fields(b[..., 34:], 2, 3) | turned))


def _nibbles(start: int, run: int = 16) -> Callable[[Tensor], Codes]:
    return lambda b: Codes(_fields(b[..., start:], 4, run))


# fmt: off
BLOCK_TYPES = {kind.name: kind for kind in (
    BlockType("q2_k", 256, 84,
              lambda b: Codes(_fields(b[..., 16:80], 2, 32)),
              lambda b: (b[..., :16] & 15, b[..., :16] >> 4), (80, 82)),
    BlockType("q3_k", 256, 110,
              lambda b: Codes(_fields(b[..., 32:96], 2, 32) | _fields(b[..., :32], 1, 32) << 2),
              lambda b: _fields(b[..., 96:104], 4, 8) | _fields(b[..., 104:108], 2, 4) << 4,
              (108,), zero=4, scale_bias=-32),
    BlockType("q4_k", 256, 144, _nibbles(16, 32), _scales_and_minimums, (0, 2)),
    BlockType("q5_k", 256, 176,
              lambda b: Codes(_fields(b[..., 48:], 4, 32) | _fields(b[..., 16:48], 1, 32) << 4),
              _scales_and_minimums, (0, 2)),
    BlockType("q6_k", 256, 210,
              lambda b: Codes(_fields(b[..., :128], 4, 64) | _fields(b[..., 128:192], 2, 32) << 4),
              lambda b: b[..., 192:208] ^ 128, (208,), zero=32, scale_bias=-128),
    BlockType("iq1_s", 256, 50, _iq1_s,
              lambda b: b[..., 35::2] >> 4 & 7, (0,), scale_bias=0.5, unit=1 / 4),
    BlockType("iq1_m", 256, 56,
              lambda b: Codes(_indices(b[..., :32], _fields(b[..., 32:48], 4))),
              lambda b: _word_fields(b[..., 48:], 2, 3), (), scale_bias=0.5, unit=1 / 4),
    BlockType("iq2_xxs", 256, 66, _iq2_xxs,
              lambda b: b[..., 9::8] >> 4, (0,), scale_bias=0.5, unit=1 / 4),
    BlockType("iq2_xs", 256, 74, _iq2_xs,
              lambda b: _fields(b[..., 66:], 4), (0,), scale_bias=0.5, unit=1 / 4),
    BlockType("iq2_s", 256, 82,
              lambda b: Codes(_indices(b[..., 2:34], _fields(b[..., 66:74], 2)),
                              _fields(b[..., 34:66], 1)),
              lambda b: _fields(b[..., 74:], 4), (0,), scale_bias=0.5, unit=1 / 4),
    BlockType("iq3_xxs", 256, 98,
              lambda b: Codes(b[..., 2:66], _signs(_word_fields(b[..., 66:], 4, 7))),
              lambda b: b[..., 69::4] >> 4, (0,), scale_bias=0.5, unit=1 / 2),
    BlockType("iq3_s", 256, 110,
              lambda b: Codes(_indices(b[..., 2:66], _fields(b[..., 66:74], 1)),
                              _fields(b[..., 74:106], 1)),
              lambda b: _fields(b[..., 106:], 4), (0,), scale_bias=0.5, unit=2),
    BlockType("iq4_xs", 256, 136, _nibbles(8),
              lambda b: _fields(b[..., 4:8], 4) | _fields(b[..., 2:4], 2) << 4,
              (0,), scale_bias=-32),
    BlockType("iq4_nl", 32, 18, _nibbles(2), None, (0,)),
    BlockType("q4_0", 32, 18, _nibbles(2), None, (0,), zero=8),
    BlockType("q5_0", 32, 22,
              lambda b: Codes(_fields(b[..., 6:], 4, 16) | _fields(b[..., 2:6], 1) << 4),
              None, (0,), zero=16),
    BlockType("q4_1", 32, 20, _nibbles(4), None, (0, 2)),
    BlockType("q5_1", 32, 24,
              lambda b: Codes(_fields(b[..., 8:], 4, 16) | _fields(b[..., 4:8], 1) << 4),
              None, (0, 2)),
    # This one is not ggml's. It is a group of a `.ninfer` file's 3-bit codes, and then their scale.
    BlockType("q3_g128", 128, 50, lambda b: Codes(three_bit_fields(b[..., :48]) ^ 4),
              lambda b: torch.ones_like(b[..., :1]), (48,), zero=4),
    BlockType("q8_0", 32, 34, lambda b: Codes(b[..., 2:] ^ 128), None, (0,), zero=128),
    BlockType("mxfp4", 32, 17, _nibbles(1), lambda b: b[..., :1], ()),
    BlockType("nvfp4", 64, 36, _nibbles(4, 8), lambda b: b[..., :4], ()),
)}
# fmt: on
