"""Which device each rank gets, and what the user should know about that choice."""

import logging
import shutil

import torch

from capyflash.device import smi
from capyflash.device.driver import INSTALL_DRIVER, why_torch_sees_none
from capyflash.device.targets import OLDEST_CAPABILITY, built_targets, code_for
from capyflash.errors import SettingsError
from capyflash.runtime.settings import Settings

log = logging.getLogger(__name__)


def choose_devices(settings: Settings) -> list[torch.device]:
    """With no GPU, and none asked for, every rank gets the CPU."""
    if settings.device == "cpu" or not (gpu_count() or _names_devices(settings)):
        return [torch.device("cpu")] * settings.tp
    indices = settings.devices or ((0, 1) if settings.tp == 2 else (settings.device or 0,))
    for index in indices:
        require_usable(index)
    return [torch.device("cuda", index) for index in indices]


def announce_devices(settings: Settings) -> list[torch.device]:
    """As `choose_devices`, with a notice if that leaves out GPUs that the user may count on."""
    devices = choose_devices(settings)
    if devices[0].type == "cpu":
        if not _names_devices(settings):
            warn_of_cpu()
    elif gpu_count() > len(devices):
        level = logging.INFO if _names_devices(settings) else logging.WARNING
        log.log(level, "%s", _describe_unused([device.index for device in devices]))
    return devices


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def require_usable(index: int) -> None:
    if not gpu_count():
        problem = driver_problem() or "this machine has none; use --device cpu"
        raise SettingsError(f"there is no GPU {index}: {problem}")
    if index not in range(gpu_count()):
        raise SettingsError(
            f"there is no GPU {index}: this machine has {gpu_count()}; "
            "choose others with --devices, or use --tp 1"
        )
    capability = torch.cuda.get_device_capability(index)
    card = f"GPU {index} has compute capability {capability[0]}.{capability[1]}"
    if capability < OLDEST_CAPABILITY:
        raise SettingsError(
            f"{card}, and the kernels need 8.0 (RTX 30) or later; "
            "choose another GPU or use --device cpu"
        )
    if not code_for(capability, built_targets()):
        raise SettingsError(
            f"{card}, and this build has code only for {built_targets()}; "
            "install again on this machine, or choose another GPU"
        )


def driver_problem() -> str | None:
    """Where torch sees no GPU though there is a driver: the cause, then the cure."""
    if gpu_count() or not shutil.which("nvidia-smi"):
        return None
    try:
        boards = smi.boards()
    except SettingsError as error:
        return f"{error}; {INSTALL_DRIVER}"
    return "; ".join(why_torch_sees_none(boards)) if boards else None


def warn_of_cpu() -> None:
    if problem := driver_problem():
        log.warning("running on the CPU in float32, since %s", problem)
    else:
        log.warning("no GPU found; running on the CPU in float32")


def _describe_unused(used: list[int]) -> str:
    if len(used) == 1:
        choice, cure = f"GPU {used[0]}", "--tp 2 splits the model over two"
    else:
        choice = f"GPUs {used[0]} and {used[1]}"
        cure = "a model spans two at most, and --devices A,B chooses which"
    return f"using only {choice} of this machine's {gpu_count()}; {cure}"


def _names_devices(settings: Settings) -> bool:
    return settings.device is not None or settings.devices is not None
