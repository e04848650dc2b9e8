"""Why torch cannot use the GPUs that the driver has."""

import os

import torch

from capyflash.device import smi

LEAST_DRIVER = 580
"""The first driver for CUDA 13, which torch's wheels and the extension are built with."""
INSTALL_DRIVER = f"install NVIDIA's open driver, {LEAST_DRIVER} or later, and reboot"


def is_too_old(driver: str) -> bool:
    return int(driver.partition(".")[0]) < LEAST_DRIVER


def why_torch_sees_none(boards: list[smi.Board]) -> tuple[str, str]:
    """The cause and its cure, where nvidia-smi lists `boards` and torch finds no GPU."""
    driver = boards[0].driver
    if is_too_old(driver):
        return f"driver {driver} is too old for CUDA 13", INSTALL_DRIVER
    cause = f"driver {driver} sees a GPU, and torch {torch.__version__} sees none"
    if torch.version.cuda is None:
        return cause, "install a build of torch that has CUDA"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return cause, "unset CUDA_VISIBLE_DEVICES"
    return cause, INSTALL_DRIVER
