"""The vision tower: a picture's pixels become embeddings for its tokens in the prompt."""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from capyflash.device.extension import activation_dtype
from capyflash.errors import ModelError, SettingsError
from capyflash.model.loader import Loader
from capyflash.model.merged_rows import merge_runs
from capyflash.ops.linear import linear
from capyflash.ops.vendor import expanded
from capyflash.weights.architecture import Architecture, TextConfig, Vision
from capyflash.weights.checkpoint import Checkpoint

_PATCH, _FRAMES, _MERGE = 16, 2, 2
_PATCH_VALUES = 3 * _FRAMES * _PATCH**2
_ROPE_THETA = 10000.0
_EPS = 1e-6
_PATCHES_AT_ONCE = 2048
"""Only attention needs a whole picture. The rest goes in pieces, which bounds its memory."""


def vision_config(checkpoint: Checkpoint, text: TextConfig) -> Vision:
    config = Architecture.of(checkpoint.configs).vision
    if config is None:
        raise SettingsError(
            "the model has no vision tower; drop --vision, or give a GGUF file its --mmproj"
        )
    patches = (config.patch_size, config.temporal_patch_size, config.spatial_merge_size)
    pairs, count = text.rotary_size // 2, config.num_position_embeddings
    interleaved = [len(range(axis, pairs, 3)) for axis in range(3)]
    for holds, what in (
        (patches == (_PATCH, _FRAMES, _MERGE), "patches of 16 pixels and 2 frames, merged 2 x 2"),
        (config.hidden_size % (8 * config.num_heads) == 0, "heads that are multiples of 8"),
        (config.intermediate_size % 8 == 0, "an intermediate_size that is a multiple of 8"),
        (math.isqrt(count) ** 2 == count, "a square num_position_embeddings"),
        (text.rope.mrope_section in (None, interleaved), f"an mrope_section of {interleaved}"),
    ):
        if not holds:
            raise ModelError(f"vision needs {what}, which this model lacks; drop --vision")
    return config


def position_offsets(grids: Iterable[tuple[int, int, int]], length: int) -> Tensor:
    """Each token's rotary time, row and column, less its index: int32 `[length, 3]`.

    A grid is a picture's first token, rows and columns. Text moves all three on by one, and a
    picture by its longer side.
    """
    offsets = torch.zeros(length, 3, dtype=torch.int32)
    shift = done = 0
    for start, rows, columns in grids:
        index = torch.arange(rows * columns)
        place = torch.stack((0 * index, index // columns, index % columns), dim=1)
        offsets[done:start], done = shift, start + len(index)
        offsets[start:done] = shift + place - index[:, None]
        shift += max(rows, columns) - len(index)
    offsets[done:] = shift
    return offsets


def patches_of(pixels: bytes, rows: int, columns: int, device: torch.device) -> Tensor:
    """uint8 `[patches, channel * frame * y * x]`; the four patches of a token are neighbours."""
    values = torch.tensor(np.frombuffer(pixels, np.uint8), device=device)
    frames = values.view(-1, rows, _MERGE, _PATCH, columns, _MERGE, _PATCH, 3)
    both = frames.expand(_FRAMES, *frames.shape[1:])
    return both.permute(1, 4, 2, 5, 7, 0, 3, 6).reshape(-1, _PATCH_VALUES)


class _Affine:
    """Projections of one input, side by side. Weights stay packed between pictures."""

    def __init__(self, loader: Loader, outputs: int, inputs: int, *names: str):
        runs = [run for name in names for run in loader.rows(name, (outputs, inputs))]
        self.weight = loader.weight(merge_runs(runs))
        biases = [loader.checkpoint.tensor(f"{name}_bias", (outputs,)) for name in names]
        self._bias = loader.keep(torch.cat(biases), activation_dtype(loader.device))

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x.to(self._bias.dtype), expanded(self.weight, len(x))).add_(self._bias)


class _LayerNorm:
    def __init__(self, loader: Loader, name: str, size: int):
        self._gain, self._bias = (
            loader.keep(loader.checkpoint.tensor(f"{name}_{role}", (size,)))
            for role in ("weight", "bias")
        )

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self._gain.shape, self._gain, self._bias, _EPS)


class _Block:
    def __init__(self, loader: Loader, name: str, config: Vision):
        hidden, width = config.hidden_size, config.intermediate_size
        self._heads = config.num_heads
        self._norm1, self._norm2 = (_LayerNorm(loader, f"{name}/norm{i}", hidden) for i in (1, 2))
        roles = (f"{name}/attention/{role}" for role in ("query", "key", "value"))
        self._qkv = _Affine(loader, hidden, hidden, *roles)
        self._output = _Affine(loader, hidden, hidden, f"{name}/attention/output")
        self._fc1 = _Affine(loader, width, hidden, f"{name}/mlp/fc1")
        self._fc2 = _Affine(loader, hidden, width, f"{name}/mlp/fc2")

    def __call__(self, x: Tensor, angles: Tensor) -> None:
        """Adds to the float32 residual `x` in place."""
        shape = (len(x), 3, self._heads, x.shape[1] // self._heads)
        qkv = x.new_empty(shape, dtype=activation_dtype(x.device))
        for piece in _pieces(x):
            qkv[piece] = self._qkv(self._norm1(x[piece])).unflatten(1, shape[1:])
            cos, sin = (turn(angles[piece, None, None]) for turn in (torch.cos, torch.sin))
            low, high = qkv[piece, :2].chunk(2, dim=-1)
            qkv[piece, :2] = torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)
        # Left to itself torch may take cuDNN, which makes a plan for every new size of picture.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            attended = F.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3)[:, None])
        for piece in _pieces(x):
            x[piece].add_(
                self._output(attended[0, :, piece].transpose(0, 1).flatten(1).contiguous())
            )
            x[piece].add_(self._fc2(F.gelu(self._fc1(self._norm2(x[piece])), approximate="tanh")))


class VisionTower:
    def __init__(self, loader: Loader, config: Vision, text_hidden: int):
        hidden, merged = config.hidden_size, _MERGE**2 * config.hidden_size
        self._config, self.device = config, loader.device
        self._stem = _Affine(loader, hidden, _PATCH_VALUES, "vision/patch_embedding")
        count = config.num_position_embeddings
        table = loader.checkpoint.tensor("vision/position_embedding", (count, hidden))
        self._places = loader.keep(table.T.reshape(1, hidden, math.isqrt(count), -1))
        self._blocks = [_Block(loader, f"vision/layers/{i}", config) for i in range(config.depth)]
        self._norm = _LayerNorm(loader, "vision/merger/norm", hidden)
        self._fc1 = _Affine(loader, merged, merged, "vision/merger/fc1")
        self._fc2 = _Affine(loader, text_hidden, merged, "vision/merger/fc2")

    def workspace_bytes(self, tokens: int) -> int:
        """The most that is held at once for a picture, its embeddings included."""
        hidden, patches = self._config.hidden_size, _MERGE**2 * tokens
        size = activation_dtype(self.device).itemsize
        whole = patches * ((4 + 4 * size) * hidden + 2 * hidden // self._config.num_heads)
        whole += patches * _PATCH_VALUES
        piece = _PATCHES_AT_ONCE * (28 * hidden + 2 * size * self._config.intermediate_size)
        expansion = 2 * max(self._fc1.weight.elements, self._fc2.weight.elements)
        return whole + piece + expansion + tokens * size * self._fc2.weight.outputs

    def __call__(self, patches: Tensor, rows: int, columns: int) -> Tensor:
        """`[rows * columns, text_hidden]`. A patch's values run from 0 to 255."""
        x = self._place_embeddings(rows, columns)
        for piece in _pieces(x):
            x[piece].add_(self._stem(patches[piece] / 127.5 - 1))
        quarter = self._config.hidden_size // self._config.num_heads // 4
        frequencies = _ROPE_THETA ** (-torch.arange(quarter, device=x.device) / quarter)
        axes = (torch.arange(_MERGE * size, device=x.device) for size in (rows, columns))
        places = _in_patch_order(torch.stack(torch.meshgrid(*axes, indexing="ij")))
        angles = (places[:, :, None] * frequencies).flatten(1)
        for block in self._blocks:
            block(x, angles)
        merged = (self._norm(x[piece]).view(-1, self._fc1.weight.inputs) for piece in _pieces(x))
        return torch.cat([self._fc2(F.gelu(self._fc1(piece))) for piece in merged])

    def _place_embeddings(self, rows: int, columns: int) -> Tensor:
        size = (_MERGE * rows, _MERGE * columns)
        resized = F.interpolate(self._places, size, mode="bilinear", align_corners=True)
        return _in_patch_order(resized[0])


def _in_patch_order(planes: Tensor) -> Tensor:
    """`[values, patch rows, patch columns]` as `[patches, values]`."""
    blocks = planes.unflatten(2, (-1, _MERGE)).unflatten(1, (-1, _MERGE))
    return blocks.permute(1, 3, 2, 4, 0).contiguous().flatten(0, 3)


def _pieces(x: Tensor) -> list[slice]:
    return [slice(first, first + _PATCHES_AT_ONCE) for first in range(0, len(x), _PATCHES_AT_ONCE)]
