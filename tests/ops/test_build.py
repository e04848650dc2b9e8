"""What the compiler made of the kernels. This needs the extension but no GPU."""

import importlib.metadata
import importlib.util
import re
import shutil
import subprocess

import pytest

from capyflash.device.targets import built_targets

GEMM_OF_32_TOKENS = re.compile(r"gemm_kernel.*BlockILi\dELi4E")


def cuobjdump():
    try:
        files = importlib.metadata.files("nvidia-cuda-cuobjdump")
    except importlib.metadata.PackageNotFoundError:
        return shutil.which("cuobjdump") or pytest.skip("no cuobjdump")
    return next(file.locate() for file in files if file.name == "cuobjdump")


@pytest.mark.parametrize("target", ["sm_86", "sm_89", "sm_90", "sm_120a"])
def test_no_decode_kernel_spills(target):
    extension = importlib.util.find_spec("capyflash._C") or pytest.skip("no extension is built")
    if not re.search(rf"\b{target[3:]}(-real| |$)", built_targets()):
        pytest.skip(f"this build has no binary for {target}")
    command = [cuobjdump(), "--dump-resource-usage", extension.origin]
    sections = subprocess.check_output(command, text=True).split("arch = ")
    usage = "".join(section for section in sections if section.split()[0] == target)
    stacks = dict(re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", usage))
    assert any("gemm_kernel" in name for name in stacks), f"nothing was built for {target}"
    # On Hopper a few words, met once a stage, buy room for another block.
    allowed = {name: 32 for name in stacks if target == "sm_90" and GEMM_OF_32_TOKENS.search(name)}
    spilling = [name for name, stack in stacks.items() if int(stack) > allowed.get(name, 0)]
    assert not [name for name in spilling if "attend_prefill_kernel" not in name]
