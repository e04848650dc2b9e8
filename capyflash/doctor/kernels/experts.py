"""Routing tokens to experts, the experts' products, and their sum."""

from collections.abc import Iterator

import torch
from torch import Tensor

from capyflash.doctor.kernels.deviation import Deviation, near, same
from capyflash.doctor.kernels.samples import (
    CPU,
    GPU,
    activations,
    normal,
    random_matrix,
    weight_of,
)
from capyflash.formats.matrix import Format, Matrix
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.experts import mix_experts
from capyflash.ops.int8 import Int8Prefill
from capyflash.ops.norm import sum_parts
from capyflash.ops.weight import Weight


def mixture(
    format: Format, experts: int, chosen: int, hidden: int, width: int
) -> Iterator[Deviation]:
    """So many tokens crowd the experts, and so few do not; each has its own kernels."""
    crowd = max(8 * experts // chosen, MAX_ROUND_TOKENS) + 3
    banks = [_bank(format, experts, *shape) for shape in ((2 * width, hidden), (hidden, width))]
    # Halves tie often, and expert 1 is so popular that it needs several groups.
    x = normal(crowd, hidden, scale=1 / 16)
    scores = torch.randint(-4, 4, (2, crowd, experts + 1)) / 2
    scores[0, :, 1] += 4

    def mixed(device: torch.device, tokens: int) -> Tensor:
        gate_up, down = (bank[device.type] for bank in banks)
        own = scores[:, :tokens].contiguous().to(device)
        return mix_experts(activations(x[:tokens], device), own, chosen, gate_up, down)

    want, got = mixed(CPU, crowd), mixed(GPU, crowd)
    for place in range(chosen + 1):
        yield near(f"choice {place}", got[place], want[place], 4e-3)
    yield near("their sum", sum_parts(got)[0], want.sum(0), 6e-3)
    few = mixed(GPU, 40)
    yield near("a round", few, want[:, :40], 4e-3)
    yield same("three tokens alone", mixed(GPU, 3), few[:, :3])


def int8_mixture(
    format: Format, experts: int, chosen: int, hidden: int, width: int
) -> Iterator[Deviation]:
    crowd = max(64 * experts // chosen, MAX_ROUND_TOKENS) + 3
    banks = [_bank(format, experts, *shape) for shape in ((2 * width, hidden), (hidden, width))]
    x, scores = normal(crowd, hidden, scale=1 / 16), normal(1, crowd, experts + 1)
    scores[0, :, 1] += 2  # Groups are then full, half empty and nearly empty.

    def mixed(device: torch.device, tokens: int) -> Tensor:
        gate_up, down = (bank[device.type] for bank in banks)
        own = scores[:, :tokens].to(device)
        return mix_experts(activations(x[:tokens], device), own, chosen, gate_up, down)

    exact, few = mixed(CPU, crowd), mixed(GPU, 3)
    for weight in (weight for bank in banks for weight in bank.values()):
        weight.lossy = Int8Prefill(weight)
    got = mixed(GPU, crowd)
    # The GPU stores SwiGLU's results in BF16, which moves some of them to a neighbouring code.
    yield near("experts", got, mixed(CPU, crowd), 0.012)
    yield near("experts, against no rounding", got, exact, 0.05)
    yield same("a round", mixed(GPU, 3), few)


def _bank(format: Format, experts: int, rows: int, columns: int) -> dict[str, Weight]:
    """The same routed experts and shared one, on either kind of device."""
    matrices = [
        random_matrix(format, experts * rows, columns, GPU),
        random_matrix(Format.Q8, rows, columns, GPU),
    ]
    decoded = [Matrix(Format.DENSE, matrix.decode().cpu()) for matrix in matrices]
    return {"cuda": weight_of(matrices, GPU), "cpu": weight_of(decoded, CPU)}
