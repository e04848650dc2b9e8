"""Whether host memory can be locked for a GPU, as the mailbox and the host cache need."""

import resource

import torch

from capyflash.device.devices import Device
from capyflash.device.host_memory import host_bytes, pinning_is_scarce
from capyflash.doctor.finding import Verdict
from capyflash.errors import SettingsError

FIX_PINNING = "raise it: `ulimit -l unlimited`, LimitMEMLOCK=infinity or `--ulimit memlock=-1`"
_TRIAL_MIB = 1024


def locked_memory(device: torch.device) -> Verdict:
    """By trial, since the limit binds some drivers and containers and not others."""
    most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    limit = "no limit" if most == resource.RLIM_INFINITY else f"a limit of {most >> 10} KiB"
    if device.type == "cpu":
        return Verdict("skipped", f"{limit}; only a GPU needs it")
    if pinning_is_scarce():
        return Verdict("skipped", "under WSL2 the host cache is not pinned")
    with Device(device, 1, "spin").bound():
        try:
            host_bytes(_TRIAL_MIB << 20, device)
        except SettingsError as error:
            return Verdict(
                "warning", f"{str(error).rpartition('; ')[0]}, with {limit}", FIX_PINNING
            )
    return Verdict("ok", f"pinned {_TRIAL_MIB} MiB, with {limit}")
