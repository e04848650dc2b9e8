"""The mailbox between two real processes, on each of its routes."""

import gc
import multiprocessing
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from capyflash.comm.connect import open_mailbox
from capyflash.comm.mailbox import MailboxGroup
from capyflash.comm.routes import HostMemory
from capyflash.device.devices import Device
from capyflash.device.extension import kernels
from capyflash.device.host_memory import shared_file
from capyflash.errors import EngineError
from capyflash.ops.norm import Norm, add_norm
from capyflash.ranks import peer

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]
routes = pytest.mark.parametrize("transport", ["mailbox", "peer-access"])
# The emulator is slow, and only a wide share travels in several pieces.
WIDTH, CHUNK, MANY = (5120, 2048, 2000) if torch.cuda.is_available() else (72, 600, 2)
KEY_SHAPES = [(2, 64), (2, 3, 2, 32), (2, 1200 * 64), (2, 5, 64)]
CARDS = (0, 1 if torch.cuda.device_count() > 1 else 0)


@contextmanager
def rank_of_pair(rank, transport, path, folder):
    with (
        Device(torch.device("cuda", CARDS[rank]), 2, "auto").bound(),
        closing(open_mailbox(transport, path, folder, rank, WIDTH, CHUNK, 60)) as group,
    ):
        yield group


def second_rank(first, script, *meeting):
    first.send("started")
    with rank_of_pair(1, *meeting) as group:
        first.send(script(group, 1))
        first.recv()


@contextmanager
def pair(transport, folder, script):
    """Rank 0's group, while another process plays `script` as rank 1."""
    ours, theirs = multiprocessing.Pipe()
    with shared_file() as path:
        other = peer.spawn(second_rank, theirs, script, transport, path, folder)
        theirs.close()
        try:
            ours.recv()
            with rank_of_pair(0, transport, path, folder) as group:
                yield group, other, ours.recv
            if other.is_alive():
                ours.send("leave")
                other.join(30)
        finally:
            other.kill()
            other.join()


def wrong_values(group, rank):
    """Both ranks know both shares. A tuple of sizes is sums that are under way at once."""
    rng = torch.Generator().manual_seed(0)
    norm = Norm(torch.rand(WIDTH, generator=rng).cuda(), 1e-6)
    halves = (CHUNK // 2 - 7, CHUNK // 2 + 7)
    turns = [(1,), (8,), (256,), (CHUNK,), (33,), (257, 3), halves, (1,), (130,), halves, (2, 2)]
    wrong = []
    for turn, sizes in enumerate(turns):
        scale = 10.0 ** (turn % 9 - 4)
        shares = [scale * torch.randn(2, 1, size, WIDTH, generator=rng) for size in sizes]
        shares = [both.bfloat16().cuda() for both in shares]
        time.sleep(0.01 * (turn % 3 == rank))  # Each rank is late in turn, and then neither.
        pending = [group.all_reduce(both[rank]) for both in shares]
        for both, finish in zip(shares, pending, strict=True):
            residual = torch.randn(both.shape[2:], generator=rng).cuda()
            got, expected = finish(residual, norm), add_norm(both[0] + both[1], residual, norm)
            wrong += [int((a != b).sum()) for a, b in zip(got, expected, strict=True)]
    keys = [torch.randint(-(2**62), 2**62, shape, generator=rng) for shape in KEY_SHAPES]
    floats = torch.randn(2, 3, CHUNK * WIDTH // 4 + 1, generator=rng)  # This outgrows the boxes.
    for both in (*(words & ~(1 << 31) for words in keys), floats):
        wrong.append(int((group.gather(both[rank].cuda()).cpu() != both).sum()))
    group.check()
    return wrong


@routes
def test_both_ranks_get_the_bits_that_one_rank_would(transport, tmp_path):
    with pair(transport, tmp_path, wrong_values) as (group, _, answer):
        assert group.transport == transport
        assert set(wrong_values(group, 0)) == set(answer()) == {0}


def stay_silent(group, rank):
    pass


@routes
@pytest.mark.kills_a_rank
def test_a_dead_rank_is_reported_and_its_memory_does_no_harm(transport, tmp_path):
    with pair(transport, tmp_path, stay_silent) as (group, other, answer):
        answer()
        other.kill()
        other.join()
        norm = Norm(torch.ones(WIDTH, device="cuda"), 1e-6)
        threading.Timer(0.2, group.abort).start()
        # These are more exchanges than a card's queue holds.
        share = torch.ones(1, 257, WIDTH, device="cuda").bfloat16()
        for _ in range(MANY):
            group.all_reduce(share)(None, norm)
        torch.cuda.synchronize()
        with pytest.raises(EngineError, match="stopped answering"):
            group.check()


@contextmanager
def alone(looped_back):
    with shared_file() as path:
        memory = HostMemory(path, WIDTH, 2 * 300 * WIDTH)
    with closing(MailboxGroup(0, memory, looped_back)) as group:
        yield group


def test_a_kernel_that_gives_up_says_so_and_returns_no_strange_index():
    with alone(looped_back=False) as group:
        group.set_patience(0.01)
        ids = torch.arange(5, 69, device="cuda")
        assert torch.equal(group.gather(ids), ids.expand(2, -1))
        with pytest.raises(EngineError, match="stopped answering"):
            group.check()


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_sum_that_nobody_answers_ends_and_says_so(tokens):
    with alone(looped_back=False) as group:
        group.set_patience(0.01)
        share = torch.ones(1, tokens, WIDTH, device="cuda")
        total, _ = group.all_reduce(share)(None, Norm(torch.ones(WIDTH, device="cuda"), 1e-6))
        assert torch.equal(total, 2 * share[0])
        with pytest.raises(EngineError, match="stopped answering"):
            group.check()


def mapped_mailboxes():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:capyflash")


@pytest.mark.parametrize(
    ("transport", "place"),
    [
        ("mailbox", "connect.probe"),
        ("mailbox", "mailbox.BulkChannel.__init__"),
        ("peer-access", "routes._trade"),
    ],
)
def test_an_interrupted_start_unpins_its_memory(transport, place, tmp_path):
    before = mapped_mailboxes()
    with (
        mock.patch(f"capyflash.comm.{place}", side_effect=KeyboardInterrupt),
        mock.patch("capyflash.comm.routes.native", wraps=kernels()) as native,
        shared_file() as path,
        pytest.raises(KeyboardInterrupt),
    ):
        open_mailbox(transport, path, tmp_path, 0, WIDTH, CHUNK)
    native.unpin.assert_called_once_with(host=native.pin.call_args.kwargs["host"])
    assert mapped_mailboxes() == before


def test_memory_that_was_never_unpinned_is_not_freed_for_weights_to_land_in():
    before = mapped_mailboxes()
    with shared_file() as path:
        HostMemory(path, WIDTH, 4096)
    assert mapped_mailboxes() == before + 1
    weights = torch.arange(1 << 20)
    assert torch.equal(weights.cuda().cpu(), weights)


def test_shares_that_would_overwrite_each_other_are_refused():
    with alone(looped_back=True) as group:
        share = torch.randn(257, WIDTH, device="cuda").bfloat16()
        receive = group.swap(share)
        with pytest.raises(ValueError, match="does not fit"):
            group.swap(share)
        assert torch.equal(receive(), share)
