"""What the names of GGUF files say: their shards, their quantisation and their role."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

SUFFIX = ".gguf"
VISION, MTP = "mmproj", "mtp-"
"""What the name of each kind of companion contains."""

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_DRAFTERS = ("dflash-", "dspark-", "eagle3-")
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")


def stem_of(name: str) -> str:
    return shard[1] if (shard := _SHARD.fullmatch(name)) else name.removesuffix(SUFFIX)


def shard_names(name: str) -> list[str]:
    """All the files of the model that `name` is a part of, in order."""
    if not (shard := _SHARD.fullmatch(name)) or not (count := int(shard[3])):
        return [name]
    return [f"{shard[1]}-{number:05}-of-{count:05}{SUFFIX}" for number in range(1, count + 1)]


def has_role(name: str, role: str) -> bool:
    """A model may be called Qwen-MTP-Q4_0, so only the lower-case `mtp-` marks a companion."""
    base = PurePosixPath(name).name
    return base.endswith(SUFFIX) and role in (base.lower() if role == VISION else base)


def model_names(files: Iterable[str]) -> list[str]:
    """The files that a user could name as a model, or else those of drafters. First shards only."""
    first_shards = [
        name
        for name in sorted(files)
        if name.endswith(SUFFIX)
        and name == shard_names(name)[0]
        and not any(has_role(name, role) for role in (VISION, "imatrix"))
    ]
    # Where every name has such a mark, it is a part of the model's own name.
    models = [n for n in first_shards if not any(has_role(n, role) for role in (MTP, *_DRAFTERS))]
    return models or first_shards


def choose(files: Iterable[str], tag: str) -> str | None:
    """The file that a tag such as `Q4_K_M` means, as in llama.cpp. An empty tag is the default.

    The shortest name wins, so `Q4_K_M` means `UD-Q4_K_M` only where there is no plain one.
    """
    names = model_names(files := list(files))
    if tag.endswith(SUFFIX) and tag in files:
        return tag
    for candidate in [tag] if tag else _DEFAULT_TAGS:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(candidate)}(?:[.-]|$)", re.IGNORECASE)
        if matches := [name for name in names if word.search(name)]:
            return min(matches, key=lambda name: len(stem_of(PurePosixPath(name).name)))
    return names[0] if names and not tag else None


def companion_names(files: Iterable[str], model: str, role: str) -> list[str]:
    """Those in the model's folder, or else in the one above it, with the best precision first.

    16 bits come before 32, which would be rounded to 16 on a GPU anyway.
    """
    if any(has_role(model, mark) for mark in (role, *_DRAFTERS)):
        return []
    folder = PurePosixPath(model).parent
    named = [name for name in sorted(files) if has_role(name, role)]
    for place in (folder, folder.parent):
        if found := [name for name in named if PurePosixPath(name).parent == place]:
            return sorted(found, key=lambda name: "f16" not in name.lower())
    return []


def files_to_fetch(files: Collection[str], model: str) -> list[str]:
    """The model's shards, and then one companion of each kind that there is."""
    companions = [companion_names(files, model, role)[:1] for role in (VISION, MTP)]
    return [*shard_names(model), *(name for names in companions for name in names)]
