import pytest

from capyflash.doctor.kernels.deviation import failures
from capyflash.doctor.kernels.norm import convolution, norms

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "width", [5120, 8192, 16, 576], ids=["whole", "widest", "ragged", "ragged"]
)
def test_add_norm(width):
    assert not failures(norms(width))


@pytest.mark.parametrize("hidden", [5120, 208], ids=["whole", "ragged"])
def test_block_convolution(hidden):
    assert not failures(convolution(hidden))
