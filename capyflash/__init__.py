"""An inference engine for Qwen3.5-family models on one or two consumer GPUs."""

from typing import TYPE_CHECKING, Any

from capyflash.errors import CapyflashError, EngineError, ModelError, RequestError, SettingsError

if TYPE_CHECKING:
    from capyflash.api import Completion, Engine, Stream

__all__ = [
    "CapyflashError",
    "Completion",
    "Engine",
    "EngineError",
    "ModelError",
    "RequestError",
    "SettingsError",
    "Stream",
]


def __getattr__(name: str) -> Any:
    """Loads the engine, and with it torch, only when it is asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from capyflash import api

    return getattr(api, name)
