"""The residual's norm, alone and fused with the mailbox, and the drafter's convolution."""

from collections.abc import Iterator
from contextlib import closing

import torch

from capyflash.comm.mailbox import HostMemory, MailboxGroup
from capyflash.device.host_memory import shared_file
from capyflash.doctor.kernels.deviation import Deviation, near, same
from capyflash.doctor.kernels.samples import GPU, activations, normal
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.block_draft import block_convolution
from capyflash.ops.norm import Norm, add_norm
from capyflash.ops.sampling import CANDIDATES


def norms(width: int) -> Iterator[Deviation]:
    gain, residual, peer = normal(width), torch.randn(7, width), normal(1, 7, width)
    share = normal(1, 7, width).bfloat16()
    cases = {f"{n} parts": (torch.randn(n, 7, width), residual, None) for n in (1, 3, 8)}
    others = {"no residual": (share, None, None), "two shares": (share, residual, peer)}
    for case, (parts, before, other) in (cases | others).items():
        want = add_norm(
            parts.float(), before, Norm(gain, 1e-6), None if other is None else other[0]
        )
        got = add_norm(
            parts.cuda(),
            None if before is None else before.cuda(),
            Norm(gain.cuda(), 1e-6, tiled=len(parts) == 3),
            None if other is None else activations(other, GPU),
        )
        yield near(f"sum of {case}", got[0], want[0], 1e-6)
        yield near(f"norm of {case}", got[1].flatten(1), want[1], 4e-3)


def convolution(hidden: int) -> Iterator[Deviation]:
    z = normal(1, 15, hidden)
    cases = ((0, z.cuda().bfloat16(), 16, 2), (1, z.cuda(), 16, 3), (1, z.cuda(), 4, 2))
    for side, ours, group, lags in cases:
        base, offsets = normal(2, lags, hidden), normal(3, 15, 2 * lags * hidden // group)
        got = block_convolution(ours, offsets.cuda(), base.cuda(), side, 5)
        want = block_convolution(z, offsets, base, side, 5)
        yield near(f"side {side}, groups of {group}, {lags} lags", got, want, 4e-3)


def looped_back_mailbox(width: int) -> Iterator[Deviation]:
    """One rank that reads its own share as the other's. The transports' check uses two."""
    bulk_tokens = MAX_ROUND_TOKENS + 1
    with shared_file() as path:
        memory = HostMemory(path, width, 2 * bulk_tokens * width)
    with closing(MailboxGroup(0, memory, looped_back=True)) as group:
        gain = normal(width)
        for tokens, tiled in ((1, False), (7, False), (7, True), (13, True), (bulk_tokens, False)):
            share, residual = normal(1, tokens, width), torch.randn(tokens, width)
            want = add_norm(share, residual, Norm(gain, 1e-6), share[0])
            got = group.all_reduce(activations(share, GPU))(
                residual.cuda(), Norm(gain.cuda(), 1e-6, tiled=tiled)
            )
            yield near(f"sum of {tokens} tokens", got[0], want[0], 1e-6)
            yield near(f"norm of {tokens} tokens", got[1].flatten(1), want[1], 4e-3)
        keys = torch.randint(-(2**62), 2**62, (5, CANDIDATES)) & ~(1 << 31)  # bit 31 is the flag
        yield same("candidates", group.gather(keys.cuda()), keys.expand(2, -1, -1))
        group.check()
