"""What a `quantization_config` says that the tensors themselves cannot."""

from typing import Annotated, Any

import msgspec

Size = Annotated[int, msgspec.Meta(gt=0)]

METHODS = ("compressed-tensors", "modelopt", "fp8", "awq", "gptq")
INTEGER_BITS = (3, 8, 4)
"""Where a very narrow tensor's shape fits several widths, the last of them is assumed."""


class _Weights(msgspec.Struct):
    num_bits: int = 4
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None


class _Activations(msgspec.Struct):
    dynamic: Any = False


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    input_activations: _Activations | None = None
    format: str | None = None


class QuantizationConfig(msgspec.Struct):
    quant_method: str | None = None
    # compressed-tensors, ModelOpt and block FP8
    config_groups: dict[str, _Group] | None = None
    transform_config: dict[str, Any] | None = None
    weight_block_size: tuple[Size, Size] | None = None
    activation_scheme: Any = None
    # AWQ and GPTQ
    bits: int = 4
    group_size: int | None = None
    sym: bool = False
    version: Any = None
    checkpoint_format: str | None = None
    format: str | None = None
    dynamic: dict[str, dict[str, Any]] | None = None

    @property
    def gptq_format(self) -> str:
        return self.checkpoint_format or self.format or "gptq"

    @property
    def block_sizes(self) -> list[int]:
        """Every declared run of rows or columns that shares a scale."""
        sizes = [self.group_size, *(self.weight_block_size or ())]
        for weights in self._weights():
            sizes += [weights.group_size, *(weights.block_structure or ())]
        return [size for size in sizes if size and size > 0]

    @property
    def rounds_fp8_inputs(self) -> bool:
        """Whether every FP8 module's input is meant to be rounded, under dynamic scales."""
        groups = (self.config_groups or {}).values()
        inputs = [g.input_activations for g in groups if g.weights and g.weights.num_bits == 8]
        if not inputs:
            return self.activation_scheme == "dynamic"
        return all(activations and activations.dynamic for activations in inputs)

    def obstacle(self) -> str | None:
        """What rules the model out before any weights are fetched."""
        method = self.quant_method
        if method not in (None, *METHODS):
            return repr(method)
        if self.transform_config:
            return "the rotations of a transform_config"
        if method in ("awq", "gptq") and self.bits not in (
            INTEGER_BITS if method == "gptq" else [4]
        ):
            return f"{self.bits}-bit {method}"
        if method == "gptq" and self.bits == 8 and not self.sym:
            return "8-bit gptq with zero points"
        if method == "awq" and str(self.version or "gemm").lower() != "gemm":
            return f"awq in its {self.version!r} layout"
        if method == "gptq" and self.gptq_format not in ("gptq", "gptq_v2"):
            return f"gptq in its {self.gptq_format!r} layout"
        if any(rule.get("sym", self.sym) != self.sym for rule in (self.dynamic or {}).values()):
            return "gptq whose symmetry differs by module"
        formats = [self.format, *(group.format for group in (self.config_groups or {}).values())]
        if microscaled := [name for name in formats if name and name.startswith("mx")]:
            return repr(microscaled[0])
        for weights in self._weights():
            if weights.num_bits not in {"int": INTEGER_BITS, "float": (4, 8)}.get(weights.type, ()):
                return f"{weights.num_bits}-bit {weights.type!r} weights"
            if (weights.type, weights.num_bits, weights.symmetric) == ("int", 8, False):
                return "8-bit integers with zero points"
        return None

    def _weights(self) -> list[_Weights]:
        return [group.weights for group in (self.config_groups or {}).values() if group.weights]
