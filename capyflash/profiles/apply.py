"""The flags that a profile adds to the user's own."""

import shlex

from capyflash.errors import SettingsError
from capyflash.flags import table
from capyflash.flags.parser import FlagValues, parse_flags
from capyflash.profiles.file import read_profile
from capyflash.profiles.launch import Launch
from capyflash.profiles.named import PROFILES, named_profile
from capyflash.profiles.precedence import not_overruled


def choose_flags(name: str, launch: Launch) -> tuple[FlagValues, FlagValues]:
    """The profile's flags that apply, and those that this kind of start has no use for."""
    profile = _profile(name, launch)
    foreign = {field: value for field, value in profile.items() if field not in launch.fields}
    offered = {field: value for field, value in profile.items() if field in launch.fields}
    return not_overruled(offered, launch.explicit), foreign


def describe_choice(name: str, flags: FlagValues) -> str:
    shown = {field: value for field, value in flags.items() if field not in ("model", "api_key")}
    return f"--profile {name} chose: {shlex.join(table.spell(shown))}"


def _profile(name: str, launch: Launch) -> FlagValues:
    if name == "auto":
        from capyflash.profiles.auto import auto_profile  # This loads torch.

        return auto_profile(launch)
    if name in PROFILES:
        return parse_flags(named_profile(name, launch))[0]
    if name.lower().endswith(".toml"):
        return read_profile(name)
    choices = ", ".join(["auto", *PROFILES])
    raise SettingsError(f"there is no --profile {name!r}; choose from {choices}, or a .toml file")
