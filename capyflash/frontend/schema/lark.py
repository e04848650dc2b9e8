"""The pieces that llguidance's grammars are made of."""

import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from capyflash.frontend.schema.dialects import Schema
from capyflash.frontend.schema.normal_form import SchemaError

LIMITS = LLParserLimits(verbose_errors=False)
ANYTHING = "/(?s:.*)/"

# Spaced as the template writes JSON. Where white space is free, a model can emit it for ever.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def styled(schema: Schema) -> Schema:
    return schema | {"x-guidance": _JSON_STYLE}


def checked(grammar: dict[str, Any]) -> dict[str, Any]:
    """Takes `{"json_schema": ...}` or `{"lark_grammar": ...}`, and raises `SchemaError`."""
    source = json.dumps({"grammars": [grammar]})
    failed, messages = LLMatcher.validate_grammar_with_warnings(source, limits=LIMITS)
    if failed:
        lacking = "nimplemented" in messages[0] or "nsupported" in messages[0]
        raise SchemaError(messages[0], f"{'unsupported' if lacking else 'invalid'}_json_schema")
    return grammar


def json_rule(schema: Schema) -> str:
    """The right-hand side of a rule that matches one JSON value."""
    return f"%json {json.dumps(checked({'json_schema': styled(schema)})['json_schema'])}"
