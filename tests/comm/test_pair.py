"""How an engine's two GPU ranks choose a route, and how they part."""

import os

import pytest
import torch

from capyflash.comm.mailbox import MailboxGroup
from capyflash.comm.routes import PeerMemory
from capyflash.device.extension import native
from capyflash.ranks.spawn import Child
from tests import tiny_models
from tests.driver import GPU_SETUPS, generate, start, transport_of

pytestmark = pytest.mark.gpu
PROMPT = [token % 97 for token in range(600)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    if transport_of(GPU_SETUPS["gpu-peer"]) != "peer-access":
        pytest.skip("these cards have no peer access")
    return tiny_models.write_qwen(tmp_path_factory.mktemp("qwen"))


def answer(model, setup="gpu-peer", **settings):
    """The transport, and the log-probabilities of a few tokens."""
    with start(model, **GPU_SETUPS[setup], **settings) as core:
        return core.transport, generate(core, PROMPT, 3, top_logprobs=5).logprobs


def test_both_routes_give_the_same_bits_and_rank_1_leaves_by_itself(model, monkeypatch):
    ended = []
    kill = Child.kill
    monkeypatch.setattr(Child, "kill", lambda child: ended.append(child) or kill(child))
    monkeypatch.setattr("capyflash.ranks.peer._LEAVING_SECONDS", 60)
    direct, through_host = answer(model), answer(model, "gpu-mailbox")
    assert (direct[0], through_host[0]) == ("peer-access", "mailbox")
    assert direct[1] == through_host[1]
    assert {child.exitcode for child in ended} == {0}


def test_writes_that_never_reach_the_other_card_give_way_to_the_host(model, monkeypatch, caplog):
    """That is how peer access fails behind an IOMMU, though the driver grants it."""
    expected, map_memory = answer(model, "gpu-mailbox"), PeerMemory._map
    mapped = []

    def astray_the_second_time(route, descriptor, size):
        if mapped:
            descriptor = native.create_shareable(size=size)
        mapped.append(descriptor)
        return map_memory(route, descriptor, size)

    monkeypatch.setattr(PeerMemory, "_map", astray_the_second_time)
    assert answer(model) == expected
    assert "peer access does not work here" in caplog.text
    os.close(mapped[1])


@pytest.mark.kills_a_rank
def test_peer_access_that_hangs_in_a_graph_gives_way_to_the_host(model, monkeypatch, caplog):
    expected, exchange = answer(model, "gpu-mailbox"), MailboxGroup._fused

    def twice_in_a_graph(group, *args):
        if group.transport == "peer-access" and torch.cuda.is_current_stream_capturing():
            exchange(group, *args)  # The other rank never answers the extra exchanges.
        return exchange(group, *args)

    monkeypatch.setattr(MailboxGroup, "_fused", twice_in_a_graph)
    assert answer(model, stall_timeout_seconds=6) == expected
    assert "first steps failed over peer access" in caplog.text
