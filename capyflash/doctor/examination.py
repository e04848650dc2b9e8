"""Which checks there are, and their order."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from capyflash.device.driver import INSTALL_DRIVER
from capyflash.doctor import machine
from capyflash.doctor.agreement import agreement
from capyflash.doctor.contexts import contexts
from capyflash.doctor.finding import Check, Finding
from capyflash.doctor.isolation import isolated
from capyflash.doctor.kernels.suite import FAMILIES, judge_family
from capyflash.doctor.pinning import FIX_PINNING, locked_memory
from capyflash.doctor.products import products
from capyflash.doctor.transports import transport
from capyflash.errors import SettingsError
from capyflash.executor.transports import grants_peer_access
from capyflash.ranks.cards import Card, find_cards

_CPU = torch.device("cpu")
_REPORT = "report this, with the output of `capyflash doctor --json`"
_FIX_KERNEL = f"rebuild the extension and undo any overclock; if it stays, {_REPORT}"
_FIX_PEER = "try iommu=pt, and turn PCIe ACS off; the engine falls back to the mailbox by itself"
_FIX_MAILBOX = "check the locked memory, and try iommu=pt; the engine falls back to NCCL by itself"
_FIX_NCCL = "NCCL_DEBUG=INFO says why; the engine needs NCCL only if the mailbox fails"
_NO_PEER_ACCESS = "absent, as is usual on GeForce cards; the mailbox does not need it"


def examine(devices: tuple[int, ...] | None) -> Iterator[Finding]:
    present = find_cards()
    cards = _chosen(present, devices)
    yield Check("driver", partial(machine.driver, present), INSTALL_DRIVER).run()
    for card in dict.fromkeys(cards):
        yield Check(f"GPU {card.index}", partial(machine.card, card), _REPORT).run()
        yield Check(f"GPU {card.index}: link", partial(machine.link, card), _REPORT).run()
    usable = [card for card in cards if not card.refusal]
    yield from _on_gpus(usable[0], usable[-1]) if usable else _on_the_cpu()


def _chosen(present: list[Card], devices: tuple[int, ...] | None) -> list[Card]:
    if devices is None:
        return sorted(present, key=lambda card: bool(card.refusal))[:2]
    if len(devices) > 2:
        raise SettingsError("--devices takes one card or two")
    for index in devices:
        # With no card at all the driver's check has more to say.
        if present and index not in range(len(present)):
            raise SettingsError(f"there is no GPU {index}: this machine has {len(present)}")
    return [present[index] for index in devices if present]


def _on_the_cpu() -> Iterator[Finding]:
    yield Check("locked memory", partial(locked_memory, _CPU), FIX_PINNING).run()
    for name in ("peer access", "kernels", "mailbox", "NCCL", "contexts"):
        yield Finding(name, "skipped", "no GPU that can run")
    alone = {"device": "cpu"}
    yield from isolated(
        [
            Check("gloo, on the CPU", partial(transport, "gloo", [_CPU, _CPU]), _REPORT),
            Check("tp 2 against tp 1", partial(agreement, {**alone, "tp": 2}, alone), _REPORT),
        ]
    )


def _on_gpus(first: Card, second: Card) -> Iterator[Finding]:
    """With one card, both ranks go on it. No process here ever touches two cards."""
    indices = (first.index, second.index)
    pair = [torch.device("cuda", index) for index in indices]
    yield from isolated([Check("locked memory", partial(locked_memory, pair[0]), FIX_PINNING)])
    for device in dict.fromkeys(pair):
        judges = {name: partial(judge_family, name, device) for name in FAMILIES}
        judges["model against the CPU"] = partial(
            agreement, {"device": device.index}, {"device": "cpu"}
        )
        judges["prefill products"] = partial(products, device)
        yield from isolated(
            Check(f"GPU {device.index}: {name}", judge, _FIX_KERNEL)
            for name, judge in judges.items()
        )
    yield from _transports(pair)
    yield from isolated([Check("contexts", partial(contexts, first, second), _REPORT)])
    split = partial(agreement, {"tp": 2, "devices": indices}, {"device": first.index})
    yield from isolated([Check("tp 2 against tp 1", split, f"use --tp 1, and {_REPORT}")])


def _transports(pair: list[torch.device]) -> list[Finding]:
    """One that works is enough, and makes the others' failures warnings."""
    granted = grants_peer_access(pair[0].index, pair[1].index)
    found: list[Finding] = []
    if granted:
        found += isolated(
            [Check("peer access", partial(transport, "peer-access", pair), _FIX_PEER)]
        )
    found += isolated([Check("mailbox", partial(transport, "mailbox", pair), _FIX_MAILBOX)])
    for name, peer_access in (("NCCL", True), ("NCCL without peer access", False)):
        found += isolated([Check(name, partial(transport, "nccl", pair, peer_access), _FIX_NCCL)])
        if found[-1].status == "ok":
            break
    if any(finding.status == "ok" for finding in found):
        found = [f if f.status == "ok" else replace(f, status="warning") for f in found]
    return found if granted else [Finding("peer access", "ok", _NO_PEER_ACCESS), *found]
