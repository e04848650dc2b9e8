"""The dimensions in `bench/shapes.py`, against the configs that the models' makers published."""

import json

import pytest

from bench.shapes import SHAPES, write_config
from capyflash.model.config import dflash_config, text_config
from capyflash.weights.architecture import Architecture
from capyflash.weights.huggingface.folder import Folder


def members(config, path=()):
    for key, value in config.items():
        if isinstance(value, dict):
            yield from members(value, (*path, key))
        else:
            yield (*path, key), value


def test_every_stated_value_is_the_published_one(fixtures):
    for name, config in SHAPES.items():
        published = json.loads((fixtures / "qwen" / name / "config.json").read_text())
        assert [m for m in members(config) if m not in list(members(published))] == [], name


@pytest.mark.parametrize("names", [list(SHAPES)[:2], list(SHAPES)[2:]])
def test_no_value_that_matters_is_left_out(fixtures, tmp_path, names):
    def parsed(model, drafter):
        configs = Folder(model).model_configs()
        drafting = Folder(drafter).drafter_configs()
        text = text_config(configs["text"])
        return Architecture.of(configs | drafting), text, dflash_config(*drafting.values(), text)

    published = parsed(*(fixtures / "qwen" / name for name in names))
    assert parsed(*(write_config(name, tmp_path) for name in names)) == published
