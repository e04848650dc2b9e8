import torch

from capyflash.ops.batch import Batch
from capyflash.ops.matrix import Format, Matrix
from capyflash.ops.native import ceil_div
from capyflash.ops.weight import Weight

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def error(got, want):
    """Relative RMS error; NaN fails every comparison."""
    got, want = got.double().cpu(), want.double().cpu()
    return float((got - want).norm() / want.norm())


def normal(*shape, scale=1.0):
    """Values that BF16 holds exactly, so that both versions of an op get the same input."""
    return (scale * torch.randn(shape)).bfloat16().float()


def activations(x, device):
    return x.to(device, torch.float32 if device == CPU else torch.bfloat16)


def batch_of(spans, width, device, prefill=False):
    table = torch.tensor([(*span, 0)[:4] for span in spans], dtype=torch.int32, device=device)
    return Batch(table, width, spans[0][1] if prefill else None)


def random_matrix(format, rows, columns, device):
    """Every code, and scales down to zero and the subnormals."""

    def integers(low, high, width=columns, dtype=torch.uint8):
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


def weight_of(matrices, device, inputs=None):
    runs = [(matrix.format, len(matrix.codes)) for matrix in matrices]
    weight = Weight(runs, inputs or matrices[0].codes.shape[1], device)
    weight.place(torch.empty(weight.nbytes, dtype=torch.uint8, device=device))
    row = 0
    for matrix in matrices:
        weight.fill(row, matrix)
        row += len(matrix.codes)
    return weight
