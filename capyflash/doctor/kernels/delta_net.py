"""Gated DeltaNet: chunks, rounds, and the replay of the tokens that a round kept."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from capyflash.device.extension import sm_count
from capyflash.doctor.kernels.deviation import Deviation, near, same
from capyflash.doctor.kernels.samples import CPU, GPU, Spans, activations, batch_of, normal, tiled
from capyflash.ops.batch import Batch, Kind, Span, path_to
from capyflash.ops.delta_net import DeltaRule, DeltaState, delta_blocks, delta_net, record_floats
from capyflash.ops.norm import Norm
from capyflash.ops.rounded import unrounded
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS

Heads = tuple[int, int, int]
"""Key heads, value heads and the model's width."""

WIDTH = 20
_TREE = (0, 0, 0b10, 0b10, 0b1110, 0b1110, 0b101110, 0b101110)


class Layer:
    """The same parameters on any device. Its states have two snapshots after the sequences."""

    def __init__(
        self,
        device: torch.device,
        shape: Heads,
        dtype: torch.dtype = torch.float32,
        sequences: int = 2,
    ):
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
            torch.zeros(sequences + 2, 2, values, 128, 128, dtype=dtype, device=device)[:, 1],
            activations(torch.zeros(sequences + 2, 4, channels), device),
            torch.zeros(sequences, WIDTH, values, record_floats(device), device=device),
        )

    def inputs(self, tokens: int) -> Tensor:
        return normal(tokens, self.hidden + self.columns)

    def round(self, inputs: Tensor, spans: Spans, skipped: Sequence[int] = ()) -> Tensor:
        """`skipped` is the first sequence's tree."""
        batch = batch_of(spans, len(inputs) // len(spans), self.device)
        trees = torch.zeros(len(spans), batch.width, dtype=torch.int32)
        trees[0, : len(skipped)] = torch.tensor(skipped)
        return self._run(inputs, replace(batch, skipped=trees.to(self.device)))

    def prefill(
        self, inputs: Tensor, spans: Spans, cuts: Mapping[int, int] | None = None
    ) -> Tensor:
        """`cuts` are the first span's."""
        own = [Span(*span) for span in spans]
        blocks = [*delta_blocks(own, [cuts or {}, *[{}] * (len(own) - 1)]), (0,) * 5]
        tables = [torch.tensor(t, dtype=torch.int32, device=self.device) for t in (own, blocks)]
        kind = Kind.LONG_PREFILL if own[0].count > EXPAND_ABOVE_TOKENS else Kind.SHORT_PREFILL
        return self._run(inputs, Batch(tables[0], len(inputs), kind, blocks=tables[1]))

    def _run(self, inputs: Tensor, batch: Batch) -> Tensor:
        x = activations(inputs[:, : self.hidden].contiguous(), self.device)
        x = tiled(x) if x.is_cuda and not batch.is_prefill else x
        # As in a model, this comes last: the gates read `x` without waiting.
        projected = activations(inputs, self.device)[:, self.hidden :]
        return unrounded(delta_net(x, projected, self.rule, batch, self.state)).flatten(1)


def prefill_then_rounds(shape: Heads, dtype: torch.dtype) -> Iterator[Deviation]:
    layers = [Layer(device, shape, dtype) for device in (GPU, CPU)]

    def compare(case: str, outputs: list[Tensor]) -> Iterator[Deviation]:
        ours, torchs = (layer.state for layer in layers)
        yield near(case, outputs[0], outputs[1], 0.012)
        yield near(f"state after the {case}", ours.matrix, torchs.matrix, 0.008)
        yield same(f"history after the {case}", ours.history.float(), torchs.history)

    prefills: list[tuple[Spans, int, dict[int, int]]] = [
        ([(1, 0, 2)], 2, {}),
        ([(1, 2, 256)], 256, {3: 2, 250: 3}),
        ([(1, 258, 45), (0, 0, 1), (0, 0, 0)], 64, {290: -1, 300: 2}),
    ]
    for spans, width, cuts in prefills:
        inputs = layers[0].inputs(width)
        yield from compare(
            f"prefill of {width}", [one.prefill(inputs, spans, cuts) for one in layers]
        )
    rounds: list[tuple[Spans, int, Sequence[int]]] = [
        ([(1, 303, 1, 0)], 1, ()),
        ([(0, 1, 8, 0), (1, 304, 5, 1)], 8, _TREE),
        ([(1, 307, WIDTH, 3), (0, 5, 2, 4, _TREE[-1])], WIDTH, ()),
        ([(1, 325, 3, 18), (0, 7, 0, 2)], 4, ()),
        ([(1, 327, 7, 2)], 8, _TREE),
    ]
    for spans, width, skipped in rounds:
        inputs = layers[0].inputs(len(spans) * width)
        yield from compare(
            f"round of {width}", [one.round(inputs, spans, skipped) for one in layers]
        )


def crowded_rounds(shape: Heads, dtype: torch.dtype) -> Iterator[Deviation]:
    """More heads than the card holds at once take other kernels, which must give the same bits."""
    sequences = max(6, 2 * sm_count(GPU) // shape[1] + 1)
    crowd, alone = (Layer(GPU, shape, dtype, sequences) for _ in range(2))
    spans = [Span(seq_id, 0, 0) for seq_id in reversed(range(sequences))]
    for width, tree in ((12, ()), (3, ()), (8, _TREE), (5, ())):
        spans = [span._replace(count=width - i % 4) for i, span in enumerate(spans)]
        inputs = crowd.inputs(sequences * width)
        each = [
            alone.round(own, [span], () if i else tree)
            for i, (span, own) in enumerate(zip(spans, inputs.split(width), strict=True))
        ]
        yield same(f"round of {width}", crowd.round(inputs, spans, tree), torch.cat(each))
        yield same(f"state after {width}", crowd.state.matrix, alone.state.matrix)
        yield same(f"history after {width}", crowd.state.history, alone.state.history)
        kept = [(span.count, 0) for span in spans]
        if tree:
            kept[0] = len(path_to(width - 1, tree[-1])), tree[-1]
        spans = [
            Span(span.seq_id, span.start + commit, 0, commit, skipped)
            for span, (commit, skipped) in zip(spans, kept, strict=True)
        ]
