import pytest
import torch

from capyflash.errors import SettingsError
from capyflash.formats.matrix import Format
from capyflash.weights.open import open_checkpoint
from capyflash.weights.recipes import RECIPES
from tests.tiny_models import write_llama, write_qwen
from tests.weights.checks import DEVICES, assert_blocks_match_the_whole, assert_same_bits
from tests.weights.parameters import parameter_shapes

ONE_OF_EACH_FORMAT = [
    ("bf16", "text/layers/0/mlp/up", Format.DENSE),
    ("fp8", "text/layers/0/mlp/up", Format.FP8),
    ("nvfp4", "text/layers/0/mlp/up", Format.NVFP4),
    ("groupwise-int", "text/layers/0/mlp/up", Format.Q4),
    ("groupwise-int", "text/layers/0/mlp/down", Format.Q5),
    ("groupwise-int", "text/output_head", Format.Q8),
]


@pytest.fixture
def config_only(pristine_qwen, tmp_path):
    (tmp_path / "config.json").write_bytes((pristine_qwen / "config.json").read_bytes())
    return str(tmp_path)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("recipe", "name", "format"), ONE_OF_EACH_FORMAT)
def test_values_depend_on_neither_slice_nor_device(config_only, recipe, name, format, device):
    checkpoint = open_checkpoint(config_only, random_weights=recipe)
    assert checkpoint.formats(name, (300, 448)) == [(range(300), format)]
    assert_blocks_match_the_whole(checkpoint, name, (300, 448), device)


@pytest.mark.parametrize(("recipe", "name"), [case[:2] for case in ONE_OF_EACH_FORMAT])
def test_projections_keep_the_size_of_any_input(config_only, recipe, name):
    weights = open_checkpoint(config_only, random_weights=recipe).tensor(name, (256, 1024))
    assert weights.std() * 1024**0.5 == pytest.approx(1, abs=0.05)
    # Independent entries give singular values of 1 +- sqrt(256 / 1024); bias or repeats would not.
    gains = torch.linalg.svdvals(weights)
    assert 0.45 < gains.min() < gains.max() < 1.55


def test_parameters_differ_by_name_unless_tied(config_only, tmp_path):
    def head_and_embedding(path):
        checkpoint = open_checkpoint(str(path), random_weights="nvfp4")
        return [
            checkpoint.tensor(f"text/{n}", (384, 128)) for n in ("output_head", "token_embedding")
        ]

    head, embedding = head_and_embedding(config_only)
    assert torch.cosine_similarity(head.flatten(), embedding.flatten(), dim=0).abs() < 0.03
    assert_same_bits(*head_and_embedding(write_qwen(tmp_path / "tied", tied=True)))


def test_norms_have_a_gain_of_one(config_only, tmp_path):
    qwen = open_checkpoint(config_only, random_weights="bf16")
    llama = open_checkpoint(str(write_llama(tmp_path / "llama")), random_weights="bf16")
    for gain in (
        1 + qwen.tensor("text/final_norm", (128,)),
        1 + qwen.tensor("mtp/layers/0/attention/key_norm", (128,)),
        qwen.tensor("text/layers/0/gdn/norm", (128,)),
        llama.tensor("text/layers/0/input_norm", (128,)),
    ):
        assert (gain - 1).abs().max() < 0.1


def test_a_config_alone_gives_mtp_and_a_proposal_head(config_only):
    checkpoint = open_checkpoint(config_only, random_weights="nvfp4")
    assert (list(checkpoint.configs), checkpoint.proposal_rows) == (["text", "mtp"], 192)
    assert checkpoint.resource("tokenizer.json") is None
    ids = checkpoint.tensor("proposal/token_ids", (192,))
    assert ids.dtype == torch.int32
    assert sorted(ids.tolist()) == list(range(192)) != ids.tolist()


@pytest.mark.parametrize(
    ("recipe", "artifact"),
    [("groupwise-int", "capy-tiny/capy-tiny.ninfer"), ("nvfp4", "ninfer/dense-nvfp4.ninfer")],
)
def test_recipes_choose_the_formats_of_converted_files(third_party, recipe, artifact):
    stored = open_checkpoint(str(third_party / artifact))
    made_up = open_checkpoint(str(third_party / artifact), random_weights=recipe)
    shapes = parameter_shapes(stored.configs)
    shapes["proposal/head"] = (stored.proposal_rows, stored.configs["text"]["hidden_size"])
    for name, shape in shapes.items():
        if len(shape) == 2:
            assert made_up.formats(name, shape) == stored.formats(name, shape), name


def test_the_mixed_recipe_has_nvfp4_in_the_first_56_mlps():
    format_of = RECIPES["nvfp4-fp8"].format_of
    formats = [format_of(f"text/layers/{layer}/mlp/down") for layer in range(64)]
    assert formats == [Format.NVFP4] * 56 + [Format.FP8] * 8
    assert format_of("text/layers/0/gdn/z") is Format.FP8
    assert format_of("text/layers/0/gdn/a_projection") is Format.DENSE


def test_an_unknown_recipe_lists_the_known(config_only):
    with pytest.raises(SettingsError, match=r"'int3'; choose from bf16, .*groupwise-int"):
        open_checkpoint(config_only, random_weights="int3")
