"""The JSON files and the chat template beside a model's weights. This imports no torch."""

import json
from collections.abc import Callable
from typing import Any

from capyflash.errors import ModelError

Resource = Callable[[str], bytes | None]


def read_object(resource: Resource, name: str) -> dict[str, Any]:
    try:
        value = json.loads(resource(name) or b"{}")
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ModelError(f"the model's {name} is not a JSON object; fetch it again")
    return value


def read_template(resource: Resource) -> str | None:
    if source := resource("chat_template.jinja"):
        return source.decode("utf-8-sig", errors="replace")
    for name in ("tokenizer_config.json", "chat_template.json"):
        if stored := read_object(resource, name).get("chat_template"):
            break
    if isinstance(stored, list):
        named = (entry for entry in stored if isinstance(entry, dict))
        stored = next((t.get("template") for t in named if t.get("name") == "default"), None)
    return stored if isinstance(stored, str) else None


def end_token_ids(*listed: Any) -> set[int]:
    """Each is an `eos_token_id`: one id, a list, or nothing."""
    flat = [i for ids in listed for i in (ids if isinstance(ids, list) else [ids])]
    return {token for token in flat if isinstance(token, int)}
