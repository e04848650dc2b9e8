"""A GGUF file's metadata as the Hugging Face style configs that the rest of capyflash reads."""

from typing import Annotated, Any

import msgspec

from capyflash.errors import ModelError
from capyflash.weights.architecture import Count, Real, Size
from capyflash.weights.families import FAMILIES, Family
from capyflash.weights.gguf.file import GgufFile, read_values
from capyflash.weights.gguf.header import DamagedError, UnsupportedError, quoted

Config = dict[str, Any]
Index = Annotated[int, msgspec.Meta(ge=0, le=2**24)]

ROPE_DIVISORS = "rope_freqs.weight"
_DELTA_NET_KEYS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def family_in(file: GgufFile) -> Family:
    for family in FAMILIES:
        if file.architecture in family.gguf_architectures:
            return family
    if flag := {"clip": "--mmproj", "dflash": "--drafter"}.get(file.architecture):
        raise ModelError(f"{file.path} is only a part of a model; give it as {flag}")
    known = ", ".join(name for family in FAMILIES for name in family.gguf_architectures)
    raise ModelError(
        f"{file.path} has the architecture {quoted(file.architecture)}, which is not supported; "
        f"use a model of one of these: {known}"
    )


def text_config(file: GgufFile) -> Config:
    family = family_in(file)
    layers = file.setting("block_count", Count) - file.setting("nextn_predict_layers", Index, 0)
    config: Config = _stack(file, layers) | {
        "model_type": family.gguf_architectures[file.architecture],
        "vocab_size": file.stored("token_embd.weight").height,
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    rope, head_size = config["rope_parameters"], config["head_dim"]
    if (rotated := file.setting("rope.dimension_count", Count, head_size)) != head_size:
        if family.rotary_share is None:
            raise UnsupportedError(f"{rotated} rotary dimensions in heads of {head_size}")
        rope["partial_rotary_factor"] = rotated / head_size
    elif family.rotary_share:
        rope["partial_rotary_factor"] = 1.0
    if sections := file.setting("rope.dimension_sections", list[Index], None):
        rope["mrope_section"] = sections[:3]
    if divisors := file.tensors.get(ROPE_DIVISORS):
        if divisors.shape != (rotated // 2,):
            raise DamagedError(f"{ROPE_DIVISORS} does not have one value for each rotary pair")
        rope["frequency_divisors"] = read_values(divisors).tolist()
    if "linear_attention" in family.layer_kinds:
        config |= _delta_net(file)
    if experts := file.setting("expert_count", Index, 0):
        if "moe/router" not in family.tensors:
            raise UnsupportedError(f"experts in a {family.name} model")
        config |= {
            "num_experts": experts,
            "num_experts_per_tok": file.setting("expert_used_count", Count),
            "moe_intermediate_size": file.setting("expert_feed_forward_length", Size),
            "shared_expert_intermediate_size": file.setting(
                "expert_shared_feed_forward_length", Size
            ),
        }
    else:
        config["intermediate_size"] = file.setting("feed_forward_length", Size)
    return config


def drafter_configs(file: GgufFile) -> dict[str, Config]:
    if file.architecture != "dflash":
        raise ModelError(
            f"{file.path} has the architecture {quoted(file.architecture)}, not a drafter's; "
            "give a DFlash or DFlash2 file"
        )
    layers = file.setting("block_count", Count)
    window = file.setting("attention.sliding_window", Index, 0)
    sliding = file.setting("attention.sliding_window_pattern", list[bool], [window > 0] * layers)
    block = {
        # llama.cpp counts the embedding as layer 0.
        "target_layer_ids": [layer - 1 for layer in file.setting("target_layers", list[Count])],
        "mask_token_id": file.value("tokenizer.ggml.mask_token_id", Index),
    }
    config: Config = _stack(file, layers) | {
        "model_type": "qwen3",
        "intermediate_size": file.setting("feed_forward_length", Size),
        "layer_types": ["sliding_attention" if s else "full_attention" for s in sliding],
        "sliding_window": window or None,
        "is_causal": file.setting("attention.causal", bool, None),
        "dflash_config": block,
    }
    if not (selector := file.tensors.get("selector_hidden.weight")):
        return {"dflash": config}
    base, projection = (file.stored(f"blk.0.attn_conv_{n}") for n in ("base", "proj.weight"))
    block |= {
        "conv_kernel_size": base.height // 2,
        "conv_group_size": base.height * config["hidden_size"] // projection.height,
        "selector_rank": selector.height,
        "selector_top_k": file.setting("selector_top_k", Count),
    }
    return {"dflash2": config}


def vision_config(file: GgufFile) -> Config:
    if file.architecture != "clip":
        raise ModelError(f"{file.path} holds no vision tower; give the model's mmproj file")
    if (projector := file.value("clip.projector_type", str)) != "qwen3vl_merger":
        raise UnsupportedError(f"the projector {quoted(projector)}")
    return {
        "depth": file.setting("vision.block_count", Count),
        "hidden_size": file.setting("vision.embedding_length", Size),
        "intermediate_size": file.setting("vision.feed_forward_length", Size),
        "out_hidden_size": file.setting("vision.projection_dim", Size),
        "num_heads": file.setting("vision.attention.head_count", Count),
        "patch_size": file.setting("vision.patch_size", Count),
        "temporal_patch_size": 2,
        "spatial_merge_size": file.setting("vision.spatial_merge_size", Count),
        "num_position_embeddings": file.stored("v.position_embd.weight").height,
    }


def _stack(file: GgufFile, layers: int) -> Config:
    hidden = file.setting("embedding_length", Size)
    heads = file.setting("attention.head_count", Count)
    positions = file.setting("context_length", Size)
    if not (head_size := file.setting("attention.key_length", Count, hidden // heads)):
        raise DamagedError("it has more heads than channels")
    rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base", Real, 10000.0)}
    if (factor := file.setting("rope.scaling.factor", float, 0.0)) not in (0, 1):
        scaling = file.setting("rope.scaling.type", str, "linear")
        if scaling not in ("yarn", "none"):
            raise UnsupportedError(f"the rotary scaling {quoted(scaling)}")
        for key in file.keys_under(f"{file.architecture}.rope.scaling."):
            if not key.endswith((".type", ".factor", ".original_context_length", ".finetuned")):
                raise UnsupportedError(f"the rotary setting {quoted(key)}")
        if scaling == "yarn":
            trained = file.setting("rope.scaling.original_context_length", Size, positions)
            rope |= {"rope_type": "yarn", "factor": factor}
            rope["original_max_position_embeddings"] = trained
    return {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": file.setting("attention.head_count_kv", Count, heads),
        "head_dim": head_size,
        "max_position_embeddings": positions,
        "rms_norm_eps": file.setting("attention.layer_norm_rms_epsilon", Real),
        "rope_parameters": rope,
    }


def _delta_net(file: GgufFile) -> Config:
    config = {member: file.setting(key, Count) for member, key in _DELTA_NET_KEYS.items()}
    value_heads = config["linear_num_value_heads"]
    if value_heads % config["linear_num_key_heads"]:
        raise DamagedError("its DeltaNet heads do not form whole groups")
    config["linear_value_head_dim"] = file.setting("ssm.inner_size", Size) // value_heads
    config["full_attention_interval"] = file.setting("full_attention_interval", Count, 4)
    if recurrent := file.setting("attention.recurrent_layers", list[bool | int], None):
        drafting = file.setting("nextn_predict_layers", Index, 0)
        recurrent = recurrent[: file.setting("block_count", Count) - drafting]
        config["layer_types"] = ["linear_attention" if r else "full_attention" for r in recurrent]
    return config
