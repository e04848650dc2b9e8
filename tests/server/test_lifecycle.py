"""Queues, clients that leave, and the server's start and end, on real processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.server.harness import ROOT, real_server, wait_for

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}
ENDLESS = HI | {"ignore_eos": True}


@pytest.fixture(scope="module")
def narrow(byte_model, tmp_path_factory):
    """One lane and a queue of three, with a context that takes minutes to fill."""
    folder = tmp_path_factory.mktemp("narrow")
    config = json.loads((byte_model / "config.json").read_text())
    for file in byte_model.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 65536}))
    flags = [
        "--max-concurrency",
        "1",
        "--max-pending-requests",
        "3",
        "--pending-timeout-ms",
        "2500",
    ]
    flags += ["--keep-alive-ms", "100", "--cors", "--no-thinking", "--default-max-tokens", "60000"]
    with real_server(folder, folder, *flags) as server:
        yield server


def wait_for_load(server, running, waiting):
    def load(metrics):
        return metrics["requests_processing"], metrics["requests_deferred"]

    wait_for(lambda: load(server.metrics()) == (running, waiting))


def descendants(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def test_queued_streams_stay_alive_then_time_out_and_a_full_queue_refuses(narrow):
    with narrow.open_request(CHAT, **ENDLESS), ThreadPoolExecutor() as pool:
        wait_for_load(narrow, 1, 0)
        queued = [pool.submit(narrow.events, path, **HI) for path in (CHAT, RESPONSES, MESSAGES)]
        wait_for_load(narrow, 1, 3)
        full = [narrow.post(path, **HI) for path in (CHAT, MESSAGES)]
        chat, responses, messages = (stream.result() for stream in queued)
        late = [r.status_code for r in pool.map(lambda p: narrow.post(p, **HI), (CHAT, MESSAGES))]
    assert [response.status_code for response in full] == [429, 529]
    assert late == [503, 504]
    assert [chunk["choices"][0]["delta"] for chunk in chat[1:3]] == [{}, {}]
    assert chat[-1]["error"]["code"] == "request_queue_timeout"
    assert [event["type"] for event in responses[1:4]] == ["response.in_progress"] * 3
    assert responses[-1]["response"]["error"]["code"] == "request_queue_timeout"
    assert {event["type"] for event in messages[:-1]} == {"ping"}
    assert messages[-1]["error"]["type"] == "timeout_error"
    wait_for_load(narrow, 0, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_client_that_leaves_frees_its_place(narrow, path, stream):
    failures = narrow.metrics()["requests_failed_total"]
    with narrow.open_request(path, stream=stream, **ENDLESS):
        wait_for_load(narrow, 1, 0)
        with narrow.open_request(path, stream=stream, **ENDLESS):
            wait_for_load(narrow, 1, 1)
        wait_for_load(narrow, 1, 0)
    wait_for_load(narrow, 0, 0)
    metrics = narrow.metrics()
    assert metrics["requests_failed_total"] == failures  # It left; it did not time out.
    assert metrics["tokens_predicted_total"] < 60000


def test_a_client_that_leaves_during_its_prompt_frees_its_place(narrow):
    long = {"prompt": "a" * 60000, "stream": True, "return_progress": True}
    with narrow.open_request("/v1/completions", **long) as connection:
        wait_for(lambda: re.search(rb'"processed":[1-9]', connection.recv(4096)))
    wait_for(lambda: re.search("60000 prompt .* 0 output .* cancelled", narrow.log.read_text()))
    assert narrow.post(CHAT, max_tokens=2, **ENDLESS).json()["usage"]["completion_tokens"] == 2


def test_a_request_beats_the_servers_default_and_cors_lets_pages_in(narrow):
    def prompt(**fields):
        return narrow.post("/apply-template", **HI, **fields).json()["prompt"]

    assert prompt().endswith("</think>\n\n") and prompt(enable_thinking=True).endswith("<think>\n")
    page = {"Origin": "https://page.invalid", "Access-Control-Request-Method": "POST"}
    for response in (
        narrow.http.options(CHAT, headers=page),
        narrow.http.get("/v1/models", headers=page),
    ):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "*")


def test_it_answers_while_loading_and_stops_cleanly_with_requests_open(byte_model, tmp_path):
    (tmp_path / "key").write_text("from-file\n")
    flags = ["--tp", "2", "--api-key-file", tmp_path / "key"]
    with real_server(byte_model, tmp_path, *flags, key="from-file", ready="Listening") as server:
        loading = server.post(CHAT, **HI)
        assert (loading.status_code, loading.json()["error"]["code"]) == (503, "model_loading")
        assert loading.headers["retry-after"] == "2"
        wait_for(lambda: server.http.get("/health").status_code == 200)
        assert httpx.get(f"{server.url}/props", trust_env=False).status_code == 401
        children = descendants(server.process.pid)
        with ThreadPoolExecutor() as pool:
            whole = pool.submit(server.post, CHAT, **ENDLESS)
            streamed = pool.submit(server.events, MESSAGES, **ENDLESS)
            wait_for_load(server, 2, 0)
            server.process.terminate()
            assert whole.result().status_code == 503
            assert streamed.result()[-1]["error"]["type"] == "api_error"
        assert server.process.wait() == 0
    wait_for(lambda: not any(map(is_running, children)))
    stamped = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}  [A-Z]+  .*"
    assert all(re.fullmatch(stamped, line) for line in server.log.read_text().splitlines())


def test_a_dead_rank_ends_the_server_with_code_2(byte_model, tmp_path):
    env = os.environ | {"NINFER_API_KEY": "from-env"}
    with real_server(byte_model, tmp_path, "--tp", "2", env=env) as server:
        assert server.post(CHAT, **HI).status_code == 401
        children = descendants(server.process.pid)
        [rank] = [pid for pid in children if "libtorch" in Path(f"/proc/{pid}/maps").read_text()]
        os.kill(rank, signal.SIGKILL)
        assert server.process.wait() == 2
    wait_for(lambda: not any(map(is_running, children)))


def test_a_port_in_use_stops_the_start(byte_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, "-m", "capyflash", "serve", byte_model, "--port", str(port)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 1
    assert re.fullmatch(f"error: cannot listen on 127.0.0.1:{port}: .*--port\n", result.stderr)
