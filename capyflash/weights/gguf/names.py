"""Where each parameter lies in a GGUF file, and what llama.cpp's converter did to it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from capyflash.weights.architecture import TextConfig
from capyflash.weights.checkpoint import CPU
from capyflash.weights.gguf.configs import ROPE_DIVISORS
from capyflash.weights.gguf.file import GgufFile, read_values
from capyflash.weights.gguf.header import (
    DamagedError,
    StoredTensor,
    UnsupportedError,
    naming_the_file,
    quoted,
)

Shape = tuple[int, ...]

# Each table maps our names to llama.cpp's, which are the same in every family.
_MLP_ROLES = ("gate", "up", "down")
TOP = {
    "token_embedding": "token_embd.weight",
    "output_head": "output.weight",
    "final_norm": "output_norm.weight",
}
DRAFTER = {
    "feature_projection": "fc.weight",
    "context_norm": "enc.output_norm.weight",
    "candidate_selector/hidden_projection": "selector_hidden.weight",
    "candidate_selector/predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector/successor_codebook": "selector_successor.weight",
}
MTP = {
    "input_projection": "nextn.eh_proj.weight",
    "embedding_norm": "nextn.enorm.weight",
    "hidden_norm": "nextn.hnorm.weight",
    "final_norm": "nextn.shared_head_norm.weight",
}
LAYER = {
    "input_norm": "attn_norm.weight",
    "post_attention_norm": "post_attention_norm.weight",
    "attention/query": "attn_q.weight",
    "attention/gate": "attn_q.weight",
    "attention/key": "attn_k.weight",
    "attention/value": "attn_v.weight",
    "attention/output": "attn_output.weight",
    "attention/query_norm": "attn_q_norm.weight",
    "attention/key_norm": "attn_k_norm.weight",
    **{f"gdn/{role}": "attn_qkv.weight" for role in ("query", "key", "value")},
    "gdn/z": "attn_gate.weight",
    "gdn/a_projection": "ssm_alpha.weight",
    "gdn/b_projection": "ssm_beta.weight",
    "gdn/a_log": "ssm_a",
    "gdn/dt_bias": "ssm_dt.bias",
    "gdn/convolution": "ssm_conv1d.weight",
    "gdn/norm": "ssm_norm.weight",
    "gdn/output": "ssm_out.weight",
    **{f"mlp/{role}": f"ffn_{role}.weight" for role in _MLP_ROLES},
    "moe/router": "ffn_gate_inp.weight",
    "moe/shared_score": "ffn_gate_inp_shexp.weight",
    **{f"moe/shared/{role}": f"ffn_{role}_shexp.weight" for role in _MLP_ROLES},
    **{f"moe/experts/{role}": f"ffn_{role}_exps.weight" for role in _MLP_ROLES},
}
DRAFTER_LAYER = {
    "attention/context_key": "attn_k.weight",
    "attention/context_value": "attn_v.weight",
    "attention_conv/base_kernel": "attn_conv_base",
    "attention_conv/kernel_projection": "attn_conv_proj.weight",
    "mlp_conv/base_kernel": "ffn_conv_base",
    "mlp_conv/kernel_projection": "ffn_conv_proj.weight",
}
VISION = {  # These name modules, each of which has a weight and a bias.
    "patch_embedding": "v.patch_embd",
    "position_embedding": "v.position_embd",
    "merger/norm": "v.post_ln",
    "merger/fc1": "mm.0",
    "merger/fc2": "mm.2",
    "norm1": "ln1",
    "norm2": "ln2",
    **{f"attention/{role}": "attn_qkv" for role in ("query", "key", "value")},
    "attention/output": "attn_out",
    "mlp/fc1": "ffn_up",
    "mlp/fc2": "ffn_down",
}
_PLAIN_POST_NORM = "ffn_norm.weight"
_FUSED_EXPERTS = "ffn_gate_up_exps.weight"
_SECOND_FRAME = "v.patch_embd.weight.1"
_UNUSED = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")
"""MTP's own copies. It drafts with the model's instead, which cannot change the text."""
_KNOWN = {
    *(name for table in (TOP, DRAFTER, MTP, LAYER, DRAFTER_LAYER) for name in table.values()),
    *(f"{module}.{kind}" for module in VISION.values() for kind in ("weight", "bias")),
    *(_PLAIN_POST_NORM, _FUSED_EXPERTS, _SECOND_FRAME, ROPE_DIVISORS, *_UNUSED),
}
_QKV = ("query", "key", "value")


def check_tensor_names(file: GgufFile) -> None:
    """An unknown tensor, such as a bias, would change the model, so it cannot just be left out."""
    for name in file.tensors:
        within_layer = re.sub(r"^(v\.)?blk\.\d+\.", "", name)
        if re.sub(r"\.(input_)?scale$", ".weight", within_layer) not in _KNOWN:
            raise UnsupportedError(f"the tensor {quoted(name)}")


@dataclass(frozen=True)
class Source:
    """The rows and columns of a stored tensor that are a parameter. A vector is one row."""

    tensor: StoredTensor
    rows: range | Tensor
    columns: Tensor | None = None
    restore: Callable[[Tensor], Tensor] | None = None
    """What undoes the converter's change to the values."""
    scales: StoredTensor | None = None
    """NVFP4's factor for the whole tensor, or for each of its experts."""


def locate_in_text(file: GgufFile, config: TextConfig, name: str, shape: Shape) -> Source:
    """`name` is a parameter of the text model or of MTP, which is the layer after the last."""
    component, _, name = name.partition("/")
    if layer := re.fullmatch(r"layers/(\d+)/(.+)", name):
        index = config.num_hidden_layers if component == "mtp" else int(layer[1])
        source = _in_layer(file, config, f"blk.{index}.", layer[2], shape)
    elif component == "mtp":
        source = _whole(file, f"blk.{config.num_hidden_layers}.{MTP[name]}", shape)
    else:
        tied = name == "output_head" and config.tie_word_embeddings
        source = _whole(file, TOP["token_embedding" if tied else name], shape)
    if config.family.norm_offset and name.endswith("_norm"):
        return replace(source, restore=lambda gains: gains - 1)
    return source


def locate_in_drafter(file: GgufFile, name: str, shape: Shape) -> Source:
    name = name.partition("/")[2]
    if layer := re.fullmatch(r"layers/(\d+)/(.+)", name):
        return _whole(file, _layer_tensor(file, f"blk.{layer[1]}.", layer[2]), shape)
    return _whole(file, (TOP | DRAFTER)[name], shape)


def locate_in_vision(file: GgufFile, name: str, shape: Shape) -> Source:
    kind = "bias" if name.endswith("_bias") else "weight"
    name, prefix = name.removeprefix("vision/").removesuffix(f"_{kind}"), ""
    if layer := re.fullmatch(r"layers/(\d+)/(.+)", name):
        name, prefix = layer[2], f"v.blk.{layer[1]}."
    tensor = f"{prefix}{VISION[name]}.{kind}"
    if (third := name.removeprefix("attention/")) in _QKV:
        stacked = _whole(file, tensor, (3 * shape[0], *shape[1:]))
        return _select(stacked, _arange(shape[0]) + _QKV.index(third) * shape[0])
    if (name, kind) == ("patch_embedding", "weight"):
        side = math.isqrt(shape[1] // 6)
        first, second = (
            _whole(file, n, (shape[0], 3, side, side)) for n in (tensor, _SECOND_FRAME)
        )

        def both_frames(values: Tensor) -> Tensor:
            return torch.stack((values.view(first.tensor.shape), read_values(second.tensor)), dim=2)

        return replace(first, restore=both_frames)
    return _whole(file, tensor, shape)


def _layer_tensor(file: GgufFile, prefix: str, name: str) -> str:
    if name == "post_attention_norm" and prefix + _PLAIN_POST_NORM in file.tensors:
        return prefix + _PLAIN_POST_NORM
    return prefix + (LAYER.get(name) or DRAFTER_LAYER[name])


def _in_layer(file: GgufFile, config: TextConfig, prefix: str, name: str, shape: Shape) -> Source:
    match name.split("/"):
        case ["attention", "query" | "gate" | "key" | "value" as role]:
            return _in_attention(file, config, prefix, role, shape)
        case ["gdn", role] if role != "norm":
            return _in_delta_net(file, config, prefix + LAYER[name], role, shape)
        case ["moe", "experts", expert, role]:
            height, width = shape
            tensor, stride, first = prefix + LAYER[f"moe/experts/{role}"], height, 0
            if role != "down" and prefix + _FUSED_EXPERTS in file.tensors:
                tensor, stride, first = prefix + _FUSED_EXPERTS, 2 * height, height * (role == "up")
            first += int(expert) * stride
            bank = _whole(file, tensor, (config.num_experts, stride, width))
            return replace(bank, rows=range(first, first + height))
    return _whole(file, _layer_tensor(file, prefix, name), shape)


def _in_attention(
    file: GgufFile, config: TextConfig, prefix: str, role: str, shape: Shape
) -> Source:
    family, size = config.family, config.head_size
    keys = config.kv_heads * size
    queries = config.num_attention_heads * size * (2 if family.output_gate else 1)
    height, first = {"key": (keys, queries), "value": (keys, queries + keys)}.get(
        role, (queries, 0)
    )
    if (fused := f"{prefix}attn_qkv.weight") in file.tensors:
        source = _whole(file, fused, (queries + 2 * keys, shape[1]))
    else:
        source, first = _whole(file, prefix + LAYER[f"attention/{role}"], (height, shape[1])), 0
    rows = _arange(height) + first
    if family.output_gate and role in ("query", "gate"):
        # Each head's query rows are followed by its gate rows.
        rows = rows.view(-1, 2, size)[:, int(role == "gate")].flatten()
    if family.gguf_pairs_adjacent and role in ("query", "key"):
        if size % 2:
            raise DamagedError("its heads have an odd size")
        rows = rows.view(-1, size // 2, 2).transpose(1, 2).flatten()
    return _select(source, rows)


def _in_delta_net(
    file: GgufFile, config: TextConfig, tensor: str, role: str, shape: Shape
) -> Source:
    """The file lists the first value head of every key head, then every second one, and so on."""
    key_heads, size = config.linear_num_key_heads, config.linear_value_head_dim
    heads = _arange(config.linear_num_value_heads).view(-1, key_heads).T.flatten()
    values = (size * heads[:, None] + _arange(size)).flatten()
    keys = key_heads * config.linear_key_head_dim
    channels = torch.cat((_arange(2 * keys), 2 * keys + values))
    if role in _QKV:
        rows = channels.split([keys, keys, len(values)])[_QKV.index(role)]
        return _select(_whole(file, tensor, (len(channels), shape[1])), rows)
    if role == "convolution":
        taps = _select(_whole(file, tensor, shape[::-1]), channels)
        return replace(taps, restore=lambda stored: stored.T)
    source = _whole(file, tensor, shape)
    if role == "output":
        return replace(source, columns=values) if len(heads) > key_heads else source
    source = _select(source, values if role == "z" else heads)
    if role != "a_log":
        return source

    def logarithm(rates: Tensor) -> Tensor:
        """The file holds `-exp(a_log)`."""
        with naming_the_file(source.tensor.path):
            if (rates > 0).any():
                raise DamagedError(f"the tensor {tensor} holds a positive value")
        return (-rates).log()

    return replace(source, restore=logarithm)


def _whole(file: GgufFile, name: str, shape: Shape) -> Source:
    """Axes of 1 are ignored, since `llama-quantize` drops them."""
    tensor = file.stored(name)
    stored, expected = ([n for n in sizes if n != 1] for sizes in (tensor.shape, shape))
    if stored != expected or tensor.shape[-1] != shape[-1]:
        raise DamagedError(f"the tensor {name} has shape {list(tensor.shape)}, not {list(shape)}")
    scales = file.tensors.get(f"{name.removesuffix('.weight')}.scale")
    return Source(replace(tensor, shape=shape), range(tensor.height), scales=scales)


def _select(source: Source, indices: Tensor) -> Source:
    """Some rows of a matrix, or some items of a vector."""
    if len(source.tensor.shape) == 1:
        return replace(source, columns=indices)
    first = int(indices[0])
    consecutive = torch.equal(indices, _arange(len(indices)) + first)
    return replace(source, rows=range(first, first + len(indices)) if consecutive else indices)


def _arange(count: int) -> Tensor:
    return torch.arange(count, device=CPU)
