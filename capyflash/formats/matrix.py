"""A weight matrix in its stored precision, free of any file's or kernel's layout."""

from dataclasses import dataclass
from enum import IntEnum, auto

import torch
from torch import Tensor

from capyflash.formats.gguf_blocks import BLOCK_TYPES, BlockType

_E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_VALUES = (*_E2M1_SIZES, *(-size for size in _E2M1_SIZES))


class Format(IntEnum):
    """The plain formats come first. ggml's block types follow, and have kernels of their own."""

    DENSE = 0
    FP8 = 1
    NVFP4 = 2
    Q4 = 3
    Q5 = 4
    Q6 = 5
    Q8 = 6
    FP8_GROUPS = 7
    Q4_ZEROS = 8
    GGUF_Q2_K = auto()
    GGUF_Q3_K = auto()
    GGUF_Q4_K = auto()
    GGUF_Q5_K = auto()
    GGUF_Q6_K = auto()
    GGUF_IQ1_S = auto()
    GGUF_IQ1_M = auto()
    GGUF_IQ2_XXS = auto()
    GGUF_IQ2_XS = auto()
    GGUF_IQ2_S = auto()
    GGUF_IQ3_XXS = auto()
    GGUF_IQ3_S = auto()
    GGUF_IQ4_XS = auto()
    GGUF_IQ4_NL = auto()
    GGUF_Q4_0 = auto()
    GGUF_Q5_0 = auto()
    GGUF_Q8_0 = auto()
    GGUF_MXFP4 = auto()
    GGUF_NVFP4 = auto()
    GGUF_Q4_1 = auto()
    GGUF_Q5_1 = auto()
    Q3_G128 = auto()

    @property
    def is_gguf(self) -> bool:
        """Whether it is held in blocks, as ggml's types are. Q3_G128 borrows their kernels."""
        return self > Format.Q4_ZEROS

    @property
    def blocks(self) -> BlockType:
        """Only a format that `is_gguf` has them."""
        return BLOCK_TYPES[self.name.removeprefix("GGUF_").lower()]

    @property
    def bits(self) -> int:
        """Bits of one code on the GPU; of ggml's types, the whole bits that a value takes."""
        if self.is_gguf:
            return 8 * self.blocks.size // self.blocks.values
        return (16, 8, 4, 4, 5, 6, 8, 8, 4)[self]

    @property
    def group(self) -> int:
        """Columns that share a scale; 0 where there are no group scales."""
        return self.blocks.values if self.is_gguf else (0, 0, 16, 64, 64, 64, 32, 64, 32)[self]


GGUF_FORMATS = tuple(format for format in Format if format.name.startswith("GGUF_"))
PLAIN_FORMATS = tuple(format for format in Format if not format.is_gguf)


@dataclass(frozen=True)
class Matrix:
    """`[outputs, inputs]`, one code per element.

    | format     | codes         | group_scales  | value                        |
    |------------|---------------|---------------|------------------------------|
    | DENSE      | any float     |               | code                         |
    | FP8        | float8_e4m3fn |               | code * row                   |
    | FP8_GROUPS | float8_e4m3fn | float16       | code * group * row           |
    | NVFP4      | uint8, E2M1   | float8_e4m3fn | code * group / row           |
    | Q4..Q8     | int8          | float16       | code * group * row           |
    | Q4_ZEROS   | uint8, 0..15  | float16       | (code - zero) * group * row  |

    `group_scales` and the uint8 `group_zeros` (0..127) are `[outputs, ceil(inputs / group)]`.
    `row_scales` is float32 `[outputs]`; only FP8 and NVFP4 must have it.

    In a GGUF format `codes` are rows of whole blocks, as uint8, and hold their own scales. Column
    `j` is their value number `columns[j]`, if there is such an index; it stays on the CPU.
    """

    format: Format
    codes: Tensor
    group_scales: Tensor | None = None
    row_scales: Tensor | None = None
    group_zeros: Tensor | None = None
    columns: Tensor | None = None

    def decode(self) -> Tensor:
        """The values in float32."""
        if self.format.is_gguf:
            values = self.format.blocks.decode(self.codes)
            return values if self.columns is None else values[:, self.columns]
        if self.format is Format.NVFP4:
            values = torch.tensor(E2M1_VALUES, device=self.codes.device)[self.codes.long()]
        else:
            values = self.codes.float()
        if self.group_zeros is not None:
            values = values - self._by_column(self.group_zeros)
        if self.group_scales is not None:
            values = values * self._by_column(self.group_scales)
        if self.row_scales is None:
            return values
        rows = self.row_scales[:, None]
        return values / rows if self.format is Format.NVFP4 else values * rows

    def row_scales_or_ones(self) -> Tensor:
        if self.row_scales is None:
            return torch.ones(len(self.codes), device=self.codes.device)
        return self.row_scales

    def _by_column(self, groups: Tensor) -> Tensor:
        return groups.float().repeat_interleave(self.format.group, dim=1)[:, : self.codes.shape[1]]
