"""One server that was started in the worst of places, and one that has no standard streams."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from bench.server import ROOT, importing_from
from capyflash.server.worker_pool import PROCESS_NAME
from capyflash.server.workers import WORKERS
from tests.server.harness import Clients, real_server, wait_for

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "ignore_eos": True}
DESCRIPTORS = 512


@pytest.fixture(scope="module")
def server(long_model, tmp_path_factory):
    """Its start folder shadows the standard library, and its log goes through a pipe to `cat`."""
    folder = tmp_path_factory.mktemp("surroundings")
    start, site = folder / "start", folder / "site"
    for place, modules in (
        (start, ["signal", "queue", "pickle", "typing", "torch", "sitecustomize"]),
        (site, ["httptools", "uvloop"]),
    ):
        place.mkdir()
        for module in modules:
            (place / f"{module}.py").write_text(f"open({str(folder / module)!r} + '.ran', 'w')")
    flags = ["--tp", 2, "--max-concurrency", 2, "--log-stats-interval-ms", 50]
    flags += ["--prefill-chunk", 128, "--slot-save-path", "../slots"]
    flags += ["--disk-cache-dir", "../cache", "--disk-cache-gib", 1]
    shell = f"cd {start}; ulimit -n {DESCRIPTORS}; exec 2> >(exec cat >&2)"
    model, env = os.path.relpath(long_model, start), importing_from(site)
    with real_server(model, folder, *flags, shell=shell, env=env) as server:
        yield server


def pids(server, name):
    return {pid for pid, its_name in server.real.processes().items() if its_name == name}


def test_no_process_imports_from_the_start_folder_or_an_optional_library(server):
    assert server.post(CHAT, **HI).status_code == 200
    assert not list(server.folder.glob("*.ran"))


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
def test_an_offer_to_upgrade_is_declined_and_the_request_answered(server, protocol):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": protocol, "HTTP2-Settings": ""}
    for _ in range(2):  # The second uses the same connection.
        reply = server.http.post(CHAT, json=HI, headers=headers)
        assert (reply.status_code, reply.json()["usage"]["completion_tokens"]) == (200, 2)
    assert "upgrade" not in server.log.read_text().lower()


def test_a_burst_waits_for_its_turn(server):
    with ThreadPoolExecutor(32) as pool:
        replies = pool.map(lambda _: server.post(CHAT, **HI | {"max_tokens": 1}), range(32))
        assert [reply.status_code for reply in replies] == [200] * 32


def test_the_log_shows_how_far_a_prompt_has_been_read_and_its_slot_is_busy(server):
    def progress():
        pattern = r"reading a prompt, ([1-9]\d*) of 20000 tokens \(\d+%\) at \d+ tok/s"
        return set(re.findall(pattern, server.log.read_text()))

    with server.open_request("/v1/completions", prompt=[7] * 20000):
        wait_for(lambda: len(progress()) >= 2)
        busy = [slot for slot in server.http.get("/slots").json() if slot["is_processing"]]
    assert [slot["n_prompt_tokens"] for slot in busy] == [20000]
    server.wait_for_load(0, 0)


def test_silent_connections_give_way_with_one_warning(server):
    """They never speak, or stop in the headers, or stop in the body."""
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{".encode()
    with ExitStack() as stack:
        for index in range(DESCRIPTORS + 6):
            silent = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            silent.sendall(head[: (0, 9, None)[index % 3]])
        assert httpx.post(server.url + CHAT, json=HI, timeout=99, trust_env=False).is_success
    log = server.log.read_text()
    assert log.count("connections are open") == 1
    assert "Traceback" not in log and "cannot accept" not in log


def test_it_serves_while_nobody_reads_its_log(server):
    [reader] = pids(server, "cat")
    os.kill(reader, signal.SIGSTOP)
    try:
        pipe = os.open(f"/proc/{server.process.pid}/fd/2", os.O_WRONLY | os.O_NONBLOCK)
        with suppress(BlockingIOError), open(pipe, "wb", buffering=0):
            while os.write(pipe, b"\n" * 4096):
                pass
        replies = [server.post(CHAT, **HI) for _ in range(3)]
        assert server.http.get("/health").status_code == 200
    finally:
        os.kill(reader, signal.SIGCONT)
    for reply in replies:
        server.real.wait_for_log(f"{reply.headers['x-request-id']} .* 2 output tokens")


def test_deleting_its_folders_does_no_harm(server):
    for name in ("start", "slots", "cache"):
        shutil.rmtree(server.folder / name)
    lost = pids(server, PROCESS_NAME)
    assert len(lost) == WORKERS
    for pid in lost:
        os.kill(pid, signal.SIGKILL)
    chat = HI | {"messages": [{"role": "user", "content": "Hello " * 30}]}
    slot = server.post(CHAT, **chat).json()["id_slot"]
    assert server.post(f"/slots/{slot}?action=save", filename="chat").status_code == 200
    assert (server.folder / "slots" / "chat").exists()

    assert server.post("/unload").status_code == 200
    assert server.post(CHAT, **chat).json()["timings"]["cache_n"] >= 180
    assert server.http.get("/health").json() == {"status": "ok", "worker_crashes": WORKERS}


def test_it_serves_with_its_standard_streams_closed(byte_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "capyflash", "serve", byte_model, "--device", "cpu"]
    command += ["--port", str(port), "--request-log-jsonl", tmp_path / "requests"]
    closing_shell = ["bash", "-c", 'exec "$@" <&- >&- 2>&-', "bash"]
    client = Clients(port)

    def serving():
        assert process.poll() is None
        with suppress(httpx.ConnectError):
            return client.http.get("/health").status_code == 200

    with subprocess.Popen([*closing_shell, *command], cwd=ROOT) as process:
        try:
            wait_for(serving)
            assert client.post(CHAT, **HI).status_code == 200
        finally:
            process.terminate()
    assert process.returncode == 0
    [record] = (tmp_path / "requests").read_text().splitlines()  # No log line has strayed here.
    assert json.loads(record)["status"] == 200
