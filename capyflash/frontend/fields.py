"""JSON from clients and files: lenient about what is harmless, exact in naming what is not."""

import codecs
import json
import math
import re
from collections.abc import Collection
from typing import Any, TypeVar

from capyflash.errors import RequestError

T = TypeVar("T")

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def well_formed(text: str) -> str:
    """Replaces lone surrogates, which JavaScript clients make by cutting an emoji in half."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def decode_json_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return codecs.decode(data, json.detect_encoding(data), errors)


def parse_json(text: str) -> Any:
    """Raises `ValueError`. Every string in the result can be encoded as UTF-8."""
    value = json.loads(well_formed(text), strict=False)
    if _ESCAPED_SURROGATE.search(text):
        return json.loads(well_formed(json.dumps(value, ensure_ascii=False)))
    return value


def invalid(param: str, problem: str, code: str = "invalid_request") -> RequestError:
    return RequestError(f"{param} {problem}", code, param)


def quoted(text: str) -> str:
    """A caller's text, fit for a one-line message."""
    return repr(text if len(text) <= 80 else text[:80] + "…")


class Fields:
    """One JSON object and the path to it. Null counts as absent; unknown keys are ignored."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise invalid(path or "body", "must be a JSON object")
        self.raw: dict[str, Any] = value
        self.path = path

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str) -> Any:
        return self.raw.get(key)

    def param(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def invalid(self, key: str, problem: str, code: str = "invalid_request") -> RequestError:
        return invalid(self.param(key), problem, code)

    def first_of(self, *keys: str) -> str:
        """Which of several spellings is present; the first if none is."""
        return next((key for key in keys if key in self), keys[0])

    def text(self, key: str) -> str | None:
        return self._typed(key, str, "a string")

    def required_text(self, key: str) -> str:
        text = self.text(key)
        if text is None:
            raise self.invalid(key, "is required")
        return text

    def flag(self, key: str) -> bool | None:
        return self._typed(key, bool, "true or false")

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.text(key) or default
        if value not in choices:
            raise self.invalid(key, f"must be one of {', '.join(choices)}")
        assert value is not None
        return value

    def number(self, key: str) -> float | None:
        value = self.get(key)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
            raise self.invalid(key, "must be a number")
        return float(value)

    def integer(self, key: str, least: float = -math.inf, most: float = math.inf) -> int | None:
        value = self.get(key)
        if value is None:
            return None
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int):
            raise self.invalid(key, "must be an integer")
        if not least <= value <= most:
            bounds = f"at least {least}" if most == math.inf else f"{least} to {most}"
            raise self.invalid(key, f"must be {bounds}")
        return value

    def object(self, key: str) -> "Fields":
        """Empty if absent."""
        return Fields(self.get(key) if key in self else {}, self.param(key))

    def array(self, key: str) -> list[Any]:
        return self._typed(key, list, "an array") or []

    def objects(self, key: str) -> list["Fields"]:
        return [Fields(item, f"{self.param(key)}[{i}]") for i, item in enumerate(self.array(key))]

    def texts(self, key: str) -> tuple[str, ...]:
        """An array of strings, or one string."""
        value = self.get(key)
        items = [value] if isinstance(value, str) else self.array(key)
        if not all(isinstance(item, str) for item in items):
            raise self.invalid(key, "must hold only strings")
        return tuple(items)

    def integers(self, key: str) -> list[int]:
        items = self.array(key)
        if not all(type(item) is int for item in items):
            raise self.invalid(key, "must hold only integers")
        return items

    def _typed(self, key: str, kind: type[T], wording: str) -> T | None:
        value = self.get(key)
        if value is not None and not isinstance(value, kind):
            raise self.invalid(key, f"must be {wording}")
        return value
