"""A million mailbox exchanges between two streams of one GPU, under random delays.

    python -m bench.mailbox_soak [--exchanges N]

Every word that either rank receives is checked. Exits 1 if one is wrong or a rank gives up.
These are the exchanges of a round, which rely on each word's own flag; prefill's larger sums go by
the copy engines and are not soaked.
"""

import argparse
import random
import sys
import time
from itertools import accumulate

import torch
from torch import Tensor

from capyflash.comm.mailbox import MailboxGroup
from capyflash.comm.routes import HostMemory
from capyflash.device.host_memory import shared_file
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.norm import Norm

WIDTH, CANDIDATES = 5120, 64
# A graph must be short enough to be queued whole, or its launch would wait for the other rank's.
SUMS, GATHERS = 100, 25
DELAY_PATTERNS = 8
PATIENCE_SECONDS = 5


def delay(rng: random.Random) -> None:
    """None half of the time; otherwise from a fraction of an exchange to twenty of them."""
    if rng.random() < 0.5:
        torch.cuda._sleep(int(10 ** rng.uniform(2, 5.3)))


def row_slices(rng: random.Random, exchanges: int) -> list[slice]:
    """Sizes are mixed, so that the mailbox's rows fall out of step with each other."""
    sizes = [1, 1, 1, 2, 3, 4, 8, 16, 33]
    counts = [MAX_ROUND_TOKENS, *rng.choices(sizes, k=exchanges - 1)]
    rng.shuffle(counts)
    return [slice(stop - n, stop) for n, stop in zip(counts, accumulate(counts), strict=True)]


class Script:
    """The exchanges that both ranks make in one turn, and what each rank puts into them."""

    def __init__(self, rng: random.Random):
        self.sum_rows, self.gather_rows = row_slices(rng, SUMS), row_slices(rng, GATHERS)
        self.norm = Norm(torch.ones(WIDTH, device="cuda"), 1e-6)
        tokens, rows = self.sum_rows[-1].stop, self.gather_rows[-1].stop
        self.shares = torch.zeros(2, tokens, WIDTH, dtype=torch.bfloat16, device="cuda")
        self.keys = torch.zeros(2, rows, CANDIDATES, dtype=torch.int64, device="cuda")

    def renew(self) -> None:
        """New values each turn expose a stale word. Their sums are exact in BF16."""
        self.shares.copy_(torch.randint(-127, 128, self.shares.shape, device="cuda"))
        keys = torch.randint(-(2**62), 2**62, self.keys.shape, device="cuda")
        self.keys.copy_(keys & ~(1 << 31))  # That bit is the mailbox's.

    def play(
        self, group: MailboxGroup, rank: int, rng: random.Random
    ) -> tuple[list[Tensor], list[Tensor]]:
        sums, gathered = [], []
        for number, rows in enumerate(self.sum_rows, 1):
            delay(rng)
            sums.append(group.all_reduce(self.shares[rank, rows][None])(None, self.norm)[0])
            if number % (SUMS // GATHERS) == 0:
                delay(rng)
                gathered.append(group.gather(self.keys[rank, self.gather_rows[len(gathered)]]))
        return sums, gathered

    def wrong_values(self, sums: list[Tensor], gathered: list[Tensor]) -> int:
        wrong_sums = torch.cat(sums) != self.shares.float().sum(0)
        return int(wrong_sums.sum() + (torch.cat(gathered, 1) != self.keys).sum())


class Recording:
    """One rank's turn as a graph, with one pattern of delays."""

    def __init__(self, script: Script, group: MailboxGroup, rank: int, rng: random.Random):
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.results = script.play(group, rank, rng)


def soak(memory: HostMemory, exchanges: int, rng: random.Random) -> int:
    """Returns the number of wrong values."""
    script = Script(rng)
    # Loading a kernel waits for running ones, which later would be waiting for it.
    script.play(MailboxGroup(0, memory, looped_back=True), 0, rng)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    memory.host.zero_()

    groups = [MailboxGroup(rank, memory) for rank in range(2)]
    streams = [torch.cuda.Stream() for _ in groups]
    recordings = []
    for rank, group in enumerate(groups):
        group.set_patience(PATIENCE_SECONDS)
        recordings.append([Recording(script, group, rank, rng) for _ in range(DELAY_PATTERNS)])

    wrong = 0
    for _ in range(0, exchanges, SUMS + GATHERS):
        script.renew()
        torch.cuda.synchronize()
        chosen = [rng.choice(patterns) for patterns in recordings]
        for rank in rng.sample(range(2), 2):
            with torch.cuda.stream(streams[rank]):
                delay(rng)
                chosen[rank].graph.replay()
        torch.cuda.synchronize()
        groups[0].check()
        wrong += sum(script.wrong_values(*recording.results) for recording in chosen)
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--exchanges", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU")
    torch.manual_seed(options.seed)
    torch.cuda.synchronize()  # creates the context in which the mailbox is pinned
    with shared_file() as path:
        memory = HostMemory(path, WIDTH, 2 * WIDTH)
    started = time.monotonic()
    try:
        wrong = soak(memory, options.exchanges, random.Random(options.seed))
    finally:
        torch.cuda.synchronize()
        memory.close()
    seconds, card = time.monotonic() - started, torch.cuda.get_device_name()
    print(f"{card}: {options.exchanges:,} exchanges in {seconds:.0f} s, {wrong} wrong values")
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
