import shutil

import pytest
from safetensors.torch import load_file

from tests.tiny_models import TOKEN_COUNT, write_llama, write_qwen


@pytest.mark.parametrize("write", [write_qwen, write_llama])
def test_every_stored_weight_is_counted(command, tmp_path, write):
    facts = command("inspect", write(tmp_path), "--json")
    stored = load_file(tmp_path / "model.safetensors").values()
    components = facts["components"].values()
    assert sum(part["weights"] for part in components) == sum(t.numel() for t in stored)
    assert sum(part["bytes"] for part in components) == sum(t.nbytes for t in stored)
    assert facts["tokens"] == TOKEN_COUNT
    assert not any(trial["error"] for trial in facts["runs"].values())
    (alone,), pair = (facts["runs"][f"--tp {tp}"]["weight_bytes"] for tp in (1, 2))
    assert sum(pair) == pytest.approx(alone, rel=0.05)  # each pads its columns
    assert 1 < alone / facts["components"]["text"]["bytes"] < 1.3


def test_an_artifact_with_every_component(command, capy_ninfer):
    facts = command("inspect", capy_ninfer, "--json", "--parameters")
    assert facts["components"].keys() == {"text", "proposal", "mtp", "vision", "dflash2"}
    assert facts["components"]["text"]["formats"].keys() == {"bf16", "q4", "q5", "q8"}
    assert facts["parameters"]["text/layers/0/mlp/down"] == {"shape": [256, 512], "formats": ["q5"]}
    runs = [flags for flags, trial in facts["runs"].items() if not trial["error"]]
    assert runs == ["--tp 1", "--tp 2", "--spec mtp", "--spec dflash2", "--vision"]
    assert "6 linear_attention + 2 full_attention" in command("inspect", capy_ninfer)


def test_a_config_alone_shows_what_a_recipe_would_take(command, tmp_path):
    shutil.copy(write_qwen(tmp_path / "qwen") / "config.json", tmp_path)
    plain, packed = (
        command("inspect", tmp_path, "--json", "--quantize", recipe)["components"]["text"]
        for recipe in ("bf16", "nvfp4")
    )
    nvfp4 = packed["formats"]["nvfp4"]
    assert plain["weights"] == packed["weights"] > nvfp4["weights"] == nvfp4["bytes"] * 8 / 4.5


def test_what_cannot_run_says_why(command, tmp_path):
    path = tmp_path / "fork.ninfer"
    command("convert", write_qwen(tmp_path), "--recipe", "nvfp4", "--out", path)
    path.write_bytes(path.read_bytes().replace(b"q8_g32_fp16", b"gguf_iq2_xs"))
    facts = command("inspect", path, "--json")
    assert facts["runs"]["--tp 1"]["error"] is facts["components"]["text"]["error"] is None
    assert "gguf_iq2_xs" in facts["components"]["mtp"]["error"]
    assert "cannot run" in command("inspect", path).splitlines()[-1]


def test_bad_models(command, tmp_path):
    assert "required: MODEL" in command("inspect", fails=True)
    assert "no such file" in command("inspect", tmp_path / "absent", fails=True)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert "'gpt2'" in command("inspect", tmp_path, fails=True)
