"""What every rank does with rank 0's messages."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import assert_never

import torch
from msgspec.structs import replace

from capyflash.comm.connect import open_mailbox, peer_access_bytes
from capyflash.comm.gloo import GlooGroup
from capyflash.comm.group import Group
from capyflash.comm.nccl import NcclGroup
from capyflash.comm.probe import probe
from capyflash.device.devices import Device
from capyflash.errors import EngineError, SettingsError
from capyflash.executor.assembly import Assembly
from capyflash.executor.prefill_precision import (
    precisions_without_int8,
    set_attention_precision,
    set_prefill_precision,
)
from capyflash.executor.runner import Runner
from capyflash.executor.transports import mailbox_transports
from capyflash.runtime import messages as m
from capyflash.runtime.settings import Settings
from capyflash.weights.checkpoint import Checkpoint


class Worker:
    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, rank: int, devices: list[torch.device]
    ):
        self.device = Device(devices[rank], settings.tp, settings.cuda_sync)
        self.group = Group()
        self.progress: Callable[[float], None] = lambda done: None
        self._checkpoint, self._settings, self._rank = checkpoint, settings, rank
        self._devices = devices

    def answer(self, query: m.Query) -> m.Reply:
        match query:
            case m.Survey(token_count):
                return self._survey(token_count)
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
        with closing(self.group):
            try:
                self.stop()
            finally:
                if hasattr(self, "runner"):
                    self.runner.close()

    def _survey(self, token_count: int) -> m.Budget:
        place = (self._rank, self.device.torch)
        self.assembly = Assembly(self._checkpoint, self._settings, *place, token_count)
        free = self.device.free_bytes() + self.assembly.loader.small_bytes
        budget = self.assembly.budget(self.device.name, free)
        may_have_inbox = "peer-access" in mailbox_transports(self._settings, self._devices)
        return replace(
            budget,
            workspace=budget.workspace + (self._inbox_bytes() if may_have_inbox else 0),
            arithmetic=self.device.arithmetic,
        )

    def _connect(self, query: m.Connect) -> None:
        self.group.close()
        self.group = Group()
        hidden, chunk = self.assembly.model.config.hidden_size, self._settings.prefill_chunk
        if query.transport == "gloo":
            self.group = GlooGroup(self._rank, Path(query.address))
        elif query.transport == "nccl":
            route = (len(set(self._devices)) == 1, query.peer_access)
            self.group = NcclGroup(self._rank, Path(query.address), *route)
            probe(self.group, self._rank, hidden, (1, chunk))
        else:
            meeting = (query.address, Path(query.folder), self._rank)
            patience = self._settings.stall_timeout_seconds
            self.group = open_mailbox(query.transport, *meeting, hidden, chunk, patience)

    def _load(self, plan: m.Plan) -> m.Loaded:
        self.assembly.loader.load(self.progress)
        model, asked = self.assembly.model, self._settings.prefill_precision
        set_prefill_precision(model.expandable, asked, self.device, model.banks)
        set_attention_precision(model, asked, self.device)
        self.device.trim()
        self.assembly.allocate(plan.pages, plan.max_context, plan.device_states)
        self.group.mixed = plan.mixed
        self.runner = Runner(self.assembly, self.device, self.group, self._settings, plan)
        workspace = self.assembly.workspace()
        # By peer access the other rank's sums arrive in the inbox, and so need no temporaries.
        spared = self._inbox_bytes() if self.group.transport == "peer-access" else 0
        self.device.reserve(max(workspace.prefill - spared, workspace.picture), self._rank == 0)
        earlier = None
        if self._settings.stores_files:
            earlier = precisions_without_int8(model.expandable, asked, self.device)
        fingerprints = self.assembly.fingerprint(), self.assembly.fingerprint(earlier)
        return m.Loaded(*fingerprints, frozenset(self.assembly.precisions()))

    def _inbox_bytes(self) -> int:
        hidden = self.assembly.model.config.hidden_size
        return peer_access_bytes(hidden, self._settings.prefill_chunk)
