import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.shapes import write_config
from capyflash.errors import SettingsError
from capyflash.weights.architecture import Architecture
from capyflash.weights.ninfer import convert, writer
from capyflash.weights.ninfer.container import Container
from capyflash.weights.ninfer.convert import Conversion
from capyflash.weights.open import open_checkpoint, open_outline
from capyflash.weights.parameters import list_parameters
from capyflash.weights.recipes import RECIPES, find_recipe
from tests.capy_tiny import drafted_cases
from tests.driver import setups, start, submit
from tests.tiny_models import TOKEN_COUNT, write_llama, write_qwen
from tests.weights import releases
from tests.weights.checks import assert_same_bits, refused
from tests.weights.parameters import parameter_shapes
from tests.weights.test_huggingface import edit_config, take_tensors


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.ninfer"


def converted(source, recipe, path, drafter=None, components=None, device="cpu"):
    checkpoint = open_checkpoint(str(source), drafter=drafter and str(drafter))
    Conversion(checkpoint, RECIPES[recipe], components).write(path, torch.device(device))
    return open_checkpoint(str(path))


def tensor_bytes(directory):
    return sum(tensor.bytes for tensor in directory.tensors().values())


def assert_same_parameters(ours, theirs):
    for name, shape in parameter_shapes(theirs.configs).items():
        assert torch.equal(ours.tensor(name, shape), theirs.tensor(name, shape)), name
        if len(shape) == 2:
            assert ours.formats(name, shape) == theirs.formats(name, shape), name


def meaning_of_uses(path):
    return {
        (use.parameter, use.input, use.activation_policy, *use.auxiliaries)
        for use in Container(path).directory.uses
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_file_holds_what_quantize_loads(pristine_qwen, out, monkeypatch, recipe, device):
    monkeypatch.setitem(convert._ELEMENTS_AT_ONCE, device, 1)
    ours = converted(pristine_qwen, recipe, out, device=device)
    assert_same_parameters(ours, open_checkpoint(str(pristine_qwen), quantize=recipe))
    for role in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert ours.resource(role) == (pristine_qwen / role).read_bytes()


def test_the_directory_agrees_with_ninfers_converter(third_party, out):
    root = third_party / "capy-tiny"
    source = open_checkpoint(str(root / "model"), drafter=str(root / "dflash2"))
    (recipe := out.with_name("plain.toml")).write_text(
        'base = "groupwise-int"\nsearch_scales = false'
    )
    Conversion(source, find_recipe(str(recipe))).write(out)
    ours = open_checkpoint(str(out))
    theirs = open_checkpoint(str(root / "capy-tiny.ninfer"))
    assert_same_parameters(ours, theirs)
    assert meaning_of_uses(out) == meaning_of_uses(root / "capy-tiny.ninfer")
    own, reference = (Container(path).directory for path in (out, root / "capy-tiny.ninfer"))
    assert own.bindings.keys() == reference.bindings.keys()
    for name, component in reference.components.items():
        assert own.components[name].config == component.config
        assert own.components[name].resources == component.resources


@pytest.mark.parametrize("name", ["dense-nvfp4", "dense-nvfp4-fp8", "moe-groupwise"])
def test_quantised_artifacts_are_copied_whatever_the_recipe(third_party, out, name):
    path = third_party / f"ninfer/{name}.ninfer"
    ours, theirs = converted(path, "fp8", out), open_checkpoint(str(path))
    assert ours.configs == theirs.configs
    assert meaning_of_uses(out) >= meaning_of_uses(path)
    for parameter in list_parameters(Architecture.of(theirs.configs), theirs.proposal_rows):
        key = parameter.name, parameter.shape
        assert_same_bits(ours.tensor(*key), theirs.tensor(*key))
        assert ours.input_divisor(*key) == theirs.input_divisor(*key)


def test_a_quantised_folder_is_copied(pristine_qwen, tmp_path, out, caplog):
    releases.compress(pristine_qwen, tmp_path / "source", releases.STORABLE)
    ours = converted(tmp_path / "source", "groupwise-int", out)
    assert_same_parameters(
        ours, open_checkpoint(str(tmp_path / "source"), quantize="groupwise-int")
    )
    assert "rounded" not in caplog.text


def test_scales_wider_than_the_format_are_rounded_with_a_warning(qwen, out, caplog):
    tensors = {name: t.clone() for name, t in load_file(qwen / "model.safetensors").items()}
    codes, scale = (100 * tensors["lm_head.weight"]).to(torch.float8_e4m3fn), torch.tensor(0.01)
    tensors |= {"lm_head.weight": codes, "lm_head.weight_scale": scale}
    save_file(tensors, qwen / "model.safetensors")
    head = converted(qwen, "nvfp4", out).tensor("text/output_head", (384, 128))
    assert torch.equal(head, codes.float() * scale.bfloat16().float())
    assert "such as text/output_head, were rounded" in caplog.text


def test_formats_that_a_file_cannot_hold_are_refused(pristine_qwen, tmp_path, out):
    releases.compress(pristine_qwen, tmp_path / "source", releases.EVERY_SCHEME)
    with refused("gdn/output is quantised as fp8_groups"):
        converted(tmp_path / "source", "nvfp4", out)


def test_models_that_a_file_cannot_hold_are_refused(qwen, tmp_path, out):
    with refused("only the Qwen3.5 family"):
        converted(write_llama(tmp_path / "llama"), "fp8", out)
    edit_config(qwen, intermediate_size=192)
    with pytest.raises(SettingsError, match=r"mlp/gate has shape \[192, 128\], and NVFP4"):
        Conversion(open_checkpoint(str(qwen), random_weights="bf16"), RECIPES["nvfp4"])
    edit_config(qwen, rope_parameters={"rope_type": "yarn", "rope_theta": 1e7, "factor": 2})
    with refused("cannot hold the rope_parameters"):
        converted(qwen, "fp8", out)


def test_quantised_delta_net_gates_are_stored_in_bf16(pristine_qwen, tmp_path, out, caplog):
    meant = releases.compress(
        pristine_qwen, tmp_path / "source", {"re:.*in_proj_.": releases.NVFP4}
    )
    gates = converted(tmp_path / "source", "bf16", out).tensor(
        "text/layers/0/gdn/b_projection", (4, 128)
    )
    assert torch.equal(gates, meant.model.layers[0].linear_attn.in_proj_b.weight.bfloat16().float())
    assert "6 small matrices" in caplog.text


@pytest.mark.parametrize("home", ["chat_template.json", "tokenizer_config.json"])
def test_a_template_is_kept_wherever_it_lay(qwen, out, home):
    (qwen / "chat_template.jinja").unlink()
    (qwen / home).write_text(json.dumps({"chat_template": "{{ 'é' }}"}))
    assert converted(qwen, "fp8", out).resource("chat_template.jinja") == "{{ 'é' }}".encode()


def test_a_norm_that_is_not_finite_is_refused(qwen, out):
    tensors = take_tensors(qwen)
    tensors["model.norm.weight"][3] = torch.nan
    save_file(tensors, qwen / "model.safetensors")
    with refused("text/final_norm holds an infinity or a NaN"):
        converted(qwen, "fp8", out)


def test_a_folder_whose_name_is_not_utf8_converts(qwen, out):
    odd = qwen.rename(qwen.with_name(os.fsdecode(b"mod\xe8le")))
    assert converted(odd, "fp8", out).name == "mod\ufffdle"


def test_the_proposal_head_is_rows_of_the_output_head(pristine_qwen, out):
    ours = converted(pristine_qwen, "bf16", out)
    ids = ours.tensor("proposal/token_ids", (128,))
    assert ids.tolist() == [*range(64), *range(TOKEN_COUNT - 64, TOKEN_COUNT)]
    head = load_file(pristine_qwen / "model.safetensors")["lm_head.weight"]
    assert torch.equal(ours.tensor("proposal/head", (128, 128)), head[ids].float())


def test_a_tied_head_is_stored_once_and_end_tokens_survive(tmp_path, out):
    source = write_qwen(tmp_path / "tied", tied=True)
    (source / "generation_config.json").unlink()
    ours = converted(source, "nvfp4", out, components=["text"])
    bindings = Container(out).directory.bindings
    assert bindings["text/output_head"] == bindings["text/token_embedding"]
    assert (list(ours.configs), ours.proposal_rows) == (["text"], None)
    assert json.loads(ours.resource("generation_config.json")) == {"eos_token_id": [256, 258]}


def test_a_large_artifact_is_split_into_parts(pristine_qwen, out, monkeypatch):
    monkeypatch.setattr(writer, "MAX_FILE_BYTES", 500_000)
    ours = converted(pristine_qwen, "nvfp4", out)
    sizes = [path.stat().st_size for path in out.parent.iterdir()]
    assert len(sizes) > 2 and max(sizes) <= 500_000
    assert_same_parameters(ours, open_checkpoint(str(pristine_qwen), quantize="nvfp4"))


def planned_27b_bytes(model, recipe, parent):
    drafter = str(write_config("Qwen3.8-27B-DFlash2", parent))
    directory = Conversion(open_outline(str(model), drafter), RECIPES[recipe]).plan.directory
    assert (len(directory.bindings), len(directory.uses)) == (1513, 844)
    return tensor_bytes(directory)


def test_the_27b_has_the_published_sizes(tmp_path):
    model = write_config("Qwen3.8-27B", tmp_path)
    assert planned_27b_bytes(model, "groupwise-int", tmp_path) == 20_424_296_864
    # BF16 weights come with no calibrated input divisors: three floats in each of 56 layers.
    assert planned_27b_bytes(model, "nvfp4-fp8", tmp_path) == 23_706_400_256 - 4 * 3 * 56


def test_the_27b_in_nvfp4_has_the_published_size(third_party, tmp_path):
    release = releases.write_hollow(third_party / "qwen/unsloth-Qwen3.8-27B-NVFP4", tmp_path)
    assert planned_27b_bytes(release, "nvfp4-fp8", tmp_path) == 23_706_400_256


def test_the_35b_has_the_published_sizes(tmp_path):
    folders = (str(write_config(f"Qwen3.6-35B-A3B{end}", tmp_path)) for end in ("", "-DFlash"))
    directory = Conversion(open_outline(*folders), RECIPES["groupwise-int"]).plan.directory
    assert (len(directory.bindings), len(directory.uses)) == (32713, 32184)
    assert tensor_bytes(directory) == 22_770_245_536


@setups("cpu-tp1", "gpu-tp1", "gpu-mailbox")
def test_converted_capy_tiny_answers_its_cases(capy_tiny, out, setup):
    converted(capy_tiny / "model", "nvfp4", out, drafter=capy_tiny / "dflash2")
    cases = drafted_cases(longest_prompt=600).values()
    drafting = {"spec": "dflash2", "lm_head_draft": True}
    with start(out, max_concurrency=8, max_pending_requests=64, **drafting, **setup) as core:
        replies = [submit(core, case["prompt_ids"], len(case["greedy_ids"])) for case in cases]
        for case, reply in zip(cases, replies, strict=True):
            assert reply.wait().tokens == case["greedy_ids"], case["name"]
    outcomes = [reply.outcome for reply in replies]
    assert sum(o.accepted for o in outcomes) > 2 * sum(o.rounds for o in outcomes)


@pytest.mark.parametrize("unnamed_files", [True, False])
def test_an_interrupted_conversion_leaves_nothing(pristine_qwen, out, monkeypatch, unnamed_files):
    monkeypatch.setattr(writer, "MAX_FILE_BYTES", 500_000)
    if not unnamed_files:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # as on a kernel without it

    def interrupt(_):
        assert all(path.name.startswith(".") for path in out.parent.iterdir())
        assert any(out.parent.iterdir()) != unnamed_files
        raise KeyboardInterrupt

    conversion = Conversion(open_checkpoint(str(pristine_qwen)), RECIPES["fp8"])
    with pytest.raises(KeyboardInterrupt):
        conversion.write(out, advance=interrupt)
    assert not any(out.parent.iterdir())
    conversion.write(out)
    assert all(path.name.startswith(out.name) for path in out.parent.iterdir())
    assert open_checkpoint(str(out)).proposal_rows


def test_a_killed_conversion_leaves_nothing(pristine_qwen, out):
    script = f"""
import os, pathlib
from capyflash.weights.ninfer.convert import Conversion
from capyflash.weights.open import open_checkpoint
from capyflash.weights.recipes import RECIPES, find_recipe
conversion = Conversion(open_checkpoint({str(pristine_qwen)!r}), RECIPES["fp8"])
conversion.write(pathlib.Path({str(out)!r}), advance=lambda _: os.kill(os.getpid(), 9))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert not any(out.parent.iterdir())


def test_no_file_is_ever_replaced(pristine_qwen, out, monkeypatch):
    monkeypatch.setattr(writer, "MAX_FILE_BYTES", 500_000)
    conversion = Conversion(open_checkpoint(str(pristine_qwen)), RECIPES["fp8"])
    for meanwhile in (lambda _: out.write_text("mine"), lambda _: pytest.fail("it started")):
        with pytest.raises(SettingsError, match=r"model\.ninfer exists"):
            conversion.write(out, advance=meanwhile)
        assert (list(out.parent.iterdir()), out.read_text()) == ([out], "mine")


def test_a_full_disk(pristine_qwen, out, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(SettingsError, match="No space left"):
        converted(pristine_qwen, "fp8", out)
    usage = shutil.disk_usage(out.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(SettingsError, match="the output takes"):
        converted(pristine_qwen, "fp8", out)
    assert not any(out.parent.iterdir())
