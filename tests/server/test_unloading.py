"""A server that gives its memory back, and takes it again."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import real_server, wait_for

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = {"messages": [{"role": "user", "content": "Hi " * 100}], "input": "Hi", "temperature": 0}
ENDLESS = HI | {"ignore_eos": True}


@pytest.fixture(scope="module")
def sleepy(long_model, tmp_path_factory):
    """It has one lane, no patience with a queue, and a copy of the model to itself."""
    folder = tmp_path_factory.mktemp("sleepy")
    model = shutil.copytree(long_model, folder / "model")
    flags = ["--idle-unload-seconds", 1, "--max-concurrency", 1, "--pending-timeout-ms", 1]
    flags += ["--slot-save-path", folder / "slots"]
    env = os.environ | {"NINFER_API_KEY": "from-env"}
    with real_server(model, folder, *flags, key="from-env", env=env) as server:
        yield server


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


def test_unloading_ends_rank_1_and_keeps_the_disk_cache(long_model, tmp_path):
    flags = ["--tp", 2, "--disk-cache-dir", tmp_path / "cache", "--disk-cache-gib", 1]
    with real_server(long_model, tmp_path, *flags) as server:
        with server.open_request(RESPONSES, **ENDLESS):
            server.wait_for_load(1, 0)
            assert code_of(server.post("/unload")) == (409, "engine_busy")
        wait_for(lambda: server.metrics()["requests_total"] == 1)
        props = server.http.get("/props").json()
        before = server.post(CHAT, max_tokens=8, **HI).json()
        for _ in range(2):
            assert server.post("/unload").json()["engine"] == "unloaded"

        assert server.http.get("/health").json() == {"status": "ok", "engine": "unloaded"}
        assert server.http.get("/props").json() == props | {"is_sleeping": True}
        assert server.http.get("/slots").json() == []
        assert code_of(server.post("/slots/0?action=erase")) == (400, "invalid_slot")
        assert len(server.post("/tokenize", content="Hi").json()["tokens"]) == 2
        metrics = server.metrics()
        assert (metrics["model_loaded"], metrics["requests_total"]) == (0, 2)
        assert server.real.rank(1) is None

        with ThreadPoolExecutor() as pool:
            loading = pool.submit(server.post, "/load")
            after = server.post(CHAT, max_tokens=8, **HI).json()
        assert loading.result().json()["engine"] == "loaded"
        assert after["choices"] == before["choices"]
        assert after["timings"]["cache_n"] >= 300
        assert server.http.get("/health").json() == {"status": "ok"}
        assert server.log.read_text().count("ranks joined") == 2


def test_an_idle_server_unloads_though_it_is_polled_and_a_request_wakes_it(sleepy):
    def asleep():
        polled = [sleepy.http.get(path) for path in ("/slots", "/health", "/metrics", "/props")]
        assert [response.status_code for response in polled] == [200] * 4
        return polled[-1].json()["is_sleeping"]

    replies = []
    for _ in range(2):
        wait_for(asleep)
        replies.append(sleepy.post(CHAT, max_tokens=8, **HI).json())
    assert replies[0]["choices"] == replies[1]["choices"] and not replies[1]["timings"]["cache_n"]
    assert sleepy.http.post("/unload", headers={"Authorization": ""}).status_code == 401


def test_a_load_that_fails_can_be_tried_again(sleepy):
    weights, hidden = sleepy.folder / "model" / "model.safetensors", sleepy.folder / "hidden"
    wait_for(lambda: sleepy.post("/unload").status_code == 200)
    weights.rename(hidden)
    for refused in (sleepy.post("/load"), sleepy.post(CHAT, stream=True, **HI)):
        assert code_of(refused) == (503, "service_unavailable")
        assert "cannot load the model" in refused.text
    hidden.rename(weights)
    assert sleepy.post(CHAT, max_tokens=1, **HI).status_code == 200


def test_a_request_that_waits_too_long_for_its_turn_is_refused(sleepy):
    with sleepy.open_request(CHAT, **ENDLESS):
        sleepy.wait_for_load(1, 0)
        assert [sleepy.post(path, **HI).status_code for path in (CHAT, MESSAGES)] == [503, 504]
        chat, responses, messages = (
            sleepy.events(path, **HI)[-1] for path in (CHAT, RESPONSES, MESSAGES)
        )
    assert chat["error"]["code"] == "request_queue_timeout"
    assert responses["response"]["error"]["code"] == "request_queue_timeout"
    assert messages["error"]["type"] == "timeout_error"
