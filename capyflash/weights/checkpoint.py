"""What every source of weights looks like to the model."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from capyflash.formats.matrix import Format, Matrix

CPU = torch.device("cpu")


class Checkpoint(ABC):
    """Parameters under the names, shapes and row orders of a `.ninfer` file, whatever the source.

    The caller states the shape it expects; a missing parameter or another shape is a `ModelError`
    that names the tensor as the user's file does.
    """

    name: str
    """The model's public name."""

    configs: dict[str, dict[str, Any]]
    """Hugging Face style config of each component present: `text`, and any of `mtp`, `vision`,
    `dflash` and `dflash2`."""

    proposal_rows: int | None = None
    """Rows of `proposal/head` and `proposal/token_ids`, if they are stored."""

    @abstractmethod
    def resource(self, name: str) -> bytes | None:
        """A side file such as `tokenizer.json` or `chat_template.jinja`, if there is one."""

    @abstractmethod
    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A whole parameter on the CPU, decoded: float32, or int32 if it is stored so."""

    @abstractmethod
    def formats(self, name: str, shape: tuple[int, int]) -> list[tuple[range, Format]]:
        """A matrix's rows, in order, as runs of one format each. Reads no weights."""

    @abstractmethod
    def matrix(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, device: torch.device
    ) -> Matrix:
        """A block of a matrix, unpacked on `device`. Only the bytes of these rows are read.

        `rows` lies within one run of `formats`, and `columns` starts at a multiple of 64.
        Column `j` multiplies input `j`, in whatever order the source keeps them.
        """

    def is_decoded(self, name: str, shape: tuple[int, int]) -> bool:
        """Whether a dense matrix is stored quantised, so that no recipe may round it again."""
        return False

    def activation_bits(self, name: str, shape: tuple[int, int]) -> int:
        """The fewest bits, of 16, 8 and 4, to which a projection's input may be rounded."""
        return 16

    def input_divisor(self, name: str, shape: tuple[int, int]) -> float | None:
        """The calibrated divisor for quantising an NVFP4 matrix's input, if one is stored."""
        return None
