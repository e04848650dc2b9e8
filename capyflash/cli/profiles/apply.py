"""Adds a profile's flags to those that were typed."""

import logging
import shlex

from capyflash.cli.arguments import Arguments
from capyflash.cli.profiles.file import read_profile
from capyflash.cli.profiles.named import PROFILES, named_profile
from capyflash.cli.profiles.precedence import not_overruled
from capyflash.errors import SettingsError
from capyflash.flags import table
from capyflash.flags.parser import Given, parse_flags

log = logging.getLogger(__name__)


def apply_profile(arguments: Arguments) -> None:
    name = arguments.given["profile"]
    own = table.fields_for(arguments.command) | {"model"}
    offered = {field: value for field, value in _profile(name, arguments).items() if field in own}
    taken = not_overruled(offered, arguments.given)
    arguments.given |= taken
    shown = {field: value for field, value in taken.items() if field not in ("model", "api_key")}
    line = f"--profile {name} chose: {shlex.join(table.spell(shown))}"
    if arguments.command == table.PLAN:
        print(line)
    else:
        log.info("%s", line)


def _profile(name: str, arguments: Arguments) -> Given:
    if name == "auto":
        from capyflash.cli.profiles.auto import auto_profile  # loads torch

        return auto_profile(arguments)
    if name in PROFILES:
        return parse_flags(named_profile(name, arguments))[0]
    if name.lower().endswith(".toml"):
        return read_profile(name)
    choices = ", ".join(["auto", *PROFILES])
    raise SettingsError(f"there is no --profile {name!r}; choose from {choices}, or a .toml file")
