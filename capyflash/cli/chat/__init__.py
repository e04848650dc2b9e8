"""`capyflash chat`: a conversation in the terminal, with a model loaded here or with a server."""

import os
import sys
from contextlib import AbstractContextManager

from capyflash.cli.arguments import Arguments, read_standard_input
from capyflash.cli.chat.conversation import Conversation
from capyflash.cli.chat.model import Model
from capyflash.cli.chat.repl import Repl, take_turn
from capyflash.errors import SettingsError


def run(arguments: Arguments) -> None:
    arguments.check_thinking("reasoning_effort", "thinking_budget")
    interactive = sys.stdin is not None and sys.stdin.isatty()
    piped_text = "" if interactive else read_standard_input()
    if not (interactive or piped_text.strip()):
        raise SettingsError("standard input is empty; pipe in a message, or use a terminal")
    images = arguments.flags.get("images", [])
    for path in images:  # A slip in a path should be reported before the model loads.
        if not os.path.isfile(path):
            raise SettingsError(f"--image {path} is not a file; check the path")
    with _open_model(arguments) as model:
        conversation = Conversation(model, arguments.flags.get("system", ""))
        for path in images:
            conversation.attach(path)
        if interactive:
            Repl(conversation).run()
        elif not take_turn(conversation, piped_text):
            raise KeyboardInterrupt


def _open_model(arguments: Arguments) -> AbstractContextManager[Model]:
    """Each is imported only if it is used: one loads torch, and the other an HTTP client."""
    if "url" in arguments.flags:
        from capyflash.cli.chat.remote import connect

        return connect(arguments)
    from capyflash.cli.chat.local import load

    return load(arguments)
