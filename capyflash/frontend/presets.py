"""The sampling that a request gets where neither it nor a flag has chosen."""

import logging
import secrets
from dataclasses import replace
from typing import Any

from capyflash.errors import RequestError
from capyflash.frontend.files import TextFiles
from capyflash.frontend.options import Options
from capyflash.runtime.sampling import Sampling

log = logging.getLogger(__name__)

_DEFAULT_TOP_K = 20
_EVERY_TOKEN = 2**31 - 1
_CONFIGURED = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "repeat_last_n",
)
# Qwen's releases ship their preset for thinking. Taking it would override the one for not thinking.
_QWENS_OWN = {"temperature": 1.0, "top_p": 0.95, "top_k": 20}


def model_defaults(files: TextFiles) -> Options:
    """What the model's author chose in `generation_config.json`."""
    config = files.generation_config
    stock = _QWENS_OWN if str(files.model_config.get("model_type")).startswith("qwen") else {}
    chosen: dict[str, Any] = {
        name: config[name]
        for name in _CONFIGURED
        if config.get(name) not in (None, stock.get(name))
    }
    if config.get("do_sample") is False:
        chosen["temperature"] = 0.0
    if chosen.get("top_k") == 0:  # That is how `transformers` keeps every token.
        chosen["top_k"] = -1
    defaults = Options()
    for name, value in chosen.items():
        try:
            defaults = replace(defaults, **{name: value})
            log.info("The model's own sampling makes %s default to %s", name, value)
        except RequestError as error:
            log.info("The model's own sampling is not followed in this: %s", error)
    return defaults


def choose_sampling(
    options: Options, logit_bias: dict[int, float], *, greedy: bool, thinking: bool, experts: bool
) -> Sampling:
    """Fills what is still open from Qwen's presets."""
    repeatable = options.seed is not None
    if greedy:
        return Sampling(logit_bias=logit_bias, repeatable=repeatable)
    temperature, top_p, presence = (1.0, 0.95, 1.5 * experts) if thinking else (0.7, 0.8, 1.5)
    if options.temperature == 0 or options.output_format:
        presence = 0.0  # A penalty would change the argmax, and fight JSON's punctuation.
    top_k = options.top_k or _DEFAULT_TOP_K
    return Sampling(
        logit_bias=logit_bias,
        repetition_penalty=_chosen(options.repetition_penalty, 1.0),
        presence_penalty=_chosen(options.presence_penalty, presence),
        frequency_penalty=_chosen(options.frequency_penalty, 0.0),
        top_k=_EVERY_TOKEN if top_k == -1 else min(top_k, _EVERY_TOKEN),
        temperature=_chosen(options.temperature, temperature),
        min_p=_chosen(options.min_p, 0.0),
        top_p=_chosen(options.top_p, top_p),
        seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
        repeatable=repeatable,
    )


def _chosen(value: float | None, preset: float) -> float:
    return float(preset if value is None else value)
