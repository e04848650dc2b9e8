"""One call as events, whichever form the model wrote it in."""

import io
import json
from collections.abc import Callable

from capyflash.frontend.calls.markup import spelled_out
from capyflash.frontend.events import CallArguments, CallEnd, CallStart, Event
from capyflash.frontend.schema.arguments import STRING, Signature, ValueType


class CallWriter:
    """Writes the arguments as JSON. A string streams; any other type is known only at its end."""

    def __init__(self, name: str, signature: Signature, emit: Callable[[Event], None]) -> None:
        self.signature = signature
        self.keys: list[str] = []
        self._emit = emit
        self._type = STRING
        self._held = io.StringIO()
        self._streaming = False
        emit(CallStart(name))

    def begin(self, key: str, value_type: ValueType | None = None) -> None:
        """The value's text is read as `value_type`, by default the one in the signature."""
        self._write(f"{',' if self.keys else '{'}{json.dumps(key, ensure_ascii=False)}:")
        self.keys.append(key)
        self._type = value_type or self.signature.type_of(key)
        self._held, self._streaming = io.StringIO(), False

    def extend(self, text: str) -> None:
        self._write(self._string_piece(text))

    def end(self, text: str) -> None:
        piece = self._string_piece(text)
        self._write(piece + '"' if self._streaming else self._type.to_json(self._held.getvalue()))

    def close(self) -> None:
        self._write("}" if self.keys else "{}")
        self._emit(CallEnd())

    def _string_piece(self, text: str) -> str:
        self._held.write(spelled_out(text))
        if not (self._streaming or self._type.must_be_string(self._held.tell())):
            return ""
        quote = "" if self._streaming else '"'
        self._streaming = True
        held, self._held = self._held.getvalue(), io.StringIO()
        return quote + json.dumps(held, ensure_ascii=False)[1:-1]

    def _write(self, text: str) -> None:
        if text:
            self._emit(CallArguments(text))
