"""A model that this process loads."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from capyflash.cli.arguments import Arguments
from capyflash.cli.chat.model import Messages, Usage
from capyflash.cli.display import ReplyDisplay
from capyflash.cli.progress import loading_bar
from capyflash.engine.request import FinishReason
from capyflash.errors import SettingsError
from capyflash.flags.table import flag_for
from capyflash.frontend.chat import read_chat
from capyflash.frontend.options import Options
from capyflash.frontend.prepare import Frontend

if TYPE_CHECKING:
    from capyflash.engine.core import Core

# While Markdown is being drawn, the engine's thread would wait 5 ms for the interpreter lock.
_SWITCH_INTERVAL_SECONDS = 1e-4


@contextmanager
def load(arguments: Arguments) -> Iterator["LocalModel"]:
    for field in arguments.pick(["api_key", "api_key_file"]):
        raise SettingsError(f"{flag_for(field)} is for a running server; add --url, or drop it")
    options = Options(**arguments.fields_of(Options))
    policy = arguments.policy(Options()).for_own_requests()
    template = arguments.read_file("chat_template")
    settings = arguments.settings()

    # These load torch, and a mistake above should be reported without that wait.
    from capyflash.api import describe, locate
    from capyflash.engine.core import Core

    settings = locate(settings)
    name, files = describe(settings, template)
    frontend = Frontend(files, policy)
    with loading_bar(), Core(settings) as core:
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        yield LocalModel(name, core, frontend, options)


class LocalModel:
    def __init__(self, name: str, core: "Core", frontend: Frontend, options: Options) -> None:
        self.name, self.context, self.vision = name, core.max_context, frontend.policy.vision
        self._core, self._frontend, self._options = core, frontend, options

    def reply(self, messages: Messages, display: ReplyDisplay) -> Usage:
        from capyflash.api import Stream

        task = self._frontend.prepare(read_chat({"messages": messages}), self._options)
        stream = Stream(self._core, self._frontend, task)
        try:
            display.show_events(stream.events(), len(task.prompt))
        except BaseException:
            stream.cancel()
            raise
        outcome = stream.result().outcome
        return Usage(
            prompt_tokens=outcome.prompt_tokens,
            cached_tokens=outcome.cached_tokens,
            output_tokens=len(outcome.token_ids),
            decode_tok_s=outcome.decode_tok_s,
            cut=outcome.finish_reason in (FinishReason.OUTPUT_LIMIT, FinishReason.CONTEXT_CAPACITY),
        )
