"""What `--prefill-precision` means for each weight, on the device at hand."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from capyflash.device.devices import Device
from capyflash.device.extension import activation_dtype
from capyflash.executor.attention_check import eight_bit_attention_works
from capyflash.formats.matrix import Format
from capyflash.model.text import TextModel
from capyflash.ops.fp8 import Fp8Prefill
from capyflash.ops.int8 import PEAK_BYTES, Int8Prefill, Int8Product
from capyflash.ops.linear import linear
from capyflash.ops.nvfp4 import Nvfp4Prefill
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS, expanded
from capyflash.ops.weight import Weight
from capyflash.runtime.settings import PrefillPrecision
from capyflash.weights.rounding import quantise

log = logging.getLogger(__name__)

_LOSSY: dict[str, type[Nvfp4Prefill | Fp8Prefill | Int8Prefill]] = {
    "nvfp4": Nvfp4Prefill,
    "fp8": Fp8Prefill,
    "int8": Int8Prefill,
}
_TRIAL_FORMATS = {"bf16": Format.Q4, "nvfp4": Format.NVFP4, "fp8": Format.FP8, "int8": Format.Q4}
_TRIAL_SHAPE = (288, 512)
_TIMED_SIZE, _TIMED_CALLS = 4096, 8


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

    choices = [(w, _first(_candidates(w, asked, offered), works)) for w in weights]
    for bank in banks:
        best = [name for name in _candidates(bank, asked, offered) if name != "nvfp4"][:1]
        choices.append((bank, _first([name for name in best if name == "int8"], works)))
    shares: Counter[str] = Counter()
    for weight, precision in choices:
        weight.lossy = _LOSSY[precision](weight) if precision in _LOSSY else None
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
        return [asked] if asked != "bf16" and _LOSSY[asked].takes(weight) else []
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
    names = [name for name in offered if keeps_weights.get(name) and _LOSSY[name].takes(weight)]
    if any(format.is_gguf for format in formats):
        names.sort(key=lambda name: name != "int8")
    return names


def _first(names: list[str], works: Callable[[str], bool]) -> str:
    return next(filter(works, names), "bf16")


def products_work(precision: str, device: torch.device) -> bool:
    """Whether this GPU has such a product, and it agrees with the CPU's rounding."""
    generator = torch.Generator().manual_seed(0)
    x, values = (
        torch.randn(rows, _TRIAL_SHAPE[1], generator=generator)
        for rows in (EXPAND_ABOVE_TOKENS + 9, _TRIAL_SHAPE[0])
    )
    # Sizes differ from group to group, so that a scale in the wrong place shows.
    x = (x * torch.rand(len(x), 32, generator=generator).repeat_interleave(16, 1)).bfloat16()
    results = []
    for place in (torch.device("cpu"), device):
        try:
            weight = _trial_weight(values.to(place), precision)
            own = x.to(place, activation_dtype(place))
            products = [expanded(weight, len(x))]
            if isinstance(weight.lossy, Int8Prefill) and own.is_cuda:
                # Each shape of tile is a kernel of its own, and a product's size picks one.
                products = [Int8Product(weight.lossy.expand(), wide) for wide in (False, True)]
            results += [linear(own, product).float().cpu() for product in products]
        except (RuntimeError, ValueError):
            return False
    want, *others = results
    return all((got - want).norm() < 0.03 * want.norm() for got in others)


def product_rates(device: torch.device) -> dict[str, float]:
    """The TFLOP/s of each prefill product that works on this GPU, its tokens' rounding included."""
    values = torch.randn(_TIMED_SIZE, _TIMED_SIZE, device=device)
    x, rates = values.bfloat16(), {}
    for precision in ("bf16", "int8", "fp8", "nvfp4"):
        if not products_work(precision, device):
            continue
        product = expanded(_trial_weight(values, precision), len(x))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        linear(x, product)
        start.record()
        for _ in range(_TIMED_CALLS):
            linear(x, product)
        end.record()
        end.synchronize()
        rates[precision] = 2 * _TIMED_SIZE**3 * _TIMED_CALLS / start.elapsed_time(end) / 1e9
    return rates


def _trial_weight(values: torch.Tensor, precision: str) -> Weight:
    matrix = quantise(values, _TRIAL_FORMATS[precision])
    weight = Weight([(matrix.format, len(values))], values.shape[1], values.device)
    weight.place(torch.empty(weight.nbytes, dtype=torch.uint8, device=values.device))
    weight.fill(0, matrix)
    weight.lossy = _LOSSY[precision](weight) if precision in _LOSSY else None
    return weight
