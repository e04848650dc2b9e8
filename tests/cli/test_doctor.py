"""The command on the CPU, and what it makes of described machines."""

import json
import os

import pytest
import torch

from capyflash.cli.main import main
from capyflash.device import smi
from capyflash.doctor import examination
from capyflash.doctor.contexts import judge_listing
from capyflash.doctor.finding import Check, Finding
from capyflash.doctor.isolation import isolated
from capyflash.doctor.products import judge_rates
from capyflash.ranks.cards import find_cards
from capyflash.ranks.spawn import Child
from tests.cli import accidents, fake_gpus
from tests.cli.fake_gpus import card


def test_with_no_gpu_it_says_so_and_checks_two_cpu_ranks(command, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("PATH", str(tmp_path))
    report = command("doctor", "--json")
    found = {check["check"]: check for check in report["checks"]}
    assert report["ok"] and "no GPU" in found["driver"]["detail"]
    assert found["kernels"]["status"] == "skipped"
    assert found["gloo, on the CPU"]["status"] == found["tp 2 against tp 1"]["status"] == "ok"
    assert "over gloo" in found["tp 2 against tp 1"]["detail"]


def test_a_check_that_raises_or_crashes_stops_no_other(capfd):
    judges = (accidents.pid, accidents.raises, accidents.pid, accidents.crashes, accidents.pid)
    first, raised, second, crashed, third = isolated(Check("a", j, "cure") for j in judges)
    assert raised == Finding("a", "failed", "ValueError: the first line", "cure")
    assert crashed == Finding("a", "failed", "its process died of SIGKILL", "cure")
    assert first == second != third and third.status == "ok"
    assert not os.path.exists(f"/proc/{third.detail}") and not capfd.readouterr().out


def test_a_checks_process_is_left_to_exit_by_itself(monkeypatch):
    children = []
    monkeypatch.setattr(Child, "kill", lambda child: children.append(child))
    assert [f.status for f in isolated([Check("a", accidents.pid, "cure")])] == ["ok"]
    assert [child.exitcode for child in children] == [0]


def test_a_check_that_hangs_is_given_up():
    (finding,) = isolated([Check("a", accidents.hangs, "cure")], deadline=0.1)
    assert (finding.status, finding.detail) == ("failed", "no answer in 0.1 s")


@pytest.fixture
def examined(monkeypatch, tmp_path):
    """The checks that need a real card pass, unless they are named as broken."""

    def run(cards, devices=None, broken=(), peer_access=False):
        def pretend(checks):
            for check in checks:
                yield check.failed("") if check.name in broken else Finding(check.name, "ok", "")

        fake_gpus.install(monkeypatch, tmp_path, cards)
        monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_: peer_access)
        monkeypatch.setattr(examination, "isolated", pretend)
        return {finding.check: finding for finding in examination.examine(devices)}

    return run


def test_two_good_cards(examined):
    found = examined([card(), card(link="5, 5, 8, 16")])
    assert {finding.status for finding in found.values()} == {"ok"}
    assert found["GPU 1: link"].detail == "PCIe 5 x8, at most 31.5 GB/s; the card can do 5 x16"
    assert {"GPU 0: attention", "GPU 1: attention", "mailbox", "NCCL", "contexts"} < found.keys()
    assert "NCCL without peer access" not in found


@pytest.mark.parametrize(
    ("second", "check", "status", "fix"),
    [
        (card(link="4, 5, 4, 16"), "GPU 1: link", "warning", "slot wired to the CPU"),
        (card(link="[N/A], [N/A], [N/A], [N/A]"), "GPU 1: link", "skipped", ""),
        (card(free=9000), "GPU 1", "warning", "other programs"),
        (card(capability=(7, 5)), "GPU 1", "failed", "choose another GPU"),
        (card(driver="570.86"), "driver", "warning", "580 or later"),
    ],
)
def test_it_says_what_to_fix(examined, second, check, status, fix):
    found = examined([card(), second])
    assert found[check].status == status and fix in (found[check].fix or "")
    assert found["tp 2 against tp 1"].status == "ok"


def test_the_cards_that_are_examined(examined):
    cards = [card(capability=(8, 6)), card(), card()]
    assert {"GPU 0", "GPU 1", "GPU 2"} & examined(cards).keys() == {"GPU 1", "GPU 2"}
    alone = examined(cards, devices=(2,))
    assert "GPU 1" not in alone and "GPU 2: attention" in alone


def test_one_working_transport_is_enough(examined):
    transports = ("mailbox", "NCCL", "NCCL without peer access")
    for broken, expected in ((2, ["warning", "warning", "ok"]), (3, ["failed"] * 3)):
        found = examined([card(), card()], broken=transports[:broken])
        assert [found[name].status for name in transports] == expected


def test_peer_access_is_tried_only_where_the_driver_grants_it(examined):
    for granted, status in ((False, "ok"), (True, "warning")):
        found = examined([card(), card()], broken=["peer access"], peer_access=granted)
        assert found["peer access"].status == status
    assert "falls back to the mailbox" in found["peer access"].fix


def test_a_prefill_product_that_the_card_should_have_is_missed():
    rates = {"bf16": 88.2, "int8": 301.0}
    assert judge_rates(rates, ("int8",))[:2] == ("ok", "bf16 88 TFLOP/s, int8 301 TFLOP/s")
    lacking = judge_rates(rates, ("nvfp4", "int8"))
    assert lacking.status == "warning" and lacking.detail.endswith("no working nvfp4")
    assert judge_rates({"int8": 301.0}, ("int8",)).status == "failed"


def test_a_broken_driver_is_quoted_and_the_exit_status_is_1(command, examined, tmp_path, capsys):
    examined([])
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Driver/library version mismatch; exit 18")
    assert main(["doctor", "--json"]) == 1
    assert not json.loads(capsys.readouterr().out)["ok"]
    assert main(["doctor"]) == 1
    first, fix, *_, summary = capsys.readouterr().out.splitlines()
    assert first.startswith("failed") and "version mismatch" in first and "reboot" in fix
    assert summary.startswith("1 failed")


def test_a_card_that_torch_cannot_see(examined, monkeypatch, tmp_path):
    examined([])
    fake_gpus.install_smi(monkeypatch, tmp_path, [card()])
    monkeypatch.setattr(torch.version, "cuda", None)
    assert next(examination.examine(None)).fix == "install a build of torch that has CUDA"


@pytest.mark.parametrize(
    ("apps", "status", "detail"),
    [
        ("10, GPU-0\n11, GPU-1\n99, GPU-0\n99, GPU-1\n", "ok", "its own card only"),
        ("10, GPU-0\n11, GPU-1\n11, GPU-0\n", "failed", "rank 1 has a context on GPU 0"),
        ("", "warning", "does not show rank 1"),
    ],
)
def test_stray_contexts(monkeypatch, tmp_path, apps, status, detail):
    fake_gpus.install(monkeypatch, tmp_path, [card(), card()], apps)
    verdict = judge_listing(smi.contexts(), [10, 11], tuple(find_cards()))
    assert verdict.status == status and detail in verdict.detail


@pytest.mark.gpu
@pytest.mark.kills_a_rank
def test_the_whole_command_on_this_machines_cards(command):
    checks = command("doctor", "--json")["checks"]
    passed = {check["check"] for check in checks if check["status"] == "ok"}
    assert {"GPU 0: prefill products", "peer access", "mailbox", "tp 2 against tp 1"} < passed
