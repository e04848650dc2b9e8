"""One sequence's sampling settings as the kernels read them, and its noise.

A draw is the largest of `logit / temperature + noise` among the tokens that the filters keep.
The Gumbel noise is a hash of seed, position and token id: both ranks draw the same token, a
drafter can share the target's noise, and how rounds are cut cannot matter.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from capyflash.ops.candidates import CANDIDATES, NO_TOKEN

_LAYOUT = struct.Struct("6f4iQ")
RULE_WORDS = _LAYOUT.size // 4
NO_WINDOW = 2**30


class Rule(NamedTuple):
    """Laid out as in `csrc/sampling/draw.cuh`."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    top_k: int = 1
    """1 if the temperature is 0."""
    window: int = NO_WINDOW
    """The penalties see so many of the last tokens."""
    prompt_length: int = 0
    has_bias: bool = False
    seed: int = 0

    def pack(self) -> Tensor:
        return torch.tensor(struct.unpack(f"{RULE_WORDS}i", _LAYOUT.pack(*self)), dtype=torch.int32)

    @staticmethod
    def unpack(words: Tensor) -> "Rule":
        return Rule(*_LAYOUT.unpack(words.numpy().tobytes()))

    @property
    def is_wide(self) -> bool:
        """Whether it may draw a token that is not among the candidates."""
        return self.top_k > CANDIDATES

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def draw(self, logits: Tensor, ids: Tensor, position: int) -> int:
        """Chooses among candidates that are sorted, best first."""
        if not len(ids):
            return NO_TOKEN
        if self.temperature == 0:
            return int(ids[0])
        most = min(self.top_k, CANDIDATES)
        scaled = (logits[:most] - logits[0]) / self.temperature
        weights = scaled.exp().double()
        weights = weights * (weights >= self.min_p)
        kept = weights > 0
        if self.top_p < 1:
            kept &= weights.cumsum(0) - weights < self.top_p * weights.sum()
            kept[0] = True
        noisy = scaled + self.noise(ids[:most], position)
        return int(ids[noisy.masked_fill(~kept, -torch.inf).argmax()])

    def noise(self, ids: Tensor, position: int) -> Tensor:
        key = _mix(_mix(ids.new_tensor([_signed(self.seed)], dtype=torch.int64)) + position)
        bits = _shift_right(_mix(key + ids), 41)
        return -(-((bits + 0.5) / 2**23).log()).log()


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _shift_right(x: Tensor, bits: int) -> Tensor:
    return x >> bits & (1 << 64 - bits) - 1


def _mix(x: Tensor) -> Tensor:
    """SplitMix64."""
    x = x + _signed(0x9E3779B97F4A7C15)
    x = (x ^ _shift_right(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shift_right(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shift_right(x, 31)
