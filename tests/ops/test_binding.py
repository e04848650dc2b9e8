"""The boundary between Python and the kernels: its stub is true, and it names a bad argument."""

import ast
import re
from importlib.resources import files

import pytest
import torch

from capyflash.device.extension import kernels, native, stream
from capyflash.doctor.kernels.samples import GPU, random_matrix, weight_of
from capyflash.formats.kv_cache import Codec
from capyflash.formats.matrix import PLAIN_FORMATS, Format

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]


def described(owner, node):
    """Pairs of what the stub declares, and what pybind11 says of the same name."""
    bound = getattr(owner, node.name)
    if isinstance(node, ast.FunctionDef):
        names = [a.arg for a in node.args.args]
        tensors = [(a.arg, ast.unparse(a.annotation)) for a in node.args.args if a.annotation]
        signature = bound.__doc__.splitlines()[0]
        yield names, re.findall(r"(\w+): ", signature)
        yield (
            [pair for pair in tensors if pair[1].startswith("Tensor")],
            re.findall(r"(\w+): (Tensor(?: \| None)?)", signature),
        )
    elif node.bases:
        yield [member.targets[0].id for member in node.body], [*bound.__members__]
    else:
        for method in node.body:
            yield from described(bound, method)


def test_the_stub_describes_the_extension():
    stub = ast.parse(files("capyflash").joinpath("_C.pyi").read_text()).body
    nodes = [node for node in stub if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    constants = {node.target.id for node in stub if isinstance(node, ast.AnnAssign)}
    assert {node.name for node in nodes} | constants == {n for n in vars(kernels()) if n[0] != "_"}
    for node in nodes:
        for declared, actual in described(kernels(), node):
            assert declared == actual, node.name
    assert {*native.Format.__members__} == {format.name for format in PLAIN_FORMATS}
    assert {*native.Codec.__members__} == {codec.name for codec in Codec}


def test_a_bad_argument_is_named():
    weight = weight_of([random_matrix(Format.Q4, 64, 128, GPU)], GPU)
    x, out = (torch.zeros(3, width, dtype=torch.bfloat16, device=GPU) for width in (128, 64))
    right = {"weight": weight.handle, "x": x, "out": out, "epilogue": native.Epilogue.BF16}
    right |= {"parts": 1, "sms": 4, "stream": stream()}
    native.gemm(**right)
    for wrong, message in (
        ({"x": x[:, :64]}, "gemm: x must have the shape [any, 128], not the shape [3, 64]"),
        ({"out": out[:2]}, "gemm: out must have the shape [3, 64], not the shape [2, 64]"),
        ({"x": x.float()}, "gemm: x must be torch.bfloat16, not torch.float32"),
        ({"out": out.float()}, "gemm: out must have the dtype that the epilogue writes"),
        ({"x": x.T.contiguous().T}, "gemm: x must be contiguous"),
        ({"x": x.view(3, 4, 32)}, "gemm: x must be in plain rows, or tiled"),
        ({"x": x.cpu()}, "gemm: x is in memory that the GPU cannot reach"),
        ({"x": [1.0]}, "gemm: x must be a tensor"),
    ):
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            native.gemm(**right | wrong)
