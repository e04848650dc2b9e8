"""GGUF files that the tests write, against the folders that they were made from."""

import copy
import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from msgspec.structs import replace

import capyflash
from capyflash.formats.matrix import GGUF_FORMATS, Format
from capyflash.frontend.tokenizer import Tokenizer
from capyflash.model.config import text_config
from capyflash.model.rotary import rotary_frequencies
from capyflash.weights.architecture import Architecture
from capyflash.weights.gguf.file_names import choose, companion_names
from capyflash.weights.gguf.header import BLOCK_FORMATS, FLOAT_TYPES
from capyflash.weights.open import open_checkpoint
from capyflash.weights.parameters import list_parameters
from tests import tiny_models
from tests.capy_tiny import FOLDER, picture_cases, text_cases
from tests.cli.conftest import command as command
from tests.driver import as_row, generate, on_gpu, setups, start
from tests.gguf_blocks import random_blocks
from tests.weights.checks import DEVICES, assert_blocks_match_the_whole, assert_same_bits, refused
from tests.weights.gguf_files import drafter_draft, model_draft, tokenizer_keys, vision_draft
from tests.weights.test_convert import converted

WRITERS = {
    "qwen35": lambda folder: tiny_models.write_qwen(folder, linear_num_value_heads=6),
    "qwen35moe": lambda folder: tiny_models.write_qwen(folder, experts=3, tied=True),
    "qwen3": tiny_models.write_qwen3,
    "llama": tiny_models.write_llama,
}
TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp(name)) for name, write in WRITERS.items()}


@pytest.fixture(scope="module")
def capy_gguf(capy_tiny, tmp_path_factory):
    """capy-tiny in two shards in a subfolder, as on the hub, with MTP and vision in files above."""
    folder = tmp_path_factory.mktemp("gguf")
    (folder / "Q8_0").mkdir()
    model = model_draft(capy_tiny / "model").quantise("Q8_0")
    model.keys |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 40}
    model.keys |= {"general.sampling.penalty_repeat": 1.1, "general.sampling.penalty_last_n": 64}
    mtp = copy.copy(model)
    mtp.tensors = {n: model.tensors.pop(n) for n in list(model.tensors) if n.startswith("blk.8.")}
    mtp.write(folder / "mtp-tiny.gguf")
    vision_draft(capy_tiny / "model").quantise("Q8_0").write(folder / "mmproj-Q8_0.gguf")
    return model.write(folder / "Q8_0/tiny-Q8_0.gguf", tensors_per_shard=70)


def parameters_of(checkpoint):
    return list_parameters(Architecture.of(checkpoint.configs), None)


def assert_same_model(ours, theirs, component=""):
    assert ours.configs.keys() == theirs.configs.keys()
    assert parameters_of(ours) == parameters_of(theirs)
    parameters = [p for p in parameters_of(theirs) if p.name.startswith(component)]
    assert parameters
    for parameter in parameters:
        actual, expected = (c.tensor(parameter.name, parameter.shape) for c in (ours, theirs))
        torch.testing.assert_close(actual, expected, rtol=0, atol=3e-7, msg=parameter.name)


def test_type_numbers_are_ggmls():
    numbers = {format.name.removeprefix("GGUF_"): n for n, format in BLOCK_FORMATS.items()}
    numbers |= dict(zip(("F32", "F16", "BF16"), FLOAT_TYPES, strict=True))
    assert numbers == {name: gguf.GGMLQuantizationType[name] for name in numbers}
    assert {*BLOCK_FORMATS.values()} == {*GGUF_FORMATS}


@pytest.mark.parametrize("architecture", WRITERS)
def test_the_converters_changes_are_undone(folders, tmp_path, architecture):
    path = model_draft(folders[architecture]).write(tmp_path / "a.gguf")
    ours, theirs = open_checkpoint(str(path)), open_checkpoint(str(folders[architecture]))
    assert_same_model(ours, theirs)
    a, b = (text_config(checkpoint.configs["text"]) for checkpoint in (ours, theirs))
    assert torch.equal(rotary_frequencies(a), rotary_frequencies(b)) and a.layers == b.layers
    assert (a.family, a.rms_norm_eps) == (b.family, pytest.approx(b.rms_norm_eps))


def test_fused_projections_and_experts(folders, tmp_path):
    draft = model_draft(folders["qwen35moe"])
    for fused, parts, axis in [
        ("attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
        ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
    ]:
        tensors = [draft.tensors.pop(f"blk.3.{part}.weight") for part in parts]
        draft.tensors[f"blk.3.{fused}.weight"] = np.concatenate(tensors, axis)
    draft.tensors["blk.3.ffn_gate_inp_shexp.weight"].shape = (128,)
    ours = open_checkpoint(str(draft.write(tmp_path / "a.gguf")))
    assert_same_model(ours, open_checkpoint(str(folders["qwen35moe"])), "text/layers/3/")


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_a_drafter_is_that_of_its_folder(capy_tiny, tmp_path, kind):
    drafters = drafter_draft(capy_tiny / kind).write(tmp_path / "a.gguf"), capy_tiny / kind
    ours, theirs = (open_checkpoint(str(capy_tiny / "model"), drafter=str(d)) for d in drafters)
    assert_same_model(ours, theirs, kind)
    a, b = (Architecture.of(checkpoint.configs).drafters[kind] for checkpoint in (ours, theirs))
    assert replace(a, rms_norm_eps=1e-6) == b


def test_a_vision_tower_is_that_of_its_folder(capy_tiny, capy_gguf, tmp_path):
    mmproj = vision_draft(capy_tiny / "model").write(tmp_path / "tower.gguf")
    ours = open_checkpoint(str(capy_gguf), mmproj=str(mmproj))
    assert_same_model(ours, open_checkpoint(str(capy_tiny / "model")), "vision")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["qwen35moe", "llama"])
def test_quantised_matrices_stay_packed_and_exact(folders, tmp_path, architecture, device):
    draft = model_draft(folders[architecture]).quantise(*TYPES)
    packed = open_checkpoint(str(draft.write(tmp_path / "packed.gguf")))
    draft.blocks.clear()
    decoded = open_checkpoint(str(draft.write(tmp_path / "decoded.gguf")))
    for p in parameters_of(packed):
        assert_same_bits(packed.tensor(p.name, p.shape), decoded.tensor(p.name, p.shape))
        if p.is_matrix and not p.name.endswith(("router", "shared_score")):
            assert packed.formats(p.name, p.shape)[0][1].is_gguf
            assert_blocks_match_the_whole(packed, p.name, p.shape, device)


@pytest.mark.parametrize("name", ["ssm_out", "ffn_down_exps"])
def test_nvfp4_is_multiplied_by_the_scale_beside_it(folders, tmp_path, name):
    draft, tensor = model_draft(folders["qwen35moe"]), f"blk.0.{name}.weight"
    *leading, width = shape = draft.tensors[tensor].shape
    blocks = random_blocks("nvfp4", int(np.prod(leading)), width)[0].numpy().reshape(-1, 36)
    blocks[:, :4] &= 0x3F
    kind, factors = gguf.GGMLQuantizationType.NVFP4, np.float32([0.5, 2, 8][: 2 * len(shape) - 3])
    values = gguf.dequantize(blocks, kind).reshape(len(factors), -1) * factors[:, None]
    draft.tensors[tensor] = values.reshape(shape)
    decoded = open_checkpoint(str(draft.write(tmp_path / "decoded.gguf")))
    draft.blocks[tensor] = kind, blocks.reshape(*leading, -1)
    draft.tensors[f"blk.0.{name}.scale"] = factors
    packed = open_checkpoint(str(draft.write(tmp_path / "packed.gguf")))
    assert_same_model(packed, decoded, "text/layers/0/")
    parameter = "gdn/output" if name == "ssm_out" else "moe/experts/2/down"
    assert packed.formats(f"text/layers/0/{parameter}", shape[-2:])[0][1] is Format.NVFP4


@setups("cpu-tp2", "gpu-tp1", "gpu-mailbox", emulated=["gpu-tp1"])
def test_a_mixture_of_experts_in_blocks_equals_its_values(tmp_path, setup, caplog):
    widths = dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 256)
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    draft = model_draft(tiny_models.write_qwen(tmp_path, experts=3, **widths, **layers))
    draft.keys["qwen35moe.full_attention_interval"] = 2
    draft.quantise(*TYPES)
    for name in [name for name in draft.tensors if "ffn_gate_" in name or "ffn_up_" in name]:
        if "gate_inp" not in name:
            draft.quantise_one(name, "Q8_0" if "shexp" in name else "Q4_1")
    rows = []
    for placement in (setup, {"device": "cpu"}):
        with start(draft.write(tmp_path / "a.gguf"), max_context=64, **placement) as core:
            reply = generate(core, [5, 6, 7, 8], 1, top_logprobs=core.token_count)
        rows.append(as_row(reply.logprobs[0]))
        draft.blocks.clear()
    error = (rows[0] - rows[1]).square().mean().sqrt() / rows[1].std()
    assert error < (0.04 if on_gpu(setup) else 1e-4) and "BF16" not in caplog.text


def test_capy_tiny_chats_calls_tools_drafts_and_sees(capy_gguf):
    weather, picture = text_cases()["tool_weather"], picture_cases()["image_shape"]
    settings = {"device": "cpu", "max_context": 512, "spec": "mtp", "vision": True}
    with capyflash.Engine(capy_gguf, **settings) as engine:
        call, seen = (
            engine.generate(c["messages"], tools=c["tools"] or (), thinking=False, temperature=0)
            for c in (weather, picture)
        )
    assert [call.token_ids, seen.token_ids] == [weather["greedy_ids"], picture["greedy_ids"]]
    assert [(c.name, c.arguments["city"]) for c in call.tool_calls] == [("get_weather", "Paris")]


def test_commands_take_a_gguf_file(command, capy_tiny, capy_gguf, tmp_path, monkeypatch):
    runs = command("inspect", capy_gguf, "--json")["runs"]
    assert {flags: trial["error"] for flags, trial in runs.items()} == dict.fromkeys(
        ("--tp 1", "--tp 2", "--spec mtp", "--vision")
    )
    tower = vision_draft(capy_tiny / "model").write(tmp_path / "tower.gguf")
    line = ["plan", capy_gguf, "--vram-mib", 8000, "--vision"]
    # The unquantised tower is larger, but by less than the MiB to which a plan is rounded.
    monkeypatch.setattr("capyflash.cli.plan.describe", lambda *args: args[2][0].weights)
    assert int(command(*line, "--mmproj", tower)) > int(command(*line))
    assert "holds no vision tower" in command(*line, "--mmproj", capy_gguf, fails=True)


def test_a_folder_of_gguf_files_is_refused_with_a_file_to_give(command, tmp_path):
    for name in ("mmproj-F16.gguf", "tiny-Q8_0.gguf"):
        (tmp_path / name).touch()
    assert f"such as {tmp_path / 'tiny-Q8_0.gguf'}" in command("inspect", tmp_path, fails=True)


def test_the_tokenizer_is_that_of_the_folder(capy_tiny, capy_gguf):
    checkpoint = open_checkpoint(str(capy_gguf))
    ours = Tokenizer(checkpoint.resource("tokenizer.json"), {})
    theirs = Tokenizer((capy_tiny / "model/tokenizer.json").read_bytes(), {})
    text = (FOLDER / "eval.txt").read_text() + "cafe\u0301 नमस्ते I'LL  12345\r\n<think><|im_end|>"
    assert ours.encode_markup(text) == theirs.encode_markup(text)
    assert (ours.count, ours.controls, ours.special) == (1933, theirs.controls, theirs.special)
    generation = json.loads(checkpoint.resource("generation_config.json"))
    sampling = {"temperature": 0.6, "top_k": 40, "repetition_penalty": 1.1, "repeat_last_n": 64}
    assert generation == {"eos_token_id": [1900, 1902], **sampling}
    assert checkpoint.name == "tiny-Q8_0"


def test_smollm2s_tokenizer(smollm2, tmp_path):
    draft = model_draft(tiny_models.write_llama(tmp_path))
    draft.keys |= tokenizer_keys(smollm2, 49152, "smollm")
    del draft.keys["tokenizer.chat_template"]
    definition = open_checkpoint(str(draft.write(tmp_path / "a.gguf"))).resource("tokenizer.json")
    ours, theirs = (
        Tokenizer(definition, {}),
        Tokenizer((smollm2 / "tokenizer.json").read_bytes(), {}),
    )
    text = "<|im_start|>It's 12345 o'clock;  cafe\u0301 日本語\n\n\tx = y**2<|im_end|>"
    assert ours.encode_markup(text) == theirs.encode_markup(text)
    assert (ours.count, ours.controls) == (theirs.count, theirs.controls)


def test_a_conversion_copies_the_blocks(folders, tmp_path):
    path = model_draft(folders["qwen35"]).quantise(*TYPES).write(tmp_path / "a.gguf")
    ours, theirs = converted(path, "fp8", tmp_path / "a.ninfer"), open_checkpoint(str(path))
    assert_same_model(ours, theirs)
    assert ours.resource("tokenizer.json") == theirs.resource("tokenizer.json")


def test_a_file_with_no_suffix_or_tokenizer_opens(folders, tmp_path):
    draft = model_draft(folders["qwen3"])
    draft.keys["tokenizer.ggml.model"] = "none"
    assert (
        open_checkpoint(str(draft.write(tmp_path / "sha256-ab"))).resource("tokenizer.json") is None
    )


def test_a_companion_of_another_model_is_not_used(capy_tiny, capy_gguf, tmp_path, caplog):
    model = shutil.copytree(capy_gguf.parent, tmp_path / "models") / capy_gguf.name
    tower = vision_draft(capy_tiny / "model")

    def add(name, **keys):
        tower.keys |= {"clip.vision.projection_dim": 256, "general.name": name, **keys}
        return tower.write(model.with_name(f"mmproj-{name}.gguf"))

    def sees():
        return "vision" in open_checkpoint(str(model)).configs

    wider = add("wider", **{"clip.vision.projection_dim": 512})
    model.with_name("mmproj-broken.gguf").write_bytes(b"GGUF")
    assert not sees() and "mmproj-broken.gguf is damaged" in caplog.text
    with refused("mmproj-wider.gguf does not fit"):
        open_checkpoint(str(model), mmproj=str(wider))
    above = add("above").rename(tmp_path / "mmproj-above.gguf")
    assert sees()
    above.unlink()
    add("first")
    assert sees()
    add("second")
    assert not sees() and "come from different models" in caplog.text
    add("tiny")
    assert sees()


@pytest.mark.parametrize(
    "key", [None, "embedding_length", "feed_forward_length", "attention.head_count_kv"]
)
def test_an_mtp_layer_of_another_shape_is_not_used(capy_tiny, capy_gguf, tmp_path, key):
    model = shutil.copytree(capy_gguf.parent, tmp_path / "models") / capy_gguf.name
    mtp = model_draft(capy_tiny / "model")
    mtp.tensors = {name: t for name, t in mtp.tensors.items() if name.startswith("blk.8.")}
    if key:
        mtp.keys[f"qwen35.{key}"] *= 2
    mtp.write(model.with_name("mtp-other.gguf"))
    assert ("mtp" in open_checkpoint(str(model)).configs) == (key is None)


REPOSITORY = [
    "README.md",
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "dflash-m-Q4_K_M.gguf",
    "m-Q4_K_M.gguf",
    "m-Q8_0.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q2_K_XL.gguf",
    "mmproj-F32.gguf",
    "mmproj-f16.gguf",
    "mtp-m-Q8_0.gguf",
]


def test_tags_choose_a_model_and_its_companions():
    chosen = {
        "": "m-Q4_K_M.gguf",
        "q4_k_m": "m-Q4_K_M.gguf",
        "UD-Q4_K_M": "m-UD-Q4_K_M.gguf",
        "Q2_K_XL": "m-UD-Q2_K_XL.gguf",
        "BF16": REPOSITORY[1],
        "dflash-m-Q4_K_M.gguf": "dflash-m-Q4_K_M.gguf",
        **dict.fromkeys(("Q4_K", "F16", "F32")),
    }
    assert {tag: choose(REPOSITORY, tag) for tag in chosen} == chosen
    assert choose(["dflash-m-Q8_0.gguf"], "") == "dflash-m-Q8_0.gguf"
    assert companion_names(REPOSITORY, REPOSITORY[1], "mmproj")[0] == "mmproj-f16.gguf"
