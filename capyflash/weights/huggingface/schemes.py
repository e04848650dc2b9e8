"""The ways in which a linear module is stored quantised, told apart by the tensors present.

One file may mix several, and its name and config often mislead. Making a scheme checks dtypes and
shapes; values are checked as they are read.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.formats.gguf_blocks import three_bit_fields
from capyflash.formats.matrix import Format, Matrix
from capyflash.weights.blocks import (
    E4M3_NAN,
    bit_fields,
    cut,
    groups_of,
    power_of_two_below,
)
from capyflash.weights.huggingface.quantization_config import INTEGER_BITS, QuantizationConfig
from capyflash.weights.huggingface.shards import FLOATS, Shards

CODE_ROLES = ("weight", "weight_packed", "qweight")

IGNORED_ROLES = {
    *("input_scale", "input_zero_point", "input_global_scale", "output_scale"),  # activations
    *("k_scale", "v_scale"),  # a static FP8 cache
    "weight_shape",  # The config gives it.
    "bias",  # a parameter of its own
}

_ONE_NUMBER = ((), (1,))
_LARGEST_GROUP_SCALE = 2.0**14
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class Scheme(ABC):
    """One quantised module of shape `[height, width]`."""

    format: Format

    def __init__(
        self, shards: Shards, config: QuantizationConfig, module: str, shape: tuple[int, ...]
    ):
        self._shards, self._config, self._module = shards, config, module
        self._roles = shards.modules[module]
        self._height, self._width = shape
        self.used_roles: set[str] = set()
        self._check()

    @abstractmethod
    def _check(self) -> None: ...

    @abstractmethod
    def block(self, rows: range, columns: range, device: torch.device) -> Matrix: ...

    def activation_bits(self) -> int:
        return 16

    def input_divisor(self) -> float | None:
        return None

    def _expect(
        self, role: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]
    ) -> tuple[int, ...]:
        self.used_roles.add(role)
        return self._shards.check(f"{self._module}.{role}", dtypes, *shapes)

    def _view(self, role: str) -> Tensor:
        return self._shards.view(f"{self._module}.{role}")

    def _bytes(self, role: str, rows: range, device: torch.device) -> Tensor:
        return self._view(role)[rows.start : rows.stop].to(device, copy=True).view(torch.uint8)

    def _require(self, valid: Tensor, role: str) -> None:
        self._shards.require(valid, f"{self._module}.{role}")

    def _span(self, role: str, total: int, scales: int, unit: int = 1) -> int:
        """How many of `total` rows or columns share each scale: a multiple of `unit`, or all."""
        if scales == 1:
            return total
        # The count alone does not tell a short last block from even ones.
        sizes = [*self._config.block_sizes, *([total // scales] if 0 < scales <= total else [])]
        size = next((size for size in sizes if -(-total // size) == scales), None)
        if size is None or size % unit:
            what = f"{self._module}.{role} has {scales} scales for {total} weights"
            raise self._shards.unsupported(what)
        return size

    def _spread(self, values: Tensor, span: int, columns: range) -> Tensor:
        """From a value for each `span` columns to one for each of the format's groups."""
        groups = groups_of(columns, self.format)
        starts = torch.arange(groups.start, groups.stop, device=values.device) * self.format.group
        return values[:, starts // span]

    def _as_halves(self, role: str, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Whole rows of scales, as float16 times a factor for each row.

        The factor is a power of two that lifts BF16 scales clear of float16's subnormals.
        """
        scales = scales.float().contiguous()
        self._require(scales.isfinite(), role)
        factors = power_of_two_below(scales.abs().amax(1)) / _LARGEST_GROUP_SCALE
        factors.masked_fill_(factors == 0, 1)
        lifted = scales / factors[:, None]
        halves = lifted.half()
        if not torch.equal(halves.float(), lifted):
            self._shards.warn_once("its group scales are rounded to float16's 11 bits")
        return halves, factors


class Fp8(Scheme):
    """E4M3 codes times a scale for the tensor, for each row, or for each block."""

    def _check(self) -> None:
        self._expect("weight", ("F8_E4M3",), (self._height, self._width))
        # Despite its name, `weight_scale_inv` multiplies too.
        self._scale = "weight_scale_inv" if "weight_scale_inv" in self._roles else "weight_scale"
        shape = self._expect(self._scale, FLOATS)
        if len(shape) > 2:
            raise self._shards.unsupported(f"{self._module}.{self._scale} has shape {list(shape)}")
        self._grid = (*shape, 1, 1)[:2]
        self._rows = self._span(self._scale, self._height, self._grid[0])
        self._columns = self._span(self._scale, self._width, self._grid[1], Format.FP8_GROUPS.group)
        self.format = Format.FP8 if self._grid[1] == 1 else Format.FP8_GROUPS

    def block(self, rows: range, columns: range, device: torch.device) -> Matrix:
        codes = cut(self._bytes("weight", rows, device), columns)
        self._require((codes & E4M3_NAN) != E4M3_NAN, "weight")
        codes = codes.view(torch.float8_e4m3fn)
        bands = torch.arange(rows.start, rows.stop, device="cpu") // self._rows
        scales = self._view(self._scale).view(self._grid)[bands].to(device, torch.float32)
        self._require(scales.isfinite() & (scales >= 0), self._scale)
        if self.format is Format.FP8:
            return Matrix(self.format, codes, row_scales=scales.flatten())
        halves, factors = self._as_halves(self._scale, scales)
        return Matrix(self.format, codes, self._spread(halves, self._columns, columns), factors)

    def activation_bits(self) -> int:
        return 8 if "input_scale" in self._roles or self._config.rounds_fp8_inputs else 16


class Nvfp4(Scheme):
    """As compressed-tensors stores it: the global scales divide."""

    format = Format.NVFP4
    _CODES, _GLOBAL, _INPUT = "weight_packed", "weight_global_scale", "input_global_scale"

    def _check(self) -> None:
        groups = -(-self._width // self.format.group)
        self._expect(self._CODES, ("U8",), (self._height, -(-self._width // 2)))
        self._expect("weight_scale", ("F8_E4M3",), (self._height, groups))
        self._expect(self._GLOBAL, FLOATS, *_ONE_NUMBER)

    def block(self, rows: range, columns: range, device: torch.device) -> Matrix:
        codes = bit_fields(self._bytes(self._CODES, rows, device), 4, columns)
        scales = cut(self._bytes("weight_scale", rows, device), groups_of(columns, self.format))
        self._require(scales < E4M3_NAN, "weight_scale")
        divisors = torch.full((len(rows),), self._divisor(self._GLOBAL), device=device)
        return Matrix(self.format, codes, scales.view(torch.float8_e4m3fn), divisors)

    def activation_bits(self) -> int:
        return 4 if self._INPUT in self._roles else 16

    def input_divisor(self) -> float | None:
        if self._INPUT not in self._roles:
            return None
        self._expect(self._INPUT, FLOATS, *_ONE_NUMBER)
        return self._divisor(self._INPUT)

    def _divisor(self, role: str) -> float:
        divisor = self._as_divisor(self._view(role).float())
        self._require(divisor.isfinite() & (divisor > 0), role)
        return divisor.item()

    def _as_divisor(self, stored: Tensor) -> Tensor:
        return stored


class ModelOptNvfp4(Nvfp4):
    """The global scales multiply."""

    _CODES, _GLOBAL, _INPUT = "weight", "weight_scale_2", "input_scale"

    def _as_divisor(self, stored: Tensor) -> Tensor:
        self._shards.warn_once(
            "its NVFP4 scales are held as reciprocals, which can change float32's last bit"
        )
        return 1 / stored


class Integers(Scheme):
    """Unsigned codes of 3, 4 or 8 bits, less a zero point, times a scale for each group."""

    _SCALES: str
    _bits = 4

    def _expect_packed(self, role: str, shape_of: Callable[[int], tuple[int, int]]) -> None:
        """Tells the codes' width from the tensor's shape, since a config may mix several."""
        shapes: dict[tuple[int, ...], int] = {
            shape_of(_words(self._width, bits)): bits for bits in INTEGER_BITS
        }
        self._bits = shapes[self._expect(role, ("I32",), *shapes)]

    def _choose_format(self, groups: int, symmetric: bool) -> None:
        self._groups, self._symmetric = groups, symmetric
        self._group = self._span(self._SCALES, self._width, groups, Format.Q4_ZEROS.group)
        if self._bits == 8:
            if not symmetric:
                raise self._shards.unsupported(f"{self._module} has 8-bit codes with zero points")
            self.format = Format.Q8
            return
        if self._bits == 3:
            self._shards.warn_once("its 3-bit codes keep their values, but take 4 bits on the GPU")
        wide = groups == 1 or self._group % Format.Q4.group == 0
        self.format = Format.Q4 if symmetric and wide else Format.Q4_ZEROS
        if self.format is Format.Q4_ZEROS and self._width % self.format.group:
            raise self._shards.unsupported(f"{self._module} has zero points and a ragged width")

    def _expect_groups_in_order(self, role: str) -> None:
        """Activation ordering scatters a group over its row, and the kernels need it whole."""
        if role in self._roles:
            self._expect(role, ("I32",), (self._width,))
            groups = self._view(role)
            in_order = torch.arange(self._width, device="cpu") // self._group
            if not ((groups == in_order).all() or (groups == -1).all()):
                raise self._shards.unsupported(f"{self._module}.{role} permutes the groups")

    def block(self, rows: range, columns: range, device: torch.device) -> Matrix:
        codes = self._codes(rows, columns, device)
        halves, factors = self._as_halves(self._SCALES, self._scales(rows).to(device))
        scales = self._spread(halves, self._group, columns)
        middle = 2 ** (self._bits - 1)
        if self.format is not Format.Q4_ZEROS:
            return Matrix(self.format, (codes - middle).view(torch.int8), scales, factors)
        if self._symmetric:
            zeros = torch.full_like(scales, middle, dtype=torch.uint8)
        else:
            zeros = self._spread(self._zeros(rows, device), self._group, columns)
        return Matrix(self.format, codes, scales, factors, zeros)

    @abstractmethod
    def _codes(self, rows: range, columns: range, device: torch.device) -> Tensor: ...

    @abstractmethod
    def _scales(self, rows: range) -> Tensor: ...

    @abstractmethod
    def _zeros(self, rows: range, device: torch.device) -> Tensor: ...


class PackQuantized(Integers):
    """compressed-tensors: codes are packed along a row, zero points down a column."""

    _SCALES = "weight_scale"

    def _check(self) -> None:
        self._check_codes()
        groups = (1, *self._expect(self._SCALES, FLOATS))[-1]
        self._expect(self._SCALES, FLOATS, (self._height, groups))
        self._choose_format(groups, symmetric="weight_zero_point" not in self._roles)
        if not self._symmetric:
            self._expect("weight_zero_point", ("I32",), (_words(self._height, self._bits), groups))
        self._expect_groups_in_order("weight_g_idx")

    def _check_codes(self) -> None:
        self._expect_packed("weight_packed", lambda words: (self._height, words))

    def _codes(self, rows: range, columns: range, device: torch.device) -> Tensor:
        words = self._view("weight_packed")[rows.start : rows.stop]
        return _fields(words, self._bits, columns, device).contiguous()

    def _scales(self, rows: range) -> Tensor:
        return self._view(self._SCALES)[rows.start : rows.stop]

    def _zeros(self, rows: range, device: torch.device) -> Tensor:
        return _fields(self._view("weight_zero_point").T, self._bits, rows, device).T


class PlainInt8(PackQuantized):
    """compressed-tensors' W8A8, whose codes are signed bytes."""

    _bits = 8

    def _check_codes(self) -> None:
        self._expect("weight", ("I8",), (self._height, self._width))

    def _codes(self, rows: range, columns: range, device: torch.device) -> Tensor:
        return cut(self._bytes("weight", rows, device), columns) ^ 128


class Transposed(Integers):
    """What AWQ and GPTQ share: every tensor has the outputs last."""

    _SCALES = "scales"

    def _check_groups(self, symmetric: bool) -> None:
        groups = (*self._expect(self._SCALES, FLOATS), 1)[0]
        self._expect(self._SCALES, FLOATS, (groups, self._height))
        self._choose_format(groups, symmetric)
        if "qzeros" in self._roles or not symmetric:
            self._expect("qzeros", ("I32",), (groups, _words(self._height, self._bits)))

    def _scales(self, rows: range) -> Tensor:
        return self._view(self._SCALES)[:, rows.start : rows.stop].T


class Awq(Transposed):
    def _check(self) -> None:
        self._expect("qweight", ("I32",), (self._width, _words(self._height, 4)))
        self._check_groups(symmetric="qzeros" not in self._roles)

    def _codes(self, rows: range, columns: range, device: torch.device) -> Tensor:
        words = self._view("qweight")[columns.start : columns.stop]
        return _fields(words, 4, rows, device, _AWQ_NIBBLES).T.contiguous()

    def _zeros(self, rows: range, device: torch.device) -> Tensor:
        return _fields(self._view("qzeros"), 4, rows, device, _AWQ_NIBBLES).T


class Gptq(Transposed):
    def _check(self) -> None:
        self._expect_packed("qweight", lambda words: (words, self._height))
        self._check_groups(self._config.sym)
        self._expect_groups_in_order("g_idx")

    def _codes(self, rows: range, columns: range, device: torch.device) -> Tensor:
        words = self._view("qweight")[:, rows.start : rows.stop].T
        return _fields(words, self._bits, columns, device).contiguous()

    def _zeros(self, rows: range, device: torch.device) -> Tensor:
        stored = _fields(self._view("qzeros"), self._bits, rows, device).T
        return stored if self._config.gptq_format == "gptq_v2" else stored + 1


def find_scheme(
    shards: Shards, config: QuantizationConfig, module: str, shape: tuple[int, ...]
) -> Scheme | None:
    """None for a module whose `weight` holds plain values."""
    kind = _kind(shards, config, module) if len(shape) == 2 else None
    scheme = kind(shards, config, module, shape) if kind else None
    # Any other tensor may change the arithmetic, so ignoring it would give wrong answers.
    used = scheme.used_roles if scheme else {"weight"}
    for role in sorted(shards.modules[module] - used - IGNORED_ROLES):
        raise shards.unsupported(f"{module} comes with a tensor {role!r}")
    return scheme


def _kind(shards: Shards, config: QuantizationConfig, module: str) -> type[Scheme] | None:
    stored = {
        role: header.dtype
        for role in CODE_ROLES
        if (header := shards.headers.get(f"{module}.{role}"))
    }
    match stored, config.quant_method:
        case {"weight_packed": "U8"}, _:
            return Nvfp4
        case {"weight_packed": _}, _:
            return PackQuantized
        case {"qweight": _}, "awq":
            return Awq
        case {"qweight": _}, "gptq":
            return Gptq
        case {"weight": "U8"}, _:
            return ModelOptNvfp4
        case {"weight": "I8"}, "compressed-tensors":
            return PlainInt8
        case {"weight": "F8_E4M3"}, _:
            return Fp8
        case {"weight": _}, _:
            shards.check(f"{module}.weight", FLOATS)
    return None


def _words(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def _fields(
    words: Tensor, bits: int, span: range, device: torch.device, order: list[int] | None = None
) -> Tensor:
    """Some fields of each row of int32 words, which form one little-endian stream of bits.

    With an `order`, element `j` of a word is its nibble `order[j]`.
    """
    first, skipped = divmod(span.start, 32)  # Every 32 fields start on a word.
    needed = words[:, first * bits : _words(span.stop, bits)]
    data = torch.empty(needed.shape, dtype=needed.dtype, device=device).copy_(needed)
    data = data.view(torch.uint8)
    if bits == 3:
        fields = three_bit_fields(F.pad(data, (0, -data.shape[1] % 3)))
    else:
        fields = bit_fields(data, bits, range(8 * data.shape[1] // bits))
    if order:
        fields = fields.unflatten(1, (-1, 8))[:, :, order].flatten(1)
    return fields[:, skipped : skipped + len(span)]
