"""A prefill of few tokens, replayed as one graph.

Launching a pass kernel by kernel takes the host longer than a GPU takes to run it for an agent's
short turn. So such a chunk is padded to one of a few widths, each of which has a graph.
"""

import torch
from torch import Tensor

from capyflash.comm.group import Group
from capyflash.device.devices import Device, Replay
from capyflash.device.extension import activation_dtype
from capyflash.device.uploads import Uploads
from capyflash.model.text import Features, TextModel, Tokens
from capyflash.ops.batch import Batch, Kind, Span
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS

WIDTHS = (8, 16, 32, 64, 96, EXPAND_ABOVE_TOKENS)
"""The product takes tokens 8, 16 or 32 at a time, so padding to these costs it nothing."""

_PADDING = -1
# One graph serves every length of cache, so attention is split as suits a long one. Over a short
# cache the spare blocks return at once.
_ASSUMED_START = 1 << 16


class ShortPrefill:
    def __init__(self, model: TextModel, tap_layers: list[int], group: Group, device: Device):
        self._model, self._tap_layers, self._group = model, tap_layers, group
        self.most_tokens = WIDTHS[-1] if device.has_graphs else 0
        self._inputs = torch.zeros(
            len(Span._fields) + self.most_tokens, dtype=torch.int32, device=device.torch
        )
        shape = (1 + len(tap_layers), self.most_tokens, model.config.hidden_size)
        self._features = torch.zeros(
            shape, dtype=activation_dtype(device.torch), device=device.torch
        )

    def __call__(self, span: Span, tokens: list[int], upload: Uploads, replay: Replay) -> Features:
        """The features stay valid until the next call."""
        width = next(width for width in WIDTHS if width >= span.count)
        inputs = self._inputs[: len(span) + width]
        inputs.copy_(upload([*span, *tokens, *[_PADDING] * (width - span.count)]))
        replay(("prefill", width), lambda: self._enqueue(*inputs.split((len(span), width))))
        hidden, *taps = self._features[:, : span.count]
        return Features(hidden, taps)

    def _enqueue(self, span: Tensor, tokens: Tensor) -> None:
        batch = Batch(span[None], len(tokens), Kind.SHORT_PREFILL, _ASSUMED_START)
        features = self._model([(Tokens(tokens[None]), batch)], self._group, self._tap_layers)
        self._features[:, : len(tokens)] = torch.stack((features.hidden, *features.taps))
