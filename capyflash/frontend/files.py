"""The side files of a model that say how its text is written."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from capyflash.errors import ModelError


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
        resource: Callable[[str], bytes | None],
        model_config: dict[str, Any],
        template: str | None = None,
    ) -> "TextFiles":
        """`template` replaces the model's own."""
        tokenizer_config = _read_object(resource, "tokenizer_config.json")
        return cls(
            resource("tokenizer.json"),
            tokenizer_config,
            _read_object(resource, "generation_config.json"),
            model_config,
            _own_template(resource, tokenizer_config) if template is None else template,
        )

    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, which templates may print."""
        named = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self.tokenizer_config.items()
            if key.endswith("_token")
        }
        return {key: text for key, text in named.items() if isinstance(text, str)}

    def end_token_ids(self) -> set[int]:
        listed = [c.get("eos_token_id") for c in (self.generation_config, self.model_config)]
        flat = [i for ids in listed for i in (ids if isinstance(ids, list) else [ids])]
        return {token for token in flat if isinstance(token, int)}


def _read_object(resource: Callable[[str], bytes | None], name: str) -> dict[str, Any]:
    try:
        value = json.loads(resource(name) or b"{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ModelError(f"the model's {name} is not a JSON object; fetch it again")
    return value


def _own_template(resource: Callable[[str], bytes | None], config: dict[str, Any]) -> str | None:
    if source := resource("chat_template.jinja"):
        return source.decode("utf-8-sig", errors="replace")
    stored = config.get("chat_template") or _read_object(resource, "chat_template.json").get(
        "chat_template"
    )
    if isinstance(stored, list):
        stored = next((t.get("template") for t in stored if t.get("name") == "default"), None)
    return stored if isinstance(stored, str) else None
