"""`--profile auto`, on cards that are only described."""

import re

import pytest

from bench.shapes import write_config
from capyflash.cli.arguments import Arguments
from capyflash.cli.profile import apply_profile
from capyflash.errors import SettingsError
from capyflash.planning import planner
from capyflash.ranks.cards import find_cards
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

    def run(model, vram, *flags):
        line = ["plan", write_config(model, tmp_path), "--random-weights", "nvfp4", *flags]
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


def test_weight_only_formats_get_int8_prefill_unless_the_user_chose(planned):
    def chosen(recipe, *flags):
        return planned("Qwen3.5-0.8B", "8000", "--random-weights", recipe, "--spec", "off", *flags)[
            0
        ]

    assert "--prefill-precision int8" in chosen("groupwise-int")
    assert "--prefill-precision" not in chosen("groupwise-int", "--prefill-precision", "bf16")
    assert "--prefill-precision" not in chosen("nvfp4") + chosen("bf16")


def split_of(chosen):
    shares = re.search(r"--tp-split (\d+),(\d+)", chosen)
    return tuple(map(int, shares.groups())) if shares else (8, 8)


def test_the_tower_leaves_a_card_that_holds_a_desktop(planned):
    chosen, _ = planned("Qwen3.5-0.8B", "3000,3400", "--tp", 2, "--spec", "off")
    assert "--vision-device 1" in chosen
    chosen, _ = planned("Qwen3.5-0.8B", "3400,3000", "--tp", 2, "--spec", "off")
    assert "--vision " in chosen and "--vision-device" not in chosen


def test_the_larger_card_takes_more(planned):
    chosen, context = planned("Qwen3.8-27B", "9000,24000", "--no-vision", "--spec", "off")
    first, second = split_of(chosen)
    assert first < second and context >= 65536


def test_the_faster_card_takes_more_as_far_as_its_memory_allows(planned):
    def split(vram):
        plain = ("--no-vision", "--spec", "off", "--max-context", 32768)
        return split_of(planned("Qwen3.8-27B", vram, "--bandwidth-gb-s", "1500,500", *plain)[0])

    assert split("32000,24000") == (12, 4)
    assert 8 < split("14000,24000")[0] < 12


def test_explicit_flags_are_kept_and_the_rest_gives_way_to_them(planned):
    chosen, context = planned("Qwen3.5-0.8B", "3850", "--max-context", 150000, "--spec", "mtp")
    assert context == 150000 and "--spec" not in chosen
    assert re.search("--kv-dtype rk[48]v4", chosen)


@pytest.fixture
def chosen(qwen, monkeypatch, tmp_path):
    def run(cards, *flags):
        fake_gpus.install(monkeypatch, tmp_path, cards)
        arguments = Arguments([str(qwen), "--profile", "auto", *flags])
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


def test_a_cards_bandwidth_comes_from_its_memory_clock_and_bus(chosen):
    assert chosen([card(bus=128), card(bus=384)], "--tp", "2").tp_split == (4, 12)
    assert [round(found.bandwidth_gb_s) for found in find_cards()] == [448, 1344]


def test_with_no_gpu_it_takes_the_cpu(chosen):
    settings = chosen([])
    assert (settings.device, settings.tp, settings.spec) == ("cpu", 1, "auto")


@pytest.mark.parametrize(
    ("cards", "flags", "cause"),
    [
        ([card(capability=(8, 6))], "", "compute capability 8.6"),
        ([card(), card(capability=(8, 6))], "--devices 0,1", "GPU 1 has compute capability"),
        ([card()], "--tp 2", "two usable GPUs"),
        ([card()], "--device 3", "no GPU 3"),
        ([], "--device 0", "no GPU 0"),
        ([card(free=700)], "", "does not fit card 0"),
    ],
)
def test_cards_that_will_not_do(chosen, cards, flags, cause):
    with pytest.raises(SettingsError, match=cause):
        chosen(cards, *flags.split())
