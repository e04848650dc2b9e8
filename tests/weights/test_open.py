import json
import shutil

import pytest
from huggingface_hub import constants

from capyflash.ops.matrix import Format
from capyflash.weights.huggingface import hub
from capyflash.weights.open import open_checkpoint, resolve
from tests.weights.checks import assert_same_bits, refused


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


@pytest.fixture
def snapshot(offline_cache, qwen):
    """The tiny model, cached as `capy/tiny`."""
    repository, commit = offline_cache / "models--capy--tiny", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    return shutil.copytree(qwen, repository / "snapshots" / commit)


def test_local_paths_become_absolute(qwen, monkeypatch):
    monkeypatch.chdir(qwen.parent.parent)
    assert resolve(f"{qwen.parent.name}/{qwen.name}") == str(qwen)


@pytest.mark.parametrize(
    "path", ["", "absent", "./absent", "/absent/a", "~/absent", "a/b/c", "a/b.ninfer", "models/a"]
)
def test_missing_paths_are_not_taken_for_hub_ids(path, tmp_path, monkeypatch, offline_cache):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with refused("no such file or folder"):
        resolve(path)


def test_a_cached_model_opens_offline_under_its_hub_id(snapshot):
    assert resolve("capy/tiny") == str(snapshot)
    assert open_checkpoint(str(snapshot)).name == "capy/tiny"


def test_an_uncached_model_cannot_be_had_offline(offline_cache):
    with refused("cannot download capy/absent"):
        resolve("capy/absent")


@pytest.mark.parametrize("weights", [True, False])
def test_only_needed_files_are_downloaded(snapshot, monkeypatch, weights):
    (snapshot / "model.safetensors").unlink()
    index = {"weight_map": {"a": "layers-0.safetensors", "b": "outside.safetensors"}}
    (snapshot / "model.safetensors.index.json").write_text(json.dumps(index))
    requested = set()

    def snapshot_download(repository, allow_patterns, local_files_only=False):
        requested.update(() if local_files_only else allow_patterns)
        return str(snapshot)

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    resolve("capy/tiny", weights=weights)
    shards = {"layers-0.safetensors", "outside.safetensors", "*mtp*.safetensors"}
    assert requested == ({*hub.SIDE_FILES, *shards} if weights else set())


def test_an_unreadable_model_is_refused_before_its_weights_are_fetched(snapshot, monkeypatch):
    (snapshot / "model.safetensors").unlink()
    (snapshot / "config.json").write_text('{"quantization_config": {"quant_method": "hqq"}}')

    def snapshot_download(repository, allow_patterns, local_files_only=False):
        assert local_files_only or allow_patterns == hub.SIDE_FILES
        return str(snapshot)

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    with refused("quantised with 'hqq'"):
        resolve("capy/tiny")


def test_a_drafter_replaces_the_stored_one_of_either_kind(fixtures):
    root = fixtures / "capy-tiny"
    checkpoint = open_checkpoint(str(root / "capy-tiny.ninfer"), drafter=str(root / "dflash"))
    assert set(checkpoint.configs) == {"text", "mtp", "vision", "dflash"}
    assert checkpoint.proposal_rows == 1024
    assert checkpoint.formats("dflash/feature_projection", (256, 768))[0][1] is Format.DENSE
    stored = open_checkpoint(str(root / "capy-tiny.ninfer")).tensor("text/final_norm", (256,))
    assert_same_bits(checkpoint.tensor("text/final_norm", (256,)), stored)
    with refused("has no tensor dflash2/final_norm"):
        checkpoint.tensor("dflash2/final_norm", (256,))


def test_a_random_drafter_needs_only_its_config(qwen, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["DFlash2DraftModel"]}))
    checkpoint = open_checkpoint(str(qwen), random_weights="nvfp4", drafter=str(tmp_path))
    assert list(checkpoint.configs) == ["text", "mtp", "dflash2"]
    assert checkpoint.formats("dflash2/layers/0/mlp/up", (64, 128)) == [(range(64), Format.Q8)]


def test_a_model_is_not_a_drafter(qwen):
    with refused("Qwen3_5ForCausalLM.*not a drafter"):
        open_checkpoint(str(qwen), drafter=str(qwen))
