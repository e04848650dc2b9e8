"""Assertions that hold for every kind of checkpoint."""

import random
from contextlib import contextmanager

import pytest
import torch

from capyflash.errors import ModelError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_same_bits(actual, expected):
    """Unlike `==`, this tells -0 from 0."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.view(torch.int32), expected.view(torch.int32))


def assert_blocks_match_the_whole(checkpoint, name, shape, device="cpu"):
    whole = checkpoint.tensor(name, shape)
    runs = checkpoint.formats(name, shape)
    assert [row for rows, _ in runs for row in rows] == list(range(shape[0]))
    draw = random.Random(name).randrange
    for run, format in runs:
        blocks = [(run, range(shape[1]))]
        for _ in range(3):
            top, left = draw(run.start, run.stop), draw(0, shape[1], 64 if format.group else 1)
            blocks.append(
                (range(top, draw(top, run.stop) + 1), range(left, draw(left, shape[1]) + 1))
            )
        for rows, columns in blocks:
            block = checkpoint.matrix(name, shape, rows, columns, torch.device(device))
            assert (block.format, block.codes.device.type) == (format, device)
            expected = whole[rows.start : rows.stop, columns.start : columns.stop]
            assert_same_bits(block.decode().cpu(), expected)


@contextmanager
def refused(cause):
    """Expects one line that gives this cause, then a cure."""
    with pytest.raises(ModelError, match=f"{cause}.*; ") as caught:
        yield
    assert "\n" not in str(caught.value)
