"""A mixture of SwiGLU experts. The last expert of a bank is the shared one."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.formats.packing import TILE_ROWS
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.int8 import Int8Prefill
from capyflash.ops.linear import swiglu
from capyflash.ops.rounded import Activations, round_tokens, unrounded
from capyflash.ops.vendor import vendor_gemm
from capyflash.ops.weight import Product, Weight
from capyflash.sizes import ceil_div

MAX_EXPERTS = 512
MAX_CHOSEN = 15

_SMALL_GROUP, _LARGE_GROUP, _INT8_GROUP = 8, 32, 64


def mix_experts(
    x: Activations, scores: Tensor, chosen: int, gate_up: Weight, down: Weight
) -> Tensor:
    """float32 `[chosen + 1, tokens, hidden]`: each token's experts' outputs, times their gates.

    `scores` is `[parts, tokens, experts + 1]`. A token visits its `chosen` best experts, best
    first, gated by the softmax of their scores, and then the shared one, gated by a sigmoid. On
    the GPU nothing goes through the host, and in a round a token's bits depend on no other token.

    Banks that are set up for int8 use it only when each expert has enough tokens to repay the
    rotation of its weights.
    """
    tokens, experts = len(x), scores.shape[2] - 1
    crowded = tokens > MAX_ROUND_TOKENS and chosen * tokens > _SMALL_GROUP * experts
    # The 16-bit kernel for ggml's blocks takes only small groups.
    in_blocks = any(segment.format.is_gguf for segment in (*gate_up.segments, *down.segments))
    repays = crowded and (in_blocks or chosen * tokens >= _INT8_GROUP * experts)
    first, second = gate_up.lossy, down.lossy
    in_int8 = None
    if repays and isinstance(first, Int8Prefill) and isinstance(second, Int8Prefill):
        in_int8 = first, second
    if not scores.is_cuda:
        return _mix_by_torch(unrounded(x), scores.sum(0), chosen, (gate_up, down), in_int8)
    hidden = down.outputs // (experts + 1)
    paired = hidden % (2 * TILE_ROWS) == down.inputs % TILE_ROWS == 0
    size = _LARGE_GROUP if crowded and paired and not in_blocks else _SMALL_GROUP
    routing, _tables = _route(scores, chosen, _INT8_GROUP if in_int8 else size)
    inner = scores.new_empty(((chosen + 1) * tokens, down.inputs), dtype=torch.bfloat16)
    out = scores.new_empty((chosen + 1, tokens, hidden))
    common: dict[str, Any] = {"routing": routing, "stream": stream()}
    if not in_int8:
        native.experts_swiglu(bank=gate_up.handle, x=unrounded(x), out=inner, **common)
        native.experts_down(bank=down.handle, x=inner, out=out, **common)
        return out
    x, peaks = round_tokens(x, "int8"), [bank.peaks for bank in in_int8]
    native.int8_experts_swiglu(bank=gate_up.handle, peaks=peaks[0], x=x.handle, out=inner, **common)
    x = round_tokens(inner, "int8")
    native.int8_experts_down(bank=down.handle, peaks=peaks[1], x=x.handle, out=out, **common)
    return out


def _route(scores: Tensor, chosen: int, size: int) -> tuple["native.Routing", list[Tensor]]:
    """The visits in groups of `size`, and the tensors that must live as long as those are used."""
    tokens, experts = scores.shape[1], scores.shape[2] - 1
    visits = (chosen + 1) * tokens
    groups = _most_groups(chosen * tokens, experts, size) + ceil_div(tokens, size)
    integers = scores.new_empty(visits + groups + groups * size, dtype=torch.int32)
    visit_experts, group_experts, group_visits = integers.split((visits, groups, groups * size))
    gates = scores.new_empty((chosen + 1, tokens))
    routing = native.Routing(
        experts=experts,
        visit_experts=visit_experts.view_as(gates),
        visit_gates=gates,
        group_experts=group_experts,
        group_visits=group_visits.view(groups, size),
    )
    native.route(scores=scores, routing=routing, stream=stream())
    return routing, [integers, gates]


def _most_groups(visits: int, experts: int, size: int) -> int:
    """One visit opens an expert's first group, and it takes `size` more to open another."""
    used = min(visits, experts)
    return used + (visits - used) // size


def _mix_by_torch(
    x: Tensor,
    scores: Tensor,
    chosen: int,
    banks: tuple[Weight, Weight],
    in_int8: tuple[Int8Prefill, Int8Prefill] | None,
) -> Tensor:
    shared = scores.shape[1] - 1

    def product(index: int, expert: int) -> Product:
        dense = banks[index].dense
        assert dense is not None
        count = len(dense) // (shared + 1)
        rows = slice(expert * count, (expert + 1) * count)
        if in_int8:
            return in_int8[index].product_on_cpu(rows)
        return functools.partial(vendor_gemm, dense=dense[rows])

    best, experts = (t[:, :chosen] for t in scores[:, :-1].sort(descending=True, stable=True))
    experts = F.pad(experts, (0, 1), value=shared)
    gates = torch.cat((best.softmax(1), scores[:, -1:].sigmoid()), dim=1)
    out = x.new_empty(chosen + 1, *x.shape)
    for expert in experts.unique().tolist():
        token, place = (experts == expert).nonzero(as_tuple=True)
        inner = swiglu(product(0, expert)(x[token]))
        out[place, token] = product(1, expert)(inner) * gates[token, place, None]
    return out
