import pytest
import torch
import torch.nn.functional as F

from capyflash.doctor.kernels.deviation import error
from capyflash.doctor.kernels.samples import CPU, GPU, activations, normal, random_matrix, weight_of
from capyflash.formats.matrix import Format
from capyflash.ops.experts import mix_experts
from capyflash.ops.norm import sum_parts

small = [pytest.mark.gpu, pytest.mark.emulated]
INT4, NVFP4 = (Format.Q4, Format.Q5, Format.Q8), (Format.NVFP4, Format.NVFP4, Format.DENSE)


class Mixture:
    def __init__(self, device, experts, chosen, hidden, width, formats):
        def bank(format, rows, columns):
            routed = random_matrix(format, experts * rows, columns, device)
            matrices = [routed, random_matrix(formats[2], rows, columns, device)]
            values = torch.cat([matrix.decode() for matrix in matrices]).double()
            return weight_of(matrices, device), values.view(experts + 1, rows, columns)

        self.device, self.chosen = device, chosen
        self.gate_up, self.first = bank(formats[0], 2 * width, hidden)
        self.down, self.second = bank(formats[1], hidden, width)

    def __call__(self, x, scores):
        x, scores = activations(x, self.device), scores.to(self.device).contiguous()
        return mix_experts(x, scores, self.chosen, self.gate_up, self.down).cpu()

    def expected(self, x, scores):
        out = torch.zeros(self.chosen + 1, *x.shape, dtype=torch.float64)
        for token, row in enumerate(scores.sum(0)):
            ranked = sorted(range(len(row) - 1), key=(-row).tolist().__getitem__)[: self.chosen]
            gates = [*row[ranked].softmax(0), row[-1].sigmoid()]
            for place, expert in enumerate([*ranked, -1]):
                both = self.first[expert] @ x[token].double().to(self.device)
                gate, up = both.view(-1, 2, 16).unbind(1)
                product = self.second[expert] @ (F.silu(gate) * up).flatten()
                out[place, token] = float(gates[place]) * product.cpu()
        return out


@pytest.mark.parametrize(
    ("device", "shape", "formats", "most"),
    [
        pytest.param(CPU, (5, 2, 64, 48), INT4, 9, id="cpu"),
        pytest.param(GPU, (5, 2, 704, 96), INT4, 260, id="ragged", marks=small),
        pytest.param(GPU, (3, 3, 96, 48), NVFP4, 20, id="ragged-unpaired", marks=small),
        pytest.param(GPU, (300, 10, 32, 16), NVFP4, 34, id="ragged-many", marks=small),
        pytest.param(GPU, (256, 8, 2048, 512), INT4, 600, id="whole", marks=pytest.mark.gpu),
        pytest.param(GPU, (256, 8, 2048, 256), NVFP4, 600, id="half", marks=pytest.mark.gpu),
    ],
)
def test_mixture(device, shape, formats, most):
    mixture, (experts, _, hidden, _) = Mixture(device, *shape, formats), shape
    # Halves tie often, and expert 1 is so popular that it needs several groups.
    x, scores = normal(most, hidden, scale=1 / 16), torch.randint(-4, 4, (2, most, experts + 1)) / 2
    scores[0, :, 1] += 4
    want, whole = mixture.expected(x, scores), mixture(x, scores)
    assert max(map(error, whole, want)) < (1e-5 if device == CPU else 4e-3)
    if device == GPU:
        round_ = mixture(x[:40], scores[:, :40])
        assert max(map(error, round_, want[:, :40])) < 4e-3
        for rows in (slice(1), slice(4, 9)):
            assert torch.equal(mixture(x[rows], scores[:, rows]), round_[:, rows])
    assert error(sum_parts(whole.to(device))[0], want.sum(0)) < 6e-3


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("tokens", [4, 40])
def test_ragged_padding_of_nans_harms_no_token(tokens):
    mixture = Mixture(GPU, 5, 2, 64, 32, INT4)
    x, scores = normal(tokens, 64), torch.randn(1, tokens, 6)
    clean = mixture(x, scores)
    x[1:3], scores[:, 1] = torch.nan, torch.nan
    scores.view(torch.int32)[:, 2] = -1
    assert torch.equal(mixture(x, scores)[:, ::3], clean[:, ::3])
