"""Parameters out of an artifact, found through its bindings."""

import logging
import math
import os
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from capyflash.errors import ModelError
from capyflash.formats.gguf_packing import moves_whole_stages
from capyflash.formats.matrix import Format, Matrix
from capyflash.weights.blocks import stack
from capyflash.weights.checkpoint import CPU, Checkpoint
from capyflash.weights.ninfer.container import Container, naming_the_file
from capyflash.weights.ninfer.directory import (
    INPUT_COLUMNS,
    INPUT_DIVISOR,
    Binding,
    TensorObject,
    Use,
    require,
)
from capyflash.weights.ninfer.layouts import LAYOUTS, Contiguous, Layout, Read

log = logging.getLogger(__name__)

_POLICY_BITS = {"AllowA8": 8, "AllowA4": 4}


@dataclass(frozen=True)
class Piece:
    """Consecutive elements of one object."""

    container: Container
    tensor: TensorObject
    layout: Layout
    elements: range
    order: Tensor | None = None
    """The stored column that multiplies each input, if that is not the column of its number."""

    @property
    def format(self) -> Format:
        """Reordered columns stay packed only if each keeps its place beside its scales."""
        stored = self.layout.format
        if self.order is None or (stored.is_gguf and moves_whole_stages(self.order, stored.blocks)):
            return stored
        return Format.DENSE

    def values(self) -> Tensor:
        values = self.layout.elements(self._reader(CPU), self.elements)
        if self.order is not None:
            values = values.view(-1, len(self.order))[:, self.order].flatten()
        return values.float() if values.is_floating_point() else values

    def holds_rows_of(self, width: int) -> bool:
        if isinstance(self.layout, Contiguous):
            return self.layout.dtype.is_floating_point and len(self.elements) % width == 0
        aligned = self.elements.start % width == self.elements.stop % width == 0
        return aligned and self.layout.width == width

    def block(self, width: int, rows: range, columns: range, device: torch.device) -> Matrix:
        """`rows` count from the start of the piece."""
        if self.order is None:
            return self._stored_block(width, rows, columns, device)
        whole = self._stored_block(width, rows, range(width), device)
        stored_columns = self.order[columns.start : columns.stop]
        if self.format.is_gguf:
            return replace(whole, columns=stored_columns)
        return Matrix(Format.DENSE, whole.decode()[:, stored_columns])

    def _stored_block(
        self, width: int, rows: range, columns: range, device: torch.device
    ) -> Matrix:
        elements = self.elements[rows.start * width : rows.stop * width]
        if isinstance(self.layout, Contiguous):
            words = self.layout.elements(self._reader(device), elements).view(-1, width)
            return Matrix(Format.DENSE, words[:, columns.start : columns.stop].contiguous())
        stored_rows = range(elements.start // width, elements.stop // width)
        return self.layout.block(self._reader(device), stored_rows, columns)

    def _reader(self, device: torch.device) -> Read:
        return lambda offset, size: self.container.read(self.tensor.offset + offset, size, device)


class NinferCheckpoint(Checkpoint):
    """Opening checks the directory; a parameter's format is checked when it is first needed."""

    def __init__(self, path: Path):
        self._path = path
        with naming_the_file(self._path):
            self._container = Container(path)
        directory = self._container.directory
        self._bindings = directory.bindings
        self._tensors = directory.tensors()
        resources = directory.resources()
        self._resources = {
            role: resources[resource]
            for component in directory.components.values()
            for role, resource in component.resources.items()
        }
        self._uses: dict[str, list[Use]] = defaultdict(list)
        self._warned_of_order = False
        for use in directory.uses:
            self._uses[use.parameter].append(use)

        stem = os.fsencode(path.stem).decode(errors="replace")
        self.name = directory.metadata.get("name") or stem
        self.configs = {name: component.config for name, component in directory.components.items()}
        if "dflash2" in self.configs:  # The format implies what every such drafter's config says.
            self.configs["dflash2"].setdefault("is_causal", False)
        if proposal := directory.components["text"].proposal:
            self.proposal_rows = proposal.rows

    def resource(self, name: str) -> bytes | None:
        if (resource := self._resources.get(name)) is None:
            return None
        with naming_the_file(self._path):
            return self._container.read(resource.offset, resource.bytes).numpy().tobytes()

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        with naming_the_file(self._path):
            values = [piece.values() for piece in self._parameter(name, shape)]
            require(len({part.dtype for part in values}) == 1, f"{name} mixes int32 and floats")
        return torch.cat(values).view(shape)

    def formats(self, name: str, shape: tuple[int, int]) -> list[tuple[range, Format]]:
        with naming_the_file(self._path):
            runs = self._runs(name, shape)
        merged = []
        for format, neighbours in groupby(runs, key=lambda run: run[1].format):
            spans = [span for span, _ in neighbours]
            merged.append((range(spans[0].start, spans[-1].stop), format))
        return merged

    def matrix(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, device: torch.device
    ) -> Matrix:
        blocks = []
        with naming_the_file(self._path):
            for span, piece in self._runs(name, shape):
                begin, end = max(rows.start, span.start), min(rows.stop, span.stop)
                if begin < end:
                    local = range(begin - span.start, end - span.start)
                    blocks.append(piece.block(shape[1], local, columns, device))
        return stack(blocks)

    def is_decoded(self, name: str, shape: tuple[int, int]) -> bool:
        with naming_the_file(self._path):
            return any(p.format is not p.layout.format for p in self._parameter(name, shape))

    def activation_bits(self, name: str, shape: tuple[int, int]) -> int:
        policies = (use.activation_policy for use in self._uses.get(name, ()))
        return max((_POLICY_BITS.get(str(policy), 16) for policy in policies), default=16)

    def input_divisor(self, name: str, shape: tuple[int, int]) -> float | None:
        with naming_the_file(self._path):
            divisors = {self._input_divisor(use) for use in self._uses.get(name, ())}
        return divisors.pop() if len(divisors) == 1 else None

    def _runs(self, name: str, shape: tuple[int, int]) -> list[tuple[range, Piece]]:
        """The pieces of a matrix, each with the rows that it supplies."""
        runs, row, width = [], 0, shape[1]
        for piece in self._parameter(name, shape):
            if not piece.holds_rows_of(width):
                raise self._unsupported(f"{name} is not stored as whole rows of weights")
            runs.append((range(row, row + len(piece.elements) // width), piece))
            row = runs[-1][0].stop
        return runs

    def _parameter(self, name: str, shape: tuple[int, ...]) -> list[Piece]:
        if name not in self._bindings:
            raise ModelError(f"{self._path} has no tensor {name}; download or convert it again")
        pieces = self._pieces(name, self._bindings[name], shape)
        for use in self._uses.get(name, ()):
            self._check_use(use, pieces)
        if (order := self._column_order(name, shape)) is None:
            return pieces
        if not all(piece.holds_rows_of(len(order)) for piece in pieces):
            raise self._unsupported(f"{name} is not stored as whole rows of weights")
        pieces = [replace(piece, order=order) for piece in pieces]
        if not self._warned_of_order and any(p.format is not p.layout.format for p in pieces):
            self._warned_of_order = True
            log.warning(
                "the %s of %s separate its codes from their scales, so it and others like it "
                "are held in BF16",
                INPUT_COLUMNS,
                name,
            )
        return pieces

    def _column_order(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        """The inverse of the parameter's `input_columns`."""
        bindings = [use.auxiliaries.get(INPUT_COLUMNS) for use in self._uses.get(name, ())]
        if not any(bindings):
            return None
        # Other projections are fused with their neighbours, or are the embedding too.
        if not name.endswith(("/output", "/down")) or len(shape) != 2 or len(bindings) > 1:
            raise self._unsupported(f"{name} needs the auxiliary {INPUT_COLUMNS!r}")
        assert bindings[0] is not None
        what = f"the {INPUT_COLUMNS} of {name}"
        pieces = self._pieces(what, bindings[0], shape[1:])
        require(all(piece.tensor.format == "int32" for piece in pieces), f"{what} are not int32")
        inputs, order = torch.cat([piece.values() for piece in pieces]).sort()
        each_once = torch.equal(inputs, torch.arange(shape[1], dtype=torch.int32))
        require(each_once, f"{what} do not name each input once")
        return order

    def _pieces(self, name: str, binding: Binding, shape: tuple[int, ...]) -> list[Piece]:
        if binding.parts is None:
            tensor = self._tensors[str(binding.object)]
            fault = f"{name} has shape {list(tensor.shape)}, not {list(shape)}"
            require(tensor.shape == tuple(shape), fault)
            spans = [(tensor, (0, math.prod(shape)))]
        else:
            spans = [(self._tensors[part.object], part.range) for part in binding.parts]
            count = sum(end - begin for _, (begin, end) in spans)
            fault = f"{name} has {count} elements, which do not make shape {list(shape)}"
            require(count == math.prod(shape), fault)
        return [
            Piece(self._container, tensor, self._layout(name, tensor), range(*span))
            for tensor, span in spans
        ]

    def _layout(self, name: str, tensor: TensorObject) -> Layout:
        if (tensor.format, tensor.layout) not in LAYOUTS:
            raise self._unsupported(
                f"{name} has format {tensor.format!r} in layout {tensor.layout!r}"
            )
        layout = LAYOUTS[tensor.format, tensor.layout](tensor)
        require(tensor.bytes == layout.size, f"{name} has {tensor.bytes} bytes, not {layout.size}")
        return layout

    def _check_use(self, use: Use, pieces: list[Piece]) -> None:
        # An auxiliary may change the arithmetic, so ignoring one would give wrong answers.
        for role in use.auxiliaries.keys() - {INPUT_DIVISOR, INPUT_COLUMNS}:
            raise self._unsupported(f"{use.parameter} needs the auxiliary {role!r}")
        if self._input_divisor(use) is None and use.activation_policy == "AllowA4":
            nvfp4 = any(piece.layout.format is Format.NVFP4 for piece in pieces)
            require(not nvfp4, f"the input divisor of {use.parameter} is missing")

    def _input_divisor(self, use: Use) -> float | None:
        if (binding := use.auxiliaries.get(INPUT_DIVISOR)) is None:
            return None
        name = f"the input divisor of {use.parameter}"
        # Writers may store the one element as a scalar or as a vector.
        shape = self._tensors[binding.object].shape if binding.object else ()
        require(math.prod(shape) == 1, f"{name} is not one number")
        (piece,) = self._pieces(name, binding, shape)
        divisor = piece.values().item()
        valid = piece.tensor.format == "fp32" and 0 < divisor < math.inf
        require(valid, f"{name} is not a positive fp32 number")
        return divisor

    def _unsupported(self, what: str) -> ModelError:
        return ModelError(
            f"{self._path}: {what}, which capyflash cannot read; use another edition of the model"
        )
