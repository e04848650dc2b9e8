"""--prefill-precision and --tp-ar-payload: what each rounds, and what it must leave alone."""

import logging
from collections import Counter

import pytest
import torch

from capyflash.doctor.kernels import rounding
from capyflash.doctor.kernels.deviation import error, failures
from capyflash.doctor.kernels.samples import GPU
from capyflash.executor.prefill_precision import products_work
from capyflash.formats.matrix import Format
from capyflash.ops.nvfp4 import round_to_nvfp4
from capyflash.ops.payload import add_payloads, pack_payload
from tests import tiny_models
from tests.driver import as_row, generate, setups, start

gpu, emulated = pytest.mark.gpu, pytest.mark.emulated
PROMPT = torch.randint(200, (600,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.write_llama(tmp_path_factory.mktemp("llama"))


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


@pytest.mark.parametrize(("precision", "most"), [("auto", 0), ("fp8", 0.05), ("nvfp4", 0.15)])
def test_the_cpu_rounds_long_prompts_only_when_told_to(model, precision, most):
    exact, rounded = (
        last_rows(model, (128, 300), device="cpu", quantize="nvfp4", prefill_precision=name)
        for name in ("bf16", precision)
    )
    assert torch.equal(rounded[0], exact[0])
    assert most / 10 <= error(rounded[1], exact[1]) <= most


@setups("cpu-tp2", "gpu-mailbox", "gpu-nccl", emulated=["gpu-mailbox"])
def test_int8_payloads_touch_long_prompts_only(model, setup):
    exact, rounded = (
        last_rows(model, (256, 600), tp_ar_payload=name, **setup) for name in ("bf16", "int8")
    )
    assert torch.equal(rounded[0], exact[0])
    assert 0 < error(rounded[1], exact[1]) < 0.01


@pytest.mark.parametrize(
    ("recipe", "asked", "capability", "broken", "expected"),
    [
        ("nvfp4", "auto", 12, (), "Nvfp4Prefill"),
        ("nvfp4", "auto", 9, (), "Fp8Prefill"),
        ("nvfp4", "auto", 12, ("nvfp4",), "Fp8Prefill"),
        ("nvfp4", "nvfp4", 9, ("nvfp4", "fp8"), "NoneType"),
        ("fp8", "auto", 12, (), "Fp8Prefill"),
        ("groupwise-int", "auto", 12, (), "NoneType"),
        ("groupwise-int", "fp8", 12, (), "Fp8Prefill"),
    ],
)
def test_the_choice_and_its_fallbacks(
    emulator, model, monkeypatch, caplog, recipe, asked, capability, broken, expected
):
    from tests.emulator.cublas import STAND_INS, scaled_mm

    def faulty(a, b, a_scales, *rest, **options):
        """A GEMM that expects its 4-bit scales in another order, and has no FP8."""
        if a.dtype == torch.float4_e2m1fn_x2 and "nvfp4" in broken:
            a_scales = a_scales.view(torch.uint8).roll(1).view(a_scales.dtype)
        elif "fp8" in broken:
            raise RuntimeError("not supported")
        return scaled_mm(a, b, a_scales, *rest, **options)

    monkeypatch.setitem(STAND_INS, "_scaled_mm", faulty)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    settings = {"quantize": recipe, "prefill_precision": asked, "prefill_chunk": 256}
    with start(model, device=0, max_context=144, **settings) as core:
        layers = core._ranks.worker.assembly.model.sublayers
        kinds = Counter(type(w.lossy).__name__ for layer in layers for w in layer.expandable)
    assert kinds == {expected: 8}
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert [message.split()[4] for message in warnings] == [*broken]
