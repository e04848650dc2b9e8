"""Request workers that die, and the memory that queued requests may hold."""

import asyncio
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest

from capyflash.server import body, connections, workers
from capyflash.server.body import Body
from capyflash.server.failures import Failure
from capyflash.server.memory_budget import MemoryBudget
from tests.frontend.loading import load_frontend
from tests.frontend.media_files import TEMPLATE, data_uri, image_file, noise
from tests.server import worker_jobs
from tests.server.harness import scripted_server, wait_for

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
PICTURE_BYTES = 3 * 256 * 256


@pytest.fixture(scope="module")
def server(byte_model):
    """Its budget holds two pictures. A message that is a number makes a prompt of that length."""
    padding = "{{ 'x' * messages[0].content | string | int(0) }}"
    frontend = load_frontend(byte_model, padding + TEMPLATE, vision=True)
    with (
        mock.patch.object(workers, "SMALL_RESULTS_BUDGET", int(2.5 * PICTURE_BYTES)),
        scripted_server(frontend, max_request_mib=1) as server,
    ):
        yield server


def worker_pids(server):
    """Waits until all are ready. The last gets the next request."""
    wait_for(lambda: len(server.workers.pool._idle) == workers.WORKERS)
    return [worker.process.pid for worker in server.workers.pool._idle]


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


def test_a_request_that_exhausts_its_worker_is_refused_and_is_no_fault_of_ours(server):
    huge = server.post(CHAT, messages=[{"role": "user", "content": str(3 * 2**30)}])
    assert code_of(huge) == (400, "invalid_prompt")
    chain = "".join(f"a{i}: a{i + 1}\n" for i in range(15000))
    too_deep = {"grammar": f'start: a0\n{chain}a15000: "a"'}
    crashed = server.post(CHAT, messages=HI, structured_outputs=too_deep)
    # The worker dies of its stack, unless a slow machine meets the time limit first.
    assert code_of(crashed) in [(400, "request_too_complex"), (400, "grammar_too_large")]
    assert server.post(CHAT, messages=HI).status_code == 200
    assert server.http.get("/health").json() == {"status": "ok"}


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGSTOP])
def test_a_worker_that_is_lost_while_idle_costs_no_request(server, number):
    crashes = server.workers.pool.crashes
    os.kill(worker_pids(server)[-1], number)
    assert server.post(CHAT, messages=HI).status_code == 200
    wait_for(lambda: server.http.get("/health").json().get("worker_crashes") == crashes + 1)


def test_a_crash_is_tried_again_and_a_second_is_our_fault(server, tmp_path):
    def run(crashes):
        job = server.workers.run(worker_jobs.crash_until, Body([b"{}"], 2), tmp_path, crashes)
        return asyncio.run(job)

    assert run(crashes=1) == "survived"
    with pytest.raises(Exception, match="2 workers died") as caught:
        run(crashes=3)
    assert Failure.of(caught.value).status == 500


def test_workers_that_cannot_start_are_a_503_until_they_can(server, monkeypatch):
    pids = worker_pids(server)
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", "/bin/false")
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        assert code_of(server.post(CHAT, messages=HI)) == (503, "service_unavailable")
        health = server.http.get("/health")
        assert health.status_code == 503 and "worker cannot start" in health.json()["error"]
    wait_for(lambda: server.http.get("/health").status_code == 200)
    assert server.post(CHAT, messages=HI).status_code == 200


def test_queued_pictures_keep_to_the_budget_and_all_are_answered(server, monkeypatch):
    def picture(seed):
        part = {"type": "image_url", "image_url": data_uri(image_file(noise(256, 256, seed=seed)))}
        return [{"role": "user", "content": [part]}]

    def answer_one():
        wait_for(lambda: queued)
        answer(queued.pop(0))

    queued, answer = [], server.core.submit
    monkeypatch.setattr(server.core, "submit", queued.append)
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(server.post, CHAT, messages=picture(seed)) for seed in range(5)]
        wait_for(lambda: (len(queued), server.workers.waiting) == (2, 3))
        with server.open_request(CHAT, messages=picture(5)):
            wait_for(lambda: server.workers.waiting == 4)
        wait_for(lambda: server.workers.waiting == 3)  # The client that left has lost its place.
        assert server.post("/tokenize", content="Hi").status_code == 200
        with mock.patch.object(server.workers, "_pending_timeout_ms", 1):
            late = server.post(CHAT, messages=picture(6))
        assert code_of(late) == (503, "request_queue_timeout")
        for _ in replies:
            assert len(queued) <= 2
            answer_one()
        assert [reply.result().status_code for reply in replies] == [200] * 5
    heard = {request.pictures[0].pixels for request in server.core.requests[-5:]}
    assert heard == {noise(256, 256, seed=seed).tobytes() for seed in range(5)}


def test_bodies_keep_to_their_budget_and_small_ones_are_always_taken(server, monkeypatch):
    def status(size):
        return server.post("/tokenize", content="Hi", padding="x" * size).status_code

    monkeypatch.setattr(body, "_LEAST_BUDGET_BYTES", 0)  # Twice --max-request-mib remains.
    monkeypatch.setattr(body, "_EXTRA_FOR_MEDIUM_BYTES", 0)
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1048576\r\n\r\n"
    with ExitStack() as stack:
        for _ in range(2):
            upload = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            upload.sendall(head + b" " * (2**20 - 1))
        wait_for(lambda: server.app.state.service.receiver._held == 2**21 - 2)
        assert (status(70_000), status(60_000)) == (429, 200)
    wait_for(lambda: status(70_000) == 200)


def test_a_budget_serves_in_order_and_lets_an_oversized_request_run_alone():
    async def scenario():
        budget, served = MemoryBudget(10), []

        async def take(size):
            await budget.reserve(size)
            served.append(size)

        assert budget.try_reserve(6)
        cancelled, *_ = tasks = [asyncio.create_task(take(size)) for size in (7, 4, 50, 1)]
        await asyncio.sleep(0.01)
        assert not served and not budget.try_reserve(1)
        cancelled.cancel()
        for released, expected in ((0, [4]), (6, [4]), (4, [4, 50]), (50, [4, 50, 1])):
            budget.release(released)
            await asyncio.sleep(0.01)
            assert served == expected
        assert all(task.done() for task in tasks) and not budget.try_reserve(10)

    asyncio.run(scenario())


def test_a_connection_without_a_request_is_closed_at_the_deadline(server, monkeypatch):
    """The clients never speak, stop in the headers, or go on with a body that was refused."""
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.3)
    refused = b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n"
    with ExitStack() as stack:
        clients = [socket.create_connection(("127.0.0.1", server.port), 60) for _ in range(4)]
        _, in_headers, in_body, uploading = map(stack.enter_context, clients)
        uploading.sendall(refused.replace(b"/nowhere", b"/tokenize"))
        in_headers.sendall(refused[:20])
        in_body.sendall(refused)
        assert in_body.recv(4096).startswith(b"HTTP/1.1 404")
        in_body.sendall(b"x")
        for client in clients[:3]:
            while client.recv(4096):
                pass
        uploading.sendall(b'{"content": "Hi"}'.ljust(99))  # A body may take longer.
        assert uploading.recv(4096).startswith(b"HTTP/1.1 200")
