"""The engine as a Python object."""

import atexit
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from queue import SimpleQueue
from typing import Any, Self

from capyflash.engine.core import Core
from capyflash.engine.request import FinishReason, Outcome
from capyflash.errors import CapyflashError, RequestError
from capyflash.frontend.chat import ToolCall, read_chat
from capyflash.frontend.events import Event, Text, Transcript
from capyflash.frontend.files import TextFiles
from capyflash.frontend.options import Options, OutputFormat, Policy
from capyflash.frontend.prepare import Frontend, Prompt
from capyflash.frontend.task import Task
from capyflash.profiles.keywords import read_settings
from capyflash.ranks.preflight import locate
from capyflash.runtime.settings import Settings
from capyflash.weights.open import open_checkpoint

Input = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""What the user says, a list of messages in OpenAI's shape, or token ids."""


@dataclass(frozen=True)
class Completion:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    outcome: Outcome
    """Token counts, times and speeds."""

    @property
    def token_ids(self) -> list[int]:
        return self.outcome.token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.outcome.finish_reason


class Stream:
    """A reply under way. Iterate for the answer's text; leaving the loop early cancels it."""

    def __init__(self, core: Core, frontend: Frontend, task: Task) -> None:
        self._core = core
        self._inbox: SimpleQueue[Event | CapyflashError] = SimpleQueue()
        self._transcript = Transcript()
        self._error: CapyflashError | None = None
        self._request = task.request(frontend.tokenizer, self._hear, frontend.constraint(task))
        core.submit(self._request)

    def __iter__(self) -> Iterator[str]:
        return (event.text for event in self.events() if isinstance(event, Text))

    def events(self) -> Iterator[Event]:
        """Reasoning and tool calls as well as text; see `capyflash.frontend.events`."""
        try:
            while self._transcript.finished is None and self._error is None:
                self._core.require_own_process()
                event = self._inbox.get()
                if isinstance(event, CapyflashError):
                    self._error = event
                else:
                    self._transcript.add(event)
                    yield event
        except BaseException:
            self.cancel()
            raise
        if self._error is not None:
            raise self._error

    def result(self) -> Completion:
        """Waits for the end, and returns the whole reply."""
        for _ in self.events():
            pass
        reply = self._transcript
        assert reply.finished is not None
        return Completion(reply.text, reply.reasoning, reply.whole_calls, reply.finished.outcome)

    def cancel(self) -> None:
        self._core.cancel(self._request)

    def _hear(self, news: list[Event] | CapyflashError) -> None:
        for item in news if isinstance(news, list) else [news]:
            self._inbox.put(item)


class Engine:
    """A loaded model. Any thread may ask it; `max_concurrency` replies run at once.

    `model` is a `.ninfer` or `.gguf` file, a Hugging Face folder or a hub id. `settings` are
    the fields of `Settings`, which are named after the command's flags. `profile` is `"auto"`, a
    profile's name or a `.toml` file, and fills in the settings that are left out.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        chat_template: str | None = None,
        profile: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        name = None if profile is None else os.fspath(profile)
        located = locate(read_settings({**settings, "model": model}, name))
        _, files = describe(located, chat_template)
        policy = Policy(
            rope_yarn_factor=located.rope_yarn_factor,
            vision=located.vision,
            max_vision_tokens=located.max_vision_tokens,
        )
        self._frontend = Frontend(files, policy.for_own_requests())
        self._core = Core(located)
        atexit.register(self._core.close)

    @property
    def max_context(self) -> int:
        return self._core.max_context

    def generate(self, prompt: Input, **options: Any) -> Completion:
        """Takes the arguments of `stream`, and waits for the whole reply."""
        return self.stream(prompt, **options).result()

    def stream(
        self,
        prompt: Input,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        json_schema: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Stream:
        """`options` are the fields of `Options`, such as `max_new`, `temperature` and `seed`."""
        self._core.require_own_process()
        chosen = Options(**options)
        if json_schema is not None:
            output = OutputFormat("json", dict(json_schema), "json_schema")
            chosen = replace(chosen, output_format=output)
        read = _read_input(prompt, tools, self._frontend.policy.vision)
        task = self._frontend.prepare(read, chosen)
        return Stream(self._core, self._frontend, task)

    def close(self) -> None:
        atexit.unregister(self._core.close)
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def describe(settings: Settings, chat_template: str | None) -> tuple[str, TextFiles]:
    """The model's public name and its text files. Reads no weights."""
    checkpoint = open_checkpoint(
        settings.model, random_weights=settings.random_weights, drafter=settings.drafter
    )
    files = TextFiles.read(checkpoint.resource, checkpoint.configs["text"], chat_template)
    return checkpoint.name, files


def _read_input(prompt: Input, tools: Sequence[Mapping[str, Any]], vision: bool) -> Prompt:
    items: list[Any] = (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
    )
    if items and all(isinstance(item, Integral) for item in items):
        if tools:
            raise RequestError("tools need messages; token ids skip the template", param="tools")
        return [int(token) for token in items]
    chat = read_chat({"messages": items, "tools": list(tools)})
    chat.refuse_unreadable(vision)
    return chat
