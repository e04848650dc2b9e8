"""The ways to ask for structured output, read into one `OutputFormat`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from capyflash.frontend.fields import JsonObject, invalid, parse_json
from capyflash.frontend.options import OutputFormat

_ANY_OBJECT = {"type": "object"}


class Format(JsonObject):
    """A protocol's own field for structured output. Chat Completions nests it one level deeper."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonObject | None = None


class StructuredOutputs(JsonObject):
    """vLLM's field, and where the table of known fields puts the other servers' spellings."""

    json: Any = None
    json_object: bool = False
    regex: str | None = None
    choice: str | Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    structural_tag: Any = None


def read_output_format(
    own: list[Format | None],
    outputs: StructuredOutputs | None,
    ollama_format: Any,
    spelling: Mapping[str, str],
) -> OutputFormat | None:
    """Clients that talk to many servers send one format in several spellings, which must agree."""
    formats = [*_structured(outputs)] if outputs else []
    # The servers that these aliases come from let a stop string end a constrained reply.
    formats = [
        replace(found, param=spelling[found.param], allows_stop=True)
        if found.param in spelling
        else found
        for found in formats
    ]
    formats += [_own(field) for field in own if field and field.type != "text"]
    if ollama_format == "json" or isinstance(ollama_format, dict):
        formats.append(_schema(_ANY_OBJECT if ollama_format == "json" else ollama_format, "format"))
    if any(found.kind == "json" and found.definition != _ANY_OBJECT for found in formats):
        formats = [found for found in formats if found.definition != _ANY_OBJECT]
    for other in formats[1:]:
        if (other.kind, other.definition) != (formats[0].kind, formats[0].definition):
            problem = f"conflicts with {other.param}; give one format"
            raise invalid(formats[0].param, problem, "unsupported_output_combination")
    return formats[0] if formats else None


def _structured(outputs: StructuredOutputs) -> Iterator[OutputFormat]:
    if outputs.structural_tag:
        raise outputs.invalid("structural_tag", "is not supported", "unsupported_parameter")
    if outputs.json is not None:
        yield OutputFormat("json", _parsed(outputs), outputs.param("json"))
    if outputs.json_object:
        yield OutputFormat("json", _ANY_OBJECT, outputs.param("json_object"))
    if outputs.regex is not None:
        yield OutputFormat("regex", outputs.regex, outputs.param("regex"))
    if outputs.choice is not None:
        choices = [outputs.choice] if isinstance(outputs.choice, str) else outputs.choice
        yield OutputFormat("choice", choices, outputs.param("choice"))
    if outputs.grammar is not None:
        yield OutputFormat("grammar", outputs.grammar, outputs.param("grammar"))


def _parsed(outputs: StructuredOutputs) -> Any:
    """vLLM also takes a schema as JSON text."""
    try:
        schema = parse_json(outputs.json) if isinstance(outputs.json, str) else outputs.json
    except ValueError as error:
        raise outputs.invalid(
            "json", f"is not valid JSON: {error}", "invalid_json_schema"
        ) from None
    return _schema(schema, outputs.param("json")).definition


def _own(field: Format) -> OutputFormat:
    holder = field.json_schema or field
    schema = holder.raw.get("schema")
    if schema is None and field.type == "json_schema":
        raise holder.invalid("schema", "is required", "invalid_json_schema")
    return _schema(_ANY_OBJECT if schema is None else schema, holder.param("schema"))


def _schema(schema: Any, param: str) -> OutputFormat:
    if not isinstance(schema, dict):
        raise invalid(param, "must be a JSON object", "invalid_json_schema")
    return OutputFormat("json", schema, param)
