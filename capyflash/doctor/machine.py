"""What can be said of the driver, the cards and their links without running anything on them."""

import shutil

import torch

from capyflash.device import smi
from capyflash.device.driver import INSTALL_DRIVER, LEAST_DRIVER, is_too_old, why_torch_sees_none
from capyflash.doctor.finding import Verdict
from capyflash.ranks.cards import Card

_MUCH_IN_USE_MIB = 1536
_LANE_GB_S = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.97, 5: 3.94, 6: 7.56}
_SLOW_LINK_GB_S = 10
"""The 27B's prefill moves 1.3 MB a token each way, so this caps it near 7,500 tok/s."""


def driver(cards: list[Card]) -> Verdict:
    if not shutil.which("nvidia-smi"):
        if cards:
            return Verdict("warning", "nvidia-smi is missing", "install the driver's utilities")
        cure = f"for a GPU, {INSTALL_DRIVER}"
        return Verdict("warning", "no GPU: there is no NVIDIA driver", cure)
    if not (boards := smi.boards()):
        return Verdict("failed", "the driver sees no GPU")
    if not cards:
        return Verdict("failed", *why_torch_sees_none(boards))
    if is_too_old(version := boards[0].driver):
        old = f"{version} is older than {LEAST_DRIVER}, which CUDA 13 needs"
        cure = f"install {LEAST_DRIVER} or later, unless torch and nvcc are both of CUDA 12"
        return Verdict("warning", old, cure)
    return Verdict("ok", f"{version}, torch {torch.__version__}")


def card(card: Card) -> Verdict:
    major, minor = card.capability
    free = "" if card.free_mib is None else f"{card.free_mib} free of "
    detail = f"{card.name}, compute capability {major}.{minor}, {free}{card.total_mib} MiB"
    detail += f", rated {card.bandwidth_gb_s:.0f} GB/s"
    if card.refusal:
        cause, _, cure = card.refusal.rpartition("; ")
        return Verdict("failed", f"{detail}: {cause}", cure)
    if card.free_mib is not None and card.total_mib - card.free_mib > _MUCH_IN_USE_MIB:
        cure = "other programs hold memory that the context could use; nvidia-smi lists them"
        return Verdict("warning", detail, cure)
    return Verdict("ok", detail)


def link(card: Card) -> Verdict:
    board = card.board
    if not (board and board.link_lanes and board.link_generation in _LANE_GB_S):
        return Verdict("skipped", "nvidia-smi does not describe it")
    speed = board.link_lanes * _LANE_GB_S[board.link_generation]
    detail = f"PCIe {board.link_generation} x{board.link_lanes}, at most {speed:.1f} GB/s"
    if board.card_generation and board.card_lanes:
        detail += f"; the card can do {board.card_generation} x{board.card_lanes}"
    if speed < _SLOW_LINK_GB_S:
        cure = "this slows prefill at --tp 2; use a slot wired to the CPU, with no riser"
        return Verdict("warning", detail, cure)
    return Verdict("ok", detail)
