"""What `--prefill-precision` means for each weight, on the device at hand."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence

from capyflash.device.devices import Device
from capyflash.executor.attention_check import eight_bit_attention_works
from capyflash.executor.product_check import LOSSY, int8_experts_work, products_work
from capyflash.formats.matrix import Format
from capyflash.model.text import TextModel
from capyflash.ops.int8 import PEAK_BYTES
from capyflash.ops.nvfp4 import Nvfp4Prefill
from capyflash.ops.weight import Weight
from capyflash.runtime.settings import PrefillPrecision

log = logging.getLogger(__name__)


def set_prefill_precision(
    weights: Sequence[Weight], asked: PrefillPrecision, device: Device, banks: Sequence[Weight] = ()
) -> None:
    """`banks` hold experts, for which there are only int8 products."""
    offered = device.fast_precisions

    @functools.cache
    def works(precision: str) -> bool:
        if not (passed := products_work(precision, device.torch)):
            log.warning("%s has no working %s products, and does without", device.torch, precision)
        return passed

    @functools.cache
    def works_for_experts(precision: str) -> bool:
        if not (passed := int8_experts_work(device.torch)):
            log.warning("%s has no working int8 experts, and does without", device.torch)
        return passed

    choices = [(w, _first(_candidates(w, asked, offered), works)) for w in weights]
    for bank in banks:
        best = [name for name in _candidates(bank, asked, offered) if name != "nvfp4"][:1]
        choices.append((bank, _first([name for name in best if name == "int8"], works_for_experts)))
    shares: Counter[str] = Counter()
    for weight, precision in choices:
        weight.lossy = LOSSY[precision](weight) if precision in LOSSY else None
        shares[precision] += weight.elements
    if asked == "nvfp4" and not any(map(Nvfp4Prefill.takes, weights)):
        log.warning("--prefill-precision nvfp4 needs NVFP4 weights, and this model has none")
    if set(shares) - {"bf16"}:
        parts = (f"{size / shares.total():.0%} in {name}" for name, size in shares.most_common())
        log.info("long prompts are read %s; --prefill-precision bf16 rounds less", ", ".join(parts))


def set_attention_precision(model: TextModel, asked: PrefillPrecision, device: Device) -> None:
    """Over a quantised cache, every precision but `bf16` attends to long prompts in 8 bits."""
    layers = model.attentions
    if not layers or asked == "bf16" or (asked == "auto" and not device.fast_precisions):
        return
    works = eight_bit_attention_works(layers[0].cache.format, layers[0].head_size, device.torch)
    for layer in layers:
        layer.eight_bits = works


def precisions_without_int8(
    weights: Sequence[Weight], asked: PrefillPrecision, device: Device
) -> list[str]:
    """What 0.1 chose under the same command line, and put in the fingerprints of stored files.

    It had no int8, so where that is asked for now, `--profile auto` left the choice to `auto`.
    """
    offered = tuple(name for name in device.fast_precisions if name != "int8")
    works = functools.cache(functools.partial(products_work, device=device.torch))
    asked = "auto" if asked == "int8" else asked
    return [_first(_candidates(weight, asked, offered), works) for weight in weights]


def bank_table_bytes(banks: Sequence[Weight], asked: PrefillPrecision) -> int:
    """The most that int8 products keep beside these banks, on any GPU."""
    taken = (bank for bank in banks if "int8" in _candidates(bank, asked, ("int8",)))
    return PEAK_BYTES * sum(bank.outputs for bank in taken)


def _candidates(weight: Weight, asked: PrefillPrecision, offered: tuple[str, ...]) -> list[str]:
    """The precisions to try, best first. One that is asked for by name need not be offered."""
    if asked not in ("auto", "nvfp4"):
        return [asked] if asked != "bf16" and LOSSY[asked].takes(weight) else []
    four_bits = asked == "nvfp4" or (weight.activation_bits == 4 and "nvfp4" in offered)
    names = ["nvfp4"] if four_bits and Nvfp4Prefill.takes(weight) else []
    if names or weight.activation_bits <= 8:
        names += _in_eight_bits(weight, offered or ("fp8",) * (asked == "nvfp4"))
    return names


def _in_eight_bits(weight: Weight, offered: tuple[str, ...]) -> list[str]:
    formats = [segment.format for segment in weight.segments]
    # A file says only how far activations may be rounded, so finer weights stay as they are.
    keeps_weights = {
        "fp8": all(f.bits <= 4 or f in (Format.FP8, Format.FP8_GROUPS) for f in formats),
        "int8": Format.DENSE not in formats,
    }
    names = [name for name in offered if keeps_weights.get(name) and LOSSY[name].takes(weight)]
    if any(format.is_gguf for format in formats):
        names.sort(key=lambda name: name != "int8")
    return names


def _first(names: list[str], works: Callable[[str], bool]) -> str:
    return next(filter(works, names), "bf16")
