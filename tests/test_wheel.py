"""The package as pip builds and installs it, less the CUDA extension, outside the checkout."""

import ast
import importlib.metadata
import json
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
TORCH_AND_ITS_CUDA = re.compile("torch$|triton$|nvidia-|cuda-")


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    offline = ("--no-build-isolation", "--no-deps", "--no-index")
    pip("wheel", ROOT, *offline, "--wheel-dir", folder, "-C", "cmake.define.CAPYFLASH_CUDA=OFF")
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_holds_every_file_of_the_package(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "capyflash").rglob("*") if path.is_file())
    assert packed == {str(f.relative_to(ROOT)) for f in files if f.suffix not in (".pyc", ".so")}


def test_every_dependency_has_an_upper_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for line in (*project["project"]["dependencies"], *project["build-system"]["requires"]):
        assert "<" in {specifier.operator for specifier in Requirement(line).specifier}, line


def test_every_library_that_the_package_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {canonicalize_name(Requirement(line).name) for line in project["dependencies"]}
    modules = set()
    for path in (ROOT / "capyflash").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    providers = importlib.metadata.packages_distributions()
    for module in modules - sys.stdlib_module_names - {"capyflash", "_typeshed"}:
        assert declared & {*map(canonicalize_name, providers[module])}, module


def environment_with_torch(home):
    """It links the installed torch, whose download would take minutes, and holds nothing else."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    for found in importlib.metadata.distributions():
        if TORCH_AND_ITS_CUDA.match(found.name):
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(found.locate_file(top))
    return home


@pytest.mark.timeout(600)
def test_two_ranks_serve_on_the_newest_dependencies(wheel, smollm2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    home = environment_with_torch(tmp_path / "venv")
    pip("--python", home / "bin/python", "install", "--no-compile", wheel)

    command = [home / "bin/capyflash-serve", smollm2, "--port", "0", "--device", "cpu"]
    command += ["--tp", "2", "--profile", "auto", "--max-context", "256"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            for line in server.stderr:
                log += line
                if "Serving" in line:
                    break
            assert "Serving" in log, log
            url = re.search(r"http://[\d.:]+", log)[0]
            with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
                assert "<title>" in client.get("/").text
                messages = [{"role": "user", "content": "What is the capital of France?"}]
                body = {"messages": messages, "max_tokens": 8, "temperature": 0}
                schema = {"name": "city", "schema": {"enum": ["Paris", "Lyon"]}}
                as_json = {"response_format": {"type": "json_schema", "json_schema": schema}}
                text, constrained = (
                    client.post("/v1/chat/completions", json=request).json()["choices"][0]
                    for request in (body, body | as_json)
                )
        finally:
            server.terminate()
    assert "Paris" in text["message"]["content"]
    assert json.loads(constrained["message"]["content"]) in schema["schema"]["enum"]
