"""An inference engine for Qwen3.5-family models on one or two consumer GPUs."""

from capyflash.errors import CapyflashError, EngineError, ModelError, RequestError, SettingsError

# Not imported from `typing`: under `python -m`, this file runs before `__main__` has taken the
# working directory off the path, so it must import nothing that a user's file could shadow.
TYPE_CHECKING = False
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


def __getattr__(name: str) -> object:
    """Loads the engine, and with it torch, only when it is asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from capyflash import api

    return getattr(api, name)
