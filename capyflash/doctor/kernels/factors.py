"""The kernels that apply an NVFP4 product's factors as they read its results.

The factors here are powers of two, so applying them beforehand must give the same bits.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from capyflash.doctor.kernels import attention as attention_checks
from capyflash.doctor.kernels import delta_net as delta_net_checks
from capyflash.doctor.kernels.deviation import Deviation, same
from capyflash.doctor.kernels.samples import GPU, batch_of, normal
from capyflash.ops.attention import attend, store_kv
from capyflash.ops.batch import Span
from capyflash.ops.delta_net import delta_blocks, delta_net
from capyflash.ops.rounded import Factors

_CHUNKS = ((0, 2), (2, 70))


def in_delta_net() -> Iterator[Deviation]:
    late, early = (delta_net_checks.Layer(GPU, (1, 2, 64)) for _ in range(2))
    for start, count in _CHUNKS:
        blocks = torch.tensor(delta_blocks([Span(1, start, count)], [{}]), dtype=torch.int32)
        batch = replace(batch_of([(1, start, count)], count, GPU, True), blocks=blocks.cuda())
        x = normal(count, late.hidden).cuda().bfloat16()
        results, factors, complete = _product(count, late.columns)
        got = delta_net(x, results, late.rule, batch, late.state, factors)
        yield same(f"{count} tokens", got, delta_net(x, complete, early.rule, batch, early.state))
        yield same(f"history after {count}", late.state.history, early.state.history)


def in_attention() -> Iterator[Deviation]:
    late, early = (attention_checks.Layer(GPU, (2, 1, 256), pages=2) for _ in range(2))
    for start, count in _CHUNKS:
        batch = batch_of([(1, start, count)], count, GPU, prefill=True)
        results, factors, complete = _product(count, late.columns)
        queries = store_kv(results, late.heads, late.rotary, batch, late.cache, factors)
        got = attend(queries, results[:, -512:], batch, late.cache, factors=factors)
        yield same(f"{count} tokens", got, early.run(complete, batch))


def _product(tokens: int, columns: int) -> tuple[Tensor, Factors, Tensor]:
    results = normal(tokens, columns).cuda()
    factors = Factors(*((2.0 ** torch.randint(-2, 2, (n, 1))).cuda() for n in (tokens, columns)))
    complete = results * factors.of_tokens * factors.of_columns.T
    return results.bfloat16(), factors, complete.bfloat16()
