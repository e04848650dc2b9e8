"""The angles of the rotary position embedding."""

import math

import torch
from torch import Tensor

from capyflash.weights.architecture import StackConfig


def rotary_frequencies(config: StackConfig) -> Tensor:
    """The radians that each pair of a head's dimensions turns by, from one position to the next.

    Llama 3's scaling and YaRN both divide the low frequencies by `factor`, keep the high ones, and
    blend those in between.
    """
    rope, size = config.rope, config.rotary_size
    assert rope.rope_theta is not None
    theta, pairs = rope.rope_theta, torch.arange(size // 2).float()
    frequencies = 1.0 / theta ** (2 * pairs / size)
    if rope.frequency_divisors:
        frequencies /= torch.tensor(rope.frequency_divisors)
    turns = rope.original_max_position_embeddings / (2 * math.pi)
    if rope.rope_type == "llama3":
        band = rope.high_freq_factor - rope.low_freq_factor
        kept = (turns * frequencies - rope.low_freq_factor) / band
    elif rope.rope_type == "yarn":
        fast, slow = (
            len(pairs) * math.log(turns / n, theta) for n in (rope.beta_fast, rope.beta_slow)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
        kept = 1 - (pairs - first) / max(last - first, 1e-3)
    else:
        return frequencies
    kept = kept.clamp(0, 1)
    return frequencies * (kept + (1 - kept) / rope.factor)


def rotary_scale(config: StackConfig) -> float:
    """What YaRN multiplies the rotated queries and keys by."""
    rope = config.rope
    if rope.rope_type != "yarn":
        return 1.0
    return rope.attention_factor or 1 + 0.1 * math.log(rope.factor)
