"""The feed-forward sublayer of a mixture of experts. A rank holds its share of every expert."""

from capyflash.comm.group import Group, Reduction
from capyflash.formats.gguf_layouts import STAGE_COLUMNS
from capyflash.formats.packing import SLAB_COLUMNS
from capyflash.model.layers import Forward, Mlp, Sublayer, load_norm
from capyflash.model.loader import Loader, Rows, swiglu_rows
from capyflash.model.merged_rows import merge_runs
from capyflash.ops.batch import MAX_ROUND_TOKENS, Batch
from capyflash.ops.experts import mix_experts
from capyflash.ops.linear import linear_logits, linear_parts
from capyflash.ops.norm import Norm, sum_parts
from capyflash.ops.room import Room
from capyflash.ops.rounded import Activations, unrounded
from capyflash.ops.weight import Weight
from capyflash.weights.architecture import TextConfig


class Experts(Sublayer):
    reads_unrounded = True

    def __init__(self, loader: Loader, block: str, config: TextConfig):
        name, hidden, width = f"{block}/moe", config.hidden_size, config.moe_intermediate_size
        self.count, self.chosen = config.num_experts, config.num_experts_per_tok
        experts = [*(f"{name}/experts/{i}" for i in range(self.count)), f"{name}/shared"]
        ends = (f"{expert}/down" for expert in (experts[0], experts[-1]))
        downs = (run for down in ends for run in loader.rows(down, (hidden, width)))
        step = STAGE_COLUMNS if any(run.format.is_gguf for run in downs) else SLAB_COLUMNS
        channels = loader.shard.cut(width, step, "channels in an expert")

        def bank(
            role: str, shape: tuple[int, int], rows: range | None, columns: range | None
        ) -> list[Rows]:
            """The shared expert stays apart, so gate and up pair off even if it differs in one."""
            *routed, shared = (loader.rows(f"{e}/{role}", shape, rows, columns) for e in experts)
            return merge_runs([run for runs in routed for run in runs]) + shared

        gates, ups = (bank(role, (width, hidden), channels, None) for role in ("gate", "up"))
        alike = [len(run.span) for run in gates] == [len(run.span) for run in ups]
        pairs = zip(gates, ups, strict=True) if alike else ()
        runs = [run for gate, up in pairs for run in swiglu_rows([gate], [up])]
        self.norm = load_norm(loader, f"{block}/post_attention_norm", config)
        self.input = loader.weight(runs or swiglu_rows(gates, ups))
        self.output = loader.weight(bank("down", (hidden, width), None, channels))
        router = loader.rows(f"{name}/router", (self.count, hidden))
        self.router = loader.weight(
            merge_runs(router + loader.rows(f"{name}/shared_score", (1, hidden)))
        )

    @property
    def expandable(self) -> tuple[Weight, ...]:
        """None are: each expert sees few tokens, and scores rounded to BF16 would tie."""
        return ()

    @property
    def round_norm(self) -> Norm:
        """Experts gather their tokens from plain rows."""
        return self.norm

    @property
    def banks(self) -> tuple[Weight, ...]:
        return self.input, self.output

    @property
    def read_bytes(self) -> int:
        banks = self.input.nbytes + self.output.nbytes
        return self.router.nbytes + banks * (self.chosen + 1) // (self.count + 1)

    @property
    def bytes_per_token(self) -> int:
        return (self.chosen + 1) * (3 * self.output.inputs + 4 * self.input.inputs)

    def prepare(
        self, prefill_tokens: int, on: int | None = None, room: Room | None = None
    ) -> Forward:
        return self._forward

    def _forward(self, x: Activations, batch: Batch, group: Group) -> Reduction:
        if group.mixed:  # Parts follow the card's size, so the ranks exchange whole scores.
            scores = group.agree(linear_logits(unrounded(x), self.router))[None]
        else:
            scores = linear_parts(x, self.router)
        parts = mix_experts(x, scores, self.chosen, self.input, self.output)
        return group.all_reduce(parts if len(x) <= MAX_ROUND_TOKENS else sum_parts(parts))


def feed_forward(loader: Loader, block: str, config: TextConfig) -> Sublayer:
    return (Experts if config.num_experts else Mlp)(loader, block, config)
