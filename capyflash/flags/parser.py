"""Parses a command line by the table of flags, and writes --help."""

from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NoReturn

from capyflash.errors import SettingsError
from capyflash.flags import retired, table
from capyflash.flags.table import (
    ANSWER,
    BENCH,
    CHAT,
    CONVERT,
    DOCTOR,
    GROUPS,
    INSPECT,
    PERPLEXITY,
    PLAN,
    SERVE,
    UPGRADE,
)

FlagValues = dict[str, Any]
"""The value of each flag on a command line, keyed by the field that the flag sets."""

USAGE = {
    None: "capyflash [MODEL] (--prompt TEXT | --messages FILE | --prompt-ids IDS) [flags]\n"
    "       capyflash chat [MODEL | --url URL] [flags]\n"
    "       capyflash [serve] [MODEL] [flags]\n"
    "       capyflash (bench | perplexity | plan) [MODEL] [flags]\n"
    "       capyflash (convert | doctor | inspect | upgrade) --help",
    CHAT: "capyflash chat [MODEL | --url URL] [flags]",
    SERVE: "capyflash serve [MODEL] [flags]",
    BENCH: "capyflash bench [MODEL] [flags]",
    PLAN: "capyflash plan [MODEL] [--vram-mib A[,B]] [any of the server's flags]",
    PERPLEXITY: "capyflash perplexity [MODEL] [flags]",
    CONVERT: "capyflash convert SOURCE --recipe RECIPE (--out FILE | --dry-run) [flags]",
    INSPECT: "capyflash inspect MODEL [flags]",
    UPGRADE: "capyflash upgrade OLD NEW",
    DOCTOR: "capyflash doctor [--devices A,B] [--json]",
}
_MODEL = "a .ninfer or .gguf file, a Hugging Face folder or a hub id, OWNER/REPO[:NAME]"
_OPERANDS: dict[str | None, dict[str, str]] = {  # of the commands that have no default model
    CONVERT: {"source": _MODEL},
    INSPECT: {"model": _MODEL},
    UPGRADE: {"old": "a version 2 .ninfer file", "new": "the version 3 file to write"},
    DOCTOR: {},
}
_MODEL_HELP = f"""MODEL is {_MODEL}.
Left out, it is $CAPYFLASH_MODEL, else {table.DEFAULT_MODEL}."""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message.removeprefix('argument ')}; see --help")


def parse_flags(words: list[str], command: str | None = None) -> tuple[FlagValues, list[str]]:
    """The flags' values, and a notice for each flag that has no effect.

    With no `command`, the flags of both answering and serving are accepted.
    """
    kept, notices = retired.sift(_attach_values(words))
    return vars(_parser(command).parse_args(kept)), notices


def installed_version() -> str:
    try:
        return version("capyflash")
    except PackageNotFoundError:
        return "(not installed)"


def _parser(command: str | None) -> ArgumentParser:
    parser = _Parser(
        prog="capyflash",
        usage=USAGE[command],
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
        elif command is not None and group.is_for(command):
            for flag in group.flags:
                parser.add_argument(*flag.names, **flag.keywords).help = SUPPRESS
    return parser


def _attach_values(words: list[str]) -> list[str]:
    """argparse would take a value such as `---` for an option, unless it follows an `=`."""
    takes_value = {name: flag.takes_value for name, flag in table.by_name().items()}
    takes_value |= {name: flag.takes_value for name, flag in retired.IGNORED.items()}
    attached: list[str] = []
    for word in words:
        if attached and takes_value.get(attached[-1]) and word not in takes_value:
            attached[-1] += f"={word}"
        elif attached[-1:] == ["--cors"] and ("://" in word or word == "*"):
            attached[-1] = f"--cors-origins={word}"  # Any other word after --cors is MODEL.
        elif word.startswith("--cors="):
            attached.append(word.replace("--cors", "--cors-origins", 1))
        else:
            attached.append(word)
    return attached
