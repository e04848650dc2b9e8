"""Quantising at load, and recipes from files."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from capyflash.errors import SettingsError
from capyflash.executor.assembly import open_model
from capyflash.formats.matrix import Format
from capyflash.runtime.settings import Settings
from capyflash.weights import quantised
from capyflash.weights.open import open_checkpoint
from capyflash.weights.recipes import FORMATS
from capyflash.weights.rounding import nvfp4_divisor, quantise
from tests.weights import releases
from tests.weights.checks import DEVICES, assert_blocks_match_the_whole, assert_same_bits, refused
from tests.weights.parameters import parameter_shapes

QUANTISED = [name for name in FORMATS if name != "bf16"]
DOWN = ("text/layers/0/mlp/down", (128, 256))


@pytest.fixture
def weights():
    torch.manual_seed(0)
    return (torch.randn(64, 256) * torch.logspace(-3, -1, 64)[:, None]).bfloat16().float()


@pytest.fixture
def recipe(tmp_path):
    def write(text):
        (tmp_path / "recipe.toml").write_text(text)
        return str(tmp_path / "recipe.toml")

    return write


def test_integers_are_those_of_ninfers_converter(third_party):
    root = third_party / "capy-tiny"
    theirs = open_checkpoint(str(root / "capy-tiny.ninfer"))
    drafter = str(root / "dflash2")
    ours = open_checkpoint(
        str(root / "model"), drafter=drafter, quantize="groupwise-int", search_scales=False
    )
    for name, shape in parameter_shapes(theirs.configs).items():
        assert torch.equal(ours.tensor(name, shape), theirs.tensor(name, shape)), name


def test_nvfp4_is_that_of_compressed_tensors(weights):
    arguments, divisor = QuantizationArgs(**releases.NVFP4), nvfp4_divisor(weights.abs().max())
    groups = weights.view(64, -1, 16)
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), arguments, divisor)
    expected = fake_quantize(weights, scales, zeros, arguments, global_scale=divisor)
    assert torch.equal(quantise(weights, Format.NVFP4, divisor.item()).decode(), expected)
    assert torch.equal(quantise(weights, Format.NVFP4).decode(), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("format", "bound"), [("nvfp4", 0.82), ("q4", 0.86), ("q5", 0.93), ("q6", 0.97)]
)
def test_searched_scales_leave_less_error_and_harm_no_group(format, bound, device):
    values, format = (
        torch.randn(256, 512, generator=torch.Generator().manual_seed(0)),
        FORMATS[format],
    )
    plain, searched = (quantise(values, format, search=s).decode() for s in (False, True))
    before, after = ((v - values).view(-1, format.group).square().sum(1) for v in (plain, searched))
    assert after.sum() < bound * before.sum() and (after <= 1.05 * before).all()
    assert torch.equal(
        quantise(values[7:].to(device), format, search=True).decode().cpu(), searched[7:]
    )


def test_an_engine_that_stores_chats_keeps_the_plain_scales(pristine_qwen, tmp_path):
    values = open_checkpoint(str(pristine_qwen)).tensor(*DOWN)
    for folder in (None, str(tmp_path)):
        settings = Settings(model=str(pristine_qwen), quantize="nvfp4", slot_save_path=folder)
        expected = quantise(values, Format.NVFP4, search=folder is None).decode()
        assert_same_bits(open_model(settings)[0].tensor(*DOWN), expected)


def test_fp8_is_that_of_compressed_tensors(weights):
    arguments = QuantizationArgs(**releases.FP8, strategy="channel")
    scales, zeros = calculate_qparams(*weights.aminmax(dim=1, keepdim=True), arguments)
    expected = fake_quantize(weights, scales.bfloat16().float(), zeros, arguments)
    assert torch.equal(quantise(weights, Format.FP8).decode(), expected)


@pytest.mark.parametrize("format", QUANTISED)
@pytest.mark.parametrize("search", [False, True])
def test_zero_tiny_and_huge_rows_of_a_ragged_width(format, search):
    values = torch.ones(4, 70) * torch.tensor([0, 1e-40, 1, 1e30])[:, None]
    decoded = quantise(values, FORMATS[format], search=search).decode()
    assert decoded.isfinite().all() and not decoded[0].any()
    assert torch.allclose(decoded[1:3], values[1:3], rtol=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", QUANTISED)
def test_values_depend_on_neither_slice_nor_device(
    pristine_qwen, recipe, monkeypatch, format, device
):
    monkeypatch.setattr(quantised, "_ELEMENTS_AT_ONCE", 5000)
    path = recipe(f"[formats]\n'.*' = '{format}'")
    checkpoint = open_checkpoint(str(pristine_qwen), quantize=path)
    assert checkpoint.formats(*DOWN) == [(range(128), FORMATS[format])]
    assert_blocks_match_the_whole(checkpoint, *DOWN, device)


def test_quantised_weights_are_not_quantised_again(capy_ninfer):
    path, name = str(capy_ninfer), "text/layers/0/mlp/down"
    stored, asked = open_checkpoint(path), open_checkpoint(path, quantize="nvfp4")
    assert asked.formats(name, (256, 512)) == [(range(256), Format.Q5)]
    assert_same_bits(asked.tensor(name, (256, 512)), stored.tensor(name, (256, 512)))


def test_a_nan_is_refused_rather_than_rounded(qwen):
    tensors = {name: t.clone() for name, t in load_file(qwen / "model.safetensors").items()}
    tensors["model.layers.0.mlp.down_proj.weight"][3, 5] = torch.nan
    save_file(tensors, qwen / "model.safetensors")
    with refused("mlp/down holds an infinity or a NaN"):
        open_checkpoint(str(qwen), quantize="nvfp4").tensor(*DOWN)


@pytest.mark.parametrize("option", ["quantize", "random_weights"])
def test_a_recipe_file_overrides_its_base_but_spares_sensitive_matrices(
    pristine_qwen, recipe, option
):
    path = recipe("base = 'fp8'\n[formats]\n'.*/0/mlp/.*' = 'bf16'\n'text/layers/0/.*' = 'q6'")
    checkpoint = open_checkpoint(str(pristine_qwen), **{option: path})
    shapes = parameter_shapes(checkpoint.configs)
    for name, format in {
        "0/mlp/up": Format.DENSE,
        "0/gdn/z": Format.Q6,
        "0/gdn/a_projection": Format.DENSE,
        "1/gdn/z": Format.FP8,
    }.items():
        name = f"text/layers/{name}"
        assert checkpoint.formats(name, shapes[name])[0][1] is format, name


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[formats", "is not a recipe"),
        ("[format]", "unknown field `format`"),
        ("[formats]\n'(' = 'q4'", "is not a recipe: missing \\)"),
        ("[formats]\n'.*' = 'q3'", "format 'q3'; choose from bf16, fp8"),
        ("base = 'int3'\n[formats]", "base 'int3'"),
        ("[formats]\n'mlp/down' = 'q4'", "'mlp/down' matches no matrix"),
        ("[formats]\n'.*norm' = 'q4'", "matches no matrix"),
    ],
)
def test_bad_recipe_files(pristine_qwen, recipe, text, cause):
    with pytest.raises(SettingsError, match=cause):
        open_checkpoint(str(pristine_qwen), quantize=recipe(text))
