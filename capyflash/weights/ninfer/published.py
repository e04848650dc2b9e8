"""The dimensions of the models that were published in version 2, which stored none."""

from typing import Any

_ROPE = {"rope_theta": 1e7}

_TEXT = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "head_dim": 256,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    "linear_num_key_heads": 16,
}
_VISION = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 2304,
}
_DRAFTER = {
    "model_type": "qwen3",
    "max_position_embeddings": 262144,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": _ROPE,
}

_DENSE = {
    **_TEXT,
    "hidden_size": 5120,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "intermediate_size": 17408,
}
_MOE = {
    **_TEXT,
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_DFLASH = {
    **_DRAFTER,
    "num_hidden_layers": 6,
    "intermediate_size": 6144,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "sliding_window": 4096,
    "dflash_config": {"target_layer_ids": [1, 6, 11, 16, 22, 27, 32, 37], "mask_token_id": 248077},
}
_DFLASH2 = {
    **_DRAFTER,
    "num_hidden_layers": 5,
    "intermediate_size": 17408,
    "layer_types": ["sliding_attention"] * 5,
    "sliding_window": 2048,
    "dflash_config": {
        "target_layer_ids": [5, 19, 33, 47, 61],
        "mask_token_id": 248070,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
}

PUBLISHED: dict[str, dict[str, dict[str, Any]]] = {
    "qwen3.6-27b": {"text": _DENSE, "mtp": {}, "vision": _VISION},
    "qwen3.8-27b": {"text": _DENSE, "mtp": {}, "vision": _VISION, "dflash2": _DFLASH2},
    "qwen3.6-35b-a3b": {"text": _MOE, "mtp": {}, "vision": _VISION, "dflash": _DFLASH},
}
"""The components that a file may hold, by its `model_id`."""
