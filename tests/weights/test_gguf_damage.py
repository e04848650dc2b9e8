"""GGUF files that are damaged, hostile or of a kind that we do not run."""

import copy
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from capyflash.errors import ModelError
from capyflash.frontend.tokenizer import Tokenizer
from capyflash.model.config import text_config
from capyflash.weights.gguf.header import read_header
from capyflash.weights.open import open_checkpoint
from tests import tiny_models
from tests.weights.checks import refused
from tests.weights.gguf_files import model_draft
from tests.weights.test_gguf_files import parameters_of


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    draft = model_draft(tiny_models.write_qwen(tmp_path_factory.mktemp("qwen"), **layers))
    draft.keys["qwen35.full_attention_interval"] = 2
    return draft.quantise("Q4_0")


@pytest.fixture
def draft(pristine):
    return copy.deepcopy(pristine)


def use(path, values=True):
    """All that a start does with a file."""
    checkpoint = open_checkpoint(str(path))
    text_config(checkpoint.configs["text"])
    if definition := checkpoint.resource("tokenizer.json"):
        tokenizer = Tokenizer(definition, {})
        tokenizer.decode([*range(tokenizer.count), *tokenizer.encode_text("Hello")])
    for parameter in parameters_of(checkpoint):
        if values or not parameter.is_matrix:
            checkpoint.tensor(parameter.name, parameter.shape)
        else:
            checkpoint.formats(parameter.name, parameter.shape)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tokenizer.ggml.model": "llama"}, "a SentencePiece tokenizer"),
        ({"tokenizer.ggml.pre": "tekken\x1b[2J"}, r"the pre-tokenizer 'tekken\\x1b\[2J'"),
        ({"tokenizer.ggml.merges": ["a zz"]}, "one of its merges"),
        ({"tokenizer.ggml.token_type": [1]}, "one type each"),
        ({"tokenizer.ggml.eos_token_id": 9999}, "eos token is not in its vocabulary"),
        ({"qwen35.block_count": "many"}, "'qwen35.block_count' is not valid"),
        ({"qwen35.block_count": 2**31 - 1}, "'qwen35.block_count' is not valid"),
        ({"qwen35.block_count": 9}, "has no tensor blk.2.ssm_a"),
        ({"qwen35.feed_forward_length": 2**24}, r"ffn_gate.weight has shape \[256, 128\], not"),
        ({"qwen35.ssm.group_count": 3}, "whole groups"),
        ({"qwen35.rope.scaling.factor": 2.0}, "the rotary scaling 'linear'"),
        ({"general.alignment": 24}, "not a power of two"),
    ],
)
def test_bad_keys_are_refused_by_name(draft, tmp_path, keys, cause):
    draft.keys |= keys
    with refused(cause):
        use(draft.write(tmp_path / "a.gguf"))


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [("gemma3", "architecture 'gemma3'"), ("clip", "only a part"), ("dflash", "only a part")],
)
def test_other_architectures_are_refused_by_name(draft, tmp_path, architecture, cause):
    draft.architecture = architecture
    with refused(cause):
        open_checkpoint(str(draft.write(tmp_path / "a.gguf")))


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("blk.1.attn_q.bias", [0.0], "the tensor 'blk.1.attn_q.bias'"),
        ("blk.1.attn_q.scale", [2.0], "attn_q.scale beside one that is not NVFP4"),
        ("blk.0.ssm_a", [1.0] * 4, "ssm_a holds a positive value"),
        ("output_norm.weight", [np.nan] * 128, "output_norm.weight holds an infinity or a NaN"),
    ],
)
def test_bad_tensors_are_refused_by_name(draft, tmp_path, name, values, cause):
    draft.tensors[name] = np.float32(values)
    with refused(cause):
        use(draft.write(tmp_path / "a.gguf"))


def test_an_unknown_type_or_an_infinite_scale_is_refused(draft, tmp_path):
    draft.blocks["output.weight"][1][7, :2] = np.float16([np.inf]).view(np.uint8)
    with refused("output.weight holds an infinity"):
        use(draft.write(tmp_path / "a.gguf"))
    draft.blocks["output.weight"] = gguf.GGMLQuantizationType.TQ2_0, np.zeros((9, 66), np.uint8)
    with refused("'output.weight' of type TQ2_0"):
        open_checkpoint(str(draft.write(tmp_path / "a.gguf")))


def test_shards_must_be_all_there_and_in_order(draft, tmp_path):
    draft.write(tmp_path / "a.gguf", tensors_per_shard=15)
    first, second, third = sorted(tmp_path.iterdir())
    use(first)
    with refused("is not the first shard"):
        open_checkpoint(str(second))
    second.unlink()
    with refused(f"{second.name} is missing"):
        open_checkpoint(str(first))
    third.rename(second)
    with refused("is not its shard number 2"):
        open_checkpoint(str(first))
    with refused("is one of 3 shards"):
        open_checkpoint(str(first.rename(tmp_path / "a.gguf")))


def test_parts_of_a_model_are_not_taken_for_each_other(draft, pristine_qwen, tmp_path):
    model = str(draft.write(tmp_path / "a.gguf"))
    with refused("not a drafter's"):
        open_checkpoint(model, drafter=model)
    with refused("holds no vision tower"):
        open_checkpoint(model, mmproj=model)
    with refused("takes no --mmproj"):
        open_checkpoint(str(pristine_qwen), mmproj=model)
    draft.tensors = {n: t for n, t in draft.tensors.items() if n[:6] not in ("blk.0.", "blk.1.")}
    with refused("holds only an MTP layer"):
        open_checkpoint(str(draft.write(tmp_path / "mtp-a.gguf")))


@pytest.mark.parametrize("count", [2**22, 2**40, 2**64 - 1])
def test_huge_counts_take_no_memory(tmp_path, count):
    one_key = b"GGUF" + struct.pack("<IQQQ1s", 3, 0, 1, 1, b"k")
    for data in (
        b"GGUF" + struct.pack("<IQQ", 3, count, 0),
        b"GGUF" + struct.pack("<IQQ", 3, 0, count),
        one_key + struct.pack("<IQ", 8, count),
        one_key + struct.pack("<IIQ", 9, 8, count),
        one_key + struct.pack("<IIQ", 9, 12, count),
    ):
        (tmp_path / "a.gguf").write_bytes(data + bytes(64))
        tracemalloc.start()
        with refused("is damaged"):
            read_header(tmp_path / "a.gguf")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 1 << 20


def test_seeded_mutations_give_only_our_own_error(draft, tmp_path):
    path = draft.write(tmp_path / "a.gguf")
    data, rng, refusals = path.read_bytes(), random.Random(0), 0
    header = data[: min(tensor.offset for tensor in read_header(path).tensors.values())]
    # The vocabulary is most of the header, so each part gets the same share of the mutations.
    marks = [0, header.index(b"tokenizer.ggml.model"), header.index(b"chat_template"), len(header)]
    for trial in range(300):
        at = rng.randrange(marks[trial % 3], marks[trial % 3 + 1] - 8)
        flip = bytes([header[at] ^ 1 << rng.randrange(8)])
        change = rng.choice([flip, flip, b"\0", b"\xff" * 4, rng.randbytes(8)])
        with path.open("r+b") as file:
            file.write(header[:at] + change + header[at + len(change) :])
        try:
            use(path, values=trial % 20 == 0)
        except ModelError as error:
            assert str(error).isprintable()
            refusals += 1
    assert 150 < refusals < 300
    for length in (0, 3, 30, len(header) - 40, len(data) - 64):
        path.write_bytes(data[:length])
        with refused("is damaged"):
            open_checkpoint(str(path))
