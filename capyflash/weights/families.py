"""What sets each family of models apart. To add a family, add a record here."""

from dataclasses import dataclass, field

from capyflash.errors import ModelError

# Each table maps a pattern of our parameter names, within a layer, to Hugging Face's tensor.
_ATTENTION = {
    "(input|post_attention)_norm": r"\1_layernorm.weight",
    "attention/query": "self_attn.q_proj.weight",
    "attention/key": "self_attn.k_proj.weight",
    "attention/value": "self_attn.v_proj.weight",
    "attention/output": "self_attn.o_proj.weight",
}
_HEAD_NORMS = {
    "attention/query_norm": "self_attn.q_norm.weight",
    "attention/key_norm": "self_attn.k_norm.weight",
}
_OUTPUT_GATE = {"attention/gate": "self_attn.q_proj.weight"}
_DELTA_NET = {
    "gdn/(?:query|key|value)": "linear_attn.in_proj_qkv.weight",
    "gdn/z": "linear_attn.in_proj_z.weight",
    "gdn/(a|b)_projection": r"linear_attn.in_proj_\1.weight",
    "gdn/a_log": "linear_attn.A_log",
    "gdn/dt_bias": "linear_attn.dt_bias",
    "gdn/convolution": "linear_attn.conv1d.weight",
    "gdn/norm": "linear_attn.norm.weight",
    "gdn/output": "linear_attn.out_proj.weight",
}
_MLP = {"mlp/(gate|up|down)": r"mlp.\1_proj.weight"}
_EXPERTS = {
    "moe/router": "mlp.gate.weight",
    "moe/shared_score": "mlp.shared_expert_gate.weight",
    "moe/shared/(gate|up|down)": r"mlp.shared_expert.\1_proj.weight",
    r"moe/experts/(\d+)/(gate|up|down)": r"mlp.experts.\1.\2_proj.weight",
}
_BLOCK_DRAFTING = {
    "attention/context_key": "self_attn.k_proj.weight",
    "attention/context_value": "self_attn.v_proj.weight",
    "(attention|mlp)_conv/base_kernel": r"\1_conv.base_kernel",
    "(attention|mlp)_conv/kernel_projection": r"\1_conv.kernel_projection.weight",
}


@dataclass(frozen=True, eq=False)
class Family:
    """The defaults describe a plain decoder: attention and a SwiGLU MLP, each after an RMS norm."""

    name: str
    model_types: tuple[str, ...]
    """The values of a config's `model_type` that name it."""
    tensors: dict[str, str]
    """Hugging Face's names for the parameters of a layer."""
    layer_kinds: tuple[str, ...] = ("full_attention",)
    """What `layer_types` may hold."""
    output_gate: bool = False
    """Whether attention's result is multiplied by the sigmoid of a projection of its input."""
    head_norms: bool = False
    """Whether each head's query and key pass through an RMS norm before they are rotated."""
    norm_offset: bool = False
    """Whether a norm multiplies by `1 + weight`. DeltaNet's own norm never does."""
    rotary_share: float | None = None
    """The default `partial_rotary_factor`. With None, whole heads rotate whatever a config says."""
    gguf_architectures: dict[str, str] = field(default_factory=dict)
    """The `model_type` for each of llama.cpp's names for it."""
    gguf_pairs_adjacent: bool = False
    """Whether llama.cpp reorders the rows of queries and keys, to make rotary pairs neighbours."""


QWEN3_5 = Family(
    "Qwen3.5",
    model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    tensors=_ATTENTION | _HEAD_NORMS | _OUTPUT_GATE | _DELTA_NET | _MLP | _EXPERTS,
    layer_kinds=("full_attention", "linear_attention"),
    output_gate=True,
    head_norms=True,
    norm_offset=True,
    rotary_share=0.25,
    gguf_architectures={"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"},
)
"""Qwen3.6 and Qwen3.8 are of this family too."""

QWEN3 = Family(
    "Qwen3",
    model_types=("qwen3",),
    tensors=_ATTENTION | _HEAD_NORMS | _MLP,
    head_norms=True,
    gguf_architectures={"qwen3": "qwen3"},
)

LLAMA = Family(
    "Llama",
    model_types=("llama",),
    tensors=_ATTENTION | _MLP,
    gguf_architectures={"llama": "llama"},
    gguf_pairs_adjacent=True,
)

DFLASH = Family(
    "DFlash",
    model_types=(),  # A drafter is known by its component, and is never a model of its own.
    tensors=_ATTENTION | _HEAD_NORMS | _MLP | _BLOCK_DRAFTING,
    layer_kinds=("full_attention", "sliding_attention"),
    head_norms=True,
)

FAMILIES = (QWEN3_5, QWEN3, LLAMA)


def family_of(model_type: object) -> Family:
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    names = ", ".join(family.name for family in FAMILIES)
    raise ModelError(
        f"the architecture {model_type!r} is not supported; use a model of one of these "
        f"families: {names}. Qwen3.6 and Qwen3.8 belong to the first"
    )
