"""The profiles that `ninfer-serve` has for the 27B."""

from capyflash.profiles.launch import Launch

_BOTH = (
    "--kv-dtype int8 --max-concurrency 1 --spec mtp --draft-tokens 3 --vision --vision-device 0 "
    "--max-vision-tokens 4096 --host-state-slots 8 --prefill-chunk 2048"
)
PROFILES = {
    "27b": f"--tp 2 --devices 0,1 --max-context 196608 {_BOTH} "
    "--device-state-slots 4 --host-kv-mib 8192",
    "27b-16gb": f"--device 0 --max-context 65536 --kv-capacity auto --vram-headroom-mib 384 "
    f"{_BOTH} --lm-head-draft --prompt-lookup --embedding-host "
    "--device-state-slots 2 --host-kv-mib 4096",
}
_WITH_DFLASH2 = "--spec dflash2 --draft-tokens 7 --lm-head-draft"


def named_profile(name: str, launch: Launch) -> list[str]:
    words = PROFILES[name].split()
    if name == "27b" and "spec" not in launch.explicit and _has_dflash2(launch):
        words += _WITH_DFLASH2.split()
    return words


def _has_dflash2(launch: Launch) -> bool:
    from capyflash.planning.planner import open_planner  # This loads torch.

    with open_planner(launch.model, launch.explicit) as planner:
        return "dflash2" in planner.components
