"""Gated DeltaNet: chunks, rounds, and the replay of the tokens that a round kept."""

from collections.abc import Iterator

import torch
from torch import Tensor

from capyflash.doctor.kernels.deviation import Deviation, near
from capyflash.doctor.kernels.samples import CPU, GPU, Spans, activations, batch_of, normal
from capyflash.ops.delta_net import RECORD_FLOATS, DeltaRule, DeltaState, delta_net
from capyflash.ops.norm import Norm

Heads = tuple[int, int, int]
"""Key heads, value heads and the model's width."""

WIDTH = 20


class Layer:
    """The same parameters on any device."""

    def __init__(self, device: torch.device, shape: Heads, dtype: torch.dtype = torch.float32):
        keys, values, self.hidden = shape
        self.device, channels = device, (2 * keys + values) * 128
        self.columns = channels + values * 128
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            gates = activations(normal(2 * values, self.hidden, scale=self.hidden**-0.5), device)
            rates = -torch.logspace(-3, 1, values)
            small = (normal(4, channels, scale=0.5), rates, normal(values), 1 + normal(128) / 4)
        taps, rates, biases, gain = (tensor.to(device) for tensor in small)
        self.rule = DeltaRule(keys, values, gates, taps, rates, biases, Norm(gain, 1e-6))
        self.state = DeltaState(
            torch.zeros(2, 2, values, 128, 128, dtype=dtype, device=device)[:, 1],
            activations(torch.zeros(2, WIDTH + 3, channels), device),
            torch.zeros(2, WIDTH, values, RECORD_FLOATS, device=device),
        )

    def inputs(self, tokens: int) -> Tensor:
        return normal(tokens, self.hidden + self.columns)

    def __call__(self, inputs: Tensor, spans: Spans, prefill: bool = False) -> Tensor:
        x, projected = activations(inputs, self.device).tensor_split((self.hidden,), dim=1)
        batch = batch_of(spans, len(x) // len(spans), self.device, prefill)
        return delta_net(x.contiguous(), projected, self.rule, batch, self.state)


def prefill_then_rounds(shape: Heads, dtype: torch.dtype) -> Iterator[Deviation]:
    ours, torchs = (Layer(device, shape, dtype) for device in (GPU, CPU))
    steps: list[tuple[Spans, int, bool]] = [
        ([(1, 0, 2)], 2, True),
        ([(1, 2, 256)], 256, True),
        ([(1, 258, 45)], 96, True),
        ([(0, 0, 1)], 8, True),
        ([(1, 303, 1, 0)], 1, False),
        ([(0, 1, 8, 0), (1, 304, 5, 1)], 8, False),
        ([(1, 307, WIDTH, 3), (0, 9, 2, 8)], WIDTH, False),
        ([(1, 325, 3, 18), (0, 11, 0, 2)], 4, False),
    ]
    for spans, width, prefill in steps:
        inputs = ours.inputs(len(spans) * width)
        case = f"{'prefill' if prefill else 'round'} of {width}"
        yield near(case, ours(inputs, spans, prefill), torchs(inputs, spans, prefill), 0.012)
        yield near(f"state after the {case}", ours.state.matrix, torchs.state.matrix, 0.008)
