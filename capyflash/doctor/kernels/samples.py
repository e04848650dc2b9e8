"""Random inputs for the ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from capyflash.device.extension import activation_dtype
from capyflash.formats.matrix import Format, Matrix
from capyflash.ops.batch import Batch, Kind, Span
from capyflash.ops.tiles import new_activations
from capyflash.ops.weight import Weight
from capyflash.sizes import ceil_div

CPU, GPU = torch.device("cpu"), torch.device("cuda")

Spans = Sequence[tuple[int, ...]]
"""For each sequence: seq_id, start, length and, if any, the tokens to commit."""


def normal(*shape: int, scale: float = 1.0) -> Tensor:
    """Values that BF16 holds exactly, so that both versions of an op get the same input."""
    return (scale * torch.randn(shape)).bfloat16().float()


def tiled(x: Tensor) -> Tensor:
    """A GPU's activations as a round has them."""
    out = new_activations(x, len(x), x.shape[1], tiled=True)
    return out.copy_(x.view(out.shape))


def activations(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, activation_dtype(device))


def batch_of(spans: Spans, width: int, device: torch.device, prefill: bool = False) -> Batch:
    table = torch.tensor([Span(*span) for span in spans], dtype=torch.int32, device=device)
    return Batch(table, width, Kind.LONG_PREFILL, spans[0][1]) if prefill else Batch(table, width)


def random_matrix(format: Format, rows: int, columns: int, device: torch.device) -> Matrix:
    """Every code, and scales down to zero and the subnormals."""

    if format.is_gguf:
        return Matrix(format, _random_blocks(format, rows, columns).to(device))

    def integers(
        low: int, high: int, width: int = columns, dtype: torch.dtype = torch.uint8
    ) -> Tensor:
        return torch.randint(low, high, (rows, width), dtype=dtype, device=device)

    groups = ceil_div(columns, format.group or columns)
    row_scales = 0.5 + torch.rand(rows, device=device)
    if format is Format.DENSE:
        return Matrix(format, torch.randn(rows, columns, device=device).bfloat16())
    if format in (Format.FP8, Format.FP8_GROUPS):
        codes = integers(0, 127) | integers(0, 2) << 7
        scales = torch.rand(rows, groups, device=device).half() if format.group else None
        return Matrix(format, codes.view(torch.float8_e4m3fn), scales, row_scales / 100)
    if format is Format.NVFP4:
        scales = integers(0, 127, groups)
        scales[::3] &= 7
        row_scales[::3] /= 2**14
        return Matrix(format, integers(0, 16), scales.view(torch.float8_e4m3fn), 200 * row_scales)
    top = 1 << format.bits - 1
    scales = torch.rand(rows, groups, device=device) / top
    scales[:, 1::5] *= 2**-12
    if format is Format.Q4_ZEROS:
        return Matrix(format, integers(0, 16), scales.half(), row_scales, integers(0, 17, groups))
    return Matrix(format, integers(-top, top, dtype=torch.int8), scales.half())


def weight_of(matrices: list[Matrix], device: torch.device, inputs: int | None = None) -> Weight:
    runs = [(matrix.format, len(matrix.codes)) for matrix in matrices]
    format, width = matrices[0].format, matrices[0].codes.shape[1]
    stored = width // format.blocks.size * format.group if format.is_gguf else width
    weight = Weight(runs, inputs or stored, device)
    weight.place(torch.empty(weight.nbytes, dtype=torch.uint8, device=device))
    row = 0
    for matrix in matrices:
        weight.fill(row, matrix)
        row += len(matrix.codes)
    return weight


def _random_blocks(format: Format, rows: int, columns: int) -> Tensor:
    """Any bytes are a block. Those whose values are of a likely size are kept, and recur."""
    kept = torch.empty(0, format.blocks.size, dtype=torch.uint8)
    while len(kept) < 100:
        blocks = torch.randint(256, (1024, format.blocks.size), dtype=torch.uint8)
        peaks = Matrix(format, blocks).decode().abs().amax(1)
        kept = torch.cat((kept, blocks[(peaks >= 2**-8) & (peaks <= 4)]))
    return kept[torch.randint(len(kept), (rows, columns // format.group))].flatten(1)
