"""A user's own profile: a TOML file of `version = 1` and flags without their dashes."""

import difflib
import json
import logging
import os
import tomllib
from pathlib import Path
from typing import Any

from capyflash.errors import SettingsError
from capyflash.flags import retired, table
from capyflash.flags.parser import FlagValues, parse_flags

log = logging.getLogger(__name__)

VERSION = 1
_COMMAND_LINE_ONLY = ("profile", "log_level", *table.INPUT_FIELDS)


def read_profile(path: str) -> FlagValues:
    text = _read(path)
    try:
        entries = tomllib.loads(text)
        _check_version(entries.pop("version", None))
        model = {"model": _text("model", entries.pop("model"))} if "model" in entries else {}
        flags, notices = parse_flags([word for item in entries.items() for word in _words(*item)])
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None
    for notice in notices:
        log.warning("%s: %s", path, notice)
    return model | flags


def _read(path: str) -> str:
    try:
        data = Path(os.path.expanduser(path)).read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        problem = f"{error.strerror}; check the path"
    except UnicodeError:
        problem = "it is not Unicode text; save it as UTF-8"
    raise SettingsError(f"cannot read --profile {path}: {problem}")


def _check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        problem = "is missing" if version is None else f"must be a number, not {version!r}"
        raise SettingsError(f"the version {problem}; start the file with `version = {VERSION}`")
    if version > VERSION:
        raise SettingsError(f"version {version} is newer than {VERSION}; upgrade capyflash")


def _words(key: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        raise SettingsError(f"a profile has no tables; delete the line [{key}]")
    name = "--" + key.removeprefix("--").replace("_", "-")
    known = table.by_name(table.ANSWER, table.SERVE)
    if name in retired.IGNORED or name in retired.REFUSED:
        return [] if value is False else [f"{name}={value}"]
    opposite = f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"
    flag = known.get(name) or known.get(opposite)
    if flag is None or (flag.takes_value and name not in known):
        close = "".join(f"; try {n[2:]}" for n in difflib.get_close_matches(name, known, 1))
        raise SettingsError(f"{key} is not a flag{close}")
    if flag.field in _COMMAND_LINE_ONLY:
        raise SettingsError(f"{key} cannot be in a profile; give {name} on the command line")
    if not flag.takes_value:
        if not isinstance(value, bool):
            raise SettingsError(f"{key} takes true or false, not {value!r}")
        chosen = name if value else opposite
        return [chosen] if chosen in known else []  # With no opposite flag, it is the default.
    items = [_text(key, item) for item in (value if isinstance(value, list) else [value])]
    return [f"{name}={item}" for item in (items if flag.repeats else [",".join(items)])]


def _text(key: str, value: object) -> str:
    if type(value) not in (str, int, float):
        raise SettingsError(f"{key} takes a number or a quoted text")
    return str(value)
