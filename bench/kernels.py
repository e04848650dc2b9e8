"""Our kernels beside their peers, at the 27B's shapes. A peer that is not installed is skipped."""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
from torch.cuda.green_contexts import GreenContext
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.context import PROMPT_TOKENS, Context, Figures
from bench.timing import graph_ms, repeated_ms
from capyflash.device.bandwidth import read_ceiling
from capyflash.doctor.kernels.samples import GPU, batch_of, random_matrix, weight_of
from capyflash.formats.matrix import Format
from capyflash.ops.attention import attend, store_kv
from capyflash.ops.delta_net import delta_net
from capyflash.ops.linear import linear, linear_parts, linear_swiglu
from tests.ops import test_attention, test_delta_net

SHAPES = [(16384, 5120), (5120, 6144), (34816, 5120), (5120, 17408)]
KINDS = (linear, linear_parts, linear_swiglu, linear_parts)
SMALL_CARD_SMS = 72  # the nearest to 70 that a green context can have
LAYERS = 4  # several times L2
TOKENS = (1, 4, 8, 16, 32)
WIDE_TOKENS = (64, 128, 256)
HUMMING = {
    Format.NVFP4: {
        "dtype": "float4e2m1",
        "group_size": 16,
        "scale_dtype": "float8e4m3",
        "scale_2_type": "tensor",
    },
    Format.Q4: {"dtype": "int4", "group_size": 64},
}


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=GPU, dtype=torch.bfloat16)


def _step_ms(products: list[Callable[[torch.Tensor], object]], tokens: int) -> float:
    """64 layers' projections, from a few layers' worth."""
    inputs = [_random(tokens, columns) for _, columns in SHAPES] * LAYERS
    calls = list(zip(products, inputs, strict=True)) * 4
    return graph_ms(lambda: [product(x) for product, x in calls]) * 64 / LAYERS / 4


def _humming(format: Format, rows: int, columns: int) -> torch.nn.Module:
    from humming.layer import HummingLayer

    config = {"weight_config": dict(HUMMING[format]), "torch_dtype": torch.bfloat16}
    layer = HummingLayer(shape_n=rows, shape_k=columns, **config).cuda()
    layer.load_from_unquantized(_random(rows, columns) * 0.02)
    layer.transform()
    return layer


def projections(context: Context) -> Figures:
    for format in HUMMING:
        engines = {
            "ours": [
                functools.partial(kind, weight=weight_of([random_matrix(format, *shape, GPU)], GPU))
                for kind, shape in [*zip(KINDS, SHAPES, strict=True)] * LAYERS
            ]
        }
        if importlib.util.find_spec("humming"):
            engines["Humming"] = [_humming(format, *shape) for shape in SHAPES * LAYERS]
        for tokens in TOKENS + WIDE_TOKENS:
            for name, products in engines.items():
                yield f"{format.name}, {tokens} tokens, {name}", _step_ms(products, tokens), "ms"
    dense = [functools.partial(F.linear, weight=_random(*shape)) for shape in SHAPES * LAYERS]
    yield "BF16, 1 token, cuBLAS", _step_ms(dense, 1), "ms"


def small_card(context: Context) -> Figures:
    """One rank's projections on as many SMs as an RTX 5070 Ti has, against what those can read."""
    confined = GreenContext.create(num_sms=SMALL_CARD_SMS, device_id=0)
    halves = [(8192, 5120), (5120, 3072), (17408, 5120), (5120, 8704)] * 2 * LAYERS
    weights = [weight_of([random_matrix(Format.NVFP4, *shape, GPU)], GPU) for shape in halves]
    size = sum(weight.nbytes for weight in weights)
    torch.cuda.synchronize()
    with (
        torch.cuda.stream(confined.Stream()),
        mock.patch("capyflash.ops.linear.sm_count", lambda device: SMALL_CARD_SMS),
    ):
        ceiling = read_ceiling(torch.device("cuda", 0))
        yield f"read ceiling of {SMALL_CARD_SMS} SMs", ceiling / 1e9, "GB/s"
        for tokens in TOKENS:
            graph = torch.cuda.CUDAGraph()
            inputs = [_random(tokens, weight.inputs) for weight in weights]
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                for kind, x, weight in zip(itertools.cycle(KINDS), inputs, weights):
                    kind(x, weight)
            yield f"{tokens} tokens, of that", 1e5 * size / repeated_ms(graph.replay) / ceiling, "%"
            del graph  # before its context


def delta_rule(context: Context) -> Figures:
    """Ours includes the convolution, the gates and the gated norm; the peer's does not."""
    layer = test_delta_net.Layer(GPU, test_delta_net.SHAPES["whole"])
    for tokens in (1024, 4096):
        batch = batch_of([(0, 0, tokens)], tokens, GPU, prefill=True)
        inputs = (_random(tokens, layer.hidden), _random(tokens, layer.columns))
        ours = functools.partial(delta_net, *inputs, layer.rule, batch, layer.state)
        yield f"{tokens} tokens, ours", 1e3 * graph_ms(ours), "us"
        if importlib.util.find_spec("fla"):
            from fla.ops.gated_delta_rule import chunk_gated_delta_rule

            q, k, v = (_random(1, tokens, heads, 128) for heads in (16, 16, 48))
            g, beta = -torch.rand(1, tokens, 48, device=GPU), _random(1, tokens, 48).sigmoid()
            state = {"initial_state": torch.zeros(1, 48, 128, 128, device=GPU)}
            options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, **state}
            peer = functools.partial(chunk_gated_delta_rule, q, k, v, g, beta, **options)
            yield f"{tokens} tokens, flash-linear-attention", 1e3 * graph_ms(peer), "us"


def attention(context: Context) -> Figures:
    tokens = PROMPT_TOKENS
    batch = batch_of([(0, 0, tokens)], tokens, GPU, prefill=True)
    for format in ("bf16", "int8"):
        layer = test_attention.Layer(GPU, test_attention.SHAPES["whole"], format, pages=128)
        queries = store_kv(_random(tokens, layer.columns), 24, layer.rotary, batch, layer.cache)
        ours = functools.partial(attend, queries, None, batch, layer.cache)
        yield f"prefill of {tokens} tokens, ours, {format} cache", repeated_ms(ours), "ms"
    q, k, v = (_random(1, heads, tokens, 256) for heads in (24, 4, 4))
    peer = functools.partial(
        F.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True
    )
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            yield f"the same, torch's {backend.name}", repeated_ms(peer), "ms"
