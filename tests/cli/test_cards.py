"""What a start and `plan` say about this machine's cards and driver."""

import logging

import pytest

from capyflash.cli.main import main
from capyflash.errors import SettingsError
from capyflash.ranks.selection import announce_devices
from capyflash.runtime.settings import Settings
from tests.cli import fake_gpus
from tests.cli.fake_gpus import card
from tests.tiny_models import write_qwen


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.mark.parametrize(
    ("count", "settings", "notice"),
    [
        (4, {"tp": 2}, "using only GPUs 0 and 1 of this machine's 4; a model spans two at most"),
        (4, {"tp": 2, "devices": (3, 1)}, "using only GPUs 3 and 1"),
        (2, {}, "using only GPU 0 of this machine's 2; --tp 2"),
        (2, {"tp": 2}, ""),
        (2, {"device": "cpu"}, ""),
    ],
)
def test_cards_that_stay_idle_are_named(monkeypatch, tmp_path, caplog, count, settings, notice):
    fake_gpus.install(monkeypatch, tmp_path, [card()] * count)
    with caplog.at_level(logging.INFO, "capyflash"):
        announce_devices(Settings(model="", **settings))
    assert notice in caplog.text and bool(notice) == bool(caplog.text)


def test_an_old_driver_is_named_with_its_cure(monkeypatch, tmp_path, caplog, capsys, qwen):
    cause = "driver 570.86 is too old for CUDA 13; install NVIDIA's open driver, 580 or later"
    fake_gpus.install(monkeypatch, tmp_path, [])
    fake_gpus.install_smi(monkeypatch, tmp_path, [card(driver="570.86")])
    assert announce_devices(Settings(model=""))[0].type == "cpu" and cause in caplog.text
    with pytest.raises(SettingsError, match=cause):
        announce_devices(Settings(model="", device=0))
    assert main(["plan", str(qwen), "--vram-mib", "4000"]) == 0
    assert cause in capsys.readouterr().err


def test_plan_warns_of_a_card_here_that_cannot_run(monkeypatch, tmp_path, capsys, qwen):
    fake_gpus.install(monkeypatch, tmp_path, [card(capability=(7, 5))])
    assert main(["plan", str(qwen), "--vram-mib", "4000"]) == 0
    assert "GPU 0 has compute capability 7.5" in capsys.readouterr().err


def test_plan_takes_this_machines_cards_unless_told_of_others(monkeypatch, tmp_path, command, qwen):
    fake_gpus.install(monkeypatch, tmp_path, [card(free=3000), card(free=5000)])
    line = ("plan", qwen, "--tp", 2, "--devices", "1,0")
    assert command(*line) == command(*line, "--vram-mib", "3000,5000")
    assert "one figure for each size" in command(*line, "--bandwidth-gb-s", "1,2", fails=True)
    fake_gpus.install(monkeypatch, tmp_path, [])
    assert "describe the cards with --vram-mib" in command("plan", qwen, fails=True)
