"""A version 2 file into version 3: the same payload under a new directory.

version 2:  magic | JSON bytes | JSON, zeros up to a page | payload

Its JSON names the model and lists the objects. What an object holds follows from its name.
"""

import math
import re
import struct
from collections.abc import Callable
from pathlib import Path

import msgspec

from capyflash.errors import ModelError
from capyflash.formats.matrix import Format
from capyflash.weights.architecture import Architecture
from capyflash.weights.ninfer.components import describe_components
from capyflash.weights.ninfer.container import (
    ENTRY_MAGIC,
    MAX_DIRECTORY_BYTES,
    PAGE,
    naming_the_file,
    round_up,
)
from capyflash.weights.ninfer.directory import (
    INPUT_DIVISOR,
    Binding,
    DamagedError,
    Directory,
    Name,
    Offset,
    Part,
    ResourceObject,
    Size,
    TensorObject,
    Use,
    parse_directory,
    require,
)
from capyflash.weights.ninfer.layouts import LAYOUTS, STORED_NAMES
from capyflash.weights.ninfer.published import PUBLISHED
from capyflash.weights.ninfer.writer import lay_out, write_artifact
from capyflash.weights.parameters import Parameter, list_parameters

_HEADER = struct.Struct("<8sQ")
_MAGIC = b"NINFER\0\2"
_COPY_BYTES = 16 << 20

_FORMATS = {
    "BF16": "bf16",
    "FP32": "fp32",
    "I32": "int32",
    "Q4G64_F16S": "q4_g64_fp16",
    "Q5G64_F16S": "q5_g64_fp16",
    "Q6G64_F16S": "q6_g64_fp16",
    "W8G32_F16S": "q8_g32_fp16",
    "NVFP4": "nvfp4",
    "FP8_E4M3FN_ROW_BF16S": "fp8_e4m3fn_row_bf16",
}
_RENAMED = {
    "^text/draft_head_token_ids$": "proposal/token_ids",
    "^text/draft_head$": "proposal/head",
    "^mtp/layer/": "mtp/layers/0/",
    r"/(norm[12]?)/(weight|bias)$": r"/\1_\2",
}
_FUSED = {  # an object's last name, and those of its parameters in row order
    "query_key": "query key",
    "gate_value": "gate value",
    "value_z": "value z",
    "query_key_gate_value": "query key gate value",
    "query_key_value_z": "query key value z",
    "query_key_value": "query key value",
    "qkv": "query key value",
    "qkv_bias": "query_bias key_bias value_bias",
    "a_b_projection": "a_projection b_projection",
    "gate_up": "gate up",
    "router_shared_gate": "router shared_score",
    "shared_gate_up": "shared/gate shared/up",
    "shared_down": "shared/down",
}
_BANKS = {"routed_gate_up": ("gate", "up"), "routed_down": ("down",)}
_OPERATIONS = {  # what a parameter's input divisor is named after; the first match wins
    "mlp/(gate|up)": "gate_up_projection",
    "mlp/down": "down_projection",
    ".*/output": "output_projection",
    ".*": "input_projection",
}
_DIVISOR_SUFFIX = "/input_scale_divisor"


class _Identity(msgspec.Struct):
    model_id: Name
    weights_id: Name


class _OldTensor(msgspec.Struct, tag_field="kind", tag="tensor"):
    name: Name
    shape: tuple[Size, ...]
    format: str
    layout: str
    offset: Offset
    bytes: Size


class _OldResource(msgspec.Struct, tag_field="kind", tag="resource"):
    name: Name
    encoding: str
    offset: Offset
    bytes: Size


class _OldDirectory(msgspec.Struct, forbid_unknown_fields=True):
    identity: _Identity
    objects: list[_OldTensor | _OldResource]


class Upgrade:
    """Making one reads and checks the old directory."""

    def __init__(self, path: Path):
        self._path = path
        with naming_the_file(path):
            old, self._payload_start = _read_old_directory(path)
            # Reading the new directory back applies every rule of the format.
            self.directory = parse_directory(lay_out(path, _translate(path, old))[0])
            self.payload_bytes = sum(file.payload_bytes for file in self.directory.files)
            whole = self._payload_start + self.payload_bytes <= path.stat().st_size
            require(whole, "it is truncated")

    def write(self, path: Path, advance: Callable[[int], None] = lambda _: None) -> None:
        with write_artifact(path, self.directory) as write:
            for offset in range(0, self.payload_bytes, _COPY_BYTES):
                data = self._read(offset, min(_COPY_BYTES, self.payload_bytes - offset))
                write(offset, data)
                advance(len(data))

    def _read(self, offset: int, size: int) -> bytes:
        with naming_the_file(self._path), self._path.open("rb") as file:
            file.seek(self._payload_start + offset)
            data = file.read(size)
            require(len(data) == size, "it was truncated while in use")
        return data


def _read_old_directory(path: Path) -> tuple[_OldDirectory, int]:
    """With where the payload starts."""
    with path.open("rb") as file:
        magic, json_bytes = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
        if magic == ENTRY_MAGIC:
            raise ModelError(f"{path} is of version 3 already; use it as it is")
        if magic != _MAGIC:
            raise ModelError(f"{path} is not a version 2 .ninfer file; download a version 3 one")
        require(0 < json_bytes <= MAX_DIRECTORY_BYTES, f"its directory claims {json_bytes} bytes")
        try:
            old = msgspec.json.decode(file.read(json_bytes), type=_OldDirectory)
        except (msgspec.DecodeError, RecursionError) as error:
            raise DamagedError(f"its directory is not valid: {error}") from None
    size = path.stat().st_size
    require(all(item.offset + item.bytes <= size for item in old.objects), "it is truncated")
    return old, round_up(_HEADER.size + json_bytes, PAGE)


def _translate(path: Path, old: _OldDirectory) -> Directory:
    model_id = old.identity.model_id
    if model_id not in PUBLISHED:
        raise ModelError(
            f"{path} holds {model_id!r}, whose dimensions a version 2 file does not say (only "
            f"those of {', '.join(PUBLISHED)} are known); convert it again from its source"
        )
    objects = [_translate_object(item) for item in old.objects]
    tensors = {_new_name(item.id): item for item in objects if isinstance(item, TensorObject)}
    resources = {
        item.id.removeprefix("frontend/"): item.id
        for item in objects
        if isinstance(item, ResourceObject)
    }
    present = {"text", *(name.partition("/")[0] for name in tensors)}
    configs = {name: config for name, config in PUBLISHED[model_id].items() if name in present}
    proposal = tensors.get("proposal/token_ids")
    proposal_rows = math.prod(proposal.shape) if proposal else None
    model = Architecture.of(configs)
    parameters = {p.name: p for p in list_parameters(model, proposal_rows)}
    bindings = _bind(tensors, parameters, model.text.num_experts)
    formats = {item.id: item.format for item in tensors.values()}
    uses = []
    for name, binding in bindings.items():
        holder = binding.parts[0].object if binding.parts else str(binding.object)
        uses += _uses(parameters[name], formats[holder], tensors)
    return Directory(
        components=describe_components(configs, proposal_rows, resources),
        objects=objects,
        bindings=bindings,
        uses=uses,
        files=[],
        metadata={"name": model_id},
        provenance={"upgraded_from": {"version": 2, **msgspec.structs.asdict(old.identity)}},
    )


def _translate_object(old: _OldTensor | _OldResource) -> TensorObject | ResourceObject:
    if isinstance(old, _OldResource):
        require(old.encoding == "raw-bytes-v1", f"{old.name!r} has encoding {old.encoding!r}")
        return ResourceObject(old.name, "raw_bytes_v1", old.offset, old.bytes)
    format = _FORMATS.get(old.format, "")
    layout = old.layout.replace("blockscale", "block_scale").replace("-", "_")
    known = (format, layout) in LAYOUTS
    require(known, f"{old.name!r} has the unknown format {old.format!r} in layout {old.layout!r}")
    tensor = TensorObject(old.name, old.shape, format, layout, old.offset, old.bytes)
    require(LAYOUTS[format, layout](tensor).size == old.bytes, f"{old.name!r} has the wrong size")
    return tensor


def _new_name(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def _members(name: str, experts: int) -> list[str]:
    """The parameters that an object holds, in row order."""
    prefix, _, last = name.rpartition("/")
    if last in _BANKS:
        return [f"{prefix}/experts/{e}/{role}" for e in range(experts) for role in _BANKS[last]]
    return [f"{prefix}/{role}" for role in _FUSED.get(last, last).split(" ")]


def _bind(
    tensors: dict[str, TensorObject], parameters: dict[str, Parameter], experts: int
) -> dict[str, Binding]:
    bindings: dict[str, Binding] = {}
    for name, tensor in tensors.items():
        if name.endswith(_DIVISOR_SUFFIX):
            continue
        members = _members(name, experts)
        unbound = members and all(m in parameters and m not in bindings for m in members)
        require(unbound, f"object {tensor.id!r} is no part of this model")
        shapes = [parameters[member].shape for member in members]
        expected = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        fault = f"object {tensor.id!r} has shape {list(tensor.shape)}, not {list(expected)}"
        require(tensor.shape == expected, fault)
        begin = 0
        for member, shape in zip(members, shapes, strict=True):
            part = Part(tensor.id, (begin, begin + math.prod(shape)))
            bindings[member] = Binding(tensor.id) if len(members) == 1 else Binding(parts=[part])
            begin = part.range[1]
    for name, parameter in parameters.items():
        holder = name if name in bindings else parameter.twin or name
        require(holder in bindings, f"no object holds {name}")
        bindings[name] = bindings[holder]
    return bindings


def _uses(parameter: Parameter, format: str, tensors: dict[str, TensorObject]) -> list[Use]:
    name, inputs = parameter.name, parameter.inputs
    if format == STORED_NAMES[Format.FP8]:
        return [Use(name, input, "AllowA8") for input in inputs]
    if format == STORED_NAMES[Format.NVFP4]:
        role = "/".join(name.split("/")[-2:])
        operation = next(op for pattern, op in _OPERATIONS.items() if re.fullmatch(pattern, role))
        if divisor := tensors.get(f"{name.rpartition('/')[0]}/{operation}{_DIVISOR_SUFFIX}"):
            auxiliaries = {INPUT_DIVISOR: Binding(divisor.id)}
            return [Use(name, input, "AllowA4", auxiliaries) for input in inputs]
    return [Use(name, input, "A16Only") for input in inputs]
