"""Whether to build the CUDA extension here, for which cards, and with which compilers.

`launch/setup` runs this as a script, and the build backend imports it. Both do so before anything
is installed, so it uses the standard library alone.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

LEAST_DRIVER = 580
LEAST_CAPABILITY = 80
NATIVE_TARGETS = {80: "80-real", 86: "86-real", 89: "89-real", 90: "90-real", 120: "120a-real"}
TEST_TARGETS = ["86-real", "89-real", "120a-real"]

TESTED_NVCC = ("13.0.88", "13.2.86")
FAULTY_NVCC = ("13.2.51", "13.2.78")
"""These are reported to miscompile the extraction of bytes for sm_120, without any error."""
HOST_COMPILERS = {"__clang_major__": range(14, 22), "__GNUC__": range(11, 16)}
"""The versions that have C++20 and that nvcc accepts. Clang comes first, as it defines both."""

_SYSTEM_TOOLKIT = "/usr/local/cuda/bin"
_TRIAL_SOURCE = "#include <cmath>\n#include <cuda_bf16.h>\n__global__ void trial() {}\n"
_FOR_CPU = "or set CAPYFLASH_CUDA=OFF to install for the CPU alone"
_INSTALL_DRIVER = f"install NVIDIA's open driver, {LEAST_DRIVER} or later, and reboot"


class ToolchainError(Exception):
    """One line: the cause, then the cure."""


def say(message: str) -> None:
    print(f"capyflash: {message}", file=sys.stderr)


def cuda_mode(value: str | None = None) -> str:
    """AUTO, ON or OFF: `value` if there is one, or else $CAPYFLASH_CUDA."""
    mode = (value or os.environ.get("CAPYFLASH_CUDA") or "AUTO").upper()
    if mode not in ("AUTO", "ON", "OFF"):
        raise ToolchainError(f"CAPYFLASH_CUDA is {mode!r}; make it AUTO, ON or OFF")
    return mode


def has_gpu() -> bool:
    """A card without a working driver counts, so that it is never passed over in silence."""
    if any(Path("/dev").glob("nvidia[0-9]*")) or _has_nvidia_display():
        return True
    listing = _run(smi, "-L") if (smi := nvidia_smi()) else None
    return bool(listing and (listing.returncode == 0 or "mismatch" in listing.stdout))


def card_targets(check_driver: bool = True) -> list[str]:
    """CMake's names for the code that this machine's usable cards need."""
    if not (smi := nvidia_smi()):
        raise ToolchainError(f"there is a GPU but no nvidia-smi; {_INSTALL_DRIVER}, {_FOR_CPU}")
    answer = _run(smi, "--query-gpu=driver_version,compute_cap,name", "--format=csv,noheader")
    cards = re.findall(r"^((\d+)[\d.]*), (\d+)\.(\d), (.*)$", answer.stdout, re.MULTILINE)
    if not cards:
        complaint = " ".join(answer.stdout.split())
        raise ToolchainError(f"nvidia-smi says: {complaint}; {_INSTALL_DRIVER}, {_FOR_CPU}")
    targets = set()
    for driver, series, major, minor, name in cards:
        if (capability := int(major + minor)) < LEAST_CAPABILITY:
            say(f"{name} has compute capability {major}.{minor}, and will not be used")
        elif check_driver and int(series) < LEAST_DRIVER:
            raise ToolchainError(
                f"driver {driver} is too old for CUDA 13; {_INSTALL_DRIVER}, {_FOR_CPU}"
            )
        else:  # The driver compiles PTX for a card that has no target of its own.
            ptx = "90-virtual" if capability > 90 else "80-virtual"
            targets.add(NATIVE_TARGETS.get(capability, ptx))
    if not targets:
        raise ToolchainError(
            f"no card here has compute capability 8.0; use an RTX 30 card or later, {_FOR_CPU}"
        )
    return sorted(targets)


def host_compiler() -> str:
    """The first C++ compiler that nvcc accepts. Python's headers must be there too."""
    named = [os.environ.get(variable) for variable in ("CUDAHOSTCXX", "CXX")]
    numbered = [f"g++-{version}" for version in reversed(HOST_COMPILERS["__GNUC__"])]
    names = filter(None, [*named, "c++", "g++", *numbered, "clang++"])
    found = [*dict.fromkeys(filter(None, map(shutil.which, names)))]
    if not (compiler := next(filter(_nvcc_accepts, found), None)):
        versions = HOST_COMPILERS["__GNUC__"]
        cause = f"nvcc does not accept {found[0]}" if found else "there is no C++ compiler"
        raise ToolchainError(
            f"{cause}; install g++ {versions[0]} to {versions[-1]}, such as the package g++-14 or "
            f"gcc15-c++, and name it in CXX, {_FOR_CPU}"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise ToolchainError(f"Python's headers are missing; install {package}, {_FOR_CPU}")
    return compiler


def find_system_nvcc() -> str | None:
    path = os.pathsep.join([os.environ.get("PATH", ""), _SYSTEM_TOOLKIT])
    return shutil.which(os.environ.get("CUDACXX") or "nvcc", path=path)


def trusted_system_nvcc(compiler: str) -> str | None:
    """None means that NVIDIA's wheels are needed. An untested nvcc must be named in $CUDACXX."""
    if not (nvcc := find_system_nvcc()):
        objection = "nvcc was not found"
    else:
        objection = _objection(nvcc, compiler, allow_untested=bool(os.environ.get("CUDACXX")))
    if objection:
        say(f"{objection}; using the nvcc in NVIDIA's wheels")
    return None if objection else nvcc


def nvcc_from_wheels(compiler: str, folders: Iterable[str]) -> str:
    """`folders` are where pip may have installed them."""
    candidates = (Path(folder, "nvidia/cu13/bin/nvcc") for folder in folders)
    if not (nvcc := next(filter(Path.exists, candidates), None)):
        raise ToolchainError(
            "there is no usable nvcc; let pip build in isolation, or name one in CUDACXX"
        )
    if objection := _objection(str(nvcc), compiler, allow_untested=True):
        raise ToolchainError(f"{objection}; name another C++ compiler in CXX, {_FOR_CPU}")
    return str(nvcc)


def _objection(nvcc: str, compiler: str, allow_untested: bool) -> str | None:
    match = re.search(r"\bV(\d+\.\d+\.\d+)", _run(nvcc, "--version").stdout)
    version = match[1] if match else "of an unknown version"
    if version in FAULTY_NVCC:
        return f"{nvcc} is {version}, which is reported to miscompile for RTX 50 cards"
    if version not in TESTED_NVCC and not allow_untested:
        return f"{nvcc} is {version}, which capyflash has not been tested with"
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "trial.cu")).write_text(_TRIAL_SOURCE)
        options = ("-std=c++20", "-arch=sm_120a", "-ccbin", compiler, "-o", f"{source}.o")
        trial = _run(nvcc, *options, "-c", str(source))
    if trial.returncode == 0:
        return None
    complaint = re.search(r"(error|fatal).*|\Z", trial.stdout)[0]
    return f"{nvcc} does not work with {compiler} ({complaint})"


def _nvcc_accepts(compiler: str) -> bool:
    macros = _run(compiler, "-dM", "-E", "-x", "c++", os.devnull).stdout
    for macro, versions in HOST_COMPILERS.items():
        if defined := re.search(rf"#define {macro} (\d+)", macros):
            return int(defined[1]) in versions
    return False


def _has_nvidia_display() -> bool:
    """Whether a graphics card of NVIDIA's is on the PCI bus, with or without a driver."""
    return any(
        (device / "vendor").read_text().startswith("0x10de")
        and (device / "class").read_text().startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )


def nvidia_smi() -> str | None:
    """WSL2 keeps it in a folder that services and sudo leave off the PATH."""
    return shutil.which("nvidia-smi") or shutil.which("/usr/lib/wsl/lib/nvidia-smi")


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )


def setup_targets(purpose: str) -> str:
    """What `launch/setup run` or `test` compiles for; empty if it compiles nothing."""
    if cuda_mode() == "OFF":
        return ""
    if chosen := os.environ.get("CUDAARCHS"):
        return chosen
    if purpose == "test":
        targets = [*TEST_TARGETS]
        with suppress(ToolchainError):  # The tests that need a GPU then skip, and say so.
            targets += card_targets()
    elif has_gpu():
        targets = card_targets()
    else:
        targets = [*NATIVE_TARGETS.values()] if cuda_mode() == "ON" else []
    return ";".join(dict.fromkeys(targets))


if __name__ == "__main__":
    try:
        match sys.argv[1:]:
            case ["targets", purpose]:
                print(setup_targets(purpose))
            case ["host-compiler"]:
                print(host_compiler())
            case ["system-nvcc", compiler]:
                print(trusted_system_nvcc(compiler) or "")
            case ["nvcc-from-wheels", compiler, folder]:
                print(nvcc_from_wheels(compiler, [folder]))
            case unknown:
                raise ToolchainError(f"{unknown} is not a question; see launch/setup")
    except ToolchainError as error:
        sys.exit(f"capyflash: {error}")
