"""Splits an answer into text and calls. However it is cut into pieces, the result is the same."""

import re
from collections.abc import Callable, Mapping

from capyflash.frontend.calls import json_form, xml_form
from capyflash.frontend.calls.json_form import JsonArguments, ValueScanner
from capyflash.frontend.calls.markup import CLOSE, OPEN, names_in, spelled_out
from capyflash.frontend.calls.writer import CallWriter
from capyflash.frontend.calls.xml_form import XmlArguments
from capyflash.frontend.events import Event, Text
from capyflash.frontend.schema.arguments import Signature

Signatures = Mapping[str, Signature]
"""By the tool's name."""

_CALL_START = re.compile(rf"{OPEN}\s*")
_UNTAGGED_CALL_START = re.compile(rf"{OPEN}\s*|(?<=\n)(?=<)")


class CallParser:
    """Feed it text, then `finish`; each returns the events that have become certain."""

    def __init__(self, tools: Signatures, *, untagged: bool = False, single: bool = False) -> None:
        """`untagged` also takes a declared tool's call that starts a line without `OPEN`."""
        self._tools = tools
        self._start = _UNTAGGED_CALL_START if untagged else _CALL_START
        self._single = single
        self._state: Callable[[], bool] = self._in_text
        self._buffer = ""
        self._events: list[Event] = []
        self._previous = "\n"
        self._space: list[str] = []
        """White space at the end of the text. It is markup if a call follows."""
        self._opening = ""
        self._has_text = False
        self._scanner = ValueScanner()
        self._call: tuple[CallWriter, XmlArguments | JsonArguments] | None = None
        self._finished = False
        self.calls = 0

    @property
    def in_call(self) -> bool:
        return self._call is not None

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
        self._finished = True
        if self.in_call and turn_ended:
            self._in_arguments(turn_ended)
        self._events = self.feed("")
        if self._state == self._in_head and (turn_ended or not self._opening):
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
        self._state, self._scanner = self._in_head, ValueScanner()
        return True

    def _in_head(self) -> bool:
        if self._opening:
            self._opening += self._consume(len(self._buffer) - len(self._buffer.lstrip()))
            if self._buffer.startswith("{"):
                return self._in_json_head()
        head = xml_form.HEAD.whole.match(self._buffer)
        if head is None and xml_form.HEAD.begun.match(self._buffer):
            return False
        name, *keys = names_in(head) if head else [""]
        if head is None or not (self._opening or name in self._tools):
            return self._give_up_call()
        self._consume(head.end())
        writer = self._begin_call(name)
        if keys or head[0].endswith("{"):
            self._call = writer, XmlArguments(writer, keys[0]) if keys else JsonArguments(writer)
        else:
            self._end_call(writer)
        return True

    def _in_json_head(self) -> bool:
        if head := json_form.HEAD.match(self._buffer):
            self._consume(head.end())
            writer = self._begin_call(head[1])
            self._call = writer, JsonArguments(writer)
            return True
        if (end := self._scanner.end(self._buffer)) is None:
            return False
        if (call := json_form.parse_call(self._buffer[:end], self._tools)) is None:
            return self._give_up_call()
        if "{" not in self._buffer[1:end] and not call[1]:
            # An object after a bare name may be that call's arguments, or another call.
            rest = self._buffer[end:].lstrip(", \n")
            if not (rest or self._finished):
                return False
            if rest.startswith("{"):
                return self._give_up_call()
        self._consume(end)
        writer = self._begin_call(call[0])
        json_form.write_arguments(writer, call[1])
        self._end_call(writer)
        self._state = self._after_object
        return True

    def _in_arguments(self, turn_ended: bool = False) -> bool:
        assert self._call is not None
        writer, arguments = self._call
        rest = arguments.feed(self._consume(len(self._buffer)), turn_ended)
        if rest is not None:
            self._buffer = rest
            self._end_call(writer)
            if isinstance(arguments, JsonArguments):
                self._state = self._in_json_tail
        return rest is not None

    def _in_json_tail(self) -> bool:
        tag = re.search(f"[{OPEN}{CLOSE}]", self._buffer)
        if not (tag or self._finished):
            return False
        tail = json_form.TAIL.match(self._buffer, 0, tag.start() if tag else len(self._buffer))
        assert tail is not None
        self._consume(tail.end())
        self._state = self._after_object
        return True

    def _after_object(self) -> bool:
        """Another object inside the same tags is another call."""
        rest = self._buffer.lstrip(", \n")
        if not (rest or self._finished):
            return False
        self._state = self._after_call
        if rest.startswith("{"):
            self._buffer, self._opening = rest, "\n"
            self._state, self._scanner = self._in_head, ValueScanner()
        return True

    def _after_call(self) -> bool:
        self._buffer = re.sub(rf"\A[\s{CLOSE}]+", "", self._buffer)
        if self._buffer:
            self._previous = "\n"
            self._state = self._in_text
        return True

    def _give_up_call(self) -> bool:
        """What looked like the start of a call is text."""
        self._write(self._opening or self._consume(1))
        self._state = self._in_text
        return True

    def _begin_call(self, name: str) -> CallWriter:
        self._state = self._in_arguments
        signature = self._tools.get(name) or Signature()
        return CallWriter(name, signature, lambda event: self._events.append(event))

    def _end_call(self, writer: CallWriter) -> None:
        writer.close()
        self._call, self._state = None, self._after_call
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
