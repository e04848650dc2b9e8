"""Answer once: the answer on stdout, everything else on stderr."""

import io
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import TextIO

import msgspec

from capyflash.cli.arguments import Arguments
from capyflash.cli.report import Report, check_writable
from capyflash.errors import CapyflashError, RequestError, SettingsError
from capyflash.flags.table import DEFAULT_MAX_NEW
from capyflash.frontend.chat import Chat, Message, read_chat
from capyflash.frontend.events import Event, Progress, Reasoning, Text
from capyflash.frontend.fields import Fields, invalid, parse_json
from capyflash.frontend.options import Options
from capyflash.frontend.prepare import Frontend, Prompt
from capyflash.frontend.task import Task
from capyflash.runtime.settings import Settings


def answer(arguments: Arguments) -> None:
    flags = arguments.flags
    arguments.check_thinking("reasoning_effort", "thinking_budget")
    options = Options(**arguments.fields_of(Options))
    policy = arguments.policy(Options(max_new=DEFAULT_MAX_NEW, seed=0)).for_own_requests()
    prompt = _read_prompt(arguments, policy.vision)
    template = arguments.read_file("chat_template")
    settings = arguments.settings()
    if "report_json" in flags:
        check_writable(flags["report_json"])

    # Only now, so that a mistake above is reported without waiting for torch.
    from capyflash.api import Stream, describe, locate
    from capyflash.engine.core import Core
    from capyflash.model.config import text_config

    settings = locate(settings)
    name, files = describe(settings, template)
    frontend = Frontend(files, policy)
    task = _prepare(frontend, prompt, options)
    config = text_config(files.model_config, settings.rope_yarn_factor)
    with Core(_fitted(settings, task, config.max_position_embeddings)) as core:
        stream = Stream(core, frontend, task)
        _show(stream.events(), len(task.prompt), progress=flags["log_level"] == "info")
        report = Report.of(name, core, stream.result().outcome)
    print(report.table(with_ids="print_token_ids" in flags), file=sys.stderr)
    if "report_json" in flags:
        report.write(flags["report_json"])


def _read_prompt(arguments: Arguments, vision: bool) -> Prompt:
    flags = arguments.flags
    if "prompt_ids" in flags:
        return list(flags["prompt_ids"])
    if "prompt" in flags:
        if not flags["prompt"].strip():
            raise invalid("prompt", "is empty; give it some text")
        return Chat([Message("user", [flags["prompt"]])])
    try:
        content = parse_json(arguments.read_file("messages") or "")
        chat = read_chat(Fields(content if isinstance(content, dict) else {"messages": content}))
        chat.refuse_unreadable(vision)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{flags['messages']} is not valid JSON: {error}") from None
    except RequestError as error:
        raise SettingsError(f"{flags['messages']}: {error}") from None
    return chat


def _prepare(frontend: Frontend, prompt: Prompt, options: Options) -> Task:
    if isinstance(prompt, list):
        frontend.check_ids("prompt_ids", prompt)
    task = frontend.prepare(prompt, options)
    # A terminal has no place for a call but the text, so calls are printed as they are written.
    return replace(task, rules=replace(task.rules, tools=None))


def _fitted(settings: Settings, task: Task, model_limit: int) -> Settings:
    """With no --max-context, reserves what this request can use and no more."""
    if settings.max_context is not None:
        return settings
    assert task.max_new is not None
    pool = settings.kv_capacity if isinstance(settings.kv_capacity, int) else model_limit
    context = min(len(task.prompt) + task.max_new, model_limit, pool)
    return msgspec.structs.replace(settings, max_context=context)


def _show(events: Iterable[Event], prompt_tokens: int, progress: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    answer, aside = _Channel(sys.stdout), _Channel(sys.stderr)
    live = progress and sys.stderr.isatty()
    try:
        for event in events:
            match event:
                case Progress(done) if live:
                    line = f"Reading the prompt: {done}/{prompt_tokens}" * (done < prompt_tokens)
                    print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
                case Reasoning(text):
                    aside.write(text)
                case Text(text):
                    aside.end_line()
                    answer.write(text)
    finally:
        aside.end_line()
        answer.end_line()
    if not answer.used:
        answer.write("\n")


class _Channel:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._mid_line = False
        self.used = False

    def write(self, text: str) -> None:
        self._mid_line = False
        try:
            print(text, end="", file=self._file, flush=True)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CapyflashError(f"cannot write the answer: {error.strerror}") from None
        self._mid_line = not text.endswith("\n")
        self.used = True

    def end_line(self) -> None:
        if self._mid_line:
            self.write("\n")
