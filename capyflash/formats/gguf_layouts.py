"""The GPU's layouts of ggml's block types; `csrc/gguf/layouts.cuh` reads them.

A run of rows is `[lookup table][tiles of 32 rows][stages of 128 columns]`, and a stage is two slabs
of 64 columns followed by its rows' float16 factors. Blocks are taken apart, so their columns can be
cut and reordered at any multiple of 128. Within a slab

    row    = 16 m + 8 r + g
    column = 32 h + 8 t + 4 s + 2 c + e     if a scale covers 32 columns or more
    column = 32 h + 16 s + 4 t + 2 c + e    if it covers 16

so that each `m16n8k16` step `(h, s)` lies under one scale. Lane `4 g + t` decodes those values.

A slab is `[codes, signs, scales]`. Each of those, and the stage's factors, is a little-endian
string of bits for each owner, which is a lane or the neighbouring lanes that need the same bits. A
string is cut into pieces of 16 bytes, and its rest into pieces of 8, 4, 2 and 1. Each piece is
stored for all owners side by side, so that a warp reads it with one instruction.

- Integer codes are bit streams over `(step, c, r)` as in `packing.py`, in the order `(word, m)`.
- Other codes are in the order `(m, step, r)`, and then `c` if they are pairs. One code of eight
  values serves two lanes, or two steps of one lane.
- Signs take a byte for each `(m, column)`, whose bits are `(step, r)`.
- If seven signs in eight are stored, an owner has eight columns, and each byte is XORed with those
  of the columns before it. Two lanes have `(m, columns 0 to 3)` and then `(m, columns 4 to 6)`. One
  lane has seven bytes, whose bits are `(m, h, r)`.
- Scales are in the order `(group, m, r)` and factors in `(m, r)`. Those of the minimums follow.
"""

from dataclasses import dataclass
from enum import Enum, auto

STAGE_COLUMNS = 128


class Code(Enum):
    INTEGER = auto()
    PAIR = auto()
    """Two 4-bit codes, which pick two BF16 levels."""
    GRID = auto()
    """Picks a byte for each of its values: a size, whose sign is stored apart."""
    SELECTORS = auto()
    """A grid of the sizes 8, 25 and 43, each held as two nibbles that select its BF16 bytes."""
    SHIFTED_GRID = auto()
    """Picks bytes that are 8 above the levels, or 10 above if the code's top bit is set."""


@dataclass(frozen=True)
class Layout:
    code: Code
    code_bits: int
    code_values: int
    scale_bits: int
    """16 is a float16. With 0 there are no scales, only the stage's factor."""
    group: int
    factors: int
    """How many float16 factors a stage has: none, one for the scales, or a second for minimums."""
    signs: int = 0
    """How many of each eight signs are stored. If seven, the last makes their parity even."""
    minimums: bool = False
    """Whether each scale has a minimum of the same width."""

    @property
    def number(self) -> int:
        """Its place in `csrc/gguf/layouts.cuh`."""
        return list(dict.fromkeys(LAYOUTS.values())).index(self)

    @property
    def stage_bits(self) -> int:
        """Of one row."""
        bits = STAGE_COLUMNS * self.code_bits // self.code_values + 16 * self.factors
        bits += STAGE_COLUMNS // 8 * self.signs
        return bits + STAGE_COLUMNS // self.group * self.scale_bits * (1 + self.minimums)

    @property
    def lane_columns(self) -> int:
        """How many consecutive columns a lane decodes."""
        return 4 if self.group == 16 else 8

    @property
    def shrinkage(self) -> float:
        """How many times too small the decoder's values are. Each row's factor makes up for it."""
        masks_levels = self.code is Code.GRID or (self.code is Code.INTEGER and self.code_bits < 8)
        masks_scales = self.factors > 0 and self.scale_bits > 0
        return 2.0 ** (6 * masks_levels + 38 * masks_scales)

    @property
    def table_bytes(self) -> int:
        if self.code is Code.PAIR:
            return 1024 * (1 + (self.scale_bits == 8))
        index_bits = self.code_bits - (self.code is Code.SHIFTED_GRID)
        return 0 if self.code is Code.INTEGER else self.code_values << index_bits


LAYOUTS = {
    "q2_k": Layout(Code.INTEGER, 2, 1, 4, 16, 2, minimums=True),
    "q3_k": Layout(Code.INTEGER, 3, 1, 6, 16, 1),
    "q4_k": Layout(Code.INTEGER, 4, 1, 6, 32, 2, minimums=True),
    "q5_k": Layout(Code.INTEGER, 5, 1, 6, 32, 2, minimums=True),
    "q6_k": Layout(Code.INTEGER, 6, 1, 8, 16, 1),
    "q4_0": Layout(Code.INTEGER, 4, 1, 16, 32, 0),
    "q5_0": Layout(Code.INTEGER, 5, 1, 16, 32, 0),
    "q4_1": Layout(Code.INTEGER, 4, 1, 16, 32, 0, minimums=True),
    "q5_1": Layout(Code.INTEGER, 5, 1, 16, 32, 0, minimums=True),
    "q3_g128": Layout(Code.INTEGER, 3, 1, 0, 64, 1),
    "q8_0": Layout(Code.INTEGER, 8, 1, 16, 32, 0),
    "iq4_nl": Layout(Code.PAIR, 8, 2, 16, 32, 0),
    "iq4_xs": Layout(Code.PAIR, 8, 2, 6, 32, 1),
    **dict.fromkeys(("mxfp4", "nvfp4"), Layout(Code.PAIR, 8, 2, 8, 16, 0)),
    "iq2_xxs": Layout(Code.SELECTORS, 8, 8, 4, 32, 1, signs=7),
    "iq2_xs": Layout(Code.SELECTORS, 9, 8, 4, 16, 1, signs=7),
    "iq2_s": Layout(Code.SELECTORS, 10, 8, 4, 16, 1, signs=8),
    "iq3_xxs": Layout(Code.GRID, 8, 4, 4, 32, 1, signs=7),
    "iq3_s": Layout(Code.GRID, 9, 4, 4, 32, 1, signs=8),
    **dict.fromkeys(("iq1_s", "iq1_m"), Layout(Code.SHIFTED_GRID, 12, 8, 3, 16, 1)),
}
