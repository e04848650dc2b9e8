"""The form of a call that Qwen3 and some fine-tunes write.

<tool_call>
{"name": "NAME", "arguments": {"KEY": VALUE}}
</tool_call>
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from capyflash.frontend.calls.markup import CLOSE, OPEN, spelled_out
from capyflash.frontend.calls.writer import CallWriter
from capyflash.frontend.fields import well_formed
from capyflash.frontend.schema.arguments import STRING, UNTYPED, Signature, parse_value

HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\\n\ud800\ud801]{1,256})"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
"""The usual start, after which the arguments stream. Any other is held until the object ends."""
TAIL = re.compile(
    r'\s*(,\s*".*?\}(?=[\s,]*\{\s*"name")|,\s*".*\}|[}\s]*\}|</function>)?', re.DOTALL
)
"""What may be left of a call after its arguments."""

_OTHER_ARGUMENT_KEYS = ("args", "input", "params", "kwargs", "tool_input")
_KEY = r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_MEMBER = re.compile(rf"[\s,]*(?:{_KEY}\s*:\s*(?=\S)|\}}|(?={CLOSE}))", re.DOTALL)
_STRING_UNIT = re.compile(r'\\u[0-9a-fA-F]{4}|\\(?:u[0-9a-fA-F]{0,3})?\Z|\\.|[^\\"]+|"', re.DOTALL)
_UNFINISHED_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{0,3})?")
_HIGH_SURROGATE = re.compile(r"\\u[dD][89abAB]..")
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')


class ValueScanner:
    """Finds the end of a JSON or Python value in a buffer that grows, reading each part once."""

    def __init__(self) -> None:
        self._position = self._depth = 0
        self._quote = ""

    def end(self, buffer: str) -> int | None:
        while self._position < len(buffer):
            char = buffer[self._position]
            if self._quote:
                self._position += char == "\\"
                self._quote = "" if char == self._quote else self._quote
            elif char in OPEN + CLOSE or (char in ",}" and not self._depth):
                return self._position
            elif char in "\"'":
                self._quote = char
            elif char in "[{":
                self._depth += 1
            elif char in "]}":
                if self._depth <= 1:
                    return self._position + 1
                self._depth -= 1
            self._position += 1
        return None


class JsonArguments:
    """Reads the members of the arguments, from just after their opening brace."""

    def __init__(self, writer: CallWriter) -> None:
        self._writer = writer
        self._buffer = self._key = ""
        self._in_string = False
        self._scanner: ValueScanner | None = None

    def feed(self, text: str, turn_ended: bool = False) -> str | None:
        """Returns the text after the arguments, once they have ended. Broken JSON never ends."""
        self._buffer += text
        while (
            self._read_string() and self._read_other() and (member := _MEMBER.match(self._buffer))
        ):
            self._buffer = self._buffer[member.end() :]
            if member[1] is None:
                return self._buffer
            self._key = _unescaped(member[1][1:-1])
            if self._buffer.startswith('"'):
                _begin_string(self._writer, self._key)
                self._buffer, self._in_string = self._buffer[1:], True
            else:
                self._scanner = ValueScanner()
        return None

    # Each of these returns whether it has no value left to read.

    def _read_string(self) -> bool:
        if not self._in_string:
            return True
        units = []
        for unit in _STRING_UNIT.finditer(self._buffer):
            if unit[0] == '"':
                self._writer.end(_unescaped(self._buffer[: unit.start()]))
                self._buffer, self._in_string = self._buffer[unit.end() :], False
                return True
            units.append(unit[0])
        for undecided in (_UNFINISHED_ESCAPE, _HIGH_SURROGATE):
            if units and undecided.fullmatch(units[-1]):
                units.pop()
        certain = "".join(units)
        self._writer.extend(_unescaped(certain))
        self._buffer = self._buffer[len(certain) :]
        return False

    def _read_other(self) -> bool:
        if self._scanner is None:
            return True
        if (end := self._scanner.end(self._buffer)) is None:
            return False
        try:
            text = spelled_out(self._buffer[:end]).rstrip()
            _write_member(self._writer, self._key, parse_value(text), text)
        except ValueError:
            return False
        self._buffer, self._scanner = self._buffer[end:], None
        return True


def parse_call(text: str, tools: Mapping[str, Signature]) -> tuple[str, dict[str, Any]] | None:
    """The name and arguments of a whole object, which may lack its last brace."""
    for candidate in (text, text + "}"):
        try:
            call = parse_value(spelled_out(candidate))
            match call:
                case {"function": dict(inner)}:
                    call = inner
            match call:
                case {"name": str(name), **others} if name:
                    arguments = _find_arguments(others, tools.get(name) or Signature()) or {}
                    arguments = parse_value(arguments) if isinstance(arguments, str) else arguments
                    return (name, arguments) if isinstance(arguments, dict) else None
        except ValueError:
            continue
    return None


def _find_arguments(members: dict[Any, Any], signature: Signature) -> Any:
    """Without a key for them, the arguments stand beside the name. Raises `ValueError` in doubt."""
    if members.keys() & {"arguments", "parameters"}:
        return members.get("arguments", members.get("parameters"))
    declared = signature.parameters.keys()
    for key in filter(members.__contains__, _OTHER_ARGUMENT_KEYS):
        value = members[key]
        is_argument = key in declared and signature.type_of(key).admits(value)
        if isinstance(value, str) and not is_argument:
            with suppress(ValueError):
                value = parse_value(value)
        if not isinstance(value, dict):
            continue
        if is_argument and not (value and value.keys() <= declared):
            continue
        if is_argument or declared & members.keys() - {key}:
            raise ValueError(f"{key} may be one argument or all of them")
        return value
    return members


def write_arguments(writer: CallWriter, arguments: dict[str, Any]) -> None:
    for key, value in arguments.items():
        _write_member(writer, key, value, json.dumps(value, ensure_ascii=False))


def _write_member(writer: CallWriter, key: str, value: Any, text: str) -> None:
    """JSON gives each value a type, which stands unless the schema rules it out."""
    declared = writer.signature.type_of(key)
    if isinstance(value, str):
        _begin_string(writer, key)
        text = value
    elif value is None or declared.admits(value) or not declared.names & {"string", "integer"}:
        writer.begin(key, UNTYPED)
        text = json.dumps(value)
    else:
        writer.begin(key, declared)
    writer.end(text)


def _begin_string(writer: CallWriter, key: str) -> None:
    declared = writer.signature.type_of(key)
    writer.begin(key, STRING if declared.admits("") else declared)


def _unescaped(text: str) -> str:
    """A backslash that begins no escape is kept, as in a regular expression or a path."""
    text = _ESCAPE.sub(lambda escape: str(json.loads(f'"{escape[0]}"')), spelled_out(text))
    return well_formed(text)
