"""The language model: Qwen3.5, dense or with experts, or Llama."""

import logging
from dataclasses import dataclass, field

import torch
from torch import Tensor

from capyflash.comm.group import Group, Reduction
from capyflash.device.extension import activation_dtype
from capyflash.formats.packing import TILE_ROWS
from capyflash.model.experts import feed_forward
from capyflash.model.heads import Head
from capyflash.model.layers import Attention, DeltaNet, Sublayer, load_norm
from capyflash.model.loader import Loader, in_four_bits
from capyflash.model.look_ahead import LookAhead
from capyflash.model.pools import Pools
from capyflash.ops.batch import Batch
from capyflash.ops.linear import embed
from capyflash.ops.norm import Norm
from capyflash.ops.rounded import Activations, unrounded
from capyflash.ops.vendor import expanded
from capyflash.ops.weight import Weight
from capyflash.weights.architecture import TextConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tokens:
    ids: Tensor
    """int32 `[sequences, width]`; a negative id embeds as zeros."""
    pictures: Tensor | None = None
    """`[width, hidden]`, added to a prefill's embeddings by the rank that has the vision tower."""

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[:, part], None if self.pictures is None else self.pictures[part])


@dataclass
class Lane:
    """Tokens on their way through the layers."""

    batch: Batch
    pending: Reduction
    residual: Tensor | None = None
    taps: dict[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Features:
    hidden: Tensor
    """After the final norm."""
    taps: list[Tensor]
    """The residual stream leaving each layer that was asked for; a prefill's as activations."""


class TextModel:
    def __init__(
        self,
        loader: Loader,
        config: TextConfig,
        token_count: int,
        embedding_on_host: bool,
        embedding_in_four_bits: bool,
    ):
        self.config = config
        shape = (config.vocab_size, config.hidden_size)
        self.vocabulary = loader.shard.cut(config.vocab_size, TILE_ROWS)
        ids = torch.arange(self.vocabulary.start, self.vocabulary.stop, dtype=torch.int32)
        head = loader.weight(loader.rows("text/output_head", shape, self.vocabulary))
        self.head = Head(head, loader.keep(ids), token_count)
        rows = loader.rows("text/token_embedding", shape, self.vocabulary)
        if config.tie_word_embeddings and [r.format for r in rows] == [
            s.format for s in head.segments
        ]:
            if (embedding_on_host or embedding_in_four_bits) and loader.shard.rank == 0:
                log.warning("this model's embedding is its output head, so it stays as it is")
            self.embedding = head
        else:
            rows = [in_four_bits(run) for run in rows] if embedding_in_four_bits else rows
            self.embedding = loader.weight(rows, embedding_on_host)

        self.sublayers: list[Sublayer] = []
        for index, kind in enumerate(config.layers):
            block = f"text/layers/{index}"
            mixer = DeltaNet if kind == "linear_attention" else Attention
            self.sublayers += [mixer(loader, block, config), feed_forward(loader, block, config)]
        self.final_norm = load_norm(loader, "text/final_norm", config)
        self._look_ahead = LookAhead()

    @property
    def expandable(self) -> list[Weight]:
        return [weight for sublayer in self.sublayers for weight in sublayer.expandable]

    @property
    def attentions(self) -> list[Attention]:
        return [sublayer for sublayer in self.sublayers if isinstance(sublayer, Attention)]

    @property
    def banks(self) -> list[Weight]:
        return [weight for sublayer in self.sublayers for weight in sublayer.banks]

    def allocate(self, pools: Pools) -> None:
        for sublayer in self.sublayers:
            sublayer.allocate(pools)

    def embed(self, tokens: Tokens, group: Group) -> Reduction:
        rows = embed(tokens.ids, self.embedding, self.vocabulary.start)
        return group.all_reduce(rows if tokens.pictures is None else rows + tokens.pictures)

    def __call__(
        self,
        inputs: list[tuple[Tokens, Batch]],
        group: Group,
        tap_layers: list[int],
        needs_hidden: bool = True,
        room: Tensor | None = None,
    ) -> Features:
        """Two inputs are halves of a prefill chunk: one computes while the other's sums travel.

        If nothing reads the last layer's result, that layer only caches its keys and values, and
        the hidden states have no columns.

        A pass that graphs will replay expands its weights into a `room` of `room_bytes`.
        """
        lanes = [Lane(batch, self.embed(tokens, group)) for tokens, batch in inputs]
        prefill_tokens = sum(batch.prefill_tokens for _, batch in inputs)
        is_round = not lanes[0].batch.is_prefill
        tap_points = [2 * layer + 2 for layer in tap_layers]

        def finish_sum(lane: Lane, index: int, norm: Norm) -> Activations:
            lane.residual, x = lane.pending(lane.residual, norm)
            if index in tap_points:
                # A round has few tokens, and converts all its taps in one kernel later.
                dtype = activation_dtype(lane.residual.device) if prefill_tokens else torch.float32
                lane.taps[index] = lane.residual.to(dtype)
            return x

        sublayers, last_mixer = self.sublayers, self.sublayers[-2]
        is_read = needs_hidden or len(sublayers) in tap_points
        remembering = last_mixer if isinstance(last_mixer, Attention) and not is_read else None
        sublayers = sublayers[:-2] if remembering else sublayers
        prepared = self._look_ahead.prepare(sublayers, prefill_tokens, group, room)
        for index, sublayer in enumerate(sublayers):
            norm = sublayer.round_norm if is_round else sublayer.norm_for(prefill_tokens)
            forward = next(prepared)
            for lane in lanes:
                lane.pending = forward(finish_sum(lane, index, norm), lane.batch, group)
            del forward  # Its expanded weights must go before the next sublayer's come.
        norm = remembering.norm_for(prefill_tokens) if remembering else self.final_norm
        normed = [finish_sum(lane, len(sublayers), norm) for lane in lanes]
        if remembering:
            input, device = expanded(remembering.input, prefill_tokens), self.head.ids.device
            for lane, x in zip(lanes, normed, strict=True):
                remembering.remember(x, lane.batch, input)
            hidden = torch.empty(prefill_tokens, 0, dtype=activation_dtype(device), device=device)
        else:
            hidden = _join([unrounded(x) for x in normed])
        taps = {point: _join([lane.taps.pop(point) for lane in lanes]) for point in {*tap_points}}
        return Features(hidden, [taps[point] for point in tap_points])


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
