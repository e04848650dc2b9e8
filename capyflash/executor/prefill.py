"""Reading pieces of prompts on one rank: several short ones at once, or a long one alone."""

import functools
import itertools

from torch import Tensor

from capyflash.comm.group import Group
from capyflash.comm.int8 import Int8Sums
from capyflash.device.devices import Device
from capyflash.device.graphs import Replay
from capyflash.device.uploads import Uploads
from capyflash.executor.assembly import Assembly
from capyflash.executor.features import KeptFeatures
from capyflash.executor.medium_prefill import MAX_MEDIUM_TOKENS, MediumPrefill
from capyflash.executor.picture_encoder import PictureEncoder
from capyflash.executor.short_prefill import ShortPrefill
from capyflash.executor.tables import UNKNOWN
from capyflash.model.look_ahead import room_bytes
from capyflash.model.text import Features, Tokens
from capyflash.ops.batch import MAX_ROUND_TOKENS, Batch, Kind, Span
from capyflash.ops.delta_net import delta_blocks
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS
from capyflash.runtime import messages as m
from capyflash.runtime.settings import Settings

_LANE_ALIGNMENT = 64


class Prefiller:
    def __init__(
        self,
        assembly: Assembly,
        device: Device,
        group: Group,
        settings: Settings,
        kept: KeptFeatures,
        upload: Uploads,
    ):
        self._assembly, self._group, self._upload = assembly, group, upload
        self._max_sequences = settings.max_concurrency
        taps = assembly.drafter.tap_layers if assembly.drafter else []
        sums = Int8Sums(group) if settings.tp_ar_payload == "int8" else group
        self._forward = functools.partial(assembly.model, group=sums, tap_layers=taps)
        self._encoder = PictureEncoder(assembly.tower) if assembly.tower else None
        self._has_graphs = device.has_graphs
        self._short = ShortPrefill(self._forward, kept, upload, self._max_sequences, device.torch)
        copy_bytes = room_bytes(assembly.model.sublayers, group.ranks)
        features = (1 + len(taps), assembly.model.config.hidden_size)
        self._medium = MediumPrefill(self._forward, copy_bytes, features, upload, device.torch)

    def __call__(self, pieces: list[m.Piece], replay: Replay) -> Tensor:
        """Returns the hidden states of all the pieces' tokens, if a piece is sampled or scored."""
        spans = [Span(piece.seq_id, piece.start, len(piece.tokens)) for piece in pieces]
        cuts = [self._open_snapshots(piece) for piece in pieces]
        ids = [token for piece in pieces for token in piece.tokens]
        tokens = self._tokens(pieces[0], ids)
        has_graphs = self._has_graphs and not pieces[0].pictures
        if has_graphs and spans[0].count <= EXPAND_ABOVE_TOKENS:
            features = self._short(spans, delta_blocks(spans, cuts), ids, replay)
        elif has_graphs and spans[0].count <= MAX_MEDIUM_TOKENS:
            features = self._medium(spans[0], delta_blocks(spans, cuts), ids, replay)
        elif spans[0].count > EXPAND_ABOVE_TOKENS:
            drafter = self._assembly.drafter
            needed = (
                pieces[0].sample or pieces[0].scored or bool(drafter and not drafter.tap_layers)
            )
            features = self._forward(self._lanes(spans[0], cuts[0], tokens), needs_hidden=needed)
        else:
            tables = self._upload(spans), self._upload(delta_blocks(spans, cuts))
            batch = Batch(tables[0], len(ids), Kind.SHORT_PREFILL, blocks=tables[1])
            features = self._forward([(tokens, batch)])
        if self._assembly.drafter:
            self._show_drafter(spans, cuts, tokens, features)
        return features.hidden

    def batch_of(self, span: Span) -> Batch:
        """For a drafter, which has no recurrent state."""
        kind = Kind.LONG_PREFILL if span.count > EXPAND_ABOVE_TOKENS else Kind.SHORT_PREFILL
        return Batch(self._upload([span]), span.count, kind, span.start)

    def _open_snapshots(self, piece: m.Piece) -> dict[int, int]:
        """The rows of the states that its snapshots go to. They keep nothing of other chats."""
        rows = {at: -1 if n is None else self._max_sequences + n for at, n in piece.cuts.items()}
        for row in {*rows.values()} - {-1}:
            self._assembly.pools.states.memory[row].zero_()
        return rows

    def _tokens(self, first: m.Piece, ids: list[int]) -> Tokens:
        """A piece with pictures is alone in its step."""
        embeddings = self._encoder.embeddings(first) if self._encoder else None
        tokens = Tokens(self._upload(ids)[None], embeddings)
        for picture in first.pictures:
            tokens.ids[:, max(picture.start - first.start, 0) : picture.stop - first.start] = (
                UNKNOWN
            )
        return tokens

    def _lanes(
        self, span: Span, cuts: dict[int, int], tokens: Tokens
    ) -> list[tuple[Tokens, Batch]]:
        """A long piece in two halves, if one can compute while the other's sums travel."""
        half = span.count // 2 // _LANE_ALIGNMENT * _LANE_ALIGNMENT
        overlap = self._group.overlaps and half > MAX_ROUND_TOKENS
        lanes = []
        for first, stop in itertools.pairwise(
            (0, half, span.count) if overlap else (0, span.count)
        ):
            lane = Span(span.seq_id, span.start + first, stop - first)
            blocks = self._upload(delta_blocks([lane], [cuts]))
            batch = Batch(
                self._upload([lane]), lane.count, Kind.LONG_PREFILL, lane.start, blocks=blocks
            )
            lanes.append((tokens[first:stop], batch))
        return lanes

    def _show_drafter(
        self, spans: list[Span], cuts: list[dict[int, int]], tokens: Tokens, features: Features
    ) -> None:
        """It takes each piece from cut to cut, and its part of the state joins each snapshot."""
        assembly, row = self._assembly, 0
        assert assembly.drafter
        states = assembly.pools.states.memory[:, assembly.drafter_state_offset :]
        for span, snapshots in zip(spans, cuts, strict=True):
            for start, stop in itertools.pairwise(
                (span.start, *sorted(snapshots), span.start + span.count)
            ):
                rows = slice(row, row + stop - start)
                own = Features(features.hidden[rows], [tap[rows] for tap in features.taps])
                part = Span(span.seq_id, start, stop - start)
                assembly.drafter.observe_prefill(
                    part, tokens[rows], own, self._group, self.batch_of
                )
                if (snapshot := snapshots.get(stop, -1)) >= 0:
                    states[snapshot] = states[span.seq_id]
                row = rows.stop
