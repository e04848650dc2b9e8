"""Every parameter of a model, as a `.ninfer` file names, shapes and orders them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from capyflash.weights.architecture import (
    Architecture,
    DflashConfig,
    StackConfig,
    TextConfig,
    Vision,
)

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Shape
    inputs: tuple[str, ...] = ()
    """The names of the activations that a projection is applied to."""
    group: str | None = None
    """Parameters of one group may be stacked by rows, in the order in which they are listed."""
    twin: str | None = None
    """An earlier parameter with the same values."""

    @property
    def component(self) -> str:
        return self.name.partition("/")[0]

    @property
    def is_matrix(self) -> bool:
        """Whether it is read by rows, and may be quantised."""
        return bool(self.inputs) or self.name in ("text/token_embedding", "proposal/head")

    @property
    def matrix_shape(self) -> tuple[int, int]:
        height, width = self.shape
        return height, width


Parameters = Iterator[Parameter]


def list_parameters(model: Architecture, proposal_rows: int | None) -> list[Parameter]:
    text, hidden = model.text, model.text.hidden_size
    drafted = tuple(f"{component}/final_hidden" for component in model.drafting)
    vocabulary = (text.vocab_size, hidden)
    tie = "text/token_embedding" if text.tie_word_embeddings else None
    found = [Parameter("text/token_embedding", vocabulary)]
    for index, kind in enumerate(text.layers):
        found += _under(f"text/layers/{index}", _block(text, kind))
    found += [
        Parameter("text/final_norm", (hidden,)),
        Parameter("text/output_head", vocabulary, ("text/final_hidden", *drafted), twin=tie),
    ]
    if proposal_rows:
        found += [
            Parameter("proposal/head", (proposal_rows, hidden), drafted),
            Parameter("proposal/token_ids", (proposal_rows,)),
        ]
    if model.mtp:
        found += _under("mtp", _mtp(text))
    if model.vision:
        found += _under("vision", _vision(model.vision, hidden))
    for component, drafter in model.drafters.items():
        found += _under(component, _drafter(drafter, text, is_dflash2=component == "dflash2"))
    return found


def _under(prefix: str, parameters: Iterable[Parameter]) -> Parameters:
    for parameter in parameters:
        yield Parameter(
            f"{prefix}/{parameter.name}",
            parameter.shape,
            tuple(f"{prefix}/{name}" for name in parameter.inputs),
            parameter.group and f"{prefix}/{parameter.group}",
            parameter.twin and f"{prefix}/{parameter.twin}",
        )


def _vectors(size: int, *names: str) -> Parameters:
    return (Parameter(name, (size,)) for name in names)


def _stacked(prefix: str, heights: dict[str, int], width: int, input: str) -> Parameters:
    """Projections of one input."""
    for name, height in heights.items():
        group = f"{prefix}/{'_'.join(heights)}"
        yield Parameter(f"{prefix}/{name}", (height, width), (input,), group)


def _block(text: TextConfig, kind: str) -> Parameters:
    hidden = text.hidden_size
    yield from _vectors(hidden, "input_norm", "post_attention_norm")
    if kind == "linear_attention":
        yield from _gdn(text)
    else:
        yield from _attention(text, "mixer_input", "attention/gated_output")
    if text.num_experts:
        yield from _experts(text, text.num_experts)
    else:
        yield from _mlp("mlp", hidden, text.intermediate_size)


def _attention(config: StackConfig, input: str, result: str) -> Parameters:
    hidden, size = config.hidden_size, config.head_size
    queries, keys = config.num_attention_heads * size, config.kv_heads * size
    gate = {"gate": queries} if config.family.output_gate else {}
    if config.family.head_norms:
        yield from _vectors(size, "attention/query_norm", "attention/key_norm")
    heights = {"query": queries, "key": keys, **gate, "value": keys}
    yield from _stacked("attention", heights, hidden, input)
    yield Parameter("attention/output", (hidden, queries), (result,))


def _gdn(text: TextConfig) -> Parameters:
    hidden, heads = text.hidden_size, text.linear_num_value_heads
    keys = text.linear_num_key_heads * text.linear_key_head_dim
    values = heads * text.linear_value_head_dim
    yield from _vectors(heads, "gdn/a_log", "gdn/dt_bias")
    yield Parameter("gdn/convolution", (text.linear_conv_kernel_dim, 2 * keys + values))
    yield Parameter("gdn/norm", (text.linear_value_head_dim,))
    for heights in (
        {"a_projection": heads, "b_projection": heads},
        {"query": keys, "key": keys, "value": values, "z": values},
    ):
        yield from _stacked("gdn", heights, hidden, "mixer_input")
    yield Parameter("gdn/output", (hidden, values), ("gdn/gated_output",))


def _mlp(
    prefix: str, hidden: int, width: int, input: str = "ffn_input", product: str | None = None
) -> Parameters:
    yield from _stacked(prefix, {"gate": width, "up": width}, hidden, input)
    yield Parameter(f"{prefix}/down", (hidden, width), (product or f"{prefix}/product",))


def _experts(text: TextConfig, count: int) -> Parameters:
    hidden, width = text.hidden_size, text.moe_intermediate_size
    yield from _stacked("moe", {"router": count, "shared_score": 1}, hidden, "ffn_input")
    for expert in range(count):
        for parameter in _mlp(f"moe/experts/{expert}", hidden, width):
            bank = "gate_up" if parameter.group else "down"
            yield replace(parameter, group=f"moe/experts/{bank}")
    yield from _mlp("moe/shared", hidden, text.shared_expert_intermediate_size)


def _mtp(text: TextConfig) -> Parameters:
    hidden = text.hidden_size
    yield from _vectors(hidden, "embedding_norm", "hidden_norm", "final_norm")
    yield Parameter("input_projection", (hidden, 2 * hidden), ("stem_input",))
    yield from _under("layers/0", _block(text, "full_attention"))


def _vision(vision: Vision, text_hidden: int) -> Parameters:
    hidden, merged = vision.hidden_size, vision.hidden_size * vision.spatial_merge_size**2
    patch = 3 * vision.temporal_patch_size * vision.patch_size**2
    yield Parameter("position_embedding", (vision.num_position_embeddings, hidden))
    yield from _with_biases(Parameter("patch_embedding", (hidden, patch), ("patch_input",)))
    for index in range(vision.depth):
        yield from _under(f"layers/{index}", _vision_block(hidden, vision.intermediate_size))
    yield from _vectors(hidden, "merger/norm_weight", "merger/norm_bias")
    yield from _with_biases(
        Parameter("merger/fc1", (merged, merged), ("merger/input",)),
        Parameter("merger/fc2", (text_hidden, merged), ("merger/activation",)),
    )


def _vision_block(hidden: int, width: int) -> Parameters:
    yield from _vectors(hidden, "norm1_weight", "norm1_bias", "norm2_weight", "norm2_bias")
    heights = dict.fromkeys(("query", "key", "value"), hidden)
    yield from _with_biases(
        *_stacked("attention", heights, hidden, "attention_input"),
        Parameter("attention/output", (hidden, hidden), ("attention_output",)),
        Parameter("mlp/fc1", (width, hidden), ("mlp_input",)),
        Parameter("mlp/fc2", (hidden, width), ("mlp_activation",)),
    )


def _with_biases(*projections: Parameter) -> Parameters:
    for projection in projections:
        yield projection
        group = projection.group and f"{projection.group}_bias"
        yield Parameter(f"{projection.name}_bias", projection.shape[:1], group=group)


def _drafter(drafter: DflashConfig, text: TextConfig, is_dflash2: bool) -> Parameters:
    hidden, block = text.hidden_size, drafter.dflash_config
    features = len(block.target_layer_ids) * hidden
    yield from _vectors(hidden, "context_norm", "final_norm")
    yield Parameter("feature_projection", (hidden, features), ("target_features",))
    keys = drafter.kv_heads * drafter.head_size
    for layer in (f"layers/{index}" for index in range(drafter.num_hidden_layers)):
        yield from _under(layer, _drafter_block(drafter, is_dflash2))
        for role in ("key", "value"):
            name, twin = f"{layer}/attention/context_{role}", f"{layer}/attention/{role}"
            yield Parameter(name, (keys, hidden), ("context_input",), twin=twin)
    if is_dflash2:
        rank = block.selector_rank
        yield Parameter("candidate_selector/hidden_projection", (rank, hidden), ("final_hidden",))
        for side in ("predecessor", "successor"):
            yield Parameter(f"candidate_selector/{side}_codebook", (text.vocab_size, rank))


def _drafter_block(drafter: DflashConfig, is_dflash2: bool) -> Parameters:
    hidden = drafter.hidden_size
    yield from _vectors(hidden, "input_norm", "post_attention_norm")
    yield from _attention(drafter, "query_projection_input", "attention_output")
    yield from _mlp("mlp", hidden, drafter.intermediate_size, "mlp_input", "mlp_product")
    for branch in ("attention_conv", "mlp_conv") if is_dflash2 else ():
        taps = drafter.dflash_config.conv_kernel_size
        height = 2 * taps * hidden // drafter.dflash_config.conv_group_size
        yield Parameter(f"{branch}/base_kernel", (2, taps, hidden))
        yield Parameter(f"{branch}/kernel_projection", (height, hidden), (f"{branch}_input",))
