"""Compiles `csrc` for the host, with `overlay` in place of the files that touch the hardware."""

import contextlib
import fcntl
import functools
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DYNAMIC_SHARED = re.compile(r"extern __shared__ __align__\(\d+\) u8 (\w+)\[\];")
FLAGS = (
    "-std=c++20 -O1 -ftree-vectorize -fPIC -fvisibility=hidden -fno-strict-aliasing -w "
    "-ffp-contract=off -fcf-protection=none -fsanitize=alignment -fsanitize-undefined-trap-on-error"
)


def cuda_headers():
    compilers = [shutil.which(os.environ.get("CUDACXX", "nvcc")), "/usr/local/cuda/bin/nvcc"]
    toolkits = [Path(sys.prefix, "cuda-toolkit/nvidia/cu13")]
    toolkits += [Path(nvcc).resolve().parents[1] for nvcc in compilers if nvcc]
    found = (t / "include" for t in toolkits if (t / "include/cuda_fp8.h").exists())
    return next(found, None) or pytest.skip("the emulator needs the CUDA toolkit's headers")


def sources():
    found = {}
    for folder in (ROOT / "csrc", Path(__file__).with_name("overlay")):
        for path in folder.rglob("*"):
            if path.suffix in (".cu", ".cuh", ".h", ".cpp"):
                text = DYNAMIC_SHARED.sub(r"u8* \1 = emulator::dynamic_shared();", path.read_text())
                found[str(path.relative_to(folder))] = text
    return found


def recipe(names):
    pybind11 = pytest.importorskip("pybind11")
    includes = (".", cuda_headers(), pybind11.get_include(), sysconfig.get_path("include"))
    flags = " ".join((FLAGS, os.environ.get("CAPYFLASH_EMULATOR_FLAGS", "")))
    units = [name for name in sorted(names) if name.endswith((".cu", ".cpp"))]
    lines = [
        f"flags = {flags} " + " ".join(f"-I'{folder}'" for folder in includes),
        "rule compile\n  command = c++ $flags -MMD -MF $out.d -x c++ -c $in -o $out",
        "  depfile = $out.d",
        "rule link\n  command = c++ $flags -shared $in -o $out",
        *(f"build {unit}.o: compile {unit}" for unit in units if unit != "binding/module.cpp"),
        "build binding/module.cpp.o: compile binding/module.cpp",
        "  flags = $flags -O0 -fno-sanitize=alignment -DCAPY_TARGETS='\"90\"'",
        "build _C.so: link " + " ".join(f"{unit}.o" for unit in units),
    ]
    return "\n".join(lines) + "\n"


@functools.cache
def extension():
    if platform.machine() != "x86_64":
        pytest.skip("the emulator switches stacks the x86-64 way")
    folder = Path(os.environ.get("CAPYFLASH_EMULATOR_BUILD", ROOT / "build/emulator"))
    files = sources()
    files["build.ninja"] = recipe(files)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name, text in files.items():
            if not (path := folder / name).exists() or path.read_text() != text:
                path.parent.mkdir(exist_ok=True)
                path.write_text(text)
        ninja = shutil.which("ninja", path=f"{sys.prefix}/bin") or "ninja"
        made = subprocess.run([ninja, "-k0"], cwd=folder, capture_output=True, text=True)
        assert made.returncode == 0, made.stdout
        spec = importlib.util.spec_from_file_location("emulated._C", folder / "_C.so")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


if __name__ == "__main__":
    with contextlib.suppress(pytest.skip.Exception):  # The tests will say why.
        extension()
