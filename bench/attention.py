"""One attention layer of the 27B over the int8 cache: storing the new tokens, and attending."""

from dataclasses import replace

import torch

from bench.context import PROMPT_TOKENS, Context, Figures
from bench.timing import graph_ms
from capyflash.doctor.kernels.attention import Layer
from capyflash.doctor.kernels.samples import GPU, batch_of
from capyflash.formats.kv_cache import PAGE_TOKENS
from capyflash.ops.attention import attend, store_kv
from capyflash.ops.batch import Batch, Kind

_HEADS = (24, 4, 256)
_CHUNK_TOKENS, _LONG_TOKENS = 1024, 131072
_LAYERS_BEYOND_L2 = 8


def _projections(layer: Layer, tokens: int) -> torch.Tensor:
    return torch.randn(tokens, layer.columns, device=GPU, dtype=torch.bfloat16)


def _filled(tokens: int) -> Layer:
    layer = Layer(GPU, _HEADS, "int8", pages=(tokens + _CHUNK_TOKENS) // PAGE_TOKENS)
    for start in range(0, tokens, _CHUNK_TOKENS):
        batch = batch_of([(0, start, _CHUNK_TOKENS)], _CHUNK_TOKENS, GPU, prefill=True)
        store_kv(_projections(layer, _CHUNK_TOKENS), layer.heads, layer.rotary, batch, layer.cache)
    return layer


def _layer_ms(layers: list[Layer], batch: Batch, eight_bits: bool = False) -> float:
    qkv = _projections(layers[0], batch.width)

    def enqueue() -> None:
        for layer in layers:
            queries = store_kv(qkv, layer.heads, layer.rotary, batch, layer.cache)
            attend(queries, None, batch, layer.cache, eight_bits=eight_bits)

    return graph_ms(enqueue) / len(layers)


def one_layer(context: Context) -> Figures:
    long = [_filled(_LONG_TOKENS)]
    for start in (32768, _LONG_TOKENS):
        batch = batch_of([(0, start, _CHUNK_TOKENS)], _CHUNK_TOKENS, GPU, prefill=True)
        for bits in (16, 8):
            name = f"{_CHUNK_TOKENS} tokens after {start}, {bits}-bit products"
            yield name, _layer_ms(long, batch, eight_bits=bits == 8), "ms"
    for tokens in (8, 64, 256):
        batch = replace(batch_of([(0, _LONG_TOKENS, tokens)], tokens, GPU), kind=Kind.SHORT_PREFILL)
        yield f"short prefill of {tokens} after {_LONG_TOKENS}", _layer_ms(long, batch), "ms"
    layers = [_filled(PROMPT_TOKENS) for _ in range(_LAYERS_BEYOND_L2)]
    for columns in (1, 4, 8, 16):
        batch = batch_of([(0, PROMPT_TOKENS, columns)], columns, GPU)
        yield f"round of {columns} after {PROMPT_TOKENS}", 1e3 * _layer_ms(layers, batch), "us"
