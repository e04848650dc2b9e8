"""Experts in ggml's block types, against the values that the `gguf` package gives."""

import pytest
import torch

from capyflash.doctor.kernels.deviation import error
from capyflash.doctor.kernels.samples import GPU, normal, random_matrix, weight_of
from capyflash.formats.matrix import Format, Matrix
from tests.gguf_blocks import GGUF_TYPES, random_blocks
from tests.ops.test_experts import Mixture


class BlockMixture(Mixture):
    def __init__(self, experts, chosen, hidden, width, kinds):
        def matrix(kind, rows, columns):
            if isinstance(kind, Format):
                plain = random_matrix(kind, rows, columns, GPU)
                return plain, plain.decode()
            blocks, values = random_blocks(kind, rows, columns, peaks=(2**-6, 1))
            return Matrix(GGUF_TYPES[kind], blocks.to(GPU)), values.to(GPU)

        def bank(kind, rows, columns):
            pairs = matrix(kind, experts * rows, columns), matrix(kinds[2], rows, columns)
            matrices, values = zip(*pairs, strict=True)
            decoded = torch.cat(values).double().view(experts + 1, rows, columns)
            return weight_of(list(matrices), GPU, columns), decoded

        self.device, self.chosen = GPU, chosen
        self.gate_up, self.first = bank(kinds[0], 2 * width, hidden)
        self.down, self.second = bank(kinds[1], hidden, width)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "kinds", "tokens"),
    [
        pytest.param((3, 2, 768, 96), ("iq2_xs", "q5_1", "q8_0"), 9, marks=pytest.mark.emulated),
        pytest.param(
            (2, 1, 96, 256), ("mxfp4", "q5_k", Format.DENSE), 9, marks=pytest.mark.emulated
        ),
        ((32, 8, 2048, 512), ("q4_k", "q5_k", "q8_0"), 300),
        *(((5, 2, 256, 256), (kind, kind, "q6_k"), 140) for kind in GGUF_TYPES if kind != "nvfp4"),
    ],
)
def test_mixture(shape, kinds, tokens):
    mixture, (experts, _, hidden, _) = BlockMixture(*shape, kinds), shape
    x, scores = normal(tokens, hidden, scale=1 / 16), torch.randn(1, tokens, experts + 1)
    whole = mixture(x, scores)
    assert max(map(error, whole, mixture.expected(x, scores))) < 4e-3
    assert torch.equal(mixture(x[4:6], scores[:, 4:6]), whole[:, 4:6])
