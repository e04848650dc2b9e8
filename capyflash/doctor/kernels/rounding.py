"""Prefill's lossy options: int8, FP8 and NVFP4 products, and the int8 payload."""

from collections.abc import Iterator

import torch
from torch import Tensor

from capyflash.doctor.kernels.deviation import Deviation, near, same
from capyflash.doctor.kernels.samples import GPU, normal, random_matrix, weight_of
from capyflash.formats.matrix import Format, Matrix
from capyflash.ops.fp8 import Fp8Prefill, round_to_fp8
from capyflash.ops.int8 import Int8Prefill, rotate, round_to_int8
from capyflash.ops.linear import linear, rounded_swiglu, swiglu
from capyflash.ops.norm import Norm, add_norm
from capyflash.ops.nvfp4 import Nvfp4Prefill, apply_factors, repack, round_to_nvfp4
from capyflash.ops.payload import add_payloads, pack_payload
from capyflash.ops.rounded import Factors, Rounded, Rounding, round_swiglu, round_tokens, unrounded
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS, expanded

_TOKENS = EXPAND_ABOVE_TOKENS + 9
_TORCH_VERSIONS = {"int8": round_to_int8, "fp8": round_to_fp8, "nvfp4": round_to_nvfp4}


def rounded_tokens(rounding: Rounding, width: int) -> Iterator[Deviation]:
    """A norm or a SwiGLU that rounds its results gives the codes that a further pass would."""
    x = _tokens(width, 5)
    want = _TORCH_VERSIONS[rounding](x.float().cpu())
    # A value that lies halfway between two codes may go either way.
    yield near("tokens", values_of(round_tokens(x, rounding)), want, 2e-3)

    def same_codes(case: str, fused: Rounded, apart: Tensor) -> Deviation:
        return same(case, values_of(fused), values_of(round_tokens(apart, rounding)))

    gate_up = _tokens(2 * width, 5)
    yield same_codes("SwiGLU", round_swiglu(gate_up, rounding), swiglu(gate_up))
    width = min(width, 8192)
    parts, peer = (_tokens(width, 5)[None] for _ in range(2))
    residual, gain = torch.randn(5, width).cuda(), torch.randn(width).cuda()
    total, normed = add_norm(parts, residual, Norm(gain, 1e-6), peer)
    for keeps in (False, True):
        own_total, fused = add_norm(parts, residual, Norm(gain, 1e-6, rounding, keeps), peer)
        yield same("the norm's residual", own_total, total)
        yield same_codes("norm", fused, normed)
    yield same("the norm in BF16", unrounded(fused), normed)


def int8_weights(format: Format, rows: int, columns: int) -> Iterator[Deviation]:
    matrix = random_matrix(format, rows, columns, GPU)
    int8, want = Int8Prefill(weight_of([matrix], GPU)), rotate(matrix.decode().cpu())
    peaks = want.abs().amax(1, keepdim=True)
    yield near("peaks", int8.peaks.cpu()[:, None] / peaks, torch.ones_like(peaks), 2**-6)
    steps = (values_of(int8.expand()) - want).abs() * 127 / int8.peaks.cpu()[:, None]
    yield Deviation("the worst weight, in steps", float(steps.max()), 0.51)


def int8_prefill(tokens: int, rows: int, columns: int) -> Iterator[Deviation]:
    matrix, x = random_matrix(Format.Q5, rows, columns, GPU), _tokens(columns, tokens)
    weight = weight_of([matrix], GPU)
    weight.lossy = int8 = Int8Prefill(weight)
    product = expanded(weight, _TOKENS)
    want = values_of(round_tokens(x, "int8")).cuda() @ values_of(int8.expand()).cuda().T
    yield near("product", got := linear(x, product), want, 2e-3)
    yield near("product, against no rounding", got, x.float() @ matrix.decode().T, 0.025)
    inner = rounded_swiglu(x, product, "int8")
    assert isinstance(inner, Rounded)
    yield near("SwiGLU", values_of(inner), rotate(swiglu(want.cpu())), 0.015)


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
    tokens, weight = round_tokens(x, "nvfp4"), repack(weight_of([matrix], GPU))
    held, want = values_of(weight), matrix.decode().cpu()
    sizes = want.norm(dim=1, keepdim=True)
    yield near("repacked weights", held / sizes, want / sizes, 1e-6)
    yield near("rounded tokens", values_of(tokens), round_to_nvfp4(x.float().cpu()), 1e-6)
    product = normal(len(x), rows).cuda().bfloat16()
    want = product.float() * tokens.factors * weight.factors.T
    factors = Factors(tokens.factors, weight.factors)
    inner = values_of(round_swiglu(product, "int8", factors))
    yield near("factors in SwiGLU", inner, rotate(swiglu(want.cpu())), 0.015)
    yield near("factors", apply_factors(product, factors), want, 4e-3)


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


def values_of(rows: Rounded) -> Tensor:
    """What its codes stand for, in float32 on the CPU; int8's are still rotated."""
    codes = rows.codes.view(torch.uint8).cpu()
    if rows.rounding == "int8":
        chunks = codes.view(torch.int8).view(-1, len(rows), 4, 16).transpose(0, 1)
        order = torch.arange(4) ^ (torch.arange(len(rows)) // 4 % 4)[:, None]
        values = chunks.take_along_dim(order[:, None, :, None], dim=2).flatten(1).float()
    elif rows.group_scales is None:
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        codes = torch.stack((codes & 15, codes >> 4), dim=2).flatten(1)
        tiles = rows.group_scales.view(torch.uint8).cpu().view(-1, codes.shape[1] // 64, 32, 4, 4)
        scales = tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)[: len(codes)]
        values = Matrix(Format.NVFP4, codes, scales.view(torch.float8_e4m3fn)).decode()
    return values * rows.factors.cpu()


def _tokens(columns: int, count: int = _TOKENS) -> Tensor:
    """Groups of every size, and a token of zeros."""
    sizes = torch.rand(count, columns // 16).pow(8).repeat_interleave(16, 1)
    x = torch.randn(count, columns) * sizes
    x[1] = 0
    return x.bfloat16().cuda()
