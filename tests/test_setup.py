"""`launch/setup` and the build backend, on machines that are made of stand-in programs."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[1] / "launch"
SHELL_TOOLS = "awk bash cat cut df dirname find flock grep mkdir readlink rm sha256sum sort"
RTX_3090, RTX_5090 = "580.95.05, 8.6, RTX 3090", "580.95.05, 12.0, RTX 5090"
# It stands in for pip alone, and installs only nvcc.
PYTHON = f"""
[ "$1" = -m ] || exec {sys.executable} "$@"
echo "$* archs=$CUDAARCHS nvcc=$CUDACXX host=$CUDAHOSTCXX" >>pip.log
case "$*" in *nvcc.txt*) {shutil.which("cp")} -r wheels .venv/cuda-toolkit ;; esac
"""


def nvcc(version, fault=""):
    compiles = f"echo '{fault}'; exit 1" if fault else ":"
    return f'if [ "$1" = --version ]; then echo "release, V{version}"; else {compiles}; fi'


def gcc(version):
    return f"echo '#define __GNUC__ {version}'"


def smi(*cards):
    return "\n".join(f"echo '{card}'" for card in cards)


class Machine:
    def __init__(self, root):
        self.root, self.bin = root, root / "bin"
        shutil.copytree(LAUNCH, root / "launch")
        for folder in ("bin", "capyflash", "csrc"):
            (root / folder).mkdir()
        (root / "pyproject.toml").touch()
        for tool in SHELL_TOOLS.split():
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.script(".venv/bin/python", PYTHON)
        self.script(".venv/bin/pip", "")
        self.script("wheels/nvidia/cu13/bin/nvcc", nvcc("13.2.86"))
        usual = {"nvidia-smi": smi(RTX_5090), "c++": gcc(13), "nvcc": nvcc("13.0.88")}
        self.has(usual | {"df": "echo; echo disk 1MB 1MB 50000MB"})

    def script(self, name, text):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)

    def has(self, programs):
        for name, text in programs.items():
            self.script(f"bin/{name}", text)

    def set_up(self, purpose="run", **variables):
        """The last line of its output, and what it asked of pip."""
        (log := self.root / "pip.log").write_text("")
        command = [self.root / "launch/setup", purpose]
        environment = {"PATH": str(self.bin), **variables}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert not done.stdout
        return done.returncode and done.stderr.splitlines()[-1], log.read_text()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_it_compiles_for_the_cards_present_and_again_only_for_a_new_one(machine):
    def compiled(*cards, purpose="run", **variables):
        machine.has({"nvidia-smi": smi(*cards)})
        error, pip = machine.set_up(purpose, **variables)
        assert not error
        return pip and pip.splitlines()[-1].split("archs=")[1].split()[0]

    assert compiled(RTX_5090, RTX_5090, "580.95.05, 6.1, GTX 1080") == "120a-real"
    assert compiled(RTX_5090, RTX_3090) == "120a-real;86-real"
    assert not compiled(RTX_3090)
    assert compiled("590.1, 10.0, B200") == "90-virtual"
    assert compiled(RTX_3090, purpose="test") == "86-real;89-real;120a-real"
    assert compiled("580.95.05, 9.0, H100", purpose="test") == "86-real;89-real;120a-real;90-real"
    assert compiled(RTX_3090, CUDAARCHS="86-real") == "86-real"


@pytest.mark.parametrize(
    ("programs", "cause"),
    [
        ({"nvidia-smi": smi("570.86, 12.0, RTX 5090")}, "driver 570.86 is too old"),
        ({"nvidia-smi": smi("580.95.05, 7.5, RTX 2080")}, "use an RTX 30 card or later"),
        ({"nvidia-smi": "echo Driver/library version mismatch; exit 18"}, "mismatch; install"),
        ({"c++": gcc(16)}, "nvcc does not accept"),
        ({"df": "echo; echo disk 1MB 1MB 3000MB"}, "which has 3000 MB free"),
    ],
)
def test_what_cannot_work_is_said_before_anything_is_installed(machine, programs, cause):
    machine.has(programs)
    error, pip = machine.set_up()
    assert error.startswith("capyflash: ") and cause in error and not pip


def test_an_old_card_can_be_passed_over_for_the_cpu(machine):
    machine.has({"nvidia-smi": smi("470.1, 6.1, GTX 1080")})
    error, pip = machine.set_up(CAPYFLASH_CUDA="OFF")
    assert not error and "CAPYFLASH_CUDA=OFF" in pip
    machine.script(".venv/bin/capyflash", 'echo "$@"')
    command = [machine.root / "launch/run", "--device", "cpu"]
    assert subprocess.check_output(command, env={"PATH": machine.bin}) == b"--device cpu\n"


@pytest.mark.parametrize(
    ("system", "named", "from_wheels"),
    [
        (nvcc("13.0.88"), False, False),
        (nvcc("13.0.88", fault="error: exception specification is incompatible"), False, True),
        (nvcc("13.2.78"), False, True),
        (nvcc("13.2.51"), True, True),
        (nvcc("12.9.86"), False, True),
        (nvcc("12.9.86"), True, False),
    ],
    ids=["tested", "broken", "faulty", "faulty and named", "untested", "untested and named"],
)
def test_compilers_that_are_known_to_work_are_chosen(machine, system, named, from_wheels):
    machine.has({"nvcc": system, "c++": gcc(16), "g++-14": gcc(14)})
    error, pip = machine.set_up(**({"CUDACXX": "nvcc"} if named else {}))
    first, *_, last = pip.splitlines()
    folder = machine.root / ".venv/cuda-toolkit/nvidia/cu13/bin" if from_wheels else machine.bin
    assert not error and last.endswith(f"nvcc={folder}/nvcc host={machine.bin}/g++-14")
    assert ("nvcc.txt" in first) == from_wheels


@pytest.fixture
def backend(machine, monkeypatch):
    """Its `build_wheel` returns what scikit-build-core would have been asked for."""
    monkeypatch.setattr(os, "environ", {"PATH": str(machine.bin)})
    monkeypatch.syspath_prepend(LAUNCH)
    backend = importlib.import_module("build_backend")
    monkeypatch.setattr(backend.toolchain, "_SYSTEM_TOOLKIT", "")
    monkeypatch.setattr(backend.build, "get_requires_for_build_wheel", lambda config: [])
    monkeypatch.setattr(backend.build, "build_wheel", lambda folder, config, metadata: config)
    (machine.bin / "nvcc").unlink()
    return backend


def test_pip_fetches_an_nvcc_for_a_machine_with_a_gpu(machine, backend, monkeypatch):
    (requirement,) = backend.get_requires_for_build_wheel()
    assert requirement.startswith("cuda-toolkit[nvcc")
    monkeypatch.syspath_prepend(machine.root / "wheels")
    assert backend.build_wheel("dist") == {"cmake.define.CAPYFLASH_CUDA": "ON"}
    assert os.environ["CUDACXX"] == str(machine.root / "wheels/nvidia/cu13/bin/nvcc")


def test_pip_leaves_the_extension_out_only_without_a_gpu(machine, backend, monkeypatch):
    (machine.bin / "c++").unlink()
    with pytest.raises(SystemExit, match="there is no C"):
        backend.get_requires_for_build_wheel()
    monkeypatch.setattr(backend.toolchain, "has_gpu", lambda: False)
    assert backend.get_requires_for_build_wheel() == []
    assert backend.build_wheel("dist")["wheel.cmake"] == "false"
