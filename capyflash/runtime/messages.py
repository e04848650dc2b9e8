"""All that rank 0 ever tells a rank, and the few things that rank 1 says back."""

import functools
from enum import IntEnum
from typing import Literal, NamedTuple

import msgspec

from capyflash.runtime.picture import Picture
from capyflash.runtime.sampling import Sampling

MAX_PIECE_CUTS = 2


class Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    pass


class Survey(Message, frozen=True):
    """Lay the model out without reading it. Answered with a `Budget`."""

    token_count: int


class Connect(Message, frozen=True):
    """Join the other rank and test the link. Answered with `Done`, or `Refused` if it fails."""

    transport: Literal["gloo", "peer-access", "mailbox", "nccl"]
    address: str
    peer_access: bool = True
    """Whether NCCL may use it."""
    folder: str = ""
    """Where the ranks meet to map each other's memory."""


class Leave(Message, frozen=True):
    """Let the card's work run out, and exit."""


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
    prompt_length: int = 0
    prompt: bytes = b""
    """Its key in the prefix cache, if a repetition penalty or a shortlist needs the tokens."""
    window: int | None = None
    """The penalties see so many of the last tokens."""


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
    skipped: int = 0


class SwapOut(Message, frozen=True):
    """Copies a sequence's pages to host memory, so that others may use them."""

    seq_id: int
    pages: list[int]


class SwapIn(Message, frozen=True):
    seq_id: int
    pages: list[int]


class Piece(msgspec.Struct, array_like=True, frozen=True):
    """A run of one prompt's tokens."""

    seq_id: int
    start: int
    tokens: list[int]
    sample: bool
    cuts: dict[int, int | None] = {}
    """Positions inside it that a prompt may resume from, each with its place in `Store.STATE`."""
    pictures: tuple[Picture, ...] = ()
    """Those that these tokens are part of. One that the last piece began has no pixels."""
    scored: bool = False
    """Whether `ScoreRows` will follow."""


class Prefill(Message, frozen=True):
    """Pieces that need no expansion and have no pictures may come together, up to
    `MAX_ROUND_TOKENS` in all."""

    pieces: list[Piece]


class Drafts(msgspec.Struct, array_like=True, frozen=True):
    """A tree, likeliest first. Parent 0 is the anchor, and parent `n` the n-th draft."""

    tokens: list[int] = []
    parents: list[int] = []
    chances: list[float] = []
    """Each given its parent."""


class Row(msgspec.Struct, array_like=True, frozen=True):
    """One sequence in a round. The model has consumed `start` tokens; the next is the anchor."""

    seq_id: int
    start: int
    anchor: int
    new_tokens: list[int]
    """Outputs since its last round."""
    commit: int = 0
    skipped: int = 0
    """With `commit`, the path that its last round kept; see `Span`."""
    count: int = 1
    depth: int = 0
    """How far the drafter looks for it. With 0, the offers are its drafts."""
    offers: Drafts = msgspec.field(default_factory=Drafts)


class Round(Message, frozen=True):
    """Commit, draft and verify. Plain decoding has a width of 1 and a depth of 0."""

    rows: list[Row]
    width: int
    depth: int
    branches: bool = False
    shows_drafts: bool = False
    """Bring the drafts back at once, so that the host can make their masks meanwhile."""
    is_under_way: bool = False
    """Whether the last `Draw` has started this very round."""


class Draw(Message, frozen=True):
    """Follows every `Prefill` and `Round`. Its rows of logits go by sequence and then by column."""

    masks: dict[int, bytes] = {}
    """For some rows, a bit for each token that may be drawn."""
    top_logprobs: int | None = None
    watched: dict[int, int] = {}
    """For some rows, a token besides the sample whose log-probability is needed."""
    runs_ahead: bool = False
    """After a plain round of one sequence: commit it, and start the next on the sample."""


class Scores(NamedTuple):
    """Log-probabilities after one column."""

    sample: float
    watched: float
    top: list[tuple[int, float]]


Children = tuple[tuple[int, ...], ...]


class Columns(NamedTuple):
    """One sequence's part of a step's result."""

    tokens: list[int]
    skipped: list[int]
    samples: list[int]
    """What was drawn after each column."""
    scores: list[Scores]

    def first(self, count: int) -> "Columns":
        """Without the padding."""
        return Columns(
            self.tokens[:count], self.skipped[:count], self.samples[:count], self.scores[:count]
        )

    def depths(self) -> list[int]:
        return [column - skipped.bit_count() for column, skipped in enumerate(self.skipped)]

    def children(self) -> Children:
        """Of each column, the likeliest last."""
        return _children(*self.skipped)


@functools.lru_cache(maxsize=256)
def _children(*skipped: int) -> Children:
    children: list[list[int]] = [[] for _ in skipped]
    for column, mask in enumerate(skipped[1:], 1):
        children[(~mask & (1 << column) - 1).bit_length() - 1].append(column)
    return tuple(map(tuple, children))


class GatherLogits(Message, frozen=True):
    """Bring one row of the last step's logits together."""

    index: int


class ScoreRows(Message, frozen=True):
    """Compute the logits of some of the last prefill chunk's tokens, and bring them together."""

    first: int
    stop: int


Step = (
    ScoreRows
    | Copy
    | Commit
    | Admit
    | MapPages
    | SwapOut
    | SwapIn
    | Prefill
    | Round
    | Draw
    | GatherLogits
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


class PeakMemory(Message, frozen=True):
    mib: float


class Done(Message, frozen=True):
    pass


class Loaded(Message, frozen=True):
    fingerprint: bytes
    earlier_fingerprint: bytes = b""
    precisions: frozenset[str] = frozenset()
    """Those in which it reads long prompts, after any fallback."""


class Refused(Message, frozen=True):
    reason: str
    record: int = 0


class Failed(Message, frozen=True):
    """A rank's last words."""

    kind: str
    reason: str


Reply = Budget | Loaded | PeakMemory | Done | Refused | Failed
