"""Version 2 files, made by renaming the objects of version 3 files as that version named them."""

import json
import random
import re
import struct

import pytest

from bench.shapes import write_config
from capyflash.errors import ModelError, SettingsError
from capyflash.weights.architecture import Architecture
from capyflash.weights.ninfer.components import describe_components
from capyflash.weights.ninfer.container import Container
from capyflash.weights.ninfer.convert import Conversion
from capyflash.weights.ninfer.published import PUBLISHED
from capyflash.weights.ninfer.upgrade import Upgrade
from capyflash.weights.open import open_checkpoint, open_outline
from capyflash.weights.parameters import list_parameters
from capyflash.weights.recipes import RECIPES
from tests.weights.checks import assert_same_bits, refused
from tests.weights.test_ninfer_damage import REMOVED, paths_in, replace

FORMATS = {"int32": "I32", "q8_g32_fp16": "W8G32_F16S"}
FORMATS |= {"fp8_e4m3fn_row_bf16": "FP8_E4M3FN_ROW_BF16S"}
FORMATS |= {f"q{bits}_g64_fp16": f"Q{bits}G64_F16S" for bits in (4, 5, 6)}
SPELLINGS = {
    "proposal/head": "text/draft_head",
    "proposal/token_ids": "text/draft_head_token_ids",
    "mtp/layers/0": "mtp/layer",
    "a_projection_b_projection": "a_b_projection",
    "router_shared_score": "router_shared_gate",
    "moe/shared/": "moe/shared_",
    r"moe/experts/0/(gate_up|down).*": r"moe/routed_\1",
    "query_bias_key_bias_value_bias": "qkv_bias",
    "(vision/.*)query_key_value": r"\1qkv",
    r"(norm\d?)_(weight|bias)": r"\1/\2",
}
OPERATIONS = {"mlp/gate": "gate_up", "mlp/up": "gate_up", "mlp/down": "down"}
OPERATIONS |= {"gdn/output": "output", "attention/output": "output"}


def old_directory(directory, model_id):
    names = {}
    for component in directory.components.values():
        names |= {id: f"frontend/{role}" for role, id in component.resources.items()}
    members = {}
    for name, binding in directory.bindings.items():
        part = binding.parts[0] if binding.parts else None
        if not name.endswith(("context_key", "context_value")):
            id, begin = (part.object, part.range[0]) if part else (binding.object, 0)
            members.setdefault(id, []).append((begin, name))
    for id, held in members.items():
        first, *others = (name for _, name in sorted(held))
        names[id] = "_".join([first, *(name.rpartition("/")[2] for name in others)])
        for pattern, spelling in SPELLINGS.items():
            names[id] = re.sub(pattern, spelling, names[id])
    for use in directory.uses:
        for binding in use.auxiliaries.values():
            operation = OPERATIONS.get("/".join(use.parameter.split("/")[-2:]), "input")
            name = f"{use.parameter.rpartition('/')[0]}/{operation}_projection/input_scale_divisor"
            if name not in names.values():
                names[binding.object] = name
    objects = [old_object(item, names[item.id]) for item in directory.objects if item.id in names]
    return {"identity": {"model_id": model_id, "weights_id": "any"}, "objects": objects}


def old_object(item, name):
    place = {"name": name, "offset": item.offset, "bytes": item.bytes}
    if not hasattr(item, "shape"):
        return place | {"kind": "resource", "encoding": "raw-bytes-v1"}
    layout = item.layout.replace("block_scale", "blockscale").replace("_", "-")
    format = FORMATS.get(item.format, item.format.upper())
    return place | {"kind": "tensor", "shape": [*item.shape], "format": format, "layout": layout}


def write_old(path, directory, payload):
    """`payload` is bytes, or the length of a hole."""
    text = json.dumps(directory).encode()
    with path.open("wb") as file:
        file.write(b"NINFER\0\2" + struct.pack("<Q", len(text)) + text)
        file.write(bytes(-file.tell() % 4096))
        file.truncate(file.tell() + payload) if isinstance(payload, int) else file.write(payload)
    return path


def as_version_2(path, monkeypatch):
    monkeypatch.setitem(PUBLISHED, "tiny", open_checkpoint(str(path)).configs)
    container = Container(path)
    size = sum(file.payload_bytes for file in container.directory.files)
    return old_directory(container.directory, "tiny"), container.read(0, size).numpy().tobytes()


@pytest.fixture(scope="module")
def small_artifact(pristine_qwen, tmp_path_factory):
    path = tmp_path_factory.mktemp("artifact") / "model.ninfer"
    Conversion(open_checkpoint(str(pristine_qwen)), RECIPES["nvfp4"]).write(path)
    return path


@pytest.fixture
def small(small_artifact, monkeypatch):
    return as_version_2(small_artifact, monkeypatch)


def assert_an_upgrade_restores(path, folder, monkeypatch):
    new = folder / f"new-{path.name}"
    Upgrade(write_old(folder / f"old-{path.name}", *as_version_2(path, monkeypatch))).write(new)
    ours, theirs = open_checkpoint(str(new)), open_checkpoint(str(path))
    assert (ours.configs, ours.proposal_rows) == (theirs.configs, theirs.proposal_rows)
    assert ours.resource("chat_template.jinja") == theirs.resource("chat_template.jinja")
    for parameter in list_parameters(Architecture.of(theirs.configs), theirs.proposal_rows):
        key = parameter.name, parameter.shape
        assert_same_bits(ours.tensor(*key), theirs.tensor(*key))
        assert ours.input_divisor(*key) == theirs.input_divisor(*key)
    own, reference = (
        {(use.parameter, use.input, use.activation_policy) for use in Container(p).directory.uses}
        for p in (new, path)
    )
    assert own == reference


def test_an_upgraded_file_is_the_model_it_was(capy_ninfer, tmp_path, monkeypatch):
    assert_an_upgrade_restores(capy_ninfer, tmp_path, monkeypatch)


def test_files_of_ninfers_converter_upgrade_too(third_party, tmp_path, monkeypatch):
    for name in ("dense-nvfp4", "dense-nvfp4-fp8", "moe-groupwise"):
        assert_an_upgrade_restores(third_party / f"ninfer/{name}.ninfer", tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("model_id", "model", "drafter", "bindings", "uses"),
    [
        ("qwen3.6-27b", "Qwen3.8-27B", None, 1422, 785),
        ("qwen3.8-27b", "Qwen3.8-27B", None, 1422, 785),
        ("qwen3.8-27b", "Qwen3.8-27B", "Qwen3.8-27B-DFlash2", 1513, 844),
        ("qwen3.6-35b-a3b", "Qwen3.6-35B-A3B", "Qwen3.6-35B-A3B-DFlash", 32713, 32184),
    ],
)
def test_published_models_get_their_real_configs(
    tmp_path, model_id, model, drafter, bindings, uses
):
    real = open_outline(*(name and str(write_config(name, tmp_path)) for name in (model, drafter)))
    planned = Conversion(real, RECIPES["groupwise-int"]).plan.directory
    size = planned.objects[-1].offset + planned.objects[-1].bytes
    upgraded = Upgrade(
        write_old(tmp_path / "old", old_directory(planned, model_id), size)
    ).directory
    assert (len(upgraded.bindings), len(upgraded.uses)) == (bindings, uses)
    expected = describe_components(real.configs, None, {})
    assert {name: part.config for name, part in upgraded.components.items()} == {
        name: part.config for name, part in expected.items()
    }


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (("identity", "model_id"), "qwen9", "holds 'qwen9', whose dimensions"),
        (("objects", 4, "format"), "Q3G128", "unknown format 'Q3G128'"),
        (("objects", 4, "name"), "text/bias", "'text/bias' is no part of this model"),
        (("objects", 4), REMOVED, "no object holds text/token_embedding"),
        (("objects", 5, "shape"), [2, 64], r"has shape \[2, 64\], not \[128\]"),
        (("objects", 5, "bytes"), 2, "has the wrong size"),
        (("objects", 5, "offset"), 0, "overlaps"),
        (("objects", 5, "offset"), 2**40, "is truncated"),
    ],
)
def test_bad_directories(small, tmp_path, path, value, cause):
    directory, payload = small
    replace(directory, path, value)
    with refused(cause):
        Upgrade(write_old(tmp_path / "old", directory, payload))


def test_wrong_files(small, small_artifact, tmp_path):
    directory, payload = small
    old = write_old(tmp_path / "old", directory, payload)
    before = old.read_bytes()
    with pytest.raises(SettingsError, match="old exists"):
        Upgrade(old).write(old)
    assert old.read_bytes() == before
    for path, cause in {
        write_old(tmp_path / "short", directory, payload[:-1]): "is truncated",
        small_artifact: "of version 3 already",
        tmp_path / "absent": "cannot read",
    }.items():
        with refused(cause):
            Upgrade(path)


def test_mutants_upgrade_or_give_one_line(small, tmp_path):
    directory, payload = small
    paths, refusals = list(paths_in(directory)), 0
    values = [REMOVED, None, -1, 0, 1.5, 2**40, 2**64, "", "a\nb", "\ud800", [], {}, [2**62] * 2]
    for seed in range(300):
        rng, mutant = random.Random(seed), json.loads(json.dumps(directory))
        replace(mutant, rng.choice(paths), rng.choice(values))
        try:
            Upgrade(write_old(tmp_path / "old", mutant, len(payload)))
        except ModelError as error:
            assert "; " in str(error) and "\n" not in str(error), seed
            refusals += 1
    assert refusals > 250
