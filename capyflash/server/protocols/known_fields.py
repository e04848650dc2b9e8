"""What each request field of llama-server, vLLM and their kin does here.

docs/migrating.md gives the same table, and a test keeps the two alike.
"""

from dataclasses import dataclass, field
from typing import Any

from capyflash.frontend.fields import invalid


@dataclass(frozen=True)
class Honoured:
    """A request's struct declares the field under this name."""


@dataclass(frozen=True)
class Alias:
    """Another spelling of a field. Where a request has several, the first in the table wins."""

    of: str


@dataclass(frozen=True)
class Harmless:
    """The reply is the same with or without the field."""


@dataclass(frozen=True)
class Ignored:
    """The field has no effect, and the log says so once."""

    reason: str
    off: tuple[Any, ...] = (0, {})
    """The values that ask for nothing."""


@dataclass(frozen=True)
class Refused:
    """Ignoring the field would answer another question than the one that was asked."""

    cure: str


Rule = Honoured | Alias | Harmless | Ignored | Refused

_NO_SAMPLER = "capyflash lacks that sampler"
_NOT_REPORTED = "replies do not take that shape"
_ONE_CACHE = "all requests share one prefix cache"


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


FIELDS: dict[str, Rule] = {
    # Limits and stops
    **_each("max_completion_tokens max_output_tokens", Alias("max_tokens")),
    "max_tokens": Honoured(),
    **_each("n_predict num_predict max_new_tokens", Alias("max_tokens")),
    **_each("min_tokens t_max_predict_ms truncate_prompt_tokens truncation_side", Honoured()),
    "min_new_tokens": Alias("min_tokens"),
    "stop_sequences": Alias("stop"),
    **_each("stop stop_token_ids ignore_eos include_stop_str_in_output", Honoured()),
    # Sampling
    **_each("temperature top_p top_k min_p seed n best_of logit_bias", Honoured()),
    **_each("presence_penalty frequency_penalty repetition_penalty repeat_last_n", Honoured()),
    **_each("repeat_penalty rep_pen", Alias("repetition_penalty")),
    **_each("penalty_last_n rep_pen_range", Alias("repeat_last_n")),
    "n_cmpl": Alias("n"),
    # Constraints
    **_each("response_format structured_outputs format allowed_token_ids bad_words", Honoured()),
    **_each("json_schema guided_json", Alias("structured_outputs.json")),
    **_each("grammar guided_grammar ebnf", Alias("structured_outputs.grammar")),
    **_each("guided_regex regex", Alias("structured_outputs.regex")),
    "guided_choice": Alias("structured_outputs.choice"),
    # Thinking
    **_each("enable_thinking think thinking reasoning reasoning_effort", Honoured()),
    **_each("thinking_budget preserve_thinking include_reasoning", Honoured()),
    **_each("thinking_token_budget thinking_budget_tokens", Alias("thinking_budget")),
    **_each("reasoning_budget reasoning_budget_tokens", Alias("thinking_budget")),
    # The prompt and the reply
    **_each("chat_template_kwargs documents add_generation_prompt", Honoured()),
    **_each("continue_final_message add_special_tokens skip_special_tokens", Honoured()),
    **_each("echo suffix logprobs top_logprobs prompt_logprobs n_probs", Honoured()),
    **_each("timings_per_token return_progress return_tokens response_fields", Honoured()),
    # Samplers that capyflash lacks
    **_each("typical_p typ_p tfs_z length_penalty", Ignored(_NO_SAMPLER, off=(0, 1))),
    **_each("top_n_sigma adaptive_target", Ignored(_NO_SAMPLER, off=(0, -1))),
    **_each("mirostat mirostat_mode dry_multiplier xtc_probability", Ignored(_NO_SAMPLER)),
    **_each("dynatemp_range top_a use_beam_search no_repeat_ngram_size", Ignored(_NO_SAMPLER)),
    **_each("repetition_detection watermarking n_indent", Ignored(_NO_SAMPLER)),
    "min_keep": Ignored(_NO_SAMPLER, off=(0, 1)),
    "samplers": Ignored("the order of samplers is fixed"),
    # Other features that capyflash lacks
    **_each("return_token_ids return_tokens_as_token_ids", Ignored(_NOT_REPORTED)),
    **_each("return_prompt_text logprob_token_ids post_sampling_probs", Ignored(_NOT_REPORTED)),
    "reasoning_format": Ignored("reasoning always has its own field", off=("auto", "deepseek")),
    "reasoning_budget_message": Ignored("the wrap-up's wording is fixed"),
    "cache_prompt": Ignored(_ONE_CACHE, off=(True,)),
    "cache_salt": Ignored(_ONE_CACHE),
    "priority": Ignored("requests are answered in order"),
    "t_max_prompt_ms": Ignored("a prompt is always read whole", off=(0, -1)),
    **_each("mm_processor_kwargs media_io_kwargs", Ignored("use --max-vision-tokens")),
    **_each("options extra_body", Ignored("put its fields at the top of the request")),
    **_each("chat_template", Refused("start the server with --chat-template")),
    **_each("lora prompt_embeds logits_processors structural_tag", Refused("remove it")),
    "grammar_lazy": Refused("use strict tools, or a grammar for the whole answer"),
    **_each("functions function_call", Refused("use tools and tool_choice")),
    "image_data": Refused("send images as parts of a chat's messages"),
    # Tuning for the samplers above, hints to other schedulers, and labels
    **_each("mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold adaptive_decay", Harmless()),
    **_each("dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers", Harmless()),
    **_each("id_slot n_keep n_discard n_cache_reuse backend_sampling", Harmless()),
    **_each("grammar_triggers preserved_tokens parse_tool_calls sse_ping_interval", Harmless()),
    **_each("guided_decoding_backend guided_whitespace_pattern", Harmless()),
    **_each("spaces_between_special_tokens request_id session_id user vllm_xargs", Harmless()),
}


@dataclass
class Normalised:
    body: Any
    spelling: dict[str, str] = field(default_factory=dict)
    """The client's name for each field that it gave under an alias."""
    notices: list[str] = field(default_factory=list)


def normalise(body: Any) -> Normalised:
    """Copies each alias to the field that it stands for, and refuses or notes what is lacking."""
    if not isinstance(body, dict):
        raise invalid("body", "must be a JSON object")
    result, settled = Normalised(dict(body)), set[str]()
    for name, rule in FIELDS.items():
        value = body.get(name)
        if value is None or value in ("", []):
            continue
        if name in ("n_predict", "num_predict") and value == -2:
            value = -1  # -2 ends with the context, as every reply does here.
        match rule:
            case Honoured():
                settled.add(name)
            case Alias(target) if target not in settled and _place(result.body, target, value):
                settled.add(target)
                result.spelling[target] = name
            case Ignored(reason, off) if value not in off:
                result.notices.append(f"The request field {name} has no effect here: {reason}")
            case Refused(cure) if value and value not in ("none", "auto"):
                raise invalid(name, f"is not supported; {cure}", "unsupported_parameter")
    return result


def _place(body: dict[str, Any], target: str, value: Any) -> bool:
    """Sets a field, or a member of one unless the request has set that member itself."""
    name, _, member = target.partition(".")
    if member:
        holder = body.get(name) or {}
        if not isinstance(holder, dict) or holder.get(member) is not None:
            return False
        value = holder | {member: value}
    elif name == "stop" and body.get(name):
        value = _listed(body[name]) + _listed(value)  # Either spelling's strings end the reply.
    body[name] = value
    return True


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
