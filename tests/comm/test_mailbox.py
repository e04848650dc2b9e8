"""Both ranks as two streams of one process, where they really run at the same time."""

from contextlib import closing

import pytest
import torch

from capyflash.comm.mailbox import HostMemory, MailboxGroup
from capyflash.device.host_memory import shared_file
from capyflash.errors import EngineError
from capyflash.ops.norm import Norm, add_norm

pytestmark = pytest.mark.gpu
WIDTH = 5120


@pytest.fixture
def groups():
    with shared_file() as path:
        memory = HostMemory(path, WIDTH, 600 * 2 * WIDTH)
    # Loading a kernel waits for running ones, which here would be waiting for it.
    alone = MailboxGroup(0, memory, looped_back=True)
    norm = Norm(torch.ones(WIDTH, device="cuda"), 1e-6)
    for tokens in (1, 300):
        alone.all_reduce(torch.ones(1, tokens, WIDTH, device="cuda").bfloat16())(None, norm)
    alone.gather(torch.zeros(1, 64, dtype=torch.int64, device="cuda"))
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    memory.bytes.zero_()
    yield [MailboxGroup(rank, memory) for rank in range(2)]
    torch.cuda.synchronize()
    memory.close()


def test_sums_are_right_and_the_same_on_both_ranks(groups):
    torch.manual_seed(0)
    streams = [torch.cuda.Stream() for _ in groups]
    norm = Norm(torch.rand(WIDTH, device="cuda"), 1e-6)
    for stream in streams:
        with torch.cuda.stream(stream):
            for size in (1 << 28, *[1 << 19] * 16):
                torch.empty(size, dtype=torch.uint8, device="cuda")  # so that no call must allocate
    for turn, tokens in enumerate([1, 8, 3, 256, 1, 600, 33, 257, 300, 1, 400, 2, 2, 2] * 2):
        shares = (
            torch.randn(2, 1, tokens, WIDTH, device="cuda") * 10.0 ** (turn % 9 - 4)
        ).bfloat16()
        residual = torch.randn(tokens, WIDTH, device="cuda")
        keys = torch.randint(-(2**62), 2**62, (2, 5 * tokens, 64), device="cuda") & ~(1 << 31)
        want = add_norm((shares[0] + shares[1]), residual, norm)
        torch.cuda.synchronize()
        results = []
        for rank, (group, stream) in enumerate(zip(groups, streams, strict=True)):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(200_000 * (turn % 3 == rank))
                total = group.all_reduce(shares[rank])(residual, norm)
                results.append((*total, group.gather(keys[rank])))
        torch.cuda.synchronize()
        for group, result in zip(groups, results, strict=True):
            group.check()
            wrong = [int((a != b).sum()) for a, b in zip(result, (*want, keys), strict=True)]
            assert wrong == [0, 0, 0], tokens


def test_a_silent_rank_is_reported_not_waited_for(groups):
    groups[0].set_patience(0.05)
    norm = Norm(torch.ones(WIDTH, device="cuda"), 1e-6)
    groups[0].all_reduce(torch.ones(1, 2, WIDTH, device="cuda"))(None, norm)
    torch.cuda.synchronize()
    with pytest.raises(EngineError, match="stopped answering"):
        groups[0].check()


@pytest.mark.emulated
def test_a_gather_may_have_any_shape_and_length():
    with shared_file() as path:
        memory = HostMemory(path, 64, 4096)
    with closing(MailboxGroup(0, memory, looped_back=True)) as group:
        for shape in [(64,), (3, 2, 32), (300, 64), (64 * 1200,), (2, 64)]:
            words = torch.randint(-(2**62), 2**62, shape) & ~(1 << 31)
            assert torch.equal(group.gather(words.cuda()).cpu(), torch.stack((words, words)))
        group.check()
