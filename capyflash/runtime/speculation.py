"""Which drafter the settings mean for a model, and the shapes that its rounds may have."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from capyflash.errors import SettingsError
from capyflash.ops.batch import MAX_ROUND_TOKENS, MAX_TREE_COLUMNS
from capyflash.runtime.settings import MAX_MTP_DRAFTS, Settings

_BEST_FIRST = ("dflash2", "dflash", "mtp")
_LARGEST_TREE = MAX_TREE_COLUMNS - 1
_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)


class Effort(NamedTuple):
    """What a round asks of the drafters."""

    depth: int
    """Tokens that the neural drafter looks ahead. With 0 it only keeps up."""
    drafts: int
    branches: bool = False


@dataclass(frozen=True)
class Speculation:
    drafter: str | None
    efforts: tuple[Effort, ...]
    """Those to choose from."""
    ngram_drafts: int
    """The most that a copied run may have."""
    max_sequences: int

    @cached_property
    def max_depth(self) -> int:
        return max(effort.depth for effort in self.efforts)

    @cached_property
    def has_trees(self) -> bool:
        return any(effort.branches for effort in self.efforts)

    @property
    def copies(self) -> bool:
        """Whether rounds take drafts from earlier in the text."""
        return self.has_trees or self.ngram_drafts > 0

    @property
    def chain_width(self) -> int:
        """The widest round without trees. Stored states are laid out for it."""
        return 1 + max(self.max_depth, self.ngram_drafts)

    @cached_property
    def widths(self) -> list[int]:
        """Rounds are padded to these, and to the `batch_sizes`, so that a few graphs serve all."""
        own = {effort.drafts + 1 for effort in self.efforts}
        widest = max(self.chain_width, *own)
        return sorted({widest, *own, *(1 << n for n in range(7) if min(own) < 1 << n < widest)})

    @cached_property
    def batch_sizes(self) -> list[int]:
        return [*(n for n in _BATCH_SIZES if n < self.max_sequences), self.max_sequences]

    @property
    def round_width(self) -> int:
        return self.widths[-1]

    @property
    def is_plain(self) -> bool:
        """Whether no round has drafts."""
        return self.round_width == 1

    def padded_width(self, columns: int) -> int:
        return self.widths[bisect_left(self.widths, columns)]

    def padded_batch(self, sequences: int) -> int:
        return self.batch_sizes[bisect_left(self.batch_sizes, sequences)]

    def padded_outputs(self, tokens: int) -> int:
        """Room for what a round output: usually no more than the drafter's depth allows."""
        return self.max_depth + 1 if tokens <= self.max_depth + 1 else self.round_width


def choose_speculation(settings: Settings, components: set[str]) -> Speculation:
    ngram = min(settings.ngram_draft_tokens, MAX_ROUND_TOKENS // settings.max_concurrency - 1)
    drafter = _choose_drafter(settings, components)
    tree, adapts = settings.draft_tree, settings.spec == "auto"
    if drafter is None:
        tree = min(ngram, _LARGEST_TREE) if tree is None else tree
        sizes = _tree_sizes(tree, smallest=1) if adapts else [tree]
        efforts = [Effort(0, size, size > 0) for size in sizes] + [Effort(0, 0)] * adapts
    elif adapts:
        efforts = _efforts_to_adapt(drafter, settings.draft_tokens, tree)
    else:
        usual = 7 if drafter != "mtp" else MAX_MTP_DRAFTS if tree else 3
        depth = min(settings.draft_tokens or usual, tree or _LARGEST_TREE)
        efforts = [Effort(depth, tree or depth, bool(tree))]
    return Speculation(drafter, tuple(sorted({*efforts})), ngram, settings.max_concurrency)


def _choose_drafter(settings: Settings, components: set[str]) -> str | None:
    present = [name for name in _BEST_FIRST if name in components]
    if settings.spec in ("off", "auto"):
        return present[0] if present and settings.spec == "auto" else None
    if settings.spec not in present:
        cures = [f"use --spec {name}" for name in (*present, "off")]
        if settings.spec != "mtp":
            cures.insert(0, "name one with --drafter")
        raise SettingsError(f"the model has no {settings.spec} drafter; {' or '.join(cures[:2])}")
    return settings.spec


def _efforts_to_adapt(drafter: str, depth: int | None, tree: int | None) -> list[Effort]:
    if drafter == "mtp":
        depth = min(depth or MAX_MTP_DRAFTS, MAX_MTP_DRAFTS, tree or MAX_MTP_DRAFTS)
        depths, tree_depths = [*range(depth + 1)], {min(3, depth), depth}
    else:
        depth = min(depth or 7, tree or _LARGEST_TREE)
        depths, tree_depths = [0, depth // 2, depth], {depth}
    sizes = _tree_sizes(_LARGEST_TREE if tree is None else tree, smallest=7)
    trees = [Effort(min(n, size), size, True) for n in tree_depths for size in sizes]
    return [Effort(n, n) for n in depths] + trees


def _tree_sizes(largest: int, smallest: int) -> list[int]:
    """A product takes tokens eight at a time, so sizes in between would cost as much."""
    return [*(n for n in (1, 3, 7) if smallest <= n < largest), largest] if largest else []
