"""The JSON directory of an artifact: its records, and the rules that tie them together.

An *object* is a run of payload bytes, a *binding* says which object elements make up a parameter,
and a *use* says what may be done to that parameter's input.
"""

import json
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

TENSOR_ALIGNMENT = 256
INPUT_DIVISOR = "activation_input_divisor"
INPUT_COLUMNS = "input_columns"

Name = Annotated[str, Meta(pattern=r"\A[^\x00]+\Z")]
Offset = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Size = Annotated[int, Meta(gt=0, le=2**63 - 1)]


class DamagedError(ValueError):
    """The artifact breaks a rule of the format. The reader adds the file's name and the cure."""


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class File(Record, frozen=True):
    path: Name | None
    payload_bytes: Size


class TensorObject(Record, frozen=True, tag_field="kind", tag="tensor"):
    id: Name
    shape: Annotated[tuple[Size, ...], Meta(max_length=16)]
    format: Name
    layout: Name
    offset: Offset
    bytes: Size
    divisors: Size = 1


class ResourceObject(Record, frozen=True, tag_field="kind", tag="resource"):
    id: Name
    encoding: Literal["raw_bytes_v1"]
    offset: Offset
    bytes: Size


class Proposal(Record, frozen=True):
    domain: Literal["indexed", "full"]
    rows: Size | None = None


class Component(Record, frozen=True):
    config: dict[str, Any]
    target: Literal["text"] | None = None
    resources: dict[Name, Name] = {}
    proposal: Proposal | None = None


class Part(Record, frozen=True):
    object: Name
    range: tuple[Offset, Offset]


class Binding(Record, frozen=True):
    object: Name | None = None
    parts: Annotated[list[Part], Meta(min_length=1)] | None = None


class Use(Record, frozen=True):
    parameter: Name
    input: Name
    activation_policy: Literal["A16Only", "AllowA8", "AllowA4"] | UnsetType = UNSET
    auxiliaries: dict[Name, Binding] = {}


class Directory(Record, frozen=True):
    components: dict[Name, Component]
    objects: list[TensorObject | ResourceObject]
    bindings: dict[Name, Binding]
    uses: list[Use]
    files: Annotated[list[File], Meta(min_length=1)]
    metadata: dict[str, Any] = {}
    provenance: Any = None

    def tensors(self) -> dict[str, TensorObject]:
        return {item.id: item for item in self.objects if isinstance(item, TensorObject)}

    def resources(self) -> dict[str, ResourceObject]:
        return {item.id: item for item in self.objects if isinstance(item, ResourceObject)}


def parse_directory(text: bytes) -> Directory:
    """A directory in which every reference resolves and every object lies in the payload."""
    try:
        # msgspec's own decoder would let duplicate keys through.
        document = json.loads(
            text.decode(), object_pairs_hook=_members, parse_float=_finite, parse_constant=_finite
        )
        msgspec.json.encode(document)  # refuses half of a surrogate pair
        directory = msgspec.convert(document, Directory)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise DamagedError(f"its directory is not valid: {error}") from None
    _check_files(directory.files)
    _check_objects(directory)
    _check_components(directory)
    _check_bindings(directory)
    return directory


def require(condition: object, fault: str) -> None:
    if not condition:
        raise DamagedError(fault)


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        _require_distinct("key", (key for key, _ in pairs))
    return members


def _finite(text: str) -> float:
    require(math.isfinite(float(text)), f"{text} is not a finite number")
    return float(text)


def _require_distinct(what: str, items: Iterable[Hashable]) -> None:
    for item, count in Counter(items).most_common(1):
        require(count == 1, f"{what} {item!r} appears twice")


def _check_files(files: list[File]) -> None:
    entry, *parts = files
    require(entry.path is None, "the first of its files must have no path")
    for part in parts:
        bare = part.path not in (None, ".", "..") and not {"/", "\\"} & set(part.path or "")
        require(bare, f"part {part.path!r} is not a bare file name")
    _require_distinct("part", (part.path for part in parts))


def _check_objects(directory: Directory) -> None:
    _require_distinct("object", (item.id for item in directory.objects))
    payload_bytes = sum(file.payload_bytes for file in directory.files)
    end = 0
    for item in directory.objects:
        require(item.offset >= end, f"object {item.id!r} overlaps or precedes the one before it")
        end = item.offset + item.bytes
        require(end <= payload_bytes, f"object {item.id!r} ends outside the payload")
        if isinstance(item, TensorObject):
            require(item.offset % TENSOR_ALIGNMENT == 0, f"object {item.id!r} is not aligned")


def _check_components(directory: Directory) -> None:
    require("text" in directory.components, "it has no text component")
    require(isinstance(directory.metadata.get("name", ""), str), "its name is not a string")
    resources = directory.resources()
    for name, component in directory.components.items():
        target = None if name == "text" else "text"
        require(component.target == target, f"component {name!r} has the wrong target")
        if proposal := component.proposal:
            require(name == "text", f"component {name!r} cannot have a proposal head")
            indexed = proposal.domain == "indexed"
            require(indexed == bool(proposal.rows), "its proposal head has the wrong row count")
        for role, resource in component.resources.items():
            require(resource in resources, f"{role!r} refers to no resource")


def _check_bindings(directory: Directory) -> None:
    _require_distinct("use", ((use.parameter, use.input) for use in directory.uses))
    tensors = directory.tensors()
    for name, binding in directory.bindings.items():
        _check_binding(name, binding, tensors)
    for use in directory.uses:
        require(use.parameter in directory.bindings, f"{use.parameter!r} is used but not bound")
        for role, binding in use.auxiliaries.items():
            _check_binding(role, binding, tensors)


def _check_binding(name: str, binding: Binding, tensors: dict[str, TensorObject]) -> None:
    if binding.parts is None:
        require(binding.object in tensors, f"{name!r} is bound to no tensor")
        return
    require(binding.object is None, f"{name!r} is bound to both an object and parts")
    for part in binding.parts:
        require(part.object in tensors, f"a part of {name!r} is bound to no tensor")
        begin, end = part.range
        inside = begin < end <= math.prod(tensors[part.object].shape)
        require(inside, f"a part of {name!r} lies outside its object")
