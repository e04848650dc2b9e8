import json

import pytest
from huggingface_hub import constants

from capyflash.formats.matrix import Format
from capyflash.weights.open import open_checkpoint, resolve
from tests.weights.checks import assert_same_bits, refused


def test_local_paths_become_absolute(qwen, monkeypatch):
    monkeypatch.chdir(qwen.parent.parent)
    assert resolve(f"{qwen.parent.name}/{qwen.name}") == str(qwen)


@pytest.mark.parametrize(
    "path", ["", "absent", "./absent", "/absent/a", "~/absent", "a/b/c", "a/b.ninfer", "models/a"]
)
def test_missing_paths_are_not_taken_for_hub_ids(path, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with refused("no such file or folder"):
        resolve(path)


def test_a_drafter_replaces_the_stored_one_of_either_kind(capy_tiny, capy_ninfer):
    checkpoint = open_checkpoint(str(capy_ninfer), drafter=str(capy_tiny / "dflash"))
    assert set(checkpoint.configs) == {"text", "mtp", "vision", "dflash"}
    assert checkpoint.proposal_rows == 1408
    assert checkpoint.formats("dflash/feature_projection", (256, 768))[0][1] is Format.DENSE
    stored = open_checkpoint(str(capy_ninfer)).tensor("text/final_norm", (256,))
    assert_same_bits(checkpoint.tensor("text/final_norm", (256,)), stored)
    with refused("has no tensor dflash2/final_norm"):
        checkpoint.tensor("dflash2/final_norm", (256,))


def test_a_random_drafter_needs_only_its_config(qwen, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["DFlash2DraftModel"]}))
    checkpoint = open_checkpoint(str(qwen), random_weights="nvfp4", drafter=str(tmp_path))
    assert list(checkpoint.configs) == ["text", "mtp", "dflash2"]
    assert checkpoint.formats("dflash2/layers/0/mlp/up", (64, 128)) == [(range(64), Format.Q8)]


def test_a_model_is_not_a_drafter(qwen):
    with refused("is a file"):
        open_checkpoint(str(qwen), drafter=str(qwen / "chat_template.jinja"))
    with refused("Qwen3_5ForCausalLM.*not a drafter"):
        open_checkpoint(str(qwen), drafter=str(qwen))
