"""The `q3_g128_fp16` format of `.ninfer` files, against its formula."""

import numpy as np
import pytest
import torch

from capyflash.doctor.kernels.samples import GPU, weight_of
from capyflash.formats.matrix import Format
from capyflash.formats.packing import tile_bytes
from capyflash.weights.ninfer.directory import TensorObject
from capyflash.weights.ninfer.layouts import ThreeBits
from capyflash.weights.open import open_checkpoint
from tests.ops.test_gguf import assert_expansions, assert_products
from tests.weights.artifacts import join_planes
from tests.weights.checks import DEVICES, assert_blocks_match_the_whole, assert_same_bits

HEIGHT, WIDTH = SHAPE = 41, 384
FORMAT = "q3_g128_fp16", "row_split_k128_v1"


@pytest.fixture
def stored(artifact, tmp_path):
    """The checkpoint, the matrix's values and its bytes."""
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(-4, 4, SHAPE), rng.random((HEIGHT, WIDTH // 128)).astype("<f2")
    stream = np.packbits(codes.reshape(-1, 1) >> np.arange(3) & 1, bitorder="little")
    values = codes.astype(np.float32) * scales.astype(np.float32).repeat(128, axis=1)
    data = join_planes(stream, scales.tobytes())
    artifact.add("q3", *FORMAT, values, data)
    return open_checkpoint(artifact.write(tmp_path)), torch.tensor(values), data


@pytest.mark.parametrize("device", DEVICES)
def test_it_decodes_bit_for_bit(stored, device):
    checkpoint, values, _ = stored
    assert_same_bits(checkpoint.tensor("q3", SHAPE), values)
    assert_blocks_match_the_whole(checkpoint, "q3", SHAPE, device)


def test_a_conversion_writes_the_same_bytes(stored):
    checkpoint, _, data = stored
    written = bytearray(len(data))

    def store(offset, values):
        written[offset : offset + values.nbytes] = values.numpy().tobytes()

    tensor = TensorObject(
        id="q3", shape=SHAPE, format=FORMAT[0], layout=FORMAT[1], offset=0, bytes=len(data)
    )
    matrix = checkpoint.matrix("q3", SHAPE, range(HEIGHT), range(WIDTH), torch.device("cpu"))
    ThreeBits(tensor).store(store, 0, matrix)
    assert written == data


@pytest.mark.gpu
@pytest.mark.emulated
def test_the_kernels_multiply_it_at_its_stored_size(stored):
    checkpoint, values, _ = stored
    assert 8 * tile_bytes(Format.Q3_G128, WIDTH) / (32 * WIDTH) == 3.125
    matrix = checkpoint.matrix("q3", SHAPE, range(HEIGHT), range(WIDTH), GPU)
    weight = weight_of([matrix], GPU, WIDTH)
    assert_products(weight, values.to(GPU), (5, 17))
    assert_expansions(weight, values.to(GPU))
