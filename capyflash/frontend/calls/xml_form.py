"""The form of a call that Qwen3.5 and its successors write.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import re

from capyflash.frontend.calls.markup import CLOSE, GAP, NAME, NEWLINE, OPEN, Markup, names_in
from capyflash.frontend.calls.writer import CallWriter

_FUNCTIONS = [(f"<function{equals}", NAME, ">", GAP) for equals in ("=", " name=")]
_PARAMETERS = [(f"<parameter{equals}", NAME, ">") for equals in ("=", " name=")]
_AFTER_NAME = (*_PARAMETERS, ["</function>"], [CLOSE], ["{"])
HEAD = Markup(*((*function, *after) for function in _FUNCTIONS for after in _AFTER_NAME))
"""The function's name, and what follows: its first key, its end, or arguments in JSON."""

_CLOSER = (NEWLINE, "</parameter>", GAP)
# A closing tag ends a value only if markup goes on after it, since a file may quote the tag.
_ENDINGS = (
    *((*_CLOSER, *after) for after in (*_PARAMETERS, ["</function>"], [CLOSE], [OPEN])),
    *((NEWLINE, "</function>", GAP, tag) for tag in (CLOSE, OPEN)),
    (NEWLINE, CLOSE, GAP, OPEN),
)
_OPENERS = [(NEWLINE, *parameter) for parameter in _PARAMETERS]
_VALUE_END = Markup(*_ENDINGS).whole
_OPENER = Markup(*_OPENERS).whole
_NEXT_FUNCTIONS = [
    (*before, *function[:-1])
    for before in (_CLOSER, (NEWLINE, "</function>", GAP), ["\n"])
    for function in _FUNCTIONS
]
_NEXT_FUNCTION = Markup(*_NEXT_FUNCTIONS).whole
_DOUBLED = [(NEWLINE, "</parameter>", *ending) for ending in _ENDINGS if "</parameter>" in ending]
_UNDECIDED = Markup(*_ENDINGS, *_OPENERS, *_NEXT_FUNCTIONS, *_DOUBLED).begun
_LAST_VALUE_END = re.compile(rf"\n?(</parameter>|</function>|{CLOSE})\s*\Z")


class XmlArguments:
    """Reads the parameters, from just after the first one's opening tag."""

    def __init__(self, writer: CallWriter, key: str) -> None:
        self._writer = writer
        self._buffer = ""
        self._at_start = True
        self._on_own_lines = True
        """False where the model writes a value on the line of its tags."""
        self._value: list[str] = []
        self._last_line = ""
        """Held back while it may be a misspelt closer."""
        writer.begin(key)

    def feed(self, text: str, turn_ended: bool = False) -> str | None:
        """Returns the text after the call, once the call has ended."""
        self._buffer += text
        while self._buffer:
            if self._at_start:
                self._on_own_lines = self._buffer.startswith("\n")
            end = _VALUE_END.search(self._buffer)
            stop = end.start() if end else len(self._buffer)
            enforced = self._writer.signature.enforced
            function = None if enforced else _NEXT_FUNCTION.search(self._buffer, 0, stop)
            opener = self._unclosed_opener(function.start() if function else stop)
            if function and not opener:
                if self._later_keys(function.end(), turn_ended) is None:
                    self._extend(self._take(function.start()))
                    return None
                if _is_function_body(self._buffer[function.end() :]):
                    self._end(self._take(function.start()), function[0])
                    return self._buffer[function[0].rindex("<function") :]
                self._extend(self._take(function.end()))
                continue
            if opener:
                later_keys = self._later_keys(opener.end(), turn_ended)
                if later_keys is None:
                    self._extend(self._take(opener.start()))
                    return None
                if self._is_quoted(opener, later_keys):
                    self._extend(self._take(opener.end()))
                    continue
            if boundary := opener or end:
                self._end(self._take(boundary.start()), boundary[0])
                # The tag that opens the next call belongs to that call.
                self._buffer = self._buffer[len(boundary[0].removesuffix(OPEN)) :]
                if not (keys := names_in(boundary)):
                    return self._buffer
                self._writer.begin(keys[0])
                self._at_start = True
            elif turn_ended and (last := _LAST_VALUE_END.search(self._buffer)):
                self._end(self._take(last.start()), last[0])
                return ""
            else:
                undecided = _UNDECIDED.search(self._buffer)
                assert undecided is not None  # The empty end of the buffer begins anything.
                self._extend(self._take(undecided.start()))
                return None
        return None

    def _extend(self, text: str) -> None:
        self._value.append(text)
        text, self._last_line = self._last_line + text, ""
        before, newline, line = text.rpartition("\n")
        if newline and any(closer.startswith(line) for closer in self._misspelt_closers()):
            text, self._last_line = before, newline + line
        self._writer.extend(text)

    def _end(self, text: str, markup: str) -> None:
        if "</parameter>" in markup and not self._writer.signature.enforced:
            # A closer is doubled, unless the value shows that it is about such tags.
            single = text.removesuffix("\n" * self._on_own_lines + "</parameter>")
            if not re.search("</?parameter", "".join(self._value) + single):
                text = single
        self._extend(text)
        # A value named html may well end in </html>, but then it has opened that tag too.
        is_closer = (
            self._last_line[1:] in self._misspelt_closers()
            and "</parameter>" not in markup
            and f"<{self._writer.keys[-1]}" not in "".join(self._value)
        )
        self._writer.end("" if is_closer else self._last_line)
        self._value, self._last_line = [], ""

    def _misspelt_closers(self) -> tuple[str, ...]:
        key = self._writer.keys[-1]
        closers = (f"</{key}>", f"</parameter={key}>", "</parameter", "</parameters>", "</param>")
        return () if self._writer.signature.enforced else closers

    def _take(self, length: int) -> str:
        """The value's next text. The newline after the opening tag is markup."""
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        if text and self._at_start:
            text, self._at_start = text.removeprefix("\n"), False
        return text

    def _unclosed_opener(self, stop: int) -> re.Match[str] | None:
        """A tag inside the value that would open the next one, had the model left out a closer."""
        signature = self._writer.signature
        for opener in () if signature.enforced else _OPENER.finditer(self._buffer, 0, stop):
            [key] = names_in(opener)
            declared = key in signature.parameters or not signature.parameters
            could_quote = signature.type_of(self._writer.keys[-1]).admits("")
            in_place = opener[0].startswith("\n") or not self._on_own_lines
            if (declared or not could_quote) and in_place and key not in self._writer.keys:
                return opener
        return None

    def _later_keys(self, start: int, turn_ended: bool) -> list[str] | None:
        """The keys that are properly opened in the rest of the call. None until that has come."""
        keys: list[str] = []
        if turn_ended or any(tag in self._buffer for tag in ("</function>", CLOSE, OPEN)):
            for end in _VALUE_END.finditer(self._buffer, start):
                if not names_in(end):
                    return keys
                keys += names_in(end)
        return keys if turn_ended else None

    def _is_quoted(self, opener: re.Match[str], later_keys: list[str]) -> bool:
        """A real opener ends its line, has no closer to spare, and is the only one of its key."""
        rest = self._buffer[opener.end() :]
        end = _VALUE_END.search(rest) or _LAST_VALUE_END.search(rest)
        has_own_closer = "</parameter>" in rest[: end.start() if end else None]
        mid_line = self._on_own_lines and not rest.startswith("\n")
        return has_own_closer or mid_line or names_in(opener)[0] in later_keys


def _is_function_body(text: str) -> bool:
    """Whether a function's tag before this text is real. A quoted one has a closer to spare."""
    if re.match(rf"\s*</function>\s*([{OPEN}{CLOSE}]|\Z)", text):
        return True
    ends = (pattern.search(text) for pattern in (_VALUE_END, _NEXT_FUNCTION, _LAST_VALUE_END))
    first_value = text[: min((end.start() for end in ends if end), default=len(text))]
    return first_value.lstrip().startswith("<parameter") and "</parameter>" not in first_value
