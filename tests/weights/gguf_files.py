"""Hugging Face folders as GGUF files, written with the `gguf` package and its table of names."""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

ARCHITECTURES = {
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3": "qwen3",
    "llama": "llama",
}
KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "mtp_num_hidden_layers": "nextn_predict_layers",
    "sliding_window": "attention.sliding_window",
    "is_causal": "attention.causal",
}
MTP_NAMES = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}
DRAFTER_NAMES = {
    "hidden_norm": "enc.output_norm",
    r"candidate_selector.hidden_projection": "selector_hidden",
    r"candidate_selector.(\w+)_codebook": r"selector_\1.weight",
    r"layers.(\d+).attention_conv": r"blk.\1.attn_conv",
    r"layers.(\d+).mlp_conv": r"blk.\1.ffn_conv",
    r"\.base_kernel": "_base",
    r"\.kernel_projection": "_proj",
}
VISION_NAMES = {
    r"blocks.(\d+).": r"v.blk.\1.",
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "norm([12])": r"ln\1",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}


class Draft:
    """A file's keys and float32 tensors, which a test may change before writing them."""

    def __init__(self, architecture, settings, tensors):
        self.architecture, self.tensors = architecture, tensors
        self.keys = {f"{architecture}.{key}": value for key, value in settings.items()}
        self.blocks = {}
        """For a tensor's name, the type and bytes to write in its place."""

    def quantise(self, *kinds):
        """The matrices take these types in turn, and `tensors` gets their rounded values."""
        names = [n for n, t in self.tensors.items() if t.ndim > 1 and t.shape[-1] % 32 == 0]
        for index, name in enumerate(n for n in names if "gate_inp" not in n):
            self.quantise_one(name, kinds[index % len(kinds)])
        return self

    def quantise_one(self, name, kind):
        kind = gguf.GGMLQuantizationType[kind]
        self.blocks[name] = kind, gguf.quantize(self.tensors[name], kind)
        self.tensors[name] = gguf.dequantize(self.blocks[name][1], kind)

    def write(self, path, tensors_per_shard=0):
        """Returns the path of the file, or of its first shard."""
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=tensors_per_shard)
        for key, value in self.keys.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            kind, data = self.blocks.get(name, (None, values))
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
        first = writer.format_shard_names(path)[0]
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return first


def model_draft(folder, pre="qwen35"):
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    architecture, layers = ARCHITECTURES[config["model_type"]], config["num_hidden_layers"]
    settings = _settings(config)
    settings["block_count"] += config.get("mtp_num_hidden_layers", 0)
    if "linear_num_value_heads" in config:
        settings["ssm.inner_size"] = 128 * config["linear_num_value_heads"]
        settings |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    names, tensors = _name_map(architecture), {}
    for name, values in _weights(folder).items():
        if "visual" in name:
            continue
        name = name.replace("language_model.", "").replace("mtp.layers.0", f"model.layers.{layers}")
        values = _converted(architecture, config, name, values)
        if name in MTP_NAMES:
            tensors[f"blk.{layers}.{MTP_NAMES[name]}"] = values
        elif name.endswith("gate_up_proj"):
            bank = f"blk.{name.split('.')[2]}.ffn_{{}}_exps.weight"
            tensors[bank.format("gate")], tensors[bank.format("up")] = values.chunk(2, dim=1)
        else:
            name = re.sub("down_proj$", "down_proj.weight", name.replace("dt_bias", "dt_proj.bias"))
            tensors[names.get_name(name, (".weight", ".bias"))] = values
    draft = Draft(architecture, settings, _arrays(tensors))
    draft.keys |= {"general.name": "tiny", **tokenizer_keys(folder, config["vocab_size"], pre)}
    return draft


def drafter_draft(folder):
    config = json.loads((folder / "config.json").read_text())
    block, names = config["dflash_config"], _name_map("qwen3")
    settings = _settings(config) | {
        "target_layers": [layer + 1 for layer in block["target_layer_ids"]],
        "attention.sliding_window_pattern": ["sliding" in kind for kind in config["layer_types"]],
        "selector_top_k": block.get("selector_top_k", 16),
    }
    tensors = {
        names.get_name(f"model.{name}", (".weight",)) or _renamed(name, DRAFTER_NAMES): values
        for name, values in _weights(folder).items()
    }
    draft = Draft("dflash", settings, _arrays(tensors))
    draft.keys["tokenizer.ggml.mask_token_id"] = block["mask_token_id"]
    return draft


def vision_draft(folder):
    config = json.loads((folder / "config.json").read_text())["vision_config"]
    settings = {
        "projector_type": "qwen3vl_merger",
        "vision.block_count": config["depth"],
        "vision.embedding_length": config["hidden_size"],
        "vision.feed_forward_length": config["intermediate_size"],
        "vision.projection_dim": config["out_hidden_size"],
        "vision.attention.head_count": config["num_heads"],
        "vision.patch_size": 16,
        "vision.spatial_merge_size": 2,
    }
    tensors = {
        _renamed(name.removeprefix("model.visual."), VISION_NAMES): values
        for name, values in _weights(folder).items()
        if "visual" in name
    }
    kernel = "v.patch_embd.weight"
    tensors[kernel], tensors[f"{kernel}.1"] = tensors[kernel].unbind(2)
    draft = Draft("clip", settings, _arrays(tensors))
    draft.keys["general.name"] = "tiny"
    return draft


def _converted(architecture, config, name, values):
    """What llama.cpp's converter does to a tensor's values."""
    if architecture == "llama" and re.search("[qk]_proj", name):
        halves = values.view(-1, 2, config["head_dim"] // 2, values.shape[1])
        return halves.transpose(1, 2).flatten(0, 2)
    if not architecture.startswith("qwen35"):
        return values
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tiled(rows):
        by_head = rows.unflatten(0, (key_heads, value_heads // key_heads, -1))
        return by_head.transpose(0, 1).flatten(0, 2)

    if "linear_attn" not in name:
        return values + 1 if "norm" in name else values
    if re.search("in_proj_qkv|conv1d", name):
        queries_and_keys, rest = values.flatten(1).tensor_split([2 * 128 * key_heads])
        return torch.cat((queries_and_keys, tiled(rest)))
    if "out_proj" in name:
        return tiled(values.T).T
    return values if "norm" in name else tiled(-values.exp() if "A_log" in name else values)


def _settings(config):
    settings = {
        key: config[member] for member, key in KEYS.items() if config.get(member) is not None
    }
    theta = float(config["rope_parameters"]["rope_theta"])
    return settings | {"block_count": config["num_hidden_layers"], "rope.freq_base": theta}


def tokenizer_keys(folder, rows, pre):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens, types = [f"[PAD{id}]" for id in range(rows)], [gguf.TokenType.UNUSED.value] * rows
    for token, id in tokenizer["model"]["vocab"].items():
        tokens[id], types[id] = token, gguf.TokenType.NORMAL.value
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], types[added["id"]] = added["content"], kind.value
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": types}
    keys["eos_token_id"] = tokens.index("<|im_end|>")
    if merges := tokenizer["model"]["merges"]:
        keys["merges"] = [pair if isinstance(pair, str) else " ".join(pair) for pair in merges]
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if (template := folder / "chat_template.jinja").exists():
        keys["tokenizer.chat_template"] = template.read_text()
    return keys


def _name_map(architecture):
    number = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(number, 32)


def _renamed(name, table):
    for pattern, replacement in table.items():
        name = re.sub(pattern, replacement, name)
    return name


def _weights(folder):
    return {name: t.float() for name, t in load_file(folder / "model.safetensors").items()}


def _arrays(tensors):
    return {name: values.contiguous().numpy() for name, values in tensors.items()}
