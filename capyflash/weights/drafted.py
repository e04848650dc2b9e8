"""A model combined with a drafter from another checkpoint."""

import torch
from torch import Tensor

from capyflash.formats.matrix import Format, Matrix
from capyflash.weights.architecture import DRAFTER_COMPONENTS
from capyflash.weights.checkpoint import Checkpoint


class DraftedCheckpoint(Checkpoint):
    """The drafter hides any that the model stores, of either kind."""

    def __init__(self, model: Checkpoint, drafter: Checkpoint):
        self._model = model
        self._drafter = drafter
        self.name = model.name
        self.proposal_rows = model.proposal_rows
        self.configs = {
            component: config
            for component, config in model.configs.items()
            if component not in DRAFTER_COMPONENTS
        } | drafter.configs

    def resource(self, name: str) -> bytes | None:
        return self._model.resource(name)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._owner(name).tensor(name, shape)

    def formats(self, name: str, shape: tuple[int, int]) -> list[tuple[range, Format]]:
        return self._owner(name).formats(name, shape)

    def matrix(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, device: torch.device
    ) -> Matrix:
        return self._owner(name).matrix(name, shape, rows, columns, device)

    def is_decoded(self, name: str, shape: tuple[int, int]) -> bool:
        return self._owner(name).is_decoded(name, shape)

    def activation_bits(self, name: str, shape: tuple[int, int]) -> int:
        return self._owner(name).activation_bits(name, shape)

    def input_divisor(self, name: str, shape: tuple[int, int]) -> float | None:
        return self._owner(name).input_divisor(name, shape)

    def _owner(self, name: str) -> Checkpoint:
        return self._drafter if name.split("/")[0] in DRAFTER_COMPONENTS else self._model
