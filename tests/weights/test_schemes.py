"""Quantised Hugging Face checkpoints, against `compressed-tensors` wherever it has an opinion."""

import json

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.entrypoints.convert import AutoAWQConverter, FP8BlockDequantizer
from safetensors.torch import save_file

from capyflash.formats.matrix import Format
from capyflash.weights.architecture import Architecture
from capyflash.weights.huggingface.folder import Folder
from capyflash.weights.huggingface.shards import Shards
from capyflash.weights.open import open_checkpoint
from capyflash.weights.parameters import list_parameters
from tests.driver import as_row, generate, on_gpu, setups, start
from tests.tiny_models import write_qwen
from tests.weights import releases
from tests.weights.checks import DEVICES, assert_blocks_match_the_whole, assert_same_bits, refused
from tests.weights.parameters import parameter_shapes

NAME, MODULE = "text/layers/0/mlp/down", "model.layers.0.mlp.down_proj"
SHAPE = HEIGHT, WIDTH = (200, 384)


@pytest.fixture(scope="module")
def compressed(pristine_qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")
    return folder, releases.compress(pristine_qwen, folder, releases.EVERY_SCHEME)


@pytest.fixture
def one_module(tmp_path):
    def write(tensors, **quantization):
        named = {f"{MODULE}.{role}": tensor.contiguous() for role, tensor in tensors.items()}
        save_file(named, tmp_path / "model.safetensors")
        config = {"model_type": "qwen3_5_text", "quantization_config": quantization}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return open_checkpoint(str(tmp_path))

    torch.manual_seed(0)
    return write


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def e4m3(*shape):
    return (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)


def gptq(group=128):
    groups = WIDTH // group
    return {
        "qweight": words(WIDTH // 8, HEIGHT),
        "qzeros": words(groups, HEIGHT // 8),
        "scales": torch.rand(groups, HEIGHT).half(),
        "g_idx": torch.arange(WIDTH, dtype=torch.int32) // group,
    }


def modelopt_nvfp4():
    return {
        "weight": words(HEIGHT, WIDTH // 8).view(torch.uint8),
        "weight_scale": e4m3(HEIGHT, WIDTH // 16).float().abs().to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(3e-4),
        "input_scale": torch.tensor(0.25),
    }


def assert_reads_as(checkpoint, format, expected, device="cpu"):
    assert checkpoint.formats(NAME, SHAPE) == [(range(HEIGHT), format)]
    assert torch.equal(checkpoint.tensor(NAME, SHAPE), expected)
    assert_blocks_match_the_whole(checkpoint, NAME, SHAPE, device)


def assert_gives_logits(folder, meant, setup):
    prompt = torch.randint(200, (40,), generator=torch.Generator().manual_seed(0)).tolist()
    with start(folder, **setup) as core:
        reply = generate(core, prompt, 6, top_logprobs=core.token_count)
    with torch.no_grad():
        logits = meant(torch.tensor([prompt + reply.tokens[:-1]])).logits[0, -6:]
    want = logits[:, : core.token_count].log_softmax(1)
    got = torch.stack([as_row(logprobs) for logprobs in reply.logprobs])
    error = float((got - want).square().mean().sqrt() / want.std())
    assert error < (0.04 if on_gpu(setup) else 1e-4)


@setups("cpu-tp1", "cpu-tp2", "gpu-tp1", "gpu-mailbox")
def test_compressed_tensors_checkpoints_give_its_logits(compressed, setup):
    assert_gives_logits(*compressed, setup)


@setups("cpu-tp1", "gpu-mailbox")
def test_so_do_its_three_and_eight_bit_codes(pristine_qwen, tmp_path, setup):
    meant = releases.compress(pristine_qwen, tmp_path, releases.OTHER_WIDTHS)
    assert_gives_logits(tmp_path, meant, setup)


@setups("cpu-tp1", "gpu-tp1")
@pytest.mark.parametrize("bits", [3, 8])
def test_gptq_checkpoints_give_the_logits_of_their_values(pristine_qwen, tmp_path, bits, setup):
    assert_gives_logits(tmp_path, releases.write_gptq(pristine_qwen, tmp_path, bits), setup)


@setups("cpu-tp1", "gpu-mailbox")
@pytest.mark.parametrize(
    "scheme", [pytest.param("nvfp4", marks=pytest.mark.emulated), "fp8", "int4"]
)
def test_compressed_experts_of_one_module_each_give_their_logits(tmp_path, scheme, setup):
    # Every token visits all three, since rounding would tip a close choice of a random router.
    source, folder = write_qwen(tmp_path / "source", experts=3), tmp_path / "compressed"
    meant = releases.compress(source, folder, releases.EXPERT_SCHEMES[scheme])
    assert_gives_logits(folder, meant, setup)


@pytest.mark.parametrize("device", DEVICES)
def test_compressed_tensors_weights_keep_their_values(compressed, tmp_path, caplog, device):
    folder, meant = compressed
    meant.save_pretrained(tmp_path)
    packed, plain, seen = open_checkpoint(str(folder)), open_checkpoint(str(tmp_path)), set()
    for name, shape in parameter_shapes(packed.configs).items():
        format = packed.formats(name, shape)[0][1] if len(shape) == 2 else Format.DENSE
        # The package divides NVFP4's two scales first, and so rounds twice.
        rtol = 2e-7 if format is Format.NVFP4 else 0
        assert torch.allclose(packed.tensor(name, shape), plain.tensor(name, shape), rtol, 0), name
        if format is not Format.DENSE:
            assert_blocks_match_the_whole(packed, name, shape, device)
            seen.add(format)
    assert seen == {Format.NVFP4, Format.FP8, Format.FP8_GROUPS, Format.Q4, Format.Q4_ZEROS}
    assert "capyflash" not in {record.name.partition(".")[0] for record in caplog.records}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("group", [32, 128])
def test_awq(one_module, group, device):
    tensors = gptq(group) | {"qweight": words(WIDTH, HEIGHT // 8)}
    del tensors["g_idx"]
    codes, scales, zeros = AutoAWQConverter(group_size=group)._convert_gemm_module(**tensors)
    expected = (codes.view(HEIGHT, -1, group) - zeros[..., None]) * scales[..., None].float()
    checkpoint = one_module(tensors, quant_method="awq", version="GEMM", group_size=group)
    assert_reads_as(checkpoint, Format.Q4_ZEROS, expected.flatten(1), device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("config", "group", "format"),
    [
        ({"sym": True}, 128, Format.Q4),
        ({"sym": True}, WIDTH, Format.Q4),
        ({"sym": True}, 32, Format.Q4_ZEROS),
        ({"sym": False}, 64, Format.Q4_ZEROS),
        ({"sym": False, "checkpoint_format": "gptq_v2"}, 128, Format.Q4_ZEROS),
    ],
)
def test_gptq(one_module, config, group, format, device):
    tensors = gptq(group)
    n, k = torch.meshgrid(torch.arange(HEIGHT), torch.arange(WIDTH), indexing="ij")
    codes = tensors["qweight"][k // 8, n] >> 4 * (k % 8) & 15
    zeros = tensors["qzeros"][k // group, n // 8] >> 4 * (n % 8) & 15
    zeros = 8 if config["sym"] else zeros + ("checkpoint_format" not in config)
    expected = (codes - zeros) * tensors["scales"][k // group, n].float()
    assert_reads_as(one_module(tensors, quant_method="gptq", **config), format, expected, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("bits", "sym", "format"),
    [(3, True, Format.Q4), (3, False, Format.Q4_ZEROS), (8, True, Format.Q8)],
)
def test_gptq_of_other_widths(one_module, caplog, bits, sym, format, device):
    def stream(words):
        """Each row's fields, from one long integer."""
        rows = [int.from_bytes(row.numpy().tobytes(), "little") for row in words.contiguous()]
        starts = range(0, 32 * words.shape[1], bits)
        return torch.tensor([[row >> start & 2**bits - 1 for start in starts] for row in rows])

    tensors = gptq() | {"qweight": words(WIDTH * bits // 32, HEIGHT)}
    tensors["qzeros"] = words(WIDTH // 128, -(-HEIGHT * bits // 32))
    zeros = 2 ** (bits - 1) if sym else stream(tensors["qzeros"])[:, :HEIGHT].T[..., None] + 1
    codes = stream(tensors["qweight"].T).view(HEIGHT, -1, 128)
    expected = ((codes - zeros) * tensors["scales"].T[..., None].float()).flatten(1)
    checkpoint = one_module(tensors, quant_method="gptq", bits=bits, sym=sym)
    assert_reads_as(checkpoint, format, expected, device)
    assert ("take 4 bits on the GPU" in caplog.text) == (bits == 3)


@pytest.mark.parametrize("device", DEVICES)
def test_compressed_tensors_integers_of_other_widths(pristine_qwen, tmp_path, device):
    grouped = releases.INT4 | {"group_size": 64}
    schemes = {
        "re:.*gate_proj": grouped | {"num_bits": 3},
        "re:.*up_proj": grouped | {"num_bits": 3, "symmetric": False},
        "re:.*down_proj": grouped | {"num_bits": 8},
    }
    mlp = releases.compress(pristine_qwen, tmp_path, schemes).model.layers[0].mlp
    checkpoint = open_checkpoint(str(tmp_path))
    for role, format in {"gate": Format.Q4, "up": Format.Q4_ZEROS, "down": Format.Q8}.items():
        expected = getattr(mlp, f"{role}_proj").weight
        key = f"text/layers/0/mlp/{role}", tuple(expected.shape)
        assert checkpoint.formats(*key)[0][1] is format
        assert torch.allclose(checkpoint.tensor(*key), expected, rtol=2**-11, atol=0)
        assert_blocks_match_the_whole(checkpoint, *key, device)


@pytest.mark.parametrize("device", DEVICES)
def test_w8a8(one_module, device):
    codes, scales = words(HEIGHT, WIDTH // 4).view(torch.int8), torch.rand(HEIGHT, 1).bfloat16()
    tensors = {"weight": codes, "weight_scale": scales}
    checkpoint = one_module(tensors, quant_method="compressed-tensors")
    assert_reads_as(checkpoint, Format.Q8, codes * scales.float(), device)


@pytest.mark.parametrize("device", DEVICES)
def test_block_fp8_with_a_short_last_block_and_scales_below_float16(one_module, caplog, device):
    codes, scales = e4m3(*SHAPE), (torch.rand(2, 3) * torch.tensor([1e-9, 1e-7, 1e-4])).bfloat16()
    oracle = FP8BlockDequantizer(dtype=torch.float32)
    expected = oracle._create_dequantized_weight(codes, scales.float())
    tensors = {"weight": codes, "weight_scale_inv": scales}
    checkpoint = one_module(tensors, quant_method="fp8", weight_block_size=[128, 128])
    assert_reads_as(checkpoint, Format.FP8_GROUPS, expected, device)
    assert not caplog.records


def test_scales_that_must_be_rounded_say_so_once(one_module, caplog):
    codes, scales = e4m3(*SHAPE), torch.rand(1, 3)
    checkpoint = one_module({"weight": codes, "weight_scale_inv": scales}, quant_method="fp8")
    expected = codes.float() * scales.repeat_interleave(128, dim=1)
    for _ in range(2):
        assert torch.allclose(checkpoint.tensor(NAME, SHAPE), expected, rtol=2**-11, atol=0)
    assert caplog.text.count("rounded to float16") == 1


@pytest.mark.parametrize("device", DEVICES)
def test_modelopt_fp8(one_module, device):
    codes, scale = e4m3(*SHAPE), torch.tensor(1.234567e-3)
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.5)}
    checkpoint = one_module(tensors, quant_method="modelopt")
    assert_reads_as(checkpoint, Format.FP8, codes.float() * scale, device)


def fp8_group(**activations):
    weights = {"num_bits": 8, "type": "float"}
    return {"config_groups": {"0": {"weights": weights, "input_activations": activations or None}}}


@pytest.mark.parametrize(
    ("kind", "calibrated", "config", "bits"),
    [
        ("nvfp4", True, {}, 4),
        ("nvfp4", False, {}, 16),
        ("fp8", True, {}, 8),
        ("fp8", False, fp8_group(dynamic=True), 8),
        ("fp8", False, {"activation_scheme": "dynamic"}, 8),
        ("fp8", False, fp8_group(dynamic=False), 16),
        ("fp8", False, fp8_group(), 16),
    ],
)
def test_inputs_may_be_rounded_only_as_the_release_says(one_module, kind, calibrated, config, bits):
    fp8 = {"weight": e4m3(*SHAPE), "weight_scale": torch.ones(1), "input_scale": torch.ones(1)}
    tensors = fp8 if kind == "fp8" else modelopt_nvfp4()
    if not calibrated:
        del tensors["input_scale"]
    assert one_module(tensors, **config).activation_bits(NAME, SHAPE) == bits


def test_modelopt_nvfp4_scales_multiply(one_module, caplog):
    tensors = modelopt_nvfp4()
    expected = unpack_fp4_from_uint8(tensors["weight"], *SHAPE, dtype=torch.float32)
    expected *= tensors["weight_scale"].float().repeat_interleave(16, dim=1)
    checkpoint = one_module(tensors, quant_method="modelopt")
    assert torch.allclose(checkpoint.tensor(NAME, SHAPE), expected * 3e-4, rtol=2e-7, atol=0)
    assert checkpoint.input_divisor(NAME, SHAPE) == 4
    assert_blocks_match_the_whole(checkpoint, NAME, SHAPE)
    assert caplog.text.count("reciprocals") == 1


def test_quantised_experts_are_found_one_module_each(tmp_path):
    roles, modules = gptq(), (MODULE, "model.layers.0.mlp.experts.1.up_proj")
    tensors = {f"{module}.{role}": roles[role].clone() for module in modules for role in roles}
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"model_type": "qwen3_5_moe_text", "quantization_config": {"quant_method": "gptq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = open_checkpoint(str(tmp_path))
    expert = checkpoint.tensor("text/layers/0/moe/experts/1/up", SHAPE)
    assert_same_bits(expert, checkpoint.tensor(NAME, SHAPE))


@pytest.mark.parametrize(
    ("make", "change", "cause"),
    [
        (gptq, {"g_idx": torch.arange(WIDTH).int() % 3}, "g_idx permutes the groups"),
        (gptq, {"scales": torch.ones(24, HEIGHT)}, "scales has 24 scales for 384 weights"),
        (gptq, {"scales": torch.ones(0, HEIGHT)}, "scales has 0 scales"),
        (gptq, {"scales": torch.ones(())}, r"scales has shape \[\]"),
        (gptq, {"scales": torch.full((3, HEIGHT), torch.nan)}, "scales holds an invalid value"),
        (gptq, {"qweight": words(WIDTH // 2, HEIGHT)}, r"qweight has shape \[192, 200\]"),
        (gptq, {"qweight": words(WIDTH // 4, HEIGHT)}, "8-bit codes with zero points"),
        (gptq, {"qzeros": None}, "has no tensor .*down_proj.qzeros"),
        (modelopt_nvfp4, {"pre_quant_scale": torch.ones(WIDTH)}, "tensor 'pre_quant_scale'"),
        (modelopt_nvfp4, {"weight_scale": torch.ones(HEIGHT, 12).byte()}, "quantised as U8"),
        (modelopt_nvfp4, {"weight_scale_2": torch.zeros(())}, "scale_2 holds an invalid value"),
        (modelopt_nvfp4, {"weight_scale_2": None}, "has no tensor .*weight_scale_2"),
        (dict, {"weight": e4m3(*SHAPE)}, "has no tensor .*weight_scale"),
        (dict, {"weight": torch.ones(SHAPE), "weight_scale": torch.ones(1)}, "'weight_scale'"),
        (
            dict,
            {"weight": torch.full(SHAPE, torch.nan).to(torch.float8_e4m3fn)}
            | {"weight_scale": torch.ones(1)},
            "weight holds an invalid value",
        ),
    ],
)
def test_modules_that_cannot_be_read_are_refused_by_name(one_module, make, change, cause):
    tensors = {role: tensor for role, tensor in (make() | change).items() if tensor is not None}
    with refused(cause):
        one_module(tensors, quant_method="gptq").tensor(NAME, SHAPE)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 2}, "2-bit gptq"),
        ({"quant_method": "gptq", "bits": 8}, "8-bit gptq with zero points"),
        ({"quant_method": "awq", "bits": 8}, "8-bit awq"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin' layout"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"sym": True}}}, "symmetry differs"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv' layout"),
        ({"quant_method": "fp8", "weight_block_size": [0, 0]}, "'fp8' in an unknown form"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"config_groups": {"a": {"weights": {"num_bits": 5}}}}, "5-bit 'int' weights"),
    ],
)
def test_methods_that_cannot_be_read_are_refused_on_opening(one_module, config, cause):
    with refused(cause):
        one_module({"weight": torch.ones(1)}, **config)


def test_the_real_quantisation_configs_are_accepted(third_party):
    folders = sorted((third_party / "qwen").glob("*-NVFP4"))
    methods = [Folder(folder).quantization().quant_method for folder in folders]
    assert methods == ["modelopt", "modelopt", "compressed-tensors"]


def test_every_tensor_of_a_real_release_is_used_or_knowingly_ignored(
    third_party, tmp_path, monkeypatch
):
    listing = third_party / "qwen/unsloth-Qwen3.8-27B-NVFP4"
    checkpoint = open_checkpoint(str(releases.write_hollow(listing, tmp_path)))
    used, view = set(), Shards.view
    monkeypatch.setattr(Shards, "view", lambda self, name: used.add(name) or view(self, name))
    for parameter in list_parameters(Architecture.of(checkpoint.configs), None):
        name, shape = parameter.name, parameter.shape
        if parameter.is_matrix:
            checkpoint.matrix(name, shape, range(1), range(shape[1]), torch.device("cpu"))
            checkpoint.input_divisor(name, shape)
        else:
            checkpoint.tensor(name, shape)
    ignored = releases.read_tensor_list(listing).keys() - used
    assert {name.rpartition(".")[2] for name in ignored} == {"k_scale", "v_scale"}


def test_a_file_larger_than_memory_opens(third_party, tmp_path):
    folder = releases.write_hollow(third_party / "qwen/Qwen3.6-35B-A3B", tmp_path)
    assert (folder / "model.safetensors").stat().st_size > 70e9
    assert not open_checkpoint(str(folder)).tensor("text/final_norm", (2048,)).any()
