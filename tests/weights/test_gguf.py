"""Files of ggml's blocks, against what the `gguf` package makes of the same bytes."""

import itertools
import json
import logging

import numpy as np
import pytest
import torch

from capyflash.errors import SettingsError
from capyflash.executor.assembly import Assembly
from capyflash.formats.matrix import Format
from capyflash.model.loader import Loader, in_four_bits
from capyflash.model.shard import Shard
from capyflash.runtime.settings import Settings
from capyflash.weights.ninfer.container import Container
from capyflash.weights.ninfer.convert import Conversion
from capyflash.weights.open import open_checkpoint
from capyflash.weights.recipes import RECIPES, TIMING_FORMATS
from tests.driver import as_row, generate, on_gpu, setups, start
from tests.gguf_blocks import GGUF_TYPES
from tests.weights.artifacts import HEAD_ORDER, Artifact, add_blocks, add_input_columns, words
from tests.weights.checks import DEVICES, assert_blocks_match_the_whole, assert_same_bits, refused
from tests.weights.parameters import parameter_shapes

CPU, META = torch.device("cpu"), torch.device("meta")
CONFIG = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 256,
    "intermediate_size": 768,
    "vocab_size": 256,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
CONFIGS = {"text": CONFIG, "mtp": {"architectures": ["Qwen3_5MTP"]}}
OUTPUT, OUTPUT_SHAPE = "text/layers/0/gdn/output", (256, 768)
PROMPT = [5, 200, 17, 99, 3, 141]


def reordered(artifact, folder, input_columns, kind="iq2_xs", name=OUTPUT):
    values = add_blocks(artifact, name, kind, (4, 768), input_columns)
    return open_checkpoint(artifact.write(folder)), values


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model whose every projection has another type than the last, and the same in FP32."""
    packed, plain, rng = Artifact(), Artifact(), np.random.default_rng(0)
    kinds = itertools.cycle(kind for kind in GGUF_TYPES if kind != "nvfp4")  # seldom this small
    for name, shape in parameter_shapes(CONFIGS).items():
        if len(shape) == 2 and shape[0] >= 256:
            order = HEAD_ORDER if name.endswith("gdn/output") else None
            kind = "iq2_xxs" if "layers/2/mlp" in name else next(kinds)
            values = add_blocks(packed, name, kind, shape, order, peaks=(2**-6, 2**-2)).numpy()
        else:
            values = rng.normal(name.endswith("gdn/norm"), 0.2, shape).astype("<f4")
            packed.add(name, *words("fp32", values))
        plain.add(name, *words("fp32", values))
    for artifact in (packed, plain):
        artifact.directory["components"] = {
            "text": {"config": CONFIG},
            "mtp": {"config": CONFIGS["mtp"], "target": "text"},
        }
    return [artifact.write(tmp_path_factory.mktemp("gguf")) for artifact in (packed, plain)]


def first_logprobs(path, **settings):
    with start(path, max_context=128, prefill_chunk=128, **settings) as core:
        return as_row(generate(core, PROMPT, 1, top_logprobs=256).logprobs[0])


@pytest.fixture(scope="module")
def expected_logprobs(models):
    return first_logprobs(models[1], device="cpu")


@pytest.fixture
def config_only(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return str(tmp_path)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_every_type_decodes_bit_for_bit(artifact, tmp_path, kind, device):
    values = add_blocks(artifact, "blocks", kind, (24, 768), peaks=(0, 3e38))
    checkpoint = open_checkpoint(artifact.write(tmp_path))
    assert checkpoint.formats("blocks", (24, 768)) == [(range(24), GGUF_TYPES[kind])]
    assert_same_bits(checkpoint.tensor("blocks", (24, 768)), values)
    assert_blocks_match_the_whole(checkpoint, "blocks", (24, 768), device)


@pytest.mark.parametrize("format", ["gguf_q2_0", "gguf_ptq1_0"])
def test_types_that_the_package_lacks_are_refused_by_name(artifact, tmp_path, format):
    add_blocks(artifact, "blocks", "q4_0", (2, 256))
    artifact.object("blocks")["format"] = format
    with refused(f"blocks has format '{format}'"):
        open_checkpoint(artifact.write(tmp_path)).formats("blocks", (2, 256))


@pytest.mark.parametrize(
    ("shape", "cause"), [((4, 128), "not whole gguf_q2_k blocks"), ((2, 512), "168 bytes, not 336")]
)
def test_sizes_are_checked(artifact, tmp_path, shape, cause):
    add_blocks(artifact, "blocks", "q2_k", (2, 256))
    artifact.object("blocks")["shape"] = shape
    with refused(cause):
        open_checkpoint(artifact.write(tmp_path)).formats("blocks", shape)


@pytest.mark.parametrize("kind", [kind for kind in GGUF_TYPES if kind != "nvfp4"])
def test_scales_that_are_not_finite_are_refused(artifact, tmp_path, kind):
    add_blocks(artifact, "blocks", kind, (2, 256))
    size = GGUF_TYPES[kind].blocks.size
    artifact.payload[-size:] = b"\xff" * size
    with refused("invalid scale"):
        open_checkpoint(artifact.write(tmp_path)).tensor("blocks", (2, 256))


@pytest.mark.parametrize("device", DEVICES)
def test_reordered_heads_stay_in_their_blocks(artifact, tmp_path, device):
    checkpoint, values = reordered(artifact, tmp_path, HEAD_ORDER)
    assert checkpoint.formats(OUTPUT, (4, 768)) == [(range(4), Format.GGUF_IQ2_XS)]
    assert_same_bits(checkpoint.tensor(OUTPUT, (4, 768)), values)
    assert_blocks_match_the_whole(checkpoint, OUTPUT, (4, 768), device)


def test_scattered_columns_are_decoded_with_a_warning(artifact, tmp_path, caplog):
    checkpoint, values = reordered(artifact, tmp_path, np.random.default_rng(0).permutation(768))
    assert checkpoint.formats(OUTPUT, (4, 768)) == [(range(4), Format.DENSE)]
    assert_same_bits(checkpoint.tensor(OUTPUT, (4, 768)), values)
    assert_blocks_match_the_whole(checkpoint, OUTPUT, (4, 768))
    assert [OUTPUT in message for message in caplog.messages] == [True]


def test_blocks_that_had_to_be_decoded_are_not_quantised_again(tmp_path):
    artifact, rng = Artifact(), np.random.default_rng(0)
    for name, shape in parameter_shapes({"text": CONFIG}).items():
        if name != OUTPUT:
            artifact.add(name, *words("fp32", np.ones(shape, "<f4")))
    values = add_blocks(artifact, OUTPUT, "q4_k", OUTPUT_SHAPE, rng.permutation(768))
    artifact.directory["components"] = {"text": {"config": CONFIG}}
    path, out = artifact.write(tmp_path), tmp_path / "out.ninfer"
    assert_same_bits(open_checkpoint(path, quantize="nvfp4").tensor(OUTPUT, OUTPUT_SHAPE), values)
    Conversion(open_checkpoint(path), RECIPES["nvfp4"]).write(out)
    stored = open_checkpoint(str(out)).tensor(OUTPUT, OUTPUT_SHAPE)
    assert_same_bits(stored, values.bfloat16().float())


def test_input_columns_reorder_plain_weights_too(artifact, tmp_path):
    stored = np.random.default_rng(0).normal(size=(4, 768)).astype("<f4")
    artifact.add(OUTPUT, *words("fp32", stored))
    add_input_columns(artifact, OUTPUT, HEAD_ORDER)
    checkpoint = open_checkpoint(artifact.write(tmp_path))
    assert np.array_equal(checkpoint.tensor(OUTPUT, (4, 768)).numpy()[:, HEAD_ORDER], stored)
    assert_blocks_match_the_whole(checkpoint, OUTPUT, (4, 768))


@pytest.mark.parametrize(
    ("name", "input_columns", "format", "cause"),
    [
        (OUTPUT, HEAD_ORDER + 1, "int32", "do not name each input once"),
        (OUTPUT, HEAD_ORDER - 2**31, "int32", "do not name each input once"),
        (OUTPUT, HEAD_ORDER // 2, "int32", "do not name each input once"),
        (OUTPUT, HEAD_ORDER[:512], "int32", r"has shape \[512\], not \[768\]"),
        (OUTPUT, HEAD_ORDER, "fp32", "are not int32"),
        ("text/layers/0/mlp/gate", HEAD_ORDER, "int32", "needs the auxiliary 'input_columns'"),
    ],
)
def test_bad_input_columns_are_refused(artifact, tmp_path, name, input_columns, format, cause):
    add_blocks(artifact, name, "q2_k", (4, 768))
    add_input_columns(artifact, name, input_columns, format)
    with refused(cause):
        open_checkpoint(artifact.write(tmp_path)).formats(name, (4, 768))


@setups("cpu-tp1", "cpu-tp2", "gpu-tp1", "gpu-mailbox", emulated=["gpu-tp1"])
def test_a_model_of_blocks_equals_its_values(models, expected_logprobs, setup, caplog):
    # The nearest 64 channels to this split would part the MLP's blocks from their factors.
    split = {"tp_split": (0.58, 0.42)} if "tp" in setup else {}
    with caplog.at_level(logging.WARNING, "capyflash.model"):
        got = first_logprobs(models[0], **split, **setup)
    assert expected_logprobs.std() > 0.5 and "BF16" not in caplog.text
    assert (got - expected_logprobs).abs().max() < (0.1 if on_gpu(setup) else 1e-4)


def test_two_ranks_hold_every_projection_packed(models):
    checkpoint = open_checkpoint(models[0])
    settings = Settings(model=models[0], tp=2, tp_split=(0.58, 0.42), spec="mtp")
    ranks = [Assembly(checkpoint, settings, rank, META, 256) for rank in range(2)]
    tensors = Container(checkpoint._path).directory.tensors().values()
    stored = sum(tensor.bytes for tensor in tensors if tensor.layout == "gguf_blocks_v1")
    held = sum(rank.loader.nbytes - rank.loader.small_bytes for rank in ranks)
    assert stored < held < 1.15 * stored  # in so small a model, lookup tables show
    assert [rank.model.sublayers[1].output.inputs for rank in ranks] == [384, 384]
    with pytest.raises(SettingsError, match="only 128 at a time"):
        Loader(checkpoint, Shard(), META).rows(OUTPUT, OUTPUT_SHAPE, None, range(448))


def test_a_derived_proposal_head_drafts(models):
    drafting = {"spec": "mtp", "lm_head_draft": True}
    with start(models[0], device="cpu", **drafting) as core:
        drafted = generate(core, PROMPT, 4)
    with start(models[1], device="cpu") as core:
        assert drafted.tokens == generate(core, PROMPT, 4).tokens
    assert drafted.outcome.rounds


@pytest.mark.parametrize(("kind", "held"), [("iq2_s", Format.GGUF_IQ2_S), ("q6_k", Format.Q4)])
def test_four_bit_embeddings_never_grow(artifact, tmp_path, kind, held):
    values = add_blocks(artifact, "blocks", kind, (4, 256))
    loader = Loader(open_checkpoint(artifact.write(tmp_path)), Shard(), CPU)
    run = in_four_bits(*loader.rows("blocks", (4, 256)))
    assert run.format is run.read(run.span).format is held
    assert (run.read(run.span).decode() - values).norm() < 0.15 * values.norm()


def test_conversion_copies_blocks_and_their_order(models, tmp_path):
    source = open_checkpoint(models[0])
    Conversion(source, RECIPES["nvfp4"]).write(tmp_path / "copy.ninfer")
    copy = open_checkpoint(str(tmp_path / "copy.ninfer"))
    for name, shape in parameter_shapes(CONFIGS).items():
        if len(shape) == 2 and shape[0] >= 256:
            assert copy.formats(name, shape) == source.formats(name, shape)
            assert_same_bits(copy.tensor(name, shape), source.tensor(name, shape))
    uses = Container(tmp_path / "copy.ninfer").directory.uses
    ordered = {use.parameter for use in uses if "input_columns" in use.auxiliaries}
    assert ordered == {OUTPUT, "text/layers/2/gdn/output"}


@pytest.mark.parametrize("format", TIMING_FORMATS)
def test_made_up_blocks_keep_their_input_s_size(config_only, tmp_path, format):
    (tmp_path / "recipe.toml").write_text(f"[formats]\n'{OUTPUT}' = '{format}'")
    checkpoint = open_checkpoint(config_only, random_weights=str(tmp_path / "recipe.toml"))
    assert checkpoint.formats(OUTPUT, OUTPUT_SHAPE) == [(range(256), TIMING_FORMATS[format])]
    values = checkpoint.tensor(OUTPUT, OUTPUT_SHAPE) * 768**0.5
    assert abs(values.std() - 1) < 0.1 and abs(values.mean()) < 0.1
    assert_blocks_match_the_whole(checkpoint, OUTPUT, OUTPUT_SHAPE)


def test_nothing_is_quantised_to_blocks(models, pristine_qwen):
    with pytest.raises(SettingsError, match="cannot be quantised to gguf_iq2_s"):
        open_checkpoint(models[1], quantize="gguf-2bit").formats(OUTPUT, OUTPUT_SHAPE)
    made_up = open_checkpoint(str(pristine_qwen), random_weights="gguf-2bit")
    with pytest.raises(SettingsError, match="128 columns, and gguf_q2_k needs a multiple of 256"):
        made_up.formats("text/token_embedding", (384, 128))
