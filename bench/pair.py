"""The parts of a two-GPU step that one GPU can measure. None is a two-GPU measurement."""

import functools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import torch

from bench.context import PROMPT_TOKENS, Context, Figures
from bench.timing import covered_us, gpu_events, graph_replay_ms, repeated_ms
from capyflash.comm.mailbox import HostMemory, MailboxGroup
from capyflash.executor.worker import Worker
from capyflash.ops.norm import Norm
from capyflash.runtime import messages as m
from capyflash.runtime.sampling import Sampling
from capyflash.runtime.settings import Settings
from capyflash.weights.open import open_checkpoint

HIDDEN = 5120
CHUNK = 2048  # what the profiles take for two 16 GB cards


@contextmanager
def _host_memory() -> Iterator[HostMemory]:
    with open(os.memfd_create("mailbox"), "rb") as file:
        memory = HostMemory(f"/proc/self/fd/{file.fileno()}", HIDDEN, 2 * CHUNK * HIDDEN)
    try:
        yield memory
    finally:
        torch.cuda.synchronize()
        memory.close()


@contextmanager
def _lone_rank(settings: Settings) -> Iterator[Worker]:
    """Rank 0 after a long prompt, reading its own share back over PCIe in place of the other's."""
    settings = msgspec.structs.replace(settings, prefill_chunk=CHUNK)
    checkpoint = open_checkpoint(settings.model, random_weights=settings.random_weights)
    worker = Worker(checkpoint, settings, 0, [torch.device("cuda", 0)] * settings.tp)
    with worker.device.bound(), _host_memory() as memory:
        if settings.tp == 2:
            worker.group = MailboxGroup(0, memory, looped_back=True)
        worker.answer(m.Survey(checkpoint.configs["text"]["vocab_size"]))
        worker.answer(m.Plan(pages=128, max_context=8192))
        worker.runner.run(m.Admit(0, Sampling(temperature=1.0)))
        worker.runner.run(m.MapPages(0, 0, list(range(128))))
        for start in range(0, 8192, CHUNK):
            worker.runner.run(_chunk(start))
        yield worker


def _chunk(start: int = CHUNK) -> m.Prefill:
    return m.Prefill(0, start, list(range(CHUNK)), False)


def overlap(context: Context) -> Figures:
    """From a trace of one rank's prefill chunk, which Perfetto can show."""
    for payload in ("bf16", "int8"):
        trace = context.traces and context.traces / f"overlap-{payload}.json"
        with _lone_rank(context.settings(tp=2, tp_ar_payload=payload)) as worker:
            worker.finish()
            events = gpu_events(functools.partial(worker.runner.run, _chunk()), trace)
        copies = [event for event in events if event.name.startswith("Memcpy")]
        # The kernels that raise and await a flag only stand for the copies.
        work = [e for e in events if not e.name.startswith("Mem") and "_bulk" not in e.name]
        copying, working = covered_us(copies), covered_us(work)
        hidden = copying + working - covered_us(copies + work)
        yield f"{payload}: a chunk", covered_us(events) / 1e3, "ms"
        yield f"{payload}: its copies over PCIe", copying / 1e3, "ms"
        yield f"{payload}: of those, while a kernel computes", 100 * hidden / copying, "%"


def one_rank(context: Context) -> Figures:
    steps = []
    for tp in (1, 2):
        with _lone_rank(context.settings(tp=tp)) as worker:
            run = worker.runner.run
            if tp == 2:
                for worker.group.overlaps in (True, False):
                    name = (
                        f"tp 2 prefill chunk, {'' if worker.group.overlaps else 'not '}overlapped"
                    )
                    yield name, repeated_ms(functools.partial(run, _chunk())), "ms"
            run(m.Round([m.Row(0, PROMPT_TOKENS, 1, [1], [], 0)], width=1, depth=0))
            (graph,) = worker.runner._graphs._graphs.values()
            worker.finish()
            time.sleep(0.3)  # prefill has left the card at its power limit
            steps.append(graph_replay_ms(graph))
            worker.finish()
        yield f"tp {tp} step", steps[-1], "ms"
    yield "tp 2 against tp 1", steps[1] / steps[0], "x"


def exchange(context: Context) -> Figures:
    """The fused all-reduce, add and norm, with the ranks as two streams of one process."""
    count, norm = 512, Norm(torch.ones(HIDDEN, device="cuda"), 1e-6)
    with _host_memory() as memory:
        MailboxGroup(0, memory, looped_back=True).all_reduce(norm.gain[None, None])(None, norm)
        torch.cuda.synchronize()
        memory.bytes.zero_()
        groups = [MailboxGroup(rank, memory) for rank in range(2)]
        streams = [torch.cuda.Stream() for _ in groups]
        for tokens in (1, 4, 8):
            parts, graphs = torch.randn(1, tokens, HIDDEN, device="cuda"), []
            for group in groups:
                group.set_patience(2)
                graphs.append(torch.cuda.CUDAGraph())
                with torch.cuda.graph(graphs[-1]):
                    for _ in range(count):
                        group.all_reduce(parts)(None, norm)

            def both_ranks(graphs: list[torch.cuda.CUDAGraph] = graphs) -> None:
                for graph, stream in zip(graphs, streams, strict=True):
                    with torch.cuda.stream(stream):
                        graph.replay()
                torch.cuda.current_stream().wait_stream(streams[0])

            milliseconds = repeated_ms(both_ranks)
            groups[0].check()
            yield f"{tokens} tokens", 1e3 * milliseconds / count, "us"
