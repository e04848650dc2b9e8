"""Serve HTTP."""

import os
from typing import NoReturn

from capyflash.cli.arguments import Arguments
from capyflash.errors import SettingsError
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
    chosen["api_key"] = _api_key(arguments)
    server = ServerSettings(**chosen, version=installed_version())
    template = arguments.read_file("chat_template")
    settings = arguments.settings()

    # Only now, so that a mistake above is reported without waiting for the imports.
    from capyflash.server.lifecycle import run

    run(settings, server, policy, template)


def _api_key(arguments: Arguments) -> str | None:
    key: str | None = arguments.flags.get("api_key")
    if "api_key_file" in arguments.flags:
        if key is not None:
            raise SettingsError("--api-key conflicts with --api-key-file; drop one")
        key = (arguments.read_file("api_key_file") or "").strip()
    if key is None:
        return os.environ.get("CAPYFLASH_API_KEY") or os.environ.get("NINFER_API_KEY") or None
    if not key:
        raise SettingsError("the API key is empty; give one, or drop the flag to serve without")
    return key
