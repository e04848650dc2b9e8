"""Small random models in Hugging Face folders, written by `transformers`."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3_5ForCausalLM,
    Qwen3_5MoeForCausalLM,
    Qwen3Config,
    Qwen3ForCausalLM,
    Qwen3Model,
)

SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
END_OF_TEXT, END_OF_TURN = 256, 258
TOKEN_COUNT = 256 + len(SPECIAL_TOKENS) + len(TAGS)
VOCAB_SIZE = 384
"""Matrix rows. As in real models there are more than tokens; here the surplus rows are zero, so
that `transformers`, which does not mask them, never picks one."""

LOGIT_SPREAD = 3.0

CHAT_TEMPLATE = """\
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n<think>\\n' }}
    {%- if enable_thinking is defined and not enable_thinking %}
        {{- '\\n</think>\\n\\n' }}
    {%- endif %}
{%- endif %}
"""

COMMON = {
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": END_OF_TEXT,
    "dtype": "bfloat16",
}


def write_qwen(folder, *, tied=False, experts=0, noise=None, **changes):
    """A text-only Qwen3.5: three GDN layers, one attention layer and an MTP layer."""
    architecture, widths = Qwen3_5ForCausalLM, {"intermediate_size": 256}
    if experts:
        architecture = Qwen3_5MoeForCausalLM
        widths = dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 128)
        widths |= {"num_experts": experts, "num_experts_per_tok": 3}
    config = architecture.config_class(
        architectures=[architecture.__name__],
        hidden_size=128,
        **widths,
        num_hidden_layers=4,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        mtp_num_hidden_layers=1,
        tie_word_embeddings=tied,
        **COMMON,
    )
    config.update(changes)
    shapes, last = _shapes(architecture, config), f"model.layers.{config.num_hidden_layers - 1}."
    shapes |= {name.replace(last, "mtp.layers.0."): shape for name, shape in shapes.items()}
    shapes["mtp.fc.weight"] = (config.hidden_size, 2 * config.hidden_size)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        shapes[f"mtp.{norm}.weight"] = (config.hidden_size,)
    return _write(folder, config, shapes, norm_offset=1.0, noise=noise)


def write_llama(folder):
    """A Llama whose three KV heads cannot be split evenly between two ranks."""
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=192,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=3,
        head_dim=64,
        tie_word_embeddings=False,
        **COMMON,
    )
    return _write(folder, config, _shapes(LlamaForCausalLM, config), norm_offset=0.0)


def write_qwen3(folder):
    """A dense Qwen3. As in the real ones, its heads together are wider than the model."""
    config = Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=128,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=True,
        **COMMON,
    )
    return _write(folder, config, _shapes(Qwen3ForCausalLM, config), norm_offset=0.0)


def write_dflash2(folder):
    """A one-layer DFlash2 drafter for `write_qwen`'s models."""
    block = {"mask_token_id": TOKEN_COUNT, "target_layer_ids": [0, 2], "conv_kernel_size": 2}
    block |= {"conv_group_size": 16, "selector_rank": 64, "selector_top_k": 16}
    config = Qwen3Config(
        architectures=["DFlash2DraftModel"],
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=128,
        layer_types=["sliding_attention"],
        use_sliding_window=True,
        sliding_window=64,
        is_causal=False,
        dflash_config=block,
        **COMMON,
    )
    shapes = _shapes(Qwen3Model, config)
    del shapes["embed_tokens.weight"]
    shapes |= {"fc.weight": (128, 256), "hidden_norm.weight": (128,)}
    shapes["candidate_selector.hidden_projection.weight"] = (64, 128)
    for codebook in ("predecessor", "successor"):
        shapes[f"candidate_selector.{codebook}_codebook"] = (VOCAB_SIZE, 64)
    for part in ("attention", "mlp"):
        shapes[f"layers.0.{part}_conv.base_kernel"] = (2, 2, 128)
        shapes[f"layers.0.{part}_conv.kernel_projection.weight"] = (32, 128)
    return _write(folder, config, shapes, norm_offset=0.0)


def _shapes(architecture, config):
    with torch.device("meta"):
        model = architecture(config)
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def _write(folder, config, shapes, norm_offset, noise=None):
    folder = Path(folder)
    config.save_pretrained(folder)
    generator = torch.Generator().manual_seed(0)
    noise = noise or (lambda name, shape: torch.randn(shape, generator=generator))
    tensors = {
        name: _weight(name, noise(name, shape), norm_offset).bfloat16()
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    _write_tokenizer(folder)
    return folder


def _weight(name, noise, norm_offset):
    """No parameter keeps a neutral value, so that leaving one out changes the logits."""
    if name.endswith("A_log"):
        return 0.5 * noise
    if name.endswith("dt_bias"):
        return noise - 2
    if name.endswith("linear_attn.norm.weight"):
        return 1 + 0.2 * noise
    if name in ("model.norm.weight", "mtp.norm.weight"):
        # Mixed signs keep a tied model from merely repeating its last token.
        return LOGIT_SPREAD * noise.sign() * (0.9 + 0.1 * noise.abs()) - norm_offset
    if noise.ndim == 1:
        return 1 + 0.2 * noise - norm_offset
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        noise[TOKEN_COUNT:] = 0
    return noise * noise.shape[-1] ** -0.5


def _write_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.save(str(folder / "tokenizer.json"))

    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    generation = {"eos_token_id": [END_OF_TURN, END_OF_TEXT]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
