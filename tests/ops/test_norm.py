import pytest
import torch

from capyflash.ops.block_draft import block_convolution
from capyflash.ops.norm import Norm, add_norm
from tests.ops.common import error, normal

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "width", [5120, 8192, 16, 576], ids=["whole", "widest", "ragged", "ragged"]
)
def test_add_norm(width):
    gain, residual, peer = normal(width), torch.randn(7, width), normal(1, 7, width)
    cases = [(torch.randn(count, 7, width), residual, None) for count in (1, 3, 8)]
    cases += [(normal(1, 7, width).bfloat16(), None, None)]
    cases += [(normal(1, 7, width).bfloat16(), residual, peer.bfloat16())]
    for parts, before, other in cases:
        want = add_norm(parts.float(), before, Norm(gain, 1e-6), None if other is None else peer[0])
        before, other = (None if t is None else t.cuda() for t in (before, other))
        got = add_norm(parts.cuda(), before, Norm(gain.cuda(), 1e-6), other)
        assert error(got[0], want[0]) < 1e-6 and error(got[1], want[1]) < 4e-3


@pytest.mark.parametrize("hidden", [5120, 208], ids=["whole", "ragged"])
@pytest.mark.parametrize("side", [0, 1])
def test_block_convolution(hidden, side):
    z, offsets, base = normal(1, 15, hidden), normal(3, 15, hidden // 4), normal(2, 2, hidden)
    ours = z.cuda() if side else z.cuda().bfloat16()
    got = block_convolution(ours, offsets.cuda(), base.cuda(), side, 5)
    assert error(got, block_convolution(z, offsets, base, side, 5)) < 4e-3
