"""`capyflash bench`, and what its JSON tells of the machine."""

import json
from types import SimpleNamespace

import torch

from bench import timing
from capyflash.cli.bench_setup import describe_setup
from capyflash.runtime.settings import Settings
from tests import tiny_models
from tests.cli import fake_gpus
from tests.cli.fake_gpus import card


def test_a_result_has_its_figures_and_settings_but_no_path(command, tmp_path):
    model = tiny_models.write_qwen(tmp_path / "tiny")
    flags = "--device cpu --prompt-tokens 9 --new-tokens 3 --kv-dtype int8 --json"
    flags += " --prefill-precision int8"
    (recipe := tmp_path / "recipe.toml").write_text('base = "bf16"')
    result = command("bench", model, *flags.split(), "--quantize", recipe)
    assert result["settings"]["quantize"] == recipe.name
    assert result["prefill_precisions"] == [["attention", "int8"]]
    assert result["prefill_tok_s"] > 0 and result["decode_tok_s"] > 0
    assert (result["settings"]["model"], result["settings"]["kv_dtype"]) == (model.name, "int8")
    assert result["versions"]["torch"] == torch.__version__ and result["cards"] == []
    assert tmp_path.name not in json.dumps(result)


def test_a_context_that_would_cut_the_reply_short_is_refused(command, tmp_path):
    model = tiny_models.write_qwen(tmp_path / "tiny")
    flags = "--device cpu --prompt-tokens 9 --new-tokens 30 --max-context 12"
    assert "--max-context 12 cannot hold" in command("bench", model, *flags.split(), fails=True)


def test_each_ranks_card_is_described_without_its_serial_number(monkeypatch, tmp_path):
    fake_gpus.install(monkeypatch, tmp_path, [card(), card(link="4, 5, 8, 16", driver="590.1")])
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda source, _: source == 0)
    (tmp_path / "eyes.gguf").touch()
    paths = {"mmproj": str(tmp_path / "eyes.gguf"), "slot_save_path": str(tmp_path / "slots")}
    settings = Settings(model="owner/repository:file", tp=2, devices=(1, 0), **paths)
    setup = describe_setup(settings, [torch.device("cuda", index) for index in settings.devices])
    facts = ("index", "driver", "link_generation", "link_lanes")
    links = [tuple(described[fact] for fact in facts) for described in setup["cards"]]
    assert links == [(1, "590.1", 4, 8), (0, "580.95.05", 5, 16)]
    assert setup["peer_access"] is False
    names = [setup["settings"][name] for name in ("model", "mmproj", "slot_save_path")]
    assert names == ["owner/repository:file", "eyes.gguf", True]
    assert not any(private in json.dumps(setup) for private in ("GPU-", tmp_path.name))


def test_the_timer_of_rounds_sees_their_graphs(emulator, monkeypatch, tmp_path):
    def event(**_):
        return SimpleNamespace(record=int, synchronize=int, elapsed_time=lambda end: 2.5)

    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(timing, "PROMPT_TOKENS", 4)
    monkeypatch.setattr(timing, "_ROUNDS", 2)
    monkeypatch.setattr("capyflash.ranks.leader.warm_up_steps", lambda *_: [])
    model = str(tiny_models.write_qwen(tmp_path))
    settings = Settings(model=model, device=0, max_context=64, prefill_precision="bf16")
    assert timing.round_graph_ms(settings) == 2.5
