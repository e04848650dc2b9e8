"""Which objects a converted model gets, and what goes into each. Reads next to no weights."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec

from capyflash.errors import ModelError, SettingsError
from capyflash.formats.matrix import GGUF_FORMATS, Format
from capyflash.weights.architecture import Architecture
from capyflash.weights.checkpoint import CPU, Checkpoint
from capyflash.weights.ninfer.components import RESOURCE_ROLES, describe_components
from capyflash.weights.ninfer.container import round_up
from capyflash.weights.ninfer.directory import (
    INPUT_COLUMNS,
    INPUT_DIVISOR,
    TENSOR_ALIGNMENT,
    Binding,
    Directory,
    Part,
    ResourceObject,
    TensorObject,
    Use,
)
from capyflash.weights.ninfer.layouts import LAYOUTS, STORED_NAMES, BlockScale
from capyflash.weights.parameters import Parameter, list_parameters
from capyflash.weights.quantised import format_under
from capyflash.weights.recipes import Recipe, is_quantisable
from capyflash.weights.side_files import end_token_ids, read_template
from capyflash.weights.vocabulary import read_vocabulary

_WORDS = {"a_log": "fp32", "dt_bias": "fp32", "token_ids": "int32"}
"""What is unquantised but not BF16, by the end of its name."""

_GGUF_NAMES = {STORED_NAMES[format] for format in GGUF_FORMATS}
_BLOCK_NAMES = {name for format, name in STORED_NAMES.items() if format.is_gguf}


@dataclass(frozen=True)
class Share:
    """Rows of a parameter that go into one object."""

    parameter: Parameter
    rows: range
    format: Format
    copied: bool = False
    """Whether the source holds them quantised. With a dense `format` they are decoded."""
    divisor: float | None = None
    """That of copied NVFP4 rows."""

    @property
    def encoding(self) -> tuple[Format, bool, float | None]:
        """Neighbours with the same can share an object."""
        return self.format, self.copied and self.format is Format.NVFP4, self.divisor


class Plan:
    """`directory` lacks only its `files`. Each object is in either `constants` or `weights`."""

    def __init__(self, source: Checkpoint, components: list[str], recipe: Recipe):
        self._source, self._recipe = source, recipe.for_model(source.configs)
        self._objects: list[TensorObject | ResourceObject] = []
        self._parts: dict[str, list[tuple[TensorObject, range]]] = defaultdict(list)
        self.constants: list[tuple[TensorObject | ResourceObject, bytes | float]] = []
        self.weights: list[tuple[TensorObject, list[Share]]] = []

        configs = {name: config for name, config in source.configs.items() if name in components}
        proposal_rows = source.proposal_rows if "proposal" in components else None
        parameters = list_parameters(Architecture.of(configs), proposal_rows)
        described = describe_components(configs, proposal_rows, self._add_resources(configs))
        self._add_weights(parameters)
        self.directory = Directory(
            components=described,
            objects=self._objects,
            bindings={parameter.name: self._binding(parameter) for parameter in parameters},
            uses=[use for parameter in parameters for use in self._uses(parameter)],
            files=[],
            metadata={"name": source.name},
            provenance={"converter": "capyflash"},
        )

    def _add_resources(self, configs: dict[str, dict[str, Any]]) -> dict[str, str]:
        ids = {}
        for component in configs:
            for role in RESOURCE_ROLES.get(component, ()):
                if data := self._source.resource(role) or _stand_in(self._source, role):
                    ids[role] = f"resource/{component}/{role}"
                    resource = ResourceObject(ids[role], "raw_bytes_v1", self._end(), len(data))
                    self._objects.append(resource)
                    self.constants.append((resource, data))
        return ids

    def _add_weights(self, parameters: list[Parameter]) -> None:
        by_name = {parameter.name: parameter for parameter in parameters}
        shares = {parameter.name: self._shares(parameter) for parameter in parameters}
        groups: dict[str, list[Share]] = defaultdict(list)
        for name, parameter in by_name.items():
            if (twin := parameter.twin) and _outline(shares[name]) == _outline(shares[twin]):
                self._parts[name] = self._parts[twin]  # the same list, filled below
            else:
                groups[parameter.group or name] += shares[name]
        for group in groups.values():
            for _, alike in groupby(group, key=lambda share: share.encoding):
                self._add_object(list(alike))

    def _shares(self, parameter: Parameter) -> list[Share]:
        if not parameter.is_matrix:
            return [Share(parameter, range(parameter.shape[0]), Format.DENSE)]
        name, shape, shares = parameter.name, parameter.matrix_shape, []
        for rows, stored in self._source.formats(name, shape):
            if stored is Format.DENSE:
                format = format_under(self._recipe, self._source, name, shape, stored)
                shares.append(Share(parameter, rows, format))
            elif not is_quantisable(name) and not _fits_a_file(stored, len(rows), shape[1]):
                shares.append(Share(parameter, rows, Format.DENSE, copied=True))
            elif stored is Format.NVFP4:
                first = self._source.matrix(name, shape, rows[:1], range(shape[1]), CPU)
                assert first.row_scales is not None
                shares.append(Share(parameter, rows, stored, True, first.row_scales.item()))
            elif stored in STORED_NAMES:
                shares.append(Share(parameter, rows, stored, copied=True))
            else:
                raise ModelError(
                    f"{name} is quantised as {stored.name.lower()}, which a .ninfer file cannot "
                    "hold; run the model as it is, or convert its BF16 release"
                )
        return shares

    def _add_object(self, shares: list[Share]) -> None:
        first = shares[0]
        row_shape = first.parameter.shape[1:]
        for share in shares if first.format is Format.NVFP4 else ():
            if not _fits_a_file(share.format, len(share.rows), row_shape[0]):
                raise SettingsError(
                    f"{share.parameter.name} has shape {list(share.parameter.shape)}, and NVFP4 in "
                    "a .ninfer file needs multiples of [128, 64]; give it another format"
                )
        format = _WORDS.get(first.parameter.name.rpartition("/")[2]) or STORED_NAMES[first.format]
        height = sum(len(share.rows) for share in shares)
        tensor = self._add_tensor("weight", (height, *row_shape), format)
        self.weights.append((tensor, shares))
        begin = 0
        for share in shares:
            end = begin + len(share.rows) * math.prod(row_shape)
            self._parts[share.parameter.name].append((tensor, range(begin, end)))
            begin = end

    def _add_tensor(self, kind: str, shape: tuple[int, ...], format: str) -> TensorObject:
        layout = next(layout for name, layout in LAYOUTS if name == format)
        offset = round_up(self._end(), TENSOR_ALIGNMENT)
        tensor = TensorObject(f"{kind}/{len(self._objects):06}", shape, format, layout, offset, 0)
        tensor = msgspec.structs.replace(tensor, bytes=LAYOUTS[format, layout](tensor).size)
        self._objects.append(tensor)
        return tensor

    def _end(self) -> int:
        return self._objects[-1].offset + self._objects[-1].bytes if self._objects else 0

    def _binding(self, parameter: Parameter) -> Binding:
        parts = self._parts[parameter.name]
        if len(parts) == 1 and parts[0][0].shape == parameter.shape:
            return Binding(object=parts[0][0].id)
        return Binding(parts=[Part(tensor.id, (run.start, run.stop)) for tensor, run in parts])

    def _uses(self, parameter: Parameter) -> Iterator[Use]:
        """Four-bit inputs are allowed only with a divisor that the source calibrated."""
        formats = {tensor.format for tensor, _ in self._parts[parameter.name]}
        reordering = self._add_input_columns(parameter)
        for input in parameter.inputs:
            if formats == {STORED_NAMES[Format.NVFP4]} and (
                divisor := self._source.input_divisor(parameter.name, parameter.matrix_shape)
            ):
                scalar = self._add_tensor("auxiliary", (), "fp32")
                self.constants.append((scalar, divisor))
                yield Use(parameter.name, input, "AllowA4", {INPUT_DIVISOR: Binding(scalar.id)})
            elif formats == {STORED_NAMES[Format.FP8]} or formats <= _GGUF_NAMES:
                yield Use(parameter.name, input, "AllowA8", reordering)
            else:
                yield Use(parameter.name, input, "A16Only", reordering)

    def _add_input_columns(self, parameter: Parameter) -> dict[str, Binding]:
        """ggml's blocks are copied whole, so any order that their columns have goes with them."""
        if not any(tensor.format in _BLOCK_NAMES for tensor, _ in self._parts[parameter.name]):
            return {}
        name, shape = parameter.name, parameter.matrix_shape
        runs = self._source.formats(name, shape)
        rows = next(rows for rows, format in runs if format.is_gguf)
        order = self._source.matrix(name, shape, rows[:1], range(shape[1]), CPU).columns
        if order is None:
            return {}
        if not all(format.is_gguf for _, format in runs):
            raise ModelError(
                f"{name} mixes reordered gguf blocks with other rows, which cannot be converted; "
                "run the model as it is"
            )
        tensor = self._add_tensor("auxiliary", shape[1:], "int32")
        self.constants.append((tensor, order.argsort().int().numpy().tobytes()))
        return {INPUT_COLUMNS: Binding(tensor.id)}


def _fits_a_file(format: Format, rows: int, columns: int) -> bool:
    if format is Format.NVFP4:
        return rows % BlockScale.TILE == columns % 64 == 0
    return format in STORED_NAMES


def _outline(shares: list[Share]) -> list[object]:
    return [(share.rows, share.encoding) for share in shares]


def _stand_in(source: Checkpoint, role: str) -> bytes | None:
    """What readers look for in this file alone, and some releases keep elsewhere."""
    if role == "chat_template.jinja":
        return (read_template(source.resource) or "").encode(errors="replace")
    if role != "generation_config.json":
        return None
    config = source.configs["text"]
    of_turn = read_vocabulary(source, config["vocab_size"]).end_token
    ids = end_token_ids(config.get("eos_token_id"), of_turn)
    return json.dumps({"eos_token_id": sorted(ids)}).encode() if ids else None
