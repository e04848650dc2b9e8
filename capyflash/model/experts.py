"""The feed-forward sublayer of a mixture of experts. A rank holds its share of every expert."""

from torch import Tensor

from capyflash.comm.group import Group, Reduction
from capyflash.errors import ModelError
from capyflash.formats.packing import SLAB_COLUMNS
from capyflash.model.config import TextConfig
from capyflash.model.layers import Forward, Mlp, Sublayer, load_norm
from capyflash.model.loader import Loader, Rows, swiglu_rows
from capyflash.model.merged_rows import merge_runs
from capyflash.ops.batch import MAX_ROUND_TOKENS, Batch
from capyflash.ops.experts import mix_experts
from capyflash.ops.linear import linear_logits, linear_parts
from capyflash.ops.norm import sum_parts
from capyflash.ops.weight import Weight


class Experts(Sublayer):
    def __init__(self, loader: Loader, block: str, config: TextConfig):
        name, hidden, width = f"{block}/moe", config.hidden_size, config.moe_intermediate_size
        self.count, self.chosen = config.num_experts, config.num_experts_per_tok
        experts = [*(f"{name}/experts/{i}" for i in range(self.count)), f"{name}/shared"]
        mine = loader.shard.cut(width, SLAB_COLUMNS, "channels in an expert")

        def bank(
            role: str, shape: tuple[int, int], rows: range | None, columns: range | None
        ) -> list[Rows]:
            runs = [
                run for e in experts for run in loader.rows(f"{e}/{role}", shape, rows, columns)
            ]
            if unusable := next((run for run in runs if run.format.is_gguf), None):
                raise ModelError(
                    f"{unusable.name} is {unusable.format.name.lower()}, and experts cannot be in "
                    "gguf blocks; use a groupwise-int, NVFP4 or FP8 file"
                )
            return merge_runs(runs)

        gates, ups = (bank(role, (width, hidden), mine, None) for role in ("gate", "up"))
        alike = [len(run.span) for run in gates] == [len(run.span) for run in ups]
        pairs = zip(gates, ups, strict=True) if alike else ()
        runs = [run for gate, up in pairs for run in swiglu_rows([gate], [up])]
        self.norm = load_norm(loader, f"{block}/post_attention_norm", config)
        self.input = loader.weight(runs or swiglu_rows(gates, ups))
        self.output = loader.weight(bank("down", (hidden, width), None, mine))
        router = loader.rows(f"{name}/router", (self.count, hidden))
        self.router = loader.weight(
            merge_runs(router + loader.rows(f"{name}/shared_score", (1, hidden)))
        )

    @property
    def expandable(self) -> tuple[Weight, ...]:
        """None: each expert sees few tokens, and scores rounded to BF16 would tie."""
        return ()

    @property
    def read_bytes(self) -> int:
        banks = self.input.nbytes + self.output.nbytes
        return self.router.nbytes + banks * (self.chosen + 1) // (self.count + 1)

    @property
    def bytes_per_token(self) -> int:
        return (self.chosen + 1) * (2 * self.output.inputs + 4 * self.input.inputs)

    def prepare(self, prefill_tokens: int) -> Forward:
        return self._forward

    def _forward(self, x: Tensor, batch: Batch, group: Group) -> Reduction:
        if group.mixed:  # Parts follow the card's size, so the ranks exchange whole scores.
            scores = group.agree(linear_logits(x, self.router))[None]
        else:
            scores = linear_parts(x, self.router)
        parts = mix_experts(x, scores, self.chosen, self.input, self.output)
        return group.all_reduce(parts if len(x) <= MAX_ROUND_TOKENS else sum_parts(parts))


def feed_forward(loader: Loader, block: str, config: TextConfig) -> Sublayer:
    return (Experts if config.num_experts else Mlp)(loader, block, config)
