"""Tool calls out of an answer that arrives in pieces. Any split gives the same calls and text.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

The outer tags are control tokens. They arrive here as `OPEN` and `CLOSE`, which no text can hold.
"""

import io
import json
import re
from collections.abc import Mapping, Sequence

from capyflash.frontend.events import CallArguments, CallEnd, CallStart, Event, Text
from capyflash.frontend.schema import typed_json

OPEN, CLOSE = "\ud800", "\ud801"
OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"

ToolTypes = Mapping[str, Mapping[str, frozenset[str]]]
"""Tool name, then parameter name, to JSON types."""

_GAP = r"\s{0,64}"
_NAME = r"([^<>\n\ud800\ud801]{1,256})"


def spelled_out(text: str) -> str:
    return text.replace(OPEN, OPEN_TAG).replace(CLOSE, CLOSE_TAG)


class _Markup:
    """Sequences of literal text, gaps and names, matched whole or as the start of one."""

    def __init__(self, *forms: Sequence[str]) -> None:
        atoms = [[a for step in form for a in self._atoms(step)] for form in forms]
        self.whole = re.compile("|".join("".join(form) for form in atoms))
        cut_short = ("".join(rf"(?:{atom}|\Z)" for atom in form) for form in atoms)
        self.begun = re.compile(rf"(?:{'|'.join(cut_short)})\Z")

    @staticmethod
    def _atoms(step: str) -> list[str]:
        return [step] if step in (_GAP, _NAME, r"\n?") else [re.escape(char) for char in step]


_FUNCTION = ("<function=", _NAME, ">", _GAP)
_PARAMETER = ("<parameter=", _NAME, ">")
_HEAD = _Markup((*_FUNCTION, *_PARAMETER), (*_FUNCTION, "</function>"), (*_FUNCTION, CLOSE))
_CLOSING = (r"\n?", "</parameter>", _GAP)
# A closing tag ends a value only if markup goes on after it: a file may quote the tag itself.
_VALUE_END = _Markup(
    (*_CLOSING, *_PARAMETER),
    (*_CLOSING, "</function>"),
    (*_CLOSING, CLOSE),
    (r"\n?", "</function>", _GAP, CLOSE),
)
_LAST_VALUE_END = re.compile(r"\n?</parameter>\s*\Z")
_CALL_START = re.compile(rf"{OPEN}\s*")
_UNTAGGED_CALL_START = re.compile(rf"{OPEN}\s*|(?<=\n)(?=<)")


class CallParser:
    """Feed it text, then `finish`; each returns the events that have become certain."""

    def __init__(self, tools: ToolTypes, *, untagged: bool = False, single: bool = False) -> None:
        """`untagged` also takes a declared tool's call that starts a line without `OPEN`."""
        self._tools = tools
        self._start = _UNTAGGED_CALL_START if untagged else _CALL_START
        self._single = single
        self._state = self._in_text
        self._buffer = ""
        self._events: list[Event] = []
        self._previous = "\n"
        self._space: list[str] = []
        """White space at the end of the text. It is markup if a call follows."""
        self._opening = ""
        self._has_text = False
        self._types: Mapping[str, frozenset[str]] = {}
        self._value: _Value | None = None
        self.calls = 0

    @property
    def in_call(self) -> bool:
        return self._value is not None

    @property
    def done(self) -> bool:
        return self._single and self.calls > 0

    def feed(self, text: str) -> list[Event]:
        self._buffer += text
        while self._buffer and not self.done and self._state():
            pass
        return self._take_events()

    def finish(self, *, turn_ended: bool) -> list[Event]:
        """A call that a limit cut off is left open, so that no client can run it."""
        if self._value is not None:
            if turn_ended and (end := _LAST_VALUE_END.search(self._buffer)):
                self._end_value(self._buffer[: end.start()], next_key=None)
        elif self._state == self._in_head and (turn_ended or not self._opening):
            self._write(self._opening + self._buffer)
            self._state = self._in_text
        if any(self._space) and self._state == self._in_text:
            self._events.append(Text("".join(self._space)))
        return self._take_events()

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    # Each state consumes what it can of the buffer, and returns whether to go on.

    def _in_text(self) -> bool:
        start = self._start.search(self._previous + self._buffer, 1)
        if start is None:
            self._write(self._consume(len(self._buffer)))
            return False
        self._write(self._consume(start.start() - 1))
        self._opening = self._consume(len(start[0]))
        self._state = self._in_head
        return True

    def _in_head(self) -> bool:
        if self._opening:
            self._opening += self._consume(len(self._buffer) - len(self._buffer.lstrip()))
        head = _HEAD.whole.match(self._buffer)
        if head is None and _HEAD.begun.match(self._buffer):
            return False
        name, *key = [g.strip(" \"'") for g in head.groups() if g] if head else [""]
        if head is None or not (self._opening or name in self._tools):
            self._write(self._opening or self._consume(1))
            self._state = self._in_text
            return True
        self._consume(head.end())
        self._types = self._tools.get(name, {})
        self._events.append(CallStart(name))
        if key:
            self._begin_value("{", key[0])
        else:
            self._end_call("{}")
        return True

    def _before_value(self) -> bool:
        self._buffer = self._buffer.removeprefix("\n")
        self._state = self._in_value
        return True

    def _in_value(self) -> bool:
        assert self._value is not None
        if end := _VALUE_END.whole.search(self._buffer):
            text = self._consume(end.end())[: end.start()]
            self._end_value(text, end[1] and end[1].strip(" \"'"))
            return True
        begun = _VALUE_END.begun.search(self._buffer)
        assert begun is not None  # The empty end of the buffer begins anything.
        if piece := self._value.extend(self._consume(begun.start())):
            self._events.append(CallArguments(piece))
        return False

    def _after_call(self) -> bool:
        self._buffer = re.sub(rf"\A[\s{CLOSE}]+", "", self._buffer)
        if self._buffer:
            self._previous = "\n"
            self._state = self._in_text
        return True

    def _begin_value(self, punctuation: str, key: str) -> None:
        self._events.append(CallArguments(f"{punctuation}{json.dumps(key, ensure_ascii=False)}:"))
        self._value = _Value(self._types.get(key, frozenset()))
        self._state = self._before_value

    def _end_value(self, text: str, next_key: str | None) -> None:
        assert self._value is not None
        self._events.append(CallArguments(self._value.close(text)))
        if next_key is None:
            self._end_call("}")
        else:
            self._begin_value(",", next_key)

    def _end_call(self, punctuation: str) -> None:
        self._events += [CallArguments(punctuation), CallEnd()]
        self._value = None
        self._state = self._after_call
        self.calls += 1
        if not self._has_text:
            self._space = []

    def _consume(self, length: int) -> str:
        taken, self._buffer = self._buffer[:length], self._buffer[length:]
        self._previous = taken[-1:] or self._previous
        return taken

    def _write(self, text: str) -> None:
        body = text.rstrip()
        if body:
            self._events.append(Text("".join(self._space) + spelled_out(body)))
            self._space = []
            self._has_text = True
        self._space.append(text[len(body) :])


class _Value:
    """One parameter as JSON. A string streams; any other type is known only at its end."""

    def __init__(self, types: frozenset[str]) -> None:
        self._types = types
        self._held = io.StringIO()
        self._streaming = False

    def extend(self, text: str) -> str:
        self._held.write(spelled_out(text))
        if not (self._streaming or self._is_string()):
            return ""
        quote = "" if self._streaming else '"'
        self._streaming = True
        held, self._held = self._held.getvalue(), io.StringIO()
        return quote + json.dumps(held, ensure_ascii=False)[1:-1]

    def close(self, text: str) -> str:
        piece = self.extend(text)
        return piece + '"' if self._streaming else typed_json(self._held.getvalue(), self._types)

    def _is_string(self) -> bool:
        if self._types == {"string", "null"}:
            return self._held.tell() > len("null")
        return self._types == {"string"}
