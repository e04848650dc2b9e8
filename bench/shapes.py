"""The dimensions of the models that we measure, so that random weights need no download."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]

VOCAB_SIZE = 248320
MAX_POSITIONS = 262144
ROPE_THETA = 10_000_000
LARGE_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
SMALL_TOWER = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}


def qwen3_5(
    hidden_size: int,
    layers: int,
    tied: bool = False,
    tower: Config = LARGE_TOWER,
    **dimensions: Any,
) -> Config:
    """A Qwen3.5-family model with MTP and vision. Every fourth layer has full attention."""
    mixture = "num_experts" in dimensions
    model_type = "qwen3_5_moe" if mixture else "qwen3_5"
    text = {
        "model_type": f"{model_type}_text",
        "hidden_size": hidden_size,
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": ROPE_THETA,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        "max_position_embeddings": MAX_POSITIONS,
        "vocab_size": VOCAB_SIZE,
        "eos_token_id": 248044,
        "mtp_num_hidden_layers": 1,
        **dimensions,
    }
    vision = {
        **tower,
        "out_hidden_size": hidden_size,
        "hidden_act": "gelu_pytorch_tanh",
        "in_channels": 3,
        "patch_size": 16,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [],
    }
    return {
        "architectures": [f"Qwen3_5{'Moe' if mixture else ''}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": tied,
        "text_config": text,
        "vision_config": vision,
    }


def block_drafter(kind: str, layer_types: list[str], **dimensions: Any) -> Config:
    """`kind` is DFlash or DFlash2."""
    return {
        "architectures": [f"{kind}DraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
        "max_position_embeddings": MAX_POSITIONS,
        "vocab_size": VOCAB_SIZE,
        **dimensions,
    }


SHAPES: dict[str, Config] = {
    "Qwen3.8-27B": qwen3_5(
        hidden_size=5120,
        layers=64,
        intermediate_size=17408,
        num_attention_heads=24,
        num_key_value_heads=4,
        linear_num_value_heads=48,
    ),
    "Qwen3.8-27B-DFlash2": block_drafter(
        "DFlash2",
        ["sliding_attention"] * 5,
        hidden_size=5120,
        intermediate_size=17408,
        sliding_window=2048,
        is_causal=False,
        dflash_config={
            "block_size": 8,
            "mask_token_id": 248070,
            "target_layer_ids": [5, 19, 33, 47, 61],
            "conv_kernel_size": 2,
            "conv_group_size": 16,
            "selector_rank": 256,
            "selector_top_k": 16,
        },
    ),
    "Qwen3.6-35B-A3B": qwen3_5(
        hidden_size=2048,
        layers=40,
        num_attention_heads=16,
        num_key_value_heads=2,
        linear_num_value_heads=32,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "Qwen3.6-35B-A3B-DFlash": block_drafter(
        "DFlash",
        ["sliding_attention"] * 5 + ["full_attention"],
        hidden_size=2048,
        intermediate_size=6144,
        sliding_window=4096,
        dflash_config={
            "block_size": 16,
            "mask_token_id": 248077,
            "target_layer_ids": [1, 6, 11, 16, 22, 27, 32, 37],
        },
    ),
    "Qwen3.5-0.8B": qwen3_5(
        hidden_size=1024,
        layers=24,
        tied=True,
        tower=SMALL_TOWER,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
    ),
}


def write_config(name: str, parent: Path) -> Path:
    """Write the folder `parent / name`, which opens with `--random-weights`, and return it."""
    folder = parent / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[name], indent=2))
    return folder
