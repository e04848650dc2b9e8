"""`--profile auto`, on cards that are only described."""

import re

import pytest

from bench.shapes import write_config
from capyflash.cli.arguments import Arguments
from capyflash.cli.profile import apply_profile
from capyflash.errors import SettingsError
from capyflash.planning import planner
from tests.cli import fake_gpus
from tests.cli.fake_gpus import card
from tests.tiny_models import write_qwen


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def planned(command, tmp_path, monkeypatch):
    """The flags chosen for a real config, once they are seen to give the same plan when typed."""
    monkeypatch.setattr(planner, "free_host_bytes", lambda: 64 << 30)

    def run(model, vram, *typed):
        line = ["plan", write_config(model, tmp_path), "--random-weights", "nvfp4", *typed]
        head, table = command(*line, "--vram-mib", vram, "--profile", "auto").split("\n", 1)
        chosen = head.removeprefix("--profile auto chose: ")
        assert command(*line, "--vram-mib", vram, *chosen.split()) == table
        assert min(map(int, re.search("left free(.*)", table)[1].split())) >= 1024
        return chosen, int(re.search(r"context: (\d+)", table)[1])

    return run


def test_two_16_gb_cards_get_more_context_than_profile_27b_with_nothing_given_up(planned):
    chosen, context = planned("Qwen3.8-27B", "16303,16303")
    assert context > 196608
    for flag in ("--tp 2 --devices 0,1", "--kv-dtype int8", "--spec auto", "--vision"):
        assert flag in chosen
    assert "--tp-split" not in chosen and "--gdn-state-fp16" not in chosen


def test_typed_flags_are_kept_and_the_rest_gives_way_to_them(planned):
    chosen, context = planned("Qwen3.5-0.8B", "3850", "--max-context", 150000, "--spec", "mtp")
    assert context == 150000 and "--spec" not in chosen
    assert re.search("--kv-dtype rk[48]v4", chosen)


@pytest.fixture
def chosen(qwen, monkeypatch, tmp_path):
    def run(cards, *typed):
        fake_gpus.install(monkeypatch, tmp_path, cards)
        arguments = Arguments([str(qwen), "--profile", "auto", *typed])
        apply_profile(arguments)
        return arguments.settings()

    return run


def test_a_small_model_takes_the_freest_card_that_can_run(chosen):
    cards = [card(free=3000), card(free=9000), card(free=24000, capability=(8, 6))]
    settings = chosen(cards)
    assert (settings.tp, settings.device, settings.kv_dtype) == (1, 1, "bf16")
    assert (settings.max_context, settings.kv_capacity) == (4096, 4 * 4096)
    assert chosen(cards, "--tp", "2").devices == (0, 1)
    assert chosen(cards, "--devices", "1,0").tp == 2
    assert chosen(cards, "--prompt", "Hi").max_context is None


def test_with_no_gpu_it_takes_the_cpu(chosen):
    settings = chosen([])
    assert (settings.device, settings.tp, settings.spec) == ("cpu", 1, "auto")


@pytest.mark.parametrize(
    ("cards", "typed", "cause"),
    [
        ([card(capability=(8, 6))], "", "compute capability 8.6"),
        ([card(), card(capability=(8, 6))], "--devices 0,1", "GPU 1 has compute capability"),
        ([card()], "--tp 2", "two usable GPUs"),
        ([card()], "--device 3", "no GPU 3"),
        ([], "--device 0", "no GPU 0"),
        ([card(free=700)], "", "does not fit card 0"),
    ],
)
def test_cards_that_will_not_do(chosen, cards, typed, cause):
    with pytest.raises(SettingsError, match=cause):
        chosen(cards, *typed.split())
