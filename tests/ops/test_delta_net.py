import pytest
import torch

from capyflash.doctor.kernels.delta_net import WIDTH, Layer, prefill_then_rounds
from capyflash.doctor.kernels.deviation import error, failures
from capyflash.doctor.kernels.samples import CPU, GPU

SHAPES = {"whole": (16, 48, 5120), "half": (8, 24, 5120), "ragged": (3, 3, 208)}
devices = pytest.mark.parametrize(
    "device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str
)

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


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
    assert not failures(prefill_then_rounds(SHAPES[shape], dtype))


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
