"""scikit-build-core, with the decisions of `toolchain` made first. pip calls these functions.

The extension is built if the machine has a GPU or an nvcc, and then any obstacle is an error.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import toolchain
from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist  # noqa: F401

Config = dict[str, Any] | None

_MODE = "cmake.define.CAPYFLASH_CUDA"
_TARGETS = "cmake.define.CMAKE_CUDA_ARCHITECTURES"


def get_requires_for_build_wheel(config_settings: Config = None) -> list[str]:
    config = _configured(config_settings)
    return [*build.get_requires_for_build_wheel(config), *_nvcc_requirements(config)]


def get_requires_for_build_editable(config_settings: Config = None) -> list[str]:
    config = _configured(config_settings)
    return [*build.get_requires_for_build_editable(config), *_nvcc_requirements(config)]


def prepare_metadata_for_build_wheel(folder: str, config_settings: Config = None) -> str:
    return build.prepare_metadata_for_build_wheel(folder, _configured(config_settings))


def prepare_metadata_for_build_editable(folder: str, config_settings: Config = None) -> str:
    return build.prepare_metadata_for_build_editable(folder, _configured(config_settings))


def build_wheel(
    folder: str, config_settings: Config = None, metadata_directory: str | None = None
) -> str:
    _choose_compilers(config := _configured(config_settings))
    return build.build_wheel(folder, config, metadata_directory)


def build_editable(
    folder: str, config_settings: Config = None, metadata_directory: str | None = None
) -> str:
    _choose_compilers(config := _configured(config_settings))
    return build.build_editable(folder, config, metadata_directory)


def _configured(config_settings: Config) -> dict[str, Any]:
    """Without the extension CMake is not run, so a CPU-only install needs no compiler at all."""
    config = dict(config_settings or {})
    with _in_one_line():
        mode = toolchain.cuda_mode(config.get(_MODE))
        if mode == "AUTO" and toolchain.has_gpu():
            if toolchain.nvidia_smi():  # `docker build` sees the cards but not their driver.
                # Whoever names an nvcc may be building with CUDA 12, for an older driver.
                toolchain.card_targets(check_driver=not os.environ.get("CUDACXX"))
        elif mode == "OFF" or (mode == "AUTO" and not toolchain.find_system_nvcc()):
            return config | {_MODE: "OFF", "wheel.cmake": "false"}
    if targets := os.environ.get("CUDAARCHS"):
        config.setdefault(_TARGETS, targets)
    return config | {_MODE: "ON"}


def _nvcc_requirements(config: dict[str, Any]) -> list[str]:
    with _in_one_line():
        if config[_MODE] == "OFF" or toolchain.trusted_system_nvcc(toolchain.host_compiler()):
            return []
    lines = Path(__file__).with_name("requirements").joinpath("nvcc.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def _choose_compilers(config: dict[str, Any]) -> None:
    if config[_MODE] == "OFF":
        toolchain.say("building without the CUDA extension")
        return
    with _in_one_line():
        compiler = toolchain.host_compiler()
        nvcc = toolchain.trusted_system_nvcc(compiler)
        nvcc = nvcc or toolchain.nvcc_from_wheels(compiler, sys.path)
    os.environ.update(CXX=compiler, CUDAHOSTCXX=compiler, CUDACXX=nvcc)


@contextmanager
def _in_one_line() -> Iterator[None]:
    try:
        yield
    except toolchain.ToolchainError as error:
        sys.exit(f"capyflash: {error}")
