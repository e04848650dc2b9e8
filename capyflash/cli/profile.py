"""Adds the flags of `--profile` to a command line."""

import logging

from capyflash.cli.arguments import Arguments
from capyflash.flags.table import PLAN, SERVE, fields_for
from capyflash.profiles.apply import choose_flags, describe_choice
from capyflash.profiles.launch import Launch

log = logging.getLogger(__name__)


def apply_profile(arguments: Arguments) -> None:
    name, command = arguments.flags["profile"], arguments.command
    launch = Launch(
        model=arguments.model,
        explicit=arguments.flags,
        fields=fields_for(command) | {"model"},
        settings_with=arguments.settings_with,
        serves=command in (SERVE, PLAN),
    )
    chosen, _ = choose_flags(name, launch)
    arguments.flags |= chosen
    if command == PLAN:
        print(describe_choice(name, chosen))
    else:
        log.info("%s", describe_choice(name, chosen))
