"""Queues, clients that leave, and the server's start and end, on real processes."""

import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import httpx
import pytest

from bench.server import ROOT, events
from tests.server.harness import real_server, running_first, wait_for

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}
ENDLESS = HI | {"ignore_eos": True}


@pytest.fixture(scope="module")
def narrow(long_model, tmp_path_factory):
    """One running reply and a queue of three."""
    flags = ["--max-concurrency", "1", "--max-pending-requests", "3", "--keep-alive-ms", "100"]
    flags += ["--cors", "--no-thinking", "--default-max-tokens", "60000"]
    with real_server(long_model, tmp_path_factory.mktemp("narrow"), *flags) as server:
        yield server


def test_queued_streams_stay_alive_and_a_full_queue_refuses(narrow):
    with narrow.open_request(CHAT, **ENDLESS), ExitStack() as stack:
        narrow.wait_for_load(1, 0)
        queued = [
            stack.enter_context(narrow.real.ask(path, HI | {"stream": True}))
            for path in (CHAT, RESPONSES, MESSAGES)
        ]
        narrow.wait_for_load(1, 3)
        full = [narrow.post(path, **HI) for path in (CHAT, MESSAGES)]
        chat, responses, messages = (list(islice(events(stream), 4)) for stream in queued)
    assert [response.status_code for response in full] == [429, 529]
    assert [chunk["choices"][0]["delta"] for chunk in chat[1:]] == [{}] * 3
    assert [event["type"] for event in responses[1:]] == ["response.in_progress"] * 3
    assert [event["type"] for event in messages] == ["ping"] * 4
    narrow.wait_for_load(0, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_client_that_leaves_frees_its_place(narrow, path, stream):
    failures = narrow.metrics()["requests_failed_total"]
    with narrow.open_request(path, stream=stream, **ENDLESS):
        narrow.wait_for_load(1, 0)
        with narrow.open_request(path, stream=stream, **ENDLESS):
            narrow.wait_for_load(1, 1)
        narrow.wait_for_load(1, 0)
    narrow.wait_for_load(0, 0)
    metrics = narrow.metrics()
    assert metrics["requests_failed_total"] == failures  # It left; it did not time out.
    assert metrics["tokens_predicted_total"] < 60000


def test_a_client_that_leaves_during_its_prompt_frees_its_place_and_keeps_its_work(narrow):
    def first_progress():
        long = {"prompt": "a" * 60000, "stream": True, "return_progress": True}
        with narrow.real.ask("/v1/completions", long) as stream:
            reports = (event.get("prompt_progress", {}) for event in events(stream))
            return next(report for report in reports if report.get("processed"))

    done = first_progress()["processed"]
    wait_for(lambda: re.search("60000 prompt .* 0 output .* cancelled", narrow.log.read_text()))
    assert first_progress()["cache"] >= done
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


def running_or_ended(server):
    """The sum, since a client that never reads is dropped at a time that no test can foresee."""
    metrics = server.metrics()
    return metrics["requests_processing"] + metrics["requests_total"]


def test_it_answers_while_loading_and_stops_cleanly_with_requests_open(long_model, tmp_path):
    gate = tmp_path / "gate"
    children_wait = f"""
        import os, sys, time
        while "capyflash-rank1" in sys.orig_argv and not os.path.exists({str(gate)!r}):
            time.sleep(0.02)
    """
    (tmp_path / "key").write_text("from-file\n")
    flags = ["--tp", "2", "--no-thinking", "--api-key-file", tmp_path / "key"]
    env = running_first(children_wait, tmp_path)
    options = {"key": "from-file", "ready": "Listening", "env": env}
    with real_server(long_model, tmp_path, *flags, **options) as server:
        loading = server.post(CHAT, **HI)
        assert (loading.status_code, loading.json()["error"]["code"]) == (503, "model_loading")
        assert loading.headers["retry-after"] == "2"
        gate.touch()
        wait_for(lambda: server.http.get("/health").status_code == 200)
        assert httpx.get(f"{server.url}/props", trust_env=False).status_code == 401

        before = running_or_ended(server)
        wordy = ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 20}
        with server.open_request(CHAT, tiny_window=True, **wordy), ThreadPoolExecutor() as pool:
            server.wait_for_load(1, 0)
            # Meanwhile the client that never reads is sent more than all the buffers hold.
            other = server.post(CHAT, max_tokens=128, **ENDLESS).json()
            assert other["usage"]["completion_tokens"] == 128
            whole = pool.submit(server.post, CHAT, **ENDLESS)
            streamed = pool.submit(server.events, MESSAGES, **ENDLESS)
            wait_for(lambda: running_or_ended(server) == before + 4)
            os.killpg(server.process.pid, signal.SIGTERM)
            assert whole.result().status_code == 503
            assert streamed.result()[-1]["error"]["type"] == "api_error"
            assert server.process.wait() == 0
        wait_for(lambda: not server.real.processes())
    stamped = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}  (INFO|WARNING)  .*"
    assert all(re.fullmatch(stamped, line) for line in server.log.read_text().splitlines())


def test_a_port_in_use_stops_the_start(byte_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, "-m", "capyflash", "serve", byte_model, "--port", str(port)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 1
    assert re.fullmatch(f"error: cannot listen on 127.0.0.1:{port}: .*--port\n", result.stderr)
