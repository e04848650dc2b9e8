"""`convert` and `upgrade`, as typed."""

import os
import shutil
import signal

import pytest

from bench.shapes import write_config
from capyflash.weights.ninfer.convert import Conversion
from tests.tiny_models import write_qwen
from tests.weights.test_upgrade import as_version_2, write_old


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


def test_a_dry_run_writes_nothing_and_foretells_the_file(command, qwen, tmp_path):
    line = ["convert", qwen, "--recipe", "nvfp4", "--out", tmp_path / "a.ninfer", "--json"]
    foretold = command(*line, "--dry-run")
    assert not any(tmp_path.iterdir())
    assert command(*line, "--device", "cpu") == foretold
    assert foretold["file_bytes"] == (tmp_path / "a.ninfer").stat().st_size
    assert foretold["components"] == ["text", "mtp", "proposal"]


def test_a_config_is_enough_for_a_dry_run_or_random_weights(command, qwen, tmp_path):
    shutil.copy(qwen / "config.json", tmp_path)
    flags = ["--recipe", "fp8", "--components", "mtp", "--json"]
    real, outline = (command("convert", model, *flags, "--dry-run") for model in (qwen, tmp_path))
    flags += ["--out", tmp_path / "a.ninfer"]
    assert "model.safetensors is missing" in command("convert", tmp_path, *flags, fails=True)
    made_up = command("convert", tmp_path, *flags, "--random-weights", "fp8")
    assert real["formats"] == outline["formats"] == made_up["formats"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dry-run", "required: --recipe"),
        ("--recipe fp8", "--out is missing"),
        ("--recipe int3 --dry-run", "no recipe 'int3'"),
        ("--recipe absent.toml --dry-run", "cannot read absent.toml"),
        ("--recipe fp8 --dry-run --components vision", "no component 'vision'"),
        ("--recipe fp8 --dry-run --tp 2", "--tp"),
        ("--recipe fp8 --out {qwen}/absent/a.ninfer", "cannot write"),
        ("--recipe fp8 --out {qwen}/model.safetensors", "model.safetensors exists"),
        ("--recipe fp8 --out {qwen}", "exists"),
        ("--recipe fp8 --out {qwen}/a.json", "would be opened as a config"),
        ("--recipe fp8 --out ~nobody-here/a.ninfer", "cannot write ~nobody-here"),
        ("--recipe ~nobody-here/a.toml --dry-run", "cannot read ~nobody-here"),
    ],
)
def test_bad_command_lines(command, qwen, flags, cause):
    assert cause in command("convert", qwen, *flags.format(qwen=qwen).split(), fails=True)


def test_a_drafter_for_another_model_is_refused(command, tmp_path):
    model, drafter = (
        write_config(name, tmp_path) for name in ("Qwen3.8-27B", "Qwen3.6-35B-A3B-DFlash")
    )
    line = ["convert", model, "--drafter", drafter, "--recipe", "fp8", "--dry-run"]
    assert "hidden_size 2048 does not fit" in command(*line, fails=True)


def test_sigterm_clears_up_even_a_named_draft(command, qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    monkeypatch.setattr(Conversion, "_write_object", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        command("convert", qwen, "--recipe", "fp8", "--out", tmp_path / "a.ninfer")
    assert not any(tmp_path.iterdir())


def test_a_version_2_file_names_the_command_that_makes_it_run(command, qwen, tmp_path, monkeypatch):
    first, old, new = (tmp_path / f"{name}.ninfer" for name in ("first", "old", "new"))
    command("convert", qwen, "--recipe", "groupwise-int", "--out", first)
    write_old(old, *as_version_2(first, monkeypatch))
    score = ["--max-tokens", 50, "--device", "cpu", "--json"]
    assert "capyflash upgrade OLD NEW" in command("perplexity", old, *score, fails=True)
    command("upgrade", old, new)
    before, after = (command("perplexity", path, *score)["perplexity"] for path in (first, new))
    assert before == after
