"""Answer once: the answer on stdout, everything else on stderr."""

import logging
import sys
from dataclasses import replace

import msgspec

from capyflash.cli.arguments import (
    STANDARD_INPUT,
    Arguments,
    has_unread_input,
    read_bytes,
    read_standard_input,
)
from capyflash.cli.display import PlainWriter, ReplyDisplay
from capyflash.cli.progress import loading_bar
from capyflash.cli.report import Report, check_writable
from capyflash.engine.request import FinishReason
from capyflash.errors import RequestError, SettingsError
from capyflash.flags.table import DEFAULT_MAX_NEW, flag_for
from capyflash.frontend.chat import Chat, Media, Message, read_chat
from capyflash.frontend.fields import invalid, parse_json
from capyflash.frontend.options import Options
from capyflash.frontend.prepare import Frontend, Prompt
from capyflash.frontend.task import Task
from capyflash.runtime.settings import Settings

log = logging.getLogger(__name__)

_CURES = {
    FinishReason.OUTPUT_LIMIT: "raise --max-new for more",
    FinishReason.CONTEXT_CAPACITY: "the context is full, so shorten the prompt or raise "
    "--max-context",
}


def answer(arguments: Arguments) -> None:
    flags = arguments.flags
    arguments.check_thinking("reasoning_effort", "thinking_budget")
    options = Options(**arguments.fields_of(Options))
    # A person can press Ctrl-C, but a script needs a reply that is sure to end soon.
    max_new = None if sys.stdout.isatty() else DEFAULT_MAX_NEW
    policy = arguments.policy(Options(max_new=max_new, seed=0)).for_own_requests()
    prompt = _read_prompt(arguments, policy.vision)
    template = arguments.read_file("chat_template")
    if flags.get("messages") != "/dev/stdin" and has_unread_input():
        log.warning("Piped input is not used; to make it the prompt, give --prompt - instead.")
    settings = arguments.settings()
    if "report_json" in flags:
        check_writable(flags["report_json"])

    # These load torch, and a mistake above should be reported without that wait.
    from capyflash.api import Stream, describe, locate
    from capyflash.engine.core import Core
    from capyflash.model.config import text_config

    settings = locate(settings)
    name, files = describe(settings, template)
    frontend = Frontend(files, policy)
    task = _prepare(frontend, prompt, options)
    config = text_config(files.model_config, settings.rope_yarn_factor)
    settings = _sized_for(task, settings, config.max_position_embeddings)
    with loading_bar(), Core(settings) as core:
        stream = Stream(core, frontend, task)
        with ReplyDisplay(stdout := PlainWriter(sys.stdout)) as display:
            display.show_events(stream.events(), len(task.prompt))
        if not (display.answer or sys.stdout.isatty()):
            stdout.write("\n")  # Scripts can count on a line, even an empty one.
        outcome = stream.result().outcome
        report = Report.of(name, core, outcome)
    print(report.table(with_ids="print_token_ids" in flags), file=sys.stderr)
    if cure := _CURES.get(outcome.finish_reason):
        log.warning("\n%s; %s.", display.describe_cut(len(outcome.token_ids)), cure)
    if "report_json" in flags:
        report.write(flags["report_json"])


def _read_prompt(arguments: Arguments, vision: bool) -> Prompt:
    flags = arguments.flags
    if "prompt" in flags:
        return _single_turn(arguments)
    for field in arguments.pick(["system", "images"]):
        other = "--messages" if "messages" in flags else "--prompt-ids"
        raise SettingsError(f"{flag_for(field)} conflicts with {other}; use it with --prompt")
    if "prompt_ids" in flags:
        return list(flags["prompt_ids"])
    try:
        content = parse_json(arguments.read_file("messages") or "")
        chat = read_chat(content if isinstance(content, dict) else {"messages": content})
        chat.refuse_unreadable(vision)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{flags['messages']} is not valid JSON: {error}") from None
    except RequestError as error:
        raise SettingsError(f"{flags['messages']}: {error}") from None
    return chat


def _single_turn(arguments: Arguments) -> Chat:
    flags = arguments.flags
    piped = flags["prompt"] == STANDARD_INPUT
    text = read_standard_input() if piped else flags["prompt"]
    if not text.strip():
        raise invalid("standard input" if piped else "prompt", "is empty; give it some text")
    images = [
        Media("image", f"--image {path}", read_bytes("--image", path))
        for path in flags.get("images", [])
    ]
    system = [Message("system", [flags["system"]])] if flags.get("system") else []
    return Chat([*system, Message("user", [*images, text])])


def _prepare(frontend: Frontend, prompt: Prompt, options: Options) -> Task:
    if isinstance(prompt, list):
        frontend.check_ids("prompt_ids", prompt)
    task = frontend.prepare(prompt, options)
    # Stdout has no separate place for tool calls, so they stay in the text, in the model's markup.
    return replace(task, rules=replace(task.rules, tools=None))


def _sized_for(task: Task, settings: Settings, model_limit: int) -> Settings:
    """A reply with a limit reserves only the context that it can use, unless a flag sets one."""
    if settings.max_context is not None or task.max_new is None:
        return settings
    pool = settings.kv_capacity if isinstance(settings.kv_capacity, int) else model_limit
    context = min(len(task.prompt) + task.max_new, model_limit, pool)
    return msgspec.structs.replace(settings, max_context=context)
