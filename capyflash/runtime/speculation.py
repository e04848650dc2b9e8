"""Which drafter the settings mean for a model, and how wide that makes a round."""

from dataclasses import dataclass

from capyflash.errors import SettingsError
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.runtime.settings import MAX_MTP_DRAFTS, Settings

_BEST_FIRST = ("dflash2", "dflash", "mtp")


@dataclass(frozen=True)
class Speculation:
    drafter: str | None
    depths: tuple[int, ...]
    """The numbers of neural drafts that a round may ask for, ascending."""
    ngram_drafts: int

    @property
    def round_width(self) -> int:
        return 1 + max(self.depths[-1], self.ngram_drafts)

    def padded(self, width: int) -> int:
        """One of a few widths, so that a few graphs serve every round."""
        usual = self.depths[-1] + 1
        return usual if width <= usual else min(1 << (width - 1).bit_length(), self.round_width)


def choose_speculation(settings: Settings, components: set[str]) -> Speculation:
    ngram = min(settings.ngram_draft_tokens, MAX_ROUND_TOKENS // settings.max_concurrency - 1)
    present = [name for name in _BEST_FIRST if name in components]
    if settings.spec == "off" or (settings.spec == "auto" and not present):
        return Speculation(None, (0,), ngram)
    if settings.spec == "auto":
        if present[0] == "mtp":
            most = min(settings.draft_tokens or MAX_MTP_DRAFTS, MAX_MTP_DRAFTS)
            return Speculation("mtp", tuple(range(most + 1)), ngram)
        most = settings.draft_tokens or 7
        return Speculation(present[0], tuple(sorted({0, most // 2, most})), ngram)
    if settings.spec not in present:
        cures = [f"use --spec {name}" for name in (*present, "off")]
        if settings.spec != "mtp":
            cures.insert(0, "name one with --drafter")
        raise SettingsError(f"the model has no {settings.spec} drafter; {' or '.join(cures[:2])}")
    depth = settings.draft_tokens or (3 if settings.spec == "mtp" else 7)
    return Speculation(settings.spec, (depth,), ngram)
