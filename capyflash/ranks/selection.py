"""Which device each rank gets."""

import logging

import torch

from capyflash.device.extension import kernels
from capyflash.errors import SettingsError
from capyflash.runtime.settings import Settings

log = logging.getLogger(__name__)

_CAPABILITIES = ((9, 0), (12, 0))


def choose_devices(settings: Settings) -> list[torch.device]:
    cpu = [torch.device("cpu")] * settings.tp
    if settings.device == "cpu":
        return cpu
    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not present and settings.device is None and settings.devices is None:
        log.warning("no GPU found; running on the CPU in float32")
        return cpu
    indices = settings.devices or ((0, 1) if settings.tp == 2 else (settings.device or 0,))
    for index in indices:
        if index >= present:
            cure = "choose others with --devices, or use --tp 1" if present else "use --device cpu"
            raise SettingsError(f"there is no GPU {index}: this machine has {present}; {cure}")
        if (capability := torch.cuda.get_device_capability(index)) not in _CAPABILITIES:
            raise SettingsError(
                f"GPU {index} has compute capability {capability[0]}.{capability[1]} and the "
                "kernels are built for 9.0 and 12.0; choose another GPU or use --device cpu"
            )
    kernels()
    return [torch.device("cuda", index) for index in indices]
