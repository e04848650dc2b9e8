"""--prefill-precision and --tp-ar-payload: what each rounds, and what it must leave alone."""

import logging

import pytest
import torch

from capyflash.device.devices import Device
from capyflash.device.extension import kernels
from capyflash.device.side_stream import SideStream
from capyflash.doctor.kernels import rounding
from capyflash.doctor.kernels.deviation import error, failures
from capyflash.doctor.kernels.samples import GPU, random_matrix, weight_of
from capyflash.executor.prefill_precision import set_prefill_precision
from capyflash.executor.product_check import products_work
from capyflash.formats.matrix import Format
from capyflash.model import layers
from capyflash.ops.int8 import rotate, round_to_int8
from capyflash.ops.nvfp4 import round_to_nvfp4
from capyflash.ops.payload import add_payloads, pack_payload
from capyflash.weights.recipes import find_recipe, usual_activation_bits
from tests import tiny_models
from tests.driver import as_row, generate, setups, start

gpu, emulated = pytest.mark.gpu, pytest.mark.emulated
PROMPT = torch.randint(200, (600,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def experts_model(tmp_path_factory):
    depth = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return tiny_models.write_qwen(tmp_path_factory.mktemp("experts"), experts=4, **depth)


def last_rows(model, lengths, **settings):
    with start(model, prefix_reuse=False, **settings) as core:
        replies = [generate(core, PROMPT[:n], 1, top_logprobs=core.token_count) for n in lengths]
    return [as_row(reply.logprobs[0]) for reply in replies]


def test_tokens_are_rounded_as_compressed_tensors_rounds_them():
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    rule = preset_name_to_scheme("NVFP4", []).input_activations
    x = torch.randn(9, 1, 512, generator=torch.Generator().manual_seed(0)) ** 3
    for token, ours in zip(x, round_to_nvfp4(x[:, 0]), strict=True):
        divisor = 448 * 6 / token.abs().max()[None]
        scales, zeros = compute_dynamic_scales_and_zp(token, rule, None, divisor)
        assert (
            error(ours, fake_quantize(token, scales, zeros, rule, global_scale=divisor)[0]) < 1e-6
        )


def test_the_rotation_is_a_hadamard_matrix_that_tames_an_outlier():
    matrix = rotate(torch.eye(64))
    assert (matrix.abs() == 1 / 8).all() and (matrix @ matrix.T).equal(torch.eye(64))
    x = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0))
    x[:, 7] = 100
    steps = x.abs().amax(1, keepdim=True) / 127
    assert error(round_to_int8(x), rotate(x)) < error((x / steps).round() * steps, x) / 5


def test_a_payload_is_within_half_a_step():
    shares = torch.randn(2, 1, 5, 208, generator=torch.Generator().manual_seed(0)) ** 3
    payloads = [pack_payload(share) for share in shares]
    assert len(payloads[0]) < 0.57 * 2 * shares[0].numel()
    misses = (add_payloads(*payloads, shares.shape[1:]) - shares.sum(0)).view(-1, 16).abs()
    assert (misses <= shares.view(2, -1, 16).abs().amax(2, keepdim=True).sum(0) / 252).all()


@gpu
@emulated
@pytest.mark.parametrize("format", [Format.FP8, Format.NVFP4, Format.Q5], ids=lambda f: f.name)
def test_fp8_products(format):
    assert products_work("fp8", GPU)
    assert not failures(rounding.fp8_prefill(format, 352, 2320))


@gpu
@emulated
def test_nvfp4_operands():
    assert not failures(rounding.nvfp4_operands(288, 4416))


@pytest.mark.parametrize(
    ("precision", "most"), [("auto", 0), ("int8", 0.015), ("fp8", 0.05), ("nvfp4", 0.15)]
)
def test_the_cpu_rounds_long_prompts_only_when_told_to(model, precision, most):
    exact, rounded = (
        last_rows(model, (128, 300), device="cpu", quantize="nvfp4", prefill_precision=name)
        for name in ("bf16", precision)
    )
    assert torch.equal(rounded[0], exact[0])
    assert most / 10 <= error(rounded[1], exact[1]) <= most


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@setups("cpu-tp1", "gpu-tp1", "gpu-mailbox", "gpu-nccl")
def test_a_hybrid_with_experts_reads_a_prompt_in_eight_bits(experts_model, setup, precision):
    exact, rounded = (
        last_rows(experts_model, (600 if setup.get("devices") else 260,), **settings, **setup)[0]
        for settings in ({}, {"prefill_precision": precision})
    )
    assert 0 < error(rounded, exact) < 0.05


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@setups("cpu-tp1", "gpu-tp1", "gpu-peer")
def test_an_early_chunk_leaves_out_only_what_nothing_reads(model, setup, precision, monkeypatch):
    """Scoring the prompt needs every layer of every chunk, and so gives the reference."""
    settings = {"prefill_chunk": 640, "prefill_precision": precision, "kv_dtype": "int8"}
    calls, attend = [], layers.attend
    monkeypatch.setattr(layers, "attend", lambda *args: calls.append(len(args[0])) or attend(*args))
    with start(model, prefix_reuse=False, **settings, **setup) as core:
        results = []
        for listener in (None, lambda position, logits: None):
            calls.clear()
            reply = generate(core, PROMPT + PROMPT[:60], 3, top_logprobs=5, prompt_logits=listener)
            results.append((reply.logprobs, sum(rows for rows in calls if rows > 128)))
    (short, attended), (whole, all_attended) = results
    assert short == whole and all_attended - attended == 640


def test_a_copy_written_ahead_is_awaited_before_its_product(emulator, model, monkeypatch):
    """Here the side stream does nothing until it is joined, so a copy read too soon is empty."""
    settings = {"device": 0, "prefill_precision": "int8", "max_context": 192}
    monkeypatch.setattr("capyflash.ranks.leader.warm_up_steps", lambda *_: [])
    [want] = last_rows(model, (130,), **settings)
    side, queued, delayed, expand = 7, [], [], kernels().expand_int8

    def join(*_):
        while queued:
            delayed.append(expand(**queued.pop(0), stream=0))

    def launch(stream, **args):
        queued.append(args) if stream == side else expand(**args, stream=stream)

    monkeypatch.setattr(SideStream, "fork", lambda *_: side)
    monkeypatch.setattr(SideStream, "join", join)
    monkeypatch.setattr(kernels(), "expand_int8", launch)
    [got] = last_rows(model, (130,), **settings)
    assert torch.equal(got, want) and delayed and not queued


@gpu
@emulated
@pytest.mark.parametrize("precision", ["int8", "fp8", "nvfp4"])
def test_the_makers_of_tokens_round_them_for_their_products(tmp_path, monkeypatch, precision):
    """Only SwiGLU's results in int8 need a pass of their own, since the product makes those."""
    depth = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    model = tiny_models.write_qwen(tmp_path, linear_num_value_heads=2, **depth)
    if not products_work(precision, GPU):
        pytest.skip(f"this GPU has no {precision} products")
    widths, round_tokens = [], kernels().round_tokens
    settings = {"quantize": "nvfp4", "prefill_precision": precision, "max_context": 320}
    monkeypatch.setattr("capyflash.ranks.leader.warm_up_steps", lambda *_: [])
    with start(model, device=0, prefix_reuse=False, **settings) as core:
        monkeypatch.setattr(
            kernels(),
            "round_tokens",
            lambda x, **rest: widths.append(x.shape[1]) or round_tokens(x=x, **rest),
        )
        got = as_row(generate(core, PROMPT[:260], 1, top_logprobs=core.token_count).logprobs[0])
    assert widths == [256] * (precision == "int8")
    [want] = last_rows(model, (260,), device="cpu", **settings)
    assert error(got, want) < {"int8": 0.02, "fp8": 0.05, "nvfp4": 0.15}[precision]


@setups("cpu-tp2", "gpu-peer", "gpu-mailbox", "gpu-nccl", emulated=["gpu-mailbox"])
def test_int8_payloads_touch_long_prompts_only(model, setup):
    exact, rounded = (
        last_rows(model, (256, 600), tp_ar_payload=name, **setup) for name in ("bf16", "int8")
    )
    assert torch.equal(rounded[0], exact[0])
    assert 0 < error(rounded[1], exact[1]) < 0.01


@pytest.mark.parametrize(
    ("kv_dtype", "asked", "expected"),
    [
        ("int8", "int8", True),
        ("int8", "bf16", False),
        ("int8", "auto", False),
        ("bf16", "int8", False),
    ],
)
def test_the_cpu_attends_in_eight_bits_when_told_to(model, monkeypatch, kv_dtype, asked, expected):
    seen, attend = set(), layers.attend
    monkeypatch.setattr(layers, "attend", lambda *args: seen.add(args[6]) or attend(*args))
    last_rows(model, (260,), device="cpu", kv_dtype=kv_dtype, prefill_precision=asked)
    assert seen == {expected}


def break_products(monkeypatch, broken):
    from tests.emulator.cublas import STAND_INS, scaled_mm

    def faulty(a, b, a_scales, *rest, **options):
        """A GEMM that expects its 4-bit scales in another order, or has no FP8."""
        if a.dtype == torch.float4_e2m1fn_x2 and "nvfp4" in broken:
            a_scales = a_scales.view(torch.uint8).roll(1).view(a_scales.dtype)
        elif a.dtype == torch.float8_e4m3fn and "fp8" in broken:
            raise RuntimeError("not supported")
        return scaled_mm(a, b, a_scales, *rest, **options)

    monkeypatch.setitem(STAND_INS, "_scaled_mm", faulty)
    if "int8" in broken:
        monkeypatch.setattr(kernels(), "int8_gemm", lambda out, **_: out.zero_())


@pytest.mark.parametrize(
    ("recipe", "asked", "capability", "broken", "expected"),
    [
        ("nvfp4", "auto", (12, 0), (), "nvfp4"),
        ("nvfp4", "auto", (9, 0), (), "fp8"),
        ("nvfp4", "auto", (8, 9), (), "int8"),
        ("nvfp4", "auto", (8, 6), (), "int8"),
        ("nvfp4", "auto", (12, 0), ("nvfp4",), "int8"),
        ("nvfp4", "auto", (12, 0), ("nvfp4", "int8"), "fp8"),
        ("nvfp4", "nvfp4", (9, 0), ("nvfp4", "fp8", "int8"), None),
        ("fp8", "auto", (12, 0), (), "int8"),
        ("groupwise-int", "auto", (12, 0), (), None),
        ("groupwise-int", "fp8", (12, 0), (), "fp8"),
        ("groupwise-int", "int8", (9, 0), (), "int8"),
        ("groupwise-int", "int8", (9, 0), ("int8",), None),
    ],
)
def test_the_choice_and_its_fallbacks(
    emulator, monkeypatch, caplog, recipe, asked, capability, broken, expected
):
    break_products(monkeypatch, broken)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    format = find_recipe(recipe).format_of("text/layers/0/mlp/down")
    assert chosen_for(format, asked) == expected
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert [message.split()[4] for message in warnings] == [*broken]


@pytest.mark.parametrize(
    ("format", "asked", "capability", "for_a_projection", "for_experts"),
    [
        (Format.GGUF_Q6_K, "auto", (9, 0), "int8", "int8"),
        (Format.GGUF_Q2_K, "auto", (9, 0), "int8", "int8"),
        (Format.NVFP4, "auto", (12, 0), "nvfp4", "int8"),
        (Format.NVFP4, "auto", (9, 0), "fp8", None),
        (Format.Q4, "fp8", (12, 0), "fp8", None),
        (Format.DENSE, "int8", (8, 6), "int8", "int8"),
    ],
)
def test_the_choice_for_gguf_and_for_experts(
    emulator, monkeypatch, format, asked, capability, for_a_projection, for_experts
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert chosen_for(format, asked) == for_a_projection
    assert chosen_for(format, asked, as_bank=True) == for_experts


@pytest.mark.parametrize("broken", [False, True])
def test_the_trial_of_int8_covers_both_shapes_of_tile(emulator, monkeypatch, broken):
    gemm = kernels().int8_gemm

    def faulty(out, wide, **rest):
        return out.zero_() if wide is broken else gemm(out=out, wide=wide, **rest)

    monkeypatch.setattr(kernels(), "int8_gemm", faulty)
    assert chosen_for(Format.Q4, "int8") is None


@pytest.mark.parametrize("kernel", ["int8_experts_swiglu", "int8_experts_down"])
def test_experts_whose_int8_is_wrong_stay_in_bf16(emulator, monkeypatch, caplog, kernel):
    monkeypatch.setattr(kernels(), kernel, lambda out, **_: out.zero_())
    assert chosen_for(Format.Q4, "int8", as_bank=True) is None
    assert "no working int8 experts" in caplog.text
    assert chosen_for(Format.Q4, "int8") == "int8"


def chosen_for(format, asked, as_bank=False):
    weight = weight_of([random_matrix(format, 32, 256, GPU)], GPU)
    weight.activation_bits = usual_activation_bits(format)
    weights, banks = ([], [weight]) if as_bank else ([weight], [])
    set_prefill_precision(weights, asked, Device(torch.device("cuda", 0), 1, "spin"), banks)
    return weight.lossy and weight.lossy.name
