"""The dimensions in `bench/shapes.py`, against the configs that the models' makers published."""

import json

from bench.shapes import SHAPES, write_config
from capyflash.weights.architecture import Architecture
from capyflash.weights.huggingface.folder import Folder


def members(config, path=()):
    for key, value in config.items():
        if isinstance(value, dict):
            yield from members(value, (*path, key))
        else:
            yield (*path, key), value


def test_every_stated_value_is_the_published_one(third_party):
    for name, config in SHAPES.items():
        published = json.loads((third_party / "qwen" / name / "config.json").read_text())
        assert [m for m in members(config) if m not in list(members(published))] == [], name


def test_no_value_that_matters_is_left_out(third_party, tmp_path):
    def parsed(parent, model, drafter=None):
        configs = Folder(parent / model).model_configs()
        drafters = Folder(parent / drafter).drafter_configs() if drafter else {}
        return Architecture.of(configs | drafters)

    names = [write_config(name, tmp_path).name for name in SHAPES]
    for pair in (names[:2], names[2:4], names[4:]):
        assert parsed(tmp_path, *pair) == parsed(third_party / "qwen", *pair)
