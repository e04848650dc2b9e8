import json
import os
import shutil
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from capyflash.weights.huggingface.folder import Folder
from capyflash.weights.huggingface.names import Names
from capyflash.weights.open import open_checkpoint
from tests.tiny_models import write_llama, write_qwen
from tests.weights.checks import DEVICES, assert_blocks_match_the_whole, assert_same_bits, refused
from tests.weights.parameters import parameter_shapes


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def take_tensors(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return tensors


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_parameters_cover_the_real_tensor_lists_exactly(third_party):
    for model, drafter in [
        ("Qwen3.8-27B", None),
        ("Qwen3.6-35B-A3B", None),
        ("Qwen3.5-0.8B", None),
        ("Qwen3.8-27B", "Qwen3.8-27B-DFlash2"),
        ("Qwen3.6-35B-A3B", "Qwen3.6-35B-A3B-DFlash"),
    ]:
        assert_parameters_cover_the_tensor_list(third_party, model, drafter)


def assert_parameters_cover_the_tensor_list(third_party, model, drafter):
    stored = {}
    for line in (
        (third_party / "qwen" / (drafter or model) / "tensors.tsv").read_text().splitlines()
    ):
        name, _, shape = line.split("\t")
        stored[name] = tuple(map(int, shape.split(",")))
    configs = Folder(third_party / "qwen" / model).model_configs()
    own = Folder(third_party / "qwen" / drafter).drafter_configs() if drafter else configs
    names, located = Names(own, stored), {}
    for name, shape in parameter_shapes(configs | own).items():
        if name.split("/")[0] in own:
            source = names.locate(name, shape)
            assert source.take(torch.empty(source.shape, device="meta")).shape == shape, name
            located[source.tensor] = source.shape
    assert located == stored


def test_a_folder_agrees_with_the_artifact_converted_from_it(capy_tiny, capy_ninfer):
    folder = open_checkpoint(str(capy_tiny / "model"), drafter=str(capy_tiny / "dflash2"))
    artifact = open_checkpoint(str(capy_ninfer))
    assert folder.configs.keys() == artifact.configs.keys()
    for name, shape in parameter_shapes(folder.configs).items():
        original, converted = folder.tensor(name, shape), artifact.tensor(name, shape)
        quantised = len(shape) == 2 and artifact.formats(name, shape)[0][1].group
        assert (original - converted).norm() <= (0.2 if quantised else 0) * original.norm(), name


def test_rows_are_put_in_the_order_of_an_artifact(qwen):
    checkpoint, stored = open_checkpoint(str(qwen)), load_file(qwen / "model.safetensors")
    heads = stored["mtp.layers.0.self_attn.q_proj.weight"].split(256)
    qkv = stored["model.layers.1.linear_attn.in_proj_qkv.weight"]
    expected = {
        "mtp/layers/0/attention/query": torch.cat(heads[0::2]),
        "mtp/layers/0/attention/gate": torch.cat(heads[1::2]),
        "text/layers/1/gdn/query": qkv[:256],
        "text/layers/1/gdn/key": qkv[256:512],
        "text/layers/1/gdn/value": qkv[512:],
        "text/layers/1/gdn/convolution": stored["model.layers.1.linear_attn.conv1d.weight"][:, 0].T,
        "text/output_head": stored["lm_head.weight"],
    }
    for name, values in expected.items():
        assert torch.equal(checkpoint.tensor(name, tuple(values.shape)), values.float()), name


@pytest.mark.parametrize("device", DEVICES)
def test_blocks_match_the_whole(qwen, device):
    checkpoint = open_checkpoint(str(qwen))
    for name, shape in parameter_shapes(checkpoint.configs).items():
        if len(shape) == 2:
            assert_blocks_match_the_whole(checkpoint, name, shape, device)


def test_a_tied_head_is_the_embedding(tmp_path):
    checkpoint = open_checkpoint(str(write_qwen(tmp_path, tied=True)))
    stored = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    assert_same_bits(checkpoint.tensor("text/output_head", (384, 128)), stored.float())


def test_llama_has_no_gate_in_its_queries(tmp_path):
    checkpoint = open_checkpoint(str(write_llama(tmp_path)))
    stored = load_file(tmp_path / "model.safetensors")["model.layers.0.self_attn.q_proj.weight"]
    assert_same_bits(checkpoint.tensor("text/layers/0/attention/query", (384, 192)), stored.float())
    assert list(checkpoint.configs) == ["text"]


@pytest.mark.parametrize("fused", [True, False])
def test_experts_in_banks_or_one_module_each(qwen, fused):
    gate, up, down = torch.randn(3, 8, 4), torch.randn(3, 8, 4), torch.randn(3, 4, 8)
    tensors = {"gate_up_proj": torch.cat([gate, up], dim=1), "down_proj": down}
    if not fused:
        tensors = {"2.gate_proj.weight": gate[2], "2.up_proj.weight": up[2]}
        tensors["2.down_proj.weight"] = down[2]
    tensors = {f"model.layers.0.mlp.experts.{name}": value for name, value in tensors.items()}
    save_file(tensors, qwen / "model.safetensors")
    edit_config(qwen, num_experts=3)
    checkpoint = open_checkpoint(str(qwen))
    for role, bank in {"gate": gate, "up": up, "down": down}.items():
        values = checkpoint.tensor(f"text/layers/0/moe/experts/2/{role}", tuple(bank[2].shape))
        assert_same_bits(values, bank[2])


def test_shards_a_multimodal_prefix_and_an_unlisted_mtp_file(qwen, pristine_qwen):
    shards, weight_map = {"a.safetensors": {}, "b.safetensors": {}}, {}
    tensors = take_tensors(qwen)
    mtp = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    for index, (name, tensor) in enumerate(tensors.items()):
        name = name.replace("model.", "model.language_model.")
        weight_map[name] = list(shards)[index % 2]
        shards[weight_map[name]][name] = tensor
    for name, shard in shards.items():
        save_file(shard, qwen / name)
    write_index(qwen, weight_map)
    text = json.loads((qwen / "config.json").read_text())
    outer = {"model_type": "qwen3_5", "text_config": text, "vision_config": {"depth": 1}}
    (qwen / "config.json").write_text(json.dumps(outer))
    assert list(open_checkpoint(str(qwen)).configs) == ["text"]

    save_file(mtp, qwen / "model_mtp.safetensors")
    sharded, single = open_checkpoint(str(qwen)), open_checkpoint(str(pristine_qwen))
    assert sharded.configs == single.configs
    for name, shape in parameter_shapes(single.configs).items():
        assert_same_bits(sharded.tensor(name, shape), single.tensor(name, shape))


@pytest.mark.parametrize("layout", ["indexed", "unlisted", "together", "nested", "merged"])
def test_every_component_is_found_however_a_release_stores_it(capy_tiny, tmp_path, layout):
    source = capy_tiny / "model"
    shutil.copy(source / "config.json", tmp_path)
    files = {"mtp.": "model_mtp", "model.visual.": "model_visual"}
    if layout == "indexed":
        files = {"mtp.": "b", "model.visual.": "c"}
    if layout == "together":
        files = dict.fromkeys(files, "model-mtp-vision")
    shards = defaultdict(dict)
    for name, tensor in load_file(source / "model.safetensors").items():
        file = next((f for prefix, f in files.items() if name.startswith(prefix)), "model")
        if layout == "nested":
            file, name = "model", name.replace("model.", "model.language_model.", 1)
        shards[f"{file}.safetensors"][name] = tensor
    if layout == "nested":
        shards["model.safetensors"]["model.layers.0.stray"] = torch.zeros(1)
    for file, tensors in shards.items():
        save_file(tensors, tmp_path / file)
    if layout == "indexed":
        write_index(tmp_path, {name: file for file, shard in shards.items() for name in shard})
    if layout == "merged":
        write_index(tmp_path, {"lm_head.weight": "model-00001-of-00002.safetensors"})

    ours, whole = open_checkpoint(str(tmp_path)), open_checkpoint(str(source))
    assert ours.configs == whole.configs and "vision" in ours.configs
    for name, shape in parameter_shapes(whole.configs).items():
        assert_same_bits(ours.tensor(name, shape), whole.tensor(name, shape))


def test_a_listed_component_that_was_deleted_is_just_absent(qwen):
    tensors = take_tensors(qwen)
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    save_file(kept, qwen / "model.safetensors")
    write_index(
        qwen, {name: f"model{'' if name in kept else '_mtp'}.safetensors" for name in tensors}
    )
    assert list(open_checkpoint(str(qwen)).configs) == ["text"]


def test_a_tied_model_may_store_the_head_alone(qwen):
    tensors = take_tensors(qwen)
    del tensors["model.embed_tokens.weight"]
    save_file(tensors, qwen / "model.safetensors")
    edit_config(qwen, tie_word_embeddings=True)
    embedding = open_checkpoint(str(qwen)).tensor("text/token_embedding", (384, 128))
    assert_same_bits(embedding, tensors["lm_head.weight"].float())


def test_an_unlisted_file_replaces_nothing(qwen, pristine_qwen, caplog):
    stray = {name: tensor + 1 for name, tensor in load_file(qwen / "model.safetensors").items()}
    save_file(stray, qwen / "model-mtp-old.safetensors")
    (qwen / "._model_mtp.safetensors").write_bytes(b"\0\5\x16\7 as macOS leaves it")
    ours, pristine = open_checkpoint(str(qwen)), open_checkpoint(str(pristine_qwen))
    for key in (("text/output_head", (384, 128)), ("mtp/final_norm", (128,))):
        assert_same_bits(ours.tensor(*key), pristine.tensor(*key))
    assert "model-mtp-old.safetensors are unused" in caplog.text


@pytest.mark.parametrize("equal", [True, False])
def test_a_stored_head_is_tied_only_if_it_is_the_embedding(qwen, equal):
    tensors = take_tensors(qwen)
    if equal:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, qwen / "model.safetensors")
    edit_config(qwen, tie_word_embeddings=True)
    checkpoint = open_checkpoint(str(qwen))
    assert checkpoint.configs["text"]["tie_word_embeddings"] == equal
    head = checkpoint.tensor("text/output_head", (384, 128))
    assert_same_bits(head, tensors["lm_head.weight"].float())


def test_resources_are_the_files_of_the_folder(qwen):
    checkpoint = open_checkpoint(str(qwen / "config.json"))
    assert checkpoint.name == "tiny-qwen"
    for name in ("config.json", "chat_template.jinja", "tokenizer.json"):
        assert checkpoint.resource(name) == (qwen / name).read_bytes()
    assert checkpoint.resource("preprocessor_config.json") is None


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", 40, "config.json is damaged"),
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.safetensors", 0, "model.safetensors is truncated"),
        ("model.safetensors", 100_000, "model.safetensors is truncated"),
    ],
)
def test_missing_and_truncated_files(qwen, name, size, cause):
    if size is None:
        os.remove(qwen / name)
    else:
        os.truncate(qwen / name, size)
    with refused(cause):
        open_checkpoint(str(qwen))


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("part-2.safetensors", "part-2.safetensors is missing"),
        pytest.param(300 * "a" + ".safetensors", "a.safetensors is missing", id="overlong"),
        ("../other.safetensors", "not a safetensors file beside it"),
        ("pytorch_model.bin", "not a safetensors file beside it"),
    ],
)
def test_bad_indexes(qwen, shard, cause):
    take_tensors(qwen)
    write_index(qwen, {"lm_head.weight": shard})
    with refused(cause):
        open_checkpoint(str(qwen))


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (None, "has no tensor model.layers.0.mlp.up_proj.weight"),
        (torch.zeros(128, 256), r"up_proj.weight has shape \[128, 256\], not \[256, 128\]"),
        (torch.zeros(256, 128, dtype=torch.int8), "quantised as I8"),
    ],
)
def test_bad_tensors_are_named_as_in_the_file(qwen, stored, cause):
    tensors = take_tensors(qwen) | {"model.layers.0.mlp.up_proj.weight": stored}
    save_file({k: v for k, v in tensors.items() if v is not None}, qwen / "model.safetensors")
    with refused(cause):
        open_checkpoint(str(qwen)).formats("text/layers/0/mlp/up", (256, 128))
