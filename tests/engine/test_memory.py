"""The memory plan, and the options that save memory."""

import re
from pathlib import Path

import pytest
import torch

from bench.shapes import write_config
from capyflash.cli.main import main
from capyflash.errors import SettingsError
from capyflash.formats.kv_cache import KV_FORMATS
from capyflash.planning.memory import make_plan
from capyflash.runtime.messages import Budget
from capyflash.runtime.settings import Settings
from tests import tiny_models
from tests.capy_tiny import select_cases, text_cases
from tests.driver import as_row, generate, on_gpu, setups, start

MIB = 1 << 20


def plan(free, devices=("a", "b"), host_free=1 << 20, **settings):
    budgets = [
        Budget("card", f * MIB, 8000 * MIB, 500 * MIB, 80 * MIB, 75 * MIB, MIB, 0, 0) for f in free
    ]
    return make_plan(
        Settings(model="", tp=2, **settings), 262144, budgets, devices, host_free * MIB
    )


def test_an_automatic_cache_is_sized_by_the_fuller_card():
    fixed = 8000 + 500 + 80 + 3 * 75 + 1024
    assert plan((12000, 11000)).max_context == (11000 - fixed) * 64
    assert plan((30000, 30000)).max_context == 262144
    assert plan((30000, 30000), max_concurrency=3).pages == 3 * 4096
    assert plan((24000, 24000), devices=("a", "a")).pages == (24000 - 2 * fixed + 1024) // 2


def test_the_host_cache_keeps_to_its_budget_and_to_the_free_memory(caplog):
    def host_mib(**settings):
        made = plan((16000, 16000), max_context=4096, **settings)
        return made.host_states * 150, made.host_pages * 2

    assert host_mib(host_cache_mib=8192) == (1200, 6992)
    assert host_mib(host_cache_mib=1000, host_state_slots=8, host_kv_mib=8192) == (450, 550)
    assert host_mib(host_cache_mib=0) == (0, 0) and not caplog.text
    assert host_mib(host_free=4000, host_state_slots=8, host_kv_mib=8192) == (1200, 1800)
    assert "shrinking it to 3000 MiB" in caplog.text


def test_what_does_not_fit_is_refused_with_a_setting_that_does():
    with pytest.raises(SettingsError, match=r"does not fit b.*weights 8000.*--max-context 90880 "):
        plan((16000, 10000), max_context=100000)
    assert plan((16000, 10000), max_context=90880).pages == 1420
    contexts = (76480, 76481, 90880)
    assert [plan((16000, 10000), max_context=n).device_states for n in contexts] == [3, 2, 0]
    with pytest.raises(SettingsError, match="--max-context 76480 "):
        plan((16000, 10000), max_context=76481, device_state_slots=3)
    with pytest.raises(SettingsError, match="smaller model"):
        plan((8000, 8000))
    with pytest.raises(SettingsError, match="lower --prefill-chunk"):
        plan((8400, 8400))
    with pytest.raises(SettingsError, match=r"; use a smaller model$"):
        plan((8400, 8400), prefill_chunk=128, device_state_slots=0, quantize="nvfp4")
    with pytest.raises(SettingsError, match="use --max-context 90880 --kv-capacity 90880 "):
        plan((16000, 10000), max_context=100000, kv_capacity=100000)
    with pytest.raises(SettingsError, match="use --kv-capacity 90880 "):
        plan((16000, 10000), max_context=4096, kv_capacity=100000)


def test_the_27b_plan_needs_no_gpu_and_no_weights(tmp_path, capsys):
    command = ["plan", str(write_config("Qwen3.8-27B", tmp_path)), "--random-weights", "nvfp4"]
    command += ["--kv-dtype", "int8", "--max-context", "262144"]
    assert not main([*command, "--tp", "2", "--vram-mib", "16303,16303"])
    rows = {line[:28].strip(): line[28:].split() for line in capsys.readouterr().out.splitlines()}
    assert rows["KV cache, 262144 tokens"] == [str(262144 * 33792 // 2 // MIB)] * 2
    assert main([*command, "--vram-mib", "16303"]) and "--tp 2" in capsys.readouterr().err


def test_the_readme_promises_the_contexts_that_the_plan_gives(tmp_path, capsys):
    quasar = tmp_path / "quasar.toml"
    quasar.write_text("base = 'nvfp4'\n[formats]\n'dflash2/layers/.*/mlp/(gate|up)' = 'nvfp4'\n")
    model, drafter = (str(write_config(f"Qwen3.8-27B{n}", tmp_path)) for n in ("", "-DFlash2"))
    weights = {"QUASAR": [str(quasar), "--drafter", drafter], "`unsloth": ["nvfp4-fp8"]}
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    rows = re.findall(r"\| (QUASAR|`unsloth)[^|]*\| ([\d,]+) \| ([\d,]+) \|", readme)
    assert len(rows) == 6
    for name, context, cards in rows:
        flags = ["--profile", "auto", "--vram-mib", cards, "--random-weights", *weights[name]]
        assert not main(["plan", model, *flags])
        planned = int(re.search(r"KV cache, (\d+) tokens", capsys.readouterr().out)[1])
        assert f"{min(planned, 262144):,}" == context


@setups("cpu-tp1", "gpu-tp1")
@pytest.mark.parametrize("kv_dtype", KV_FORMATS)
def test_every_cache_format_finds_the_needles(capy_tiny, kv_dtype, setup):
    longest = 9000 if on_gpu(setup) else 1100
    needles = select_cases(lambda c: "needle" in c["name"] and len(c["prompt_ids"]) < longest)
    with start(capy_tiny / "model", kv_dtype=kv_dtype, max_context=8448, **setup) as core:
        for case in needles.values():
            assert (
                generate(core, case["prompt_ids"], len(case["greedy_ids"])).tokens
                == case["greedy_ids"]
            )


@setups("cpu-tp2", "gpu-tp1", "gpu-mailbox")
def test_all_the_savings_together_keep_the_answer(capy_tiny, setup):
    case = text_cases()["needle_1k_think"]
    savings = {
        "kv_dtype": "rk4v4",
        "gdn_state_fp16": True,
        "embedding_host": True,
        "embedding_q4": True,
        "prefill_precision": "fp8",
    }
    with start(capy_tiny / "model", max_context=2048, spec="mtp", **savings, **setup) as core:
        assert (
            generate(core, case["prompt_ids"], len(case["greedy_ids"])).tokens == case["greedy_ids"]
        )


@setups("cpu-tp1", "gpu-tp1")
def test_yarn_equals_that_of_transformers(tmp_path, setup):
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = tiny_models.write_llama(tmp_path)
    config = AutoConfig.from_pretrained(folder)
    trained, prompt = config.max_position_embeddings, list(range(200))
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config.rope_parameters |= {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": trained,
    }
    config.max_position_embeddings *= 4
    scaled = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    with start(folder, rope_yarn_factor=4, max_context=4 * trained, **setup) as core:
        got = as_row(generate(core, prompt, 1, top_logprobs=core.token_count).logprobs[0])
    with torch.no_grad():
        rows = [
            model(torch.tensor([prompt])).logits[0, -1, : len(got)] for model in (scaled, plain)
        ]
    right, unscaled = (float((got - row.log_softmax(0)).abs().max()) for row in rows)
    assert right < (0.3 if on_gpu(setup) else 1e-3) and unscaled > 3 * right
