"""`Settings` from the keyword arguments of an `Engine`, and from its profile."""

import logging
import os
import sys
from typing import Any

import msgspec

from capyflash.errors import SettingsError
from capyflash.flags import table
from capyflash.flags.parser import FlagValues
from capyflash.profiles.apply import choose_flags, describe_choice
from capyflash.profiles.launch import Launch
from capyflash.runtime.settings import Settings

log = logging.getLogger(__name__)

_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
_PATHS = ("disk_cache_dir", "slot_save_path")
# A caller in this process has nowhere else to go, so by default it waits for its turn.
_UNLIMITED_QUEUE: FlagValues = {
    "max_pending_requests": sys.maxsize,
    "pending_timeout_ms": sys.maxsize,
}


def read_settings(keywords: dict[str, Any], profile: str | None) -> Settings:
    converted = {name: _convert(name, value) for name, value in keywords.items()}
    explicit = {name: value for name, value in converted.items() if value is not None}

    def settings_with(defaults: FlagValues, **overrides: Any) -> Settings:
        # A profile holds flags, and the flag --spec auto turns n-gram drafts on as well.
        lookup = defaults.get("spec") == "auto" and "spec" not in explicit
        implied: FlagValues = {"ngram_draft_tokens": table.LOOKUP_DRAFTS} if lookup else {}
        return Settings(**_UNLIMITED_QUEUE | implied | defaults | explicit | overrides)

    if profile is None:
        return settings_with({})
    launch = Launch(explicit["model"], explicit, {*_TYPES}, settings_with, serves=True)
    chosen, foreign = choose_flags(profile, launch)
    log.info("%s", describe_choice(profile, chosen))
    if foreign:
        names = ", ".join(str(table.flag_for(field)) for field in foreign)
        log.warning("%s: only the command takes %s, so the engine does without", profile, names)
    return settings_with(chosen)


def _convert(name: str, value: Any) -> Any:
    """Converts as the other rank will when it decodes, so that two ranks take what one does."""
    if name not in _TYPES:
        raise TypeError(f"Engine() has no setting {name!r}")
    try:
        value = msgspec.convert(msgspec.to_builtins(value, enc_hook=_plain), _TYPES[name])
    except msgspec.ValidationError as error:
        raise SettingsError(f"the setting {name} is wrong: {error}") from None
    return os.path.expanduser(value) if name in _PATHS and value else value


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers
        return value.tolist()
    raise SettingsError(f"no setting takes a value of type {type(value).__name__}")
