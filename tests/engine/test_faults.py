"""Requests that are refused, and ranks that die or stall. The server's tests have more phases."""

import os
import signal
import socket
import subprocess
import sys
import weakref

import pytest
import torch

from capyflash.comm.mailbox import MailboxGroup
from capyflash.engine.request import Request
from capyflash.errors import EngineError, RequestError, SettingsError
from capyflash.ranks.heartbeat import Heartbeat, Stall
from capyflash.ranks.peer import Peer
from capyflash.runtime.messages import Connect
from capyflash.runtime.sampling import Sampling
from tests import tiny_models
from tests.driver import Recorder, generate, setups, start, submit


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.mark.kills_a_rank
@setups("gpu-peer", "gpu-mailbox", "gpu-nccl")
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_gpu_rank_fails_the_reply_and_sends_no_wrong_token(model, setup, fault):
    with start(model, prefix_reuse=False, stall_timeout_seconds=10, **setup) as core:
        expected = generate(core, [1, 2, 3], 24).tokens
        reply = Recorder()
        hear = reply.token

        def strike_at_the_first(token, logprobs):
            if not reply.tokens:
                os.kill(core.rank_pids[1], fault)
            return hear(token, logprobs)

        reply.token = strike_at_the_first
        core.submit(Request([1, 2, 3], reply))
        with pytest.raises(EngineError):
            reply.wait()
        assert reply.tokens == expected[: len(reply.tokens)]


@pytest.mark.kills_a_rank
@setups("gpu-mailbox")
def test_a_mailbox_that_hangs_in_its_first_graph_gives_way_to_nccl(
    model, setup, monkeypatch, caplog
):
    with start(model, **setup) as core:
        expected = generate(core, [1, 2, 3], 8).tokens
    exchange = MailboxGroup._fused

    def twice_in_a_graph(group, *args):
        if torch.cuda.is_current_stream_capturing():
            exchange(group, *args)  # The other rank never answers the extra exchanges.
        return exchange(group, *args)

    monkeypatch.setattr(MailboxGroup, "_fused", twice_in_a_graph)
    with start(model, stall_timeout_seconds=6, **setup) as core:
        assert core.transport == "nccl" and "first steps failed over the mailbox" in caplog.text
        assert generate(core, [1, 2, 3], 8).tokens == expected


def test_a_rank_that_freezes_fails_a_query_and_stops_the_engine(model):
    with start(model, device="cpu", tp=2, stall_timeout_seconds=1) as core:
        os.kill(core.rank_pids[1], signal.SIGSTOP)
        with pytest.raises(EngineError, match="rank 1 was silent"):
            core.peak_mib()
        core.stopped.wait()
        with pytest.raises(EngineError, match="rank 1 was silent"):
            submit(core, [1], 1)


def test_a_rank_that_dies_as_they_meet_stops_the_start(model, monkeypatch):
    send = Peer.send

    def kill_at_connect(peer, message):
        if isinstance(message, Connect):
            peer.kill()
        else:
            send(peer, message)

    monkeypatch.setattr(Peer, "send", kill_at_connect)
    with pytest.raises(EngineError, match="rank 1 died"):
        start(model, device="cpu", tp=2)


def test_a_rank_too_busy_to_beat_is_alive_until_a_limit_says_otherwise():
    ours, theirs = socket.socketpair()
    spin = "import time; print(flush=True)\nwhile time.process_time() < 30: pass"
    command = [sys.executable, "-c", spin]
    with ours, theirs, subprocess.Popen(command, stdout=subprocess.PIPE) as busy:
        busy.stdout.readline()
        heartbeat = Heartbeat(ours, busy.pid, timeout=1)
        try:
            with heartbeat.limit(1.25):
                assert heartbeat.watch(sentinel=busy.stdout.fileno()) is Stall.HANG
        finally:
            busy.kill()


def test_refused_requests_leave_the_engine_unharmed(model):
    with start(model, device="cpu", max_context=64) as core:
        expected = generate(core, [1, 2, 3], 4).tokens
        for prompt, sampling, reason in (
            ([1] * 70, Sampling(), "70 tokens > 64 maximum"),
            ([], Sampling(), "empty"),
            ([core.token_count], Sampling(), "outside"),
            ([-1], Sampling(), "outside"),
            ([1], Sampling(logit_bias={10**6: 1}), "outside"),
            ([1], Sampling(temperature=float("nan")), "temperature"),
        ):
            with pytest.raises(RequestError, match=reason):
                submit(core, prompt, 4, sampling=sampling)
        assert generate(core, [1, 2, 3], 4).tokens == expected


@pytest.mark.gpu
def test_a_model_that_does_not_fit_or_a_missing_gpu_stops_the_start(model):
    with pytest.raises(SettingsError, match="does not fit cuda:0"):
        start(model, kv_capacity=1 << 30)
    with pytest.raises(SettingsError, match="there is no GPU"):
        start(model, tp=2, devices=(0, torch.cuda.device_count()))


@setups("cpu-tp1", "gpu-tp1")
def test_closing_frees_the_model_though_the_engine_is_still_held(model, setup):
    with start(model, spec="mtp", **setup) as core:
        generate(core, [1, 2, 3], 4)
        assembly = core._ranks.worker.assembly
        held = [weakref.ref(assembly.model.head.weight), weakref.ref(assembly.pools.pages)]
        del assembly
    assert [reference() for reference in held] == [None, None]


@setups("gpu-tp1")
def test_graphs_change_no_token(model, setup):
    sampling, replies = Sampling(temperature=1.0, seed=3), []
    for graphs in (True, False):
        with start(model, spec="mtp", cuda_graph=graphs, cuda_sync="blocking", **setup) as core:
            replies.append(generate(core, list(range(40)), 50, sampling=sampling).tokens)
    assert replies[0] == replies[1]
