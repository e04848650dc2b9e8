"""The side files of a model that say how its text is written."""

from dataclasses import dataclass
from typing import Any

from capyflash.weights.side_files import Resource, end_token_ids, read_object, read_template

_QWEN3_5_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TextFiles:
    """Plain data, so that a worker process needs neither the checkpoint nor torch."""

    tokenizer: bytes | None
    tokenizer_config: dict[str, Any]
    generation_config: dict[str, Any]
    model_config: dict[str, Any]
    template: str | None

    @classmethod
    def read(
        cls,
        resource: Resource,
        model_config: dict[str, Any],
        template: str | None = None,
    ) -> "TextFiles":
        """`template` replaces the model's own."""
        return cls(
            resource("tokenizer.json"),
            read_object(resource, "tokenizer_config.json"),
            read_object(resource, "generation_config.json"),
            model_config,
            read_template(resource) if template is None else template,
        )

    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, which templates may print."""
        named = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self.tokenizer_config.items()
            if key.endswith("_token")
        }
        return {key: text for key, text in named.items() if isinstance(text, str)}

    def split_pattern(self) -> str | None:
        """The regular expression that cuts text into words, where `tokenizer.json`'s may be wrong.

        Saving a Qwen3.5 tokenizer through Qwen2's class gives it Qwen2's pattern, which cuts Thai
        and the Indic scripts at each vowel sign. `transformers` goes by the model's type instead.
        """
        if str(self.model_config.get("model_type")).startswith("qwen3_5"):
            return _QWEN3_5_SPLIT_PATTERN
        return None

    def end_token_ids(self) -> set[int]:
        configs = (self.generation_config, self.model_config)
        return end_token_ids(*(config.get("eos_token_id") for config in configs))
