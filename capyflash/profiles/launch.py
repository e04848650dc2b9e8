"""What a profile needs to know of the start that it is for."""

from dataclasses import dataclass
from typing import Any, Protocol

from capyflash.flags.parser import FlagValues
from capyflash.runtime.settings import Settings


class MakeSettings(Protocol):
    def __call__(self, defaults: FlagValues, **overrides: Any) -> Settings:
        """The user's own flags beat `defaults`, and `overrides` beat both."""


@dataclass(frozen=True)
class Launch:
    """A command line, or the arguments of an `Engine`."""

    model: str
    explicit: FlagValues
    """The flags that the user set."""
    fields: set[str]
    """The flags that this kind of start can take."""
    settings_with: MakeSettings
    serves: bool
    """Whether it takes requests of unknown length, and so needs its cache sized in advance."""
