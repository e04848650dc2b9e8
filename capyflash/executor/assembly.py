"""One rank's model, drafter and pools, and the memory that they will take."""

import hashlib

import msgspec
import torch

from capyflash.executor.prefill_precision import bank_table_bytes
from capyflash.executor.workspace import Workspace, estimate_workspace
from capyflash.formats.kv_cache import KV_FORMATS, PAGE_TOKENS
from capyflash.formats.packing import TILE_ROWS
from capyflash.model.config import TextConfig, text_config
from capyflash.model.dflash import Dflash
from capyflash.model.drafter import Drafter
from capyflash.model.heads import Head, proposal_head
from capyflash.model.layers import Attention, DeltaNet
from capyflash.model.loader import Loader
from capyflash.model.mtp import Mtp
from capyflash.model.pools import Arena, Pools
from capyflash.model.shard import Shard
from capyflash.model.shortlist import Shortlist
from capyflash.model.text import TextModel
from capyflash.model.vision import VisionTower, vision_config
from capyflash.ops.attention import KvCache
from capyflash.ops.rule import RULE_WORDS
from capyflash.ops.sampling import SamplerState
from capyflash.runtime.messages import Budget
from capyflash.runtime.settings import Settings
from capyflash.runtime.speculation import choose_speculation
from capyflash.sizes import ceil_div
from capyflash.weights.checkpoint import Checkpoint
from capyflash.weights.open import open_checkpoint
from capyflash.weights.proposal import TOKEN_IDS, ShortlistedCheckpoint, derived_ids


def open_model(settings: Settings) -> tuple[Checkpoint, TextConfig]:
    checkpoint = open_checkpoint(
        settings.model,
        random_weights=settings.random_weights,
        drafter=settings.drafter,
        quantize=settings.quantize,
        mmproj=settings.mmproj,
        # Stored chats fit only the weights that made them, which 0.1 quantised with no search.
        search_scales=not settings.stores_files,
    )
    return checkpoint, text_config(checkpoint.configs["text"], settings.rope_yarn_factor)


def _was_derived(checkpoint: Checkpoint, head: Head, token_count: int) -> bool:
    """Now, or by `convert`. Only of such a head is it known which rows are the rarest."""
    ids = checkpoint.tensor(TOKEN_IDS, (checkpoint.proposal_rows or 0,))
    first, *others = head.weight.segments
    return torch.equal(ids, derived_ids(token_count)) and not (others or first.format.is_gguf)


class Assembly:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: Settings,
        rank: int,
        device: torch.device,
        token_count: int,
    ):
        config = text_config(checkpoint.configs["text"], settings.rope_yarn_factor)
        shard = Shard(rank, settings.tp_split or (1.0,) * settings.tp)
        self._settings = settings
        derived = settings.lm_head_draft and checkpoint.proposal_rows is None
        if derived:
            checkpoint = ShortlistedCheckpoint(checkpoint, token_count)
        self.loader = loader = Loader(checkpoint, shard, device, digests=settings.stores_files)
        self.speculation = choose_speculation(settings, set(checkpoint.configs))
        self.vocabularies = shard.all_cuts(config.vocab_size, TILE_ROWS)
        self.model = model = TextModel(
            loader, config, token_count, settings.embedding_host, settings.embedding_q4
        )
        layers = sum(sublayer.read_bytes for sublayer in model.sublayers)
        self._weights_per_token = layers + model.head.weight.nbytes + loader.small_bytes
        self.drafter: Drafter | None = None
        self.shortlist: Shortlist | None = None
        if name := self.speculation.drafter:
            shortlist = settings.lm_head_draft
            head = proposal_head(loader, config, token_count, derived) if shortlist else model.head
            self.drafter = (
                Mtp(loader, model, head) if name == "mtp" else Dflash(loader, model, head, name)
            )
            if shortlist and _was_derived(checkpoint, head, token_count):
                listed = derived_ids(token_count).numpy()
                mine = shard.cut(len(listed), TILE_ROWS)
                self.shortlist = Shortlist(head, model.head, model.vocabulary, listed, mine)
        self._positions = settings.max_context or config.max_position_embeddings
        self.tower: VisionTower | None = None
        if settings.vision:
            vision = vision_config(checkpoint, config)
            if rank == settings.vision_rank:
                self.tower = VisionTower(loader, vision, config.hidden_size)
        self._divide(Arena(0, 0, device), Arena(0, 0, device), Arena(0, 0, device), max_context=0)

    def allocate(self, pages: int, max_context: int, snapshots: int) -> None:
        max_sequences, counted = self._settings.max_concurrency, self.pools
        self._divide(
            Arena(pages, counted.pages.used, counted.device),
            Arena(max_sequences + snapshots, counted.states.used, counted.device),
            Arena(max_sequences, counted.scratch.used, counted.device),
            max_context,
        )

    def _divide(self, pages: Arena, states: Arena, scratch: Arena, max_context: int) -> None:
        shape = (self._settings.max_concurrency, ceil_div(max_context, PAGE_TOKENS))
        table = torch.zeros(shape, dtype=torch.int32, device=self.loader.device)
        format = KV_FORMATS[self._settings.kv_dtype]
        state_dtype = torch.float16 if self._settings.gdn_state_fp16 else torch.float32
        offsets = scratch.take((self._positions, 3), torch.int32) if self._settings.vision else None
        widths = self.speculation.round_width, self.speculation.chain_width
        self.pools = Pools(pages, states, scratch, table, *widths, format, state_dtype, offsets)
        self.model.allocate(self.pools)
        self.drafter_state_offset = states.used
        if self.drafter:
            self.drafter.allocate(self.pools)
        by_token = (self.model.config.vocab_size,)
        self.sampler = SamplerState(
            rules=scratch.take((RULE_WORDS,), torch.int32),
            bias=scratch.take(by_token, torch.float32),
            last_seen=scratch.take(by_token, torch.int32),
            counts=scratch.take(by_token, torch.int32),
            outputs=scratch.take((self._positions,), torch.int32),
        )

    @property
    def tree_caches(self) -> list[KvCache]:
        own = [layer.cache for layer in self.model.sublayers if isinstance(layer, Attention)]
        return own + (self.drafter.tree_caches if self.drafter else [])

    def precisions(self) -> list[str]:
        """Each weight's in long prompts, and "attention" for each layer that attends in 8 bits."""
        names: list[str] = [w.lossy.name if w.lossy else "bf16" for w in self.model.expandable]
        names += [bank.lossy.name for bank in self.model.banks if bank.lossy]
        return names + ["attention" for layer in self.model.attentions if layer.eight_bits]

    def fingerprint(self, precisions: list[str] | None = None) -> bytes:
        """Equal only where stored pages and states would mean the same. Stored files hold it.

        `precisions` stand in for those in which the weights now read long prompts.
        """
        settings, pools = self._settings, self.pools
        layout = (pools.device.type, pools.chain_width, pools.pages.used, pools.states.used)
        formats = (settings.kv_dtype, settings.gdn_state_fp16, self.speculation.drafter)
        maths = (self.model.config.layers, self.model.config.rms_norm_eps)
        rounding = (self.precisions() if precisions is None else precisions, settings.tp_ar_payload)
        described = msgspec.json.encode((layout, formats, maths, rounding))
        return hashlib.sha256(described + self.loader.digest()).digest()

    def budget(self, device_name: str, free: int) -> Budget:
        """`free` counts what this rank has not allocated, or has for its small parameters."""
        recurrent = [s.state.matrix for s in self.model.sublayers if isinstance(s, DeltaNet)]
        tables = bank_table_bytes(self.model.banks, self._settings.prefill_precision)
        return Budget(
            device_name,
            free,
            weights=self.loader.nbytes,
            workspace=self.workspace().total + tables,
            per_sequence=self.pools.states.used + self.pools.scratch.used,
            per_state=self.pools.states.used,
            per_page=self.pools.pages.used,
            read_per_token=self._weights_per_token,
            state_bytes=sum(matrix.shape[1:].numel() * matrix.itemsize for matrix in recurrent),
        )

    def workspace(self) -> Workspace:
        settings = self._settings
        return estimate_workspace(
            self.model,
            self.loader.device,
            ranks=settings.tp,
            chunk=settings.prefill_chunk,
            speculation=self.speculation,
            taps=len(self.drafter.tap_layers) if self.drafter else 0,
            tower=self.tower,
            picture_tokens=min(settings.max_vision_tokens, self._positions),
        )
