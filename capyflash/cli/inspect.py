"""`capyflash inspect`: what a model holds, and what of it can run. Loads no weights."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from capyflash.cli.arguments import Arguments
from capyflash.errors import CapyflashError, ModelError
from capyflash.executor.assembly import Assembly
from capyflash.formats.matrix import Format
from capyflash.formats.packing import COLUMN_UNIT, TILE_ROWS, tile_bytes
from capyflash.runtime.settings import Settings
from capyflash.weights.architecture import Architecture
from capyflash.weights.checkpoint import Checkpoint
from capyflash.weights.open import check_recipe, headers_of, open_outline
from capyflash.weights.parameters import Parameter, list_parameters
from capyflash.weights.quantised import QuantisedCheckpoint
from capyflash.weights.recipes import find_recipe
from capyflash.weights.sizing import SizingCheckpoint
from capyflash.weights.vocabulary import read_vocabulary

_UNREADABLE = "unreadable"


def run(arguments: Arguments) -> None:
    flags = arguments.flags
    with headers_of(flags["model"], flags.get("drafter")) as paths:
        checkpoint = open_outline(*paths)
        if "quantize" in flags:
            recipe = check_recipe(find_recipe(flags["quantize"]), checkpoint)
            checkpoint = QuantisedCheckpoint(checkpoint, recipe)
        facts = describe(SizingCheckpoint(checkpoint), with_parameters=flags["parameters"])
    print(json.dumps(facts) if flags["json"] else "\n".join(_lines(facts)))


def describe(checkpoint: Checkpoint, with_parameters: bool = False) -> dict[str, Any]:
    model = Architecture.of(checkpoint.configs)
    text = model.text
    token_count = read_vocabulary(checkpoint, text.vocab_size).count
    parameters = list_parameters(model, checkpoint.proposal_rows)
    by_component: dict[str, list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        by_component[parameter.component].append(parameter)
    setups: dict[str, dict[str, Any]] = {"--tp 1": {}, "--tp 2": {"tp": 2}}
    setups |= {f"--spec {name}": {"spec": name} for name in model.drafting}
    if model.vision:
        setups["--vision"] = {"vision": True}
    facts = {
        "name": checkpoint.name,
        "architecture": text.model_type,
        "layers": dict(Counter(text.layers)),
        "hidden_size": text.hidden_size,
        "experts": text.num_experts,
        "tokens": token_count,
        "max_context": text.max_position_embeddings,
        "components": {name: _component(checkpoint, own) for name, own in by_component.items()},
        "runs": {flags: _trial(checkpoint, token_count, setup) for flags, setup in setups.items()},
    }
    if with_parameters:
        facts["parameters"] = {
            p.name: {"shape": p.shape, "formats": _format_names(checkpoint, p)} for p in parameters
        }
    return facts


def _component(checkpoint: Checkpoint, parameters: list[Parameter]) -> dict[str, Any]:
    """Weights by format, and the bytes of their codes and group scales."""
    formats: dict[str, Counter[str]] = defaultdict(Counter)
    error = None
    for parameter in (p for p in parameters if not p.twin):
        width = math.prod(parameter.shape[1:])
        try:
            for rows, format in _runs(checkpoint, parameter):
                weights = len(rows) * width
                size = weights * tile_bytes(format, COLUMN_UNIT) // (TILE_ROWS * COLUMN_UNIT)
                formats[_name(format)].update(weights=weights, bytes=size)
        except ModelError as caught:
            formats[_UNREADABLE].update(weights=math.prod(parameter.shape), bytes=0)
            error = error or str(caught)
    return {**sum(formats.values(), Counter(bytes=0)), "formats": formats, "error": error}


def _runs(checkpoint: Checkpoint, parameter: Parameter) -> list[tuple[range, Format]]:
    if parameter.is_matrix:
        return checkpoint.formats(parameter.name, parameter.matrix_shape)
    return [(range(parameter.shape[0]), Format.DENSE)]


def _format_names(checkpoint: Checkpoint, parameter: Parameter) -> list[str]:
    try:
        return [_name(format) for _, format in _runs(checkpoint, parameter)]
    except ModelError:
        return [_UNREADABLE]


def _name(format: Format) -> str:
    return "bf16" if format is Format.DENSE else format.name.lower()


def _trial(checkpoint: Checkpoint, token_count: int, setup: dict[str, Any]) -> dict[str, Any]:
    """Assembles each rank as a GPU would, so the verdict and the sizes are the engine's own."""
    settings = Settings(model=checkpoint.name, **setup)
    try:
        ranks = [
            Assembly(checkpoint, settings, rank, torch.device("meta"), token_count)
            for rank in range(settings.tp)
        ]
    except CapyflashError as error:
        return {"weight_bytes": None, "error": str(error)}
    return {"weight_bytes": [rank.loader.nbytes for rank in ranks], "error": None}


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    layers = " + ".join(f"{count} {kind}" for kind, count in facts["layers"].items())
    experts = f", {facts['experts']} experts" if facts["experts"] else ""
    yield facts["name"]
    yield f"{facts['architecture']}: {layers} layers of width {facts['hidden_size']}{experts}"
    yield f"{facts['tokens']:,} tokens, {facts['max_context']:,} positions"
    yield f"\n{'component':<11}{'format':<14}{'weights':>16}{'MiB':>12}"
    for name, component in facts["components"].items():
        for format, part in component["formats"].items():
            yield f"{name:<11}{format:<14}{part['weights']:>16,}{part['bytes'] / 2**20:>12,.1f}"
        if component["error"]:
            yield f"{'':<11}{component['error']}"
    yield ""
    for flags, trial in facts["runs"].items():
        if trial["error"]:
            yield f"{flags:<16}cannot run: {trial['error']}"
        else:
            sizes = " + ".join(f"{size / 2**20:,.0f}" for size in trial["weight_bytes"])
            yield f"{flags:<16}runs, with {sizes} MiB of weights on the GPU"
    if parameters := facts.get("parameters"):
        yield ""
        for name, entry in parameters.items():
            yield f"{name:<56}{list(entry['shape'])!s:<20}{' '.join(entry['formats'])}"
