"""A weight matrix in its stored precision, free of any file's or kernel's layout."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

E2M1_VALUES = (
    0.0,
    0.5,
    1.0,
    1.5,
    2.0,
    3.0,
    4.0,
    6.0,
    -0.0,
    -0.5,
    -1.0,
    -1.5,
    -2.0,
    -3.0,
    -4.0,
    -6.0,
)


class Format(IntEnum):
    """Numbered as in `csrc/linear/formats.cuh`."""

    DENSE = 0
    FP8 = 1
    NVFP4 = 2
    Q4 = 3
    Q5 = 4
    Q6 = 5
    Q8 = 6

    @property
    def bits(self) -> int:
        """Bits of one code on the GPU."""
        return (16, 8, 4, 4, 5, 6, 8)[self]

    @property
    def group(self) -> int:
        """Columns that share a scale; 0 where there are no group scales."""
        return (0, 0, 16, 64, 64, 64, 32)[self]


@dataclass(frozen=True)
class Matrix:
    """`[outputs, inputs]`, one code per element.

    | format | codes         | group_scales  | row_scales | value                    |
    |--------|---------------|---------------|------------|--------------------------|
    | DENSE  | any float     |               |            | code                     |
    | FP8    | float8_e4m3fn |               | float32    | code * row               |
    | NVFP4  | uint8, E2M1   | float8_e4m3fn | float32    | code * group / row       |
    | Q4..Q8 | int8          | float16       |            | code * group             |

    `group_scales` is `[outputs, ceil(inputs / group)]` and `row_scales` is `[outputs]`.
    """

    format: Format
    codes: Tensor
    group_scales: Tensor | None = None
    row_scales: Tensor | None = None

    def decode(self) -> Tensor:
        """The values in float32."""
        if self.format is Format.NVFP4:
            values = torch.tensor(E2M1_VALUES, device=self.codes.device)[self.codes.long()]
        else:
            values = self.codes.float()
        if self.group_scales is not None:
            scales = self.group_scales.float().repeat_interleave(self.format.group, dim=1)
            values = values * scales[:, : values.shape[1]]
        if self.row_scales is None:
            return values
        rows = self.row_scales[:, None]
        return values / rows if self.format is Format.NVFP4 else values * rows
