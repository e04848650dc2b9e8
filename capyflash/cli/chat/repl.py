"""The prompt of the terminal chat, and the commands that it takes."""

import glob
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from capyflash.cli.chat.conversation import Conversation
from capyflash.cli.chat.markdown import MarkdownWriter
from capyflash.cli.chat.model import Usage
from capyflash.cli.display import PlainWriter, ReplyDisplay
from capyflash.errors import CapyflashError, EngineError, RequestError, SettingsError

# A message may start with a path such as /etc/hosts, which is no command.
_COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*))?", re.DOTALL)
_KEYS = """
Ctrl-C stops a reply, and Ctrl-D leaves. End a line with \\ to continue it on the next.
The arrow keys recall earlier messages, and Tab completes commands and file names."""


@dataclass(frozen=True)
class _Command:
    operand: str
    help: str
    run: Callable[[str], str]
    """Takes the rest of the line, and returns what to tell the user."""


class Repl:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._commands = {
            "/image": _Command("FILE", "attach a picture to the next message", conversation.attach),
            "/system": _Command("[TEXT]", "set the system prompt, or remove it", self._set_system),
            "/clear": _Command("", "forget the messages so far", self._clear),
            "/save": _Command("FILE", "write the chat as JSON", self._save),
            "/load": _Command("FILE", "continue a saved chat in place of this one", self._load),
            "/help": _Command("", "show this list", self._help),
            "/exit": _Command("", "leave", self._exit),
        }

    def run(self) -> None:
        self._start_line_editing()
        model = self._conversation.model
        note(f"{model.name}, with a context of {model.context:,} tokens. /help lists the commands.")
        while True:
            try:
                self._obey(_read_message())
            except EOFError:
                print(file=sys.stderr)
                return
            except KeyboardInterrupt:
                note("\nCtrl-D or /exit leaves.")
            except EngineError:
                raise
            except CapyflashError as error:
                PlainWriter(sys.stderr).write(f"error: {_with_advice(error)}\n")

    def _obey(self, line: str) -> None:
        if not (match := _COMMAND.fullmatch(line.rstrip())):
            if line.strip():
                take_turn(self._conversation, line)
            return
        name, operand = match[1], match[2] or ""
        if (command := self._commands.get(name)) is None:
            cure = "see /help, or start the line with a space to send it"
            raise SettingsError(f"there is no command {name}; {cure}")
        if command.operand == "FILE":
            if not operand:
                raise SettingsError(f"{name} needs the name of a file")
            operand = operand.strip("'\"")  # Terminals quote the path of a file that is dropped.
        note(command.run(operand))

    def _set_system(self, text: str) -> str:
        self._conversation.system = text
        return "Set the system prompt." if text else "Removed the system prompt."

    def _clear(self, _: str) -> str:
        self._conversation.clear()
        return "Cleared the chat."

    def _save(self, path: str) -> str:
        self._conversation.save(path)
        return f"Saved the chat to {path}."

    def _load(self, path: str) -> str:
        return f"Loaded {self._conversation.load(path)} messages from {path}."

    def _help(self, _: str) -> str:
        commands = self._commands.items()
        return "".join(f"{f'{name} {c.operand}':<16}{c.help}\n" for name, c in commands) + _KEYS

    def _exit(self, _: str) -> str:
        raise EOFError

    def _start_line_editing(self) -> None:
        import readline  # Importing it is what gives `input` its editing and history.

        def complete(word: str, index: int) -> str | None:
            before = readline.get_line_buffer()[: readline.get_begidx()]
            return [*self._completions(before, word), None][index]

        readline.set_completer_delims(" ")
        readline.set_completer(complete)
        # Some builds of Python have libedit in place of GNU readline, and its syntax differs.
        if "libedit" in (readline.__doc__ or ""):
            readline.parse_and_bind("bind ^I rl_complete")
        else:
            readline.parse_and_bind("tab: complete")
            readline.parse_and_bind("set enable-bracketed-paste on")  # A paste is one message.

    def _completions(self, before: str, word: str) -> list[str]:
        if not before:
            return [f"{name} " for name in self._commands if word and name.startswith(word)]
        command = self._commands.get(before.strip())
        if command is None or command.operand != "FILE":
            return []
        paths = sorted(glob.glob(glob.escape(os.path.expanduser(word)) + "*"))
        return [path + "/" if os.path.isdir(path) else path for path in paths]


def take_turn(conversation: Conversation, text: str) -> bool:
    """False if Ctrl-C stopped the reply."""
    writer = MarkdownWriter() if sys.stdout.isatty() else PlainWriter(sys.stdout)
    with ReplyDisplay(writer) as display:
        usage = conversation.ask(text, display)
    if usage is None:
        note("\nStopped.")
        return False
    context = conversation.model.context
    note(_describe(usage, context))
    if usage.cut:
        full = usage.prompt_tokens + usage.output_tokens >= context
        cure = "the context is full, so /clear the chat" if full else "raise --max-new for more"
        PlainWriter(sys.stderr).write(f"{display.describe_cut(usage.output_tokens)}; {cure}.\n")
    return True


def note(text: str) -> None:
    PlainWriter(sys.stderr, dim=True).write(f"{text}\n")


def _read_message() -> str:
    try:
        print(file=sys.stderr)
        lines = [_read_line(">>> ")]
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1].removesuffix("\\"), _read_line("... ")]
    except UnicodeError:
        raise SettingsError("that line is not valid text; set the terminal to UTF-8") from None
    return "\n".join(lines)


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # Redirected output gets only the answers.
    return input()


def _describe(usage: Usage, context: int) -> str:
    used = usage.prompt_tokens + usage.output_tokens
    return (
        f"{usage.output_tokens:,} tokens at {usage.decode_tok_s:.1f} tok/s; "
        f"prompt {usage.prompt_tokens:,} ({usage.cached_tokens:,} cached); "
        f"context {100 * used // context}% full"
    )


def _with_advice(error: CapyflashError) -> str:
    if isinstance(error, RequestError) and error.code == "context_length_exceeded":
        return f"{error}; send a shorter message, or /save and /clear the chat"
    return str(error)
