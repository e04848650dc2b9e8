"""Requests that are refused, and ranks that die."""

import os
import signal
import weakref

import pytest
import torch

from capyflash.errors import EngineError, RequestError, SettingsError
from capyflash.runtime.sampling import Sampling
from tests import tiny_models
from tests.driver import generate, setups, start, submit


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.write_qwen(tmp_path_factory.mktemp("qwen"))


@setups("cpu-tp2", "gpu-mailbox", "gpu-nccl")
def test_a_rank_that_dies_fails_the_reply_and_sends_no_wrong_token(model, setup):
    with start(model, prefix_reuse=False, **setup) as core:
        expected = generate(core, [1, 2, 3], 24).tokens
        reply = submit(core, [1, 2, 3], None)
        assert reply.started.wait(60)
        os.kill(core._ranks._peer._process.pid, signal.SIGKILL)
        assert core.stopped.wait(20) and "rank 1 died" in str(core.failure)
        with pytest.raises(EngineError):
            reply.wait()
        assert reply.tokens[:24] == expected[: len(reply.tokens)]
        with pytest.raises(EngineError):
            submit(core, [1], 1)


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
