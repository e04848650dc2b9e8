"""The work that DeltaNet and attention do for the products around them: they apply the factors
that NVFP4's results lack, and round their own for the next product.

The factors here are powers of two, so doing either in a pass of its own must give the same bits.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from capyflash.doctor.kernels import attention as attention_checks
from capyflash.doctor.kernels import delta_net as delta_net_checks
from capyflash.doctor.kernels.deviation import Deviation, same
from capyflash.doctor.kernels.rounding import values_of
from capyflash.doctor.kernels.samples import GPU, batch_of, normal
from capyflash.ops.attention import attend, store_kv
from capyflash.ops.batch import Span
from capyflash.ops.delta_net import delta_blocks, delta_net
from capyflash.ops.rounded import Activations, Factors, Rounded, Rounding, round_tokens, unrounded

_CHUNKS = ((0, 2), (2, 70))


def in_delta_net(rounding: Rounding | None, shape: tuple[int, int, int]) -> Iterator[Deviation]:
    late, early = (delta_net_checks.Layer(GPU, shape) for _ in range(2))
    for start, count in _CHUNKS:
        blocks = torch.tensor(delta_blocks([Span(1, start, count)], [{}]), dtype=torch.int32)
        batch = replace(batch_of([(1, start, count)], count, GPU, True), blocks=blocks.cuda())
        x = normal(count, late.hidden).cuda().bfloat16()
        results, factors, complete = _product(count, late.columns)
        got = delta_net(x, results, late.rule, batch, late.state, factors, rounding)
        want = delta_net(x, complete, early.rule, batch, early.state)
        yield _same_values(f"{count} tokens", got, want, rounding)
        yield same(f"history after {count}", late.state.history, early.state.history)


def in_attention(
    rounding: Rounding | None, shape: attention_checks.Heads, format: str
) -> Iterator[Deviation]:
    late, early = (attention_checks.Layer(GPU, shape, format, pages=2) for _ in range(2))
    for start, count in _CHUNKS:
        batch = batch_of([(1, start, count)], count, GPU, prefill=True)
        results, factors, complete = _product(count, late.columns)
        queries = store_kv(results, late.heads, late.rotary, batch, late.cache, factors)
        gate = results[:, -queries[0].numel() :] if shape[2] == 256 else None
        got = attend(queries, gate, batch, late.cache, factors=factors, rounding=rounding)
        yield _same_values(f"{count} tokens", got, early.run(complete, batch), rounding)


def _same_values(
    case: str, fused: Activations, apart: Activations, rounding: Rounding | None
) -> Deviation:
    if not rounding:
        return same(case, unrounded(fused), unrounded(apart))
    assert isinstance(fused, Rounded)
    return same(case, values_of(fused), values_of(round_tokens(apart, rounding)))


def _product(tokens: int, columns: int) -> tuple[Tensor, Factors, Tensor]:
    results = normal(tokens, columns).cuda()
    factors = Factors(*((2.0 ** torch.randint(-2, 2, (n, 1))).cuda() for n in (tokens, columns)))
    complete = results * factors.of_tokens * factors.of_columns.T
    return results.bfloat16(), factors, complete.bfloat16()
