"""The package as pip builds it, less the CUDA extension, run from outside the checkout."""

import re
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import httpx

from tests.tiny_models import write_qwen

ROOT = Path(__file__).parents[1]


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    done = subprocess.run([*command, "--no-deps", "--no-index"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_wheel_serves_the_chat_page_and_an_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    pip("wheel", ROOT, "--no-build-isolation", "-C", "cmake.define.CAPYFLASH_CUDA=OFF")
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "capyflash").rglob("*") if path.is_file())
    assert packed == {str(f.relative_to(ROOT)) for f in files if f.suffix not in (".pyc", ".so")}

    # Borrowed as plain folders, whose own .pth files, the editable install's too, are not read.
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip("--python", home / "bin/python", "install", "--ignore-installed", wheel)
    with (packages / "capyflash/server/page.html").open("a") as page:
        page.write("<!-- installed -->")  # to tell it from the checkout's

    command = [home / "bin/capyflash-serve", write_qwen(tmp_path / "qwen"), "--port", "0"]
    command += ["--device", "cpu", "--profile", "auto"]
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
                assert client.get("/").text.endswith("<!-- installed -->")
                messages = [{"role": "user", "content": "Hi"}]
                body = {"messages": messages, "max_tokens": 3, "ignore_eos": True}
                reply = client.post("/v1/chat/completions", json=body).json()
            assert reply["usage"]["completion_tokens"] == 3
        finally:
            server.terminate()
