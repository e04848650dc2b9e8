"""All that rank 0 ever tells a rank, and the few things that rank 1 says back."""

from enum import IntEnum
from typing import Literal

import msgspec

from capyflash.runtime.picture import Picture
from capyflash.runtime.sampling import Sampling


class Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    pass


class Survey(Message, frozen=True):
    """Lay the model out without reading it. Answered with a `Budget`."""

    token_count: int


class Connect(Message, frozen=True):
    """Join the other rank and test the link. Answered with `Done`, or `Refused` if it fails."""

    transport: Literal["gloo", "mailbox", "nccl"]
    address: str
    peer_access: bool = True


class Plan(Message, frozen=True):
    """Read the weights and allocate this much. Answered with `Loaded`."""

    pages: int
    max_context: int
    device_states: int = 0
    host_states: int = 0
    host_pages: int = 0
    mixed: bool = False
    """Whether the ranks' devices differ in their arithmetic."""


class Store(IntEnum):
    PAGE = 0
    HOST_PAGE = 1
    SEQUENCE = 2
    """The state of a running sequence."""
    STATE = 3
    HOST_STATE = 4


Place = tuple[Store, int]


class Record(msgspec.Struct, array_like=True, frozen=True):
    place: Place
    tag: bytes
    """16 bytes that say what the row is; reading checks them."""
    targets: list[tuple[str, int]]
    """Each rank's file and offset."""


class Export(Message, frozen=True):
    """Write rows to files. This and the next two are answered with `Done` or `Refused`."""

    records: list[Record]
    in_background: bool
    """As whole new files, some time later; otherwise at once, into files that exist."""


class Import(Message, frozen=True):
    records: list[Record]


class Flush(Message, frozen=True):
    """Wait for background writes, for at most this long."""

    seconds: float | None


class MeasureMemory(Message, frozen=True):
    """Answered with `PeakMemory`."""


class Admit(Message, frozen=True):
    seq_id: int
    sampling: Sampling
    grids: tuple[tuple[int, int, int], ...] = ()
    """Each picture's first token, rows and columns."""


class MapPages(Message, frozen=True):
    """Sets a sequence's page table from entry `first` on."""

    seq_id: int
    first: int
    pages: list[int]


class Copy(Message, frozen=True):
    moves: list[tuple[Place, Place]]


class Commit(Message, frozen=True):
    """Fold in a sequence's last round, which gave `new_tokens`, so that its state can be copied."""

    seq_id: int
    start: int
    new_tokens: list[int]


class SwapOut(Message, frozen=True):
    """Copies a sequence's pages to host memory, so that others may use them."""

    seq_id: int
    pages: list[int]


class SwapIn(Message, frozen=True):
    seq_id: int
    pages: list[int]


class Prefill(Message, frozen=True):
    seq_id: int
    start: int
    tokens: list[int]
    sample: bool
    pictures: tuple[Picture, ...] = ()
    """Those that these tokens are part of. One that the last chunk began has no pixels."""


class Row(msgspec.Struct, array_like=True, frozen=True):
    """One sequence in a round. The model has consumed `start` tokens; the next is the anchor."""

    seq_id: int
    start: int
    commit: int
    """Inputs of its last round that were kept."""
    new_tokens: list[int]
    """Outputs since its last round, ending with the anchor."""
    host_drafts: list[int]
    """Drafts that the host has."""
    draft_count: int
    """Drafts to take from the drafter instead."""

    @property
    def count(self) -> int:
        return 1 + len(self.host_drafts) + self.draft_count


class Round(Message, frozen=True):
    """Commit, draft, verify, sample. Plain decoding has a width of 1 and a depth of 0."""

    rows: list[Row]
    width: int
    depth: int


class GatherLogits(Message, frozen=True):
    """Bring one row of the last step's logits together."""

    index: int


class ScoreRows(Message, frozen=True):
    """Compute the logits of some of the last prefill chunk's tokens, and bring them together."""

    first: int
    stop: int


Step = (
    ScoreRows | Copy | Commit | Admit | MapPages | SwapOut | SwapIn | Prefill | Round | GatherLogits
)
Query = Survey | Connect | Plan | MeasureMemory | Export | Import | Flush


class Budget(Message, frozen=True):
    """One rank's memory, in bytes. `free` is what its device had left when it was asked."""

    device_name: str
    free: int
    weights: int
    workspace: int
    per_sequence: int
    per_state: int
    per_page: int
    read_per_token: int
    """The weights that a plain decode step reads."""
    state_bytes: int
    """One sequence's recurrent state, which a step reads and writes."""
    arithmetic: str = ""
    """See `Device.arithmetic`."""
    short_tokens: int = 128


class PeakMemory(Message, frozen=True):
    mib: float


class Done(Message, frozen=True):
    pass


class Loaded(Message, frozen=True):
    fingerprint: bytes


class Refused(Message, frozen=True):
    reason: str
    record: int = 0


class Failed(Message, frozen=True):
    """A rank's last words."""

    kind: str
    reason: str


Reply = Budget | Loaded | PeakMemory | Done | Refused | Failed
