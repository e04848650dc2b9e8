"""A command line, with the environment, into the settings of each layer."""

import dataclasses
import logging
import os
from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NoReturn, get_args

from capyflash.cli import flags
from capyflash.cli.flags import (
    ANSWER,
    BENCH,
    CONVERT,
    GROUPS,
    INSPECT,
    PERPLEXITY,
    PLAN,
    SERVE,
    UPGRADE,
)
from capyflash.errors import SettingsError
from capyflash.frontend.fields import decode_json_text
from capyflash.frontend.options import Options, Policy
from capyflash.runtime.settings import CudaSync, Settings

log = logging.getLogger(__name__)

_INPUTS = ("prompt", "messages", "prompt_ids")
_USAGE = {
    None: "capyflash [MODEL] (--prompt TEXT | --messages FILE | --prompt-ids IDS) [flags]\n"
    "       capyflash [serve] [MODEL] [flags]\n"
    "       capyflash (bench | perplexity | plan) [MODEL] [flags]\n"
    "       capyflash (convert | inspect | upgrade) --help",
    SERVE: "capyflash serve [MODEL] [flags]",
    BENCH: "capyflash bench [MODEL] [flags]",
    PLAN: "capyflash plan [MODEL] --vram-mib A[,B] [flags]",
    PERPLEXITY: "capyflash perplexity [MODEL] [flags]",
    CONVERT: "capyflash convert SOURCE --recipe RECIPE (--out FILE | --dry-run) [flags]",
    INSPECT: "capyflash inspect MODEL [flags]",
    UPGRADE: "capyflash upgrade OLD NEW",
}
_OPERANDS: dict[str | None, dict[str, str]] = {  # of the commands that have no default model
    CONVERT: {"source": "a .ninfer file, a Hugging Face folder or a hub id"},
    INSPECT: {"model": "a .ninfer file, a Hugging Face folder or a hub id"},
    UPGRADE: {"old": "a version 2 .ninfer file", "new": "the version 3 file to write"},
}
_MODEL_HELP = f"""MODEL is a .ninfer file, a Hugging Face folder or a hub id.
Left out, it is $CAPYFLASH_MODEL, else {flags.DEFAULT_MODEL}."""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message.removeprefix('argument ')}; see --help")


class Arguments:
    """Only the options that were given are present, so every default has one home."""

    def __init__(self, argv: list[str]) -> None:
        named = argv[0] if argv and argv[0] in _USAGE else None
        self.given: dict[str, Any] = vars(_parser(named).parse_args(_joined(argv[bool(named) :])))
        inputs = [name for name in _INPUTS if name in self.given]
        if len(inputs) > 1:
            raise SettingsError(f"{' and '.join(map(_flag, inputs))} conflict; give one")
        self.command = named or (ANSWER if inputs else SERVE)
        own = {f.field for g in GROUPS if self.command in g.commands for f in g.flags}
        for group in GROUPS:
            for flag in group.flags:
                if flag.field in self.given and flag.field not in own:
                    raise SettingsError(_misplaced(flag.names[0], self.command))

    def pick(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self.given[name] for name in names if name in self.given}

    def fields_of(self, kind: type) -> dict[str, Any]:
        return self.pick(field.name for field in dataclasses.fields(kind))

    def settings(self) -> Settings:
        chosen = self.pick(Settings.__struct_fields__)
        if "model" not in chosen:
            chosen["model"] = os.environ.get("CAPYFLASH_MODEL") or flags.DEFAULT_MODEL
        if chosen.get("spec") == "auto":
            chosen.setdefault("ngram_draft_tokens", flags.LOOKUP_DRAFTS)
        if self.command == ANSWER:
            chosen["prefix_reuse"] = False
        if self.command in (SERVE, PLAN):
            chosen.setdefault("max_concurrency", flags.DEFAULT_SERVER_CONCURRENCY)
        settings = Settings(**chosen, cuda_sync=_cuda_sync())
        if "model" not in self.given:
            origin = "$CAPYFLASH_MODEL" if os.environ.get("CAPYFLASH_MODEL") else "the default"
            log.info("No model was named, so using %s: %s", origin, settings.model)
        return settings

    def policy(self, defaults: Options) -> Policy:
        return Policy(**self.fields_of(Policy), defaults=defaults)

    def check_thinking(self, effort: str, budget: str) -> None:
        """Takes the names of the two options, which differ between the commands."""
        tier, off = self.given.get(effort), self.given.get("thinking") is False
        if off and tier not in (None, "none"):
            raise SettingsError(f"--no-thinking conflicts with {_flag(effort)} {tier}; drop one")
        if budget in self.given and self.command == ANSWER and (off or tier == "none"):
            other = "--no-thinking" if off else f"{_flag(effort)} none"
            raise SettingsError(f"{_flag(budget)} conflicts with {other}; drop one")

    def read_file(self, name: str) -> str | None:
        """The text of the file that an option names."""
        if name not in self.given:
            return None
        path = self.given[name]
        try:
            return decode_json_text(Path(path).read_bytes())
        except OSError as error:
            problem = f"{error.strerror}; check the path"
        except UnicodeError:
            problem = "it is not Unicode text; save it as UTF-8"
        raise SettingsError(f"cannot read {_flag(name)} {path}: {problem}")


def _parser(command: str | None) -> ArgumentParser:
    parser = _Parser(
        prog="capyflash",
        usage=_USAGE[command],
        description=None if command in _OPERANDS else _MODEL_HELP,
        formatter_class=lambda prog: RawDescriptionHelpFormatter(prog, max_help_position=32),
        argument_default=SUPPRESS,
        allow_abbrev=False,
    )
    for name, help in _OPERANDS.get(command, {}).items():
        parser.add_argument(name, metavar=name.upper(), help=help)
    if command not in _OPERANDS:
        parser.add_argument("model", nargs="?", help=SUPPRESS)
    parser.add_argument("--version", action="version", version=f"capyflash {installed_version()}")
    for group in GROUPS:
        if {command or ANSWER, command or SERVE} & {*group.commands}:
            section = parser.add_argument_group(group.title)
            for flag in group.flags:
                section.add_argument(*flag.names, **flag.keywords)
    return parser


def _joined(argv: list[str]) -> list[str]:
    """argparse would take a value such as `---` for an option, unless it follows an `=`."""
    known = {name: flag for group in GROUPS for flag in group.flags for name in flag.names}
    joined: list[str] = []
    for word in argv:
        awaited = joined and joined[-1] in known and "metavar" in known[joined[-1]].keywords
        if awaited and word not in known:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def installed_version() -> str:
    try:
        return version("capyflash")
    except PackageNotFoundError:
        return "(not installed)"


def _flag(field: str) -> str:
    return flags.flag_for(field) or field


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
