"""Flags of `ninfer` that do nothing here. The table in docs/cli.md lists the same."""

from dataclasses import dataclass

from capyflash.errors import SettingsError


@dataclass(frozen=True)
class Ignored:
    reason: str
    takes_value: bool = False


_NO_CALIBRATION = Ignored("the kernels need no calibration", takes_value=True)
_NO_QUOTA = Ignored("snapshots compete by their worth for the state slots", takes_value=True)

IGNORED = {
    "--prefill-cublas": Ignored("long prefill chunks always use the vendor's GEMM"),
    "--structured-output": Ignored("structured output is always on"),
    "--unload-endpoints": Ignored("/unload and /load are always on"),
    "--device-profile": _NO_CALIBRATION,
    "--device-profile-path": _NO_CALIBRATION,
    "--max-shared-prefixes": _NO_QUOTA,
    "--max-long-anchors-per-continuation": _NO_QUOTA,
}

REFUSED = {  # with what to use instead
    "--auto-save-evicted": "--disk-cache-dir and --disk-cache-gib",
    "--kv-dtype rk4v4-e8": "--kv-dtype rk4v4",
    "--kv-dtype rk2v4-e8": "--kv-dtype rk4v4",
}


def sift(words: list[str]) -> tuple[list[str], list[str]]:
    """The words to parse, and a notice for each flag left out. Values follow an `=`."""
    kept, notices = [], []
    for word in words:
        name, has_value, value = word.partition("=")
        for spelling in (name, f"{name} {value}"):
            if spelling in REFUSED:
                raise SettingsError(f"{spelling} is not supported; use {REFUSED[spelling]}")
        if name not in IGNORED:
            kept.append(word)
        elif IGNORED[name].takes_value and not has_value:
            raise SettingsError(f"{name} lacks its value; it has no effect here, so drop it")
        else:
            notices.append(f"{name} has no effect here: {IGNORED[name].reason}")
    return kept, notices
