"""The CUDA extension, bound in `csrc/binding/`. Each op's contract is in `capyflash.ops`.

A function checks the dtype, shape and strides of its tensors, enqueues its kernels on `stream`,
and returns. It allocates nothing, so it can be captured in a CUDA graph. Objects hold bare
pointers: their makers keep the tensors alive.
"""

from collections.abc import Sequence
from enum import Enum

from torch import Tensor

# The device.

TARGETS: str
MAILBOX_COUNTERS: int
BULK_SIGNALS: int

def load_kernels() -> int: ...
def bind_device(index: int) -> None: ...
def set_device_flags(flags: int) -> None: ...
def set_stack_bytes(size: int) -> None: ...
def pin(host: int, size: int) -> int: ...
def unpin(host: int) -> None: ...
def allocate_pinned(size: int) -> int: ...
def free_pinned(host: int) -> None: ...
def read_all(data: Tensor, sink: Tensor, blocks: int, shared_bytes: int, stream: int) -> None: ...

# Packed weights.

class Format(Enum):
    DENSE = ...
    FP8 = ...
    NVFP4 = ...
    Q4 = ...
    Q5 = ...
    Q6 = ...
    Q8 = ...
    FP8_GROUPS = ...
    Q4_ZEROS = ...

class Epilogue(Enum):
    BF16 = ...
    FLOAT = ...
    SWIGLU = ...

class Weight:
    def __init__(
        self,
        segments: Sequence[tuple[Format | int, int, Tensor]],
        factors: Tensor,
        outputs: int,
        inputs: int,
        interleaved: bool,
    ) -> None: ...

def gemm(
    weight: Weight, x: Tensor, out: Tensor, epilogue: Epilogue, parts: int, sms: int, stream: int
) -> None: ...
def expand(weight: Weight, out: Tensor, stream: int) -> None: ...
def embed(weight: Weight, tokens: Tensor, first_id: int, out: Tensor, stream: int) -> None: ...
def swiglu(gate_up: Tensor, out: Tensor, stream: int) -> None: ...

# Experts.

class Routing:
    def __init__(
        self,
        experts: int,
        visit_experts: Tensor,
        visit_gates: Tensor,
        group_experts: Tensor,
        group_visits: Tensor,
    ) -> None: ...

def route(scores: Tensor, routing: Routing, stream: int) -> None: ...
def experts_swiglu(bank: Weight, routing: Routing, x: Tensor, out: Tensor, stream: int) -> None: ...
def experts_down(bank: Weight, routing: Routing, x: Tensor, out: Tensor, stream: int) -> None: ...

# Products in 8 or 4 bits.

class Rounded:
    def __init__(
        self,
        rounding: str,
        codes: Tensor,
        group_scales: Tensor | None,
        factors: Tensor,
        columns: int,
    ) -> None: ...

class Factors:
    def __init__(self, of_tokens: Tensor, of_columns: Tensor) -> None: ...

def round_tokens(x: Tensor, out: Rounded, stream: int) -> None: ...
def round_swiglu(gate_up: Tensor, factors: Factors | None, out: Rounded, stream: int) -> None: ...
def expand_fp8(weight: Weight, scales: Tensor, out: Tensor, stream: int) -> None: ...
def repack_fp4(weight: Weight, out: Rounded, stream: int) -> None: ...
def apply_factors(product: Tensor, factors: Factors, stream: int) -> None: ...
def find_int8_peaks(weight: Weight, peaks: Tensor, stream: int) -> None: ...
def expand_int8(weight: Weight, peaks: Tensor, out: Rounded, stream: int) -> None: ...
def int8_gemm(
    x: Rounded, weight: Rounded, out: Tensor, swiglu: bool, wide: bool, stream: int
) -> None: ...
def int8_experts_swiglu(
    bank: Weight, peaks: Tensor, routing: Routing, x: Rounded, out: Tensor, stream: int
) -> None: ...
def int8_experts_down(
    bank: Weight, peaks: Tensor, routing: Routing, x: Rounded, out: Tensor, stream: int
) -> None: ...

# Norms, and the drafters' moves of rows.

def add_norm(
    parts: Tensor,
    peer: Tensor | None,
    residual: Tensor | None,
    gain: Tensor,
    eps: float,
    total: Tensor,
    normed: Tensor | None,
    rounded: Rounded | None,
    stream: int,
) -> None: ...
def sum_parts(parts: Tensor, out: Tensor, stream: int) -> None: ...
def block_convolution(
    z: Tensor, offsets: Tensor, base: Tensor, side: int, width: int, out: Tensor, stream: int
) -> None: ...
def join_normed(
    left: Tensor,
    hidden: Tensor,
    spans: Tensor | None,
    gain: Tensor,
    eps: float,
    scratch: Tensor,
    out: Tensor,
    stream: int,
) -> None: ...
def last_rows(x: Tensor, spans: Tensor, width: int, out: Tensor, stream: int) -> None: ...
def save_rows(x: Tensor, spans: Tensor, width: int, states: Tensor, stream: int) -> None: ...

# Attention.

class Codec(Enum):
    BF16 = ...
    INT8 = ...
    FP8 = ...
    INT4 = ...
    FP4 = ...
    LLOYD4 = ...

class KvCache:
    def __init__(
        self,
        memory: Tensor,
        table: Tensor | None,
        heads: int,
        head_dim: int,
        key: Codec,
        value: Codec,
        rotate_values: bool,
    ) -> None: ...

def store_kv(
    qkv: Tensor,
    factors: Factors | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    eps: float,
    frequencies: Tensor,
    rope_scale: float,
    offsets: Tensor | None,
    spans: Tensor,
    width: int,
    prefill: bool,
    skipped: Tensor | None,
    cache: KvCache,
    queries: Tensor,
    stream: int,
) -> None: ...
def keep_paths(spans: Tensor, caches: list[KvCache], stream: int) -> None: ...
def attend(
    queries: Tensor,
    gate: Tensor | None,
    factors: Factors | None,
    spans: Tensor,
    width: int,
    prefill: bool,
    skipped: Tensor | None,
    cache: KvCache,
    window: int,
    causal: bool,
    byte_pages: Tensor | None,
    first_page: int,
    stop_page: int,
    splits: int,
    blocks: int,
    spans_at_once: int,
    span_results: int,
    row_results: int,
    partials: Tensor,
    log_sums: Tensor,
    out: Tensor | None,
    rounded: Rounded | None,
    stream: int,
) -> None: ...

# Gated DeltaNet.

class DeltaRule:
    def __init__(
        self,
        key_heads: int,
        value_heads: int,
        gates: Tensor,
        convolution: Tensor,
        decay_rate: Tensor,
        dt_bias: Tensor,
        gain: Tensor,
        eps: float,
    ) -> None: ...

class DeltaState:
    def __init__(self, matrix: Tensor, is_half: bool, history: Tensor, records: Tensor) -> None: ...

def delta_round(
    x: Tensor,
    projected: Tensor,
    rule: DeltaRule,
    state: DeltaState,
    spans: Tensor,
    skipped: Tensor | None,
    width: int,
    out: Tensor,
    sms: int,
    stream: int,
) -> None: ...
def delta_prefill_bytes(rule: DeltaRule, blocks: int) -> int: ...
def delta_prefill(
    x: Tensor,
    projected: Tensor,
    factors: Factors | None,
    rule: DeltaRule,
    state: DeltaState,
    spans: Tensor,
    blocks: Tensor,
    is_short: bool,
    scratch: Tensor,
    out: Tensor,
    rounded: Rounded | None,
    stream: int,
) -> None: ...

# Sampling.

class SamplerState:
    def __init__(
        self, rules: Tensor, bias: Tensor, last_seen: Tensor, counts: Tensor, outputs: Tensor
    ) -> None: ...

class Draws:
    def __init__(
        self,
        state: SamplerState,
        spans: Tensor,
        tokens: Tensor,
        skipped: Tensor | None,
        first_column: int,
        columns: int,
        mask_numbers: Tensor | None,
        masks: Tensor | None,
    ) -> None: ...

def count_outputs(state: SamplerState, spans: Tensor, tokens: Tensor, stream: int) -> None: ...
def top_candidates(
    logits: Tensor,
    ids: Tensor,
    token_count: int,
    draws: Draws,
    least: int,
    raw: bool,
    adjusted: Tensor | None,
    slices: Tensor,
    out: Tensor,
    stream: int,
) -> None: ...
def pick(candidates: Tensor, draws: Draws, out: Tensor, stream: int) -> None: ...
def add_scores(
    logits: Tensor,
    ids: Tensor,
    token_count: int,
    first_id: int,
    tokens: Tensor,
    candidates: Tensor,
    stream: int,
) -> None: ...
def weigh_digits(
    logits: Tensor,
    ids: Tensor,
    draws: Draws,
    best: Tensor,
    searches: Tensor,
    by_mass: bool,
    digit: int,
    bins: Tensor,
    stream: int,
) -> None: ...
def choose_digit(
    bins: Tensor, draws: Draws, by_mass: bool, digit: int, searches: Tensor, stream: int
) -> None: ...
def best_with_noise(
    logits: Tensor,
    ids: Tensor,
    draws: Draws,
    best: Tensor,
    searches: Tensor,
    out: Tensor,
    stream: int,
) -> None: ...
def pick_wide(winners: Tensor, draws: Draws, out: Tensor, stream: int) -> None: ...

# Draft trees.

class Lattice:
    def __init__(self, tokens: Tensor, chances: Tensor) -> None: ...

def score_lattice(
    candidates: Tensor,
    width: int,
    hidden: Tensor | None,
    predecessor: Tensor | None,
    successor: Tensor | None,
    token_count: int,
    draws: Draws,
    out: Lattice,
    stream: int,
) -> None: ...
def grow_tree(
    lattice: Lattice,
    depths: Tensor,
    offered_tokens: Tensor,
    offered_parents: Tensor,
    offered_chances: Tensor,
    branches: bool,
    spans: Tensor,
    tokens: Tensor,
    skipped: Tensor,
    stream: int,
) -> None: ...

# The link between two ranks.

class Mailbox:
    def __init__(
        self,
        outbox: int,
        inbox: int,
        inbox_on_host: bool,
        gave_up: int,
        uses: Tensor,
        rank: int,
        width: int,
        patience_ns: int,
    ) -> None: ...

class BulkExchange:
    def __init__(
        self, own_signals: int, peer_signals: int, sending: int, receiving: int
    ) -> None: ...
    def start(
        self, own: Tensor, outbox: int, inbox: int, other: Tensor | None, pieces: int, stream: int
    ) -> None: ...
    def finish(self, stream: int) -> None: ...

def create_shareable(size: int) -> int: ...
def map_shareable(descriptor: int, size: int) -> int: ...
def unmap_shareable(address: int, size: int) -> None: ...
def mailbox_bytes(width: int) -> int: ...
def exchange_add_norm(
    mailbox: Mailbox,
    parts: Tensor,
    residual: Tensor | None,
    gain: Tensor,
    eps: float,
    total: Tensor,
    normed: Tensor,
    stream: int,
) -> None: ...
def gather_candidates(mailbox: Mailbox, candidates: Tensor, out: Tensor, stream: int) -> None: ...
def pack_payload(x: Tensor, out: Tensor, stream: int) -> None: ...
def add_payloads(first: Tensor, second: Tensor, out: Tensor, stream: int) -> None: ...
