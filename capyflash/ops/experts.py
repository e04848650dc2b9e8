"""A mixture of SwiGLU experts. The last expert of a bank is the shared one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.formats.packing import TILE_ROWS
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.linear import swiglu
from capyflash.ops.vendor import vendor_gemm
from capyflash.ops.weight import Weight
from capyflash.sizes import ceil_div

MAX_EXPERTS = 512
MAX_CHOSEN = 15

_SMALL_GROUP, _LARGE_GROUP = 8, 32


def mix_experts(x: Tensor, scores: Tensor, chosen: int, gate_up: Weight, down: Weight) -> Tensor:
    """float32 `[chosen + 1, tokens, hidden]`: each token's experts' outputs, times their gates.

    `scores` is `[parts, tokens, experts + 1]`. A token visits its `chosen` best experts, best
    first, gated by the softmax of their scores, and then the shared one, gated by a sigmoid. On
    the GPU nothing goes through the host, and in a round a token's bits depend on no other token.
    """
    tokens, experts = len(x), scores.shape[2] - 1
    if not x.is_cuda:
        return _mix_by_torch(x, scores.sum(0), chosen, gate_up, down)
    visits = (chosen + 1) * tokens
    hidden = down.outputs // (experts + 1)
    crowded = tokens > MAX_ROUND_TOKENS and chosen * tokens > _SMALL_GROUP * experts
    paired = hidden % (2 * TILE_ROWS) == down.inputs % TILE_ROWS == 0
    # The kernel for ggml's blocks takes only small groups.
    in_blocks = any(segment.format.is_gguf for segment in (*gate_up.segments, *down.segments))
    size = _LARGE_GROUP if crowded and paired and not in_blocks else _SMALL_GROUP
    groups = _most_groups(chosen * tokens, experts, size) + ceil_div(tokens, size)
    integers = x.new_empty(visits + groups + groups * size, dtype=torch.int32)
    visit_experts, group_experts, group_visits = integers.split((visits, groups, groups * size))
    gates = x.new_empty((chosen + 1, tokens), dtype=torch.float32)
    routing = native.Routing(
        experts=experts,
        visit_experts=visit_experts.view_as(gates),
        visit_gates=gates,
        group_experts=group_experts,
        group_visits=group_visits.view(groups, size),
    )
    inner = x.new_empty(visits, down.inputs)
    out = x.new_empty((chosen + 1, tokens, hidden), dtype=torch.float32)
    native.route(scores=scores, routing=routing, stream=stream())
    native.experts_swiglu(bank=gate_up.handle, routing=routing, x=x, out=inner, stream=stream())
    native.experts_down(bank=down.handle, routing=routing, x=inner, out=out, stream=stream())
    return out


def _most_groups(visits: int, experts: int, size: int) -> int:
    """One visit opens an expert's first group, and it takes `size` more to open another."""
    used = min(visits, experts)
    return used + (visits - used) // size


def _mix_by_torch(x: Tensor, scores: Tensor, chosen: int, gate_up: Weight, down: Weight) -> Tensor:
    assert gate_up.dense is not None and down.dense is not None
    shared = scores.shape[1] - 1
    best, experts = (t[:, :chosen] for t in scores[:, :-1].sort(descending=True, stable=True))
    experts = F.pad(experts, (0, 1), value=shared)
    gates = torch.cat((best.softmax(1), scores[:, -1:].sigmoid()), dim=1)
    firsts, seconds = (bank.unflatten(0, (shared + 1, -1)) for bank in (gate_up.dense, down.dense))
    out = x.new_empty(chosen + 1, *x.shape)
    for expert in experts.unique().tolist():
        token, place = (experts == expert).nonzero(as_tuple=True)
        inner = swiglu(vendor_gemm(x[token], firsts[expert]))
        out[place, token] = vendor_gemm(inner, seconds[expert]) * gates[token, place, None]
    return out
