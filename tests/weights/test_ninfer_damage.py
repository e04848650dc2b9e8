import contextlib
import copy
import functools
import operator
import os
import random
import resource
import struct
from pathlib import Path

import pytest
import torch

from capyflash.errors import ModelError
from capyflash.weights.open import open_checkpoint
from tests.weights.artifacts import HEAD_ORDER, add_blocks
from tests.weights.checks import assert_same_bits, refused

PART = "sampler.ninfer.part-0001"
REMOVED = object()


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def replace(document, path, value):
    parent = functools.reduce(operator.getitem, path[:-1], document)
    if value is REMOVED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value


def read_everything(path, values):
    checkpoint = open_checkpoint(path)
    checkpoint.resource("note.txt")
    for name, expected in values.items():
        shape = tuple(expected.shape)
        checkpoint.tensor(name, shape)
        if len(shape) == 2 and name != "ragged":
            for rows, _ in checkpoint.formats(name, shape):
                checkpoint.matrix(name, shape, rows, range(shape[1]), torch.device("cpu")).decode()


def test_half_a_surrogate_pair_in_a_config_is_damage(artifact, tmp_path):
    artifact.directory["components"]["text"]["config"]["model_type"] = "\ud800"
    with refused("its directory is not valid"):
        open_checkpoint(artifact.write(tmp_path))


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b"GGUF\3\0\0\0", "is not a .ninfer file"),
        (b"NINFER\0\1", "version 1"),
        (b"NINFER\0\2", "version 2(?=.*capyflash upgrade)"),
        (b"NINPRT\0\3", "is a part of an artifact"),
        (b"NINFER\0\3" + struct.pack("<Q", 0), "claims 0 bytes"),
        (b"NINFER\0\3" + struct.pack("<Q", 2**63), "claims 9223372036854775808 bytes"),
    ],
)
def test_foreign_headers(artifact, tmp_path, header, cause):
    path = artifact.write(tmp_path)
    overwrite(path, 0, header)
    with refused(cause):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("sampler.ninfer", 0, "is not a .ninfer file"),
        ("sampler.ninfer", 20, "truncated"),
        ("sampler.ninfer", 500, "truncated"),
        ("sampler.ninfer", 5000, "'sampler.ninfer' is truncated: 5000 bytes, not 5096"),
        ("sampler.ninfer", 5097, "too long"),
        (PART, 5000, f"'{PART}' is truncated"),
    ],
)
def test_files_of_the_wrong_length(artifact, tmp_path, name, size, cause):
    path = artifact.split(1000).write(tmp_path)
    os.truncate(tmp_path / name, size)
    with refused(cause):
        open_checkpoint(path)


def test_a_file_that_shrinks_or_vanishes_after_opening(artifact, tmp_path):
    path = artifact.write(tmp_path)
    checkpoint = open_checkpoint(path)
    os.truncate(path, 5000)
    with refused("truncated while in use"):
        checkpoint.tensor("q4", (5, 200))
    os.remove(path)
    with refused("No such file"):
        checkpoint.tensor("q4", (5, 200))


def test_a_missing_part(artifact, tmp_path):
    path = artifact.split(1000).write(tmp_path)
    (tmp_path / PART).unlink()
    with refused(f"lacks its part '{PART}'"):
        open_checkpoint(path)


@pytest.mark.parametrize("offset", [0, 8, 16], ids=["magic", "index", "id"])
def test_a_part_of_another_artifact(artifact, tmp_path, offset):
    path = artifact.split(1000).write(tmp_path)
    overwrite(tmp_path / PART, offset, b"\x09")
    with refused("is not part 1 of this artifact"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        ('0.5, "eps": 1', "key 'eps' appears twice"),
        ("NaN", "not a finite number"),
        ("1e999", "not a finite number"),
        ("[" * 100_000, "not valid"),
    ],
    ids=["duplicate", "nan", "overflow", "nesting"],
)
def test_json_that_lenient_parsers_accept(artifact, tmp_path, new, cause):
    with refused(cause):
        open_checkpoint(artifact.write(tmp_path, lambda text: text.replace("0.5", new)))


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (("extra",), 1, "unknown field `extra`"),
        (("files", 0, "path"), "a", "must have no path"),
        (("files", 1, "path"), "../secret", "not a bare file name"),
        (("files", 1, "path"), "..", "not a bare file name"),
        (("files", 1, "path"), "a\0b", "not valid"),
        (("files", 1, "path"), "sampler.ninfer", "is not part 1"),
        (("files", 2, "path"), PART, "appears twice"),
        (("objects", 2, "id"), "bf16", "object 'bf16' appears twice"),
        (("objects", 2, "offset"), 256, "overlaps"),
        (("objects", 1, "offset"), 260, "not aligned"),
        (("objects", -1, "bytes"), 2**40, "outside the payload"),
        (("objects", 1, "bytes"), 1198, "bf16 has 1198 bytes, not 1200"),
        (("objects", 1, "shape"), [200, 3], r"bf16 has shape \[200, 3\], not \[3, 200\]"),
        (("objects", 1, "shape"), [1] * 17, "not valid"),
        (("objects", -1, "divisors"), 3, "shape that NVFP4 cannot hold"),
        (("components", "text"), REMOVED, "no text component"),
        (("components", "mtp"), {"config": {}}, "wrong target"),
        (("components", "text", "proposal"), {"domain": "indexed"}, "wrong row count"),
        (("components", "text", "resources", "note.txt"), "q4", "refers to no resource"),
        (("bindings", "q4"), REMOVED, "has no tensor q4"),
        (("bindings", "q4", "object"), "note", "bound to no tensor"),
        (("bindings", "fused", "object"), "q4", "both an object and parts"),
        (("bindings", "fused", "parts", 0, "range"), [0, 2**20], "outside its object"),
        (("bindings", "fused", "parts", 0, "range"), [0, 128], "fused has 128 elements"),
        (("bindings", "fused", "parts", 0, "range"), [1, 12801], "not stored as whole rows"),
        (("uses",), [{"parameter": "q4", "input": "x"}] * 2, "appears twice"),
        (("uses", 0, "parameter"), "nothing", "used but not bound"),
        (("uses", 0, "activation_policy"), "AllowA2", "AllowA2"),
        (("uses", 0, "auxiliaries"), REMOVED, "input divisor of nvfp4 is missing"),
        (("uses", 0, "auxiliaries", "activation_input_divisor", "object"), "q4", "not one number"),
    ],
)
def test_directories_that_break_a_rule(artifact, tmp_path, path, value, cause):
    replace(artifact.split(1000, 2000).directory, path, value)
    with refused(cause):
        read_everything(artifact.write(tmp_path), artifact.values)


@pytest.mark.parametrize(
    ("name", "offset", "data", "cause"),
    [
        ("fp8", 0, b"\xff", "invalid code"),
        ("fp8", 1024, b"\x80\xbf", "invalid scale"),
        ("q4", 768, b"\x00\x7c", "invalid scale"),
        ("nvfp4", 16384, b"\x7f", "invalid scale"),
        ("nvfp4", 18432, bytes(4), "invalid divisor"),
        ("scalar", 0, struct.pack("<f", -1), "not a positive fp32 number"),
    ],
)
def test_numbers_that_the_format_forbids(artifact, tmp_path, name, offset, data, cause):
    offset += artifact.object(name)["offset"]
    artifact.payload[offset : offset + len(data)] = data
    with refused(cause):
        read_everything(artifact.write(tmp_path), artifact.values)


@pytest.mark.parametrize("extension", ["q2_g64_fp16", "gguf_blocks_v1", "hadamard_signs"])
def test_extensions_are_refused_by_name_and_only_when_needed(artifact, tmp_path, extension):
    if extension == "hadamard_signs":
        use = {"parameter": "q4", "input": "x", "auxiliaries": {extension: {"object": "bf16"}}}
        artifact.directory["uses"].append(use)
    else:
        artifact.object("q4")["layout" if extension.endswith("v1") else "format"] = extension
    checkpoint = open_checkpoint(artifact.write(tmp_path))
    assert_same_bits(checkpoint.tensor("q8", (5, 200)), artifact.values["q8"])
    with refused(f"q4 .*'{extension}'"):
        checkpoint.formats("q4", (5, 200))


def paths_in(node, prefix=()):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield (*prefix, key)
        yield from paths_in(node[key], (*prefix, key))


def mutate_directory(artifact, folder, rng):
    directory = artifact.directory
    path, donor = rng.choices(list(paths_in(directory)), k=2)
    old = functools.reduce(operator.getitem, path, directory)
    values = [REMOVED, None, True, -1, 0, 1.5, 2**40, 2**64, "", "a\nb", "\ud800", "a" * 300, []]
    values += [{}, copy.deepcopy(functools.reduce(operator.getitem, donor, directory))]
    if isinstance(old, int) and rng.random() < 0.7:
        values = [old - 1, old + 1, old + 256, old * 2, old // 2, old << 32]
    replace(directory, path, rng.choice(values))
    return artifact.write(folder)


def mutate_bytes(artifact, folder, rng):
    entry = artifact.write(folder)
    path = rng.choice([Path(entry), folder / PART])
    for _ in range(rng.choice([1, 1, 20])):
        reach = rng.choice([32, path.stat().st_size])
        overwrite(path, rng.randrange(reach), rng.randbytes(1))
    return entry


@contextlib.contextmanager
def address_space_headroom(size):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("mutate", [mutate_directory, mutate_bytes])
def test_mutants_load_or_give_one_line(artifact, tmp_path, mutate):
    add_blocks(artifact, "gdn/output", "iq2_xs", (2, 768), HEAD_ORDER)
    read_everything(artifact.split(1000).write(tmp_path), artifact.values)  # starts torch's threads
    mutants, refusals = 600, 0
    with address_space_headroom(256 << 20):
        for seed in range(mutants):
            path = mutate(copy.deepcopy(artifact), tmp_path, random.Random(seed))
            try:
                read_everything(path, artifact.values)
            except ModelError as error:
                assert "; " in str(error) and "\n" not in str(error), seed
                refusals += 1
    assert mutants / 2 < refusals < mutants
