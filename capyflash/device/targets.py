"""Which cards a build of the extension runs on."""

import re
from typing import Literal

from capyflash.device.extension import native

OLDEST_CAPABILITY = (8, 0)
"""The kernels need BF16 tensor cores and asynchronous copies, which came with Ampere."""

Code = Literal["binary", "ptx"]


def built_targets() -> str:
    """The extension's CMAKE_CUDA_ARCHITECTURES, such as `86-real 90 120a-real`."""
    return native.TARGETS


def code_for(capability: tuple[int, int], targets: str) -> Code | None:
    """What such a card would run: a binary, PTX that the driver compiles first, or nothing."""
    found: set[Code] = set()
    for number, suffix, kind in re.findall(r"(\d+)([af]?)(?:-(real|virtual))?", targets):
        target = divmod(int(number), 10)
        # A binary suits later cards of its generation, and PTX any later card. The suffixes
        # `a` and `f` narrow both to that one card and to its generation.
        same_generation = target[0] == capability[0] and target <= capability
        narrow = target == capability if suffix == "a" else same_generation
        if kind != "virtual" and narrow:
            found.add("binary")
        if kind != "real" and (narrow if suffix else target <= capability):
            found.add("ptx")
    return min(found, default=None)
