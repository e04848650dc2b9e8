"""Writes a GGUF file of a dense Qwen3.5 model whose matrices are random blocks of one type.

    python -m bench.random_gguf FOLDER [TYPE...]

The file has the 27B's dimensions, an MTP layer and a tokenizer of full size. Its head, its
embedding and DeltaNet's gates are Q8_0. No GPU is needed.
"""

import argparse
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from bench.shapes import SHAPES, Config
from capyflash.weights.checkpoint import CPU
from capyflash.weights.random_weights import RandomCheckpoint
from capyflash.weights.recipes import TIMING_FORMATS, Recipe

MODEL = "Qwen3.8-27B"
TYPES = ("Q4_K", "IQ3_S", "IQ2_XS")
Shape = tuple[int, ...]

_IN_EIGHT_BITS = r"^(token_embd|output)\.|ssm_(alpha|beta)"
_POOL_ROWS = 18_000
_CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def model_file(folder: Path, kind: str, config: Config = SHAPES[MODEL]["text_config"]) -> Path:
    """The file of this type in `folder`, which is written unless it is there."""
    path = folder / f"random-{kind}.gguf"
    if path.exists():
        return path
    unfinished = path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "qwen35")
    _add_dimensions(writer, config)
    _add_tokenizer(writer, config["vocab_size"])
    matrices, others = dict(_matrices(config)), dict(_small_tensors(config))
    kinds = {name: "Q8_0" if re.search(_IN_EIGHT_BITS, name) else kind for name in matrices}
    pools = {own: _block_pool(own, config) for own in {*kinds.values()}}
    types = {name: gguf.GGMLQuantizationType[own] for name, own in kinds.items()}
    sizes = {name: gguf.quant_shape_to_byte_shape(matrices[name], types[name]) for name in types}
    for name, values in others.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    for name, size in sizes.items():
        writer.add_tensor_info(name, size, np.dtype(np.uint8), math.prod(size), types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in others.values():
        writer.write_tensor_data(values)
    for number, (name, size) in enumerate(sizes.items()):
        # Only the largest matrices need a copy, in which the pool is repeated.
        blocks, length = pools[kinds[name]][number:].ravel(), math.prod(size)
        writer.write_tensor_data(
            blocks[:length] if length <= len(blocks) else np.resize(blocks, length)
        )
    writer.close()
    return unfinished.rename(path)


def _block_pool(kind: str, config: Config) -> np.ndarray:
    """`[blocks, bytes]`, of a size that keeps activations near 1."""
    format, width = TIMING_FORMATS[f"gguf_{kind.lower()}"], config["hidden_size"]
    source = RandomCheckpoint("pool", {"text": config}, lambda _: None, Recipe({".*": format}))
    shape = min(_POOL_ROWS, config["vocab_size"]), width
    rows = source.matrix("text/output_head", shape, range(shape[0]), range(width), CPU).codes
    return rows.numpy().reshape(-1, format.blocks.size)


def _layers(config: Config) -> Iterator[tuple[str, bool]]:
    """Each layer's prefix, and whether it has full attention. The last is MTP's."""
    for index, kind in enumerate([*config["layer_types"], "full_attention"]):
        yield f"blk.{index}.", kind == "full_attention"


def _delta_net_widths(config: Config) -> tuple[int, int]:
    """Those of its values, and of its queries, keys and values together."""
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    return values, values + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]


def _matrices(config: Config) -> Iterator[tuple[str, Shape]]:
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    values, channels = _delta_net_widths(config)
    mlp = {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    attention = {"attn_q": (2 * queries, hidden), "attn_output": (hidden, queries)}
    attention |= dict.fromkeys(("attn_k", "attn_v"), (keys, hidden))
    delta_net = {"attn_qkv": (channels, hidden), "attn_gate": (values, hidden)}
    delta_net["ssm_out"] = hidden, values
    delta_net |= dict.fromkeys(
        ("ssm_alpha", "ssm_beta"), (config["linear_num_value_heads"], hidden)
    )
    for name in ("token_embd", "output"):
        yield f"{name}.weight", (config["vocab_size"], hidden)
    for prefix, attends in _layers(config):
        for name, shape in ((attention if attends else delta_net) | mlp).items():
            yield f"{prefix}{name}.weight", shape
    yield f"blk.{config['num_hidden_layers']}.nextn.eh_proj.weight", (hidden, 2 * hidden)


def _small_tensors(config: Config) -> Iterator[tuple[str, np.ndarray]]:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    taps = _delta_net_widths(config)[1], config["linear_conv_kernel_dim"]
    rng = np.random.default_rng(0)
    norms = {"output_norm": hidden}
    for prefix, attends in _layers(config):
        norms |= {f"{prefix}{name}_norm": hidden for name in ("attn", "post_attention")}
        if attends:
            norms |= {f"{prefix}attn_{name}_norm": config["head_dim"] for name in "qk"}
            continue
        norms[f"{prefix}ssm_norm"] = config["linear_value_head_dim"]
        yield f"{prefix}ssm_a", -1 - rng.random(heads, np.float32)
        yield f"{prefix}ssm_dt.bias", rng.random(heads, np.float32) - 5
        yield f"{prefix}ssm_conv1d.weight", rng.random(taps, np.float32) - 0.5
    for name in ("enorm", "hnorm", "shared_head_norm"):
        norms[f"blk.{config['num_hidden_layers']}.nextn.{name}"] = hidden
    for name, size in norms.items():
        yield f"{name}.weight", np.ones(size, np.float32)


def _add_dimensions(writer: gguf.GGUFWriter, config: Config) -> None:
    rope = config["rope_parameters"]
    writer.add_block_count(config["num_hidden_layers"] + 1)
    writer.add_nextn_predict_layers(1)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(_delta_net_widths(config)[0])


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Every byte, then ever longer strings of bytes, each merged from a shorter one and a byte."""
    alphabet = sorted(ByteLevel.alphabet())
    tokens, merges = [*alphabet], []
    # The outer loop goes on into the tokens that it has appended.
    pairs = ((start, last) for start in tokens for last in alphabet[:16])
    for start, last in itertools.islice(pairs, size - len(alphabet) - len(_CONTROL_TOKENS)):
        tokens.append(start + last)
        merges.append(f"{start} {last}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list([*tokens, *_CONTROL_TOKENS])
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * len(_CONTROL_TOKENS)
    )
    writer.add_token_merges(merges)
    writer.add_eos_token_id(size - 1)
    writer.add_chat_template(_TEMPLATE)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.random_gguf", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("types", nargs="*", default=TYPES, help=f"default: {' '.join(TYPES)}")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for kind in arguments.types:
        print(model_file(arguments.folder, kind))


if __name__ == "__main__":
    main()
