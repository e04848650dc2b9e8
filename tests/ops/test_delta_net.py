import pytest
import torch

from capyflash.ops.delta_net import RECORD_FLOATS, DeltaRule, DeltaState, delta_net
from capyflash.ops.norm import Norm
from tests.ops.common import CPU, GPU, activations, batch_of, error, normal

WIDTH = 20
SHAPES = {"whole": (16, 48, 5120), "half": (8, 24, 5120), "ragged": (3, 3, 208)}
devices = pytest.mark.parametrize(
    "device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str
)

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


class Layer:
    def __init__(self, device, shape, dtype=torch.float32):
        keys, values, self.hidden = shape
        self.device, channels = device, (2 * keys + values) * 128
        self.columns = channels + values * 128
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            gates = activations(normal(2 * values, self.hidden, scale=self.hidden**-0.5), device)
            rates = -torch.logspace(-3, 1, values)
            small = (normal(4, channels, scale=0.5), rates, normal(values), 1 + normal(128) / 4)
        *small, gain = (tensor.to(device) for tensor in small)
        self.rule = DeltaRule(keys, values, gates, *small, Norm(gain, 1e-6))
        self.state = DeltaState(
            torch.zeros(2, 2, values, 128, 128, dtype=dtype, device=device)[:, 1],
            activations(torch.zeros(2, WIDTH + 3, channels), device),
            torch.zeros(2, WIDTH, values, RECORD_FLOATS, device=device),
        )

    def inputs(self, tokens):
        return normal(tokens, self.hidden + self.columns)

    def __call__(self, inputs, spans, prefill=False):
        x, projected = activations(inputs, self.device).tensor_split((self.hidden,), dim=1)
        batch = batch_of(spans, len(x) // len(spans), self.device, prefill)
        return delta_net(x.contiguous(), projected, self.rule, batch, self.state)


def test_chunks_equal_the_recurrence():
    chunked, recurrent = Layer(CPU, (2, 4, 64)), Layer(CPU, (2, 4, 64))
    inputs = chunked.inputs(150)
    steps = [recurrent(inputs[t, None], [(0, t, 1, min(t, 1))]) for t in range(150)]
    chunks = [chunked(inputs[a:b], [(0, a, b - a)], True) for a, b in ((0, 2), (2, 90), (90, 150))]
    assert error(torch.cat(chunks), torch.cat(steps)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
@dtypes
def test_prefill_then_rounds(shape, dtype):
    ours, torchs = (Layer(device, SHAPES[shape], dtype) for device in (GPU, CPU))
    steps = [([span], span[2], True) for span in ((1, 0, 2), (1, 2, 256), (1, 258, 45), (0, 0, 1))]
    steps += [
        ([(1, 303, 1, 0)], 1, False),
        ([(0, 1, 8, 0), (1, 304, 5, 1)], 8, False),
        ([(1, 307, WIDTH, 3), (0, 9, 2, 8)], WIDTH, False),
        ([(1, 325, 3, 18), (0, 11, 0, 2)], 4, False),
    ]
    for spans, width, prefill in steps:
        inputs = ours.inputs(len(spans) * width)
        assert error(ours(inputs, spans, prefill), torchs(inputs, spans, prefill)) < 0.012, spans
        assert error(ours.state.matrix, torchs.state.matrix) < 0.008, spans


@devices
@dtypes
def test_replay_equals_plain_decoding_for_every_accepted_count(device, dtype):
    shape = SHAPES["half"] if device == GPU else (1, 2, 64)
    same = (
        torch.equal
        if device == GPU
        else lambda a, b: error(a, b) < max(1e-5, torch.finfo(dtype).eps)
    )
    plain = Layer(device, shape, dtype)
    inputs, outputs, states = plain.inputs(WIDTH + 1), [], []
    for t in range(WIDTH + 1):
        outputs.append(plain(inputs[t, None], [(0, t, 1, min(t, 1))]))
        states.append(plain.state.matrix[0].clone())
    for kept in range(1, WIDTH + 1):
        drafting = Layer(device, shape, dtype)
        block = torch.cat((inputs[:kept], drafting.inputs(WIDTH - kept)))
        assert same(drafting(block, [(1, 0, WIDTH, 0)])[:kept], torch.cat(outputs[:kept]))
        assert same(drafting(inputs[kept, None], [(1, kept, 1, kept)]), outputs[kept])
        assert same(drafting.state.matrix[1], states[kept])
