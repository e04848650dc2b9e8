"""Times the matrix products that a prefill may use."""

import torch

from capyflash.device.devices import Device
from capyflash.doctor.finding import Verdict
from capyflash.executor.product_check import product_rates


def products(gpu: torch.device) -> Verdict:
    device = Device(gpu, 1, "spin")
    with device.bound():
        return judge_rates(product_rates(gpu), device.fast_precisions)


def judge_rates(rates: dict[str, float], expected: tuple[str, ...]) -> Verdict:
    """`rates` has the TFLOP/s of the products that came out right."""
    detail = ", ".join(f"{name} {rate:.0f} TFLOP/s" for name, rate in rates.items())
    if "bf16" not in rates:
        return Verdict("failed", "BF16 products are wrong")
    if broken := [name for name in expected if name not in rates]:
        cure = "prefill falls back to a slower product; a newer torch or driver may have this one"
        return Verdict("warning", f"{detail}; no working {' or '.join(broken)}", cure)
    return Verdict("ok", detail)
