"""Prefill's lossy options: FP8 and NVFP4 products, and the int8 payload."""

from collections.abc import Iterator

import torch
from torch import Tensor

from capyflash.doctor.kernels.deviation import Deviation, near, same
from capyflash.doctor.kernels.samples import GPU, normal, random_matrix, weight_of
from capyflash.formats.matrix import Format, Matrix
from capyflash.ops.fp8 import Fp8Prefill, round_to_fp8
from capyflash.ops.linear import linear
from capyflash.ops.nvfp4 import (
    Fp4Rows,
    Nvfp4Prefill,
    apply_factors,
    quantise_tokens,
    repack,
    round_to_nvfp4,
)
from capyflash.ops.payload import add_payloads, pack_payload
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS, expanded

_TOKENS = EXPAND_ABOVE_TOKENS + 9


def fp8_prefill(format: Format, rows: int, columns: int) -> Iterator[Deviation]:
    matrix, x = random_matrix(format, rows, columns, GPU), _tokens(columns)
    weight = weight_of([matrix], GPU)
    weight.lossy = fp8 = Fp8Prefill(weight)
    held = fp8.codes().float() * fp8.scales[:, None]
    yield near("rounded weights", held, matrix.decode(), 1e-6 if format is Format.FP8 else 0.03)
    yield near(
        "product", linear(x, expanded(weight, len(x))), round_to_fp8(x.float()) @ held.T, 0.01
    )


def nvfp4_operands(rows: int, columns: int) -> Iterator[Deviation]:
    """These need no 4-bit tensor cores."""
    matrix, x = random_matrix(Format.NVFP4, rows, columns, GPU), _tokens(columns)
    tokens, weight = quantise_tokens(x), repack(weight_of([matrix], GPU))
    held, want = fp4_values(weight), matrix.decode()
    sizes = want.norm(dim=1, keepdim=True)
    yield near("repacked weights", held / sizes, want / sizes, 1e-6)
    yield near("rounded tokens", fp4_values(tokens), round_to_nvfp4(x.float().cpu()), 1e-6)
    product = normal(len(x), rows).cuda().bfloat16()
    want = product.float() * tokens.factors[:, None] * weight.factors
    yield near("factors", apply_factors(product, tokens, weight), want, 4e-3)


def nvfp4_prefill(rows: int, columns: int) -> Iterator[Deviation]:
    matrix, x = random_matrix(Format.NVFP4, rows, columns, GPU), _tokens(columns)
    weight = weight_of([matrix], GPU)
    weight.lossy = Nvfp4Prefill(weight)
    want = round_to_nvfp4(x.float().cpu()) @ matrix.decode().cpu().T
    yield near("product", linear(x, expanded(weight, len(x))), want, 5e-3)


def payloads(width: int) -> Iterator[Deviation]:
    shares = normal(2, 1, 7, width)
    shares[0, 0, 1], shares[1, 0, 2, 3] = 0, 4096
    ours = [pack_payload(share.cuda().bfloat16()) for share in shares]
    got, shape = add_payloads(ours[0], ours[1], shares.shape[1:]), shares.shape[1:]
    want = add_payloads(pack_payload(shares[0]), pack_payload(shares[1]), shape)
    yield same("sum", got, want.bfloat16())
    yield same("sum on the other rank", add_payloads(ours[1], ours[0], shape), got)


def fp4_values(rows: Fp4Rows) -> Tensor:
    codes = torch.stack((rows.codes & 15, rows.codes >> 4), dim=2).flatten(1)
    tiles = rows.scales.view(-1, codes.shape[1] // 64, 32, 4, 4)
    scales = tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)[: len(codes)]
    values = Matrix(Format.NVFP4, codes, scales.view(torch.float8_e4m3fn)).decode()
    return values * rows.factors[:, None]


def _tokens(columns: int) -> Tensor:
    """Groups of every size, and a token of zeros."""
    x = torch.randn(_TOKENS, columns) * torch.rand(_TOKENS, columns // 16).pow(8).repeat_interleave(
        16, 1
    )
    x[1] = 0
    return x.bfloat16().cuda()
