"""Serve HTTP."""

from typing import NoReturn

from capyflash.cli.arguments import Arguments
from capyflash.flags.parser import installed_version
from capyflash.frontend.options import Options
from capyflash.server.settings import ServerSettings

_DEFAULTS = {
    "default_max_tokens": "max_new",
    "default_thinking_budget": "thinking_budget",
    "default_reasoning_effort": "reasoning_effort",
}


def serve(arguments: Arguments) -> NoReturn:
    arguments.check_thinking("default_reasoning_effort", "default_thinking_budget")
    defaults = {_DEFAULTS[name]: value for name, value in arguments.pick(_DEFAULTS).items()}
    policy = arguments.policy(Options(**arguments.fields_of(Options), **defaults))
    chosen = arguments.fields_of(ServerSettings)
    chosen["api_key"] = arguments.api_key()
    server = ServerSettings(**chosen, version=installed_version())
    template = arguments.read_file("chat_template")
    settings = arguments.settings()

    # These imports are slow, and a mistake above should be reported without that wait.
    from capyflash.cli.progress import loading_bar
    from capyflash.server.lifecycle import run

    with loading_bar():
        run(settings, server, policy, template)
