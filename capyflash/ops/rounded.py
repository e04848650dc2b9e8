"""The operands of a GPU's products in 8 or 4 bits, and the rounding of tokens into them.

Where it can, the kernel that makes a product's input rounds it too: a norm, a SwiGLU, attention
or DeltaNet. The torch versions are in `int8.py`, `fp8.py` and `nvfp4.py`.
"""

from typing import Literal

import torch
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.formats.packing import SLAB_COLUMNS
from capyflash.ops.room import ROOM_ALIGNMENT, Room
from capyflash.sizes import round_up

Rounding = Literal["int8", "fp8", "nvfp4"]

MAX_COLUMNS = 32768
_MAX_COLUMNS_WHERE_MADE = 8192
LEAST_PEAK = 2**-60
"""It stands in for the largest value of a row of zeros, so that no factor is zero."""
_FP4_GROUP, _FP4_SCALE_ROWS = 16, 128
_CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "nvfp4": torch.float4_e2m1fn_x2}


class Rounded:
    """Room for `[rows, columns]` as codes, and float32 `[rows, 1]` factors.

    The tensors have the dtypes and shapes that the vendor's GEMM takes, since views take time.

    - `int8` codes are rotated, and lie as `Rounded::int8_chunk` says in `csrc/rounding/`.
    - `fp8` codes are E4M3, in plain rows.
    - `nvfp4` codes are E2M1 in plain rows, the even column in the low four bits. Each 16 share an
      E4M3 scale, at `[rows / 128, groups / 4, row % 32, row / 32 % 4, group % 4]`, zero-padded.
    """

    group_scales: Tensor | None = None
    unrounded: Tensor | None = None
    """The same tokens in BF16, if their maker was asked for those too."""

    def __init__(self, rounding: Rounding, rows: int, columns: int, beside: Tensor | Room):
        """It is allocated on the device of `beside`, or in that room."""
        self.rounding, self.rows, self.columns = rounding, rows, columns
        row_bytes, dtype = columns, _CODE_DTYPES[rounding]
        if rounding == "int8":
            row_bytes = round_up(columns, SLAB_COLUMNS)
        elif rounding == "nvfp4":
            row_bytes = columns // 2
            groups = round_up(rows, _FP4_SCALE_ROWS) * columns // _FP4_GROUP
            self.group_scales = beside.new_empty((groups,), dtype=torch.float8_e4m3fn)
        self.codes = beside.new_empty((rows, row_bytes), dtype=dtype)
        self.factors = beside.new_empty((rows, 1), dtype=torch.float32)
        self.handle = native.Rounded(
            rounding=rounding,
            codes=self.codes,
            group_scales=self.group_scales,
            factors=self.factors,
            columns=columns,
        )

    def __len__(self) -> int:
        return self.rows

    @staticmethod
    def most_bytes(rows: int, columns: int) -> int:
        """What it takes of a `Room`, in any rounding."""
        row_bytes = round_up(columns, SLAB_COLUMNS) + 4
        return round_up(rows, _FP4_SCALE_ROWS) * row_bytes + 3 * ROOM_ALIGNMENT


Activations = Tensor | Rounded


class Factors:
    """What a product's results still lack: each is to be multiplied by its token's factor and by
    its column's. The GPU kernel that reads them does so on its way."""

    def __init__(self, of_tokens: Tensor, of_columns: Tensor):
        """Both are float32 `[count, 1]`."""
        self.of_tokens, self.of_columns = of_tokens, of_columns
        self.handle = native.Factors(of_tokens=of_tokens, of_columns=of_columns)


class RoundedProduct:
    """A GPU's product with a rounded copy of a weight. It rounds tokens that are still BF16."""

    def __call__(self, x: Activations) -> Tensor:
        """`x @ weight.T` in BF16."""
        raise NotImplementedError

    def before_factors(self, x: Activations) -> tuple[Tensor, Factors | None]:
        """The same, but for any factors that would take a pass of their own."""
        return self(x), None

    def swiglu(self, x: Activations, rounding: Rounding) -> Rounded:
        """`linear_swiglu`, rounded for the next product."""
        gate_up, factors = self.before_factors(x)
        return round_swiglu(gate_up, rounding, factors)


def handle_of(factors: Factors | None) -> "native.Factors | None":
    return factors.handle if factors else None


def room_to_round(
    rounding: Rounding | None, rows: int, columns: int, beside: Tensor
) -> Rounded | None:
    """For a kernel whose block holds a token only up to some width. The product rounds others."""
    fits = columns <= _MAX_COLUMNS_WHERE_MADE
    return Rounded(rounding, rows, columns, beside) if rounding and fits else None


def unrounded(x: Activations) -> Tensor:
    values = x.unrounded if isinstance(x, Rounded) else x
    assert values is not None
    return values


def round_tokens(x: Activations, rounding: Rounding) -> Rounded:
    if isinstance(x, Rounded) and x.rounding == rounding:
        return x
    x = unrounded(x)
    out = Rounded(rounding, x.shape[0], x.shape[1], x)
    native.round_tokens(x=x, out=out.handle, stream=stream())
    return out


def round_swiglu(gate_up: Tensor, rounding: Rounding, factors: Factors | None = None) -> Rounded:
    """`round_tokens(swiglu(gate_up))` in one kernel, which first applies any `factors`."""
    out = Rounded(rounding, gate_up.shape[0], gate_up.shape[1] // 2, gate_up)
    native.round_swiglu(
        gate_up=gate_up, factors=handle_of(factors), out=out.handle, stream=stream()
    )
    return out
