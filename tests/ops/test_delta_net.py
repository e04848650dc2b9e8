import random

import pytest
import torch

from capyflash.doctor.kernels.delta_net import WIDTH, Layer, crowded_rounds, prefill_then_rounds
from capyflash.doctor.kernels.deviation import error, failures
from capyflash.doctor.kernels.samples import CPU, GPU
from capyflash.ops.batch import path_to
from tests.ops.trees import random_tree

SHAPES = {"whole": (16, 48, 5120), "half": (8, 24, 5120), "ragged": (3, 3, 208)}
devices = pytest.mark.parametrize(
    "device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str
)

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


def test_chunks_equal_the_recurrence():
    chunked, recurrent = Layer(CPU, (2, 4, 64)), Layer(CPU, (2, 4, 64))
    inputs = chunked.inputs(150)
    steps = [recurrent.round(inputs[t, None], [(0, t, 1, min(t, 1))]) for t in range(150)]
    chunks = [
        chunked.prefill(inputs[a:b], [(0, a, b - a)]) for a, b in ((0, 2), (2, 90), (90, 150))
    ]
    assert error(torch.cat(chunks), torch.cat(steps)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
@dtypes
def test_prefill_then_rounds(shape, dtype):
    assert not failures(prefill_then_rounds(SHAPES[shape], dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [*SHAPES.values(), pytest.param((3, 9, 2312), marks=pytest.mark.emulated)], ids=str
)
@dtypes
def test_a_sequence_in_a_crowd_has_the_bits_that_it_has_alone(shape, dtype):
    assert not failures(crowded_rounds(shape, dtype))


@pytest.mark.parametrize(
    ("device", "shape"),
    [
        pytest.param(CPU, (1, 2, 64), id="cpu"),
        pytest.param(GPU, (1, 1, 64), id="small", marks=[pytest.mark.gpu, pytest.mark.emulated]),
        pytest.param(GPU, SHAPES["half"], id="half", marks=pytest.mark.gpu),
    ],
)
@dtypes
def test_replay_equals_plain_decoding_for_every_accepted_count(device, shape, dtype):
    same = (
        torch.equal
        if device == GPU
        else lambda a, b: error(a, b) < max(1e-5, torch.finfo(dtype).eps)
    )
    plain = Layer(device, shape, dtype)
    inputs, outputs, states = plain.inputs(WIDTH + 1), [], []
    for t in range(WIDTH + 1):
        outputs.append(plain.round(inputs[t, None], [(0, t, 1, min(t, 1))]))
        states.append(plain.state.matrix[0].clone())
    for kept in range(1, WIDTH + 1):
        drafting = Layer(device, shape, dtype)
        block = torch.cat((inputs[:kept], drafting.inputs(WIDTH - kept)))
        assert same(drafting.round(block, [(1, 0, WIDTH, 0)])[:kept], torch.cat(outputs[:kept]))
        assert same(drafting.round(inputs[kept, None], [(1, kept, 1, kept)]), outputs[kept])
        assert same(drafting.state.matrix[1], states[kept])


@pytest.mark.parametrize(
    "device", [CPU, pytest.param(GPU, marks=[pytest.mark.gpu, pytest.mark.emulated])], ids=str
)
@dtypes
def test_every_path_of_a_tree_equals_plain_decoding(device, dtype):
    rng, shape = random.Random(0), (1, 2, 64)
    same = (
        torch.equal
        if device == GPU
        else lambda a, b: error(a, b) < max(1e-5, torch.finfo(dtype).eps)
    )
    for size in (16, 16, 7):
        skipped, tree = random_tree(rng, size), Layer(device, shape, dtype)
        prompt, inputs, following = tree.inputs(5), tree.inputs(size), tree.inputs(1)
        tree.prefill(prompt, [(0, 0, 5)])
        outputs = tree.round(inputs, [(0, 5, size)], skipped)
        before = [table.clone() for table in vars(tree.state).values() if torch.is_tensor(table)]
        for column, mask in enumerate(skipped):
            path, plain = path_to(column, mask), Layer(device, shape, dtype)
            plain.prefill(prompt, [(0, 0, 5)])
            for depth, ancestor in enumerate(path):
                output = plain.round(inputs[ancestor, None], [(0, 5 + depth, 1, min(depth, 1))])
            assert same(outputs[column], output[0])
            for table, saved in zip(vars(tree.state).values(), before, strict=False):
                table.copy_(saved)
            start = 5 + len(path)
            expected = plain.round(following, [(0, start, 1, 1)])
            assert same(tree.round(following, [(0, start, 1, len(path), mask)]), expected)
            assert same(tree.state.matrix[0], plain.state.matrix[0])


@devices
def test_a_snapshot_inside_a_prefill_is_the_state_of_a_shorter_one(device):
    whole, part = (Layer(device, (1, 2, 64)) for _ in range(2))
    inputs = whole.inputs(90)
    shared = whole.prefill(inputs, [(1, 0, 70), (0, 0, 20)], {41: 2})
    assert error(shared[:41], part.prefill(inputs[:41], [(1, 0, 41)])) < 1e-6
    assert error(shared[70:], part.prefill(inputs[70:], [(0, 0, 20)])) < 1e-6
    assert error(whole.state.matrix[2], part.state.matrix[1]) < 1e-6
    assert torch.equal(whole.state.history[2], part.state.history[1])
