"""A command line, with the environment, into the settings of each layer."""

import dataclasses
import fcntl
import json
import logging
import os
import select
import stat
import sys
import termios
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from capyflash.errors import SettingsError
from capyflash.flags import table
from capyflash.flags.parser import USAGE, FlagValues, parse_flags
from capyflash.flags.table import ANSWER, PLAN, SERVE
from capyflash.frontend.options import Options, Policy
from capyflash.runtime.settings import CudaSync, Settings

log = logging.getLogger(__name__)

STANDARD_INPUT = "-"
_PIPE_WAIT_SECONDS = 1.0


class Arguments:
    """`flags` holds only what the command line states, so each default is defined once."""

    def __init__(self, argv: list[str]) -> None:
        named = argv[0] if argv and argv[0] in USAGE else None
        flags, self.notices = parse_flags(argv[bool(named) :], named)
        inputs = [name for name in table.INPUT_FIELDS if name in flags]
        if len(inputs) > 1:
            raise SettingsError(f"{' and '.join(map(_flag, inputs))} conflict; give one")
        if not (named or inputs) and _is_piped_a_prompt(flags):
            flags["prompt"], inputs = STANDARD_INPUT, ["prompt"]
        self.command = named or (ANSWER if inputs else SERVE)
        own = table.fields_for(self.command)
        for field in flags:
            if field not in own and (flag := table.flag_for(field)):
                raise SettingsError(_misplaced(flag, self.command))
        if "images" in flags and "url" not in flags and not flags.setdefault("vision", True):
            raise SettingsError("--image conflicts with --no-vision; drop one")
        self.flags: FlagValues = {"log_level": "info", **flags}

    @property
    def model(self) -> str:
        return self.flags.get("model", os.environ.get("CAPYFLASH_MODEL") or table.DEFAULT_MODEL)

    def pick(self, names: Iterable[str]) -> FlagValues:
        return {name: self.flags[name] for name in names if name in self.flags}

    def fields_of(self, kind: type) -> FlagValues:
        return self.pick(field.name for field in dataclasses.fields(kind))

    def settings(self) -> Settings:
        settings = self.settings_with({})
        if "model" not in self.flags:
            origin = "$CAPYFLASH_MODEL" if os.environ.get("CAPYFLASH_MODEL") else "the default"
            log.info("No model was named, so using %s: %s", origin, settings.model)
        return settings

    def settings_with(self, defaults: FlagValues, **overrides: Any) -> Settings:
        chosen = defaults | self.pick(Settings.__struct_fields__) | overrides
        chosen["model"] = self.model
        if chosen.get("spec") == "auto":
            chosen.setdefault("ngram_draft_tokens", table.LOOKUP_DRAFTS)
        if self.command == ANSWER:
            chosen["prefix_reuse"] = False
        if self.command in (SERVE, PLAN):
            chosen.setdefault("max_concurrency", table.DEFAULT_SERVER_CONCURRENCY)
        return Settings(**chosen, cuda_sync=_cuda_sync())

    def policy(self, defaults: Options) -> Policy:
        return Policy(**self.fields_of(Policy), defaults=defaults)

    def check_thinking(self, effort: str, budget: str) -> None:
        """Takes the names of the two options, which differ between the commands."""
        tier, off = self.flags.get(effort), self.flags.get("thinking") is False
        if off and tier not in (None, "none"):
            raise SettingsError(f"--no-thinking conflicts with {_flag(effort)} {tier}; drop one")
        if budget in self.flags and self.command != SERVE and (off or tier == "none"):
            other = "--no-thinking" if off else f"{_flag(effort)} none"
            raise SettingsError(f"{_flag(budget)} conflicts with {other}; drop one")

    def api_key(self) -> str | None:
        key: str | None = self.flags.get("api_key")
        if "api_key_file" in self.flags:
            if key is not None:
                raise SettingsError("--api-key conflicts with --api-key-file; drop one")
            key = (self.read_file("api_key_file") or "").strip()
        if key is None:
            return os.environ.get("CAPYFLASH_API_KEY") or os.environ.get("NINFER_API_KEY") or None
        if not key:
            raise SettingsError("the API key is empty; give one, or drop the flag to use none")
        return key

    def read_file(self, name: str) -> str | None:
        """The text of the file that an option names."""
        return read_text(_flag(name), self.flags[name]) if name in self.flags else None


def read_bytes(flag: str, path: str) -> bytes:
    try:
        return Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        problem = f"{error.strerror}; check the path"
        raise SettingsError(f"cannot read {flag} {path}: {problem}") from None


def read_text(flag: str, path: str) -> str:
    data = read_bytes(flag, path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        problem = "it is not Unicode text; save it as UTF-8"
        raise SettingsError(f"cannot read {flag} {path}: {problem}") from None


def read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").removesuffix("\n") if sys.stdin else ""
    except UnicodeError:
        raise SettingsError("standard input is not UTF-8 text; convert it") from None


def has_unread_input() -> bool:
    """Whether a pipe or a file on standard input holds bytes now. It neither reads nor waits."""
    try:
        return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _is_piped_a_prompt(flags: FlagValues) -> bool:
    """Whether a command line that names no input is to answer its standard input.

    Programs start servers with a pipe there too. So unless a flag shows which is meant, the pipe
    counts only if text arrives on it soon.
    """
    fields = flags.keys() - {"model"}
    if not fields <= table.fields_for(ANSWER) or sys.stdin is None:
        return False
    mode = os.fstat(0).st_mode
    if not (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)):
        return False
    if not fields <= table.fields_for(SERVE):
        return True
    if stat.S_ISREG(mode):  # A job scheduler may pass the job's own script.
        return False
    pipe = select.poll()
    pipe.register(0, select.POLLIN)
    return any(event & select.POLLIN for _, event in pipe.poll(1000 * _PIPE_WAIT_SECONDS))


def _flag(field: str) -> str:
    return table.flag_for(field) or field


def _misplaced(flag: str, command: str) -> str:
    if command == ANSWER:
        return f"{flag} is for the server; drop it, or drop the prompt to serve"
    return f"{flag} is for one answer; add --prompt TEXT, or drop it to serve"


def _cuda_sync() -> Any:
    for name in ("CAPYFLASH_CUDA_SYNC", "NINFER_CUDA_SYNC"):
        if (value := os.environ.get(name)) is not None:
            if value not in get_args(CudaSync):
                choices = ", ".join(get_args(CudaSync))
                raise SettingsError(f"{name} is {value!r}; unset it, or make it one of {choices}")
            return value
    return "spin"
