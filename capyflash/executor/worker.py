"""What every rank does with rank 0's messages."""

from collections.abc import Callable
from pathlib import Path
from typing import assert_never

import torch
from msgspec.structs import replace

from capyflash.comm.gloo import GlooGroup
from capyflash.comm.group import Group
from capyflash.comm.mailbox import HostMemory, MailboxGroup
from capyflash.comm.nccl import NcclGroup
from capyflash.comm.probe import probe
from capyflash.device.devices import Device
from capyflash.errors import EngineError, SettingsError
from capyflash.executor import short_prefill
from capyflash.executor.assembly import Assembly
from capyflash.executor.prefill_precision import set_prefill_precision
from capyflash.executor.runner import Runner
from capyflash.ops.attention import PAGE_TOKENS
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.runtime import messages as m
from capyflash.runtime.picture import TOKEN_PIXELS, Picture
from capyflash.runtime.sampling import Sampling
from capyflash.runtime.settings import Settings
from capyflash.sizes import ceil_div
from capyflash.weights.checkpoint import Checkpoint

_PROBE_SECONDS = 5.0


class Worker:
    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, rank: int, devices: list[torch.device]
    ):
        self.device = Device(devices[rank], settings.tp, settings.cuda_sync)
        self.group = Group()
        self.progress: Callable[[float], None] = lambda done: None
        self._checkpoint, self._settings, self._rank = checkpoint, settings, rank
        self._same_device = len(set(devices)) == 1

    def answer(self, query: m.Query) -> m.Reply:
        match query:
            case m.Survey(token_count):
                place = (self._rank, self.device.torch)
                self.assembly = Assembly(self._checkpoint, self._settings, *place, token_count)
                free = self.device.free_bytes() + self.assembly.loader.small_bytes
                budget = self.assembly.budget(self.device.name, free)
                short_tokens = self.device.short_prefill_tokens
                return replace(budget, arithmetic=self.device.arithmetic, short_tokens=short_tokens)
            case m.Connect():
                try:
                    self._connect(query)
                except EngineError as error:
                    return m.Refused(str(error))
            case m.Plan():
                try:
                    return self._load(query)
                except torch.OutOfMemoryError:
                    raise SettingsError(
                        f"{self.device.torch} ran out of memory while loading; "
                        "free it of other programs, or lower --max-context or --prefill-chunk"
                    ) from None
            case m.Export() | m.Import() | m.Flush():
                self.finish()
                return self.runner.storage.transfer(query)
            case m.MeasureMemory():
                return m.PeakMemory(self.device.peak_mib())
            case _:
                assert_never(query)
        return m.Done()

    def finish(self) -> None:
        """Waits for the steps so far; no token may be used before this has returned."""
        self.device.synchronize()
        self.group.check()
        self.runner.upload.forget()

    def stop(self) -> None:
        """Ends both ranks' waits for each other, and lets this rank's work run out."""
        self.group.abort()
        self.device.synchronize()

    def close(self) -> None:
        try:
            self.stop()
        finally:
            if hasattr(self, "runner"):
                self.runner.close()
            self.group.close()

    def _connect(self, query: m.Connect) -> None:
        self.group.close()
        self.group = Group()
        config = self.assembly.model.config
        hidden, chunk = config.hidden_size, self._settings.prefill_chunk
        if query.transport == "gloo":
            self.group = GlooGroup(self._rank, Path(query.address))
        elif query.transport == "nccl":
            route = (self._same_device, query.peer_access)
            self.group = NcclGroup(self._rank, Path(query.address), *route)
            probe(self.group, self._rank, hidden, (1, chunk))
        else:
            bulk_tokens = max(chunk, MAX_ROUND_TOKENS + 1)
            bulk_bytes = max(2 * bulk_tokens * hidden, 4 * config.vocab_size)
            memory = HostMemory(query.address, hidden, bulk_bytes)
            self.group = mailbox = MailboxGroup(self._rank, memory)
            mailbox.set_patience(_PROBE_SECONDS)
            probe(mailbox, self._rank, hidden, (1, MAX_ROUND_TOKENS, bulk_tokens))
            mailbox.set_patience(self._settings.stall_timeout_seconds)

    def _load(self, plan: m.Plan) -> m.Loaded:
        self.assembly.loader.load(self.progress)
        weights = self.assembly.model.expandable
        set_prefill_precision(weights, self._settings.prefill_precision, self.device)
        self.device.trim()
        self.assembly.allocate(plan.pages, plan.max_context, plan.device_states)
        self.group.mixed = plan.mixed
        self.runner = Runner(self.assembly, self.device, self.group, self._settings, plan)
        self.device.reserve(self.assembly.workspace().prefill)
        return m.Loaded(self.assembly.fingerprint())


def warm_up_steps(settings: Settings, assembly: Assembly, max_context: int) -> list[m.Step]:
    """The largest steps first, so that memory which will ever be needed is claimed now."""
    speculation = assembly.speculation
    chunk = min(settings.prefill_chunk, max_context)
    steps: list[m.Step] = [
        m.Admit(seq_id, Sampling()) for seq_id in range(settings.max_concurrency)
    ]
    steps.append(m.MapPages(0, 0, list(range(ceil_div(chunk, PAGE_TOKENS)))))
    lengths = dict.fromkeys((chunk, min(chunk, short_prefill.WIDTHS[-1])))
    steps += [m.Prefill(0, 0, [0] * length, sample=True) for length in lengths]
    if settings.vision:
        size = min(chunk, 64)
        picture = Picture(0, size, 1, bytes(3 * size * TOKEN_PIXELS**2))
        steps.append(m.Prefill(0, 0, [0] * size, sample=False, pictures=(picture,)))
    deepest = speculation.depths[-1]
    shapes = [(settings.max_concurrency, speculation.round_width, deepest)]
    shapes += [(1, depth + 1, depth) for depth in speculation.depths]
    for sequences, width, depth in dict.fromkeys(shapes):
        rows = [m.Row(seq_id, 1, 0, [0], [], 0) for seq_id in range(sequences)]
        steps.append(m.Round(rows, width, depth))
    return steps
