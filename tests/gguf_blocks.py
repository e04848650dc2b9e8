"""Random blocks of ggml's types, and their values as the `gguf` package decodes them."""

import gguf
import numpy as np
import torch

from capyflash.formats.matrix import GGUF_FORMATS

GGUF_TYPES = {format.name.removeprefix("GGUF_").lower(): format for format in GGUF_FORMATS}


def dequantise(name, blocks):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])


def random_blocks(name, rows, columns, seed=0, peaks=(2**-8, 1)):
    """`(bytes, values)`, of random blocks whose largest values lie between `peaks`.

    Drawing until they do needs no knowledge of where a type keeps its scales. Blocks recur.
    """
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    rng, count = np.random.default_rng(seed), rows * columns // values
    kept = np.empty((0, size), np.uint8)
    while len(kept) < min(count, 200):
        blocks = rng.integers(0, 256, (1024, size), dtype=np.uint8)
        peak = np.abs(dequantise(name, blocks)).max(1)
        kept = np.concatenate((kept, blocks[(peaks[0] <= peak) & (peak <= peaks[1])]))
    kept = kept[rng.permutation(count) % len(kept)].reshape(rows, -1)
    return torch.tensor(kept), torch.tensor(dequantise(name, kept))
