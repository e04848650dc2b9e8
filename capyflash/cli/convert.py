"""`capyflash convert`: any model that can be opened into a `.ninfer` file."""

import json
import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any

from capyflash.cli.arguments import Arguments
from capyflash.cli.progress import progress, stopping_cleanly
from capyflash.errors import SettingsError
from capyflash.model.config import dflash_config, text_config
from capyflash.ranks.selection import announce_devices
from capyflash.runtime.settings import Settings
from capyflash.weights.architecture import DRAFTER_COMPONENTS
from capyflash.weights.checkpoint import Checkpoint
from capyflash.weights.ninfer.convert import Conversion
from capyflash.weights.ninfer.directory import Directory
from capyflash.weights.ninfer.writer import check_destination, lay_out
from capyflash.weights.open import check_recipe, open_checkpoint, open_outline, resolve_pair
from capyflash.weights.recipes import Recipe, find_recipe

log = logging.getLogger(__name__)


def run(arguments: Arguments) -> None:
    flags = arguments.flags
    if "out" not in flags and not flags["dry_run"]:
        raise SettingsError("--out is missing; name the file to write, or add --dry-run")
    path = Path(os.path.expanduser(flags.get("out", "model.ninfer")))
    if not flags["dry_run"]:
        # Both are checked before anything is downloaded.
        check_destination(path)
        (device,) = announce_devices(Settings(model=flags["source"], **arguments.pick(["device"])))
    recipe = find_recipe(flags["recipe"])
    source = _open_source(flags, recipe)
    conversion = _plan(flags, recipe, source)
    if not flags["dry_run"]:
        if source.resource("tokenizer.json") is None:
            log.warning(
                "%s has no tokenizer.json, so the file will take only token ids", source.name
            )
        with stopping_cleanly(), progress("Converting", conversion.weight_bytes) as advance:
            conversion.write(path, device, advance)
        log.info("wrote %s", path)
    summary = summarise(path, conversion.plan.directory)
    print(json.dumps(summary) if flags["json"] else _table(summary))


def summarise(path: Path, directory: Directory) -> dict[str, Any]:
    formats: Counter[str] = Counter()
    for tensor in directory.tensors().values():
        formats[tensor.format] += tensor.bytes
    _, segments = lay_out(path, directory)
    proposal = ["proposal"] if directory.components["text"].proposal else []
    return {
        "components": [*directory.components, *proposal],
        "formats": dict(formats.most_common()),
        "tensor_bytes": formats.total(),
        "file_bytes": sum(segment.file_bytes for segment in segments),
        "files": len(segments),
        "objects": len(directory.objects),
        "bindings": len(directory.bindings),
        "uses": len(directory.uses),
    }


def _open_source(flags: dict[str, Any], recipe: Recipe) -> Checkpoint:
    """A dry run downloads no weights."""
    model, drafter, made_up = flags["source"], flags.get("drafter"), flags.get("random_weights")
    if flags["dry_run"] and not made_up:
        return open_outline(model, drafter)

    def vet(path: str, drafter: str | None) -> None:
        _plan(flags, recipe, open_checkpoint(path, random_weights="bf16", drafter=drafter))

    path, drafter = resolve_pair(model, drafter, not made_up, vet)
    return open_checkpoint(path, random_weights=made_up, drafter=drafter)


def _plan(flags: dict[str, Any], recipe: Recipe, source: Checkpoint) -> Conversion:
    for name in DRAFTER_COMPONENTS if "drafter" in flags else ():
        if name in source.configs:
            dflash_config(source.configs[name], text_config(source.configs["text"]))
    return Conversion(source, check_recipe(recipe, source), flags.get("components"))


def _table(summary: dict[str, Any]) -> str:
    sizes = summary["formats"] | {
        "tensors": summary["tensor_bytes"],
        "on disk": summary["file_bytes"],
    }
    lines = [f"{'components':<22}{', '.join(summary['components'])}"]
    lines += [f"{name:<22}{size:>14,} bytes{size / 1e9:8.2f} GB" for name, size in sizes.items()]
    return "\n".join(lines)
