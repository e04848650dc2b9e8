"""The GPU's layouts of ggml's block types; `csrc/gguf/layouts.cuh` reads them.

A run of rows is `[lookup table][tiles of 32 rows][stages of 128 columns]`, and a stage is two slabs
of 64 columns followed by its rows' float16 factors. Blocks are taken apart, so their columns can be
cut and reordered at any multiple of 128. Within a slab

    row    = 16 m + 8 r + g
    column = 16 step + 4 t + 2 c + e

so that each `m16n8k16` step lies under one scale. A slab is `[codes, signs, scales, minimums]`.
Integer codes are bit streams over `(step, c, r)` as in `packing.py`. Everything else is a
little-endian string of fields over `(m, step or group, r)` for each owner, which is a lane or the
lanes that share the fields, stored as `[32-bit word][owner]`; a last word may be 16 bits. Signs
belong to two lanes, and are such a string of single bits for each of their eight columns.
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
    "q5_0": Layout(Code.INTEGER, 5, 1, 16, 32, 0),
    "q4_1": Layout(Code.INTEGER, 4, 1, 16, 32, 0, minimums=True),
    "q5_1": Layout(Code.INTEGER, 5, 1, 16, 32, 0, minimums=True),
    "q3_g128": Layout(Code.INTEGER, 3, 1, 0, 64, 1),
    "q8_0": Layout(Code.INTEGER, 8, 1, 16, 32, 0),
    **dict.fromkeys(("q4_0", "iq4_nl"), Layout(Code.PAIR, 8, 2, 16, 32, 0)),
    "iq4_xs": Layout(Code.PAIR, 8, 2, 6, 32, 1),
    **dict.fromkeys(("mxfp4", "nvfp4"), Layout(Code.PAIR, 8, 2, 8, 16, 0)),
    "iq2_xxs": Layout(Code.GRID, 8, 8, 4, 32, 1, signs=7),
    "iq2_xs": Layout(Code.GRID, 9, 8, 4, 16, 1, signs=7),
    "iq2_s": Layout(Code.GRID, 10, 8, 4, 16, 1, signs=8),
    "iq3_xxs": Layout(Code.GRID, 8, 4, 4, 32, 1, signs=7),
    "iq3_s": Layout(Code.GRID, 9, 4, 4, 32, 1, signs=8),
    **dict.fromkeys(("iq1_s", "iq1_m"), Layout(Code.SHIFTED_GRID, 12, 8, 3, 16, 1)),
}
