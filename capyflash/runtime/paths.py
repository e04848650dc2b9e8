"""Paths that stay right when the working directory changes or is deleted."""

from pathlib import Path

import msgspec

from capyflash.runtime.settings import Settings

_PATH_FIELDS = ("model", "drafter", "mmproj", "disk_cache_dir", "slot_save_path")


def with_absolute_paths(settings: Settings) -> Settings:
    """Hub ids must have been resolved to local paths already."""
    paths = {name: path for name in _PATH_FIELDS if (path := getattr(settings, name))}
    absolute = {name: str(Path(path).absolute()) for name, path in paths.items()}
    return msgspec.structs.replace(settings, **absolute)
