"""Which routes the mailbox may take between two cards."""

import torch

from capyflash.comm.connect import MailboxTransport
from capyflash.runtime.settings import Settings

NAMES = {"peer-access": "peer access", "mailbox": "the mailbox"}
SWITCHES = {"peer-access": "tp_peer_access", "mailbox": "tp_mailbox"}
"""The setting that rules each one out, and leaves the next."""


def grants_peer_access(first: int, second: int) -> bool:
    """What the driver says, which only a transfer can prove. Asking makes no CUDA context."""
    ways = ((first, second), (second, first))
    return first == second or all(torch.cuda.can_device_access_peer(*ends) for ends in ways)


def mailbox_transports(settings: Settings, devices: list[torch.device]) -> list[MailboxTransport]:
    """Those to try, best first."""
    if settings.tp == 1 or devices[0].type != "cuda" or not settings.tp_mailbox:
        return []
    if settings.tp_peer_access and grants_peer_access(*(device.index for device in devices)):
        return ["peer-access", "mailbox"]
    return ["mailbox"]
