"""Shows a reply as it arrives: the answer on stdout, and progress and reasoning on stderr."""

import io
import os
import re
import sys
from collections.abc import Iterable
from typing import Protocol, Self, TextIO

from capyflash.cli.progress import Bar
from capyflash.errors import CapyflashError
from capyflash.frontend.events import Event, Progress, Reasoning, Text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CONTROL_PICTURES = 0x2400
_LONG_PROMPT_TOKENS = 256


def printable(text: str) -> str:
    """Replaces the characters that a terminal would obey by signs for them, such as ␛."""

    def sign(match: re.Match[str]) -> str:
        return chr(_CONTROL_PICTURES + ord(match[0])) if match[0] < " " else "\ufffd"

    return _CONTROLS.sub(sign, text.replace("\r", ""))


class Writer(Protocol):
    def write(self, text: str) -> None: ...

    def finish(self) -> None:
        """Leaves the cursor at the start of a line."""


class PlainWriter:
    """A file or a pipe gets the text exactly. A terminal gets it without control characters."""

    def __init__(self, file: TextIO, dim: bool = False) -> None:
        if isinstance(file, io.TextIOWrapper):
            file.reconfigure(errors="replace")
        self._file = file
        self._on_terminal = file.isatty()
        styled = self._on_terminal and os.environ.get("TERM") != "dumb"
        self._format = "\033[2m{}\033[0m" if dim and styled else "{}"
        self._mid_line = False

    def write(self, text: str) -> None:
        self._mid_line = False  # After a failure, `finish` must not try again.
        shown = self._format.format(printable(text)) if self._on_terminal else text
        try:
            print(shown, end="", file=self._file, flush=True)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CapyflashError(f"cannot write the answer: {error.strerror}") from None
        self._mid_line = not text.endswith("\n")

    def finish(self) -> None:
        if self._mid_line:
            self.write("\n")


class ReplyDisplay:
    """It also keeps what it has shown, which is what a chat remembers of a stopped reply."""

    def __init__(self, answer_writer: Writer) -> None:
        self.reasoning = self.answer = ""
        self._answer_writer = answer_writer
        self._reasoning_writer = PlainWriter(sys.stderr, dim=True)
        self._bar = Bar("Reading the prompt")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._reasoning_writer.finish()
        self._answer_writer.finish()

    def show_events(self, events: Iterable[Event], prompt_tokens: int) -> None:
        for event in events:
            match event:
                case Progress(done, cached):
                    self.show_progress(done - cached, prompt_tokens - cached)
                case Reasoning(text):
                    self.show_reasoning(text)
                case Text(text):
                    self.show_answer(text)

    def show_progress(self, done: int, total: int) -> None:
        """Both count only the tokens that were not cached."""
        if total >= _LONG_PROMPT_TOKENS:
            self._bar.update(done, total)

    def show_reasoning(self, text: str) -> None:
        self._bar.close()
        self.reasoning += text
        self._reasoning_writer.write(text)

    def show_answer(self, text: str) -> None:
        self._bar.close()
        self._reasoning_writer.finish()
        if self.reasoning and not self.answer and sys.stderr.isatty():
            print(file=sys.stderr, flush=True)
        self.answer += text
        self._answer_writer.write(text)

    def describe_cut(self, output_tokens: int) -> str:
        where = ", before its reasoning ended" if self.reasoning and not self.answer else ""
        return f"The reply was cut after {output_tokens:,} tokens{where}"
