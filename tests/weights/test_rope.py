"""Each way of spelling the rotary embedding means what it does to `transformers`."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

from capyflash.model.config import text_config
from capyflash.model.rotary import rotary_frequencies, rotary_scale
from capyflash.weights.open import open_checkpoint
from tests.weights.checks import refused
from tests.weights.test_convert import converted
from tests.weights.test_huggingface import edit_config

THETA = {"rope_theta": 1e7}
YARN = {"factor": 4.0, "original_max_position_embeddings": 1024}
SPELLINGS = {
    "share-outside": {"rope_parameters": THETA, "partial_rotary_factor": 0.5},
    "share-absent": {"rope_parameters": THETA},
    "share-null": {"rope_parameters": THETA, "partial_rotary_factor": None},
    "yarn-trained-outside": {
        "rope_parameters": THETA | YARN | {"rope_type": "yarn"},
        "original_max_position_embeddings": 64,
    },
    "version-4": {"rope_parameters": None, "rope_scaling": None, **THETA},
    "yarn-as-type": {"rope_parameters": THETA | YARN | {"type": "yarn"}},
    "yarn-beside": {"rope_scaling": THETA | YARN | {"rope_type": "yarn"}},
    "yarn-of-the-whole-context": {"rope_parameters": THETA | {"rope_type": "yarn", "factor": 2.0}},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_folder_and_its_conversion_rotate_as_transformers_does(qwen, tmp_path, spelling):
    edit_config(qwen, **SPELLINGS[spelling])
    theirs = Qwen3_5TextRotaryEmbedding(AutoConfig.from_pretrained(qwen))
    checkpoints = [open_checkpoint(str(qwen))]
    if "yarn" in spelling:
        with refused("cannot hold the rope_parameters"):
            converted(qwen, "fp8", tmp_path / "a.ninfer")
    else:
        checkpoints.append(converted(qwen, "fp8", tmp_path / "a.ninfer"))
    for checkpoint in checkpoints:
        ours = text_config(checkpoint.configs["text"])
        torch.testing.assert_close(rotary_frequencies(ours), theirs.inv_freq, rtol=1e-5, atol=0)
        assert rotary_scale(ours) == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"type": "linear", "factor": 2.0}, "'linear'"),
        ({"rope_type": "yarn", "factor": None}, "'yarn' no factor"),
        ({"rope_type": "yarn", "truncate": False, **YARN}, "YaRN with truncation"),
    ],
)
def test_other_scalings_are_refused(qwen, members, cause):
    edit_config(qwen, rope_scaling=members)
    with refused(cause):
        text_config(open_checkpoint(str(qwen)).configs["text"])
