"""`capyflash perplexity`: scores a text with the engine that serves."""

import json
import math
from importlib.resources import files
from typing import Any

import msgspec
from torch import Tensor

from capyflash.api import locate
from capyflash.cli.arguments import Arguments
from capyflash.cli.progress import loading_bar, progress
from capyflash.cli.scoring import Comparison, Hear, Likelihood, predict
from capyflash.engine.core import Core
from capyflash.errors import ModelError, SettingsError
from capyflash.executor.assembly import open_model
from capyflash.flags.table import DEFAULT_WINDOW
from capyflash.frontend.files import TextFiles
from capyflash.frontend.tokenizer import Tokenizer
from capyflash.runtime.settings import Settings
from capyflash.weights.vocabulary import read_vocabulary

_PLACEMENT = (
    *("tp", "device", "devices", "tp_split", "tp_mailbox", "tp_peer_access"),
    *("cuda_graph", "cuda_sync"),
    *("vram_headroom_mib", "prefill_chunk"),
)


class _Model:
    """One side of a measurement, before its weights are loaded."""

    def __init__(self, settings: Settings, text: str, max_tokens: int | None):
        self.settings = settings = locate(settings)
        checkpoint, config = open_model(settings)
        side_files = TextFiles.read(checkpoint.resource, checkpoint.configs["text"])
        if side_files.tokenizer is None:
            raise ModelError(f"{checkpoint.name} has no tokenizer.json; score a model that has")
        tokenizer = Tokenizer(side_files.tokenizer, side_files.tokenizer_config)
        self.name = checkpoint.name
        self.tokens = [*tokenizer.start, *tokenizer.encode_markup(text)][:max_tokens]
        self.token_count = read_vocabulary(checkpoint, config.vocab_size).count
        self.longest_window = settings.max_context or config.max_position_embeddings

    def score(self, window: int, stride: int, also: Hear | None = None) -> Likelihood:
        context = self.settings.max_context or min(window, len(self.tokens))
        settings = msgspec.structs.replace(self.settings, max_context=context, prefix_reuse=False)
        likelihood = Likelihood()
        with (
            loading_bar(),
            Core(settings) as core,
            progress(f"Scoring {self.name}", len(self.tokens) - 1) as advance,
        ):

            def hear(logits: Tensor, targets: Tensor) -> None:
                likelihood.add(logits, targets)
                if also:
                    also(logits, targets)
                advance(len(targets))

            predict(core, self.tokens, window, stride, hear)
        if not math.isfinite(likelihood.perplexity):
            raise ModelError(f"{self.name} gives no finite perplexity; its weights are damaged")
        return likelihood


def run(arguments: Arguments) -> None:
    text = arguments.read_file("text")
    figures = measure(
        arguments.settings(),
        default_corpus() if text is None else text,
        **arguments.pick(["window", "stride", "max_tokens", "against"]),
    )
    if arguments.flags["json"]:
        print(json.dumps(figures))
        return
    for name, value in figures.items():
        print(f"{name:<20}{value:.6g}" if isinstance(value, float) else f"{name:<20}{value}")


def default_corpus() -> str:
    return files("capyflash.cli").joinpath("corpus.txt").read_text("utf-8")


def measure(
    settings: Settings,
    text: str,
    *,
    window: int | None = None,
    stride: int | None = None,
    max_tokens: int | None = None,
    against: str | None = None,
) -> dict[str, Any]:
    model = _Model(settings, text, max_tokens)
    if len(model.tokens) < 2:
        raise SettingsError("the text has fewer than two tokens; give a longer --text")
    reference = against and _Model(_as_stored(settings, against), text, max_tokens)
    longest = min(side.longest_window for side in (model, reference) if side)
    window = window or min(DEFAULT_WINDOW, longest)
    stride = stride or window // 2
    if window > longest:
        raise SettingsError(f"--window {window} exceeds the context of {longest}; lower it")
    if stride > window:
        raise SettingsError(f"--stride {stride} would skip text; make it at most {window}")

    figures: dict[str, Any] = {"model": model.name, "window": window, "stride": stride}
    if not reference:
        ours = model.score(window, stride)
        return figures | {"tokens": ours.tokens, "perplexity": ours.perplexity}
    if (reference.tokens, reference.token_count) != (model.tokens, model.token_count):
        raise SettingsError(f"{reference.name} has another tokenizer; choose another for --against")
    with Comparison(len(model.tokens) - 1, model.token_count) as comparison:
        theirs = reference.score(window, stride, lambda logits, _: comparison.keep(logits))
        ours = model.score(window, stride, lambda logits, _: comparison.compare(logits))
    return figures | {
        "tokens": ours.tokens,
        "perplexity": ours.perplexity,
        "against": reference.name,
        "against_perplexity": theirs.perplexity,
        "kl_divergence": comparison.kl_divergence,
        "top1_agreement": comparison.top1_agreement,
    }


def _as_stored(settings: Settings, model: str) -> Settings:
    """On the same devices, with no flag that could change a prediction."""
    placement = {name: getattr(settings, name) for name in _PLACEMENT}
    return Settings(model=model, prefill_precision="bf16", **placement)
