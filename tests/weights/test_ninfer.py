import hashlib
import json
import os

import pytest
import torch

from capyflash.formats.matrix import Format
from capyflash.model.loader import Loader
from capyflash.model.shard import Shard
from capyflash.weights.open import open_checkpoint
from tests.weights.checks import DEVICES, assert_blocks_match_the_whole, assert_same_bits

REFERENCES = [
    "formats",
    "formats-sharded",
    "dense-groupwise",
    "dense-nvfp4",
    "dense-nvfp4-fp8",
    "moe-groupwise",
]
MATRICES = ["bf16", "q4", "q5", "q6", "q8", "fp8", "nvfp4", "bank", "fused", "mixed"]


def open_reference(third_party, name):
    expected = third_party / "ninfer" / f"{name.removesuffix('-sharded')}.expected.json"
    checkpoint = open_checkpoint(str(third_party / "ninfer" / f"{name}.ninfer"))
    return checkpoint, json.loads(expected.read_text())


def test_reference_files_decode_bit_for_bit(third_party):
    for reference in REFERENCES:
        checkpoint, expected = open_reference(third_party, reference)
        assert expected["parameters"]
        for name, parameter in expected["parameters"].items():
            values = checkpoint.tensor(name, tuple(parameter["shape"]))
            assert hashlib.sha256(values.numpy().tobytes()).hexdigest() == parameter["sha256"], name
        for name, digest in expected["resources"].items():
            assert hashlib.sha256(checkpoint.resource(name)).hexdigest() == digest, name


@pytest.mark.parametrize("device", DEVICES)
def test_blocks_of_reference_files(third_party, device):
    for reference in ["formats-sharded", "dense-nvfp4-fp8", "moe-groupwise"]:
        checkpoint, expected = open_reference(third_party, reference)
        for name, parameter in expected["parameters"].items():
            if len(parameter["shape"]) == 2:
                assert_blocks_match_the_whole(checkpoint, name, tuple(parameter["shape"]), device)


def test_components_and_proposal_head(capy_ninfer):
    checkpoint = open_checkpoint(str(capy_ninfer))
    assert set(checkpoint.configs) == {"text", "mtp", "vision", "dflash2"}
    assert (checkpoint.name, checkpoint.proposal_rows) == ("capy-tiny", 1408)


@pytest.mark.parametrize("cuts", [(), (3, 1001, 1002, 20_001)], ids=["one file", "parts"])
def test_every_format_decodes_as_its_formula_says(artifact, tmp_path, cuts):
    checkpoint = open_checkpoint(artifact.split(*cuts).write(tmp_path))
    for name, values in artifact.values.items():
        assert_same_bits(checkpoint.tensor(name, tuple(values.shape)), values)
    assert checkpoint.resource("note.txt") == b"hello"
    assert checkpoint.resource("tokenizer.json") is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MATRICES)
def test_blocks_match_the_whole(artifact, tmp_path, name, device):
    checkpoint = open_checkpoint(artifact.write(tmp_path))
    assert_blocks_match_the_whole(checkpoint, name, tuple(artifact.values[name].shape), device)


def test_neighbouring_parts_of_one_format_make_one_run(artifact, tmp_path):
    assert open_checkpoint(artifact.write(tmp_path)).formats("mixed", (6, 200)) == [
        (range(3), Format.Q5),
        (range(3, 5), Format.FP8),
        (range(5, 6), Format.DENSE),
    ]


def test_a_weight_takes_the_strictest_policy_of_its_uses(artifact, tmp_path):
    artifact.directory["uses"] += [
        {"parameter": "fp8", "input": "x", "activation_policy": "AllowA4"},
        {"parameter": "fp8", "input": "y", "activation_policy": "AllowA8"},
        {"parameter": "q4", "input": "x"},
        {"parameter": "fused", "input": "x", "activation_policy": "AllowA8"},
    ]
    loader = Loader(open_checkpoint(artifact.write(tmp_path)), Shard(), torch.device("meta"))

    def bits(*names):
        runs = [run for name in names for run in loader.rows(name, artifact.values[name].shape)]
        return loader.weight(runs).activation_bits

    assert [bits(name) for name in ("nvfp4", "fp8", "q4", "q5")] == [4, 8, 16, 16]
    assert bits("nvfp4", "fused") == 8


def test_only_the_rows_asked_for_are_read(artifact, tmp_path, monkeypatch):
    sizes, preadv = [], os.preadv

    def counting(*arguments):
        sizes.append(preadv(*arguments))
        return sizes[-1]

    monkeypatch.setattr(os, "preadv", counting)
    checkpoint = open_checkpoint(artifact.write(tmp_path))
    checkpoint.formats("q5", (5, 200))
    assert not sizes
    checkpoint.matrix("q5", (5, 200), range(2, 4), range(200), torch.device("cpu"))
    assert sizes == [2 * 128, 2 * 32, 2 * 8]  # nibbles, fifth bits and scales of 256 columns


def test_the_entry_file_may_be_renamed(artifact, tmp_path):
    del artifact.directory["metadata"]
    os.rename(artifact.split(1000).write(tmp_path), tmp_path / "renamed.ninfer")
    checkpoint = open_checkpoint(str(tmp_path / "renamed.ninfer"))
    assert checkpoint.name == "renamed"
    assert_same_bits(checkpoint.tensor("q8", (5, 200)), artifact.values["q8"])
